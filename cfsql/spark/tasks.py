"""The task that runs the kernel on the cluster, for one tile at a time. It contains no formula, and loads Numba."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfsql.spark.packing import Operand, unpack_cells
from cfsql.sparse import kernel
from cfsql.sparse.matrix import ALL_ONES, Array, Matrix, make_empty_matrix
from cfsql.sparse.product import TINY, Product
from cfsql.training.id_index import to_arrow

# The cells that are returned to SQL at a time.
RESULT_BATCH_CELLS = 200_000


@dataclass(frozen=True, kw_only=True)
class MultiplyTask:
    """Computes `x, z` and each of `sums`, which names a left and a right value column. None means all ones.

    The first sum determines the result's cells, by `keep`, `floor` and `by_magnitude` as in `kernel.multiply_top_k`.
    The right operand may have a `shift` for each column. Unless `uses_mask`, the cells with x = z are omitted.
    """

    sums: dict[str, tuple[str | None, str | None]]
    keep: int | None = None
    floor: float = TINY
    by_magnitude: bool = False
    uses_mask: bool = False

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Multiply rows of `tile, operand, cells` that are sorted by tile. Only one tile is in memory at a time."""
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        for _, tile_rows in groupby(rows, itemgetter("tile")):
            cells: dict[Operand, list[pa.RecordBatch]] = defaultdict(list)
            for row in tile_rows:
                cells[Operand(row["operand"])].append(unpack_cells(row["cells"]))
            if Operand.LEFT in cells and Operand.RIGHT in cells:
                operands = {operand: pa.Table.from_batches(cells.pop(operand)) for operand in list(cells)}
                yield from self._multiply_tile(operands)

    def _multiply_tile(self, operands: dict[Operand, pa.Table]) -> Iterator[pa.RecordBatch]:
        """Multiply `operands`, and remove the large ones from it so that their memory is freed."""
        row_ids = pc.unique(operands[Operand.LEFT]["id"])
        inner_ids = pc.unique(operands[Operand.RIGHT]["inner_id"])
        # Sorted, because the kernel breaks ties by the lower column.
        column_ids = pc.unique(operands[Operand.RIGHT]["id"]).sort()
        column_shift = _get_vector(operands[Operand.RIGHT], column_ids, "shift")
        left_values = {name for name, _ in self.sums.values()}
        right_values = {name for _, name in self.sums.values()}
        left = _build_matrices(operands.pop(Operand.LEFT), row_ids, inner_ids, left_values)
        right = _build_matrices(operands.pop(Operand.RIGHT), inner_ids, column_ids, right_values, transpose=True)
        (a, b), *extra_products = [(left[left_name], right[right_name]) for left_name, right_name in self.sums.values()]
        product = Product(
            a=a,
            b=b,
            mask=self._build_mask(operands.get(Operand.MASK), row_ids, column_ids),
            width=len(column_ids),
            keep=self.keep,
            row_scale=_get_vector(operands.get(Operand.ROW_SCALE), row_ids, "scale"),
            column_scale=_get_vector(operands.get(Operand.COLUMN_SCALE), column_ids, "scale"),
            column_shift=column_shift,
            floor=self.floor,
            by_magnitude=self.by_magnitude,
            extra_products=extra_products,
        )
        rows = np.arange(len(row_ids), dtype=np.uint32)
        for block, _ in product.compute_blocks(rows, threads=1, block_cells=RESULT_BATCH_CELLS):
            x = row_ids.take(np.repeat(block.rows, block.counts))
            z = column_ids.take(block.columns)
            sums = [to_arrow(values) for values in (block.values, *block.extra_values)]
            yield pa.record_batch([x, z, *sums], names=["x", "z", *self.sums])

    def _build_mask(self, cells: pa.Table | None, row_ids: pa.Array, column_ids: pa.Array) -> Matrix:
        if not self.uses_mask:
            cells = pa.table({"id": row_ids, "inner_id": row_ids})
        if cells is None:
            return make_empty_matrix(len(row_ids))
        return _build_matrices(cells, row_ids, column_ids, {None})[None]


def _get_vector(cells: pa.Table | None, ids: pa.Array, column: str) -> Array | None:
    """Return the value in `column` for each of `ids`, with 0 for a missing id. None if there is no such column."""
    if cells is None or column not in cells.column_names:
        return None
    indices = pc.index_in(ids, cells["id"].combine_chunks().cast(ids.type))
    return np.array(cells[column].take(indices).fill_null(0))


def _find_indices(values: pa.ChunkedArray, ids: pa.Array) -> Array:
    """Return the index in `ids` of each of `values`, or -1."""
    return np.asarray(pc.index_in(values, ids.cast(values.type)).fill_null(-1).to_numpy())


def _build_matrices(
    cells: pa.Table, row_ids: pa.Array, column_ids: pa.Array, value_columns: set[str | None], *, transpose: bool = False
) -> dict[str | None, Matrix]:
    """Build a matrix for each of `value_columns`, from the cells whose ids are in `row_ids` and `column_ids`.

    A cell's `id` is its row, or with `transpose`, its column.
    """
    rows = _find_indices(cells["inner_id" if transpose else "id"], row_ids)
    columns = _find_indices(cells["id" if transpose else "inner_id"], column_ids)
    is_indexed = (rows >= 0) & (columns >= 0)
    rows = rows[is_indexed].view(np.uint32)
    columns = columns[is_indexed].view(np.uint32)
    matrices = {}
    for name in value_columns:
        values = ALL_ONES if name is None else cells[name].to_numpy()[is_indexed]
        matrices[name] = kernel.build_csr(rows, columns, values, len(row_ids))
    return matrices
