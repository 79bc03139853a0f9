"""Converting ids to matrix indices, and back."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from cfsql.expressions import Expr, select_id_indices, select_labeled
from cfsql.ids import Axis
from cfsql.schema import ModelTables
from cfsql.sparse.matrix import ALL_ONES, Array, Coordinates, SparseBlock
from cfsql.storage.connection import Connection


def to_arrow(numbers: Array) -> pa.Array:
    """Wrap `numbers` without a copy. `pa.array` would import pandas, which takes as long as a small build."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(numbers)])


class IdIndex:
    """The ids in `id_column` of `table`, whose `position` numbers them from 0 in sorted order."""

    def __init__(self, connection: Connection, table: sa.FromClause, id_column: str) -> None:
        self.table = table
        self.id_column = id_column
        query = sa.select(table.c[id_column]).order_by(table.c.position)
        self._ids = connection.fetch_arrow(query).column(id_column).combine_chunks()

    @classmethod
    def from_statistics(cls, connection: Connection, tables: ModelTables, axis: Axis) -> IdIndex:
        return cls(connection, tables.get_statistics(axis), f"{axis}_id")

    @classmethod
    def from_columns(cls, connection: Connection, stack: ExitStack, *columns: Expr) -> IdIndex:
        """Index the distinct ids in `columns`, in a table that exists until `stack` closes."""
        table = stack.enter_context(connection.create_temp_table(select_id_indices("id", *columns)))
        return cls(connection, table, "id")

    def __len__(self) -> int:
        return len(self._ids)

    def get_ids(self, positions: Array) -> pa.Array:
        return pa.DictionaryArray.from_arrays(to_arrow(positions), self._ids, safe=False)


# An index, and the column whose ids are to be looked up in it.
IndexedColumn: TypeAlias = tuple[IdIndex, Expr]


def read_positions(
    connection: Connection,
    source: sa.FromClause,
    keys: Sequence[IndexedColumn],
    values: Sequence[Expr] = (),
    order_by: Sequence[Expr] | None = None,
) -> list[Array]:
    """Return an array of positions for each of `keys`, and then a float array for each of `values`.

    Rows with an id that is not indexed are left out. With `order_by`, the rest are sorted by the first key and by it.
    """
    positions: list[Expr] = []
    for index, id_column in keys:
        ids = index.table.alias()
        source = source.join(ids, ids.c[index.id_column] == id_column)
        positions.append(ids.c.position)
    columns = [*positions, *(sa.cast(value, sa.Double) for value in values)]
    query = select_labeled({f"c{number}": column for number, column in enumerate(columns)}).select_from(source)
    if order_by is not None:
        query = query.order_by(positions[0], *order_by)
    arrays = list(connection.fetch_arrays(query).values())
    return [array.view(np.uint32) for array in arrays[: len(keys)]] + arrays[len(keys) :]


def read_coordinates(
    connection: Connection, source: sa.FromClause, row: IndexedColumn, column: IndexedColumn, value: Expr | None = None
) -> Coordinates:
    """Return the cells of the matrix that has `value`, or else 1, for each row of `source`."""
    row_index, _ = row
    if value is None:
        rows, columns = read_positions(connection, source, [row, column])
        return Coordinates(rows, columns, ALL_ONES, len(row_index))
    rows, columns, values = read_positions(connection, source, [row, column], [value])
    return Coordinates(rows, columns, values, len(row_index))


def to_pair_table(block: SparseBlock, row_index: IdIndex, column_index: IdIndex, names: Sequence[str]) -> pa.Table:
    """Return the ids `x, z` of each cell, and its values and extra values under `names`."""
    ids = [row_index.get_ids(np.repeat(block.rows, block.counts)), column_index.get_ids(block.columns)]
    values = [to_arrow(array) for array in (block.values, *block.extra_values)]
    return pa.Table.from_arrays([*ids, *values], names=["x", "z", *names])
