"""`import_results` loads a build into a store in one transaction."""

import shutil

import pytest

import cfsql
from cfsql import Model
from cfsql.spark import import_results
from tests.helpers.assertions import assert_frames_close
from tests.helpers.commands import run_cli
from tests.helpers.spark import ID_PREFIX, assert_results_close, read_results
from tests.helpers.stores import build_database, get_rows, read_table

pytestmark = pytest.mark.spark


def read_state(db):
    return read_results(db) | {table: read_table(db, table) for table in ("cf_ratings", "cf_models")}


def test_imported_model_is_served_like_a_refreshed_one(finished_build, tmp_path):
    store_path = tmp_path / "shop.duckdb"
    process = run_cli("spark", "import", store_path, finished_build.output_directory, "--model", "m")
    assert "spark engine" in process.stdout
    user = ID_PREFIX + "3"
    with (
        cfsql.connect(store_path) as db,
        build_database(finished_build.ratings, finished_build.model, scale=(1, 5)) as expected_db,
    ):
        assert_results_close(read_results(db), read_results(expected_db))
        for table in ("cf_ratings", "cf_m_users", "cf_m_items", "cf_m_overall", "cf_m_predictions"):
            assert_frames_close(read_table(db, table), read_table(expected_db, table))
        assert len(db.sql("FROM cf_m_stored(?)", [user])) == 10
        assert get_rows(db.sql("FROM cf_refreshes"), "model", "status", "engine") == [("m", "built", "spark")]
        assert not db.refresh("m").changed
        db.rate(user, ID_PREFIX + "124", 5)
        expected_db.rate(user, ID_PREFIX + "124", 5)
        assert_frames_close(db.recommend(user, model="m"), expected_db.recommend(user, model="m"))


def test_import_keeps_other_ratings_and_omits_erased_users(finished_build, tmp_path):
    store_path = tmp_path / "shop.duckdb"
    erased_user = ID_PREFIX + "3"
    with cfsql.connect(store_path) as db:
        db.rate(7, 8, 4)
        db.forget_user(erased_user)
    import_results(store_path, finished_build.output_directory, "m")
    with cfsql.connect(store_path) as db:
        assert "7" in set(read_table(db, "cf_ratings").user_id)
        for table in ("cf_ratings", "cf_m_users", "cf_m_recommendations"):
            assert erased_user not in set(read_table(db, table).user_id)
        assert db.refresh("m").changed


def test_refused_import_changes_nothing(finished_build, tmp_path):
    store_path = tmp_path / "shop.duckdb"
    results = shutil.copytree(finished_build.output_directory, tmp_path / "results")
    with build_database("1: 1=9 2=8; 2: 1=7", Model.preset("also_bought", store=5), path=store_path) as db:
        expected = read_state(db)
    with pytest.raises(cfsql.DataError, match="outside the scale"):
        import_results(store_path, results, "m")
    shutil.rmtree(results / "neighbors")
    with pytest.raises(cfsql.DataError, match="has 0 rows, but the build wrote"):
        import_results(store_path, results, "m")
    with cfsql.connect(store_path) as db:
        assert_results_close(read_state(db), expected)
