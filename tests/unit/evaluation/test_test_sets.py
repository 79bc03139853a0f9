"""Which test rows are hits, and that a model is not trained on a caller's test set."""

from datetime import date

import pandas as pd
import pytest

import cfsql
from tests.helpers.evaluation import RATINGS, load_database, parse_rows, read_folds

EVENTS = parse_rows(
    "a x purchase 2020; b x purchase 2020; b y purchase 2020; a y view 2020; c x purchase 2020; d x purchase 2020;"
    "a y purchase 2022; b y purchase 2022; c y view 2022; d y refund 2022",
    columns=("user", "item", "event", "date"),
)
TRAIN_EVENTS = EVENTS[EVENTS.date == "2020"]
TEST_EVENTS = EVENTS[EVENTS.date == "2022"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored_events", "options"),
    [
        pytest.param(EVENTS, {"cutoff": date(2021, 1, 1)}, id="cutoff"),
        pytest.param(EVENTS, {"test": TEST_EVENTS}, id="stored test set"),
        pytest.param(TRAIN_EVENTS, {"test": TEST_EVENTS}, id="separate test set"),
    ],
)
def test_returns_views_and_reorders_are_not_hits(stored_events, options):
    with load_database(stored_events) as db:
        result = db.evaluate(**options)
    assert result.users == 1
    assert result["ndcg"] == 1


def test_undated_test_pairs_are_held_out_only_if_all_are_stored():
    with load_database([("a", "x"), ("a", "y"), ("b", "x"), ("b", "y"), ("b", "z")]) as db:
        assert db.evaluate(test=[("a", "y"), ("a", "w")])["hit_rate"] == 0
        assert db.evaluate(test=[("a", "y")])["hit_rate"] == 1


def test_guest_orders_of_a_test_set_are_not_trained_on():
    orders = pd.DataFrame(
        {
            "order_id": range(8),
            "user": ["a", "b", "c", "d", "a", None, None, None],
            "item": ["x", "x", "y", "z", "new", "new", "new", "new"],
            "date": [2020] * 4 + [2021] * 4,
        }
    )
    with load_database(orders) as db:
        ndcg = db.evaluate(test=orders[orders.date == 2021], n=1).measure("ndcg")
    assert ndcg.model == 0
    assert ndcg.baseline == 0


@pytest.mark.slow
def test_evaluation_changes_nothing_and_tunes_without_the_test_rows(ratings_db, tmp_path):
    ((train, test),) = read_folds(ratings_db)
    path = tmp_path / "store.duckdb"
    load_database(RATINGS, path=path).close()
    original_bytes = path.read_bytes()
    with cfsql.connect(path, read_only=True) as db:
        result = db.evaluate(test=test)
        assert db.sql("FROM duckdb_tables() WHERE temporary").empty
    assert path.read_bytes() == original_bytes
    with load_database(train) as db:
        assert result.tuned == db.tune().reason
    assert result.tuned != ratings_db.tune(save=False).reason
