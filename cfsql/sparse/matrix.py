"""The sparse matrix formats that the kernel and the array ranker exchange."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Compressed sparse rows: (indptr, columns, values). A plain tuple, because Numba takes it as an argument.
Matrix: TypeAlias = tuple[Array, Array, Array]
# As a matrix's values, an empty array means that every value is 1.
ALL_ONES = np.empty(0)


class Coordinates(NamedTuple):
    """The cells of a matrix with `height` rows, in any order."""

    rows: Array
    columns: Array
    values: Array
    height: int


@dataclass(frozen=True, kw_only=True)
class SparseBlock:
    """Some `rows` of a product, each with its number of cells in `counts`. The other arrays have a value per cell."""

    rows: Array
    counts: Array
    columns: Array
    values: Array
    extra_values: Sequence[Array] = ()  # one array for each of `Product.extra_products`
    top_contributors: Array | None = None


def make_empty_matrix(height: int) -> Matrix:
    return np.zeros(height + 1, np.uint64), np.empty(0, np.uint32), ALL_ONES


def make_identity(size: int) -> Matrix:
    return np.arange(size + 1, dtype=np.uint64), np.arange(size, dtype=np.uint32), ALL_ONES


def stack_blocks(blocks: Sequence[SparseBlock]) -> Matrix:
    """Return the matrix whose consecutive rows are in `blocks`."""
    counts = _concatenate_arrays([block.counts for block in blocks])
    columns = _concatenate_arrays([block.columns for block in blocks])
    values = _concatenate_arrays([block.values for block in blocks])
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.uint64), columns, values


def _concatenate_arrays(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)  # which would copy a single array


def get_offsets_in_rows(counts: Array) -> Array:
    """Return 0, 1, 2... within each row, for rows with `counts` cells."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def take_rows(matrix: Matrix, rows: Array) -> tuple[Array, Array]:
    """Return the number of cells in each of the ascending `rows`, and the columns of those cells."""
    indptr, columns, _ = matrix
    counts = (indptr[rows + 1] - indptr[rows]).astype(np.int64)
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
        return counts, columns[indptr[rows[0]] : indptr[rows[-1] + 1]]
    return counts, columns[np.repeat(indptr[rows].astype(np.int64), counts) + get_offsets_in_rows(counts)]
