"""Random samples that are the same on every run and in every DuckDB version."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr, Query
from cfsql.ids import to_text


def hash_keys(seed: int, *keys: Expr) -> Expr:
    """Return a pseudo-random integer that depends only on `seed` and `keys`."""
    return func.md5_number_lower(func.concat_ws(":", str(seed), *map(to_text, keys)))


def is_sampled(fraction: float, seed: int, *keys: Expr) -> Expr:
    """Return a condition that holds for about `fraction` of the distinct `keys`."""
    return hash_keys(seed, *keys) % 10**9 < fraction * 1e9


def select_user_sample(rows: sa.FromClause, user_count: int) -> Query:
    """Select at most `user_count` distinct `user_id` of `rows`, in random order."""
    user = rows.c.user_id
    return sa.select(user).group_by(user).order_by(hash_keys(0, user)).limit(user_count).correlate(None)
