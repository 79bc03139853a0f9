"""From weights to pair sums, from pair sums to similarities, and from those to each id's top neighbours."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.similarities import SUMS
from cfsql.config.spec import NeighborConfig
from cfsql.expressions import (
    MIN_NONZERO,
    ONE,
    Expr,
    IdPredicate,
    Query,
    inline_cte,
    join_referenced,
    materialized_cte,
    round_sort_key,
    row_number,
)
from cfsql.ids import Axis
from cfsql.queries.interactions import get_all_pairs, select_order_pairs, select_pairs
from cfsql.queries.statistics import Statistics, get_all_observations, get_observations
from cfsql.queries.visitors import compares_sessions, get_visitor_observations
from cfsql.queries.weights import select_factors, select_weights
from cfsql.schema import ModelTables, SchemaInfo, get_neighbor_columns


def ignores_overlap(config: NeighborConfig) -> bool:
    """Return whether the scaled product alone orders a list, so that the kernel can select the top `keep`."""
    return config.similarity.factors is not None and config.min_support == 1 and not config.shrinkage


def raise_weight(w: Expr, exponent: int) -> Expr:
    """Return w^exponent, for the exponent 0, 1 or 2."""
    return (ONE, w, w * w)[exponent]


def _sum_products(left: sa.FromClause, right: sa.FromClause, name: str) -> Expr:
    p, q = SUMS[name]
    if p and q:
        return func.sum(raise_weight(left.c.w, p) * raise_weight(right.c.w, q))
    if p:
        return func.sum(raise_weight(left.c.w, p))
    if q:
        return func.sum(raise_weight(right.c.w, q))
    return func.count()


def select_pair_sums(names: Iterable[str], left: sa.FromClause, right: sa.FromClause, *conditions: Expr) -> Query:
    """Select `x, z` and the SUMS in `names`, for every two ids that share a y and meet the join `conditions`."""
    sums = [_sum_products(left, right, name).label(name) for name in names]
    return (
        sa.select(left.c.x, right.c.x.label("z"), *sums)
        .join_from(left, right, sa.and_(left.c.y == right.c.y, left.c.x.is_distinct_from(right.c.x), *conditions))
        .group_by(left.c.x, right.c.x)
    )


def select_similarities(
    config: NeighborConfig,
    sums: sa.FromClause,
    x_factors: sa.FromClause,
    z_factors: sa.FromClause,
    quantiles: sa.FromClause,
    prefix: str = "",
    *,
    is_anonymous: bool = False,
) -> Query:
    """Select `id, neighbor_id, similarity, overlap`, after `min_support`, `shrinkage`, `max_p` and `negatives`."""
    if config.similarity.formula:
        value = config.similarity.formula(sums.c, x_factors.c, z_factors.c, config.parameters)
    else:
        value = finish_product(config, sums.c.sum_xz * x_factors.c.as_x * z_factors.c.as_z)
    # An anonymous user's x is NULL. Otherwise, a plain equality lets DuckDB push a filter on x down to its factors.
    is_same_x = x_factors.c.x.is_not_distinct_from(sums.c.x) if is_anonymous else x_factors.c.x == sums.c.x
    source = join_referenced(value, sums, {x_factors: is_same_x, z_factors: z_factors.c.x == sums.c.z})
    query = sa.select(sums.c.x, sums.c.z, value.label("s"), sums.c.overlap).select_from(source)
    max_p = config.parameters.max_p
    min_overlap = max(config.min_support, 3 if max_p else config.similarity.min_overlap)
    if min_overlap > 1:
        query = query.where(sums.c.overlap >= min_overlap)

    pairs = inline_cte(query, f"{prefix}raw_similarities")
    n = pairs.c.overlap
    similarity: Expr = pairs.c.s
    if config.shrinkage:
        similarity = similarity * ((n - 1) / (n - 1 + float(config.shrinkage)))
    query = select_usable_pairs(config, pairs.c.x, pairs.c.z, similarity).add_columns(n)
    if max_p is not None:
        # An overlap past the table's end takes its last quantile, which has almost converged.
        max_overlap = sa.select(func.max(quantiles.c.overlap)).correlate(None).scalar_subquery()
        t = quantiles.c.t
        query = query.join_from(pairs, quantiles, quantiles.c.overlap == func.least(n, max_overlap))
        query = query.where(func.abs(pairs.c.s) > t / func.sqrt(t * t + n - 2))
    return query


def finish_product(config: NeighborConfig, scaled_sum: Expr) -> Expr:
    """Return the similarity for sum_xz as_x as_z. It is an increasing function of that product."""
    power = config.parameters.power
    if power == 1:
        return scaled_sum
    return func.sign(scaled_sum) * func.power(func.abs(scaled_sum), power)


def select_usable_pairs(config: NeighborConfig, x: Expr, z: Expr, similarity: Expr) -> Query:
    """Select `id, neighbor_id, similarity` of the pairs that `negatives` keeps. A similarity of 0 is no pair."""
    magnitude = similarity if config.negatives == "drop" else func.abs(similarity)
    query = sa.select(x.label(config.id_column), z.label("neighbor_id"), similarity.label("similarity"))
    return query.where(magnitude >= MIN_NONZERO)


def get_neighbor_strength(config: NeighborConfig, similarity: Expr) -> Expr:
    """Return the key by which neighbours are selected, highest first."""
    return func.abs(similarity) if config.negatives == "strongest" else similarity


def select_top_neighbors(config: NeighborConfig, similarities: Query, prefix: str = "") -> Query:
    """Select `id, neighbor_id, similarity` of each id's strongest `keep` rows."""
    columns = get_neighbor_columns(config.by)
    pairs = inline_cte(similarities, f"{prefix}similar_pairs")
    if config.keep is None:
        return sa.select(*pairs.c[columns])
    strength = round_sort_key(get_neighbor_strength(config, pairs.c.similarity))
    rank = row_number(strength.desc(), pairs.c.neighbor_id, partition_by=[pairs.c[config.id_column]])
    ranked = inline_cte(sa.select(pairs, rank.label("rank")), f"{prefix}ranked_pairs")
    return sa.select(*ranked.c[columns]).where(ranked.c.rank <= config.keep)


