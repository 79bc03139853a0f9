"""Apply the changes of the ratings source to cf_ratings and cf_events, preserving rows that were changed directly."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import PURCHASE
from cfsql.dialects.duckdb import insert_by_name
from cfsql.expressions import Expr, is_same_pair
from cfsql.ids import cast_id, to_text
from cfsql.ingest import events, load_notes, ratings
from cfsql.ingest.report import LoadReport
from cfsql.ingest.staging import StagedRatings
from cfsql.ingest.sync_state import hash_rating
from cfsql.queries.event_rows import select_count_differences, select_extra_copies, select_surplus_row_ids
from cfsql.schema import EVENTS, RATINGS, SOURCED, SOURCED_EVENTS, declare_events, has_sessions
from cfsql.storage import defaults, metadata
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info


def apply_rating_changes(
    connection: Connection, staged: StagedRatings, changes: sa.FromClause, *, is_first_read: bool
) -> LoadReport:
    """Store the `changes`, which `sync_state.select_changes` gave for `staged`, and return the completed report."""
    notes = staged.report.notes + ratings.widen_id_types(connection, staged.id_types)
    with ExitStack() as stack:
        _delete_implicit_purchases(connection, changes)
        differences = _compare_events(connection, stack, staged)
        removed_event_count = _delete_surplus_events(connection, EVENTS, differences)
        _delete_surplus_events(connection, SOURCED_EVENTS, differences)
        connection.execute(insert_by_name(SOURCED_EVENTS.name, select_extra_copies(differences)))

        changed_pairs = None if is_first_read else _select_changed_pairs(connection, changes, differences)
        incoming = _filter_by_pairs(connection, stack, staged.rows, changed_pairs)
        event_counts = events.EventCounts()
        if staged.lines is not None:
            event_counts = events.add_events(
                connection,
                _filter_by_pairs(connection, stack, staged.lines, changed_pairs),
                is_implicit=staged.is_implicit,
                pair_count=connection.count_rows(incoming),
                rating_filter=~sa.exists().where(_is_unmodified(SOURCED, SOURCED.c.row_hash)),
            )
        removed_count = _remove_ratings(connection, changes)
        replaced_count = _replace_ratings(connection, incoming, changes)
        added_count, updated_count = ratings.store_ratings(connection, incoming)
    defaults.define_default_models(connection)
    if added_count:
        notes += load_notes.describe_case_variants(connection)
    return dataclasses.replace(
        staged.report,
        added=added_count,
        updated=updated_count + replaced_count,
        unchanged=staged.count - added_count - updated_count - replaced_count,
        removed=removed_count,
        events=event_counts.added,
        corrected=event_counts.corrected,
        removed_events=removed_event_count,
        notes=notes,
    )


def _delete_implicit_purchases(connection: Connection, changes: sa.FromClause) -> None:
    """Delete the event that was backfilled for a source's implicit purchase, if the source has changed that row."""
    row_id: Expr = sa.literal_column(f"{EVENTS.name}.rowid")
    is_changed_row = sa.and_(
        changes.c.user_id == to_text(EVENTS.c.user_id),
        changes.c.item_id == to_text(EVENTS.c.item_id),
        changes.c.old_hash == hash_rating(sa.cast(sa.null(), sa.Double), EVENTS.c.happened_at),
        changes.c.old_hash.is_distinct_from(changes.c.row_hash),
    )
    is_implicit = (EVENTS.c.event == PURCHASE) & (EVENTS.c.quantity == 1) & EVENTS.c.order_id.is_(None)
    row_ids = (
        sa.select(func.min(row_id))
        .join_from(EVENTS, changes, is_changed_row)
        .where(is_implicit, ~sa.exists().where(is_same_pair(SOURCED_EVENTS, EVENTS)))
        .group_by(EVENTS.c.user_id, EVENTS.c.item_id)
        .correlate(None)
    )
    connection.execute(sa.delete(EVENTS).where(row_id.in_(row_ids)))


