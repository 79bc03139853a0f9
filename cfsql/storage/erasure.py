"""Erasing a user permanently: from the tables immediately, and from the file's bytes at the next refresh.

`cf_forgotten` has a hash of each erased id, and `cf_settings` has the time of each erasure.
"""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import Command, create_table, identifier, insert_by_name
from cfsql.errors import ConfigError
from cfsql.expressions import Expr, Query
from cfsql.ids import hash_user_id, parse_id_text, to_text, trim_text
from cfsql.schema import (
    CATALOG,
    DISMISSED,
    EVENTS,
    FORGOTTEN,
    MODELS,
    RATINGS,
    REFRESHES,
    SESSION_COLUMN,
    SETTINGS,
    SOURCED,
    SOURCED_EVENTS,
    declare_events,
)
from cfsql.storage import metadata, model_objects, registry
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.table_rebuild import rebuild_table

log = logging.getLogger("cfsql")

# A time without an offset is read as UTC, so it may be this much later than the true time.
_MAX_UTC_OFFSET = timedelta(hours=14)
# From the first quote or bracket to the last, and the id after "user".
_QUOTED_DATA_PATTERN = r"""['"\[].*['"\]]|\b[Uu]ser -?\d+"""
_UUID_PATTERN = r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_BLOCK_BYTES = 2**18
_HASH_BYTES = 8
_FIXED_TABLES = (RATINGS, EVENTS, DISMISSED, CATALOG, MODELS, REFRESHES, SETTINGS, FORGOTTEN, SOURCED, SOURCED_EVENTS)
_SESSION_TABLES = [declare_events(table.name, sessions=True) for table in (EVENTS, SOURCED_EVENTS)]
# A constant name, so that a table left by a killed process is replaced.
_FILLER_TABLE = "cf__filler"


def erase_user(connection: Connection, user: str) -> int:
    """Delete the rows of `user` from every table, and return the number of ratings deleted."""
    schema = read_schema_info(connection)
    typed_id: Expr = parse_id_text(sa.literal(user), schema.get_id_type("user"))
    user = str(connection.fetch_scalar(sa.select(func.coalesce(to_text(typed_id), user))))
    user_hash = connection.fetch_scalar(sa.select(hash_user_id(sa.literal(user))))
    case_variants = _find_case_variants(connection, user) if schema.text_users else []
    # The user's database compares UUIDs without case, whereas ids here are text.
    if re.fullmatch(_UUID_PATTERN, user) and case_variants and user not in case_variants:
        raise ConfigError(f"The user {user!r} is stored as {case_variants[0]!r}. Give the id in that case.")

    def is_user_row(table: sa.TableClause) -> Expr:
        stored_id: Expr = table.c.user_id
        if schema.text_users:
            # Plain SQL and earlier formats can store an id with whitespace around it.
            return trim_text(stored_id) == user
        return stored_id == typed_id

    with connection.transaction():
        rating_count: int = connection.fetch_scalar(sa.delete(RATINGS).where(is_user_row(RATINGS)))
        if schema.sessions:
            for table in _SESSION_TABLES:
                erase_sessions(connection, sa.select(table).where(is_user_row(table)))
        for table in (EVENTS, SOURCED_EVENTS, DISMISSED):
            connection.execute(sa.delete(table).where(is_user_row(table)))
        connection.execute(sa.delete(SOURCED).where(trim_text(SOURCED.c.user_id) == user))
        connection.execute(sa.delete(FORGOTTEN).where(FORGOTTEN.c.user_hash == user_hash))
        connection.execute(sa.insert(FORGOTTEN).values(user_hash=user_hash))
        metadata.set_setting(connection, metadata.ERASURE_TIME_PREFIX + user_hash, str(registry.get_utc_now()))
        delete_derived_rows(connection)

    if not rating_count:
        log.warning(
            "User %r has no ratings or purchases here, so check the id. Loads will leave out its old rows.", user
        )
    other_variants = [variant for variant in case_variants if variant != user]
    if other_variants:
        log.warning(
            "%r differ from %r only in case, and were kept. Forget them too if they are the same person.",
            other_variants,
            user,
        )
    return rating_count


