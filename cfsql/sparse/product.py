"""Running the kernel on several threads, in blocks of bounded size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from cfsql.sparse import kernel
from cfsql.sparse.matrix import Array, Coordinates, Matrix, SparseBlock

# A threshold that only 0 is below.
TINY = 1e-300
# Each thread gets several parts of a block, so that none waits long for the last.
PARTS_PER_THREAD = 8
MIN_PART_FLOPS = 1e5
_UNSET = np.empty(0)


@dataclass(frozen=True, kw_only=True)
class Product:
    """The arguments of `kernel.multiply_top_k` for a @ b, which has `width` columns."""

    a: Matrix
    b: Matrix
    mask: Matrix
    width: int
    keep: int | None = None
    row_scale: Array | None = None
    column_scale: Array | None = None
    column_shift: Array | None = None
    floor: float = TINY
    min_magnitude: float = TINY
    by_magnitude: bool = False
    ordered: bool = False
    extra_products: Sequence[tuple[Matrix, Matrix]] = ()  # with the same nonzero cells as a and b
    finds_contributors: bool = False

    def compute_blocks(self, rows: Array, threads: int, block_cells: int) -> Iterator[tuple[SparseBlock, float]]:
        """Yield the cells of `rows` in order, about `block_cells` at a time, each with the fraction that is done."""
        a_indptr, _, _ = self.a
        b_indptr, b_columns, b_values = self.b
        if self.width <= 2**16:
            # Reading b's columns is most of the work, so halving their size nearly halves it.
            b_columns = b_columns.astype(np.uint16)
        keep = min(self.keep or self.width, self.width)
        row_scale = np.ones(len(a_indptr) - 1) if self.row_scale is None else self.row_scale
        prepared = replace(self, b=(b_indptr, b_columns, b_values), keep=keep, row_scale=row_scale)
        flops = kernel.count_row_flops(self.a, b_indptr, rows)

        def compute_part(part: slice) -> list[Array]:
            return prepared._compute_arrays(rows[part], flops[part], keep)

        with ThreadPoolExecutor(threads) as pool:
            for block in _split_by_size(np.minimum(flops, keep), block_cells, 0):
                costs = flops[block] + keep
                parts = _split_by_size(
                    costs, max(costs.sum() / (PARTS_PER_THREAD * threads), MIN_PART_FLOPS), block.start
                )
                # Concatenated, because DuckDB stores small pieces in half-empty row groups, and then rewrites those.
                arrays = zip(*pool.map(compute_part, parts), strict=True)
                counts, columns, values, *extra_values = pool.map(np.concatenate, arrays)
                contributors = extra_values.pop() if self.finds_contributors else None
                cells = SparseBlock(
                    rows=rows[block],
                    counts=counts,
                    columns=columns,
                    values=values,
                    extra_values=extra_values,
                    top_contributors=contributors,
                )
                yield cells, block.stop / len(rows)

    def _compute_arrays(self, rows: Array, flops: Array, keep: int) -> list[Array]:
        """Return the counts, the columns, the values, those of each extra product, and any top contributors."""
        _, _, a_values = self.a
        b_indptr, b_columns, b_values = self.b
        # Counting is exact in integers, which also take half the cache.
        sum_type = np.float64 if len(a_values) or len(b_values) else np.int32
        counts, columns, values = kernel.multiply_top_k(
            a=self.a,
            b=self.b,
            mask=self.mask,
            rows=rows,
            costs=flops,
            row_scale=_UNSET if self.row_scale is None else self.row_scale,
            column_scale=_UNSET if self.column_scale is None else self.column_scale,
            column_shift=_UNSET if self.column_shift is None else self.column_shift,
            sums=np.zeros(self.width, sum_type),
            keep=keep,
            floor=self.floor,
            min_magnitude=self.min_magnitude,
            by_magnitude=self.by_magnitude,
            ordered=self.ordered,
        )
        arrays = [counts, columns, values]
        for left, (_, _, right_values) in self.extra_products:
            right = (b_indptr, b_columns, right_values)
            arrays.append(kernel.sample_product(left, right, self.mask, rows, counts, columns, np.zeros(self.width)))
        if self.finds_contributors:
            arrays.append(kernel.find_top_contributors(self.a, self.b, rows, counts, columns, self.width))
        return arrays


def _split_by_size(sizes: Array, budget: float, offset: int) -> list[slice]:
    """Return consecutive slices, starting at `offset`, whose `sizes` each sum to about `budget`."""
    slice_numbers = (np.cumsum(sizes) - sizes) // budget
    boundaries = [0, *(np.flatnonzero(np.diff(slice_numbers)) + 1).tolist(), len(sizes)]
    return [slice(offset + start, offset + stop) for start, stop in pairwise(boundaries) if stop > start]


def build_matrices(coordinates: Sequence[Coordinates], threads: int) -> list[Matrix]:
    """Build the matrices in parallel."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda cells: kernel.build_csr(*cells), coordinates))
