"""Change cf_events. A line is stored there before its pair is stored in cf_ratings.

An implicit purchase is a row with only ids and a time. Until one repeats a pair, cf_ratings alone represents them.
"""

from __future__ import annotations

from typing import NamedTuple

import sqlalchemy as sa

from cfsql.dialects.duckdb import DuckType, insert_by_name
from cfsql.expressions import Expr, Query, is_same_pair
from cfsql.queries.event_rows import (
    is_explicit_version,
    is_same_event,
    is_same_order_line,
    select_count_differences,
    select_event_rows,
    select_extra_copies,
)
from cfsql.queries.timestamps import is_dated, is_future
from cfsql.schema import EVENTS, RATINGS, SESSION_COLUMN, SESSIONS, SOURCED_EVENTS, declare_events, has_sessions
from cfsql.storage import metadata, model_objects
from cfsql.storage.connection import Connection
from cfsql.storage.table_rebuild import rebuild_table

# The setting that is true once cf_events stores implicit purchases.
STORES_IMPLICIT_PURCHASES = "keeps_bare_lines"
_SORT_COLUMNS = ("user_id", "item_id", "happened_at")


class EventCounts(NamedTuple):
    added: int = 0
    corrected: int = 0


def add_session_column(connection: Connection) -> bool:
    """Add the SESSION_COLUMN to both tables of events, and return whether it is new.

    A store without sessions has no such column, so plain SQL can still insert its six columns by position.
    """
    if metadata.get_setting(connection, SESSIONS):
        return False
    for table in (EVENTS, SOURCED_EVENTS):
        with rebuild_table(connection, table.name, {SESSION_COLUMN: "VARCHAR"}) as new_table:
            connection.execute(insert_by_name(new_table.name, sa.select(sa.text("*")).select_from(table)))
    metadata.set_setting(connection, SESSIONS, True)
    return True


def cast_to_stored_types(connection: Connection, rows: sa.FromClause) -> sa.Subquery:
    """Cast each column of `rows` to the type that it has in cf_events or cf_ratings."""
    types = connection.get_column_types(RATINGS) | connection.get_column_types(EVENTS)
    columns = [sa.cast(column, DuckType(types[column.name])).label(column.name) for column in rows.c]
    return sa.select(*columns).subquery()


def add_events(
    connection: Connection, lines: sa.FromClause, is_implicit: bool, pair_count: int, rating_filter: Expr | None = None
) -> EventCounts:
    """Store those of the `lines` that are new, and count them.

    `is_implicit` says that they are implicit purchases, and `pair_count` is their number of distinct pairs.
    Only the rows of cf_ratings that satisfy `rating_filter` count as earlier implicit purchases.
    """
    lines = cast_to_stored_types(connection, lines)
    earlier = _select_implicit_purchases(rating_filter).subquery()
    has_stored_events = connection.has_rows(EVENTS)
    is_first_repeat = False
    if is_implicit and not metadata.get_setting(connection, STORES_IMPLICIT_PURCHASES):
        is_first_repeat = connection.count_rows(lines) > pair_count or _repeats_purchase(connection, lines, earlier)
        if is_first_repeat:
            metadata.set_setting(connection, STORES_IMPLICIT_PURCHASES, True)
        elif has_stored_events:
            lines = sa.select(lines).where(sa.exists().where(is_same_pair(EVENTS, lines))).subquery()
        else:
            return EventCounts()

    backfill = sa.select(earlier).where(~sa.exists().where(is_explicit_version(lines, earlier)))
    if not is_first_repeat:
        backfill = backfill.where(sa.exists().where(is_same_pair(lines, earlier)))
    insert_events(connection, backfill)
    if not connection.has_rows(EVENTS):
        return EventCounts(added=insert_events(connection, sa.select(lines)))
    return _merge_events(connection, lines, is_implicit=is_implicit)


def _select_implicit_purchases(rating_filter: Expr | None) -> Query:
    """Select an event row for each unrated pair of cf_ratings that has no events."""
    purchases = sa.select(RATINGS).where(RATINGS.c.rating.is_(None), ~sa.exists().where(is_same_pair(EVENTS, RATINGS)))
    if rating_filter is not None:
        purchases = purchases.where(rating_filter)
    return select_event_rows(purchases.subquery())


def _repeats_purchase(connection: Connection, lines: sa.FromClause, earlier: sa.FromClause) -> bool:
    """Return whether one of the `lines` has the pair of an `earlier` line at another time."""
    repeats = sa.select(lines).where(
        is_same_pair(lines, earlier),
        lines.c.happened_at != earlier.c.happened_at,
        is_dated(lines.c.happened_at),
        is_dated(earlier.c.happened_at),
    )
    return connection.has_rows(repeats.subquery())


