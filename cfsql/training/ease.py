"""EASE: with G = X'X and P the inverse of G + l2 I + item_l2 diag(G), s(x, z) = -P_xz / P_zz (G_xx / G_zz)^tilt.

This is the one similarity that SQL cannot express. Its weights fill the ordinary neighbour table.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from scipy.linalg import lapack
from sqlalchemy import func
from threadpoolctl import threadpool_limits

from cfsql.errors import ConfigError
from cfsql.expressions import MIN_NONZERO, inline_cte
from cfsql.queries.similarity import select_top_neighbors, select_usable_pairs
from cfsql.sparse.matrix import Array
from cfsql.training.context import BuildContext

BLOCK_CELLS = 2_000_000


def build_ease_neighbors(context: BuildContext, fill_gram_matrix: Callable[[BuildContext, Array], None]) -> None:
    """`fill_gram_matrix` writes the sums between different items into a matrix of zeros."""
    item_count = context.count_ids("item")
    with context.connection.memory.reserve_bytes(8 * item_count**2):
        gram = np.zeros((item_count, item_count))
        fill_gram_matrix(context, gram)
        item_scales = _regularize_gram(context, gram) ** context.spec.neighbors.parameters.tilt
        inverse = _invert_in_place(context, gram)
        column_divisors = inverse.diagonal() * item_scales
        block_height = max(1, BLOCK_CELLS // item_count)
        for start in range(0, item_count, block_height):
            rows = np.arange(start, min(start + block_height, item_count))
            # LAPACK filled one triangle and zeroed the other.
            weights = -(inverse[rows] + inverse[:, rows].T) / column_divisors * item_scales[rows, None]
            weights[rows - start, rows] = 0
            _insert_weights(context, rows, weights)


def _insert_weights(context: BuildContext, rows: Array, weights: Array) -> None:
    """Pass the weights that could be among each row's top `keep` to SQL, which makes the exact cut."""
    config = context.spec.neighbors
    _, item_count = weights.shape
    strengths = np.abs(weights) if config.negatives == "strongest" else weights
    keep = min((config.keep or item_count) + 1, item_count)
    nonzero_strengths = np.where(np.abs(weights) < MIN_NONZERO, -np.inf, strengths)
    thresholds = np.partition(nonzero_strengths, -keep, axis=1)[:, [-keep]]
    x, z = np.nonzero(strengths >= thresholds - 2 * MIN_NONZERO)
    with context.connection.register_arrow(pa.table({"x": rows[x], "z": z, "s": weights[x, z]})) as cells:
        x_stats = context.tables.get_statistics("item").alias()
        z_stats = context.tables.get_statistics("item").alias()
        source = cells.join(x_stats, x_stats.c.position == cells.c.x).join(z_stats, z_stats.c.position == cells.c.z)
        pairs = select_usable_pairs(config, x_stats.c.item_id, z_stats.c.item_id, cells.c.s).select_from(source)
        context.insert_neighbors(select_top_neighbors(config, pairs))


def _regularize_gram(context: BuildContext, gram: Array) -> Array:
    """Scale G to the trace that plain counts would have, as l2 assumes, and fill its diagonal. Return diag(G)."""
    parameters = context.spec.neighbors.parameters
    weights = inline_cte(context.select_weights(), "weights")
    items = context.tables.get_statistics("item")
    query = sa.select(items.c.position, func.sum(weights.c.w * weights.c.w).label("square"), func.count().label("n"))
    sums = context.connection.fetch_arrays(query.where(items.c.item_id == weights.c.x).group_by(items.c.position))
    scale = sums["n"].sum() / (sums["square"].sum() or 1)
    diagonal = np.zeros(len(gram))
    diagonal[sums["position"]] = sums["square"] * scale
    gram *= scale
    np.fill_diagonal(gram, diagonal * (1 + parameters.item_l2) + parameters.l2)
    return np.where(diagonal > 0, diagonal, 1)


def _invert_in_place(context: BuildContext, gram: Array) -> Array:
    """Return one triangle of the inverse. The transpose is the memory layout that LAPACK expects."""
    with threadpool_limits(context.connection.get_thread_count(), user_api="blas"):
        factor, error_code = lapack.dpotrf(gram.T, overwrite_a=True)
        if error_code:
            l2 = context.spec.neighbors.parameters.l2
            raise ConfigError(f"l2={l2} is too small to invert these items' overlaps. Raise l2.")
        inverse, _ = lapack.dpotri(factor, overwrite_c=True)
    return np.asarray(inverse).T
