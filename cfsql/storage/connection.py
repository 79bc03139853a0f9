"""`Connection`: the only class that runs SQL, on one DuckDB connection used by one thread at a time."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import duckdb
import sqlalchemy as sa
from sqlalchemy.sql.elements import ClauseElement

from cfsql.dialects.duckdb import Command, create_table, identifier, to_sql
from cfsql.errors import CfsqlError, QueryError
from cfsql.storage.driver_errors import translate_errors
from cfsql.storage.memory_budget import MemoryBudget, Reservations
from cfsql.storage.table_cache import TableCache

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

Statement: TypeAlias = ClauseElement | str

log = logging.getLogger("cfsql.sql")
ROW_GROUP = 122_880
_temp_name_counter = itertools.count()


def make_temp_name(label: str) -> str:
    """Return a unique name that no model's object can have, since model names start with a letter."""
    return f"cf__{label}{next(_temp_name_counter)}"


def _compile_statement(statement: Statement) -> str:
    """Return the SQL of `statement`, and log it."""
    sql = statement if isinstance(statement, str) else to_sql(statement)
    log.debug("%s", sql)
    return sql


class _ArrowStream:
    """A detachable reference to `table`. DuckDB retains even an unregistered object until the transaction ends."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __arrow_c_schema__(self) -> object:
        return self.table.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        # A batch for each row group, so that threads can share the scan and fill complete groups.
        return self.table.to_reader(max_chunksize=ROW_GROUP).__arrow_c_stream__(requested_schema)


class Connection:
    """Execute statements on `raw`. Cursors of one database pass the same `reservations`."""

    def __init__(self, raw: duckdb.DuckDBPyConnection, reservations: Reservations | None = None) -> None:
        self.raw = raw
        self.in_transaction = False
        self.memory = MemoryBudget(raw, reservations or Reservations())
        self.table_cache = TableCache(self.create_temp_table)

    def close(self) -> None:
        self.raw.close()

    def fetch_all(self, statement: Statement, params: object = None) -> list[tuple[Any, ...]]:
        with translate_errors(self.raw):
            return self.raw.execute(_compile_statement(statement), params).fetchall()

    def execute(self, statement: Statement, params: object = None) -> None:
        self.fetch_all(statement, params)

    def fetch_one(self, statement: Statement, params: object = None) -> tuple[Any, ...]:
        return self.fetch_all(statement, params)[0]

    def fetch_scalar(self, statement: Statement, params: object = None) -> Any:
        """Return the first value, or None if there is no row. For DML, that is the number of rows changed."""
        rows = self.fetch_all(statement, params)
        return rows[0][0] if rows else None

    def fetch_frame(self, statement: Statement, params: object = None) -> pd.DataFrame:
        with translate_errors(self.raw):
            return self.raw.execute(_compile_statement(statement), params).df()

    def fetch_arrow(self, statement: Statement) -> pa.Table:
        with translate_errors(self.raw):
            return self.raw.sql(_compile_statement(statement)).to_arrow_table()

    @contextmanager
    def stream_arrow(self, statement: Statement, batch_size: int) -> Iterator[pa.RecordBatchReader]:
        with (
            translate_errors(self.raw),
            self.raw.sql(_compile_statement(statement)).to_arrow_reader(batch_size) as reader,
        ):
            yield reader

    def fetch_arrays(self, statement: Statement) -> dict[str, Any]:
        """Return a NumPy array for each column."""
        with translate_errors(self.raw):
            return dict(self.raw.sql(_compile_statement(statement)).fetchnumpy())

    def count_rows(self, relation: sa.FromClause) -> int:
        return int(self.fetch_scalar(sa.select(sa.func.count()).select_from(relation)))

    def has_rows(self, relation: sa.FromClause) -> bool:
        return bool(self.fetch_all(sa.select(1).select_from(relation).limit(1)))

    def get_column_types(self, relation: sa.FromClause) -> dict[str, str]:
        """Return the DuckDB type of each column, by name."""
        with translate_errors(self.raw):
            result = self.raw.sql(_compile_statement(sa.select(sa.text("*")).select_from(relation)))
            return dict(zip(result.columns, map(str, result.types), strict=True))

    def get_option(self, key: str) -> Any:
        return self.fetch_scalar(sa.select(sa.func.current_setting(key)))

    def get_thread_count(self) -> int:
        return int(self.get_option("threads"))

    def set_option(self, key: str, value: object) -> None:
        self.execute(Command("SET {} = {}", identifier(key), value))

    def apply_defaults(self) -> None:
        """Set the per-connection options. The user's connections to the same file keep their time zone."""
        self.execute("SET enable_progress_bar = false; SET SESSION TimeZone = 'UTC'")

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[None]:
        """Run a block atomically.

        DuckDB has no savepoints, so a nested block joins the outer transaction. If it fails and `writes`, it aborts it.
        """
        if self.in_transaction:
            try:
                yield
            except BaseException:
                if writes:
                    self._abort_transaction()
                raise
            return
        self.execute("BEGIN")
        self.in_transaction = True
        try:
            yield
            self.check_committable()
            self.execute("COMMIT")
        except BaseException:
            self.roll_back()
            raise
        self.in_transaction = False

    def _abort_transaction(self) -> None:
        """Make the open transaction refuse every statement until it is rolled back."""
        with suppress(CfsqlError):
            self.execute(sa.select(sa.func.error("aborted")))

    def check_committable(self) -> None:
        """Raise QueryError if the transaction is aborted, in which case COMMIT would silently roll back."""
        try:
            self.execute("SELECT 1")
        except QueryError as error:
            self.roll_back()
            raise QueryError(
                "An earlier call in this transaction failed, so none of it was committed. Run it again."
            ) from error

    def roll_back(self) -> None:
        self.in_transaction = False
        with suppress(CfsqlError):  # a failed commit has rolled back already
            self.execute("ROLLBACK")

    def detect_transaction(self) -> None:
        """Set `in_transaction` to whether a user's SQL has left a transaction open."""
        self.in_transaction = True
        with suppress(QueryError):  # an aborted transaction is still open
            first_id = self.fetch_scalar(sa.select(sa.func.txid_current()))
            second_id = self.fetch_scalar(sa.select(sa.func.txid_current()))
            self.in_transaction = first_id == second_id

    @contextmanager
    def register_arrow(self, data: pa.Table) -> Iterator[sa.TableClause]:
        """Yield a table through which SQL can read `data` until the block ends."""
        name = make_temp_name("frame")
        stream = _ArrowStream(data)
        with translate_errors(self.raw):
            self.raw.register(name, stream)
        try:
            yield sa.table(name, *map(sa.column, data.column_names))
        finally:
            with suppress(duckdb.Error):  # refused in an aborted transaction, whose rollback removes it
                self.raw.unregister(name)
            stream.table = None

    @contextmanager
    def create_temp_table(self, query: sa.SelectBase, label: str = "temp") -> Iterator[sa.TableClause]:
        """Yield a temporary table of the rows of `query`, and then drop it. This works on a read-only file."""
        table = sa.table(make_temp_name(label), *map(sa.column, query.selected_columns.keys()))
        self.execute(create_table(table.name, query, temporary=True))
        try:
            yield table
        finally:
            self.drop_temp_table(table.name)

    def drop_temp_table(self, table: str) -> None:
        with suppress(CfsqlError):  # refused in an aborted transaction, whose rollback removes it
            self.execute(Command("DROP TABLE IF EXISTS temp.{}", identifier(table)))
