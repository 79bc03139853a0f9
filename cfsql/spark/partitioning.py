"""Distributing a sparse product over Spark's tasks.

The left matrix is split into blocks of rows and the right one into blocks of columns. A tile is one block of each.
So a cell is shuffled once for each block of the other matrix, and a pair only after its tile has selected it.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr
from cfsql.spark.executor import SparkExecutor
from cfsql.spark.packing import PACKED_SCHEMA, Operand, pack_cells
from cfsql.spark.session import DataFrame
from cfsql.sparse.matrix import Array

if TYPE_CHECKING:
    from cfsql.spark.tasks import MultiplyTask

# Ids are hashed into buckets, and each bucket is assigned to one block.
BUCKET_COUNT = 2**14
BLOCK_CELLS = 8_000_000
MAX_TASKS = 100_000
# More tasks than tiles, so that few tiles are hashed to the same task.
TASKS_PER_TILE = 3


class BucketSize(NamedTuple):
    cell_count: int
    bucket: int


def _get_bucket(id_column: Expr) -> Expr:
    return sa.cast(func.pmod(func.xxhash64(id_column), BUCKET_COUNT), sa.Integer).label("bucket")


def build_cell_frame(
    executor: SparkExecutor, source: sa.FromClause, id_column: Expr, inner_id: Expr | None, **values: Expr
) -> DataFrame:
    """Return an operand's cells: `id`, any `inner_id`, the `values` and `bucket`."""
    columns: list[Expr] = [id_column.label("id")]
    if inner_id is not None:
        columns.append(inner_id.label("inner_id"))
    columns += [sa.cast(value, sa.Double).label(name) for name, value in values.items()]
    return executor.to_frame(sa.select(*columns, _get_bucket(id_column)).select_from(source))


def fetch_bucket_sizes(executor: SparkExecutor, id_column: Expr, cell_count: Expr) -> list[BucketSize]:
    """Return the sum of `cell_count` in each non-empty bucket of `id_column`, largest first."""
    bucket = _get_bucket(id_column)
    rows = executor.fetch_rows(sa.select(func.sum(cell_count).label("cell_count"), bucket).group_by(bucket))
    return sorted((BucketSize(row.cell_count, row.bucket) for row in rows), reverse=True)


def assign_partitions(sizes: Sequence[BucketSize], min_blocks: float) -> Array:
    """Return each bucket's block. Each goes to the smallest, so a block exceeds its share by at most one bucket."""
    cell_count = sum(size.cell_count for size in sizes)
    block_count = max(math.ceil(cell_count / BLOCK_CELLS), min(math.ceil(min_blocks), len(sizes)), 1)
    block_by_bucket = np.arange(BUCKET_COUNT, dtype=np.int32) % block_count
    heap = [(0, block) for block in range(block_count)]
    for size in sizes:
        block_cells, block = heapq.heappop(heap)
        block_by_bucket[size.bucket] = block
        heapq.heappush(heap, (block_cells + size.cell_count, block))
    return block_by_bucket


def create_product_view(
    executor: SparkExecutor,
    task: MultiplyTask,
    operands: Mapping[Operand, DataFrame],
    *,
    row_sizes: Sequence[BucketSize],
    column_sizes: Sequence[BucketSize],
    min_tiles: float,
) -> sa.TableClause:
    """Return a view of `x, z` and the sums of `task`, which runs on each tile of `operands`."""
    column_blocks = assign_partitions(column_sizes, 1)
    width = int(column_blocks.max()) + 1
    row_blocks = assign_partitions(row_sizes, min_tiles / width)
    height = int(row_blocks.max()) + 1
    frames = []
    for operand, cells in operands.items():
        pack = partial(pack_cells, column_blocks if operand.is_split_by_column else row_blocks)
        packed = executor.create_view(f"packed_{operand.name.lower()}", cells.mapInArrow(pack, PACKED_SCHEMA))
        block = packed.c.block
        # Tiles are numbered in row-major order, and a block is copied to each tile in its row or column.
        if operand.is_split_by_column:
            tiles = func.sequence(block, block + (height - 1) * width, width)
        else:
            tiles = func.sequence(block * width, block * width + (width - 1), 1)
        query = sa.select(func.explode(tiles).label("tile"), sa.literal(operand.value).label("operand"), packed.c.cells)
        frames.append(executor.to_frame(query))
    task_count = min(TASKS_PER_TILE * height * width, MAX_TASKS)
    all_cells = reduce(lambda left, right: left.union(right), frames)
    shuffled = all_cells.repartition(task_count, "tile").sortWithinPartitions("tile")
    x_type = operands[Operand.LEFT].schema["id"].dataType.simpleString()
    z_type = operands[Operand.RIGHT].schema["id"].dataType.simpleString()
    schema = ", ".join([f"x {x_type}", f"z {z_type}", *(f"{name} double" for name in task.sums)])
    return executor.create_view("product", shuffled.mapInArrow(task, schema))
