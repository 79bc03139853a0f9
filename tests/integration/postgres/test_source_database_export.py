"""Exports write to a table of a PostgreSQL server that the tests start on loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa

from cfsql.errors import ConfigError, QueryError
from cfsql.storage import opening
from cfsql.targets import export_writers

LISTS = sa.table("lists", *map(sa.column, ("user_id", "rank", "item_id", "score")))


@pytest.fixture
def connection():
    with closing(opening.open_store(None, opening.ConnectOptions())) as connection:
        yield connection


def export_rows(connection, columns, table="app.top"):
    """Export two rows with `user_id`, `rank` and the SQL select list `columns`."""
    connection.execute(
        f"CREATE OR REPLACE TABLE lists AS SELECT 1 AS user_id, range AS rank, {columns} FROM range(1, 3)"
    )
    return export_writers.write(
        connection, sa.select(sa.text("*")).select_from(LISTS), "env:SHOP_URL", table=table, replace=True
    )


def read_first_row(server):
    return server.execute("SELECT * FROM app.top ORDER BY rank").fetchone()


def test_export_is_atomic_and_keeps_views(server, connection):
    def export_lists(limit=None):
        return export_writers.write(connection, LISTS.select().limit(limit), "env:SHOP_URL", table="app.Top")

    connection.execute("CREATE TABLE lists (user_id BIGINT, rank BIGINT, item_id VARCHAR, score DOUBLE)")
    connection.execute("INSERT INTO lists SELECT range, 1, '', NULL FROM range(60000)")
    assert export_lists() == 60_000
    server.execute('CREATE VIEW app.top_view AS SELECT * FROM app."Top"; CREATE UNIQUE INDEX ON app."Top" (user_id)')
    observed_counts = set()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(export_lists, 55_000)
        while not future.done():
            observed_counts.add(server.execute("SELECT count(*) FROM app.top_view").fetchone()[0])
    assert future.result() == 55_000
    assert observed_counts <= {60_000, 55_000}
    connection.execute("UPDATE lists SET user_id = 0")
    with pytest.raises(QueryError, match="duplicate key"):
        export_lists()
    assert server.execute("SELECT count(*), min(item_id), min(score) FROM app.top_view").fetchone() == (
        55_000,
        "",
        None,
    )


def test_export_follows_widened_ids(server, connection):
    connection.execute("CREATE TABLE lists AS SELECT 1 AS user_id, 1 AS rank, 7 AS item_id, 0.1::DOUBLE AS score")
    export_writers.write(connection, LISTS.select(), "env:SHOP_URL", table="app.top")
    connection.execute("ALTER TABLE lists ALTER item_id TYPE VARCHAR USING '007'")
    export_writers.write(connection, LISTS.select(), "env:SHOP_URL", table="app.top")
    assert server.execute("SELECT * FROM app.top").fetchall() == [(1, 1, "007", 0.1)]


def test_a_table_that_an_export_made_widens_and_gains_columns(server, connection):
    export_rows(connection, "7 AS item_id, 5 AS price, DATE '2024-01-31' AS added, [1] AS sizes")
    server.execute("ALTER TABLE app.top ADD PRIMARY KEY (user_id, rank); GRANT SELECT ON app.top TO PUBLIC")
    identity = "SELECT oid, relacl::text, relhasindex FROM pg_class WHERE oid = 'app.top'::regclass"
    before = server.execute(identity).fetchone()
    export_rows(
        connection,
        "7 AS item_id, 5.99::DOUBLE AS price, TIMESTAMP '2024-01-31 09:30' AS added, [1.5] AS sizes, 'a' AS tag",
    )
    assert read_first_row(server) == (1, 1, 7, 5.99, datetime(2024, 1, 31, 9, 30), [Decimal("1.5")], "a")
    export_rows(connection, "7 AS item_id, 6 AS price")
    assert read_first_row(server) == (1, 1, 7, 6, None, None, None)
    assert server.execute(identity).fetchone() == before


def test_existing_table_receives_its_columns_and_is_not_altered(server, connection):
    server.execute(
        "CREATE TABLE app.top (id serial, item_id int, user_id int, rank smallint, price int, CHECK (rank > 0))"
    )
    export_rows(connection, "'7' AS item_id, 5.0::DOUBLE AS price, 'Mug' AS title")
    assert read_first_row(server) == (1, 7, 1, 1, 5)
    for columns, value in (("7 AS item_id, 5.99 AS price", "5.99"), ("'007' AS item_id", "007")):
        with pytest.raises(ConfigError, match=f"cannot hold .*{value}.*wider type"):
            export_rows(connection, columns)
        assert read_first_row(server) == (1, 7, 1, 1, 5)


def test_an_export_leaves_a_table_of_ratings_alone(server, connection):
    server.execute("CREATE TABLE app.top AS SELECT 1 AS user_id, 2 AS item_id, 5 AS score")
    with pytest.raises(ConfigError, match=r"lacks \['rank'\]"):
        export_rows(connection, "7 AS item_id, 0.5 AS score")
    assert server.execute("SELECT * FROM app.top").fetchall() == [(1, 2, 5)]


def test_exported_values_are_exact(server, connection):
    long_name = "é" * 40
    tags = ['a "b", \\c', None, "NULL", ""]
    connection.execute("SET TimeZone = 'America/New_York'")
    columns = f"""7 AS item_id, TIMESTAMPTZ '2024-01-31 16:30:00.000001+02' AS added,
        ['a "b", \\c', NULL, 'NULL', ''] AS tags, 12345678901234567.891 AS price, {{'a': [1]}} AS facts,
        '\\x00\\xFF'::BLOB AS picture, 1 AS "{long_name}a", 2 AS "{long_name}b", '' AS "100%: empty",
        'a'::ENUM('a', 'b') AS grade"""
    for _ in range(2):
        export_rows(connection, columns)
        time = datetime(2024, 1, 31, 14, 30, 0, 1, UTC)
        price = Decimal("12345678901234567.891")
        assert read_first_row(server) == (1, 1, 7, time, tags, price, {"a": [1]}, b"\0\xff", 1, 2, "", "a")
        server.execute("CREATE OR REPLACE VIEW app.top_view AS SELECT * FROM app.top")  # a view blocks any type change