def _compare_events(connection: Connection, stack: ExitStack, staged: StagedRatings) -> sa.FromClause:
    """Return the `count_difference` of each event row between `staged` and cf_sourced_events."""
    lines = staged.lines
    if lines is None or _needs_only_pairs(connection, staged):
        lines = sa.select(EVENTS).limit(0).subquery()
    lines = events.cast_to_stored_types(connection, lines)
    if connection.has_rows(SOURCED_EVENTS):
        query = select_count_differences(lines, declare_events(SOURCED_EVENTS.name, sessions=has_sessions(lines)))
    else:
        query = sa.select(lines, sa.literal(1).label("count_difference"))
    return stack.enter_context(connection.create_temp_table(query, "differences"))


def _needs_only_pairs(connection: Connection, staged: StagedRatings) -> bool:
    """Return whether the lines of `staged` are implicit purchases that cf_ratings represents in full."""
    if not staged.is_implicit or staged.report.repeats:
        return False
    return not metadata.get_setting(connection, events.STORES_IMPLICIT_PURCHASES)


def _delete_surplus_events(connection: Connection, table: sa.TableClause, differences: sa.FromClause) -> int:
    table = declare_events(table.name, sessions=has_sessions(differences))
    delete = sa.delete(table).where(sa.column("rowid").in_(select_surplus_row_ids(table, differences)))
    return int(connection.fetch_scalar(delete))


def _select_changed_pairs(connection: Connection, changes: sa.FromClause, differences: sa.FromClause) -> sa.FromClause:
    """Select the pairs that changed or gained a line. All their lines are merged, as the store may have lost them."""
    schema = read_schema_info(connection)
    changed = sa.select(cast_id(changes.c.user_id, schema.text_users), cast_id(changes.c.item_id, schema.text_items))
    extended = sa.select(differences.c.user_id, differences.c.item_id).where(differences.c.count_difference > 0)
    return sa.union_all(extended, changed).subquery()


def _filter_by_pairs(
    connection: Connection, stack: ExitStack, rows: sa.FromClause, pairs: sa.FromClause | None
) -> sa.FromClause:
    """Return the `rows` of these `pairs`, or all rows for None, in the stored types."""
    rows = events.cast_to_stored_types(connection, rows)
    if pairs is None:
        return rows
    is_in_pairs = sa.exists().where(
        pairs.c.user_id.is_not_distinct_from(rows.c.user_id), pairs.c.item_id == rows.c.item_id
    )
    return stack.enter_context(connection.create_temp_table(sa.select(rows).where(is_in_pairs), "incoming"))


def _is_unmodified(state: sa.FromClause, row_hash: Expr) -> Expr:
    """Return whether a row of cf_ratings is still as the source gave it. The source may change only such rows."""
    return sa.and_(
        to_text(RATINGS.c.user_id) == state.c.user_id,
        to_text(RATINGS.c.item_id) == state.c.item_id,
        hash_rating(RATINGS.c.rating, RATINGS.c.rated_at) == row_hash,
    )


def _remove_ratings(connection: Connection, changes: sa.FromClause) -> int:
    """Delete and count the pairs that the source no longer has. One with recorded events loses only its rating."""
    is_removed = _is_unmodified(changes, changes.c.old_hash) & changes.c.row_hash.is_(None)
    has_events = sa.exists().where(is_same_pair(EVENTS, RATINGS))
    deleted_count = connection.fetch_scalar(sa.delete(RATINGS).where(is_removed, ~has_events))
    clear_ratings = sa.update(RATINGS).values(rating=None).where(RATINGS.c.rating.is_not(None), is_removed)
    return int(deleted_count + connection.fetch_scalar(clear_ratings))


def _replace_ratings(connection: Connection, incoming: sa.FromClause, changes: sa.FromClause) -> int:
    """Update and count the unmodified rows that the source has changed, even if the new row is older."""
    update = sa.update(RATINGS).where(
        _is_unmodified(changes, changes.c.old_hash),
        to_text(incoming.c.user_id) == changes.c.user_id,
        to_text(incoming.c.item_id) == changes.c.item_id,
        changes.c.row_hash != changes.c.old_hash,
    )
    return int(connection.fetch_scalar(update.values(rating=incoming.c.rating, rated_at=incoming.c.rated_at)))
