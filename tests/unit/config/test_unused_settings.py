"""A model has only the settings that take effect, and is saved with all of them."""

import json

import pytest

import cfsql
from cfsql import Model
from tests.helpers.stores import build_database, read_rows


@pytest.mark.parametrize(
    ("preset", "setting"),
    [
        ("also_bought", {"power": 3}),
        ("popular", {"recency": 1}),
        ("popular", {"keep": 5}),
        ("walk", {"l2": 3}),
        ("stars", {"min_rating": 3}),
        ("also_bought", {"damping": 1}),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(preset, setting):
    with pytest.raises(cfsql.ConfigError, match=f"^{next(iter(setting))}=.* would do nothing"):
        Model.preset(preset, **setting)


def test_replace_resets_the_settings_that_become_unused():
    assert Model.preset("walk", power=3).replace(similarity="cosine") == Model.preset("also_bought")
    assert Model.preset("also_bought", similarity=None) == Model.preset("popular")


def test_a_model_is_saved_with_all_its_settings():
    db = build_database("a: x; b: x p q r; c: x p q; d: x p", "walk")
    ((settings_json, built_json),) = read_rows(db, "SELECT settings, built FROM cf_models WHERE name = 'm'")
    expected = vars(Model.preset("walk"))
    assert json.loads(settings_json) == expected
    assert json.loads(built_json)["model"] == expected
