"""The sparse matrix that a similarity multiplies: a weight w for each rating, and factors for each x."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.similarities import Rating, get_raw_weight
from cfsql.config.spec import NeighborConfig
from cfsql.expressions import ONE, Expr, Query, inline_cte, join_referenced, materialized_cte, row_number
from cfsql.ids import to_text
from cfsql.queries.statistics import Statistics, get_all_observations
from cfsql.schema import ModelTables, has_event_sums


def select_weights(
    config: NeighborConfig, observed: sa.FromClause, stats: Statistics, anonymous_stats: sa.FromClause | None = None
) -> Query:
    """Select `x, y, w`. `anonymous_stats` is the one row of statistics of an x that is not in `stats`."""
    if config.skip_bulk_users:
        outliers = materialized_cte(select_outlier_users(stats.users, stats.items), "outlier_users")
        is_regular_user = observed.c.user_id.not_in(sa.select(outliers.c.user_id))
        observed = inline_cte(sa.select(observed).where(is_regular_user), f"{observed.description}_regular")
    if config.max_interactions is not None:
        observed = _cap_interactions(observed, config.other_column, config.max_interactions)
    x = observed.c[config.id_column]
    y = observed.c[config.other_column]
    all_x_stats = stats.get_axis_stats(config.by)
    x_stats = all_x_stats if anonymous_stats is None else anonymous_stats
    y_stats = stats.get_axis_stats(config.other_axis)
    rating = Rating(
        r=observed.c.value,
        x=x_stats.c,
        y=y_stats.c,
        global_stats=stats.global_stats.c,
        x_count=sa.select(func.count(all_x_stats.c.total)).correlate(None).scalar_subquery(),
        mean_total=sa.select(func.avg(all_x_stats.c.total)).correlate(None).scalar_subquery(),
    )
    w = config.similarity.weight(rating, config.parameters)
    if config.weighs_events and has_event_sums(observed):
        # Two views count as a view. Repeats are ignored, or one buyer could make two items similar.
        w = w * func.sqrt(func.least(observed.c.strength, observed.c.level))
    joins = {
        x_stats: x_stats.c[config.id_column] == x if anonymous_stats is None else sa.true(),
        y_stats: y_stats.c[config.other_column] == y,
        stats.global_stats: sa.true(),
    }
    return sa.select(x.label("x"), y.label("y"), w.label("w")).select_from(join_referenced(w, observed, joins))


def select_stored_weights(config: NeighborConfig, tables: ModelTables) -> Query:
    """Select `x, y, w` for all observations, with the statistics that a refresh has stored."""
    return select_weights(config, get_all_observations(config.interactions, tables), Statistics.from_tables(tables))


def has_unit_weights(config: NeighborConfig, tables: ModelTables) -> bool:
    """Return whether every weight is 1, so that a product only counts."""
    if tables.has_history and config.weighs_events:
        return False
    is_binary_rating = config.interactions.binary and config.similarity.weight is get_raw_weight
    return config.similarity.has_constant_weight or is_binary_rating


def select_factors(config: NeighborConfig, weights: sa.FromClause) -> Query:
    """Select `x, n_ratings, as_x, as_z`. A pair's sum of products is multiplied by its x's as_x and its z's as_z."""
    as_x: Expr = ONE
    as_z: Expr = ONE
    if config.similarity.factors:
        as_x, as_z = config.similarity.factors(weights.c.w, config.parameters)
    query = sa.select(weights.c.x, func.count().label("n_ratings"), as_x.label("as_x"), as_z.label("as_z"))
    return query.group_by(weights.c.x)


def select_outlier_users(users: sa.FromClause, items: sa.FromClause) -> Query:
    """Select `user_id, n_ratings` of ids such as a bot's or a shared guest id, which would make all items similar.

    Such a user has ten times the median user's items, and either most items or a quarter of all item pairs.
    """
    size = sa.cast(users.alias("every_user").c.n_ratings, sa.Double)
    item_count = sa.select(func.count()).select_from(items).correlate(None).scalar_subquery()
    dominant_size = func.least(0.6 * item_count, func.sqrt(func.sum(size * size)) / 2)
    threshold = sa.select(func.greatest(30, 10 * func.median(size), dominant_size)).correlate(None).scalar_subquery()
    return sa.select(users.c.user_id, users.c.n_ratings).where(users.c.n_ratings >= threshold).correlate(None)


def _cap_interactions(observed: sa.FromClause, y_column: str, cap: int) -> sa.CTE:
    """Return each y's latest `cap` rows. MD5 breaks ties, as it is the same on every engine and favours no id."""
    pair_hash = func.md5(to_text(observed.c.user_id).concat(":").concat(to_text(observed.c.item_id)))
    rank = row_number(observed.c.rated_at.desc().nulls_last(), pair_hash, partition_by=[observed.c[y_column]])
    numbered = sa.select(observed, rank.label("recency_rank")).subquery("numbered")
    return inline_cte(sa.select(numbered).where(numbered.c.recency_rank <= cap), f"{observed.description}_capped")
