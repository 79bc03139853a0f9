"""Predictions for small inputs, calculated by hand."""

import pytest

from tests.helpers.loading import build_rating_model
from tests.helpers.stores import build_database, get_rows


def test_zero_is_a_rating():
    db = build_rating_model("a: x=4 y=0; b: x=5 y=1 z=3", scale=(0, 5))
    assert db.predict("a", "z", "m") == pytest.approx(2)
    assert list(db.recommend("a", model="m").item_id) == ["z"]


def test_user_is_not_a_neighbor_of_itself():
    assert build_rating_model("a: x=5 y=1 z=1; b: x=5 y=1 z=4", preset="knn_basic", k=1).predict(
        "a", "z", "m"
    ) == pytest.approx(4)


def test_k_is_chosen_among_those_who_rated():
    db = build_rating_model("a: x=1 y=2 w=3; b: x=1 y=2 w=3; c: x=1 y=3 w=2 z=4", k=1)
    assert db.predict("a", "z", "m") == pytest.approx(3.5)


@pytest.mark.parametrize(("negatives", "expected"), [("drop", 4), ("signed", 3)])
def test_opposite_weights_do_not_cancel_in_the_denominator(negatives, expected):
    db = build_rating_model("a: x=4 y=2; b: x=4 y=2 z=4.5; c: x=2 y=4 z=4.5", negatives=negatives)
    assert db.predict("a", "z", "m") == pytest.approx(expected)


def test_ranking_uses_unclipped_predictions():
    db = build_rating_model("a: x=5 y=4; b: x=2 y=1 p=4 q=5")
    assert list(db.recommend("a", model="m").item_id) == ["q", "p"]
    assert list(db.complete("a", model="m").prediction) == [5, 5]


def test_contributions_sum_to_the_score():
    db = build_database("a: x y; b: x z; c: y z", "also_bought")
    assert get_rows(db.explain("a", "z", "m").round(9), "neighbor_id", "contribution") == [("x", 0.5), ("y", 0.5)]
    assert list(db.recommend("a", model="m").score) == [pytest.approx(1)]
