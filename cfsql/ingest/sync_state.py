"""What the store remembers of the last read of a saved source.

cf_sourced has a hash for each pair or item, cf_sourced_events has the event rows, and a setting has a fingerprint.
"""

from __future__ import annotations

import json

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import DuckType
from cfsql.expressions import Expr, Query
from cfsql.ids import to_text
from cfsql.schema import SOURCED
from cfsql.storage import metadata
from cfsql.storage.connection import Connection

# cf_sourced stores the catalogue's rows under this user id, which no rating can have.
_CATALOG_USER_ID = ""
# The setting with the columns that the catalogue's source had when it was last read.
ITEM_COLUMNS = "sourced_item_columns"


def has_kind(kind: str) -> Expr:
    """Return whether a row of cf_sourced belongs to the source of `kind`."""
    if kind == "items":
        return SOURCED.c.user_id == _CATALOG_USER_ID
    return SOURCED.c.user_id != _CATALOG_USER_ID


def get_fingerprint(connection: Connection, kind: str) -> str | None:
    """Return the fingerprint of the last applied read, or None if the source was saved after that read."""
    fingerprint: str | None = metadata.get_setting(connection, f"sourced_{kind}")
    return fingerprint


def set_fingerprint(connection: Connection, kind: str, fingerprint: str | None) -> None:
    metadata.set_setting(connection, f"sourced_{kind}", fingerprint)


def clear_fingerprint(connection: Connection, kind: str) -> None:
    """Make the next read of the source of `kind` count as its first."""
    set_fingerprint(connection, kind, None)
    if kind == "items":
        metadata.set_setting(connection, ITEM_COLUMNS, None)


def get_state_columns(connection: Connection, kind: str, rows: sa.FromClause) -> dict[str, Expr]:
    """Return the `user_id`, `item_id` and `row_hash` that cf_sourced stores for each of the `rows`."""
    item_id = to_text(rows.c.item_id)
    if kind == "ratings":
        row_hash = hash_rating(rows.c.rating, rows.c.rated_at)
        return {"user_id": to_text(rows.c.user_id), "item_id": item_id, "row_hash": row_hash}
    # The hash includes the column types, so a change of columns changes every row.
    cells = func.list_value(json.dumps(connection.get_column_types(rows)), *map(to_text, rows.c))
    digest = func.left(func.md5(to_text(func.to_json(cells))), 15)
    row_hash = sa.cast(func.concat("0x", digest), sa.BigInteger)
    return {"user_id": sa.literal(_CATALOG_USER_ID), "item_id": item_id, "row_hash": row_hash}


def hash_rating(rating: Expr, time: Expr) -> Expr:
    """Return the XOR of the bits of `rating` and `time`. DuckDB's hash may change between versions, and MD5 is slow."""
    bits = sa.cast(sa.cast(rating, DuckType("BIT")), sa.BigInteger)
    return func.xor(func.coalesce(bits, -1), func.coalesce(func.epoch_us(time), 1))


def select_changes(connection: Connection, kind: str, rows: sa.FromClause, *, is_first_read: bool) -> Query:
    """Select `user_id`, `item_id`, `row_hash` and `old_hash` where `rows` differ from cf_sourced.

    A new row has no `old_hash`, and a removed row has no `row_hash`. The first read selects every row, which restores
    those that were deleted directly.
    """
    state_columns = get_state_columns(connection, kind, rows)
    new = sa.select(*(value.label(name) for name, value in state_columns.items())).subquery()
    old = sa.select(SOURCED).where(has_kind(kind)).subquery()
    is_same_key = (new.c.user_id == old.c.user_id) & (new.c.item_id == old.c.item_id)
    query = sa.select(
        func.coalesce(new.c.user_id, old.c.user_id).label("user_id"),
        func.coalesce(new.c.item_id, old.c.item_id).label("item_id"),
        new.c.row_hash,
        old.c.row_hash.label("old_hash"),
    ).select_from(new.join(old, is_same_key, full=True))
    if is_first_read:
        return query
    return query.where(new.c.row_hash.is_distinct_from(old.c.row_hash))


def record_changes(connection: Connection, changes: sa.FromClause) -> None:
    """Apply the result of `select_changes` to cf_sourced."""
    is_changed = (SOURCED.c.user_id == changes.c.user_id) & (SOURCED.c.item_id == changes.c.item_id)
    connection.execute(sa.delete(SOURCED).where(is_changed))
    names = tuple(SOURCED.c.keys())
    current_rows = sa.select(*changes.c[names]).where(changes.c.row_hash.is_not(None))
    connection.execute(sa.insert(SOURCED).from_select(names, current_rows))