def erase_sessions(connection: Connection, events: Query) -> None:
    """Delete the anonymous rows of the sessions in `events`, and save those sessions' hashes for later loads."""
    rows = events.subquery()
    session = rows.c[SESSION_COLUMN]
    hashes = sa.select(sa.literal(metadata.FORGOTTEN_SESSION).label("key"), hash_user_id(session).label("value"))
    hashes = hashes.where(session.is_not(None), ~_is_forgotten_session(rows)).distinct()
    with connection.transaction():
        if connection.fetch_scalar(insert_by_name(SETTINGS.name, hashes)) and read_schema_info(connection).sessions:
            for table in _SESSION_TABLES:
                connection.execute(sa.delete(table).where(is_erased_session_row(table)))


def _is_forgotten_session(events: sa.FromClause) -> Expr:
    """Return whether a row is in a session of an erased user. Each distinct id is hashed once."""
    session = events.c[SESSION_COLUMN]
    sessions = sa.select(session).distinct().correlate(None).subquery()
    hashes = sa.select(SETTINGS.c.value).where(SETTINGS.c.key == metadata.FORGOTTEN_SESSION)
    return session.in_(sa.select(sessions).where(hash_user_id(sessions.c[SESSION_COLUMN]).in_(hashes)))


def is_erased_session_row(events: sa.FromClause) -> Expr:
    """Return whether a row is anonymous and in a session of an erased user."""
    return events.c.user_id.is_(None) & _is_forgotten_session(events).is_(True)


def _find_case_variants(connection: Connection, user: str) -> list[str]:
    """Return the user ids in cf_ratings that equal `user` if case is ignored."""
    stored_id = to_text(RATINGS.c.user_id)
    query = sa.select(stored_id).where(func.lower(stored_id) == func.lower(user)).distinct().order_by(stored_id)
    return [variant for (variant,) in connection.fetch_all(query)]


def is_forgotten(user: Expr) -> Expr:
    """Return whether the column `user` has an erased id. Hashing is slow, so each distinct id is hashed once."""
    users = sa.select(user.label("user_id")).distinct().correlate(None).subquery()
    erased_hashes = sa.select(FORGOTTEN.c.user_hash)
    matches_exactly = hash_user_id(users.c.user_id).in_(erased_hashes)
    matches_trimmed = hash_user_id(trim_text(users.c.user_id)).in_(erased_hashes)
    return user.in_(sa.select(users).where(matches_exactly | matches_trimmed))


def is_erased_row(user: Expr, time: Expr) -> Expr:
    """Return whether a row belongs to an erased `user`, unless its `time` is certainly after the erasure."""
    erased_at = (
        sa.select(sa.cast(func.trim(SETTINGS.c.value, '"'), sa.DateTime))
        .where(SETTINGS.c.key == func.concat(metadata.ERASURE_TIME_PREFIX, hash_user_id(user)))
        .correlate_except(SETTINGS)
        .scalar_subquery()
    )
    is_after_erasure = func.epoch(time) - _MAX_UTC_OFFSET.total_seconds() > func.epoch(erased_at)
    is_past = time < registry.get_utc_now() + _MAX_UTC_OFFSET
    return is_forgotten(user).is_(True) & (is_after_erasure & is_past).is_not(True)


