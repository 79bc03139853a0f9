"""Dates and times of day are detected and parsed as UTC timestamps."""

from datetime import datetime

import duckdb
import pytest

from cfsql.errors import DataError
from tests.helpers.data import make_csv
from tests.helpers.loading import stage_rows
from tests.helpers.stores import read_rows
from tests.helpers.time_samples import TIMES

EXPECTED_TIME = datetime(2024, 1, 31, 14, 30)


@pytest.mark.parametrize("time_text", TIMES)
def test_every_time_format_is_parsed_as_utc(shared_connection, write_file, time_text):
    shared_connection.set_option("TimeZone", "Asia/Tokyo")
    assert stage_rows(shared_connection, write_file(f"user;item;date\n1;2;{time_text}\n"), column_count=4) == [
        (1, 2, None, EXPECTED_TIME)
    ]


def test_space_separator_does_not_split_a_timestamp(shared_connection, write_file):
    assert stage_rows(shared_connection, write_file("1 2 3 2024-01-31 14:30:00\n"), column_count=4) == [
        (1, 2, 3, EXPECTED_TIME)
    ]


@pytest.mark.parametrize(
    ("extra_line", "options", "expected"),
    [
        ("", {"day_first": True}, datetime(2024, 2, 1)),
        ("", {"day_first": False}, datetime(2024, 1, 2)),
        ("2,2,13/02/2024", {}, datetime(2024, 2, 1)),
    ],
)
def test_option_or_another_row_resolves_an_ambiguous_date(shared_connection, extra_line, options, expected):
    source = make_csv("user,item,date", "1,1,01/02/2024", extra_line)
    assert (1, 1, None, expected) in stage_rows(shared_connection, source, column_count=4, **options)


@pytest.mark.slow
@pytest.mark.parametrize("header", ["Sale Date", "date_out", "Kaufdatum"])
@pytest.mark.parametrize("date_text", ["2024-01-31", "31/01/2024", "31 Jan 2024", "45322", "20240131", "1706659200"])
def test_a_column_of_dates_is_the_time(empty_db, header, date_text):
    report = empty_db.load_ratings(
        make_csv(f"household_id,basket_id,sku,birth_date,{header}", f"7,1,x,1980-05-06,{date_text}")
    )
    assert report.columns == {"user": "household_id", "item": "sku", "time": header, "order": "basket_id"}
    assert "Not used: ['birth_date']" in str(report)
    assert read_rows(empty_db, "SELECT rated_at FROM cf_ratings") == [(datetime(2024, 1, 31),)]


def test_dates_that_are_constant_for_each_item_are_reported_and_unused(empty_db):
    lines = [f"{user},{item},2020-01-0{item},170000000{user % 10}" for user in range(15) for item in (1, 2)]
    report = empty_db.load_ratings(make_csv("user,item,added,moment", *lines))
    assert "time" not in report.columns
    assert "If one of ['added', 'moment'] dates them, name it with time=." in str(report)


@pytest.mark.parametrize(
    "lines",
    [
        ["Date,Time,user,item", "2020-03-01,14:58:11,101,bun"],
        ["Time,Day,user,item", "2:58:11 PM,01.03.2020,101,bun"],
        ["2020-03-01,14:58:11,101,bun"],
        ["101,14:58:11,bun,2020-03-01"],
    ],
)
def test_a_date_and_a_time_of_day_are_one_time(empty_db, lines):
    empty_db.load_ratings(make_csv(*lines))
    assert read_rows(empty_db, "FROM cf_ratings") == [(101, "bun", None, datetime(2020, 3, 1, 14, 58, 11))]


def test_typed_date_and_time_columns_are_combined(empty_db):
    query = """SELECT 1 AS user, 2 AS item, DATE '2020-03-01' AS date, TIME '14:58:11' AS time"""
    empty_db.load_ratings(duckdb.sql(query).to_arrow_table())
    assert read_rows(empty_db, "SELECT rated_at FROM cf_ratings") == [(datetime(2020, 3, 1, 14, 58, 11),)]


def test_dates_are_refused_as_ids_with_no_header(empty_db):
    with pytest.raises(DataError, match=r"user=1 .* dates or times of day, which are not ids"):
        empty_db.load_ratings(make_csv("2020-03-01,09:58:11,101,bun"), user=1, rating=False)


def test_a_date_in_the_future_is_named_and_can_be_corrected(empty_db):
    header = "user,item,rating,date,order_id"
    future_lines = (header, "1,1,5,2099-01-01,7")
    assert "line 2 of the input: ['1', '1', '5', '2099-01-01', '7'] is in the future" in str(
        empty_db.load_ratings(make_csv(*future_lines))
    )
    assert not empty_db.load_ratings(make_csv(*future_lines)).changed
    assert empty_db.load_ratings(make_csv(header, "1,1,2,2019-01-01,7")).updated == 1
    assert read_rows(empty_db, "FROM cf_ratings") == [(1, 1, 2, datetime(2019, 1, 1))]
    assert list(empty_db.sql("FROM cf_events").happened_at) == [datetime(2019, 1, 1)]
    assert empty_db.load_ratings(make_csv(*future_lines)).updated == 0
