"""`build` computes the same results as a refresh, and overwrites only an earlier build."""

import re
import shutil

import pytest

import cfsql
from cfsql import Model
from cfsql.spark import build, import_results
from tests.helpers.assertions import assert_frames_close
from tests.helpers.clicks import make_clicks
from tests.helpers.data import make_order_lines, make_ratings
from tests.helpers.paths import ROOT
from tests.helpers.spark import (
    TOLERANCE,
    assert_results_close,
    build_and_import,
    read_results,
    use_time_zone,
    write_parquet,
)
from tests.helpers.stores import BLENDED_MODEL, build_database, read_rows

pytestmark = pytest.mark.spark


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def existing_output(finished_build):
    """The output directory of a finished build. The test fails if any of its files changes."""
    expected = read_files(finished_build.output_directory)
    yield finished_build.output_directory
    assert read_files(finished_build.output_directory) == expected


def test_earlier_build_needs_replace(spark, finished_build, existing_output):
    with pytest.raises(cfsql.StoreError, match="contains an earlier build"):
        build(finished_build.source_path, existing_output, spark=spark)


def test_source_inside_the_output_is_not_replaced(spark, existing_output):
    with pytest.raises(cfsql.StoreError, match="would be replaced"):
        build(existing_output / "ratings", existing_output, spark=spark, replace=True)


def test_cached_source_inside_the_output_is_not_replaced(spark, existing_output):
    cached = spark.session.read.parquet(str(existing_output / "ratings")).cache()
    cached.count()
    with pytest.raises(cfsql.StoreError, match="would be replaced"):
        build(cached.where("user_id IS NOT NULL"), existing_output, spark=spark, replace=True)
    cached.unpersist()


def test_missing_source_is_refused(spark, existing_output, tmp_path):
    with pytest.raises(cfsql.DataError, match="finds no ratings"):
        build(tmp_path / "missing", existing_output, spark=spark, replace=True)


def test_unusable_values_are_refused_before_the_first_write(spark, finished_build, existing_output):
    with pytest.raises(cfsql.NotReadyError, match="purchases"):
        build(finished_build.source_path, existing_output, "stars", spark=spark, replace=True, rating=False)


def test_unrelated_files_are_not_replaced(spark, finished_build, tmp_path):
    (tmp_path / "neighbors").mkdir()
    (tmp_path / "neighbors" / "unrelated.txt").write_text("unrelated")
    expected = read_files(tmp_path)
    with pytest.raises(cfsql.StoreError, match="cfsql did not write it"):
        build(finished_build.source_path, tmp_path, spark=spark, replace=True)
    assert read_files(tmp_path) == expected


def list_distinct_examples():
    """Return the code blocks of the current page and of each released one. Equal pages need only one run."""
    pages = ["docs/spark.md", "tests/released/0001/examples/spark.txt", "tests/released/0003/examples/spark.txt"]
    return sorted({tuple(re.findall(r"```py\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)) for page in pages})


@pytest.mark.parametrize("examples", list_distinct_examples())
def test_documented_examples_run(spark, tmp_path, monkeypatch, examples):
    monkeypatch.chdir(tmp_path)
    write_parquet(make_ratings(), tmp_path / "ratings.parquet")
    namespace = {}
    for example in examples:
        exec(example, namespace)
    assert len(namespace["picks"]) == 10


@pytest.mark.slow
def test_events_match_duckdb(spark, tmp_path):
    events = make_order_lines()
    model = Model.preset("also_bought", store=5, event_weights={"wishlist": 0})
    report, store_path = build_and_import(spark, events, model, tmp_path)
    assert report.guests == events.user_id.isna().sum()
    assert report.rows["events"] == len(events)
    with cfsql.connect(store_path) as db, build_database(events, model) as expected_db:
        assert_results_close(read_results(db), read_results(expected_db))
        query = "FROM cf_events ORDER BY ALL"
        assert_frames_close(db.sql(query), expected_db.sql(query))
        assert_frames_close(db.recommend(3, 9, "m"), expected_db.recommend(3, 9, "m"), TOLERANCE)
        assert not db.refresh("m").changed


@pytest.mark.slow
def test_next_on_sessions_matches_duckdb(spark, tmp_path):
    clicks = make_clicks()
    model = Model.preset("next", auto=False, store=5)
    _, store_path = build_and_import(spark, clicks, model, tmp_path)
    with cfsql.connect(store_path) as db, build_database(clicks, model) as expected_db:
        assert_results_close(read_results(db), read_results(expected_db))
        assert not db.refresh("m").changed


@pytest.mark.slow
def test_blend_without_words_matches_duckdb(spark, tmp_path):
    ratings = make_ratings(integer=True)
    model = BLENDED_MODEL.replace(words_weight=0)
    _, store_path = build_and_import(spark, ratings, model, tmp_path)
    with cfsql.connect(store_path) as db, build_database(ratings, model) as expected_db:
        assert_results_close(read_results(db), read_results(expected_db))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["top", "together", "again", "trending"])
def test_settings_from_tuned_in_match_duckdb(spark, tmp_path, name):
    events = make_order_lines()
    sample_path = tmp_path / "sample.duckdb"
    with cfsql.connect(sample_path) as db:
        db.load_ratings(events)
        db.load_items({item: f"red{item % 3} mug{item % 5}" for item in set(events.item_id)})
        db.define(name, BLENDED_MODEL if name == "top" else Model.preset(name, store=5))
        db.refresh(name)
        expected = read_results(db, name)
    with use_time_zone(spark, "America/New_York"):
        _, store_path = build_and_import(spark, events, name, tmp_path, tuned_in=sample_path)
    with cfsql.connect(store_path) as db:
        assert_results_close(read_results(db), expected)
        assert read_rows(db, "SELECT min(happened_at) FROM cf_events") == [(events.time.min(),)]


@pytest.mark.slow
def test_replace_overwrites_an_earlier_build_and_empties_obsolete_parts(spark, finished_build, tmp_path):
    output_directory = shutil.copytree(finished_build.output_directory, tmp_path / "output")
    model = Model.preset("pearsonR+", normalize="baseline", baseline_rounds=3)
    build(finished_build.source_path, output_directory, model, spark=spark, replace=True)
    assert not spark.session.read.parquet(str(output_directory / "recommendations")).count()
    import_results(tmp_path / "shop.duckdb", output_directory, "m")
    with cfsql.connect(tmp_path / "shop.duckdb") as db, build_database(finished_build.ratings, model) as expected_db:
        assert_results_close(read_results(db), read_results(expected_db))
