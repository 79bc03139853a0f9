"""The cost model that chooses between the local engines, SQL and the kernel. Both give the same answers."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import LimitError
from cfsql.expressions import in_subquery
from cfsql.queries.blending import LINKS_PER_HOP
from cfsql.queries.weights import has_unit_weights
from cfsql.schema import SESSION_COLUMN
from cfsql.training.context import BuildContext
from cfsql.training.sql_engine import SqlEngine

if TYPE_CHECKING:
    from cfsql.training.kernel_engine import KernelEngine

LOCAL_ENGINES = ("auto", "sql", "kernel")
ENGINES = (*LOCAL_ENGINES, "spark")
# The multiplications from which the kernel is faster than SQL, before and after Numba has been loaded.
MIN_FLOPS_COLD_KERNEL = 5e6
MIN_FLOPS_WARM_KERNEL = 3e5
# The kernel reads the entire neighbour table first, which takes as long as this many multiplications for each row.
MIN_WORK_PER_EDGE = 1
# SQL takes as long as this many multiplications to skip one seen item in the backfill.
BACKFILL_FLOPS = 4
KERNEL_MEMORY_SHARE = 0.7  # of memory_limit
# From this many ratings, the kernel is almost certain to be chosen.
MIN_ROWS_TO_PRELOAD_KERNEL = 500_000
_BYTES_PER_EDGE = 28
_BYTES_PER_SCORED_RATING = 32
_BYTES_PER_MATRIX_CELL = 24  # as read, and in two matrices
_BYTES_PER_BLOCK_CELL = 40
_MAX_BLOCK_CELLS = 8e6
_BATCH_OVERHEAD_BYTES = 100_000_000


class KernelCost(NamedTuple):
    """The kernel's peak memory, and the multiplications that it would save SQL."""

    byte_count: int
    flops: float


def load_kernel() -> None:
    """Load Numba and the compiled kernel. That takes about 0.5 s, which a thread can spend while DuckDB is busy."""
    import numpy as np

    from cfsql.sparse.matrix import ALL_ONES, Coordinates
    from cfsql.sparse.product import build_matrices
    from cfsql.training import kernel_engine  # noqa: F401

    no_indices = np.empty(0, np.uint32)
    build_matrices([Coordinates(no_indices, no_indices, ALL_ONES, 0)], 1)


def is_kernel_faster(flops: float) -> bool:
    is_loaded = "cfsql.sparse.kernel" in sys.modules
    return flops >= (MIN_FLOPS_WARM_KERNEL if is_loaded else MIN_FLOPS_COLD_KERNEL)


def get_local_engine_name(engine: str) -> str:
    """Return the engine for the steps that always run on this machine."""
    return "auto" if engine == "spark" else engine


def choose_local_engine(
    context: BuildContext, engine: str, build_count: int = 1, *, allow_sql: bool = False
) -> SqlEngine | KernelEngine:
    """Return the engine for a context whose statistics are built. `build_count` similar builds are expected.

    With `allow_sql`, a build that is too large for the kernel runs in SQL even if `engine` is "kernel".
    """
    if engine == "sql" or not (context.spec.neighbors.has_similarity or context.spec.rules.store):
        return SqlEngine()
    cost = _estimate_build_cost(context)
    if not _fits_in_memory(context, cost):
        if engine == "kernel" and not allow_sql:
            raise LimitError(
                f"The kernel needs about {cost.byte_count / 1e6:,.0f} MB, over {KERNEL_MEMORY_SHARE:.0%} of "
                "memory_limit. Raise memory_limit, or use engine='auto'."
            )
        return SqlEngine()
    if engine != "kernel" and not is_kernel_faster(cost.flops * build_count):
        return SqlEngine()
    from cfsql.training.kernel_engine import KernelEngine

    return KernelEngine(cost.byte_count)


def _fits_in_memory(context: BuildContext, cost: KernelCost) -> bool:
    return cost.byte_count <= context.connection.memory.get_limit() * KERNEL_MEMORY_SHARE


def _estimate_build_cost(context: BuildContext) -> KernelCost:
    config = context.spec.neighbors
    y_size = sa.cast(context.tables.get_statistics(config.other_axis).c.n_ratings, sa.Double)
    x_count = sa.select(func.count()).select_from(context.tables.get_statistics(config.by)).scalar_subquery()
    query = sa.select(func.sum(y_size), func.sum(y_size * y_size), x_count)
    rating_count, pair_count, id_count = context.connection.fetch_one(query)
    if (events := context.tables.session_events) is not None and config.reads_sessions:
        session = events.c[SESSION_COLUMN]
        size = sa.select(sa.cast(func.count(session), sa.Double).label("size")).group_by(session).subquery().c.size
        event_count, session_pair_count = context.connection.fetch_one(sa.select(func.sum(size), func.sum(size * size)))
        rating_count = (rating_count or 0) + (event_count or 0)
        pair_count = (pair_count or 0) + (session_pair_count or 0)
    if not rating_count:  # every order is a guest's
        return KernelCost(0, 0)
    if not config.has_similarity:
        block_bytes = min(rating_count, _MAX_BLOCK_CELLS) * _BYTES_PER_BLOCK_CELL
        return KernelCost(int(rating_count * _BYTES_PER_MATRIX_CELL + block_bytes), rating_count * BACKFILL_FLOPS)
    if not config.stores_pairs:
        pair_count = id_count

    # The indices, and each power of the weights that the sums need.
    array_count = 1
    if not has_unit_weights(config, context.tables):
        array_count += 1 if config.similarity.factors else 2
    byte_count = rating_count * _BYTES_PER_MATRIX_CELL * array_count
    flops = pair_count
    if config.two_hop_weight:
        flops += id_count * min(id_count, LINKS_PER_HOP) ** 2
    if context.spec.rules.store:
        list_length = min(config.keep or id_count, id_count, pair_count / id_count)
        scoring_bytes = rating_count * _BYTES_PER_SCORED_RATING + id_count * list_length * _BYTES_PER_EDGE
        byte_count = max(byte_count, scoring_bytes)
        if context.spec.scoring.is_plain_sum:
            flops += rating_count * list_length
    return KernelCost(int(byte_count + min(pair_count, _MAX_BLOCK_CELLS) * _BYTES_PER_BLOCK_CELL), flops)


def estimate_batch_cost(context: BuildContext, users: sa.FromClause) -> KernelCost | None:
    """Return the kernel's cost of scoring `users` with a built model, or None if SQL is faster or it would not fit."""
    connection = context.connection
    stats = context.tables.get_statistics("user")
    query = sa.select(func.sum(stats.c.n_ratings)).where(in_subquery(users, "user_id")(stats.c.user_id))
    rating_count = connection.fetch_scalar(query) or 0
    edge_count = connection.count_rows(context.neighbor_table)
    list_length = edge_count / max(context.count_ids("item"), 1)
    cost = KernelCost(
        byte_count=_BYTES_PER_EDGE * edge_count + _BYTES_PER_SCORED_RATING * rating_count + _BATCH_OVERHEAD_BYTES,
        flops=rating_count * (list_length + BACKFILL_FLOPS),
    )
    is_faster = cost.flops > MIN_WORK_PER_EDGE * edge_count and is_kernel_faster(cost.flops)
    return cost if is_faster and _fits_in_memory(context, cost) else None
