"""What the cached models share: SQL's results as arrays, and arrays as the frames that SQL would return."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import ModelSpec
from cfsql.expressions import ZERO, Expr, get_columns_except, select_labeled
from cfsql.ids import Axis, parse_ids
from cfsql.sparse.matrix import Array
from cfsql.storage.connection import Connection
from cfsql.training.context import BuildContext
from cfsql.training.id_index import IdIndex, read_positions

_NULLABLE_ARRAYS = (pd.arrays.IntegerArray, pd.arrays.BooleanArray)


class CachedModel(ABC):
    """One kind of answer for one model, from arrays that SQL computed."""

    @abstractmethod
    def __init__(self, context: BuildContext, stack: ExitStack) -> None:
        """Load the arrays. `stack` has the temporary tables, and closes once they are loaded."""

    @staticmethod
    @abstractmethod
    def supports_spec(spec: ModelSpec) -> bool: ...

    @staticmethod
    def count_edges(context: BuildContext) -> int:
        """Return the number of rows that would be loaded besides the interactions."""
        return context.connection.count_rows(context.neighbor_table)


class CachedIds:
    """The distinct ids in `columns`, numbered in sorted order. `index` works in SQL until `stack` closes."""

    def __init__(self, context: BuildContext, stack: ExitStack, axis: Axis, *columns: Expr) -> None:
        self.index = IdIndex.from_columns(context.connection, stack, *columns)
        self.id_type = context.tables.schema.get_id_type(axis)
        table = self.index.table
        self.values = context.connection.fetch_frame(sa.select(table.c.id).order_by(table.c.position))["id"].array
        self.positions = {stored_id: position for position, stored_id in enumerate(self.values.tolist())}

    def __len__(self) -> int:
        return len(self.positions)

    def find_positions(self, raw_ids: Iterable[str]) -> list[int]:
        """Return the positions of those `raw_ids` that are known."""
        stored_ids = parse_ids(raw_ids, self.id_type)
        return [self.positions[stored_id] for stored_id in stored_ids if stored_id in self.positions]

    def find_position(self, raw_id: str) -> int | None:
        positions = self.find_positions([raw_id])
        return positions[0] if positions else None

    def repeat_id(self, position: int, count: int) -> Any:
        return self.values.take(np.full(count, position))


class CachedRows:
    """A sparse matrix with several `values` for each cell. Within a row, the cells follow `order_by`."""

    def __init__(
        self,
        connection: Connection,
        source: sa.FromClause,
        row: tuple[CachedIds, Expr],
        column: tuple[CachedIds, Expr],
        values: Sequence[Expr] = (),
        order_by: Sequence[Expr] = (),
    ) -> None:
        keys = [(ids.index, id_column) for ids, id_column in (row, column)]
        rows, columns, *value_arrays = read_positions(connection, source, keys, values, order_by)
        row_ids, _ = row
        self.arrays = [columns.view(np.int32), *value_arrays]
        self.indptr: list[int] = np.searchsorted(rows, np.arange(len(row_ids) + 1, dtype=rows.dtype)).tolist()

    def get_row(self, row: int | None) -> list[Array]:
        """Return the columns of `row`, and then each of its values. None is an empty row."""
        cells = slice(0) if row is None else slice(self.indptr[row], self.indptr[row + 1])
        return [array[cells] for array in self.arrays]

    def get_columns(self, row: int | None) -> Array:
        columns, *_ = self.get_row(row)
        return columns


def read_float_columns(connection: Connection, rows: sa.FromClause, id_column: str | None) -> dict[str, Array]:
    """Return each column as floats, with NaN for NULL, in the order of `id_column`, which becomes 0."""
    columns: dict[str, Expr] = {
        name: func.coalesce(sa.cast(column, sa.Double), sa.cast("nan", sa.Double)) for name, column in rows.c.items()
    }
    if id_column is None:
        return connection.fetch_arrays(select_labeled(columns))
    columns[id_column] = ZERO
    numbered = select_labeled({**columns, "sort_key": rows.c[id_column]}).subquery()
    return connection.fetch_arrays(sa.select(*get_columns_except(numbered, "sort_key")).order_by(numbered.c.sort_key))


def build_frame(columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return a frame of `columns`. The labels are cached, as inferring their dtype takes a tenth of a call."""
    frame = pd.DataFrame(dict(enumerate(columns.values())), copy=False)
    frame.columns = _get_column_index(tuple(columns)).view()
    return frame


@lru_cache(maxsize=256)
def _get_column_index(names: tuple[str, ...]) -> pd.Index[str]:
    return pd.Index(names)


def take_details(details: Mapping[str, Any], columns: Sequence[str] | None, items: Array) -> dict[str, Any]:
    """Return the catalogue's `columns` (None for all) for the positions `items`."""
    return {name: take_as_sql(details[name], items) for name in (details if columns is None else columns)}


def take_as_sql(values: Any, indices: Array) -> Any:
    """Return these cells of a pandas array as DuckDB would return them. The index -1 is a missing value.

    DuckDB chooses a column's dtype from the rows of each result, and each result has its own lists and dicts.
    """
    cells = values.take(indices, allow_fill=True)
    if isinstance(cells, _NULLABLE_ARRAYS):
        return cells if cells.isna().any() else cells.to_numpy(cells.dtype.type)
    if isinstance(cells.dtype, pd.StringDtype) and cells.isna().all():
        return pd.Series([None] * len(cells), dtype=object)
    if cells.dtype.name == "object":
        return pd.Series([copy.deepcopy(cell) for cell in cells], dtype=object)
    return cells
