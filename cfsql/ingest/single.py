"""Change one rating, one event, one pair or one user."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert as upsert

from cfsql.config.event_types import ORDER_CANCELLING_TYPES, PURCHASE, find_event_type
from cfsql.errors import ConfigError, DataError
from cfsql.expressions import ONE, Expr
from cfsql.ids import MAX_ID_LENGTH, NULL_MARKERS, Id, format_id, parse_id_text, parse_ids
from cfsql.ingest import checking, events, ratings
from cfsql.queries import cell_parsing
from cfsql.queries.catalog import get_catalog_id
from cfsql.queries.event_amounts import get_event_type, get_line_quantity
from cfsql.queries.event_rows import is_same_event, select_event_rows, supersedes_rating
from cfsql.queries.timestamps import is_same_order_time
from cfsql.schema import CATALOG, EVENTS, RATINGS, SESSION_COLUMN, SchemaInfo
from cfsql.storage import defaults, erasure, metadata, registry
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.known_ids import find_unknown_items, warn_of_unknown_items
from cfsql.validation import format_value, parse_timestamp

log = logging.getLogger("cfsql")


class _Event(NamedTuple):
    name: Expr
    quantity: Expr
    has_time: bool


def rate_item(connection: Connection, user: object, item: object, rating: float | None = None) -> None:
    """Store `rating` at the current time. With None, store a purchase, which does not replace a stored rating."""
    if rating is not None:
        rating = _validate_number("rating", rating)
        if scale := metadata.get_scale(connection):
            low, high = scale
            if not low <= rating <= high:
                raise ratings.make_scale_error(user, item, rating, scale)
    id_texts = {"user_id": _validate_id(user), "item_id": _validate_id(item)}
    _store_row(connection, id_texts, rating=rating, time=registry.get_utc_now(), event=None)


def record_event(
    connection: Connection,
    user: object,
    item: object,
    event: str,
    *,
    quantity: float | None,
    order: object,
    session: object,
    at: object,
) -> None:
    """Store one `event` at the time `at`, or now. A repeated call for the same line of an `order` has no effect."""
    if user is None and order is None and session is None:
        raise DataError("An event needs a user, a session, or for a guest, an order. Give one of them.")
    if user is None and session is not None and _takes_sessions_as_users(connection):
        user = session
        session = None
    if not (isinstance(event, str) and event.strip()):
        raise DataError(
            f"event={format_value(event)} is not a kind of event. Give a name such as 'view' or 'purchase'."
        )
    ids = {"user_id": user, "item_id": _validate_id(item), "order_id": order, SESSION_COLUMN: session}
    id_texts = {key: _validate_id(value) for key, value in ids.items() if value is not None}
    name = cell_parsing.parse_event_name(sa.literal(event))
    amount: Expr = sa.literal(1.0 if quantity is None else _validate_number("quantity", quantity))
    if order is not None:
        line_quantity = get_line_quantity(name, amount, sa.literal(quantity is not None), sa.true())
        amount = sa.literal(connection.fetch_scalar(sa.select(line_quantity)))
    time = registry.get_utc_now() if at is None else parse_timestamp("at", at)
    _store_row(connection, id_texts, rating=None, time=time, event=_Event(name, amount, has_time=at is not None))
    event_name = event.strip().lower()
    if find_event_type(event_name) is None:
        _warn_of_unknown_event(event_name)


def _takes_sessions_as_users(connection: Connection) -> bool:
    """Return whether every session so far was loaded as a user, so that a recorded event must join those rows."""
    return (
        bool(metadata.get_setting(connection, metadata.USERS_ARE_SESSIONS))
        and not read_schema_info(connection).sessions
    )


@lru_cache(maxsize=256)
def _warn_of_unknown_event(event: str) -> None:
    """Log a warning, which the cache limits to one for each `event`."""
    log.warning("The event %r has no usual name, so by default it counts as the weakest.", event)


def _store_row(
    connection: Connection, id_texts: dict[str, str], rating: float | None, time: datetime, event: _Event | None
) -> None:
    schema = read_schema_info(connection)
    text_ids = {key.removesuffix("_id"): value for key, value in id_texts.items() if not parse_ids([value], "integers")}
    ratings.refuse_type_change(connection, text_ids)
    if SESSION_COLUMN in id_texts and not schema.sessions:
        text_ids["session"] = id_texts[SESSION_COLUMN]
    elif schema.sessions:
        text_ids.pop("session", None)
    unknown_items = _find_unknown_item(connection, schema, id_texts["item_id"])
    with connection.transaction():
        if text_ids:
            ratings.widen_id_types(connection, dict.fromkeys(text_ids, "text"))
            schema = read_schema_info(connection)
        id_types = {"user_id": schema.get_id_type("user"), "item_id": schema.get_id_type("item")}
        ids = {key: parse_ids([value], id_types.get(key, "text"))[0] for key, value in id_texts.items()}
        pair = {key: ids.get(key) for key in ("user_id", "item_id")}
        if rating is None and not _store_event(connection, pair, ids, time, event):
            return
        if "user_id" in ids:
            _upsert_rating(connection, pair, rating, time)
        defaults.define_default_models(connection, defaults.MODELS_WITHOUT_SCAN)
    warn_of_unknown_items(connection, schema, "The stored row", unknown_items)


def _upsert_rating(connection: Connection, pair: Mapping[str, Id | None], rating: float | None, time: datetime) -> None:
    """Store `pair` in cf_ratings. A `rating` always replaces the stored row, and a purchase only an older purchase."""
    values = {"rating": rating, "rated_at": time}
    condition = None
    if rating is None:
        condition = supersedes_rating(sa.table("excluded", *map(sa.column, values)), RATINGS)
    statement = upsert(RATINGS).values(**pair, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=list(pair), set_=values, where=condition))


def _find_unknown_item(connection: Connection, schema: SchemaInfo, item: str) -> list[str]:
    """Return `item` in a list if there is a catalogue, and neither that nor any history has it."""
    is_in_catalog = sa.exists().where(
        get_catalog_id(schema) == parse_id_text(sa.literal(item), schema.get_id_type("item"))
    )
    if not connection.has_rows(CATALOG) or connection.fetch_scalar(sa.select(is_in_catalog)):
        return []
    return find_unknown_items(connection, schema, [item], has_events=True)


def _store_event(
    connection: Connection, pair: Mapping[str, Id | None], ids: Mapping[str, Id], time: datetime, event: _Event | None
) -> bool:
    """Store one line, with any order and session in `ids`, where the store needs it. Return False for a retry."""
    order = ids.get("order_id")
    stored_row = sa.select(RATINGS).where(*(RATINGS.c[key] == value for key, value in pair.items()))
    stored_lines = sa.select(EVENTS).where(*(EVENTS.c[key] == value for key, value in pair.items()))
    if not connection.has_rows(stored_lines.subquery()):
        events.insert_events(connection, select_event_rows(stored_row.where(RATINGS.c.rating.is_(None)).subquery()))
    if event is None and not connection.has_rows(EVENTS):
        return True  # a first purchase, in a store with no history, is fully represented by its pair
    event = event or _Event(sa.literal(PURCHASE), ONE, has_time=False)
    values = {key: sa.literal(value) for key, value in {**pair, "happened_at": time, "order_id": order}.items()}
    columns: dict[str, Expr] = {**values, "event": event.name, "quantity": event.quantity}
    if SESSION_COLUMN in ids:
        columns[SESSION_COLUMN] = sa.literal(str(ids[SESSION_COLUMN]))
    untyped_line = sa.select(*(value.label(key) for key, value in columns.items())).subquery()
    line = events.cast_to_stored_types(connection, untyped_line)
    if order is not None:
        if connection.has_rows(stored_lines.where(_is_retry(line, event.has_time)).subquery()):
            return False
        events.delete_corrected(connection, line, line)
    events.insert_events(connection, sa.select(line))
    return True


def _is_retry(line: sa.FromClause, has_time: bool) -> Expr:
    """Return whether a row of cf_events is this `line`. Without `has_time`, each attempt has a different time."""
    if has_time:
        return is_same_event(EVENTS, line)
    is_recent = is_same_order_time(sa.func.epoch_us(EVENTS.c.happened_at), sa.func.epoch_us(line.c.happened_at))
    is_order_line = get_event_type(line.c.event).in_([PURCHASE, *ORDER_CANCELLING_TYPES])
    return is_same_event(EVENTS, line, ignore="happened_at") & is_order_line & (is_recent | line.c.user_id.is_not(None))


def unrate_item(connection: Connection, user: object, item: object) -> bool:
    """Delete one pair with its events, and return whether cf_ratings had it."""
    schema = read_schema_info(connection)
    user_id = parse_id_text(sa.literal(_validate_id(user, allow_null_marker=True)), schema.get_id_type("user"))
    item_id = parse_id_text(sa.literal(_validate_id(item, allow_null_marker=True)), schema.get_id_type("item"))
    with connection.transaction():
        delete_rating = sa.delete(RATINGS).where(RATINGS.c.user_id == user_id, RATINGS.c.item_id == item_id)
        deleted_count = connection.fetch_scalar(delete_rating)
        connection.execute(sa.delete(EVENTS).where(EVENTS.c.user_id == user_id, EVENTS.c.item_id == item_id))
    if not deleted_count:
        log.warning(
            "User %s has no rating or purchase of item %s, so nothing was removed.",
            format_value(user),
            format_value(item),
        )
    return bool(deleted_count)


def forget_user(connection: Connection, user: object) -> int:
    return erasure.erase_user(connection, _validate_id(user, allow_null_marker=True))


def _validate_number(name: str, value: Any) -> float:
    with suppress(OverflowError, ValueError):
        if isinstance(value, Real | Decimal) and abs(float(value)) <= checking.MAX_MAGNITUDE:
            return float(value)
    raise DataError(
        f"The {name} {format_value(value)} is not a finite number. Give one, or leave it out for one purchase."
    )


def _validate_id(value: object, *, allow_null_marker: bool = False) -> str:
    """Return `value` as the text of an id, or raise if it cannot be stored."""
    with suppress(ConfigError):
        id_text = format_id(value)
        if id_text in NULL_MARKERS and not allow_null_marker:
            raise DataError(
                f"{format_value(value)} stands for a missing value, so it cannot be an id. Give the real id."
            )
        if id_text and len(id_text) <= MAX_ID_LENGTH and not re.search("[\n\0]", id_text):
            return id_text
    raise DataError(
        f"{format_value(value)} cannot be an id. Give an integer, or one line of up to {MAX_ID_LENGTH:,} characters."
    )
