"""Partitioning, and the task that multiplies a tile. These tests need neither Java nor pyspark."""

import numpy as np
import pyarrow as pa
import pytest

from cfsql.spark.packing import Operand, pack_cells
from cfsql.spark.partitioning import BLOCK_CELLS, BUCKET_COUNT, BucketSize, assign_partitions
from cfsql.spark.tasks import MultiplyTask


def pack_operand(operand, cells, columns=("id", "inner_id", "w")):
    """Return the shuffled rows of one tile for `cells`, which are tuples of `columns`."""
    batch = pa.RecordBatch.from_pylist([dict(zip(columns, cell, strict=True), bucket=0) for cell in cells])
    (packed,) = pack_cells(np.zeros(1, np.int32), [batch])
    return pa.record_batch({"tile": packed["block"], "operand": [operand.value], "cells": packed["cells"]})


def test_only_a_block_of_one_bucket_exceeds_the_block_size():
    sizes = [BucketSize(int(3e7 / (bucket + 1)), bucket) for bucket in range(BUCKET_COUNT)]
    block_by_bucket = assign_partitions(sizes, 1)
    cell_counts = np.bincount(block_by_bucket, [size.cell_count for size in sizes])
    oversized_blocks = [block_by_bucket[size.bucket] for size in sizes if size.cell_count > BLOCK_CELLS]
    assert np.bincount(block_by_bucket)[oversized_blocks].max() == 1
    assert np.delete(cell_counts, oversized_blocks).max() <= BLOCK_CELLS


def test_task_keeps_top_unmasked_cells_with_ties_to_the_lower_id():
    left = pack_operand(Operand.LEFT, [("ann", 1, 2.0), ("ann", 2, 3.0), ("bob", 2, 1.0), ("cy", 9, 1.0)])
    right = pack_operand(Operand.RIGHT, [("z", 1, 1.0), ("z", 2, 1.0), ("y", 2, 1.0), ("x", 1, 1.5)])
    mask = pack_operand(Operand.MASK, [("ann", "z")], columns=("id", "inner_id"))
    task = MultiplyTask(sums={"score": ("w", "w")}, keep=1, uses_mask=True)
    result = pa.Table.from_batches(task([left, right, mask]))
    assert result.to_pydict() == {"x": ["ann", "bob"], "z": ["x", "y"], "score": [3, 1]}


@pytest.mark.parametrize("column_ids", [[7, 3, 9, 1, 8, 2], [9, 1, 8]])
def test_task_computes_every_sum_for_unsorted_ids(column_ids):
    row_ids = [7, 3, 9, 1, 8, 2]
    vectors = dict(zip(row_ids, np.random.default_rng(0).integers(1, 6, (6, 4)).astype(float), strict=True))

    def list_cells(ids):
        return [(x, inner_id, w) for x in ids for inner_id, w in enumerate(vectors[x])]

    left = pack_operand(Operand.LEFT, list_cells(row_ids))
    right = pack_operand(Operand.RIGHT, list_cells(column_ids))
    task = MultiplyTask(sums={"overlap": (None, None), "sum_xz": ("w", "w")})
    rows = pa.Table.from_batches(task([left, right])).to_pylist()
    expected = {(x, z, 4, vectors[x] @ vectors[z]) for x in row_ids for z in column_ids if x != z}
    assert {(row["x"], row["z"], row["overlap"], row["sum_xz"]) for row in rows} == expected
