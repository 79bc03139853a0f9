"""Stored neighbors: their relation to the similarity view, to row order and to `max_interactions`."""

import numpy as np
import pandas as pd
import pytest

from cfsql import Model
from tests.helpers import internals
from tests.helpers.assertions import assert_frames_close, assert_same_lists
from tests.helpers.data import make_ratings
from tests.helpers.stores import build_database, read_table, rebuild_model


def shuffle_stored_ratings(db, ratings, seed):
    shuffled = ratings.sample(frac=1, random_state=seed)
    columns = [shuffled[name].tolist() for name in ("user_id", "item_id", "rating")]
    db.sql("DELETE FROM cf_ratings; SET threads = 1")
    db.sql("INSERT INTO cf_ratings SELECT unnest(?), unnest(?), unnest(?), NULL", columns)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "preset"), list(enumerate(internals.list_formula_presets())))
def test_neighbors_are_top_of_view_for_any_row_order_and_engine(seed, preset):
    keep = 1 + seed % 6
    ratings = make_ratings(seed, integer=True)
    model = internals.make_preset_with_applicable(preset, keep=keep, auto=False, store=4)
    strength = "abs(similarity)" if model.negatives == "strongest" else "similarity"
    rank = f"row_number() OVER (PARTITION BY {model.by}_id ORDER BY round({strength}, 9) DESC, neighbor_id)"
    with build_database(ratings, model) as db:
        neighbors = read_table(db, "cf_m_neighbors")
        recommendations = read_table(db, "cf_m_recommendations")
        top_of_view = db.sql(f"SELECT * EXCLUDE overlap FROM cf_m_similarity QUALIFY {rank} <= {keep} ORDER BY 1, 2")
        assert_frames_close(neighbors, top_of_view)

        shuffle_stored_ratings(db, ratings, seed)
        rebuild_model(db, model)
        assert_frames_close(read_table(db, "cf_m_neighbors"), neighbors)
        assert_frames_close(read_table(db, "cf_m_recommendations"), recommendations)

        rebuild_model(db, model, "kernel")
        assert_same_lists(read_table(db, "cf_m_neighbors"), neighbors, "similarity")
        assert_same_lists(read_table(db, "cf_m_recommendations"), recommendations, "score")


@pytest.mark.slow
def test_max_interactions_keeps_latest_rows_of_each_user():
    ratings = make_ratings()
    ratings["rated_at"] = pd.to_datetime(1.7e9 + np.arange(len(ratings)) * 7919 % 1000, unit="s")
    latest = ratings.sort_values("rated_at").groupby("user_id").tail(5)
    with build_database(latest, "also_bought") as db:
        expected = read_table(db, "cf_m_neighbors")
    for engine in ("sql", "kernel"):
        with build_database(ratings, Model.preset("also_bought", max_interactions=5, store=9), engine=engine) as db:
            assert_frames_close(read_table(db, "cf_m_neighbors"), expected)
            assert read_table(db, "cf_m_recommendations").merge(ratings, on=["user_id", "item_id"]).empty


def test_similar_items_never_lead_with_negative_weight():
    with build_database(make_ratings(), Model.preset("ease", l2=1)) as db:
        assert read_table(db, "cf_m_neighbors").similarity.min() < -0.2
        for item in range(101, 126):
            assert db.similar_items(item, 5, "m").similarity.min() > 0
