"""split="next" predicts each event from the earlier ones of its user or session, and `next` and `top` tune on that."""

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from tests.helpers.clicks import START, make_clicks
from tests.helpers.evaluation import load_database, parse_rows
from tests.helpers.stores import build_database

NEXT_MODEL = Model.preset("next", auto=False)
CLICKS = make_clicks()
CUTOFF = START + pd.Timedelta(hours=51, minutes=1)  # within a session


def list_expected_cases(clicks):
    """Return the earlier items and the item of each click after CUTOFF that has any."""
    cases = []
    for _, rows in clicks.groupby(clicks.user_id.astype(object).fillna(clicks.session_id).astype(str)):
        items = rows.item_id.tolist()
        cases += [(items[:index], items[index]) for index, time in enumerate(rows.time) if index and time > CUTOFF]
    return cases


def test_obvious_query_has_hand_worked_metrics():
    train = "a x 1; a y 2; b x 1; b y 2; c x 1; c z 2"
    # After x, the list is x y z. After x z, it is z x y. y is third both times.
    test = "d x 1; d z 2; d x 3; d y 4"
    columns = ("session", "item", "time")
    with load_database(parse_rows(train, columns)) as db:
        result = db.evaluate(Model.preset("popular", repeats=True), split="next", test=parse_rows(test, columns))
    assert result.users == 3
    assert result.measure("mrr").baseline == pytest.approx((1 / 3 + 1 / 2 + 1 / 3) / 3)
    assert result["mrr"] == pytest.approx((1 / 3 + 1 + 1 / 2) / 3)  # best-sellers are always x y z
    assert {name: segment.users for name, segment in result.audiences.items()} == {"repeated": 1, "new": 2}
    assert [group.name for group in result.audience_groups["new"]] == ["1 row", "3 rows"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sql", "kernel"])
def test_metrics_are_those_of_live_calls_on_a_store_without_later_events(engine, tmp_path):
    with load_database(CLICKS) as db:
        result = db.evaluate(NEXT_MODEL, cutoff=CUTOFF, n=5, engine=engine, report=tmp_path / "report.html")
    cases = list_expected_cases(CLICKS)
    reciprocal_ranks = []
    with build_database(CLICKS[CLICKS.time <= CUTOFF], NEXT_MODEL) as db:
        for history, item in cases:
            items = db.recommend_for(history, 5, "m").item_id.tolist()
            reciprocal_ranks.append(1 / (items.index(item) + 1) if item in items else 0)
    assert result.users == len(cases)
    assert result.audiences["repeated"].users == sum(item in history for history, item in cases)
    assert result["mrr"] == pytest.approx(sum(reciprocal_ranks) / len(cases))
    assert "repeated and new items" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_later_events_change_no_prediction():
    end = START + pd.Timedelta(hours=57, minutes=1)
    is_later = CLICKS.time > end
    altered_clicks = CLICKS.assign(
        item_id=CLICKS.item_id.mask(is_later, 3), event=CLICKS.event.mask(is_later, "refund")
    )
    results = []
    for clicks in (CLICKS, altered_clicks):
        with load_database(clicks) as db:
            results.append(db.evaluate(NEXT_MODEL, cutoff=CUTOFF, horizon=end - CUTOFF))
    original, altered = results
    assert altered.examples == original.examples
    pd.testing.assert_frame_equal(altered.metrics, original.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("has_dates", [True, False])
def test_next_and_top_tune_on_replayed_events(has_dates):
    clicks = make_clicks(session_count=1200).drop(columns=["user_id", "event"])
    if not has_dates:
        clicks["time"] = clicks.groupby("session_id").cumcount()
    with load_database(clicks) as db:
        for name in ("next", "top"):
            assert db.refresh(name)[name].tuned.endswith(" events")
            assert db.recommend_for([20, 5], 1, name, repeats=False).item_id.tolist() == [6]
            assert db.recommend_for([5, 20], 1, name, repeats=False).item_id.tolist() == [21]
        assert 5 in db.recommend_for([20, 5], 5, "next").item_id.tolist()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("next", {"split": "random"}, "Use split='next'"),
        (Model.preset("user_cosine"), {"split": "next"}, "item-based model"),
        ("next", {}, "with their times or positions"),
    ],
)
def test_unusable_replay_is_refused(model, options, message):
    with load_database(CLICKS[["session_id", "item_id"]]) as db, pytest.raises(cfsql.CfsqlError, match=message):
        db.evaluate(model, **options)
