"""Counts, means and biases: global, and for each user and item."""

from __future__ import annotations

from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import BiasConfig, InteractionConfig, PopularityConfig, StatisticsConfig
from cfsql.expressions import (
    ONE,
    ZERO,
    Expr,
    IdPredicate,
    Query,
    get_columns_except,
    inline_cte,
    materialized_cte,
    row_number,
    select_labeled,
    zero_if_negligible,
)
from cfsql.ids import Axis
from cfsql.queries import popularity
from cfsql.queries.dismissals import select_active_dismissals
from cfsql.queries.interactions import get_all_pairs
from cfsql.queries.rating_scale import get_rating_confidence, is_positive, select_implied_scale
from cfsql.queries.timestamps import get_sort_time
from cfsql.schema import SUMMARY_COLUMNS, ModelTables, has_strength

# The number of ratings at the global mean that a bias is shrunk towards.
BIAS_DAMPING = {"item": 10, "user": 15}


@dataclass(frozen=True)
class Statistics:
    """The three relations of statistics: stored tables, or CTEs that compute them."""

    global_stats: sa.FromClause
    users: sa.FromClause
    items: sa.FromClause

    @classmethod
    def from_tables(cls, tables: ModelTables) -> Statistics:
        items = tables.get_statistics("item", "prior", "gain", "discount")
        return cls(tables.global_stats, tables.get_statistics("user"), items)

    @classmethod
    def from_observations(cls, config: StatisticsConfig, observed: sa.FromClause) -> Statistics:
        without_scale = replace(config.interactions, min_rating=None)
        global_stats = materialized_cte(select_global_stats(without_scale, observed), "global_stats")
        items = materialized_cte(select_item_stats(config, observed, global_stats), "item_statistics")
        users = materialized_cte(select_axis_stats(config, "user", observed, global_stats, items), "user_statistics")
        return cls(global_stats, users, items)

    def get_axis_stats(self, axis: Axis) -> sa.FromClause:
        return self.users if axis == "user" else self.items


def get_observations(
    config: InteractionConfig, pairs: sa.FromClause, global_stats: sa.FromClause | None, name: str = "observed"
) -> sa.CTE:
    """Return the `pairs` that a model reads, each with its `value`. Without `global_stats`, negative ones stay."""
    columns: dict[str, Expr] = dict(pairs.c.items())
    if config.binary:
        columns["value"] = ONE
    elif config.needs_ratings:
        columns["value"] = pairs.c.rating
    else:
        columns["value"] = func.coalesce(pairs.c.rating, ONE)
    if config.graded and global_stats is not None:
        strength = pairs.c.strength if has_strength(pairs) else ONE
        columns["strength"] = strength * get_rating_confidence(config, pairs.c.rating, global_stats)
    query = select_labeled(columns).select_from(pairs)
    if has_strength(pairs):
        query = query.where(pairs.c.strength > 0)
    if config.likes_only and global_stats is not None:
        query = query.where(is_positive(config, pairs.c.rating, global_stats))
    if config.needs_ratings:
        query = query.where(pairs.c.rating.is_not(None))
    return inline_cte(query, name)


def get_all_observations(config: InteractionConfig, tables: ModelTables, name: str = "observed") -> sa.CTE:
    """Return `get_observations` for all users, with the stored global statistics."""
    return get_observations(config, get_all_pairs(config.events, tables), tables.global_stats, name)


def select_global_stats(
    config: InteractionConfig,
    observed: sa.FromClause,
    scale: tuple[float, float] | None = None,
    *,
    excludes_outliers: bool = False,
) -> Query:
    """Select `n_ratings, mean, deviation, low, high, declared`. Without a `scale`, the bounds come from the ratings.

    `excludes_outliers` is for a model that clips its predictions to the bounds.
    """
    low: Expr = func.min(observed.c.rating)
    high: Expr = func.max(observed.c.rating)
    if scale is not None:
        low, high = map(sa.literal, scale)
    elif config.min_rating == "middle" or excludes_outliers:
        implied = materialized_cte(select_implied_scale(observed), "implied_scale")
        implied_low = sa.select(implied.c.low).scalar_subquery()
        implied_high = sa.select(implied.c.high).scalar_subquery()
        if config.min_rating == "middle":
            low = implied_low
            high = implied_high
        else:
            outlier = sa.select(implied.c.outlier).scalar_subquery()
            low = sa.case((outlier < implied_low, implied_low), else_=low)
            high = sa.case((outlier > implied_high, implied_high), else_=high)
    mean = ONE if config.binary else func.avg(observed.c.value)
    deviation = ZERO if config.binary else func.stddev_pop(observed.c.value)
    return sa.select(
        func.count().label("n_ratings"),
        mean.label("mean"),
        deviation.label("deviation"),
        low.label("low"),
        high.label("high"),
        sa.literal(scale is not None).label("declared"),
    ).select_from(observed)


