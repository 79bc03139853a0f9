"""Compiled loops that multiply two sparse matrices, a row at a time. They contain no formula.

`matrix.py` defines the matrix format. Indices are unsigned, which spares Numba its check for negative ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from cfsql.sparse.matrix import Array, Matrix

Function = TypeVar("Function", bound=Callable[..., Any])

HALF_BITS = np.uint64(32)
LOW_BITS = np.uint64(0xFFFFFFFF)
# A row is sparse if it takes fewer multiplications than its width over this.
SPARSE_ROW_RATIO = 2
# How many cells of a coming row to fetch early. Past these, the processor sees the pattern by itself.
PREFETCH_CELLS = 128


def compile_function(function: Function) -> Function:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package's directory nor the user's cache can be written
        return cast(Function, numba.njit(**options)(function))


@compile_function
def build_csr(rows: Array, columns: Array, values: Array, height: int) -> Matrix:
    """Build a matrix from its cells, by a counting sort."""
    indptr = np.zeros(height + 2, np.uint64)
    for row in rows:
        indptr[row + 2] += 1
    for row in range(2, height + 2):
        indptr[row] += indptr[row - 1]
    next_free = indptr[1:]
    sorted_columns = np.empty_like(columns)
    sorted_values = np.empty_like(values)
    for cell in range(len(rows)):
        index = next_free[rows[cell]]
        next_free[rows[cell]] = index + np.uint64(1)
        sorted_columns[index] = columns[cell]
        if len(values):
            sorted_values[index] = values[cell]
    return indptr[:-1], sorted_columns, sorted_values


@compile_function
def count_row_flops(a: Matrix, b_indptr: Array, rows: Array) -> Array:
    """Return the number of multiplications in each of these rows of a @ b."""
    a_indptr, a_columns, _ = a
    costs = np.zeros(len(rows), np.int64)
    for index, row in enumerate(rows):
        for inner_index in a_columns[a_indptr[row] : a_indptr[row + 1]]:
            costs[index] += np.int64(b_indptr[inner_index + 1] - b_indptr[inner_index])
    return costs


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Ask the processor to start loading array[index]. Numba has no call for LLVM's own."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(start, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, *map(cgutils.int32_t, (0, 3, 1))])  # to read, keep close, as data

    return numba.void(array, index), generate_code


@compile_function
def _prefetch_rows(a_columns: Array, cell: np.int64, b_indptr: Array, b_columns: Array, b_values: Array) -> None:
    """The rows of b are read in no order, so each would otherwise begin with a wait for memory."""
    if cell + 4 < len(a_columns):
        _prefetch_element(b_indptr, np.uint64(a_columns[cell + 4]))
        inner_index = a_columns[cell + 2]
        for index in range(
            b_indptr[inner_index],
            min(b_indptr[inner_index + 1], b_indptr[inner_index] + np.uint64(PREFETCH_CELLS)),
            np.uint64(16),
        ):
            _prefetch_element(b_columns, index)
            if len(b_values):
                _prefetch_element(b_values, index)
                _prefetch_element(b_values, index + np.uint64(8))


@compile_function
def _add_row(a: Matrix, b: Matrix, row: int, sums: Array) -> None:
    """Add one row of a @ b into `sums`."""
    a_indptr, a_columns, a_values = a
    b_indptr, b_columns, b_values = b
    for cell in range(a_indptr[row], a_indptr[row + 1]):
        _prefetch_rows(a_columns, np.int64(cell), b_indptr, b_columns, b_values)
        inner_index = a_columns[cell]
        factor = sums.dtype.type(a_values[cell] if len(a_values) else 1)
        if len(b_values):
            for index in range(b_indptr[inner_index], b_indptr[inner_index + 1]):
                sums[b_columns[index]] += factor * b_values[index]
        else:
            for index in range(b_indptr[inner_index], b_indptr[inner_index + 1]):
                sums[b_columns[index]] += factor


@compile_function
def add_rows(a: Matrix, b: Matrix, rows: Array, dense: Array) -> None:
    """Add these rows of a @ b into a dense matrix."""
    for row in rows:
        _add_row(a, b, row, dense[row])


@compile_function
def _add_sparse_row(a: Matrix, b: Matrix, row: int, sums: Array, touched: Array) -> int:
    """Apply `_add_row`, and list the columns that it reaches. Returns how many."""
    a_indptr, a_columns, a_values = a
    b_indptr, b_columns, b_values = b
    count = np.uint64(0)
    for cell in range(a_indptr[row], a_indptr[row + 1]):
        _prefetch_rows(a_columns, np.int64(cell), b_indptr, b_columns, b_values)
        inner_index = a_columns[cell]
        factor = sums.dtype.type(a_values[cell] if len(a_values) else 1)
        for index in range(b_indptr[inner_index], b_indptr[inner_index + 1]):
            column = touched[count] = b_columns[index]
            previous = sums[column]
            count += np.uint64(previous == 0)
            sums[column] = previous + (factor * b_values[index] if len(b_values) else factor)
    return int(np.int64(count))


@compile_function
def _select_largest(keys: Array, size: int, keep: int) -> None:
    """Move the `keep` largest of the first `size` distinct keys to the front, the least of them last."""
    low = 0
    high = size - 1
    while low < high:
        centre = (low + high) // 2
        pivot = keys[centre]
        keys[centre] = keys[high]
        boundary = np.uint64(low)
        for index in range(np.uint64(low), np.uint64(high)):  # no branch, as it would be unpredictable
            key = keys[index]
            keys[index] = keys[boundary]
            keys[boundary] = key
            boundary += np.uint64(key > pivot)
        keys[high] = keys[boundary]
        keys[boundary] = pivot
        if np.int64(boundary) >= keep - 1:
            high = int(np.int64(boundary)) - 1
        if np.int64(boundary) <= keep - 1:
            low = int(np.int64(boundary)) + 1


@compile_function
def _encode_keys(values: Array, grades: Array, floor: float, min_magnitude: float, by_magnitude: bool) -> None:
    """Fill `grades` with integers that order cells by strength at float32 precision, and 0 if left out."""
    for index in range(np.uint64(len(values))):
        strength = abs(values[index]) if by_magnitude else values[index]
        flip = np.uint32(0xFFFFFFFF) if strength < 0 else np.uint32(0x80000000)
        grade = np.uint32(np.float32(strength).view(np.uint32) ^ flip)
        grades[index] = grade if (strength >= floor) & (abs(strength) >= min_magnitude) else np.uint32(0)


@compile_function
def _select_candidates(grades: Array, keep: int, lane_maximums: Array, keys: Array, candidates: Array) -> int:
    """Fill `candidates` with the indices of the `keep` best grades and a few more. Returns how many.

    Grades are interleaved into lanes, which takes no branch and so runs on vector instructions. The `keep`
    highest lane maximums are `keep` cells, so nothing below them is needed, and no other lane.
    """
    size = np.uint64(len(grades))
    lanes = np.uint64(len(lane_maximums))
    count = np.uint64(0)
    if size <= 2 * lanes:
        for index in range(size):
            candidates[count] = index
            count += np.uint64(grades[index] > 0)
        return int(np.int64(count))
    for lane in range(lanes):
        lane_maximums[lane] = grades[lane]
    for start in range(lanes, size, lanes):
        for lane in range(min(lanes, size - start)):
            lane_maximums[lane] = max(lane_maximums[lane], grades[start + lane])
    for lane in range(lanes):
        keys[lane] = np.uint64(lane_maximums[lane]) << HALF_BITS | lane
    _select_largest(keys, len(lane_maximums), keep)
    threshold = max(np.uint32(1), np.uint32(keys[keep - 1] >> HALF_BITS))
    for position in range(lanes):
        if keys[position] >> HALF_BITS >= threshold:
            for index in range(keys[position] & LOW_BITS, size, lanes):
                candidates[count] = index
                count += np.uint64(grades[index] >= threshold)
    return int(np.int64(count))


@compile_function
def multiply_top_k(
    a: Matrix,
    b: Matrix,
    mask: Matrix,
    rows: Array,
    costs: Array,
    row_scale: Array,
    column_scale: Array,
    column_shift: Array,
    sums: Array,
    keep: int,
    floor: float,
    min_magnitude: float,
    by_magnitude: bool,
    ordered: bool,
) -> tuple[Array, Array, Array]:
    """Return these rows of diag(row_scale) @ a @ b @ diag(column_scale), each cut to its `keep` strongest cells.

    Any `column_shift` is first added to the cells above zero.
    A cell's strength is its value, or with `by_magnitude` its absolute value. Left out are the cells of `mask`,
    those weaker than `floor`, and those nearer to zero than `min_magnitude`. `sums` is a row of zeros to work in.
    Returns each row's count, then the columns and values, strongest first if `ordered`.
    """
    width = len(sums)
    lane_maximums = np.empty((2 * keep + 31) // 32 * 32, np.uint32)
    touched = np.empty(width, np.uint32)
    grades = np.empty(width, np.uint32)
    candidates = np.empty(width + 1, np.uint32)
    keys = np.empty(width, np.uint64)
    scaled = np.empty(width)
    exact = np.empty(width)
    mask_indptr, mask_columns, _ = mask
    counts = np.zeros(len(rows), np.int64)
    columns = np.empty(np.minimum(costs, keep).sum(), np.uint32)
    values = np.empty(len(columns))
    cell_count = 0
    for index, row in enumerate(rows):
        # For a sparse row, listing the columns that it reaches is quicker than reading them all.
        is_sparse = costs[index] * SPARSE_ROW_RATIO < width
        size = width
        scale = row_scale[row]
        if is_sparse:
            size = _add_sparse_row(a, b, row, sums, touched)
        else:
            _add_row(a, b, row, sums)
        for cell in range(mask_indptr[row], mask_indptr[row + 1]):
            sums[mask_columns[cell]] = 0
        if is_sparse:
            for offset in range(np.uint64(size)):
                column = touched[offset]
                scaled[offset] = sums[column] * scale * (column_scale[column] if len(column_scale) else 1.0)
                sums[column] = 0
        else:
            for offset in range(np.uint64(width)):
                scaled[offset] = sums[offset] * scale * (column_scale[offset] if len(column_scale) else 1.0)
                sums[offset] = 0

        if len(column_shift):
            for offset in range(np.uint64(size)):
                # Multiplying by the comparison avoids an unpredictable branch.
                scaled[offset] += column_shift[touched[offset] if is_sparse else offset] * (scaled[offset] > 0)
        _encode_keys(scaled[:size], grades, floor, min_magnitude, by_magnitude)
        size = _select_candidates(grades[:size], keep, lane_maximums, keys, candidates)
        for position in range(size):
            # One integer orders by grade, and then by the lower column.
            candidate = candidates[position]
            column = touched[candidate] if is_sparse else candidate
            keys[position] = np.uint64(grades[candidate]) << HALF_BITS | (LOW_BITS - column)
            exact[column] = scaled[candidate]
        if size > keep:
            _select_largest(keys, size, keep)
            size = keep
        if ordered:
            for end in range(1, size):
                key = keys[end]
                position = end
                while position and keys[position - 1] < key:
                    keys[position] = keys[position - 1]
                    position -= 1
                keys[position] = key
        for key in keys[:size]:
            columns[cell_count] = LOW_BITS - (key & LOW_BITS)
            values[cell_count] = exact[columns[cell_count]]
            cell_count += 1
        counts[index] = size
    return counts, columns[:cell_count], values[:cell_count]


@compile_function
def sample_product(
    a: Matrix, b: Matrix, mask: Matrix, rows: Array, counts: Array, columns: Array, sums: Array
) -> Array:
    """Return the values of a @ b in the cells that `multiply_top_k` listed, which must be all but those of `mask`."""
    mask_indptr, mask_columns, _ = mask
    values = np.empty(len(columns))
    cell_count = 0
    for index, row in enumerate(rows):
        _add_row(a, b, row, sums)
        for cell in range(cell_count, cell_count + counts[index]):
            values[cell] = sums[columns[cell]]
            sums[columns[cell]] = 0
        for cell in range(mask_indptr[row], mask_indptr[row + 1]):
            sums[mask_columns[cell]] = 0
        cell_count += counts[index]
    return values


@compile_function
def find_top_contributors(a: Matrix, b: Matrix, rows: Array, counts: Array, columns: Array, width: int) -> Array:
    """Return the row of b that contributed most to each cell of `multiply_top_k`. Ties go to the lower."""
    a_indptr, a_columns, a_values = a
    b_indptr, b_columns, b_values = b
    contributors = np.zeros(len(columns), np.uint32)
    sizes = np.full(len(columns), -np.inf, np.float32)
    cell_of_column = np.full(width, -1, np.int64)
    cell_count = 0
    for index, row in enumerate(rows):
        for cell in range(cell_count, cell_count + counts[index]):
            cell_of_column[columns[cell]] = cell
        for a_cell in range(a_indptr[row], a_indptr[row + 1]):
            inner_index = a_columns[a_cell]
            factor = a_values[a_cell] if len(a_values) else 1.0
            for b_cell in range(b_indptr[inner_index], b_indptr[inner_index + 1]):
                cell = cell_of_column[b_columns[b_cell]]
                if cell >= cell_count:
                    size = np.float32(factor * b_values[b_cell] if len(b_values) else factor)
                    if size > sizes[cell] or (size == sizes[cell] and inner_index < contributors[cell]):
                        sizes[cell] = size
                        contributors[cell] = inner_index
        cell_count += counts[index]
    return contributors
