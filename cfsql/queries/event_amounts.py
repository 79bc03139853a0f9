"""What one event counts for: its type, its weight, and the amount that it adds or reverses."""

from __future__ import annotations

from collections.abc import Mapping

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import (
    EVENT_TYPES,
    IGNORED_NAME_PATTERN,
    IGNORED_STATUS_PATTERN,
    NO_SALE_PREFIX,
    NO_SALE_STATUSES,
    ORDER_CANCELLING_TYPES,
    PURCHASE,
    PURCHASE_STAGE,
    REFUND,
    VIEW_STAGE,
    get_relative_weights,
)
from cfsql.expressions import ONE, ZERO, Expr, Query, inline_cte, materialized_cte
from cfsql.ids import trim_text
from cfsql.queries.timestamps import MIN_TIME, get_reversal_time, is_dated


def get_event_type(event: Expr) -> Expr:
    """Return the key in `EVENT_TYPES` that matches an event's name, or NULL."""
    name = func.regexp_replace(func.lower(event), IGNORED_NAME_PATTERN, "", "g")
    matches = [(func.regexp_full_match(name, event_type.pattern), key) for key, event_type in EVENT_TYPES.items()]
    return sa.case((event == PURCHASE, PURCHASE), (event == "view", "view"), *matches)


def get_no_sale_event(status: Expr) -> Expr:
    """Return the event that a line with this order status is stored as, or NULL if the status allows a sale."""
    name = func.lower(trim_text(status))
    is_no_sale = func.regexp_full_match(func.regexp_replace(name, IGNORED_STATUS_PATTERN, "", "g"), NO_SALE_STATUSES)
    return sa.case((is_no_sale, sa.literal(NO_SALE_PREFIX).concat(name)))


def get_line_quantity(event: Expr, quantity: Expr, has_quantity: Expr, has_order: Expr) -> Expr:
    """Return the quantity to store. 0 marks a line that applies to all of its item in its order."""
    event_type = get_event_type(event)
    cancels_order_line = event_type.in_(ORDER_CANCELLING_TYPES) & ((event_type != REFUND) | ~has_quantity)
    return sa.case(((event == PURCHASE) | ~has_order, quantity), (cancels_order_line, ZERO), else_=quantity)


def _classify_events(weights: Mapping[str, float] | None, events: sa.FromClause, name: str) -> Query:
    """Select each event with its `stage, weight, is_reversal, cancels_order_line, is_refund`, and its times.

    `time` and `reversal_time` are in microseconds, and NULL for an event that is not dated.
    """
    named_weights, type_weights, lowest_weight = get_relative_weights(weights)
    time = sa.case((is_dated(events.c.happened_at), func.epoch_us(events.c.happened_at)))
    rows = sa.select(events, get_event_type(events.c.event).label("event_type"), time.label("time")).subquery(
        f"{name}_types"
    )
    event_name = func.lower(rows.c.event)
    reversal_types = [
        key for key, event_type in EVENT_TYPES.items() if event_type.is_reversal and key not in named_weights
    ]
    stages = {
        key: event_type.stage
        for key, event_type in EVENT_TYPES.items()
        if event_type.stage != VIEW_STAGE and not (event_type.is_reversal and key in named_weights)
    }
    other_weights = {key: weight for key, weight in type_weights.items() if weight != lowest_weight}

    weight: Expr = sa.literal(float(lowest_weight))
    if other_weights:
        weight = sa.case(other_weights, value=rows.c.event_type, else_=weight)
    is_reversal: Expr = rows.c.event_type.in_(reversal_types)
    cancels_order_line: Expr = rows.c.event_type.in_(
        [key for key in ORDER_CANCELLING_TYPES if key not in named_weights]
    )
    if named_weights:
        weight = sa.case(named_weights, value=event_name, else_=weight)
        is_reversal &= event_name.not_in(list(named_weights))
        cancels_order_line &= event_name.not_in(list(named_weights))
    return sa.select(
        *rows.c["user_id", "item_id", "order_id", "quantity", "time"],
        get_reversal_time(rows.c.time).label("reversal_time"),
        sa.case(stages, value=rows.c.event_type, else_=VIEW_STAGE).label("stage"),
        weight.label("weight"),
        func.coalesce(is_reversal, sa.false()).label("is_reversal"),
        cancels_order_line.label("cancels_order_line"),
        (rows.c.event_type == REFUND).label("is_refund"),
    )


