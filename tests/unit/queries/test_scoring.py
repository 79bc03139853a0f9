"""Neighbors, predictions and lists against the oracle on both engines, and against the reference predictions."""

import itertools

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfsql import Model
from tests.helpers import internals
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_ratings
from tests.helpers.oracle import Oracle
from tests.helpers.paths import REFERENCE
from tests.helpers.stores import build_database, get_rows, read_similarities, read_table

SCALE = (1, 5)
UNKNOWN_ID = 999
LIST_LENGTH = 6
REFERENCE_PRESETS = [
    "user_pearson",
    "user_cosine",
    "item_cosine",
    "pearsonR",
    "pearsonR+",
    "knn_basic",
    "knn_with_means",
    "knn_with_zscore",
    "knn_baseline",
]


def assert_neighbors_match(db, oracle):
    expected = {(x, z): similarity for x, row in oracle.lists.items() for z, similarity in row.items()}
    assert read_similarities(db) == pytest.approx(expected, abs=1e-8)


def assert_predictions_match(db, oracle):
    pairs = list(itertools.product([*oracle.users[:8], UNKNOWN_ID], [*oracle.items, UNKNOWN_ID]))
    actual = db.predict(pairs, "m")
    expected = pd.DataFrame(itertools.starmap(oracle.predict_rating, pairs), columns=["value", "neighbors", "source"])
    assert get_rows(actual, "neighbors", "source") == get_rows(expected, "neighbors", "source")
    assert list(actual.prediction) == pytest.approx(list(expected.value), abs=1e-7)


def assert_lists_match(db, oracle):
    actual = read_table(db, "cf_m_recommendations")
    expected = [row for user in oracle.users for row in oracle.recommend(user, LIST_LENGTH)]
    assert list(actual.item_id) == [item for item, _ in expected]
    assert list(actual.score) == pytest.approx([score for _, score in expected], abs=1e-7, nan_ok=True)

    # Both sides are read through SQL, because filtering in pandas gives an empty list other column types.
    user = oracle.users[0]
    stored = db.sql("FROM cf_m_recommendations WHERE user_id = ? ORDER BY rank", [user])
    assert_frames_close(db.sql(f"FROM cf_m_recommend(?, n := {LIST_LENGTH})", [user]), stored, 1e-7)


def assert_matches_oracle(ratings, model, engine):
    oracle = Oracle(ratings, model, SCALE)
    with build_database(ratings, model.replace(store=LIST_LENGTH), scale=SCALE, engine=engine) as db:
        assert_neighbors_match(db, oracle)
        assert_predictions_match(db, oracle)
        assert_lists_match(db, oracle)


@pytest.mark.parametrize("engine", ["sql", pytest.param("kernel", marks=pytest.mark.slow)])
@pytest.mark.parametrize("preset", internals.list_formula_presets())
def test_preset_matches_oracle(preset, engine):
    model = Model.preset(preset)
    if model.k:
        model = model.replace(k=4)
    if model.keep:
        model = model.replace(keep=7)
    assert_matches_oracle(make_ratings(integer=True), model, engine)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sql", "kernel"])
@pytest.mark.parametrize(
    "overrides", [{}, {"similarity": "walk", "binary": False}, {"similarity": "ease"}, {"by": "user"}], ids=str
)
def test_likes_only_matches_oracle(overrides, engine):
    assert_matches_oracle(make_ratings(integer=True), Model.preset("top", auto=False, keep=7, **overrides), engine)


@st.composite
def draw_model(draw):
    def draw_one(*choices):
        return draw(st.sampled_from(choices))

    similarity = draw_one(*(name for name in internals.list_similarities() if name != "own"))
    aggregate = draw_one("mean", "sum")
    is_ease = similarity == "ease"
    axis = "item" if is_ease else draw_one("user", "item")
    normalizations = ("none", "none", "mean", "zscore", "baseline", "blend")
    return internals.make_model_from_applicable(
        {
            "by": axis,
            "similarity": similarity,
            "aggregate": aggregate,
            "binary": aggregate == "sum" and draw_one(False, True),
            "min_rating": draw_one(None, "middle", 4),
            "likes_only": draw_one(False, True),
            "baseline_rounds": draw_one(1, 3),
            "min_support": 1 if is_ease else draw_one(1, 1, 3),
            "max_p": draw_one(None, 0.3) if similarity == "pearson" else None,
            "shrinkage": None if is_ease else draw_one(None, 0, 5),
            "negatives": draw_one("drop", "strongest", "signed"),
            "keep": draw_one(None, 3, 9),
            "k": draw_one(None, 2, 5),
            "min_k": draw_one(1, 1, 2),
            "normalize": draw_one(*normalizations) if aggregate == "mean" else "none",
            "damping": draw_one(0, 0.5),
            "recency": draw_one(0, 0.7) if (axis, aggregate) == ("item", "sum") else 0,
            "fallback": draw_one("offset", "middle"),
            "clip": draw_one(True, False),
            "repeats": draw_one(False, False, True),
            "power": draw_one(1, 0.6),
            "l2": draw_one(2, 400),
            "item_l2": draw_one(0, 1.5),
            "user_power": draw_one(0, 0.5),
            "tilt": draw_one(0, 0.2),
            "norm_damping": draw_one(0, 3),
            "bias_damping": draw_one(None, 2),
            "max_history": draw_one(None, 3),
        }
    )


@pytest.mark.slow
@settings(max_examples=50)
@given(
    model=draw_model(),
    seed=st.integers(0, 999),
    integer=st.booleans(),
    density=st.sampled_from([0.1, 0.4]),
    engine=st.sampled_from(["sql", "kernel"]),
)
def test_random_settings_match_oracle(model, seed, integer, density, engine):
    assert_matches_oracle(make_ratings(seed, users=16, items=14, density=density, integer=integer), model, engine)


@pytest.mark.slow
@pytest.mark.parametrize("preset", REFERENCE_PRESETS)
def test_predictions_match_reference_file(preset, tmp_path):
    path = tmp_path / "store.duckdb"
    expected = pd.read_csv(REFERENCE / "predictions.csv").sort_values(["user_id", "item_id"])
    with build_database(REFERENCE / "ratings.csv", Model.preset(preset, k=5), scale=SCALE, path=path) as db:
        results = [db.complete(model="m"), db.predict(expected[["user_id", "item_id"]], "m")]
    with duckdb.connect(path, read_only=True) as connection:
        results.append(connection.sql("FROM cf_m_predictions ORDER BY user_id, item_id").df())
    for actual in results:
        assert get_rows(actual, "user_id", "item_id") == get_rows(expected, "user_id", "item_id")
        np.testing.assert_allclose(actual.prediction, expected[preset], atol=1e-6, rtol=0)


def test_user_mean_is_live_and_item_statistics_wait_for_refresh():
    with build_database("a: x=4 y=2; b: x=4 y=2 z=4.5", "knn_with_means", scale=SCALE) as db:
        db.sql("INSERT INTO cf_ratings VALUES ('a', 'new', 1.5, NULL), ('c', 'x', 1, NULL)")
        assert db.predict("a", "z", "m") == pytest.approx(2.5 + 1)
        assert list(db.predict([("c", "z"), ("b", "new")], "m").source) == ["fallback", "unknown_item"]
        assert "new" not in set(db.recommend(model="m").item_id)
