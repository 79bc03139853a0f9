"""A load accounts for every row, and changes cf_ratings completely or not at all."""

import dataclasses
import json

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from cfsql.errors import DataError, QueryError
from cfsql.ingest import single
from cfsql.storage import metadata, registry
from tests.helpers.data import make_csv, parse_ratings
from tests.helpers.loading import (
    build_rating_model,
    count_outcomes,
    load_item_text,
    load_rating_text,
    read_ratings,
)
from tests.helpers.stores import get_rows, read_table


def test_every_row_is_accounted_for(connection):
    content = "user,item,rating\na,x,1\na,x,2\n,x,3\na,,3\na,w,NaN\na,v,\nb,x,bad\nb,y\nb,z,0\n"
    with pytest.raises(DataError, match="line 8 "):
        load_rating_text(connection, content)
    assert (read_ratings(connection), registry.list_records(connection)) == ([], {})
    report = load_rating_text(connection, content, skip_bad_rows=True)
    assert count_outcomes(report) == (2, 0, 0, 1, 6)
    assert [skip.rows for skip in report.skips] == [1, 1, 2, 1, 1]
    assert "line 9 of the input: ['b', 'y']" in str(report)
    assert json.loads(json.dumps(dataclasses.asdict(report)))["columns"]["rating"] == "rating"
    assert read_ratings(connection) == [("a", "x", 2), ("b", "z", 0)]
    assert count_outcomes(load_rating_text(connection, content, skip_bad_rows=True)) == (0, 0, 2, 1, 6)


def test_lines_are_named_inside_a_transaction(connection):
    with pytest.raises(DataError, match="line 150001 "), connection.transaction():
        load_rating_text(connection, "1,2,3\n" * 150_000 + "1,2,bad\n")
    with connection.transaction():
        load_rating_text(connection, "user,item,date\n" + "1,2,2024-01-01\n" * 3)
        load_rating_text(connection, "a,b,3\n")
        load_item_text(connection, "id,title\nb,B\n")
    assert read_ratings(connection) == [("1", "2", None), ("a", "b", 3)]


def test_latest_rating_replaces_a_stored_one(connection):
    assert count_outcomes(load_rating_text(connection, "user,item,rating,time\n1,1,5,200\n1,1,1,100\n")) == (
        1,
        0,
        0,
        1,
        0,
    )
    assert count_outcomes(load_rating_text(connection, "user,item,rating,time\n1,1,2,150\n")) == (0, 0, 1, 0, 0)
    assert count_outcomes(load_rating_text(connection, "user,item,time\n1,1,900\n1,2,900\n")) == (1, 0, 1, 0, 0)
    assert read_ratings(connection) == [(1, 1, 5), (1, 2, None)]
    assert count_outcomes(load_rating_text(connection, "user,item,rating,time\n1,1,3,300\n1,2,4,300\n")) == (
        0,
        2,
        0,
        0,
        0,
    )
    assert count_outcomes(load_rating_text(connection, "user,item,rating\n1,1,1\n1,2,4\n")) == (0, 1, 1, 0, 0)
    assert read_ratings(connection) == [(1, 1, 1), (1, 2, 4)]


def test_latest_rating_of_a_load_is_the_one_scored():
    frame = parse_ratings("a: x=5 x=1 y=3").assign(rated_at=pd.to_datetime(["2024-01-02", "2024-01-01", "2024-01-01"]))
    assert cfsql.connect().load_ratings(frame).repeats == 1
    assert build_rating_model(frame).predict("a", "new", "m") == 4
    assert build_rating_model("a: x=1 x=5 y=3").predict("a", "new", "m") == 4


def test_a_missing_rating_is_skipped():
    ratings = "a: x=2 y=1 w=nan; b: x=4 y=2 z=1"
    assert cfsql.connect().load_ratings(parse_ratings(ratings)).skipped == 1
    assert build_rating_model(ratings).predict("a", "z", "m") == 1


def test_a_rating_outside_the_scale_loads_nothing():
    db = cfsql.connect()
    with pytest.raises(cfsql.DataError, match="7"):
        db.load_ratings(parse_ratings("a: x=3 y=7"), scale=(1, 5))
    assert read_table(db, "cf_ratings").empty


