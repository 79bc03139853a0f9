"""Tuning for complements and for due items, its cross-validation, and the measures that count popularity."""

import math

import numpy as np
import pandas as pd
import pytest

import cfsql
from cfsql import Model
from cfsql.evaluation import fit_weights
from cfsql.evaluation.results import MetricResult
from tests.helpers.data import make_seasonal_purchases
from tests.helpers.evaluation import load_database
from tests.helpers.stores import build_database

START = pd.Timestamp("2024-01-01")
STAPLE = 0


def make_grocery_orders(order_count=1_500, pair_count=40):
    """Return orders of one random item, with its complement in 30%, the staple in 70%, and one more random item."""
    random = np.random.default_rng(0)
    rows = []
    for order in range(order_count):
        item, other_item = random.integers(1, 2 * pair_count + 1, 2)
        items = {item, other_item}
        if random.random() < 0.3:
            items.add(item + 1 if item % 2 else item - 1)
        if random.random() < 0.7:
            items.add(STAPLE)
        rows += [(order % 700, item, order, START + pd.Timedelta(hours=order)) for item in items]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "order_id", "time"])


def test_ips_ndcg_and_concentration_by_hand():
    # Item 1 has 8 users, 2 has 4 and 3 has 1. The median row's item has 8, so the frequency 1 counts as 2.
    train = [(user, item) for item, count in {1: 8, 2: 4, 3: 1}.items() for user in range(count)]
    with load_database(train) as db:
        result = db.evaluate(Model.preset("popular"), test=[(20, 1), (20, 3), (5, 2)], n=2)
    # User 20 gets items 1 and 2, and user 5 gets 2 and 3.
    first_value = (1 / 8) / (1 / 2 + (1 / 8) / math.log2(3))
    assert result["ips_ndcg"] == pytest.approx((first_value + 1) / 2)
    assert result["concentration"] == 1
    assert result["coverage"] == 1


@pytest.mark.slow
def test_together_gives_complements_unless_the_owner_sets_the_penalty():
    with load_database(make_grocery_orders()) as db:
        report = db.refresh("together")["together"]
        assert "IPS-NDCG@10" in report.tuned
        assert db.recommend_for([5], model="together").item_id[0] == 6
        assert db.similar_items(5, model="together").neighbor_id[0] == 6
        db.tune("together")
        assert db.models()["together"].popularity_penalty is None

        db.define("together", Model.preset("together", popularity_penalty=0))
        report = db.refresh("together")["together"]
        assert (report.status, report.tuned) == ("rescored", None)
        assert db.recommend_for([5], model="together").item_id[0] == STAPLE
        assert any("item 0 is in" in note and "popularity_penalty" in note for note in report.notes)


def test_refresh_names_the_group_that_fills_most_lists():
    random = np.random.default_rng(0)
    pairs = [(user, item) for user in range(80) for item in (user % 6, (user // 6) % 6, *random.integers(6, 70, 2))]
    items = pd.DataFrame({"item_id": range(70), "kind": ["milk"] * 6 + [f"kind {item % 20}" for item in range(64)]})
    model = Model.preset("walk", a=0, b=0, c=0, store=10)
    with build_database(pairs, model, items=items) as db:
        assert "items whose kind is 'milk'; for more variety, set max_per={'kind': 1}" in str(db.status())
        db.define("m", model.replace(max_per={"kind": 1}))
        assert "milk" not in str(db.refresh("m"))


@pytest.mark.slow
def test_again_keeps_due_where_purchases_are_periodic():
    random = np.random.default_rng(0)
    rows = []
    for user in range(150):
        for item in random.choice(200, 30, replace=False):
            weeks = range(random.integers(8), 32, 8)
            rows += [(user, item, user * 100 + week, START + pd.Timedelta(weeks=week)) for week in weeks]
    with load_database(pd.DataFrame(rows, columns=["user_id", "item_id", "order_id", "time"])) as db:
        tuning = db.tune("again")
    early_exponent, _ = tuning.best.due
    assert early_exponent > 0
    assert "when each item is due" in tuning.reason


@pytest.mark.slow
def test_each_half_is_scored_by_the_fit_to_the_other(monkeypatch):
    training_halves = []
    solve_weights = fit_weights.solve_weights

    def record_halves(training_set, *arguments, **options):
        training_halves.append(set(training_set.user_halves.tolist()))
        return solve_weights(training_set, *arguments, **options)

    monkeypatch.setattr(fit_weights, "solve_weights", record_halves)
    purchases, _ = make_seasonal_purchases()
    with cfsql.connect(threads=1) as db:  # which keeps the fits in order
        db.load_ratings(purchases)
        db.tune("trending")
    assert training_halves == [{0, 1}, {1}, {0}]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["top", "trending"])
def test_fit_that_loses_on_held_out_queries_is_not_kept(name, monkeypatch):
    to_settings = fit_weights._to_settings

    def invert_trend(*arguments):
        return to_settings(*arguments) | {"trend": (-2, -2, 0, 2)}

    monkeypatch.setattr(fit_weights, "_to_settings", invert_trend)
    purchases, _ = make_seasonal_purchases()
    with cfsql.connect() as db:
        db.load_ratings(purchases)
        tuning = db.tune(name)
    assert tuning.best.trend != (-2, -2, 0, 2)
    assert "(-2.0, -2.0, 0.0, 2.0)" in tuning.trials.settings.iloc[-1]


def test_rounding_error_is_no_significant_difference():
    result = MetricResult.from_values("ndcg", 0.1 + 0.2, 0.3, margin=0.0)
    assert (result.difference, result.low, result.high) == (0, 0, 0)
