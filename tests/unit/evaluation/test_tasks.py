"""Evaluation and tuning for the tasks `again`, `together`, `trending` and `top`."""

import numpy as np
import pandas as pd
import pytest

from cfsql import ConfigError
from tests.helpers import internals
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_seasonal_purchases
from tests.helpers.evaluation import compute_ndcg, load_database
from tests.helpers.stores import read_table

pytestmark = pytest.mark.slow


def make_repeat_orders(customer_count=220):
    """Generate five orders for each customer. Most repeat one of three preferred pairs of items (2i, 2i + 1)."""
    random = np.random.default_rng(0)
    rows = []
    for customer in range(customer_count):
        preferred_pairs = random.choice(30, 3, replace=False)
        for index, day in enumerate(np.sort(random.choice(100, 5, replace=False))):
            pair = random.choice(preferred_pairs) if random.random() < 0.7 else random.integers(30)
            time = pd.Timestamp("2024-01-01") + pd.Timedelta(days=day)
            for item in (2 * pair, 2 * pair + 1, random.integers(60)):
                rows.append((customer, item, customer * 10 + index, time))
    return pd.DataFrame(rows, columns=["user_id", "item_id", "order_id", "time"]).drop_duplicates()


@pytest.mark.parametrize("has_times", [True, False])
def test_again_is_evaluated_on_reorders_against_purchase_frequency(has_times):
    orders = make_repeat_orders()
    if has_times:
        is_test = orders.time > "2024-03-20"
        options = {"cutoff": "2024-03-20"}
    else:
        is_test = orders.order_id % 10 == 4
        options = {}
        orders = orders.drop(columns="time")
    training_rows = orders[~is_test]
    test_rows = orders[is_test & orders.user_id.isin(training_rows.user_id)]

    with load_database(orders) as db:
        result = db.evaluate("again", **options)
    assert result.tuned.startswith("chose")
    with load_database(training_rows) as db:
        assert db.refresh("again")["again"].tuned == result.tuned
        assert result["ndcg"] == pytest.approx(compute_ndcg(db.recommend(model="again"), test_rows))

    assert result.baseline == "each customer's own most-bought"
    counts = training_rows.value_counts(["user_id", "item_id"]).reset_index()
    baseline_lists = counts.assign(rank=counts.groupby("user_id").cumcount() + 1)
    # The tolerance allows for a different order of ties.
    assert result.measure("ndcg").baseline == pytest.approx(compute_ndcg(baseline_lists, test_rows), abs=0.03)


def test_together_is_evaluated_on_orders_against_cooccurrence_counts(tmp_path):
    with load_database(make_repeat_orders()) as db:
        comparison = db.evaluate(["together", "top"], horizon="20d", report=tmp_path / "report.html")
    assert comparison["together"]["ndcg"] > 0.45 > comparison["top"]["ndcg"]
    assert "plain counts of shared orders" in comparison["together"].verdict
    assert comparison["together"].verdict.endswith("orders).")
    assert list(comparison.metrics.index)[:3] == ["together", "plain counts of shared orders (together)", "top"]


def test_together_without_times_is_split_by_order():
    with load_database(make_repeat_orders().drop(columns="time")) as db:
        assert "20% of the orders" in db.evaluate("together").split


def test_again_rejects_random_split():
    with load_database(make_repeat_orders()) as db, pytest.raises(ConfigError, match="whole orders"):
        db.evaluate("again", split="random")


def test_trending_is_evaluated_as_one_list_for_all_users():
    purchases, _ = make_seasonal_purchases()
    is_test = purchases.time > "2024-02-03"
    with load_database(purchases) as db:
        result = db.evaluate("trending", cutoff="2024-02-03")
    with load_database(purchases[~is_test]) as db:
        db.refresh("trending")
        trending = db.recommend_for([], model="trending")
    lists = purchases[is_test][["user_id"]].drop_duplicates().merge(trending, how="cross")
    assert result["ndcg"] == pytest.approx(compute_ndcg(lists, purchases[is_test]))
    assert "latest" in result.baseline


def test_tuning_and_blending_in_blocks_give_same_model(monkeypatch):
    purchases, catalog = make_seasonal_purchases()

    def build_top():
        with load_database(purchases) as db:
            db.load_items(catalog)
            return db.refresh("top")["top"].tuned, read_table(db, "cf_top_neighbors")

    expected_summary, expected_neighbors = build_top()
    internals.shrink_tuning_and_blending_blocks(monkeypatch)
    summary, neighbors = build_top()
    assert "what came next" in summary
    assert summary == expected_summary
    assert_frames_close(neighbors, expected_neighbors)
