"""Purchases grouped into orders: their recency ranks, purchase frequencies, and orders in the role of users.

A user's purchases with no order id form one order for each day.
"""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import PURCHASE_STAGE
from cfsql.config.settings import DECAY_EXPONENTS
from cfsql.expressions import ONE, Expr, Query, inline_cte, materialized_cte, round_sort_key, row_number
from cfsql.queries.timestamps import (
    DAY,
    MIN_TIME,
    apply_half_life,
    get_row_age,
    get_sort_time,
    is_calendar_time,
    is_same_order_time,
)
from cfsql.schema import FREQUENCY_COLUMNS, ModelTables

# 0 would sum the weights of a user's history, and 1 would average them.
LENGTH_NORM_EXPONENT = 0.7
# An order with more items is a stock transfer or a merged batch, and comparing them takes time with their square.
MAX_ORDER_ITEMS = 1_000
# The base of the first exponent of `due`, for an item that was just bought.
MIN_DUE_FACTOR = 0.1
ORDER_KEY = ("user_id", "order_id", "day")


def get_recency_decay(age: Expr, exponent: float, user: Expr) -> Expr:
    """Return the weight of a user's j-th latest item or order: j^-exponent / (sum of those)^0.7."""
    weight = func.power(age, -float(exponent))
    return weight * func.power(func.sum(weight).over(partition_by=user), -LENGTH_NORM_EXPONENT)


def get_order_day(order: Expr, time: Expr) -> Expr:
    """Return the key that separates orders with no id: the day of `time`, or `time` itself if it is no date."""
    return sa.case((order.is_not(None), 0), (is_calendar_time(time), time - time % DAY), else_=time)


def split_reused_order_ids(weighted_events: sa.FromClause, name: str) -> Query:
    """Add `day` to guests' lines: 0 for the first order with an id, and the start time for each later one.

    Tills and shops reuse order numbers. A reversal belongs to the latest order with its number that it can follow.
    """
    time = func.coalesce(weighted_events.c.time, MIN_TIME)
    order_times = (
        sa.select(weighted_events.c.order_id, time.label("time")).where(~weighted_events.c.is_reversal).distinct()
    )
    times = order_times.subquery(f"{name}_times")
    previous_time = func.lag(times.c.time).over(partition_by=times.c.order_id, order_by=times.c.time)
    gaps = sa.select(times, previous_time.label("previous_time")).subquery(f"{name}_gaps")
    next_start = func.lead(gaps.c.time).over(partition_by=gaps.c.order_id, order_by=gaps.c.time)
    later_orders = (
        sa.select(gaps.c.order_id, gaps.c.time.label("start_time"), next_start.label("next_start"))
        .where(gaps.c.previous_time > MIN_TIME, ~is_same_order_time(gaps.c.time, gaps.c.previous_time))
        .subquery(f"{name}_later_orders")
    )
    reversal_time = func.coalesce(weighted_events.c.reversal_time, -MIN_TIME)
    line_time = sa.case((weighted_events.c.is_reversal, reversal_time), else_=time)
    is_in_order = sa.and_(
        later_orders.c.order_id == weighted_events.c.order_id,
        line_time >= later_orders.c.start_time,
        line_time < func.coalesce(later_orders.c.next_start, 1 - MIN_TIME),
    )
    day = func.coalesce(later_orders.c.start_time, 0).label("day")
    return sa.select(weighted_events, day).outerjoin_from(weighted_events, later_orders, is_in_order)


def select_purchase_rows(weighted_events: sa.FromClause) -> Query:
    """Select `user_id, order_id, day, item_id, time, amount` of sales and returns. The first three are ORDER_KEY."""
    row = weighted_events.c
    time = func.coalesce(row.time, MIN_TIME).label("time")
    # Guests' rows have their `day` from `split_reused_order_ids`.
    day = row.get("day", get_order_day(row.order_id, time)).label("day")
    # As an equality, PostgreSQL would expect one row to pass, and plan loops for that.
    is_purchase = sa.case((row.stage == PURCHASE_STAGE, row.amount)) != 0
    return sa.select(row.user_id, row.order_id, day, row.item_id, time, row.amount).where(is_purchase)


def is_same_order(left: sa.FromClause, right: sa.FromClause) -> Expr:
    return sa.and_(*(left.c[key].is_not_distinct_from(right.c[key]) for key in ORDER_KEY))


def select_order_items(purchases: sa.FromClause) -> Query:
    """Select each item of an order once, unless all of it was returned within that order.

    Where neither an order nor a time tells purchases apart, `times` adds them up.
    """
    net_amount = func.sum(purchases.c.amount)
    times = sa.case((purchases.c.day == MIN_TIME, net_amount), else_=ONE)
    sale_time = func.max(sa.case((purchases.c.amount > 0, purchases.c.time)))
    keys = purchases.c[(*ORDER_KEY, "item_id")]
    return sa.select(*keys, sale_time.label("time"), times.label("times")).group_by(*keys).having(net_amount > 1e-9)


