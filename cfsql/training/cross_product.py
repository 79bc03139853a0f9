"""The top products of two different matrices over items. The engines multiply one matrix by its transpose."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import NeighborConfig
from cfsql.expressions import Query
from cfsql.queries.blending import select_top_products
from cfsql.queries.similarity import select_usable_pairs
from cfsql.storage.connection import Connection
from cfsql.training.blocks import collect_rows
from cfsql.training.engine_selection import is_kernel_faster
from cfsql.training.sql_engine import select_join_costs, split_weights

BLOCK_CELLS = 2_000_000
_BYTES_PER_CELL = 48  # as read, and in a matrix


@contextmanager
def compute_top_products(
    connection: Connection, left: sa.FromClause, right: sa.FromClause, config: NeighborConfig, engine: str
) -> Iterator[sa.TableClause]:
    """Yield a table of `select_top_products`."""

    flops = connection.fetch_scalar(sa.select(func.sum(select_join_costs(left, right).subquery().c.cost)))
    byte_count = _BYTES_PER_CELL * (connection.count_rows(left) + connection.count_rows(right))
    if flops and engine != "sql" and is_kernel_faster(flops) and byte_count < connection.memory.get_limit() / 2:
        queries = _select_kernel_products(connection, left, right, config, byte_count)
    else:
        queries = (select_top_products(config, block, right) for block, _ in split_weights(connection, left, right))
    with (
        closing(queries),
        collect_rows(connection, select_top_products(config, left, right).limit(0), queries) as products,
    ):
        yield products


def _select_kernel_products(
    connection: Connection, left: sa.FromClause, right: sa.FromClause, config: NeighborConfig, byte_count: int
) -> Generator[Query, None, None]:
    import numpy as np

    from cfsql.sparse.matrix import make_identity
    from cfsql.sparse.product import Product, build_matrices
    from cfsql.training.id_index import IdIndex, read_coordinates, to_pair_table

    with ExitStack() as stack:
        stack.enter_context(connection.memory.reserve_bytes(byte_count))
        x_index = IdIndex.from_columns(connection, stack, left.c.x, right.c.x)
        y_index = IdIndex.from_columns(connection, stack, left.c.y)
        coordinates = [
            read_coordinates(connection, left, (x_index, left.c.x), (y_index, left.c.y), left.c.w),
            read_coordinates(connection, right, (y_index, right.c.y), (x_index, right.c.x), right.c.w),
        ]
        threads = connection.get_thread_count()
        a, b = build_matrices(coordinates, threads)
        del coordinates
        product = Product(a=a, b=b, mask=make_identity(len(x_index)), width=len(x_index), keep=config.keep)
        for block, _ in product.compute_blocks(np.arange(len(x_index), dtype=np.uint32), threads, BLOCK_CELLS):
            with connection.register_arrow(to_pair_table(block, x_index, x_index, ["s"])) as pairs:
                yield select_usable_pairs(config, pairs.c.x, pairs.c.z, pairs.c.s)
