"""Logging the ids in a call that the store does not know, as they are most likely a typo or a title."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import lru_cache

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import to_sql
from cfsql.expressions import Query
from cfsql.ids import parse_id_text, to_text
from cfsql.queries.catalog import get_catalog_id
from cfsql.schema import CATALOG, EVENTS, RATINGS, SchemaInfo
from cfsql.storage.connection import Connection
from cfsql.validation import format_value

log = logging.getLogger("cfsql")

MAX_LOGGED_IDS = 10


def select_unknown_items(schema: SchemaInfo, requested_ids: sa.FromClause, has_events: bool) -> Query:
    """Select the `given_id` texts that are neither in the catalogue nor in any user's or guest's history."""
    id_text = requested_ids.c.given_id
    item = parse_id_text(id_text, schema.get_id_type("item"))
    known_columns = [get_catalog_id(schema), RATINGS.c.item_id]
    if has_events:
        known_columns.append(EVENTS.c.item_id)
    is_known = sa.or_(*(sa.exists().where(column == item) for column in known_columns))
    return sa.select(id_text).where(~is_known).distinct().order_by(id_text).limit(MAX_LOGGED_IDS)


@lru_cache(maxsize=32)
def _get_unknown_items_sql(schema: SchemaInfo, has_events: bool) -> str:
    ids = func.unnest(sa.cast(sa.literal_column("$1"), sa.ARRAY(sa.String)))
    requested_ids = sa.select(ids.label("given_id")).subquery("requested_ids")
    return to_sql(select_unknown_items(schema, requested_ids, has_events))


def find_unknown_items(connection: Connection, schema: SchemaInfo, items: Sequence[str], has_events: bool) -> list[str]:
    return [item for (item,) in connection.fetch_all(_get_unknown_items_sql(schema, has_events), [list(items)])]


def describe_titles(connection: Connection, schema: SchemaInfo, items: Sequence[str]) -> str:
    """Return a sentence for each of `items` that is an item's title, with that item's id."""
    if not schema.titles:
        return ""
    title = to_text(CATALOG.c.title)
    query = sa.select(title, func.min(CATALOG.c.item_id)).where(func.lower(title).in_([item.lower() for item in items]))
    matches = connection.fetch_all(query.group_by(title).order_by(title))
    return "".join(
        f" {format_value(title)} is a title; its item's id is {format_value(item)}." for title, item in matches
    )


def warn_of_unknown_items(
    connection: Connection, schema: SchemaInfo, argument: str, unknown_items: Sequence[str]
) -> None:
    if not unknown_items:
        return
    advice = describe_titles(connection, schema, unknown_items) or " Check the ids."
    log.warning("%s has unknown items: %s.%s", argument, format_value(list(unknown_items)), advice)
