"""Signals that depend on the sequence of a user's items: `next_weight`, `fading` and `max_history`."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from cfsql import Model
from tests.helpers.data import make_csv
from tests.helpers.stores import BLENDED_MODEL, build_database, get_rows, read_similarities

TRANSITION_MODEL = Model.preset("also_bought", next_weight=1)


def test_items_with_equal_times_have_no_transitions():
    purchases = make_csv("user,item,time", *(f"a,{item},2024-01-01" for item in range(1, 9)))
    with build_database(purchases, TRANSITION_MODEL) as db:
        assert list(read_similarities(db).values()) == pytest.approx([1.0] * 56)


def test_transitions_match_hand_calculation():
    days = {"a": 1, "b": 1, "c": 2, "d": 3, "e": 3, "f": 3}
    purchases = make_csv("user,item,time", *(f"u,{item},2024-01-0{day}" for item, day in days.items()))
    with build_database(purchases, TRANSITION_MODEL) as db:
        # With one user, every cosine is 1.
        transitions = {x + z: similarity - 1 for (x, z), similarity in read_similarities(db).items()}
    expected = {"ab": 0, "ac": 1 / 2, "ad": 1 / (2 * 2 * 3), "cf": 1 / 3, "ca": 0.4 / 2, "de": 0}
    assert {pair: transitions[pair] for pair in expected} == pytest.approx(expected)


def compute_scores(model, rows, new_ids):
    """Build `model` with each id i renamed to `new_ids[i]`, and return {(user, item): score} in the original ids."""
    purchases = pd.DataFrame(
        {
            "user": new_ids[user],
            "item": new_ids[item],
            "time": datetime(2024, 1, 1) + timedelta(days=day),
            "order_id": 100 * new_ids[user] + 10 * day + new_ids[order],
        }
        for user, item, day, order in rows
    )
    with build_database(purchases, model) as db:
        lists = db.recommend(n=8, model="m", repeats=True).fillna({"score": 0})
    scores = get_rows(lists, "user_id", "item_id", "score")
    return {(new_ids.index(user), new_ids.index(item)): score for user, item, score in scores}


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        pytest.param(BLENDED_MODEL.replace(keep=None), id="blended"),
        pytest.param(BLENDED_MODEL.replace(keep=None, max_history=2), id="max_history"),
        pytest.param(Model.preset("again", auto=False), id="again"),
    ],
)
def test_permuting_ids_changes_no_score(model):
    # 40 rows over 4 users and 4 days give many tied times. Reversing the ids inverts every tie-break on an id.
    rows = np.random.default_rng(0).integers(0, [4, 8, 4, 2], size=(40, 4)).tolist()
    expected = compute_scores(model, rows, list(range(8)))
    assert compute_scores(model, rows, list(reversed(range(8)))) == pytest.approx(expected)
