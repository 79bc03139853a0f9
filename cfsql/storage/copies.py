"""Copying tables between the store and another DuckDB file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cfsql.dialects.duckdb import Command, identifier
from cfsql.errors import CfsqlError
from cfsql.storage.connection import Connection, make_temp_name
from cfsql.storage.opening import STORAGE_VERSION


@contextmanager
def attach_database(connection: Connection, path: Path, *, read_only: bool = False) -> Iterator[str]:
    """Attach the file at `path` until the block ends, and yield its alias."""
    alias = make_temp_name("file")
    mode = Command("READ_ONLY") if read_only else Command("STORAGE_VERSION {}", STORAGE_VERSION)
    connection.execute(Command("ATTACH {} AS {} (TYPE duckdb, {})", str(path), identifier(alias), mode))
    try:
        yield alias
    finally:
        with suppress(CfsqlError):  # a full disk invalidates the connection, and that first error must propagate
            connection.execute(Command("DETACH {}", identifier(alias)))


def copy_tables_out(connection: Connection, alias: str, tables: Iterable[str]) -> None:
    """Copy `tables` to the database `alias` without their indexes, which are slow to build and serve only writes."""
    with connection.transaction():
        for table in map(identifier, tables):
            connection.execute(Command("CREATE TABLE {}.{} AS FROM {}", identifier(alias), table, table))


def copy_tables_in(connection: Connection, alias: str, tables: Iterable[str]) -> None:
    """Create or replace `tables` from the database `alias`."""
    for table in map(identifier, tables):
        connection.execute(Command("CREATE OR REPLACE TABLE {} AS FROM {}.{}", table, identifier(alias), table))