def select_axis_stats(
    config: StatisticsConfig,
    axis: Axis,
    observed: sa.FromClause,
    global_stats: sa.FromClause,
    other_stats: sa.FromClause | None,
) -> Query:
    """Select the id and SUMMARY_COLUMNS of each user or item. `other_stats` has the other axis' biases."""
    id_column = observed.c[f"{axis}_id"]
    value = observed.c.value
    if config.biases is None:
        query = sa.select(id_column, ZERO.label("bias")).group_by(id_column)
    else:
        query = _select_biases(config.biases, axis, observed, global_stats, other_stats)
    query = query.add_columns(func.count().label("n_ratings"))
    if config.interactions.binary:
        return query.add_columns(func.count().label("total"), ONE.label("mean"), ZERO.label("deviation"))
    deviation = zero_if_negligible(func.stddev_pop(value), func.abs(func.avg(value)))
    return query.add_columns(
        func.sum(value).label("total"), func.avg(value).label("mean"), deviation.label("deviation")
    )


def _select_biases(
    config: BiasConfig,
    axis: Axis,
    observed: sa.FromClause,
    global_stats: sa.FromClause,
    other_stats: sa.FromClause | None,
) -> Query:
    """Select the id and bias = sum(r - mu - the other axis' bias) / (damping + n). An unknown bias is 0."""
    id_column = observed.c[f"{axis}_id"]
    source = observed.join(global_stats, sa.true())
    residual = observed.c.value - global_stats.c.mean
    if other_stats is not None:
        other_id = "item_id" if axis == "user" else "user_id"
        source = source.outerjoin(other_stats, other_stats.c[other_id] == observed.c[other_id])
        residual = residual - func.coalesce(other_stats.c.bias, ZERO)
    damping = BIAS_DAMPING[axis] if config.bias_damping is None else config.bias_damping
    bias = func.sum(residual) / (damping + func.count())
    return sa.select(id_column, bias.label("bias")).select_from(source).group_by(id_column)


def select_item_stats(config: StatisticsConfig, observed: sa.FromClause, global_stats: sa.FromClause) -> Query:
    """Select the items' statistics after `baseline_rounds`. The users' statistics complete the last round."""
    user_biases = None
    if config.biases is not None:
        for number in range(1, config.biases.baseline_rounds):
            query = _select_biases(config.biases, "item", observed, global_stats, user_biases)
            item_biases = materialized_cte(query, f"item_bias_{number}")
            query = _select_biases(config.biases, "user", observed, global_stats, item_biases)
            user_biases = materialized_cte(query, f"user_bias_{number}")
    return select_axis_stats(config, "item", observed, global_stats, user_biases)


def aggregate_checksum(*columns: Expr) -> Expr:
    """Aggregate distinct rows to a digest that ignores their order. DuckDB only."""
    # Hashing twice keeps two rows that swap a value from cancelling out.
    return func.bit_xor(func.hash(func.hash(*columns)))


def select_user_checksums(
    config: InteractionConfig, tables: ModelTables, pairs: sa.FromClause, user_filter: IdPredicate | None = None
) -> Query:
    """Select `user_id, checksum`: a digest of the user's `pairs` and dismissals, which their list depends on."""
    ignored_columns = ["user_id"] if config.reads_times else ["user_id", "rated_at"]
    checksum = aggregate_checksum(*get_columns_except(pairs, *ignored_columns))
    query = sa.select(pairs.c.user_id, checksum.label("checksum")).group_by(pairs.c.user_id)
    if tables.dismissed is None:
        return query
    of_pairs = query.subquery("pair_checksums")
    dismissed = select_active_dismissals(tables.dismissed, user_filter).distinct().subquery("dismissed")
    of_dismissals = (
        sa.select(dismissed.c.user_id, aggregate_checksum(dismissed.c.item_id).label("checksum"))
        .group_by(dismissed.c.user_id)
        .subquery("dismissal_checksums")
    )
    combined = func.coalesce(func.xor(of_pairs.c.checksum, of_dismissals.c.checksum), of_pairs.c.checksum)
    query = sa.select(of_pairs.c.user_id, combined.label("checksum"))
    return query.outerjoin_from(of_pairs, of_dismissals, of_dismissals.c.user_id == of_pairs.c.user_id)


