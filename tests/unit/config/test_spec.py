"""A Model's typed parts."""

from dataclasses import fields, is_dataclass

import numpy as np
import pytest

from cfsql import ConfigError, Model
from cfsql.config.spec import resolve_model

# Settings that a part has under another name, or as a derived value.
RENAMED_SETTINGS = {"shelf": "task", "by_order": "table_kind"}


def collect_field_names(part):
    names = set()
    for field in fields(part):
        names.add(field.name)
        value = getattr(part, field.name)
        if is_dataclass(value) and not isinstance(value, Model):
            names |= collect_field_names(value)
    return names


def test_every_setting_reaches_a_part():
    names = collect_field_names(resolve_model(Model.preset("stars")))
    settings = {RENAMED_SETTINGS.get(field.name, field.name) for field in fields(Model)}
    assert settings - names == {"auto"}  # which only tuning reads


@pytest.mark.parametrize("change", [{"k": 5}, {"recency": 1}, {"min_rating": 4}, {"where": "stock"}], ids=repr)
def test_scoring_settings_leave_the_neighbor_config_equal(change):
    model = Model.preset("also_bought")
    assert resolve_model(model.replace(**change)).neighbors == resolve_model(model).neighbors


@pytest.mark.parametrize("flag", ["graded", "likes_only"])
def test_min_rating_is_in_the_neighbor_config_where_it_selects_or_weighs_rows(flag):
    model = Model.preset("also_bought", min_rating=2, **{flag: True})
    assert resolve_model(model.replace(min_rating=4)).neighbors != resolve_model(model).neighbors


def test_fifth_trend_exponent_names_the_setting_and_the_similarity():
    with pytest.raises(ConfigError, match="lift_trend has 5 exponents, but similarity='walk' accepts 4"):
        Model.preset("walk", trend=(0, 0, 0, 1), lift=1, lift_trend=(0, 0, 0, 0, 1))


def test_preset_accepts_an_array_of_items():
    assert Model.preset("top", allow=np.array([2, 1])).allow == ("1", "2")
