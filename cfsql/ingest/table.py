"""`SourceTable`, the common output of all readers, and the operations that reshape it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import LimitError
from cfsql.expressions import Expr
from cfsql.ingest.options import MAX_COLUMNS
from cfsql.storage.connection import Connection
from cfsql.validation import format_value

# The values of a table's `state` column, which is NULL for an ordinary row.
BLANK = 0
MALFORMED = 1
FILTERED = 2

_MAX_QUOTED_CELLS = 30


@dataclass(frozen=True, kw_only=True)
class SourceTable:
    """Rows in source order. `rows` has the columns c0, c1..., `state`, and `cells`, which messages quote."""

    label: str
    rows: sa.Subquery
    names: list[str]
    types: list[str]
    has_header: bool = True
    is_editable: bool = False  # people edit the source, so it may have padded cells or a repeated header
    is_untyped: bool = False  # every cell is text, whatever it represents
    from_database: bool = False  # the columns cannot have been split wrongly
    row_unit: str = "row"  # what messages call a row
    first_row_number: int = 1
    rows_per_unit: int = 1
    notes: list[str] = field(default_factory=list)

    def get_cell(self, index: int) -> Expr:
        return self.rows.c[f"c{index}"]

    def describe_row(self, connection: Connection, offset: int) -> str:
        """Return the location in the source and the cells of the row at `offset`."""
        source_index = self.rows.c.get("source_index", sa.literal(offset // self.rows_per_unit))
        cells, index = connection.fetch_one(sa.select(self.rows.c.cells, source_index).limit(1).offset(offset))
        contents = format_value([cell or "" for cell in cells])
        return f"{self.row_unit} {self.first_row_number + index} of {self.label}: {contents}"


class Column(NamedTuple):
    name: str
    cell: Expr
    type: str = "VARCHAR"


def build_rows(
    cells: Sequence[Expr],
    state: Expr | None = None,
    source_cells: Expr | None = None,
    source_index: Expr | None = None,
) -> sa.Subquery:
    """Build the `rows` of a `SourceTable` from its `cells`.

    `source_cells` is the list that messages quote. `source_index` numbers the source's row if it became several.
    """
    if source_cells is None:
        source_cells = func.list_value(*(sa.cast(cell, sa.String) for cell in cells[:_MAX_QUOTED_CELLS]))
    query = sa.select(
        *(cell.label(f"c{index}") for index, cell in enumerate(cells)),
        sa.cast(sa.null() if state is None else state, sa.SmallInteger).label("state"),
        source_cells.label("cells"),
    )
    if source_index is not None:
        query = query.add_columns(source_index.label("source_index"))
    return query.subquery()


def select_all_columns(connection: Connection, relation: sa.FromClause) -> sa.Subquery:
    """Select every column that `relation` has in the database, including those that it does not declare."""
    return sa.select(*map(sa.column, connection.get_column_types(relation))).select_from(relation).subquery()


def wrap_relation(connection: Connection, relation: sa.FromClause, label: str) -> SourceTable:
    """Return a `SourceTable` over a `relation` that DuckDB can read."""
    types = connection.get_column_types(relation)
    validate_width(len(types), label)
    rows = sa.select(*map(sa.column, types)).select_from(relation).subquery()
    return SourceTable(label=label, rows=build_rows(list(rows.c)), names=list(types), types=list(types.values()))


def validate_width(column_count: int, label: str) -> None:
    if column_count > MAX_COLUMNS:
        raise LimitError(
            f"{label} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Save it with a row per rating."
        )


def make_column_names(column_count: int) -> list[str]:
    """Return the names column1, column2... for a table with no header."""
    return [f"column{position}" for position in range(1, column_count + 1)]


def make_keyword_arguments(**arguments: object) -> list[Expr]:
    """Return `name := value` arguments for a DuckDB function."""
    return [sa.column(name).op(":=", precedence=100)(value) for name, value in arguments.items()]


def get_columns(table: SourceTable, rows: sa.FromClause) -> list[Column]:
    return [Column(name, rows.c[f"c{index}"], table.types[index]) for index, name in enumerate(table.names)]


def replace_columns(
    table: SourceTable, rows: sa.FromClause, new_columns: list[Column], state: Expr | None = None
) -> SourceTable:
    """Return `table` with `new_columns`, which read from `rows`. Messages still quote the source's rows."""
    validate_width(len(new_columns), table.label)
    new_rows = build_rows(
        [column.cell for column in new_columns],
        state=rows.c.state if state is None else state,
        source_cells=rows.c.cells,
        source_index=rows.c.get("source_index"),
    )
    names = [column.name for column in new_columns]
    return replace(table, rows=new_rows, names=names, types=[column.type for column in new_columns])


def number_rows(table: SourceTable) -> sa.FromClause:
    """Return the rows of `table` with a `source_index` column."""
    if "source_index" in table.rows.c:
        return table.rows
    return sa.select(table.rows, (func.row_number().over() - 1).label("source_index")).subquery()


def find_mentioned_columns(table: SourceTable, condition: str) -> list[int]:
    """Return the index of each column whose name is in the SQL text `condition`."""
    return [index for index, name in enumerate(table.names) if name and name.lower() in condition.lower()]
