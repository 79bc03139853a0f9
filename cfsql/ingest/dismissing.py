"""Change cf_dismissed: the items that no model may recommend to a user."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Unpack

import sqlalchemy as sa

from cfsql.dialects.duckdb import insert_by_name
from cfsql.errors import ConfigError
from cfsql.expressions import is_same_pair
from cfsql.ids import parse_id_text
from cfsql.ingest import ratings, staging
from cfsql.ingest.options import PairOptions
from cfsql.schema import DISMISSED, FORGOTTEN, RATINGS
from cfsql.storage import model_objects, registry
from cfsql.storage.connection import Connection
from cfsql.storage.erasure import is_forgotten
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.known_ids import select_unknown_items, warn_of_unknown_items
from cfsql.validation import is_scalar, parse_duration, parse_timestamp, to_list

log = logging.getLogger("cfsql")


def dismiss_pairs(connection: Connection, pairs: Any, until: object, **options: Unpack[PairOptions]) -> int:
    """Dismiss `pairs` until a time or for a duration, replacing any earlier dismissal. Return the number of pairs."""
    expiry = _parse_expiry(until)
    if isinstance(pairs, Mapping):
        pairs = [(user, item) for user, items in pairs.items() for item in to_list(items)]
    elif isinstance(pairs, tuple | list) and pairs and is_scalar(pairs[0]):
        raise ConfigError(
            "Pairs go in one list, as in dismiss([(user, item), ...]), or in a dict, as in {user: items}."
        )
    elif {"user_id", "item_id"} <= set(getattr(pairs, "columns", ())) and not options:
        pairs = pairs[["user_id", "item_id"]]  # as from recommend(), whose catalogue columns may have any name
    if not isinstance(pairs, str) and hasattr(pairs, "__len__") and not len(pairs):
        return 0
    with connection.register_arrow(staging.read_pairs(connection, pairs, **options)) as text_pairs:
        text_ids = _find_text_ids(connection, text_pairs)
        ratings.refuse_type_change(connection, text_ids)
        _warn_of_unknown_ids(connection, text_pairs)
        with connection.transaction():
            ratings.widen_id_types(connection, dict.fromkeys(text_ids, "text"))
            return _store_dismissals(connection, text_pairs, expiry)


def _parse_expiry(until: object) -> datetime | None:
    if until is None:
        return None
    if isinstance(until, timedelta) or (isinstance(until, str) and re.fullmatch(r"[\d.]+ ?[A-Za-z]+", until.strip())):
        return registry.get_utc_now() + parse_duration("until", until)
    return parse_timestamp("until", until)


def _find_text_ids(connection: Connection, text_pairs: sa.FromClause) -> dict[str, str]:
    """Return an id that is not an integer, for each axis that has one."""
    text_ids = {}
    for axis in ("user", "item"):
        column = text_pairs.c[f"{axis}_id"]
        text_id = connection.fetch_scalar(sa.select(column).where(parse_id_text(column, "integers").is_(None)).limit(1))
        if text_id is not None:
            text_ids[axis] = text_id
    return text_ids


def _warn_of_unknown_ids(connection: Connection, text_pairs: sa.FromClause) -> None:
    schema = read_schema_info(connection)
    items = sa.select(text_pairs.c.item_id.label("given_id")).distinct().subquery()
    unknown_items = [item for (item,) in connection.fetch_all(select_unknown_items(schema, items, has_events=True))]
    warn_of_unknown_items(connection, schema, "The dismissal", unknown_items)
    users = sa.select(text_pairs.c.user_id).distinct().subquery()
    is_known = sa.exists().where(RATINGS.c.user_id == parse_id_text(users.c.user_id, schema.get_id_type("user")))
    if unknown_count := connection.count_rows(sa.select(users).where(~is_known).subquery()):
        log.warning("The dismissal names %d users who have no ratings or purchases. Check the ids.", unknown_count)


def _store_dismissals(connection: Connection, text_pairs: sa.FromClause, expiry: datetime | None) -> int:
    schema = read_schema_info(connection)
    query = sa.select(
        parse_id_text(text_pairs.c.user_id, schema.get_id_type("user")).label("user_id"),
        parse_id_text(text_pairs.c.item_id, schema.get_id_type("item")).label("item_id"),
        sa.cast(expiry, sa.DateTime).label("until"),
    )
    with connection.create_temp_table(query.distinct()) as rows:
        if connection.count_rows(FORGOTTEN):  # an old mailing list may still have erased users
            is_erased = is_forgotten(rows.c.user_id) & rows.c.user_id.not_in(sa.select(RATINGS.c.user_id))
            connection.execute(sa.delete(rows).where(is_erased))
        is_expired = DISMISSED.c.until <= registry.get_utc_now()
        is_replaced = sa.exists().where(is_same_pair(rows, DISMISSED))
        connection.execute(sa.delete(DISMISSED).where(is_expired | is_replaced))
        if expiry is None or expiry > registry.get_utc_now():
            connection.execute(insert_by_name(DISMISSED.name, sa.select(rows).order_by(rows.c.user_id, rows.c.item_id)))
        model_objects.enable_dismissals(connection)
        return connection.count_rows(rows)
