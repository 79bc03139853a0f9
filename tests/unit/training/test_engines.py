"""The SQL and kernel engines give the same model, in blocks of any size."""

import pytest

from cfsql import Model
from tests.helpers import internals
from tests.helpers.assertions import assert_frames_close, assert_same_lists
from tests.helpers.data import make_order_lines, make_ratings, make_seasonal_purchases
from tests.helpers.stores import build_database, read_table


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["also_bought", "walk", "bm25", "ease"])
def test_engines_and_views_agree_on_events(preset):
    model = Model.preset(preset, store=5, keep=1000, event_weights={"wishlist": 0})
    with build_database(make_order_lines(), model) as db:
        neighbors = read_table(db, "cf_m_neighbors")
        lists = read_table(db, "cf_m_recommendations")
        assert_frames_close(read_table(db, "cf_m_similarity").drop(columns="overlap"), neighbors)
        assert_frames_close(db.recommend(n=5, model="m", exclude=[]), lists)
        db.refresh("m", engine="kernel", force=True)
        assert_frames_close(read_table(db, "cf_m_neighbors"), neighbors, 1e-6)
        assert_same_lists(read_table(db, "cf_m_recommendations").fillna(0), lists.fillna(0), "score")


@pytest.mark.slow
def test_engines_agree_on_new_items(monkeypatch):
    internals.force_kernel_for_new_items(monkeypatch)
    purchases, catalog = make_seasonal_purchases(users=60)
    model = Model.preset("also_bought", keep=3)
    neighbors = {}
    for engine in ("sql", "kernel"):
        with build_database(purchases[purchases.item_id < 45], model, items=catalog, engine=engine) as db:
            neighbors[engine] = read_table(db, "cf_m_neighbors")
    assert set(range(45, 60)) <= set(neighbors["sql"].item_id)
    assert_same_lists(neighbors["sql"], neighbors["kernel"], "similarity")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["also_bought", "knn_with_means", "ease"])
def test_block_size_changes_no_result(preset, monkeypatch):
    ratings = make_ratings()
    model = Model.preset(preset, store=20, keep=5, because=True)

    def compute_results(engine):
        with build_database(ratings, model, engine=engine) as db:
            predictions = db.predict(ratings[["user_id", "item_id"]], "m")
            return read_table(db, "cf_m_neighbors"), read_table(db, "cf_m_recommendations"), predictions

    expected_results = compute_results("sql")
    internals.shrink_training_blocks(monkeypatch)
    for engine in ("sql", "kernel"):
        for actual, expected in zip(compute_results(engine), expected_results, strict=True):
            assert_frames_close(actual, expected)


@pytest.mark.slow
def test_events_aggregated_in_blocks_give_same_lists(monkeypatch):
    with build_database(make_order_lines(), Model.preset("again", auto=False), engine="auto") as db:
        expected = read_table(db, "cf_m_recommendations")
        internals.shrink_event_blocks(monkeypatch, db)
        db.refresh("m", force=True)
        assert_frames_close(read_table(db, "cf_m_recommendations"), expected)


@pytest.mark.slow
def test_text_too_large_for_kernel_is_compared_in_sql(empty_db, monkeypatch):
    empty_db.load_ratings([(1, "a"), (1, "b"), (2, "c")])
    empty_db.load_items({"a": "x y", "b": "z", "c": "x"})
    empty_db.define("m", Model.preset("also_bought", words_weight=1))
    internals.force_engine(monkeypatch, "kernel")
    internals.make_text_exceed_kernel_memory(monkeypatch)
    assert empty_db.refresh("m")["m"].engine == "kernel"
    assert set(empty_db.similar_items("a", model="m").neighbor_id) == {"b", "c"}
