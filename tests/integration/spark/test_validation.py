"""A build parses and checks ratings as a load does."""

import pandas as pd
import pytest

import cfsql
from cfsql.ingest.options import LoadOptions
from cfsql.spark import build, import_results
from cfsql.spark.validation import validate_ratings
from tests.helpers.assertions import assert_frames_close
from tests.helpers.spark import assert_results_close, read_results, write_parquet
from tests.helpers.stores import read_rows, read_table, rebuild_model
from tests.helpers.time_samples import TIMES

pytestmark = pytest.mark.spark

# A source has one date order, and a spreadsheet's day number is recognized only in a column of such numbers.
SPREADSHEET_TIME = "45322.6041666667"
DAY_FIRST_TIMES = [time for time in TIMES if time != SPREADSHEET_TIME and not time.startswith("1/31")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1, 2, double('inf'), 0", r"'1, 2, Infinity, 0'.*not clearly a finite number"),
        ("1, 2, 9, 0", "outside the scale"),
        ("1, 2, 3, 'soon'", "time cannot be read"),
        ("1e17, 2, 3, 0", "lost digits"),
        ("1, array(2), 3, 0", "cannot be the item"),
        ("1, 2, double('nan'), 0", "No row is usable"),
    ],
)
def test_invalid_row_is_refused(spark, tmp_path, row, message):
    ratings = spark.session.sql(f"SELECT * FROM VALUES ({row}) AS t(user, item, rating, time)")
    with pytest.raises(cfsql.DataError, match=message):
        build(ratings, tmp_path / "output", scale=(1, 5))
    assert not list(tmp_path.iterdir())


def test_orders_without_a_user_column_are_refused(spark, tmp_path):
    orders = spark.session.sql("SELECT 1 AS order_id, 2 AS item_id")
    with pytest.raises(cfsql.DataError, match="has no user column"):
        build(orders, tmp_path / "output", user=False)


def test_build_between_tables_skips_the_same_rows_as_a_load(spark, empty_db, tmp_path):
    ratings = pd.DataFrame(
        [
            ("1", "007", 5.0, 1_700_000_000),
            ("1.0", "007", 2.0, 1_700_000_060_000),
            ("2", "7", 0.0, 20240131),
            ("2", "007", 3.0, None),
            (None, "7", 1.0, None),
            ("3", " ", 1.0, None),
            ("3", "7", None, None),
            ("4", "7", float("inf"), None),
        ],
        columns=["customerId", "sku", "stars", "timestamp"],
    )
    source_path = write_parquet(ratings, tmp_path / "ratings.parquet")
    spark.session.read.parquet(str(source_path)).write.saveAsTable("raw_ratings")
    report = build("table:raw_ratings", "table:results", "popular", spark=spark, skip_bad_rows=True)
    import_results(tmp_path / "shop.duckdb", "table:results", "m", spark=spark)
    load_report = empty_db.load_ratings(ratings, skip_bad_rows=True)
    assert report.repeats == load_report.repeats == 1
    assert sum(report.skipped.values()) == load_report.skipped == 4
    with cfsql.connect(tmp_path / "shop.duckdb") as db:
        assert_frames_close(read_table(db, "cf_ratings"), read_table(empty_db, "cf_ratings"))
        assert_results_close(read_results(db), read_results(rebuild_model(empty_db, report.model)))


@pytest.mark.parametrize(
    "times",
    [
        [*DAY_FIRST_TIMES, "Wed, 31 Jan 2024 14:30:00 GMT", "2024-01-31 14:30:00.25", "20240131", "soon", "", "n/a"],
        ["2019", "2024"],
        [SPREADSHEET_TIME],
    ],
    ids=["mixed", "years", "spreadsheet"],
)
def test_ids_numbers_and_times_are_parsed_as_in_a_load(spark, empty_db, tmp_path, times):
    users = [f"{index}.0" for index in range(len(times))]
    ratings = pd.DataFrame({"user": users, "item": "3.000", "rating": "4,5", "time": times})
    source = spark.session.read.parquet(str(write_parquet(ratings, tmp_path / "ratings.parquet")))
    with spark.open_executor("reading") as executor:
        validated = validate_ratings(executor, source, "the source", LoadOptions(skip_bad_rows=True))
        rows = sorted(tuple(row) for row in executor.fetch_rows(validated.ratings))
    assert sum(validated.skipped_counts.values()) == empty_db.load_ratings(ratings, skip_bad_rows=True).skipped
    assert rows == read_rows(empty_db, "FROM cf_ratings ORDER BY user_id")
