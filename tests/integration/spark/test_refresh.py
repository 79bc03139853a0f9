"""A refresh on the Spark engine stores the same results as one in DuckDB."""

import shutil

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from cfsql.config.presets import PRESETS
from cfsql.spark import Spark, executor, kernel_products, partitioning, sql_products
from tests.helpers.data import make_order_lines, make_ratings
from tests.helpers.paths import REFERENCE
from tests.helpers.spark import (
    add_id_prefix,
    assert_engines_match_duckdb,
    assert_results_close,
    make_sql_only_engine,
    read_results,
    use_time_zone,
)
from tests.helpers.stores import BLENDED_MODEL, build_database, rebuild_model

pytestmark = pytest.mark.spark


def test_active_session_is_used_and_restored(spark):
    settings = spark.session.conf
    with use_time_zone(spark, "Asia/Tokyo"):
        expected = {key: settings.get(key) for key in ("spark.sql.session.timeZone", *executor.SESSION_SETTINGS)}
        model = Model.preset("pearsonR", store=5, repeats=True, min_k=2)
        assert_engines_match_duckdb(make_ratings(), model, ["spark"])
        assert {key: settings.get(key) for key in expected} == expected
    assert not spark.session.sql("SHOW VIEWS").collect()


@pytest.mark.parametrize("preset", ["together", "again"])
def test_order_models_with_dismissals_match_duckdb(spark, empty_db, preset):
    empty_db.load_ratings(make_order_lines())
    empty_db.dismiss({3: [104, 105]})
    expected = read_results(rebuild_model(empty_db, Model.preset(preset, auto=False, store=5)))
    assert empty_db.refresh("m", engine=spark, force=True)["m"].engine == "spark"
    assert_results_close(read_results(empty_db), expected)


def test_missing_kernel_falls_back_to_sql_with_a_note(spark, monkeypatch):
    monkeypatch.setattr(spark.session.sparkContext, "pythonExec", shutil.which("false"))
    # Every session refuses to change this setting, which must not fail the refresh either.
    monkeypatch.setitem(executor.SESSION_SETTINGS, "spark.sql.warehouse.dir", "other")
    with build_database(make_ratings(), "also_bought") as db:
        expected = read_results(db)
        report = db.refresh("m", engine=Spark(spark.session), force=True)
        assert "install this version of cfsql" in str(report)
        assert_results_close(read_results(db), expected)


def test_failure_raises_one_line_and_changes_nothing(spark, tmp_path, monkeypatch):
    failing_frame = spark.session.sql("SELECT int(raise_error('injected failure')) AS value FROM range(2)")
    monkeypatch.setattr(kernel_products, "compute_neighbors", lambda *_: failing_frame)
    message = r"^Could not build 'm'.*Spark failed while computing neighbors: .*injected failure.*$"
    with build_database(make_ratings(), Model.preset("also_bought", store=5)) as db:
        expected = read_results(db)
        with pytest.raises(cfsql.QueryError, match=message):
            db.refresh("m", engine=Spark(spark.session, staging=tmp_path), force=True)
        assert_results_close(read_results(db), expected)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_filters_and_contributors_match_duckdb_across_tiles(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(sql_products, "TILE_SIDE", 3)  # splits every user
    monkeypatch.setattr(partitioning, "BLOCK_CELLS", 130)  # splits every matrix
    ratings = add_id_prefix(make_ratings())
    item_ids = sorted(set(ratings.item_id))
    catalog = pd.DataFrame({"item_id": item_ids, "stock": range(len(item_ids))})
    filters = {"where": "stock // 2 > 0", "allow": item_ids[:20], "exclude": item_ids[5:7]}
    model = Model.preset(
        "walk", keep=3, store=12, because=True, recency=0.5, max_history=5, max_interactions=8, **filters
    )
    staging = tmp_path / "a [b] rank=1 %20"
    staging.mkdir()
    engines = [Spark(spark.session, staging=staging, kernel=kernel) for kernel in (True, False)]
    assert_engines_match_duckdb(ratings, model, engines, items=catalog)
    assert not list(staging.iterdir())


@pytest.mark.slow
def test_event_weights_match_duckdb(spark):
    model = Model.preset("also_bought", store=5, event_weights={"wishlist": 0})
    assert_engines_match_duckdb(make_order_lines(), model, [spark])


@pytest.mark.slow
def test_blended_model_matches_duckdb(spark):
    titles = {item: f"red{item % 3} mug{item % 5}" for item in range(101, 126)}
    engines = [spark, make_sql_only_engine(spark)]
    assert_engines_match_duckdb(make_ratings(integer=True), BLENDED_MODEL, engines, items=titles)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [name for name in PRESETS if name not in ("ease", "together", "again")])
def test_preset_matches_duckdb(spark, preset):
    engines = [spark, make_sql_only_engine(spark)]
    assert_engines_match_duckdb(REFERENCE / "ratings.csv", Model.preset(preset, store=10), engines, scale=(1, 5))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["also_bought", "stars"])
def test_movielens_with_text_ids_matches_duckdb(spark, data, preset):
    ratings = pd.read_csv(data / "ml-100k" / "u.data", sep="\t", names=["user_id", "item_id", "rating", "time"])
    engines = [spark, make_sql_only_engine(spark)]
    assert_engines_match_duckdb(add_id_prefix(ratings), Model.preset(preset, keep=50, store=10), engines)
