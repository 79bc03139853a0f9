"""Notes in the refresh report and the status about settings or data that degrade the lists."""

import pandas as pd
import pytest

from cfsql import Model
from tests.helpers.data import make_ratings
from tests.helpers.event_logs import build_from_events
from tests.helpers.stores import build_database

UNTUNED_TOP = Model.preset("top", auto=False)


@pytest.mark.slow
def test_status_works_after_filter_column_is_dropped():
    catalog = pd.DataFrame({"item_id": ["x", "y"], "stock": [1, 1], "title": ["X", "Y"]})
    with build_database("a: x; b: x y", Model.preset("also_bought", where="stock > 0"), items=catalog) as db:
        db.sql("ALTER TABLE cf_items DROP stock")
        assert "catalog" in db.status().models[0].pending


@pytest.mark.slow
def test_exclusion_that_matches_no_item_is_reported():
    with build_database("a: x POST; b: x y POST", Model.preset("also_bought", exclude=["post"])) as db:
        assert "check their spelling" in db.status().models[0].notes[0]
        db.define("m", Model.preset("also_bought", exclude=["POST"]))
        assert "spelling" not in str(db.refresh("m"))


@pytest.mark.slow
def test_misspelled_event_names_are_reported(caplog):
    with build_from_events("a: x; b: x, y", event_weights={"veiw": 0, "cart": 2}) as db:
        notes = [note for note in db.status().models[0].notes if "event" in note]
        assert notes == ["event_weights names 'veiw', which no event is called; check its spelling"]
        db.record("a", "y", "purchse")
    assert "'purchse' has no usual name" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ratings", "model", "cause"),
    [
        ([(user, user % 7) for user in range(40)], UNTUNED_TOP, "most users hold one item"),
        (make_ratings(), UNTUNED_TOP.replace(min_rating=4.9), "are below min_rating=4.9"),
        (make_ratings(), Model.preset("also_bought", min_support=99), "no two items are similar"),
        ("a: x y; b: x y; c: p q; d: p q", UNTUNED_TOP, "already hold every item"),
    ],
)
def test_lists_with_only_backfill_are_reported_with_cause(ratings, model, cause):
    with build_database(ratings, model) as db:
        for report in (db.refresh("m", force=True), db.status()):
            assert "only best-sellers" in str(report)
            assert cause in str(report)


def test_personalized_lists_get_no_backfill_note():
    with build_database(make_ratings(), UNTUNED_TOP) as db:
        assert "only best-sellers" not in str(db.status())
