"""Change cf_ratings in bulk: load ratings, enforce the scale, and widen id columns to text."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Unpack

import sqlalchemy as sa

from cfsql.dialects.duckdb import DuckType, insert_by_name
from cfsql.errors import DataError
from cfsql.expressions import is_same_pair
from cfsql.ids import IdType, to_text
from cfsql.ingest import checking, events, load_notes, staging
from cfsql.ingest.catalog import ITEM_NAME, RATING_COLUMNS
from cfsql.ingest.options import LoadOptions, RatingOptions
from cfsql.ingest.report import LoadReport, Skip
from cfsql.ingest.staging import StagedRatings
from cfsql.ingest.table import make_column_names
from cfsql.queries.event_rows import supersedes_rating
from cfsql.schema import DISMISSED, EVENTS, FORGOTTEN, NAMES, RATINGS, SETTINGS, SOURCED_EVENTS, has_sessions
from cfsql.storage import defaults, erasure, metadata, model_objects
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.known_ids import describe_titles
from cfsql.storage.table_rebuild import rebuild_table
from cfsql.validation import format_value

# From this many rows, a first load adds the primary key after the insert, if it has this much memory for each row.
MIN_ROWS_FOR_DEFERRED_KEY = 500_000
_KEY_BYTES_PER_ROW = 200
_ID_COLUMNS = ("user_id", "item_id")


def load_ratings(connection: Connection, source: Any, **options: Unpack[RatingOptions]) -> LoadReport:
    """Add or update the ratings and events of `source` in one transaction."""
    load_options = LoadOptions.parse("ratings", options)
    schema = read_schema_info(connection)
    scale = load_options.scale or metadata.get_scale(connection)
    store_options = dataclasses.replace(load_options, scale=scale, has_stored_sessions=schema.sessions)
    with ExitStack() as stack:
        staged = staging.stage_ratings(connection, stack, source, store_options, schema.names)
        checking.require_rows(staged.report, staged.count + staged.report.guests)
        with connection.transaction():
            staged = exclude_erased_users(connection, staged)
            notes = staged.report.notes + widen_id_types(connection, staged.id_types)
            event_counts = events.EventCounts()
            if staged.lines is not None:
                event_counts = events.add_events(
                    connection, staged.lines, is_implicit=staged.is_implicit, pair_count=staged.count
                )
            added_count, updated_count = store_ratings(connection, staged.rows, load_options.scale)
            save_column_names(connection, staged)
            defaults.define_default_models(connection)
    if added_count:
        notes += load_notes.describe_case_variants(connection)
    notes += load_notes.describe_catalog_leak(connection, staged.report.columns)
    return dataclasses.replace(
        staged.report,
        added=added_count,
        updated=updated_count,
        unchanged=staged.count - added_count - updated_count,
        events=event_counts.added,
        corrected=event_counts.corrected,
        notes=notes,
    )


def save_column_names(connection: Connection, staged: StagedRatings) -> None:
    """Save the names of the loaded columns, by which a catalogue finds its id and is recognised as order lines."""
    names = staged.report.columns
    metadata.set_setting(connection, ITEM_NAME, names["item"])
    first_table = staged.columns[0]
    has_header = names["item"] not in make_column_names(len(first_table["names"]))
    metadata.set_setting(connection, RATING_COLUMNS, names if has_header else None)
    if staged.users_are_sessions:
        metadata.set_setting(connection, metadata.USERS_ARE_SESSIONS, True)


def exclude_erased_users(connection: Connection, staged: StagedRatings) -> StagedRatings:
    """Return `staged` without the old rows of erased users. The report counts those rows, but quotes none.

    If those rows show more sessions of these users, the sessions are erased from the store too, so call this in
    the transaction that stores the other rows.
    """
    if not connection.count_rows(FORGOTTEN):
        return staged
    rows = _exclude_erased_rows(staged.rows, "rated_at")
    lines = staged.lines
    anonymous_count = 0
    if lines is not None and has_sessions(lines):
        erasure.erase_sessions(
            connection, sa.select(lines).where(erasure.is_erased_row(lines.c.user_id, lines.c.happened_at))
        )
        is_erased = erasure.is_erased_session_row(lines)
        anonymous_count = connection.count_rows(sa.select(lines).where(is_erased).subquery())
        lines = sa.select(lines).where(~is_erased).subquery()
    if lines is not None:
        lines = _exclude_erased_rows(lines, "happened_at")
    row_count = connection.count_rows(rows)
    report = staged.report
    if erased_count := staged.count - row_count + anonymous_count:
        skips = [*report.skips, Skip("the user was forgotten", erased_count, [])]
        report = dataclasses.replace(
            report, guests=report.guests - anonymous_count, skipped=report.skipped + erased_count, skips=skips
        )
    return dataclasses.replace(staged, rows=rows, count=row_count, report=report, lines=lines)


def _exclude_erased_rows(rows: sa.FromClause, time_column: str) -> sa.FromClause:
    return sa.select(rows).where(~erasure.is_erased_row(rows.c.user_id, rows.c[time_column])).subquery()


def store_ratings(
    connection: Connection, rows: sa.FromClause, scale: tuple[float, float] | None = None
) -> tuple[int, int]:
    """Merge `rows`, which have each pair once, into cf_ratings, and return the numbers added and updated.

    The ratings must be within `scale`, which is then saved, or else within any saved scale.
    """
    if scale is None and (saved_scale := metadata.get_scale(connection)) is not None:
        _require_within_scale(connection, rows, saved_scale)
    counts = _merge_ratings(connection, rows)
    declare_scale(connection, scale)
    return counts


def declare_scale(connection: Connection, scale: tuple[float, float] | None) -> None:
    """Save a new `scale`, or raise if a stored rating is outside it."""
    if scale is not None and scale != metadata.get_scale(connection):
        _require_within_scale(connection, RATINGS, scale)
        metadata.set_setting(connection, "scale", list(scale))


def _require_within_scale(connection: Connection, rows: sa.FromClause, scale: tuple[float, float]) -> None:
    query = sa.select(rows.c.user_id, rows.c.item_id, rows.c.rating).where(~rows.c.rating.between(*scale))
    if invalid_rows := connection.fetch_all(query.limit(1)):
        user, item, rating = invalid_rows[0]
        raise make_scale_error(user, item, rating, scale)


def make_scale_error(user: object, item: object, rating: float, scale: tuple[float, float]) -> DataError:
    low, high = scale
    return DataError(
        f"The rating {rating:g} by user {format_value(user)} of item {format_value(item)} is outside the scale of "
        f"{low:g} to {high:g}. Correct it, or declare a wider scale= in a load."
    )


def _merge_ratings(connection: Connection, rows: sa.FromClause) -> tuple[int, int]:
    types = connection.get_column_types(RATINGS)
    ids = [sa.cast(rows.c[name], DuckType(types[name])).label(name) for name in _ID_COLUMNS]
    incoming = sa.select(*ids, rows.c.rating, rows.c.rated_at).subquery()
    # Sorted rows build the primary key faster, and let a lookup skip most of the table.
    new_rows = sa.select(incoming).order_by(incoming.c.user_id, incoming.c.item_id)
    if connection.has_rows(RATINGS):
        updated_count = _update_ratings(connection, incoming)
        new_rows = new_rows.where(~sa.exists().where(is_same_pair(RATINGS, incoming)))
        return connection.fetch_scalar(insert_by_name(RATINGS.name, new_rows)), updated_count
    if MIN_ROWS_FOR_DEFERRED_KEY <= connection.count_rows(rows) <= connection.memory.get_limit() // _KEY_BYTES_PER_ROW:
        # A key that is added afterwards is built once, not once for the insert and again for the commit.
        # Part of that work is outside the memory limit, so it needs spare memory.
        with rebuild_table(connection, RATINGS.name, {}, key_last=True) as table:
            return connection.fetch_scalar(insert_by_name(table.name, new_rows)), 0
    return connection.fetch_scalar(insert_by_name(RATINGS.name, new_rows)), 0


def _update_ratings(connection: Connection, incoming: sa.FromClause) -> int:
    time = sa.func.coalesce(incoming.c.rated_at, RATINGS.c.rated_at)
    is_changed = RATINGS.c.rating.is_distinct_from(incoming.c.rating) | RATINGS.c.rated_at.is_distinct_from(time)
    update = sa.update(RATINGS).where(is_same_pair(RATINGS, incoming), supersedes_rating(incoming, RATINGS), is_changed)
    return int(connection.fetch_scalar(update.values(rating=incoming.c.rating, rated_at=time)))


def refuse_type_change(connection: Connection, text_ids: Mapping[str, str]) -> None:
    """Raise if one of `text_ids`, which are keyed by axis, would turn a column of stored integers into text."""
    for axis, value in text_ids.items():
        name = f"{axis}_id"
        for table in (RATINGS, EVENTS, DISMISSED):
            if name not in table.c or connection.get_column_types(table)[name] == "VARCHAR":
                continue
            if connection.has_rows(sa.select(table).where(table.c[name].is_not(None)).subquery()):
                titles = describe_titles(connection, read_schema_info(connection), [value]) if axis == "item" else ""
                raise DataError(
                    f"The {axis} {format_value(value)} is not an integer, and the stored {axis} ids are.{titles} "
                    "Check the id. If it is right, load a row that has it, which changes every such id to text."
                )


def widen_id_types(connection: Connection, id_types: Mapping[str, IdType]) -> list[str]:
    """Convert the stored id columns to text on each axis whose incoming `id_types` are text, and return notes.

    The first ids of sessions add their column.
    """
    is_changed = "session" in id_types and events.add_session_column(connection)
    for axis in ("user", "item"):
        if id_types.get(axis) == "names" and axis not in read_schema_info(connection).names:
            connection.execute(sa.insert(SETTINGS).values(key=NAMES, value=axis))
            is_changed = True
    text_columns = [f"{axis}_id" for axis, id_type in id_types.items() if id_type != "integers"]
    notes: dict[str, str] = {}
    for table in (RATINGS, EVENTS, SOURCED_EVENTS, DISMISSED):
        names = [name for name in text_columns if connection.get_column_types(table).get(name, "VARCHAR") != "VARCHAR"]
        if not names:
            continue
        is_changed = True
        if _convert_to_text(connection, table, names):
            notes |= {name: f"{name} is now text, because not every id is a plain integer." for name in names}
    if is_changed:
        model_objects.reinstall_objects(connection)
    return list(notes.values())


def _convert_to_text(connection: Connection, table: sa.TableClause, names: list[str]) -> int:
    """Rebuild `table` with the columns `names` as text, as a key cannot be altered. Return its row count."""
    sort_keys = [to_text(sa.column(name)) if name in names else sa.column(name) for name in _ID_COLUMNS]
    rows = sa.select(sa.text("*")).select_from(table).order_by(*sort_keys)
    with rebuild_table(connection, table.name, dict.fromkeys(names, "VARCHAR")) as new_table:
        return int(connection.fetch_scalar(insert_by_name(new_table.name, rows)))
