"""A refresh runs only the stages whose SQL or inputs changed, and stores the same tables as a first build."""

from contextlib import contextmanager

import pandas as pd
import pytest

from cfsql import Model
from cfsql.queries import cold_start, digests, macros, similarity
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_ratings, make_seasonal_purchases
from tests.helpers.stores import build_database, connect_to_copy, read_table, rebuild_model

pytestmark = pytest.mark.slow

SCALE = (1, 5)
# A grade affects a similarity only where there are events, which the order ids create.
RATINGS = make_ratings(integer=True).assign(order_id=lambda ratings: ratings.user_id)
# Items 126 and 127 have no ratings.
CATALOG = pd.DataFrame(
    [{"item_id": item, "title": f"color{item % 3} shape{item % 5}", "stock": item % 2} for item in range(101, 128)]
)
PLAIN_MODEL = Model.preset("also_bought", min_rating=2, store=3)
BASE_MODELS = {
    "plain": PLAIN_MODEL,
    "graded": PLAIN_MODEL.replace(graded=True),
    "likes_only": PLAIN_MODEL.replace(likes_only=True),
    "middle": PLAIN_MODEL.replace(likes_only=True, min_rating="middle"),
    "ease": Model.preset("ease", store=3),
    "stars": Model.preset("stars", auto=False, store=3),
}


@pytest.fixture(scope="module")
def get_base_store(tmp_path_factory):
    """A function that returns the path of a store in which BASE_MODELS[name] is built as m. Each is built once."""
    directory = tmp_path_factory.mktemp("base_stores")

    def get_path(name):
        path = directory / f"{name}.duckdb"
        if not path.exists():
            build_database(RATINGS, BASE_MODELS[name], scale=SCALE, items=CATALOG, path=path).close()
        return path

    return get_path


@pytest.fixture
def plain_db(get_base_store, tmp_path):
    with connect_to_copy(get_base_store("plain"), tmp_path) as db:
        yield db


def refresh_and_get_status(db):
    return db.refresh("m", engine="sql")["m"].status


def read_model_tables(db):
    return [read_table(db, "cf_m_neighbors"), read_table(db, "cf_m_recommendations")]


def assert_same_as_first_build(db, model):
    actual_tables = read_model_tables(db)
    db.drop("m")
    for actual, expected in zip(actual_tables, read_model_tables(rebuild_model(db, model)), strict=True):
        assert_frames_close(actual, expected)


def clear_sql_caches():
    macros.compile_definitions.cache_clear()
    digests.compute_neighbors_digest.cache_clear()
    digests.compute_lists_digest.cache_clear()


