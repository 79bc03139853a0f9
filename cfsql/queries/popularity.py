"""Item popularity: in total, in a recent window, or as a trend.

An age is the fraction of all rows that are later. That needs no unit, and one wrong date cannot distort it.
"""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.settings import HALF_LIVES
from cfsql.config.spec import InteractionConfig, PopularityConfig
from cfsql.expressions import (
    ONE,
    ZERO,
    Expr,
    Query,
    get_columns_except,
    inline_cte,
    round_sort_key,
    row_number,
    safe_divide,
)
from cfsql.queries.interactions import select_guest_pairs
from cfsql.queries.rising import select_rises
from cfsql.queries.sessions import select_anonymous_pairs
from cfsql.queries.timestamps import apply_half_life, get_row_age, get_sort_time
from cfsql.schema import ModelTables, has_frequencies, has_strength

# `popularity_penalty` adds this fraction of the median row's item count to each item's, so that a rare item needs
# more evidence than one shared order.
PENALTY_SHRINKAGE = 0.5
PENALTY_HALF_LIFE = 0.05


def is_plain_count(config: PopularityConfig, interaction_config: InteractionConfig, tables: ModelTables) -> bool:
    """Return whether an item's popularity is its `n_ratings`."""
    weighs_events = tables.events is not None and not interaction_config.needs_ratings
    has_formula = config.trend or config.window or config.popularity_penalty
    return not (has_formula or interaction_config.graded or weighs_events)


def _get_sales(config: InteractionConfig, tables: ModelTables, observed: sa.FromClause) -> sa.CTE:
    """Return `item_id, time, strength` and any `orders`, for the pairs of users, guests' orders and visits."""
    sources = [observed]
    if tables.events is not None and not config.needs_ratings:
        sources.append(select_guest_pairs(config.events, tables.events).subquery("guest_pairs"))
    if tables.session_events is not None and not config.needs_ratings:
        sources.append(select_anonymous_pairs(config.events, tables.session_events).subquery("anonymous_pairs"))
    queries = []
    for source in sources:
        strength = source.c.strength if has_strength(source) else ONE
        query = sa.select(source.c.item_id, get_sort_time(source.c.rated_at).label("time"), strength.label("strength"))
        if config.events.counts_orders:
            order_count = source.c.orders if has_frequencies(source) else ONE
            query = query.add_columns(order_count.label("orders"))
        queries.append(query)
    return inline_cte(sa.union_all(*queries), "sales")


def _get_trend_columns(config: InteractionConfig) -> list[str]:
    columns = [f"count_{index}" for index in range(len(HALF_LIVES))]
    if config.events.counts_orders:
        columns.append("count_orders")
    return columns


def select_order_line_counts(events: sa.FromClause) -> Query:
    """Select `item_id, frequency`: the number of rows with an order id."""
    return sa.select(events.c.item_id, func.count(events.c.order_id).label("frequency")).group_by(events.c.item_id)


def add_median_frequency(counts: sa.FromClause) -> Query:
    """Add `median_frequency`: the `frequency` of the median row's item, when all rows are sorted by that."""
    frequency = counts.c.frequency
    is_upper_half = 2 * func.sum(frequency).over(order_by=frequency) >= func.sum(frequency).over()
    marked = sa.select(counts, is_upper_half.label("is_upper_half")).subquery("halves")
    median = func.min(sa.case((marked.c.is_upper_half, marked.c.frequency))).over()
    return sa.select(*get_columns_except(marked, "is_upper_half"), median.label("median_frequency"))


def select_item_counts(
    config: PopularityConfig, interaction_config: InteractionConfig, tables: ModelTables, observed: sa.FromClause
) -> Query:
    """Select `item_id, total`, and the other counts that `get_popularity_columns` reads for `config`."""
    query = _select_sales_counts(config, interaction_config, tables, observed)
    if config.min_rise is not None:
        counts = query.subquery("sales_counts")
        rises = select_rises(config.window or 0, interaction_config.events, tables, observed).subquery("rises")
        query = sa.select(counts, func.coalesce(rises.c.rise, ZERO).label("rise"))
        query = query.outerjoin_from(counts, rises, rises.c.item_id == counts.c.item_id)
    if not config.popularity_penalty:
        return query
    counts = query.subquery("unpenalized")
    query = sa.select(counts, counts.c.total.label("frequency"))
    if config.by_order and tables.events is not None:
        lines = select_order_line_counts(tables.events).subquery("order_line_counts")
        query = sa.select(counts, func.coalesce(lines.c.frequency, 0).label("frequency"))
        query = query.outerjoin_from(counts, lines, lines.c.item_id == counts.c.item_id)
    counts = add_median_frequency(query.subquery("frequencies")).subquery("median_frequencies")
    return sa.select(counts, _get_discount(config, counts).label("discount"))


