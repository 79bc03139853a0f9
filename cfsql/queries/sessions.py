"""Sessions in the role of users. A visitor is a user or a session, and has a text key in the column `user_id`."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import EventConfig
from cfsql.expressions import Expr, IdPredicate, Query, filter_by_id, inline_cte, select_labeled
from cfsql.ids import to_text
from cfsql.queries.event_rows import EVENT_COLUMNS
from cfsql.queries.interactions import select_unrated_pairs
from cfsql.schema import SESSION_COLUMN, has_sessions


def get_user_key(user: Expr) -> Expr:
    return sa.literal("u").concat(to_text(user))


def _get_session_key(session: Expr) -> Expr:
    return sa.literal("s").concat(session)


def get_visitor_key(rows: sa.FromClause) -> Expr:
    """Return the key of a row's user, or else of its session. It is NULL for a guest's line with no session."""
    if not has_sessions(rows):
        return get_user_key(rows.c.user_id)
    return func.coalesce(get_user_key(rows.c.user_id), _get_session_key(rows.c[SESSION_COLUMN]))


def count_anonymous_rows(events: sa.FromClause) -> Query:
    return sa.select(func.count(events.c[SESSION_COLUMN])).where(events.c.user_id.is_(None))


def select_with_user(events: sa.FromClause, user: Expr) -> Query:
    """Select the columns of cf_events, with `user` as the `user_id`."""
    return select_labeled({name: events.c[name] for name in EVENT_COLUMNS} | {"user_id": user})


def _select_positive_pairs(config: EventConfig, events: Query, name: str, *, is_filtered: bool = False) -> Query:
    query = select_unrated_pairs(config, inline_cte(events, f"{name}_events"), name, is_filtered=is_filtered)
    pairs = query.subquery(f"{name}_sums")
    return sa.select(pairs).where(pairs.c.strength > 0)


def select_anonymous_pairs(config: EventConfig, events: sa.FromClause) -> Query:
    """Select the interactions of the rows that have a session, but neither a user nor an order."""
    session = events.c[SESSION_COLUMN]
    is_anonymous = events.c.user_id.is_(None) & events.c.order_id.is_(None) & session.is_not(None)
    return _select_positive_pairs(config, select_with_user(events, session).where(is_anonymous), "anonymous")


def select_session_pairs(
    config: EventConfig, events: sa.FromClause, name: str, item_filter: IdPredicate | None = None
) -> Query:
    """Select the interactions of every session, including the rows of a user who was logged in.

    Some logs number each user's sessions from 1, so an id that several users have is a separate session for each.
    """
    session = events.c[SESSION_COLUMN]
    logins = (
        sa.select(session, func.min(events.c.user_id).label("user_id"))
        .where(session.is_not(None), events.c.user_id.is_not(None))
        .group_by(session)
        .having(func.min(events.c.user_id) == func.max(events.c.user_id))
        .subquery(f"{name}_logins")
    )
    rows = filter_by_id(sa.select(events).where(session.is_not(None)), "item_id", item_filter).subquery(f"{name}_rows")
    owner = func.coalesce(to_text(rows.c.user_id), to_text(logins.c.user_id), "")
    key = _get_session_key(rows.c[SESSION_COLUMN]).concat("\n").concat(owner)  # no id has a line end
    keyed = select_with_user(rows, key).outerjoin_from(rows, logins, logins.c[SESSION_COLUMN] == rows.c[SESSION_COLUMN])
    return _select_positive_pairs(config, keyed, name, is_filtered=item_filter is not None)
