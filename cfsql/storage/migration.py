"""Checking a store's format, and upgrading it with Alembic."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

import sqlalchemy as sa
from duckdb_sqlalchemy import ConnectionWrapper

from cfsql.errors import QueryError, StoreError, VersionError
from cfsql.schema import FORMAT, READABLE_FORMATS, VERSION_TABLE
from cfsql.storage.connection import Connection


def ensure_format(connection: Connection, path: Path | None, read_only: bool) -> None:
    """Upgrade the store to `FORMAT`, or if `read_only`, check that its format is readable."""
    revision = _read_revision(connection)
    if revision == FORMAT or (read_only and revision in READABLE_FORMATS):
        return
    if revision is not None and revision > FORMAT:
        raise VersionError(
            f"{path} has format {revision}, written by a newer cfsql; this one reads up to {FORMAT}. "
            "Upgrade the cfsql package."
        )
    if read_only:
        state = f"has the older format {revision}" if revision else "has none of cfsql's tables yet"
        raise VersionError(f"{path} {state}, and a reader cannot change that. Run `cfsql upgrade {path}`.")
    _run_migrations(connection)


def open_sqlalchemy_connection(connection: Connection) -> AbstractContextManager[sa.Connection]:
    """Begin a transaction on the database of `connection`, in the form that Alembic needs."""
    engine = sa.create_engine(
        "duckdb+duckdb_sqlalchemy://",
        creator=lambda: ConnectionWrapper(connection.raw.cursor()),
        poolclass=sa.NullPool,
    )
    return engine.begin()


def _read_revision(connection: Connection) -> str | None:
    query = sa.select(sa.column("version_num", sa.String)).select_from(sa.table(VERSION_TABLE))
    try:
        revision: str | None = connection.fetch_scalar(query)
    except QueryError:
        return None
    return revision


def _find_script_directory() -> Path:
    """Return migrations/, which is inside the package in a wheel and beside it in a checkout."""
    package_directory = Path(__file__).parents[1]
    if (package_directory / "migrations").is_dir():
        return package_directory / "migrations"
    return package_directory.parent / "migrations"


def _run_migrations(connection: Connection) -> None:
    # Imported here because Alembic takes longer to import than most commands take to run.
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    try:
        with open_sqlalchemy_connection(connection) as alembic_connection:
            config = Config(attributes={"connection": alembic_connection})
            config.set_main_option("script_location", str(_find_script_directory()).replace("%", "%%"))
            command.upgrade(config, "head")
    except CommandError as error:
        raise VersionError(
            f"The file's format is not one that cfsql knows: {error}. Restore it from a backup."
        ) from error
    except sa.exc.DBAPIError as error:
        raise StoreError(
            f"Cannot create cfsql's tables: {error.orig}. Rename any table of yours that starts with cf_."
        ) from error
