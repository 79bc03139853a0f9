"""How significantly an item's share of buyers has grown from one window of rows to the next.

    rise = sum over buyers of w (is_recent - p) / sqrt(p (1 - p) sum of w^2)

p is the latest window's share of all items' buyers, and w the weight of a buyer's strongest event. Each buyer counts
once in a window, so one customer's repeat orders are no evidence. With equal weights, it is the binomial z-score.
"""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import EventConfig
from cfsql.expressions import ONE, ZERO, Query, inline_cte, is_same_pair, safe_divide
from cfsql.ids import to_text
from cfsql.queries.event_amounts import weigh_events
from cfsql.queries.sessions import get_user_key, get_visitor_key, select_with_user
from cfsql.queries.timestamps import MIN_TIME, get_row_age, get_sort_time
from cfsql.schema import ModelTables


def _get_dated_rows(config: EventConfig, tables: ModelTables, observed: sa.FromClause) -> sa.CTE:
    """Return `buyer, item_id, time, weight` of each event that counts, and of each pair that has no events."""
    pairs = sa.select(
        get_user_key(observed.c.user_id).label("buyer"),
        observed.c.item_id,
        get_sort_time(observed.c.rated_at).label("time"),
        ONE.label("weight"),
    )
    queries = [pairs]
    if (events := tables.events) is not None:
        buyer = func.coalesce(get_visitor_key(events), sa.literal("o").concat(to_text(events.c.order_id)))
        is_counted = events.c.user_id.is_(None) | sa.exists().where(is_same_pair(observed, events))
        keyed_events = select_with_user(events, buyer).where(is_counted).subquery("rising_events")
        row = weigh_events(config.event_weights, keyed_events, "rising").c
        queries = [
            pairs.where(~sa.exists().where(is_same_pair(events, observed))),
            sa.select(row.user_id, row.item_id, row.time, row.weight).where(row.amount > 0),
        ]
    rows = sa.union_all(*queries).subquery("rising_rows")
    return sa.select(rows).where(rows.c.time > MIN_TIME).cte("dated_rows")


def select_rises(window: float, config: EventConfig, tables: ModelTables, observed: sa.FromClause) -> Query:
    """Select `item_id, rise` for the latest `window` of rows against the one before. It is NULL if either is empty."""
    rows = _get_dated_rows(config, tables, observed)
    age = get_row_age(rows.c.time, func.count(), func.count())
    ages = inline_cte(sa.select(rows.c.time, age.label("age")).group_by(rows.c.time), "row_ages")
    windowed = (
        sa.select(rows, sa.case((ages.c.age < window, ONE), else_=ZERO).label("is_recent"))
        .join_from(rows, ages, ages.c.time == rows.c.time)
        .where(ages.c.age < 2 * window)
        .subquery("windowed")
    )
    keys = windowed.c["item_id", "buyer", "is_recent"]
    buyer = sa.select(*keys, func.max(windowed.c.weight).label("w")).group_by(*keys).subquery("buyers").c
    total = func.sum(buyer.w)
    recent = func.sum(buyer.w * buyer.is_recent)
    recent_share = func.sum(recent).over() / func.sum(total).over()
    deviation = func.sqrt(recent_share * (1 - recent_share) * func.sum(buyer.w * buyer.w))
    rise = safe_divide(recent - recent_share * total, deviation)
    return sa.select(buyer.item_id, rise.label("rise")).group_by(buyer.item_id)