def test_failed_load_declares_no_scale(connection):
    with pytest.raises(DataError, match=r"line 2 .*scale of 1 to 5"):
        load_rating_text(connection, "1,1,5\n1,2,7\n", scale=(1, 5))
    assert read_ratings(connection) == []
    assert metadata.get_scale(connection) is None


def test_declared_scale_applies_to_later_changes(connection):
    load_rating_text(connection, "1,1,5\n", scale=(1, 5))
    with pytest.raises(DataError, match="outside the scale"):
        load_rating_text(connection, "1,2,7\n")
    with pytest.raises(DataError, match="outside the scale"):
        load_rating_text(connection, "z,2,1\n", scale=(0, 1))
    with pytest.raises(DataError, match="outside the scale"):
        single.rate_item(connection, "z", 2, 0)
    assert read_ratings(connection) == [(1, 1, 5)]
    assert metadata.get_scale(connection) == (1, 5)


def test_default_models_follow_the_data(connection):
    load_rating_text(connection, "1,1\n")
    assert list(registry.list_records(connection)) == ["top"]
    single.rate_item(connection, 1, 1, 4)
    assert list(registry.list_records(connection)) == ["stars", "top"]


def test_widening_keeps_rows_and_constraints(connection):
    load_rating_text(connection, "10,7,1\n")
    assert "item_id is now text" in str(load_rating_text(connection, "10,007,2\n9007199254740993,007,3\n"))
    assert read_ratings(connection) == [(10, "007", 2), (10, "7", 1), (9007199254740993, "007", 3)]
    for row in ("(10, '7', 1, NULL)", "(11, '7', 'nan', NULL)"):
        with pytest.raises(QueryError, match="Constraint"):
            connection.execute("INSERT INTO cf_ratings VALUES " + row)


def test_where_filters_by_source_column_names(connection):
    content = "CustomerID,StockCode,Quantity,state\n1,a,2,ok\n1,b,-2,ok\n1,c,10,50%\n"
    assert count_outcomes(load_rating_text(connection, content, where="quantity > 0 AND state NOT LIKE '5%'")) == (
        1,
        0,
        0,
        0,
        2,
    )
    assert read_ratings(connection) == [(1, "a", None)]


def test_float_ids_among_text_ids_are_stored_as_integers(empty_db):
    empty_db.load_ratings(make_csv("user,item", "17850.0,1.0", "guest,1", "12.0,2"))
    assert get_rows(empty_db.sql("FROM cf_ratings ORDER BY 1"), "user_id", "item_id") == [
        ("12", 2),
        ("17850", 1),
        ("guest", 1),
    ]


@pytest.mark.parametrize("first_load", ["a large load", "a text id"])
def test_table_rebuild_preserves_custom_columns_indexes_and_comments(monkeypatch, first_load):
    monkeypatch.setattr("cfsql.ingest.ratings.MIN_ROWS_FOR_DEFERRED_KEY", 1)
    db = cfsql.connect()
    for table, column in (("cf_ratings", "rating"), ("cf_items", "item_id")):
        db.sql(f"""ALTER TABLE {table} ADD "the shop" VARCHAR DEFAULT 'web';
            CREATE INDEX {table}_mine ON {table} ({column});
            COMMENT ON TABLE {table} IS 'it''s mine'; COMMENT ON COLUMN {table}."the shop" IS 'where'""")
    additions_query = """SELECT sql FROM duckdb_indexes() UNION ALL SELECT comment FROM duckdb_tables()
        UNION ALL SELECT column_default || comment FROM duckdb_columns() WHERE comment IS NOT NULL ORDER BY 1"""
    before = db.sql(additions_query)
    db.load_ratings([(1, 1, 3), (1, 2, 4)] if first_load == "a large load" else [("0x", 1, 3), ("0x", 2, 4)])
    db.load_items({1: "One"})
    db.sql("""UPDATE cf_ratings SET "the shop" = 'till'; UPDATE cf_items SET "the shop" = 'till'""")
    db.load_ratings([("guest", "85123A", 5)])
    db.load_items({"85123A": "Heart"})
    assert db.sql(additions_query).equals(before)
    assert list(read_table(db, "cf_ratings")["the shop"]) == ["till", "till", "web"]
    assert get_rows(read_table(db, "cf_items"), "title", "the shop") == [("One", "till"), ("Heart", "web")]
    db.define("m", Model.preset("also_bought"))
    assert db.refresh("m").changed
    assert not db.refresh("m").changed
