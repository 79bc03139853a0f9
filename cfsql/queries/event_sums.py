"""The aggregation of a pair's events.

    strength = max over funnel stages of (the stage's weight) * 2 sqrt(n) / (1 + sqrt(n))

n is the stage's quantity, net of reversals. One purchase gives 1, and the limit for many is 2.
"""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import FUNNEL_STAGES, PURCHASE_STAGE, REJECTION_STAGE
from cfsql.config.spec import EventConfig
from cfsql.expressions import ONE, ZERO, Expr, Query

_WEIGHT_COLUMNS = tuple(f"{stage}_weight" for stage in FUNNEL_STAGES)


def saturate_count(count_root: Expr) -> Expr:
    return 2 * count_root / (1 + count_root)


def get_repeat_strength(count: Expr) -> Expr:
    """Return the strength of `count` purchases."""
    return saturate_count(func.sqrt(count))


def _select_stage_totals(weighted_events: sa.FromClause, keys: tuple[str, ...]) -> Query:
    """Select, for each value of `keys` and each stage, the net amount, the highest weight, and the latest times."""
    row = weighted_events.c
    is_addition = row.amount > 0
    columns: list[Expr] = []
    for stage in FUNNEL_STAGES:
        is_in_stage = row.stage == stage
        net_amount: Expr = func.sum(sa.case((is_in_stage, row.amount)))
        if stage == PURCHASE_STAGE:
            # A full refund that has cancelled its order line must not also subtract 1.
            refund_count = func.count(sa.case((row.is_full_refund, 1)))
            cancelled_count = func.count(sa.case((row.is_cancelled, 1)))
            net_amount = net_amount + func.least(refund_count, cancelled_count)
        columns += [
            net_amount.label(f"{stage}_amount"),
            func.max(sa.case((is_in_stage & is_addition, row.weight))).label(f"{stage}_weight"),
            func.max(sa.case((is_in_stage & is_addition, row.time))).label(f"{stage}_time"),
            func.max(sa.case((is_in_stage & (row.amount < 0), row.reversal_time))).label(f"{stage}_reversal_time"),
        ]
    is_dislike = row.stage == REJECTION_STAGE
    return sa.select(
        *row[keys],
        *columns,
        func.bool_or((row.stage == PURCHASE_STAGE) & row.is_reversal).label("has_return"),
        func.bool_or(is_dislike).label("has_dislike"),
        func.max(sa.case((is_dislike, row.reversal_time))).label("dislike_time"),
    ).group_by(*row[keys])


def select_event_sums(
    config: EventConfig, weighted_events: sa.FromClause, group_columns: Sequence[str], name: str
) -> Query:
    """Select `group_columns` and `item_id, rated_at, strength, level` for each group and item.

    `rated_at` is the time of the latest purchase, or without one, of the latest intent or view,
    unless `config.dates_by_any_event`.
    `level` is the weight of the strongest event, even if that was reversed.
    """
    keys = (*group_columns, "item_id")
    totals = _select_stage_totals(weighted_events, keys).subquery(f"{name}_totals").c
    roots: list[Expr] = []
    for stage in FUNNEL_STAGES:
        net_amount = totals[f"{stage}_amount"]
        # A return may belong to a purchase from before the history began, so a later purchase still counts.
        is_renewed = totals[f"{stage}_time"] > totals[f"{stage}_reversal_time"]
        amount = sa.case((net_amount > 1e-9, net_amount), (is_renewed, ONE), (net_amount.is_not(None), ZERO))
        roots.append(func.sqrt(amount).label(f"{stage}_root"))
    time: Expr = func.coalesce(totals.purchase_time, func.greatest(totals.intent_time, totals.view_time))
    if config.dates_by_any_event:
        time = func.greatest(totals.purchase_time, totals.intent_time, totals.view_time)
    is_dislike_overruled = func.greatest(totals.purchase_time, totals.intent_time) > totals.dislike_time
    by_stage = sa.select(
        *totals[(*keys, *_WEIGHT_COLUMNS, "has_return")],
        *roots,
        func.make_timestamp(time).label("rated_at"),
        (totals.has_dislike & is_dislike_overruled.is_not(True)).label("is_disliked"),
    )
    sums = by_stage.subquery(f"{name}_stages").c
    is_rejected = sums.is_disliked | (sums.has_return & (sums.purchase_root == 0))
    stage_strengths = [sums[f"{stage}_weight"] * saturate_count(sums[f"{stage}_root"]) for stage in FUNNEL_STAGES]
    strength = sa.case((is_rejected, ZERO), else_=func.greatest(ZERO, *stage_strengths))
    rejection_level = sa.case((sums.has_return | sums.is_disliked, ONE), else_=ZERO)
    level = func.greatest(rejection_level, *sums[_WEIGHT_COLUMNS])
    return sa.select(*sums[(*keys, "rated_at")], strength.label("strength"), level.label("level"))