def delete_derived_rows(connection: Connection) -> None:
    """Remove erased users from the refresh log and, unless they have new ratings, from every model's tables."""
    if not connection.count_rows(FORGOTTEN):
        return
    redaction = sa.update(REFRESHES).values(error=redact_error(REFRESHES.c.error))
    connection.execute(redaction.where(REFRESHES.c.error != ""))
    for record, _ in model_objects.list_built_models(connection):
        changed_row_count = 0
        for table, axes in model_objects.list_id_columns(connection, record):
            for column_name, axis in axes.items():
                if axis == "user":
                    changed_row_count += _erase_from_column(connection, table, column_name)
        if changed_row_count:
            # The tables no longer match any state of the ratings, so the next refresh must rebuild.
            registry.update_record(connection, record.name, built=replace(record.require_build(), ratings=None))


def _erase_from_column(connection: Connection, table: sa.TableClause, column_name: str) -> int:
    """Delete the rows with an erased user in `column_name`, or only clear `because`. Return their number."""
    column = table.c[column_name]
    is_erased = is_forgotten(column) & column.not_in(sa.select(RATINGS.c.user_id))
    statement = sa.update(table).values(because=None) if column_name == "because" else sa.delete(table)
    return int(connection.fetch_scalar(statement.where(is_erased)))


def redact_error(error: Expr) -> Expr:
    """Return `error` for the refresh log. Once any user is erased, quoted data is removed, as it might be theirs."""
    needs_redaction = func.regexp_matches(error, "^(Data|Query)Error") & sa.select(FORGOTTEN).exists()
    return sa.case((needs_redaction, func.regexp_replace(error, _QUOTED_DATA_PATTERN, "...", "gs")), else_=error)


def get_erasure_state(connection: Connection) -> str | None:
    """Return a value that changes with each erasure, or None if there has been none."""
    user_count = connection.count_rows(FORGOTTEN)
    if not user_count:
        return None
    is_erasure_time = func.starts_with(SETTINGS.c.key, metadata.ERASURE_TIME_PREFIX)
    latest_time = connection.fetch_scalar(sa.select(func.max(SETTINGS.c.value)).where(is_erasure_time))
    state = f"{user_count} {latest_time}"
    # A load can erase more sessions of a user who was erased earlier.
    session_count = connection.count_rows(
        sa.select(SETTINGS).where(SETTINGS.c.key == metadata.FORGOTTEN_SESSION).subquery()
    )
    return f"{state} {session_count}" if session_count else state


def overwrite_free_blocks(connection: Connection) -> None:
    """Rewrite each of cfsql's tables and then fill the free blocks, because DuckDB leaves deleted values in both."""
    _rewrite_tables(connection)
    filler = identifier(_FILLER_TABLE)
    connection.execute(Command("DROP TABLE IF EXISTS {}", filler))
    connection.execute("CHECKPOINT")

    sizes = func.pragma_database_size().table_valued("database_name", "free_blocks")
    is_this_database = sizes.c.database_name == func.current_database()
    free_block_count = connection.fetch_scalar(sa.select(sizes.c.free_blocks).where(is_this_database))
    row_numbers = func.range(free_block_count * _BLOCK_BYTES // _HASH_BYTES)
    connection.execute(create_table(_FILLER_TABLE, sa.select(func.hash(sa.column("range"))).select_from(row_numbers)))

    # Metadata blocks have unused space too, which contains old minimums and maximums.
    metadata_block_count = connection.count_rows(func.pragma_metadata_info().table_valued())
    connection.execute(Command("COMMENT ON TABLE {} IS {}", filler, "-" * metadata_block_count * _BLOCK_BYTES))
    connection.execute("CHECKPOINT")
    connection.execute(Command("DROP TABLE {}", filler))
    connection.execute("CHECKPOINT")


def _rewrite_tables(connection: Connection) -> None:
    with connection.transaction():
        table_names = [table.name for table in _FIXED_TABLES]
        for model_name in registry.list_records(connection):
            table_names += model_objects.list_model_tables(connection, model_name)
        for table_name in table_names:
            all_rows = sa.select(sa.text("*")).select_from(sa.table(table_name))
            with rebuild_table(connection, table_name, {}) as new_table:
                connection.execute(insert_by_name(new_table.name, all_rows))
