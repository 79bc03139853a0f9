"""Expressions on stored timestamps: validity, order and age."""

from __future__ import annotations

import math

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr

MIN_TIME = -(2**62)
DAY = 86_400_000_000  # microseconds


def is_future(time: Expr) -> Expr:
    """Return whether `time` is over a day ahead, which no time zone explains. It then sorts as the oldest."""
    return func.coalesce(func.epoch_us(time) > func.epoch_us(func.now()) + DAY, sa.false())


def is_dated(time: Expr) -> Expr:
    return time.is_not(None) & ~is_future(time)


def get_sort_time(time: Expr) -> Expr:
    """Return a sort key in microseconds, on which a missing or future time is the oldest."""
    return sa.case((is_dated(time), func.epoch_us(time)), else_=MIN_TIME)


def get_current_time(offset_micros: Expr | int = 0) -> Expr:
    """Return the time in UTC, plus `offset_micros`."""
    return func.make_timestamp(func.epoch_us(func.now()) + offset_micros)


def get_row_age(time: Expr, row_count: Expr, same_time_count: Expr) -> Expr:
    """Return the fraction of all rows that are later than the middle row at `time`, in a grouped query.

    `row_count` is the size of a group, and `same_time_count` that of all groups with the same time.
    """
    later_count = func.sum(row_count).over(order_by=time.desc()) - (same_time_count + 1) / 2
    return later_count / func.sum(row_count).over()


def apply_half_life(age: Expr, half_life: float) -> Expr:
    return func.exp(age * (-math.log(2) / half_life))


def is_calendar_time(micros: Expr) -> Expr:
    """Return whether a time is a date. One in the clock's first year is only a position in a sequence."""
    return micros > 366 * DAY


def get_reversal_time(micros: Expr) -> Expr:
    """Return the time at which a reversal takes effect. One with a date and no time of day is that day's last."""
    is_date_only = is_calendar_time(micros) & (micros % DAY == 0)
    return sa.case((is_date_only, micros + (DAY - 1)), else_=micros)


def is_same_order_time(first: Expr, second: Expr) -> Expr:
    """Return whether two times in microseconds can belong to one order: on one day, or at most 12 hours apart."""
    is_same_day = first - first % DAY == second - second % DAY
    return is_same_day | (func.abs(first - second) <= DAY // 2)