def _merge_events(connection: Connection, lines: sa.Subquery, *, is_implicit: bool) -> EventCounts:
    _delete_misdated_events(connection, lines)
    if is_implicit:
        has_explicit_version = sa.exists().where(is_explicit_version(EVENTS, lines), ~is_same_event(EVENTS, lines))
        lines = sa.select(lines).where(~has_explicit_version).subquery()
    line_hashes = sa.select(sa.func.hash(*lines.c[_SORT_COLUMNS]))
    stored = declare_events(EVENTS.name, sessions=has_sessions(lines))
    completed_count = 0
    if has_sessions(lines):
        completed_count = _delete_incomplete_copies(connection, stored, lines)
        is_identified = sa.exists().where(_is_anonymous_copy(lines, stored), ~_has_copy(stored, lines))
        lines = sa.select(lines).where(~is_identified).subquery()
    candidates = sa.select(stored).where(sa.func.hash(*stored.c[_SORT_COLUMNS]).in_(line_hashes)).subquery()
    differences = select_count_differences(lines, candidates).subquery()
    with connection.create_temp_table(select_extra_copies(differences), "new_lines") as new_lines:
        corrected_count = 0 if is_implicit else delete_corrected(connection, new_lines, lines)
        return EventCounts(
            added=insert_events(connection, sa.select(new_lines)), corrected=corrected_count + completed_count
        )


def _has_copy(row: sa.FromClause, lines: sa.FromClause) -> Expr:
    copies = sa.select(lines).subquery()
    return sa.exists().where(is_same_event(copies, row)).correlate(row)


def _is_anonymous_copy(anonymous: sa.FromClause, identified: sa.FromClause) -> Expr:
    """Return whether two rows are one event, before and after a later export has filled in its user."""
    return sa.and_(
        is_same_event(anonymous, identified, ignore="user_id"),
        anonymous.c.user_id.is_(None),
        identified.c.user_id.is_not(None),
        anonymous.c[SESSION_COLUMN].is_not(None),
        anonymous.c.happened_at.is_not(None),
    )


def _delete_incomplete_copies(connection: Connection, stored: sa.TableClause, lines: sa.FromClause) -> int:
    """Delete and count the events that were loaded without a session or a user, and that `lines` have with one."""
    has_session = sa.exists().where(
        is_same_event(lines, stored, ignore=SESSION_COLUMN), lines.c[SESSION_COLUMN].is_not(None)
    )
    has_user = sa.exists().where(_is_anonymous_copy(stored, lines))
    deleted_count = 0
    for is_incomplete in (stored.c[SESSION_COLUMN].is_(None) & has_session, has_user):
        deleted_count += connection.fetch_scalar(sa.delete(stored).where(is_incomplete, ~_has_copy(stored, lines)))
    return deleted_count


def _delete_misdated_events(connection: Connection, lines: sa.FromClause) -> None:
    """Delete the events with a future timestamp that `lines` have with a valid timestamp instead."""
    future_lines = sa.select(lines).where(is_future(lines.c.happened_at)).subquery()
    is_corrected = sa.exists().where(is_same_event(lines, EVENTS, ignore="happened_at"), is_dated(lines.c.happened_at))
    is_reloaded = sa.exists().where(is_same_event(future_lines, EVENTS))
    connection.execute(sa.delete(EVENTS).where(is_future(EVENTS.c.happened_at), is_corrected, ~is_reloaded))


def delete_corrected(connection: Connection, new_lines: sa.FromClause, loaded_lines: sa.FromClause) -> int:
    """Delete and count the stored order lines that `new_lines` replace, unless they are in `loaded_lines` too."""
    row_id: Expr = sa.literal_column(f"{EVENTS.name}.rowid")
    replaced = sa.select(EVENTS, row_id.label("row_id")).join(new_lines, is_same_order_line(EVENTS, new_lines))
    with connection.create_temp_table(replaced, "replaced") as candidates:
        if not connection.has_rows(candidates):
            return 0
        row_ids = sa.select(candidates.c.row_id).where(~sa.exists().where(is_same_event(loaded_lines, candidates)))
        return int(connection.fetch_scalar(sa.delete(EVENTS).where(row_id.in_(row_ids))))


def insert_events(connection: Connection, lines: Query) -> int:
    """Insert and count `lines`. They are sorted, which lets a lookup of one user skip most of the table."""
    sorted_lines = lines.order_by(*lines.selected_columns[_SORT_COLUMNS])
    count = int(connection.fetch_scalar(insert_by_name(EVENTS.name, sorted_lines)))
    if count:
        model_objects.enable_events(connection)
    return count
