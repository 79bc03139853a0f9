"""Distributing the two large queries in SQL, without the kernel. The formulas are those of `cfsql.queries`."""

from __future__ import annotations

import math
from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import NeighborConfig
from cfsql.expressions import Expr, Query, in_subquery, inline_cte
from cfsql.queries import ranking
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.similarity import select_pair_sums, select_similarities, select_top_neighbors
from cfsql.queries.user_batch import UserBatch
from cfsql.queries.weights import select_factors, select_stored_weights
from cfsql.schema import ModelTables
from cfsql.spark import partitioning
from cfsql.spark.executor import SparkExecutor
from cfsql.spark.session import DataFrame

# The weights of one y on each side of a tile, which therefore has about four million pairs.
TILE_SIDE = 2_000
TILE_KEY = ("y", "tile_row", "tile_column")
PAIRS_PER_TASK = 20_000_000
MIN_TASKS = 8


def _get_weight_count(config: NeighborConfig, y_stats: sa.FromClause) -> Expr:
    if config.max_interactions is None:
        return y_stats.c.n_ratings
    return func.least(y_stats.c.n_ratings, config.max_interactions)


def count_pairs(executor: SparkExecutor, config: NeighborConfig, tables: ModelTables) -> int:
    """Return the number of rows in the pair join: n (n - 1) for each y that has n weights."""
    n = sa.cast(_get_weight_count(config, tables.get_statistics(config.other_axis)), sa.Double)
    return int(executor.fetch_scalar(sa.select(func.sum(n * (n - 1)))) or 0)


def select_tiled_weights(config: NeighborConfig, tables: ModelTables, *, is_left: bool) -> Query:
    """Select `x, y, w, tile_row, tile_column` for one side of the pair join. Each y's pairs form g by g tiles.

    A weight belongs to one band, by its x, and is repeated in each tile of that band. The left side's bands are
    rows and the right side's are columns, so two weights meet in exactly one tile. For most y, g is 1.
    """
    weights = inline_cte(select_stored_weights(config, tables), "weights")
    y_stats = tables.get_statistics(config.other_axis)
    band_count = func.ceil(_get_weight_count(config, y_stats) / TILE_SIDE)
    # Not the hash that Spark partitions by, so that bands and tasks are independent.
    band = func.pmod(func.xxhash64(weights.c.x), band_count)
    all_bands = func.explode(func.sequence(0, band_count - 1))
    if is_left:
        query = sa.select(weights, band.label("tile_row"), all_bands.label("tile_column"))
    else:
        query = sa.select(weights, band.label("tile_column"), all_bands.label("tile_row"))
    return query.join_from(weights, y_stats, y_stats.c[config.other_column] == weights.c.y)


def select_neighbors(config: NeighborConfig, tables: ModelTables, left: sa.FromClause, right: sa.FromClause) -> Query:
    """Select the neighbour lists, from the two sides of `select_tiled_weights`."""
    is_same_tile = (left.c.tile_row == right.c.tile_row) & (left.c.tile_column == right.c.tile_column)
    sums = inline_cte(select_pair_sums(config.similarity.sums, left, right, is_same_tile), "pair_sums")
    weights = inline_cte(select_stored_weights(config, tables), "weights")
    factors = inline_cte(select_factors(config, weights), "factors")
    pairs = select_similarities(config, sums, factors.alias("x_factors"), factors.alias("z_factors"), tables.quantiles)
    return select_top_neighbors(config, pairs)


def compute_neighbors(
    executor: SparkExecutor, config: NeighborConfig, tables: ModelTables, pair_count: int
) -> DataFrame:
    """Return the neighbour lists. `pair_count` is the result of `count_pairs`."""
    # By default Spark sizes tasks by their input, which is far smaller than the output of this join.
    task_count = min(max(math.ceil(pair_count / PAIRS_PER_TASK), MIN_TASKS), partitioning.MAX_TASKS)

    def create_side(suffix: str, *, is_left: bool) -> sa.TableClause:
        frame = executor.to_frame(select_tiled_weights(config, tables, is_left=is_left))
        return executor.create_view(suffix, frame.repartition(task_count, *TILE_KEY))

    left = create_side("left", is_left=True)
    right = create_side("right", is_left=False)
    return executor.to_frame(select_neighbors(config, tables, left, right))


def select_lists(scores: Scores, rules: Rules, n: int, item_count: int, top_scores: Query | None = None) -> Query:
    """Select each user's top `n` of the `item_count` known items. `top_scores` are the kernel's, if it ran."""

    def generate_ranks(max_rank: Expr) -> Expr:
        # Spark has no range join: it would compare every user with every item.
        return func.explode(func.sequence(1, func.least(max_rank, item_count)))

    if top_scores is None or scores.config.has_prior:
        lists = ranking.select_top_items(scores, rules, n, top_scores, generate_ranks)
    else:
        # That batch lists the seen items among its excluded pairs, so the ranker must not add those of all users.
        backfilled = Scores(scores.config, scores.tables, _get_backfill_batch(scores, rules, n, top_scores))
        lists = ranking.select_top_items(backfilled, replace(rules, repeats=True), n, top_scores, generate_ranks)
    return ranking.add_top_contributor(scores, rules, lists)


def _get_backfill_batch(scores: Scores, rules: Rules, n: int, top_scores: Query) -> UserBatch:
    """Return the users with fewer than `n` `top_scores`. Those are already masked, so no other user needs a backfill.

    Finding these users runs the kernel again, which costs less than shuffling all users' items three times.
    """
    user = top_scores.selected_columns.user_id
    complete_users = sa.select(user).group_by(user).having(func.count() >= n)
    users = inline_cte(sa.except_(sa.select(scores.batch.users.c.user_id), complete_users), "backfill_users")
    needs_backfill = in_subquery(users, "user_id")
    excluded_pairs = [
        query.where(needs_backfill(query.selected_columns.user_id))
        for query in ranking.list_excluded_pairs(scores, rules)
    ]
    return UserBatch(users, scores.batch.ratings, excluded_pairs=tuple(excluded_pairs))