@contextmanager
def simulate_release(module, name, value):
    """Generate SQL as would a release in which `module` has another `value` for `name`."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, name, value)
            clear_sql_caches()
            yield
    finally:
        clear_sql_caches()


@pytest.mark.parametrize(
    ("base_name", "setting", "value", "expected_status"),
    [
        ("plain", "min_rating", 4, "rescored"),
        ("plain", "recency", 1, "rescored"),
        ("plain", "window", 0.3, "rescored"),
        ("plain", "max_history", 2, "rescored"),
        ("plain", "k", 2, "rescored"),
        ("plain", "store", 5, "rescored"),
        ("plain", "where", "stock > 0", "rescored"),
        ("plain", "similarity", "walk", "built"),
        ("plain", "keep", 3, "built"),
        ("plain", "min_support", 3, "built"),
        ("plain", "shrinkage", 10, "built"),
        ("plain", "max_interactions", 4, "built"),
        ("plain", "next_weight", 1, "built"),
        ("plain", "words_weight", 1, "built"),
        ("plain", "graded", True, "built"),
        ("plain", "likes_only", True, "built"),
        ("graded", "min_rating", 4, "built"),
        ("graded", "recency", 1, "rescored"),
        ("graded", "window", 0.3, "rescored"),
        ("graded", "max_history", 2, "rescored"),
        ("likes_only", "min_rating", 4, "built"),
        ("likes_only", "recency", 1, "rescored"),
        ("likes_only", "window", 0.3, "rescored"),
        ("likes_only", "max_history", 2, "rescored"),
        ("ease", "l2", 10, "built"),
        ("stars", "damping", 2, "rescored"),
        ("stars", "bias_damping", 50, "built"),
    ],
)
def test_changed_setting_gives_same_tables_as_first_build(
    get_base_store, tmp_path, base_name, setting, value, expected_status
):
    model = BASE_MODELS[base_name].replace(**{setting: value})
    with connect_to_copy(get_base_store(base_name), tmp_path) as db:
        db.define("m", model)
        assert refresh_and_get_status(db) == expected_status
        assert_same_as_first_build(db, model)


@pytest.mark.parametrize(
    ("base_name", "expected_status"), [("graded", "built"), ("middle", "built"), ("plain", "rescored")]
)
def test_changed_scale_rebuilds_neighbors_that_depend_on_it(get_base_store, tmp_path, base_name, expected_status):
    new_scale = (1, 7)
    with connect_to_copy(get_base_store(base_name), tmp_path) as db:
        db.load_ratings(RATINGS, scale=new_scale)
        assert refresh_and_get_status(db) == expected_status
        assert_same_as_first_build(db, BASE_MODELS[base_name])


def test_changed_macro_sql_only_rescores(plain_db):
    with simulate_release(macros, "DEFAULT_N", 2):
        assert plain_db.status().models[0].pending == "formulas"
        assert refresh_and_get_status(plain_db) == "rescored"
        assert len(plain_db.sql("FROM cf_m_recommend(1)")) == 2
        assert refresh_and_get_status(plain_db) == "unchanged"


def test_changed_neighbor_formula_rebuilds(plain_db):
    original_neighbors = read_table(plain_db, "cf_m_neighbors")
    with simulate_release(similarity, "finish_product", lambda config, scaled_sum: scaled_sum * scaled_sum):
        assert refresh_and_get_status(plain_db) == "built"
        assert not read_table(plain_db, "cf_m_neighbors").equals(original_neighbors)
        assert_same_as_first_build(plain_db, PLAIN_MODEL)


@pytest.mark.parametrize("constant", ["MAX_QUERY_TERMS", "MAX_ITEMS_PER_TERM", "MAX_MATCHES"])
def test_changed_cold_start_constant_rebuilds(plain_db, constant):
    assert refresh_and_get_status(plain_db) == "unchanged"
    with simulate_release(cold_start, constant, 1):
        assert refresh_and_get_status(plain_db) == "built"
        assert refresh_and_get_status(plain_db) == "unchanged"


def test_catalog_change_rebuilds_only_if_it_changes_the_text(plain_db):
    plain_db.sql("UPDATE cf_items SET stock = 9")
    assert refresh_and_get_status(plain_db) == "unchanged"
    plain_db.sql("UPDATE cf_items SET title = 'color0' WHERE item_id = 127")
    assert refresh_and_get_status(plain_db) == "built"


def test_tuning_is_reused_for_a_new_rule_but_not_for_another_preset(empty_db):
    purchases, _ = make_seasonal_purchases()
    empty_db.load_ratings(purchases.assign(rating=1 + purchases.index % 5))
    empty_db.define("m", Model.preset("top"))
    assert empty_db.refresh("m")["m"].tuned.startswith("chose")

    empty_db.define("m", Model.preset("top", store=5))
    assert empty_db.refresh("m")["m"].tuned is None

    empty_db.define("m", Model.preset("stars"))
    assert "RMSE" in empty_db.refresh("m")["m"].tuned
    pairs = [(user, purchases.item_id[0]) for user in purchases.user_id[:50]]
    assert empty_db.predict(pairs, "m").prediction.between(1, 5).all()