def compare_weights(
    config: NeighborConfig,
    left: sa.FromClause,
    right: sa.FromClause,
    quantiles: sa.FromClause,
    *,
    factors: sa.FromClause | None = None,
    prefix: str = "",
    is_anonymous: bool = False,
) -> Query:
    """Select the similarities between two relations of weights. `factors` may be a table that covers both."""
    sums_query = select_pair_sums(config.similarity.sums, left, right.alias(f"{prefix}other"))
    sums = inline_cte(sums_query, f"{prefix}pair_sums")
    x_factors: sa.FromClause
    z_factors: sa.FromClause
    if factors is None:
        x_factors = inline_cte(select_factors(config, left), f"{prefix}x_factors")
        z_factors = inline_cte(select_factors(config, right), f"{prefix}z_factors")
    else:
        x_factors = factors.alias("x_factors")
        z_factors = factors.alias("z_factors")
    return select_similarities(config, sums, x_factors, z_factors, quantiles, prefix, is_anonymous=is_anonymous)


def get_compared_rows(
    config: NeighborConfig, tables: ModelTables, name: str, id_filter: IdPredicate | None = None
) -> sa.CTE:
    """Return the observations that ids are compared over. With an `id_filter`, other ids' rows may be missing."""
    events = config.interactions.events
    pairs: sa.FromClause
    if config.compares_orders:
        pairs = select_order_pairs(config, tables, f"{name}_by_order", id_filter).cte(f"{name}_by_order")
    elif compares_sessions(config, tables):
        return get_visitor_observations(config, tables, name, id_filter)
    elif id_filter is not None and tables.has_history:  # to aggregate only these ids' events
        query = select_pairs(events, tables, "compared", id_filter=id_filter, id_column=config.id_column)
        pairs = materialized_cte(query, "compared")
    else:
        pairs = get_all_pairs(events, tables)
    return get_observations(config.interactions, pairs, tables.global_stats, name)


def select_live_weights(config: NeighborConfig, tables: ModelTables) -> Query:
    observed = get_compared_rows(config, tables, "observed")
    return select_weights(config, observed, Statistics.from_observations(config.statistics, observed))


def select_live_similarities(config: NeighborConfig, tables: ModelTables) -> Query:
    """Select `id, neighbor_id, similarity, overlap` from the current interactions."""
    weights = inline_cte(select_live_weights(config, tables), "weights")
    return compare_weights(config, weights, weights, tables.quantiles)


def add_overlap(config: NeighborConfig, tables: ModelTables, pairs: sa.FromClause) -> Query:
    """Add `overlap`, the current number of y that each id and its `neighbor_id` share."""
    rows = get_compared_rows(config, tables, "counted")
    cells = sa.select(rows.c[config.id_column].label("x"), rows.c[config.other_column].label("y"))
    incidence = inline_cte(cells, "incidence")
    overlaps = inline_cte(select_pair_sums(["overlap"], incidence, incidence.alias("other_incidence")), "overlaps")
    is_match = sa.and_(overlaps.c.x == pairs.c[config.id_column], overlaps.c.z == pairs.c.neighbor_id)
    query = sa.select(pairs, func.coalesce(overlaps.c.overlap, 0).label("overlap"))
    return query.outerjoin_from(pairs, overlaps, is_match)


def get_anonymous_neighbors(
    config: NeighborConfig, tables: ModelTables, observed: sa.FromClause, anonymous_stats: sa.FromClause
) -> sa.CTE:
    """Return the neighbours that a refresh would store for a user with the ratings `observed`."""
    stats = Statistics.from_tables(tables)
    uncapped = replace(config, max_interactions=None, skip_bulk_users=False)
    left = materialized_cte(select_weights(uncapped, observed, stats, anonymous_stats), "anonymous_weights")
    stored_rows = get_all_observations(config.interactions, tables, "compared")
    right = inline_cte(select_weights(config, stored_rows, stats), "weights")
    similarities = compare_weights(config, left, right, tables.quantiles, is_anonymous=True)
    return materialized_cte(select_top_neighbors(config, similarities), "anonymous_neighbors")


def select_no_neighbors(by: Axis, schema: SchemaInfo) -> Query:
    """Select the columns of a neighbour table, and no rows."""
    null_id = sa.cast(sa.null(), schema.get_sql_type(by))
    null_similarity = sa.cast(sa.null(), sa.Double)
    query = sa.select(null_id.label(f"{by}_id"), null_id.label("neighbor_id"), null_similarity.label("similarity"))
    return query.limit(0)


def select_self_neighbors(tables: ModelTables) -> Query:
    """Select each item as its only neighbour."""
    item = tables.get_statistics("item").c.item_id
    return sa.select(item, item.label("neighbor_id"), ONE.label("similarity"))