def build_statistics_queries(
    config: StatisticsConfig,
    popularity_config: PopularityConfig,
    tables: ModelTables,
    scale: tuple[float, float] | None,
) -> dict[str, Query]:
    """Return the query of each table of statistics by its suffix. Each reads the tables before it."""
    stored = Statistics.from_tables(tables)
    pairs = get_all_pairs(config.interactions.events, tables)
    observed = get_observations(config.interactions, pairs, stored.global_stats)
    global_stats = select_stored_global_stats(config.interactions, tables, scale)
    items = select_item_stats(config, observed, stored.global_stats)
    items = _add_popularity(popularity_config, config.interactions, tables, observed, items)
    summaries = select_axis_stats(config, "user", observed, stored.global_stats, stored.items).subquery("summaries")
    # Every user gets a row, and so a stored list, even one with no observation.
    if tables.in_duckdb:
        all_users = select_user_checksums(config.interactions, tables, pairs).subquery("all_users")
    else:
        all_users = sa.select(pairs.c.user_id).distinct().subquery("all_users")
    users = sa.select(all_users.c.user_id, *_get_outer_joined_summary(summaries))
    users = users.outerjoin_from(all_users, summaries, summaries.c.user_id == all_users.c.user_id)
    if tables.in_duckdb:
        global_stats = global_stats.add_columns(sa.cast(sa.null(), sa.Numeric(20, 0)).label("offered"))
        items = _add_position(items, "item_id")
        users = _add_position(users.add_columns(all_users.c.checksum), "user_id")
    return {"overall": global_stats, "items": items, "users": users}


def select_stored_global_stats(
    config: InteractionConfig, tables: ModelTables, scale: tuple[float, float] | None
) -> Query:
    observed = get_observations(config, get_all_pairs(config.events, tables), None)
    query = select_global_stats(config, observed, scale, excludes_outliers=config.needs_ratings)
    if tables.has_history:
        query = query.add_columns(func.coalesce(func.max(observed.c.level), ONE).label("strongest"))
    if config.events.counts_orders:
        query = query.add_columns(func.max(get_sort_time(observed.c.rated_at)).label("latest_time"))
    return query


def _add_popularity(
    config: PopularityConfig,
    interaction_config: InteractionConfig,
    tables: ModelTables,
    observed: sa.FromClause,
    item_stats: Query,
) -> Query:
    if popularity.is_plain_count(config, interaction_config, tables):
        return item_stats.add_columns(row_number(func.count().desc(), observed.c.item_id).label("popularity"))
    summaries = item_stats.subquery("summaries")
    counts = popularity.select_item_counts(config, interaction_config, tables, observed).subquery("item_counts")
    columns = popularity.get_popularity_columns(config, interaction_config, counts)
    # An item that only guests bought has no summary.
    query = sa.select(counts.c.item_id, *_get_outer_joined_summary(summaries), *columns)
    return query.outerjoin_from(counts, summaries, summaries.c.item_id == counts.c.item_id)


def _get_outer_joined_summary(summaries: sa.FromClause) -> list[Expr]:
    columns: dict[str, Expr] = {name: summaries.c[name] for name in SUMMARY_COLUMNS}
    columns["n_ratings"] = func.coalesce(summaries.c.n_ratings, 0).label("n_ratings")
    return list(columns.values())


def _add_position(query: Query, id_name: str) -> Query:
    """Add the zero-based `position` in id order, which is a matrix index and a cheap tie-break key."""
    id_column = query.selected_columns[id_name]
    position = sa.cast(row_number(id_column) - 1, sa.Integer)
    return query.add_columns(position.label("position")).order_by(id_column)
