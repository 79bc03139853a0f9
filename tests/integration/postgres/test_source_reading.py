"""Saved sources read from a PostgreSQL server that the tests start on loopback."""

import logging
import traceback
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

import cfsql
from cfsql.errors import QueryError
from cfsql.ingest import sources
from cfsql.storage import opening
from tests.helpers.loading import sync_sources
from tests.helpers.servers import PASSWORD


@pytest.fixture
def connection():
    with closing(opening.open_store(None, opening.ConnectOptions())) as connection:
        yield connection


@pytest.mark.slow
def test_ratings_and_items_are_synchronized(server, connection, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server.execute("""
        CREATE TABLE app."Reviews" AS
        SELECT (9007199254740993 + n)::numeric(20) AS customer_id, '007' AS sku, 4.5::numeric AS stars,
               '2024-01-31 16:30+02'::timestamptz AS created_at
        FROM generate_series(0, 49999) n;
        CREATE TABLE app.products AS
        SELECT '007' AS sku, E'Café, "50%"\\nb' AS name, true AS in_stock, 3 AS stock
    """)
    sources.save_source(connection, "ratings", "env:SHOP_URL", table="app.Reviews")
    sources.save_source(
        connection, "items", "env:SHOP_URL", query="SELECT * FROM app.products WHERE name LIKE 'C%' -- all"
    )
    assert [report.added for report in sync_sources(connection, tmp_path)] == [50_000, 1]
    expected = (9007199254740993, "007", 4.5, datetime(2024, 1, 31, 14, 30))
    assert connection.fetch_one("FROM cf_ratings ORDER BY user_id LIMIT 1") == expected
    assert connection.fetch_all("FROM cf_items") == [("007", 'Café, "50%"\nb', True, 3)]
    server.execute('DELETE FROM app."Reviews" WHERE customer_id % 10 = 0')
    assert [report.removed for report in sync_sources(connection, tmp_path)] == [5_000, 0]
    assert PASSWORD not in caplog.text + str(connection.fetch_all("FROM cf_settings"))


def test_a_source_only_reads(server, connection):
    server.execute("CREATE TABLE app.sales AS SELECT 1 AS user_id, 2 AS item_id")
    with pytest.raises(QueryError, match="read-only"):
        sources.save_source(connection, "ratings", "env:SHOP_URL", query="DELETE FROM app.sales RETURNING *")


def test_authentication_error_does_not_contain_the_password(postgres_url, connection, monkeypatch):
    wrong_password = PASSWORD.upper()
    monkeypatch.setenv("SHOP_URL", postgres_url.replace(PASSWORD, wrong_password))
    with pytest.raises(QueryError, match="authentication failed") as exception_info:
        sources.save_source(connection, "ratings", "env:SHOP_URL", table="t")
    assert wrong_password not in "".join(traceback.format_exception(exception_info.value))


def test_a_source_keeps_its_types(server, connection, tmp_path):
    server.execute("""
        CREATE TABLE app.sales AS
        SELECT n::numeric(20, 4) AS customer_id, (9007199254740993 + n)::numeric AS sku, 1.250::numeric(10, 3) AS qty,
               E'\\x01\\r' || repeat('x', 3000000) AS remark, 'infinity'::timestamptz AS ends,
               'NaN'::numeric(5, 2) AS tax
        FROM generate_series(1, 2) n;
        CREATE TABLE app.products AS
        SELECT 9007199254740994::numeric(20, 4) AS sku, 'Mug'::char(9) AS name, 1.250::numeric(10, 3) AS weight,
               2.5::numeric AS price, '2024-01-31 16:30+02'::timestamptz AS added,
               ARRAY['a, "b"', 'it''s', NULL] AS tags, ARRAY[1, 2] AS sizes,
               '12'::text AS code, '' AS remark, DATE '2024-01-31' AS since
    """)
    sources.save_source(connection, "ratings", "env:SHOP_URL", table="app.sales")
    sources.save_source(
        connection, "items", "env:SHOP_URL", table="app.products", where="weight > 1 AND 'it''s' IN tags"
    )
    sync_sources(connection, tmp_path)
    assert connection.fetch_all("SELECT user_id, item_id, quantity FROM cf_events ORDER BY 1") == [
        (1, 9007199254740994, 1.25),
        (2, 9007199254740995, 1.25),
    ]
    tags = ['a, "b"', "it's", None]
    time = datetime(2024, 1, 31, 14, 30, tzinfo=UTC)
    expected = (
        9007199254740994,
        "Mug",
        Decimal("1.25"),
        2.5,
        time.timestamp(),
        tags,
        [1, 2],
        "12",
        "",
        date(2024, 1, 31),
    )
    assert connection.fetch_all("SELECT * REPLACE (epoch(added) AS added) FROM cf_items") == [expected]


def test_a_rule_can_name_a_column_of_a_source_that_has_not_been_read_yet(server, run, tmp_path):
    server.execute("""
        CREATE TABLE app.sales (customer text, sku text);
        INSERT INTO app.sales VALUES ('a', 'x'), ('b', 'y'), ('c', 'z');
        CREATE TABLE app.products AS SELECT sku, sku <> 'y' AS in_stock FROM app.sales
    """)
    path = tmp_path / "shop.duckdb"
    with cfsql.connect(path) as db:
        db.set_source("ratings", "env:SHOP_URL", table="app.sales")
        db.set_source("items", "env:SHOP_URL", table="app.products")
    run("define shop.duckdb top --set where=in_stock")
    with cfsql.connect(path) as db:
        assert db.models()["top"] == cfsql.Model.preset("top", where="in_stock")
        db.refresh("top")
        assert list(db.recommend("a").item_id) == ["z"]