def weigh_events(
    weights: Mapping[str, float] | None, events: sa.FromClause, name: str, *, is_filtered: bool = False
) -> sa.CTE:
    """Return `user_id, item_id, order_id, time, reversal_time` of each event, and what it counts for.

    `stage` and `weight` follow from its type and `weights`. `amount` is negative for an event that `is_reversal`.
    It is 0 for one with weight 0, and for a sale that `is_cancelled` by another line of its order. A refund that
    `is_full_refund` has the amount -1, which stands only if it cancels no sale.
    """
    classified = _classify_events(weights, events, name)
    # Not a CTE: PostgreSQL would materialize one that is read twice, and could then not fold a constant event.
    rows: sa.FromClause = classified.subquery(f"{name}_classified")
    if is_filtered:
        # Inlined, each use of the type would compile its patterns again, which is most of the work for few rows.
        rows = materialized_cte(classified, f"{name}_classified")
    cancellations = _select_cancellations(rows).subquery(f"{name}_cancellations")
    same_order_line = sa.and_(
        cancellations.c.user_id.is_not_distinct_from(rows.c.user_id),
        cancellations.c.order_id == rows.c.order_id,
        cancellations.c.item_id == rows.c.item_id,
    )
    size = sa.case(
        (rows.c.weight == 0, ZERO),
        (rows.c.is_reversal & (rows.c.quantity == 0), -ONE),
        (rows.c.is_reversal, -func.abs(rows.c.quantity)),
        (rows.c.quantity != 0, rows.c.quantity),
        (rows.c.stage == PURCHASE_STAGE, ZERO),
        else_=ONE,  # logs give a view the quantity 0, whereas a purchase of 0 is none
    )
    precedes_cancellation = func.coalesce(rows.c.time, MIN_TIME) <= cancellations.c.cancelled_until
    columns = ("user_id", "item_id", "order_id", "time", "reversal_time", "stage", "weight")
    lines = (
        sa.select(
            *rows.c[(*columns, "is_reversal", "quantity")],
            size.label("size"),
            func.coalesce(precedes_cancellation, sa.false()).label("precedes_cancellation"),
        )
        .outerjoin_from(rows, cancellations, same_order_line)
        .subquery(f"{name}_sized")
    )
    is_cancelled = lines.c.precedes_cancellation & (lines.c.stage == PURCHASE_STAGE) & (lines.c.size > 0)
    is_full_refund = (lines.c.stage == PURCHASE_STAGE) & (lines.c.size < 0) & (lines.c.quantity == 0)
    query = sa.select(
        *lines.c[columns],
        sa.case((is_cancelled, ZERO), else_=lines.c.size).label("amount"),
        (lines.c.is_reversal | (lines.c.size < 0)).label("is_reversal"),
        is_cancelled.label("is_cancelled"),
        is_full_refund.label("is_full_refund"),
    )
    return inline_cte(query, f"{name}_weighed")


def _select_cancellations(rows: sa.FromClause) -> Query:
    """Select `user_id, order_id, item_id, cancelled_until` for the order lines that are cancelled as a whole.

    A refund covers the sales up to its own time. A status covers only earlier ones, because at one time an order may
    have a failed line beside a paid one.
    """
    cancelled_until = sa.case((rows.c.is_refund, func.coalesce(rows.c.reversal_time, -MIN_TIME)), else_=rows.c.time - 1)
    keys = rows.c["user_id", "order_id", "item_id"]
    return (
        sa.select(*keys, func.max(cancelled_until).label("cancelled_until"))
        .where(rows.c.quantity == 0, rows.c.order_id.is_not(None), rows.c.cancels_order_line)
        .group_by(*keys)
    )
