"""Serializing matrix cells for the shuffle. Spark moves rows of bytes far faster than single cells.

A cell has `id`, `inner_id` and its values. `id` is a row of the left matrix or a column of the right one, and
`inner_id` is the dimension that the product sums over.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum

import numpy as np
import pyarrow as pa

from cfsql.sparse.matrix import Array

# The cells that are sorted into blocks at a time, and those in one row of the shuffle.
SORT_BUFFER_CELLS = 500_000
MAX_ROW_CELLS = 2_048
PACKED_SCHEMA = "block int, cells binary"


class Operand(IntEnum):
    """The inputs of a product."""

    LEFT = 0
    RIGHT = 1
    MASK = 2  # the result's cells to omit, with the column in `inner_id`
    ROW_SCALE = 3  # `id, scale`
    COLUMN_SCALE = 4  # `id, scale`

    @property
    def is_split_by_column(self) -> bool:
        return self in (Operand.RIGHT, Operand.COLUMN_SCALE)


def pack_cells(block_by_bucket: Array, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield `block, cells` for `batches` of cells that each have a `bucket`."""
    for table in _buffer_batches(batches):
        cell_blocks = block_by_bucket[table["bucket"].to_numpy()]
        order = np.argsort(cell_blocks, kind="stable")
        (sorted_cells,) = table.drop_columns("bucket").combine_chunks().take(order).to_batches()
        block_sizes = np.bincount(cell_blocks)
        blocks = []
        payloads = []
        for block, end in enumerate(np.cumsum(block_sizes)):
            for start in range(end - block_sizes[block], end, MAX_ROW_CELLS):
                blocks.append(block)
                payloads.append(_serialize_batch(sorted_cells.slice(start, min(MAX_ROW_CELLS, end - start))))
        yield pa.record_batch({"block": pa.array(blocks, pa.int32()), "cells": pa.array(payloads, pa.binary())})


def unpack_cells(payload: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(payload).read_next_batch()


def _buffer_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    buffer = []
    cell_count = 0
    for batch in batches:
        buffer.append(batch)
        cell_count += len(batch)
        if cell_count >= SORT_BUFFER_CELLS:
            yield pa.Table.from_batches(buffer)
            buffer = []
            cell_count = 0
    if cell_count:
        yield pa.Table.from_batches(buffer)


def _serialize_batch(batch: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
    return bytes(sink.getvalue().to_pybytes())
