"""The two large products by the kernel, in Spark's tasks. SQL computes the operands, and finishes the result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from cfsql.config.similarities import SUMS
from cfsql.config.spec import NeighborConfig
from cfsql.expressions import MIN_NONZERO, Expr, Query, inline_cte
from cfsql.queries.coefficients import select_score_coefficients
from cfsql.queries.ranking import list_excluded_pairs
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.similarity import (
    finish_product,
    ignores_overlap,
    raise_weight,
    select_similarities,
    select_top_neighbors,
    select_usable_pairs,
)
from cfsql.queries.weights import has_unit_weights, select_factors, select_stored_weights
from cfsql.schema import ModelTables
from cfsql.spark.executor import SparkExecutor
from cfsql.spark.packing import Operand
from cfsql.spark.partitioning import build_cell_frame, create_product_view, fetch_bucket_sizes
from cfsql.spark.session import DataFrame

# The multiplications in one tile: where the kernel selects the top cells, and where it returns all sums to SQL.
TILE_FLOPS = 4e9
TILE_SUMS = 2e7


def find_kernel_problem(executor: SparkExecutor) -> str | None:
    """Return why the cluster's executors cannot run the kernel, or None if they can."""
    from importlib.metadata import version

    # This function is pickled by value, so it must not reference any name in this module.
    def report_installation(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow as pa

        try:
            __import__("cfsql.spark.tasks")
            installation = f"cfsql {version('cfsql')}"
        except ImportError as error:
            installation = f"no {error.name}"
        for _ in batches:
            yield pa.record_batch({"installation": [installation]})

    try:
        probe = executor.session.range(1, numPartitions=1).mapInArrow(report_installation, "installation string")
        installations = {row.installation for row in probe.collect()}
    except Exception:  # each kind of session has other exception classes, and an unrelated failure will recur
        return "the executors have no Python with PyArrow that matches this one"
    if installations == {f"cfsql {version('cfsql')}"}:
        return None
    return f"the executors have {min(installations)}"


def _get_power_column(exponent: int) -> str | None:
    """Return the name of the column of w^exponent, or None for all ones."""
    return f"w{exponent}" if exponent else None


def compute_neighbors(
    executor: SparkExecutor, config: NeighborConfig, tables: ModelTables, pair_count: int
) -> DataFrame:
    """Return the neighbour lists. `pair_count` is the result of `sql_products.count_pairs`."""
    from cfsql.spark.tasks import MultiplyTask  # loads Numba
    from cfsql.sparse.product import TINY

    weights = inline_cte(select_stored_weights(config, tables), "weights")
    factors = inline_cte(select_factors(config, weights), "factors")
    stats = tables.get_statistics(config.by)
    sizes = fetch_bucket_sizes(executor, stats.c[config.id_column], stats.c.n_ratings)
    sums = {}
    powers = {}
    for name in ("sum_xz",) if ignores_overlap(config) else config.similarity.sums:
        p, q = (0, 0) if has_unit_weights(config, tables) else SUMS[name]
        sums[name] = (_get_power_column(p), _get_power_column(q))
        for exponent in (p, q):
            if column := _get_power_column(exponent):
                powers[column] = raise_weight(weights.c.w, exponent)
    cells = build_cell_frame(executor, weights, weights.c.x, weights.c.y, **powers)
    operands = {Operand.LEFT: cells, Operand.RIGHT: cells}

    def multiply_operands(task: MultiplyTask) -> sa.TableClause:
        min_tiles = pair_count / (TILE_FLOPS if task.keep else TILE_SUMS)
        return create_product_view(executor, task, operands, row_sizes=sizes, column_sizes=sizes, min_tiles=min_tiles)

    if ignores_overlap(config):
        operands[Operand.ROW_SCALE] = build_cell_frame(executor, factors, factors.c.x, None, scale=factors.c.as_x)
        operands[Operand.COLUMN_SCALE] = build_cell_frame(executor, factors, factors.c.x, None, scale=factors.c.as_z)
        task = MultiplyTask(
            sums={"scaled_sum": sums["sum_xz"]},
            keep=config.keep,
            floor=-math.inf if config.negatives == "signed" else TINY,
            by_magnitude=config.negatives == "strongest",
        )
        product = multiply_operands(task)
        pairs = select_usable_pairs(config, product.c.x, product.c.z, finish_product(config, product.c.scaled_sum))
    else:
        product = multiply_operands(MultiplyTask(sums=sums))
        x_factors = factors.alias("x_factors")
        z_factors = factors.alias("z_factors")
        pairs = select_similarities(config, product, x_factors, z_factors, tables.quantiles)
    return executor.to_frame(select_top_neighbors(config, pairs))


def select_top_scores(executor: SparkExecutor, scores: Scores, rules: Rules, n: int) -> Query:
    """Select `user_id, item_id, score` of each user's top `n` in each block of items. The model is a plain sum."""
    from cfsql.spark.tasks import MultiplyTask  # loads Numba

    config = scores.config
    stored = scores.neighbor_edges.c
    edges = sa.select(stored.x.label("id"), stored.z, stored.similarity.label("w")).subquery("edge_cells")
    rated = scores.supporting_ratings.c
    ratings = sa.select(rated.y.label("id"), rated.z, rated.normalized_rating.label("w")).subquery("rating_cells")
    # In both cases, the left operand's id is a user and the right operand's is an item.
    left, right = (ratings, edges) if config.by == "item" else (edges, ratings)

    right_source: sa.FromClause = right
    right_values: dict[str, Expr] = {"w": right.c.w}
    if rules.filters or config.popularity.score_columns:
        coefficients = select_score_coefficients(scores, rules).subquery("coefficients")
        right_source = right.join(coefficients, coefficients.c.item_id == right.c.id)
        right_values["w"] = right.c.w * coefficients.c.slope
        if config.has_prior:
            right_values["shift"] = coefficients.c["offset"]
    operands = {
        Operand.LEFT: build_cell_frame(executor, left, left.c.id, left.c.z, w=left.c.w),
        Operand.RIGHT: build_cell_frame(executor, right_source, right.c.id, right.c.z, **right_values),
    }
    if excluded_queries := list_excluded_pairs(scores, rules):
        excluded = inline_cte(sa.union_all(*excluded_queries), "excluded_pairs")
        operands[Operand.MASK] = build_cell_frame(executor, excluded, excluded.c.user_id, excluded.c.item_id)

    row_sizes = fetch_bucket_sizes(executor, left.c.id, sa.literal(1))
    column_sizes = fetch_bucket_sizes(executor, right.c.id, sa.literal(1))
    flops = sum(size.cell_count for size in row_sizes) * (config.neighbors.keep or len(column_sizes))
    task = MultiplyTask(sums={"score": ("w", "w")}, keep=n, floor=MIN_NONZERO, uses_mask=True)
    product = create_product_view(
        executor, task, operands, row_sizes=row_sizes, column_sizes=column_sizes, min_tiles=flops / TILE_FLOPS
    )
    return sa.select(product.c.x.label("user_id"), product.c.z.label("item_id"), product.c.score)
