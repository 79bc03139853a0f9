"""The rating scale where none is declared, and which ratings are positive feedback."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import InteractionConfig
from cfsql.expressions import ONE, ZERO, Expr, Query, inline_cte, safe_divide

# The maximums of common scales. A rating above the one that nearly all ratings respect is an outlier.
_COMMON_MAXIMUMS = (1, 5, 10, 20, 100)


def select_implied_scale(ratings: sa.FromClause) -> Query:
    """Select one row: `low, high, are_counts, outlier`. The midpoint separates positive from negative ratings.

    Ratings run from 1, or from their minimum if that is lower, so a file of only high ratings has no negative one.
    Counts, such as plays, run from 0 to 1. They are recognized by a maximum that no scale has, or by a
    distribution that is dense at the bottom and sparse at the top.
    """
    histogram = _get_histogram(ratings)
    bounds = _get_bounds(histogram)
    rating = histogram.c.rating

    def count_rows_between(start: float, stop: float) -> Expr:
        fraction = safe_divide(rating - bounds.c.low, bounds.c.high - bounds.c.low)
        return func.sum(sa.case(((fraction >= start) & (fraction < stop), histogram.c.n), else_=0))

    low = func.min(bounds.c.low)
    high = func.min(bounds.c.high)
    bottom_count = count_rows_between(0, 0.25)
    middle_count = count_rows_between(0.25, 0.75)
    top_count = count_rows_between(0.75, 1.01)
    is_bimodal = high.in_([5, 10]) & (top_count > 2 * middle_count)
    is_skewed = (3 * bottom_count >= func.sum(histogram.c.n)) & (2 * top_count < bottom_count) & ~is_bimodal
    are_counts = is_skewed | ((high > 10) & ~high.between(18, 20) & ~high.between(90, 100))
    min_positive_count = func.least(ONE, func.min(sa.case((rating > 0, rating))))
    outlier = sa.case(
        (~are_counts & (func.max(rating) > high), func.max(rating)),
        (~are_counts & (func.min(rating) < func.least(low, 0)), func.min(rating)),
    )
    return sa.select(
        sa.case((are_counts, ZERO), else_=low).label("low"),
        sa.case((are_counts, min_positive_count), else_=high).label("high"),
        are_counts.label("are_counts"),
        outlier.label("outlier"),
    ).join_from(histogram, bounds, sa.true())


def _get_histogram(ratings: sa.FromClause) -> sa.CTE:
    """Return `rating, n`, and whether enough rows are at or above it (`from_top`) and at or below (`from_bottom`)."""
    counts = sa.select(ratings.c.rating, func.count().label("n")).where(ratings.c.rating.is_not(None))
    values = inline_cte(counts.group_by(ratings.c.rating), "rating_values")
    row_count = func.sum(values.c.n)
    # One row, or under half a percent of the rows, does not set a bound.
    min_count = sa.case((row_count.over() < 8, 1), else_=func.greatest(2, row_count.over() / 200))
    from_top = row_count.over(order_by=values.c.rating.desc()) >= min_count
    from_bottom = row_count.over(order_by=values.c.rating) >= min_count
    query = sa.select(values, from_top.label("from_top"), from_bottom.label("from_bottom"))
    return inline_cte(query, "rating_histogram")


def _get_bounds(histogram: sa.FromClause) -> sa.CTE:
    """Return one row: `low, high`, without outliers."""
    rating = histogram.c.rating
    top = func.max(sa.case((histogram.c.from_top, rating)))
    scale_maximum = sa.case(*((top <= maximum, maximum) for maximum in _COMMON_MAXIMUMS), else_=func.max(rating))
    bottom = func.min(sa.case((histogram.c.from_bottom, rating)))
    limits = inline_cte(sa.select(scale_maximum.label("maximum"), bottom.label("bottom")), "rating_limits")
    high = func.max(sa.case((rating <= limits.c.maximum, rating)))
    low = func.least(func.min(limits.c.bottom), sa.case((high > 1, ONE), else_=ZERO))
    query = sa.select(low.label("low"), high.label("high")).join_from(histogram, limits, sa.true())
    return inline_cte(query, "rating_bounds")


def get_scale_midpoint(global_stats: sa.FromClause) -> Expr:
    return (global_stats.c.low + global_stats.c.high) / 2


def _get_threshold(config: InteractionConfig, global_stats: sa.FromClause) -> Expr:
    if config.min_rating == "middle":
        return sa.select(get_scale_midpoint(global_stats)).correlate(None).scalar_subquery()
    return sa.literal(config.min_rating)


def is_positive(config: InteractionConfig, rating: Expr, global_stats: sa.FromClause) -> Expr:
    """Return whether `rating` reaches `min_rating`. A purchase, which has no rating, is positive."""
    return func.coalesce(rating >= _get_threshold(config, global_stats), sa.true())


def get_rating_confidence(config: InteractionConfig, rating: Expr, global_stats: sa.FromClause) -> Expr:
    """Return a weight from 1/8 for a rating of `min_rating` to 1 for the top of the scale or a purchase."""
    threshold = _get_threshold(config, global_stats)
    high = sa.select(global_stats.c.high).correlate(None).scalar_subquery()
    fraction = func.coalesce(safe_divide(rating - threshold, high - threshold), ONE)
    return func.power((1 + func.greatest(ZERO, func.least(ONE, fraction))) / 2, 3)