def _select_sales_counts(
    config: PopularityConfig, interaction_config: InteractionConfig, tables: ModelTables, observed: sa.FromClause
) -> Query:
    """Select `item_id, total`, and then `recent` for a `window`, or a decayed count for each half-life of a `trend`."""
    sales = _get_sales(interaction_config, tables, observed)
    query = sa.select(sales.c.item_id, func.sum(sales.c.strength).label("total")).group_by(sales.c.item_id)
    if not (config.trend or config.window):
        return query
    age = get_row_age(sales.c.time, func.count(), func.count())
    ages = inline_cte(sa.select(sales.c.time, age.label("age")).group_by(sales.c.time), "ages")
    query = query.join_from(sales, ages, ages.c.time == sales.c.time)
    if config.window:
        is_recent = sa.case((ages.c.age < config.window, ONE), else_=ZERO)
        return query.add_columns(func.sum(sales.c.strength * is_recent).label("recent"))
    counts = [sales.c.strength * apply_half_life(ages.c.age, half_life) for half_life in HALF_LIVES]
    if interaction_config.events.counts_orders:
        counts.append(sales.c.orders)
    columns = zip(counts, _get_trend_columns(interaction_config), strict=True)
    return query.add_columns(*(func.sum(count).label(name) for count, name in columns))


def get_trend_terms(config: InteractionConfig, item_counts: sa.FromClause) -> list[Expr]:
    """Return ln(1 + count) for each half-life, and where orders are counted, for the number of orders."""
    return [func.ln(1 + item_counts.c[column]) for column in _get_trend_columns(config)]


def get_trend_score(exponents: Sequence[float] | None, terms: Sequence[Expr]) -> Expr:
    """Return the product of (1 + count)^exponent, from `get_trend_terms`."""
    weighted_terms = [exponent * term for exponent, term in zip(exponents or (), terms, strict=False)]
    return func.exp(sum(weighted_terms, start=ZERO))


def _get_discount(config: PopularityConfig, item_counts: sa.FromClause) -> Expr:
    """Return (1 + frequency / shrinkage)^-popularity_penalty.

    With a `trend`, the frequency rises with the item's share of recent sales, so that a new best-seller is popular too.
    """
    row = item_counts.c
    frequency: Expr = row.frequency
    if config.trend:
        recent = row[f"count_{HALF_LIVES.index(PENALTY_HALF_LIFE)}"]
        growth = safe_divide(recent * func.sum(row.total).over(), row.total * func.sum(recent).over())
        frequency = frequency * func.greatest(growth, ONE)
    shrinkage = PENALTY_SHRINKAGE * func.greatest(row.median_frequency, ONE)
    return func.power(1 + frequency / shrinkage, -(config.popularity_penalty or 0.0))


def get_popularity_columns(
    config: PopularityConfig, interaction_config: InteractionConfig, item_counts: sa.FromClause
) -> list[Expr]:
    """Return the rank `popularity`, with ties to the lower id, and the score `demand` that it follows.

    With a `lift`, also return an item's `prior`, its score with no support, and its `gain` for each unit of support.
    With a `popularity_penalty`, also return the `discount`, which those three include. With `min_rise`, the `rise`.
    """
    terms = get_trend_terms(interaction_config, item_counts) if config.trend else []
    tie_breakers = []
    if config.trend:
        score = get_trend_score(config.trend, terms)
    elif config.min_rise is not None:
        score = item_counts.c.rise
    elif config.window:
        score = item_counts.c.recent
        tie_breakers.append(item_counts.c.total)
    else:
        score = item_counts.c.total
    columns: list[Expr] = [] if config.min_rise is None else [item_counts.c.rise]
    if config.popularity_penalty:
        score = score * item_counts.c.discount
        columns.append(item_counts.c.discount)
    order = [round_sort_key(key).desc() for key in (score, *tie_breakers)]
    columns += [row_number(*order, item_counts.c.item_id).label("popularity"), score.label("demand")]
    if config.lift:
        gain = score * config.lift * get_trend_score(config.lift_trend, terms)
        columns += [score.label("prior"), gain.label("gain")]
    return columns