def select_order_ages(lines: sa.FromClause) -> Query:
    """Select each order with its `age`, which is 1 for a user's latest. Only undated orders rank by id."""
    time = func.max(lines.c.time)
    undated_order_id = sa.case((time == MIN_TIME, lines.c.order_id))
    age = func.rank().over(partition_by=lines.c.user_id, order_by=(time.desc(), undated_order_id.desc().nulls_last()))
    return sa.select(*lines.c[ORDER_KEY], age.label("age")).group_by(*lines.c[ORDER_KEY])


def select_oversized_orders(purchases: sa.FromClause) -> Query:
    """Select `order_id, item_count` of the orders that `select_orders_as_pairs` leaves out, the largest first."""
    lines = select_order_items(purchases).where(purchases.c.order_id.is_not(None)).subquery("order_lines")
    item_count = func.count().label("item_count")
    query = sa.select(lines.c.order_id, item_count).group_by(*lines.c[ORDER_KEY]).having(item_count > MAX_ORDER_ITEMS)
    return query.order_by(item_count.desc(), lines.c.order_id)


def select_purchase_frequencies(purchases: sa.FromClause, name: str, *, is_filtered: bool) -> Query:
    """Select `user_id, item_id, orders, order_interval` and FREQUENCY_COLUMNS, which sum the decay of its orders.

    `order_interval` is the mean of the microseconds between dated orders, and at least a day. It is NULL for one order.
    """
    if is_filtered:
        lines = materialized_cte(select_order_items(purchases), f"{name}_lines")
    else:
        lines = select_order_items(purchases).cte(f"{name}_lines")
    ages = inline_cte(select_order_ages(lines), f"{name}_orders")
    decays = [
        get_recency_decay(ages.c.age, exponent, ages.c.user_id).label(column)
        for column, exponent in zip(FREQUENCY_COLUMNS, DECAY_EXPONENTS, strict=True)
    ]
    decayed = inline_cte(sa.select(*ages.c[ORDER_KEY], *decays), f"{name}_decayed")
    sums = [round_sort_key(func.sum(lines.c.times * decayed.c[column])).label(column) for column in FREQUENCY_COLUMNS]
    date = sa.case((is_calendar_time(lines.c.time), lines.c.time))
    mean_interval = (func.max(date) - func.min(date)) / (func.count(date) - 1)
    interval = sa.case((func.count(date) > 1, func.greatest(mean_interval, float(DAY))))
    return (
        sa.select(lines.c.user_id, lines.c.item_id, func.sum(lines.c.times).label("orders"), *sums)
        .add_columns(interval.label("order_interval"))
        .join_from(lines, decayed, is_same_order(lines, decayed))
        .group_by(lines.c.user_id, lines.c.item_id)
    )


def get_due_terms(pairs: sa.FromClause, tables: ModelTables) -> tuple[Expr, Expr]:
    """Return the logarithms that the two exponents of `due` multiply: ln(0.1 + 0.9 min(x, 1)) and -ln(max(x, 1)).

    x is the time from a pair's last order to the refresh's latest one, in units of `order_interval`, or else 1.
    """
    latest_time = sa.select(tables.latest_time).correlate(None).scalar_subquery()
    elapsed = func.greatest(latest_time - get_sort_time(pairs.c.rated_at), 0)
    cycles = func.coalesce(elapsed / pairs.c.order_interval, ONE)
    early = func.ln(MIN_DUE_FACTOR + (1 - MIN_DUE_FACTOR) * func.least(cycles, ONE))
    return early, -func.ln(func.greatest(cycles, ONE))


def select_orders_as_pairs(purchases: sa.FromClause, half_life: float | None, name: str) -> Query:
    """Select interactions in which each order with an id is a user. Its weight halves every `half_life` of rows."""
    lines = select_order_items(purchases).where(purchases.c.order_id.is_not(None)).cte(f"{name}_lines")
    keys = lines.c[ORDER_KEY]
    time = func.max(lines.c.time)
    item_count = func.count()
    weight: Expr = ONE
    if half_life:
        age = get_row_age(time, item_count, func.sum(item_count).over(partition_by=time))
        weight = apply_half_life(age, half_life)
    query = sa.select(*keys, row_number(*keys).label("number"), weight.label("weight"))
    orders = inline_cte(query.group_by(*keys).having(item_count <= MAX_ORDER_ITEMS), f"{name}_orders")
    return sa.select(
        orders.c.number.label("user_id"),
        lines.c.item_id,
        sa.cast(sa.null(), sa.Double).label("rating"),
        sa.cast(sa.null(), sa.DateTime).label("rated_at"),
        orders.c.weight.label("strength"),
        orders.c.weight.label("level"),
    ).join_from(lines, orders, is_same_order(lines, orders))
