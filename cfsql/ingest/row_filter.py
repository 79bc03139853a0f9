"""Apply the `where` option of a load."""

from __future__ import annotations

import dataclasses

import duckdb
import sqlalchemy as sa

from cfsql.errors import ConfigError, QueryError
from cfsql.expressions import Expr
from cfsql.ingest.columns import format_names
from cfsql.ingest.options import LoadOptions
from cfsql.ingest.table import FILTERED, SourceTable, find_mentioned_columns
from cfsql.ingest.type_inference import cast_text_column
from cfsql.storage.connection import Connection


def apply_condition(connection: Connection, table: SourceTable, options: LoadOptions) -> SourceTable:
    """Return `table` with the state FILTERED on the rows that fail `options.where`.

    The condition refers to the source's columns by name. Text columns of an untyped table get inferred types.
    """
    where = options.where
    if not where:
        return table
    condition = _parse_condition(where)
    named_cells = {}
    for index in find_mentioned_columns(table, where):
        cell = table.get_cell(index)
        if table.is_untyped and table.types[index] == "VARCHAR":
            cell, _ = cast_text_column(connection, cell, options, table.rows.c.state.is_(None))
        named_cells[table.names[index]] = cell
    # The prefix keeps the table's columns from colliding with the source's names.
    scope = sa.select(
        *(column.label(f"cf__{column.name}") for column in table.rows.c),
        *(cell.label(name) for name, cell in named_cells.items()),
    ).subquery()
    cells: dict[str, Expr] = {column.name: scope.c[f"cf__{column.name}"] for column in table.rows.c}
    is_filtered = sa.cast(condition, sa.Boolean).is_not(True)
    cells["state"] = sa.func.coalesce(cells["state"], sa.case((is_filtered, FILTERED)))
    rows = sa.select(*(cell.label(name) for name, cell in cells.items())).subquery()
    try:
        connection.get_column_types(rows)
    except QueryError as error:
        raise ConfigError(
            f"where={where!r} does not fit {table.label}: {str(error).splitlines()[0]} "
            f"Its columns are {format_names(table.names)}."
        ) from error
    return dataclasses.replace(table, rows=rows)


def _parse_condition(where: str) -> Expr:
    """Parse `where` before embedding it, so that it can be nothing but one expression."""
    try:
        return sa.literal_column(str(duckdb.SQLExpression(where)), sa.Boolean)
    except duckdb.Error as error:
        raise ConfigError(f"where={where!r} is not a SQL condition. Write it like 'Quantity > 0'.") from error
