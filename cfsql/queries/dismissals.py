"""The items that must not be recommended to a user."""

from __future__ import annotations

import sqlalchemy as sa

from cfsql.expressions import IdPredicate, Query, filter_by_id
from cfsql.queries.timestamps import get_current_time
from cfsql.schema import ModelTables


def select_active_dismissals(dismissed: sa.FromClause, user_filter: IdPredicate | None = None) -> Query:
    """Select `user_id, item_id` of the dismissals that have not expired."""
    is_active = dismissed.c.until.is_(None) | (dismissed.c.until > get_current_time())
    query = sa.select(dismissed.c.user_id, dismissed.c.item_id).where(is_active)
    return filter_by_id(query, "user_id", user_filter)


def select_dismissed_pairs(tables: ModelTables, user_filter: IdPredicate | None = None) -> tuple[Query, ...]:
    """Return the query of the active dismissals, or no query where dismissals do not apply."""
    if tables.dismissed is None:
        return ()
    return (select_active_dismissals(tables.dismissed, user_filter),)
