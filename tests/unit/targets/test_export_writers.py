"""Writing a query to a file or to a SQLite table, which replaces the previous export completely or not at all."""

import csv
import io
import json
import sqlite3
from contextlib import closing

import duckdb
import pandas as pd
import pytest
import sqlalchemy as sa

import cfsql
from cfsql.errors import ConfigError, QueryError
from cfsql.storage import opening
from cfsql.targets import export_writers
from cfsql.targets.export_writers import Destination

# Each title, and the same title in a CSV file.
ESCAPED_TITLES = {
    "=1+1": "'=1+1",
    "+a": "'+a",
    "-a": "'-a",
    "@a": "'@a",
    "\ta": "'\ta",
    " =a": "' =a",
    "-5": "-5",
    "007": "007",
    'a,"b"\r\nc': 'a,"b"\r\nc',
    "36;-5;S-M": "36;-5;S-M",
    "a\r=b": "a\r'=b",
    "Mug;=1+1;": "Mug;'=1+1;",
}
TITLES = list(ESCAPED_TITLES)
LISTS = sa.table("lists", sa.column("user_id"), sa.column("score"), sa.column("title"))
QUERY = sa.select(LISTS).order_by(LISTS.c.user_id.desc())


@pytest.fixture
def connection():
    with closing(opening.open_file(None, opening.ConnectOptions())) as connection:
        connection.execute("CREATE TABLE lists (user_id BIGINT, score DOUBLE, title VARCHAR)")
        for index, title in enumerate(TITLES):
            connection.execute("INSERT INTO lists VALUES (?, -0.5, ?)", [-index, title])
        yield connection


def parse_csv(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def assert_formulas_are_escaped(text):
    header, *rows = parse_csv(text)
    assert header == ["user_id", "score", "title"]
    assert rows == [[str(-index), "-0.5", title] for index, title in enumerate(ESCAPED_TITLES.values())]
    assert not [cell for row in parse_csv(text, delimiter=";") for cell in row if cell.startswith("=")]


def test_csv_export_escapes_formulas(connection, tmp_path):
    path = tmp_path / "out.csv"
    all_columns = sa.select(sa.text("*")).select_from(QUERY.subquery())
    assert export_writers.write(connection, all_columns, path) == len(TITLES)
    assert_formulas_are_escaped(path.read_bytes().decode())


def test_csv_text_escapes_formulas(connection):
    assert_formulas_are_escaped(cfsql.csv_text(connection.fetch_frame(QUERY)))
    assert cfsql.csv_text(pd.DataFrame({"=x": [None, "a"], "n": [1, 2]})) == "'=x,n\n,1\na,2\n"


def test_parquet_export_does_not_escape_text(connection, tmp_path):
    export_writers.write(connection, QUERY, tmp_path / "out.parquet")
    assert list(pd.read_parquet(tmp_path / "out.parquet").title) == TITLES


def test_stored_destination_is_independent_of_working_directory(connection, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = json.dumps(Destination.parse("it's.parquet").to_json())
    monkeypatch.chdir("/")
    export_writers.write(connection, QUERY, Destination.from_json(json.loads(stored)).target)
    assert len(pd.read_parquet(tmp_path / "it's.parquet")) == len(TITLES)


def test_failed_export_leaves_previous_file(connection, tmp_path):
    path = tmp_path / "out.csv.gz"
    export_writers.write(connection, QUERY, path)
    failing_query = sa.select(sa.cast(LISTS.c.title, sa.Integer).label("title"))
    with pytest.raises(QueryError):
        export_writers.write(connection, failing_query, path)
    assert len(pd.read_csv(path)) == len(TITLES)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("file_name", ["shop.duckdb", "shop.csv"])
def test_database_file_is_never_overwritten(connection, tmp_path, file_name):
    duckdb.connect(tmp_path / "new.duckdb").close()
    path = (tmp_path / "new.duckdb").rename(tmp_path / file_name)
    with pytest.raises(ConfigError, match="is a DuckDB database"):
        export_writers.write(connection, QUERY, path)


@pytest.mark.parametrize("file_name", ["orders.csv", "orders.csv.gz", "orders.parquet", "broken.parquet"])
def test_only_an_export_or_an_empty_file_is_overwritten(connection, tmp_path, file_name):
    path = tmp_path / file_name
    orders = pd.DataFrame({"user_id": [1, 2], "title": ["mug", "tea"]})
    if file_name == "orders.parquet":
        orders.to_parquet(path)
    else:
        orders.to_csv(path)
    original_bytes = path.read_bytes()
    with pytest.raises(ConfigError, match="not an earlier export"):
        export_writers.write(connection, QUERY, path)
    assert path.read_bytes() == original_bytes
    path.write_bytes(b"")
    for _ in range(2):
        assert export_writers.write(connection, QUERY, path) == len(TITLES)


@pytest.mark.parametrize(
    ("target", "table", "message"),
    [
        ("out.txt", None, "ending"),
        ("absent/out.csv", None, "directory .* does not exist"),
        ("out.csv", "t", "table="),
        ("sqlite:///out.sqlite", None, "table="),
        ("nodriver://ann:pw@/shop", "t", "env:"),
    ],
)
def test_invalid_destination_is_rejected(target, table, message):
    with pytest.raises(ConfigError, match=message):
        Destination.parse(target, table)


def test_sqlite_export_is_atomic(connection, tmp_path):
    url = f"sqlite:///{tmp_path}/app.sqlite"
    export_writers.write(connection, QUERY, url, table="top lists")
    with closing(sqlite3.connect(tmp_path / "app.sqlite")) as app:
        app.executescript("CREATE UNIQUE INDEX by_user ON [top lists] (user_id)")
        assert export_writers.write(connection, QUERY.limit(2), url, table="top lists") == 2
        connection.execute("UPDATE lists SET user_id = 1")
        with pytest.raises(QueryError, match="UNIQUE"):
            export_writers.write(connection, QUERY, url, table="top lists")
        assert app.execute("SELECT * FROM [top lists]").fetchall() == [(0, -0.5, "=1+1"), (-1, -0.5, "+a")]


def test_table_without_key_columns_is_rejected(connection, tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.sqlite")) as app:
        app.executescript("CREATE TABLE orders (id)")
    with pytest.raises(ConfigError, match="not an earlier export"):
        export_writers.write(connection, QUERY, f"sqlite:///{tmp_path}/app.sqlite", table="orders")


def test_sqlite_table_is_widened_and_keeps_its_indexes(connection, tmp_path):
    def export_columns(columns):
        connection.execute(f"CREATE OR REPLACE TABLE lists AS SELECT 1 AS user_id, 1 AS rank, {columns}")
        query = sa.select(sa.text("*")).select_from(LISTS)
        export_writers.write(connection, query, f"sqlite:///{tmp_path}/app.db", table="top")

    export_columns("7 AS item_id, 5 AS price")
    with closing(sqlite3.connect(tmp_path / "app.db")) as app:
        app.execute("CREATE INDEX by_item ON top (item_id)")
        export_columns("'007' AS item_id, 5.99 AS price, ['a'] AS tags, DATE '2024-01-31' AS added")
        rows = app.execute("SELECT item_id, price, tags, added FROM top INDEXED BY by_item").fetchall()
    assert rows == [("007", 5.99, '["a"]', "2024-01-31")]
