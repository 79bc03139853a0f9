"""Replacing the rows of a table in another database. It is never dropped, and is altered only if cfsql created it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

from cfsql.errors import ConfigError
from cfsql.external import postgres
from cfsql.external.databases import execute_statement, parse_table_name, run_transaction
from cfsql.targets import table_types
from cfsql.targets.file_export import KEY_COLUMN_COUNT
from cfsql.targets.table_types import ColumnType

# The comment on a table that an export created. A database without comments gets a no-op constraint of this name.
EXPORT_MARKER = "cfsql_export"
_MAX_IDS_PER_STATEMENT = 1_000


def replace_rows(url: str, table_name: str, batches: pa.RecordBatchReader, *, replace: bool) -> int:
    """Replace the table's rows in one transaction, so that readers see the old rows or the new. Return their number.

    Without `replace`, a table that has rows is emptied only if an export created it.
    """

    def write_rows(connection: sa.Connection) -> int:
        if connection.dialect.name == "sqlite":
            execute_statement(connection, "BEGIN IMMEDIATE")  # otherwise its driver commits a CREATE immediately
        column_types = table_types.get_column_types(batches.schema, connection.dialect)
        table = _find_table(connection, table_name)
        if table is None:
            table = _create_table(connection, table_name, column_types)
        else:
            table = _empty_table(connection, table, column_types, replace)
        columns_by_index = {}
        for index, name in enumerate(column_types):
            if (column := _find_column(table, name)) is not None:
                columns_by_index[index] = column
        return _insert_batches(connection, table, columns_by_index, batches)

    return run_transaction(url, write_rows)


def erase_users(
    url: str, table_name: str, user_columns: Sequence[str], find_forgotten: Callable[[list[Any]], list[Any]]
) -> None:
    """Delete the rows with an id in `user_columns` that `find_forgotten` returns, if the table exists.

    A match in `because` only sets that cell to NULL.
    """

    def delete_rows(connection: sa.Connection) -> None:
        table = _find_table(connection, table_name)
        if table is None:
            return
        for column in table.c:
            name = column.name.lower()
            if name not in user_columns:
                continue
            statement = sa.update(table).values({column: None}) if name == "because" else sa.delete(table)
            user_ids = find_forgotten(list(connection.scalars(sa.select(column).distinct())))
            for start in range(0, len(user_ids), _MAX_IDS_PER_STATEMENT):
                connection.execute(statement.where(column.in_(user_ids[start : start + _MAX_IDS_PER_STATEMENT])))

    run_transaction(url, delete_rows)


def is_populated(url: str, table_name: str, *, expects_rows: bool) -> bool:
    """Return whether the table exists and, with `expects_rows`, has any row."""

    def check_table(connection: sa.Connection) -> bool:
        table = _find_table(connection, table_name)
        return table is not None and (not expects_rows or _has_rows(connection, table))

    return run_transaction(url, check_table)


def _has_rows(connection: sa.Connection, table: sa.Table) -> bool:
    return connection.scalar(sa.select(1).select_from(table).limit(1)) is not None


def _reflect_table(connection: sa.Connection, table: sa.TableClause) -> sa.Table:
    return sa.Table(table.name, sa.MetaData(), schema=table.schema, autoload_with=connection, resolve_fks=False)


def _find_table(connection: sa.Connection, table_name: str) -> sa.Table | None:
    with suppress(sa.exc.NoSuchTableError):
        return _reflect_table(connection, parse_table_name(table_name))
    return None


def _find_column(table: sa.Table, name: str) -> sa.Column[Any] | None:
    """Return the column with exactly this `name`, or else one that differs only in case."""
    if name in table.c:
        return table.c[name]
    return next((column for column in table.c if column.name.lower() == name.lower()), None)


def _create_table(connection: sa.Connection, table_name: str, column_types: dict[str, ColumnType]) -> sa.Table:
    parsed_name = parse_table_name(table_name)
    table = sa.Table(
        parsed_name.name,
        sa.MetaData(),
        *(sa.Column(name, column_type) for name, column_type in column_types.items()),
        schema=parsed_name.schema,
        comment=EXPORT_MARKER,
        mysql_charset="utf8mb4",
        mariadb_charset="utf8mb4",
    )
    if not connection.dialect.supports_comments:
        table.append_constraint(sa.CheckConstraint("1 = 1", name=EXPORT_MARKER))
    table.create(connection)
    return table


def _empty_table(
    connection: sa.Connection, table: sa.Table, column_types: dict[str, ColumnType], replace: bool
) -> sa.Table:
    """Delete the rows of `table`, widen it to `column_types` if an export created it, and return its definition."""
    # Without the key columns, the table could contain the user's ratings or orders.
    key_names = list(column_types)[:KEY_COLUMN_COUNT]
    missing_names = [name for name in key_names if _find_column(table, name) is None]
    if missing_names:
        raise ConfigError(
            f"The table {table.name!r} has the columns {table.c.keys()} and lacks {missing_names}, so it is not an "
            "earlier export and cannot receive one. Name another table, or add those columns."
        )
    if postgres.can_copy(connection):
        postgres.lock_out_writers(connection, table)
    constraint_names = [constraint.name for constraint in table.constraints]
    has_marker = table.comment == EXPORT_MARKER or EXPORT_MARKER in constraint_names
    if not (has_marker or replace) and _has_rows(connection, table):
        raise ConfigError(
            f"The table {table.name!r} has rows, and cfsql did not create it, so it was not changed. "
            "Name another table, or export with replace=True to delete its rows."
        )
    # SQLite changes a column's type by recreating it empty, whereas MySQL's ALTER commits any earlier statement.
    if connection.dialect.name == "sqlite":
        connection.execute(sa.delete(table))
    if has_marker:
        table = _widen_table(connection, table, column_types)
    connection.execute(sa.delete(table))
    return table


def _widen_table(connection: sa.Connection, table: sa.Table, column_types: dict[str, ColumnType]) -> sa.Table:
    operations = Operations(MigrationContext.configure(connection))
    for name, required_type in column_types.items():
        column = _find_column(table, name)
        if column is None:
            operations.add_column(table.name, sa.Column(name, required_type), schema=table.schema)
            continue
        common_type = table_types.get_common_type(column.type, required_type, connection.dialect)
        if common_type is not column.type:
            _alter_column_type(connection, operations, column, common_type)
    return _reflect_table(connection, table)


def _alter_column_type(
    connection: sa.Connection, operations: Operations, column: sa.Column[Any], new_type: ColumnType
) -> None:
    table = column.table
    if connection.dialect.name != "sqlite":
        using = None
        if connection.dialect.name == "postgresql":
            using = str(sa.cast(sa.column(column.name), new_type).compile(connection))
        operations.alter_column(table.name, column.name, type_=new_type, schema=table.schema, postgresql_using=using)
    elif isinstance(new_type, sa.String):  # any SQLite column stores any value, but a numeric one reads 007 as 7
        indexes = [index for index in table.indexes if column.name in index.columns]
        for index in indexes:
            index.drop(connection)
        operations.drop_column(table.name, column.name, schema=table.schema)
        operations.add_column(table.name, sa.Column(column.name, new_type), schema=table.schema)
        for index in indexes:
            index.create(connection)


def _insert_batches(
    connection: sa.Connection,
    table: sa.Table,
    columns_by_index: dict[int, sa.Column[Any]],
    batches: Iterable[pa.RecordBatch],
) -> int:
    """Insert the field at each index of `batches` into its column of `table`, and return the number of rows."""
    row_count = 0

    def convert_batches() -> Iterator[pa.RecordBatch]:
        nonlocal row_count
        for batch in filter(len, batches):
            row_count += len(batch)
            arrays = {
                column.name: table_types.convert_values(batch.column(index), column, connection.dialect)
                for index, column in columns_by_index.items()
            }
            yield pa.record_batch(arrays)

    if postgres.can_copy(connection):
        postgres.copy_in(connection, table, [column.name for column in columns_by_index.values()], convert_batches())
    else:
        statement = sa.insert(sa.table(table.name, *map(_declare_parameter, table.c), schema=table.schema))
        for batch in convert_batches():
            connection.execute(statement, batch.to_pylist())
    return row_count


def _declare_parameter(column: sa.Column[Any]) -> sa.ColumnClause[Any]:
    """Return `column` without its declared type, which must not affect how a scalar value is bound."""
    if isinstance(column.type, sa.ARRAY | sa.JSON):
        return sa.column(column.name, column.type)
    return sa.column(column.name, table_types.ValueTypedParameter())
