"""Published accuracy figures, agreement of the engines and peak memory on MovieLens."""

import subprocess
import sys

import pytest

import cfsql
from cfsql import PRESETS, Model
from tests.helpers.assertions import assert_same_lists
from tests.helpers.paths import ROOT
from tests.helpers.rating_accuracy import measure_stars_rmse, read_ratings
from tests.helpers.stores import build_database, read_table, rebuild_model

pytestmark = pytest.mark.slow

STAR_WARS_ID = 50
# On the first fold of MovieLens 100K, from the implementation that each preset reproduces.
REFERENCE_RMSE = {
    "user_pearson": 0.9497,
    "user_cosine": 0.9575,
    "item_cosine": 0.9967,
    "knn_basic": 0.9889,
    "knn_with_means": 0.9649,
    "knn_with_zscore": 0.9635,
    "knn_baseline": 0.9418,
}
LOAD_REFRESH_AND_PRINT_PEAK_MEMORY = r"""
import sys, cfsql
from tests.helpers.process_memory import get_peak_memory
_, store_path, data_directory = sys.argv
with cfsql.connect(store_path) as db:
    db.load_ratings(f"{data_directory}/ratings.csv.gz")
    db.load_items(f"{data_directory}/movies.dat")
    db.refresh()
    assert db.recommend(1).title.str.contains(r"\(\d{4}\)").sum() == 10
print(get_peak_memory())
"""


@pytest.fixture(scope="module")
def first_fold(data):
    with cfsql.connect() as db:
        db.load_ratings(data / "ml-100k" / "u1.base")
        yield db


@pytest.mark.parametrize("preset", REFERENCE_RMSE)
def test_rmse_equals_the_reference_implementation(first_fold, data, preset):
    result = first_fold.evaluate(Model.preset(preset), test=data / "ml-100k" / "u1.test")
    assert result["rmse"] == pytest.approx(REFERENCE_RMSE[preset], abs=0.003)


@pytest.mark.parametrize(("relative_path", "max_rmse"), [("ml-100k/u.data", 0.911), ("ml-1m/ratings.csv.gz", 0.847)])
def test_rmse_of_stars(data, relative_path, max_rmse):
    assert measure_stars_rmse(read_ratings(data / relative_path), seed=0) <= max_rmse


@pytest.fixture(scope="module")
def few_users(data):
    """The first 200 users' ratings of the first 500 items of MovieLens 100K."""
    ratings = read_ratings(data / "ml-100k" / "u.data")
    with cfsql.connect() as db:
        db.load_ratings(ratings[(ratings.user_id <= 200) & (ratings.item_id <= 500)])
        yield db


@pytest.mark.parametrize("preset", [name for name in PRESETS if name not in ("top", "popular", "rising")])
def test_sql_and_kernel_engines_agree(few_users, preset):
    model = Model.preset(preset, auto=False)
    value_columns = {"cf_m_neighbors": "similarity"}
    if model.aggregate == "sum":
        model = model.replace(store=10)
        value_columns["cf_m_recommendations"] = "score"
    rebuild_model(few_users, model, "sql")
    expected = {table: read_table(few_users, table) for table in value_columns}
    rebuild_model(few_users, model, "kernel")
    for table, value_column in value_columns.items():
        assert_same_lists(read_table(few_users, table), expected[table], value_column)


def test_default_refresh_of_movielens_1m_takes_under_2_gb(data, tmp_path):
    command = [sys.executable, "-c", LOAD_REFRESH_AND_PRINT_PEAK_MEMORY, tmp_path / "s.duckdb", data / "ml-1m"]
    assert float(subprocess.check_output(command, cwd=ROOT)) < 2000


def test_nearest_neighbor_of_star_wars_is_its_sequel(data):
    directory = data / "ml-100k"
    with build_database(directory / "u.data", "also_bought", items=directory / "u.item", engine="auto") as db:
        assert db.similar_items(STAR_WARS_ID, 1, "m").title[0] == "Return of the Jedi (1983)"


def test_similar_items_of_top_have_at_least_five_common_users(data):
    with cfsql.connect() as db:
        db.load_ratings(data / "ml-100k" / "u.data")
        assert "lifted by" in db.refresh("top")["top"].tuned
        for item_id in (1, STAR_WARS_ID, 100):
            assert db.similar_items(item_id, 5).overlap.min() >= 5
