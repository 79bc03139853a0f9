"""Models that blend similarity, transitions, text and a popularity trend."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfsql import Model
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_ratings
from tests.helpers.oracle import BlendedOracle
from tests.helpers.stores import BLENDED_MODEL, build_database, get_rows, read_rows, read_table, rebuild_model

TITLES = {item: f"Red{item % 3} mug{item % 5}, " + "big " * (item % 4) + "x" * (item % 7) for item in range(101, 126)}
UNKNOWN_USER = 999


def assert_similarities_match(db, table_name, expected_lists):
    rows = read_rows(db, f"SELECT item_id, neighbor_id, similarity FROM {table_name}")
    actual = {(item, neighbor): value for item, neighbor, value in rows}
    expected = {(item, neighbor): value for item, row in expected_lists.items() for neighbor, value in row.items()}
    assert actual == pytest.approx(expected, abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sql", "kernel"])
@settings(max_examples=2)
@given(seed=st.integers(0, 999))
def test_blended_model_matches_oracle(engine, seed):
    ratings = make_ratings(seed, integer=True)
    oracle = BlendedOracle(ratings, BLENDED_MODEL, (1, 5), TITLES)
    with build_database(ratings, BLENDED_MODEL, scale=(1, 5), engine=engine, items=TITLES) as db:
        assert_similarities_match(db, "cf_m_neighbors", oracle.lists)
        assert_similarities_match(db, "cf_m_similarity", oracle.blended_similarities)

        stored = read_table(db, "cf_m_recommendations")
        actual = pd.concat([stored, db.recommend(UNKNOWN_USER, 8, "m")])
        expected = [entry for user in [*oracle.users, UNKNOWN_USER] for entry in oracle.recommend(user, 8)]
        assert list(actual.item_id) == [item for item, _ in expected]
        assert list(actual.score) == pytest.approx([score for _, score in expected], abs=1e-7, nan_ok=True)
        assert set(stored.source) == {"neighbors", "popular"}
        assert_frames_close(db.recommend(n=8, model="m", exclude=[])[list(stored)], stored)

        user = oracle.users[0]
        macro_list = db.sql("FROM cf_m_recommend(?, n := 8)", [user])
        assert_frames_close(macro_list[list(stored)], stored[stored.user_id == user])
        for item in macro_list.item_id[:3]:
            explanation = db.explain(user, item, "m")
            total = explanation.attrs["offset"] + explanation.contribution.sum()
            assert total == pytest.approx(oracle.compute_sort_score(user, item))
            assert db.predict(user, item, "m") == pytest.approx(explanation.attrs["score"])


@pytest.mark.slow
def test_changed_catalog_text_rebuilds_neighbors():
    model = Model.preset("also_bought", words_weight=1)
    with build_database([(1, 1), (2, 2), (3, 3)], model, items={1: "red mug", 2: "red cup", 3: "tea"}) as db:
        assert get_rows(db.similar_items(1, model="m"), "neighbor_id", "overlap") == [(2, 0)]
        db.sql("UPDATE cf_items SET title = CASE item_id WHEN 2 THEN 'cup' ELSE 'red mug' END")
        assert db.status().models[0].pending == "words"
        assert db.refresh("m")["m"].status == "built"
        assert list(db.similar_items(1, model="m").neighbor_id) == [3]


@pytest.mark.slow
def test_lift_shrinks_the_similarity_of_an_unpopular_neighbor():
    # Item 1 has 4 users. One is the only user of item 2, and two are among the 8 users of item 3.
    pairs = [(user, 1) for user in range(4)] + [(0, 2)] + [(user, 3) for user in range(2, 10)]
    columns = ("neighbor_id", "similarity")
    with build_database(pairs, "also_bought") as db:
        assert get_rows(db.similar_items(1, model="m"), *columns) == [(2, 0.5), (3, pytest.approx(2 / 32**0.5))]
        rebuild_model(db, Model.preset("also_bought", lift=1, trend=(0, 0, 0, 1)))
        expected = [(3, pytest.approx(2 / 32**0.5 * 9 / 22)), (2, pytest.approx(0.5 * 2 / 15))]
        assert get_rows(db.similar_items(1, model="m"), *columns) == expected
        assert get_rows(db.sql("FROM cf_m_similar(1)"), *columns) == expected
