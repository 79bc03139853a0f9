"""Merge staged items into cf_items, whose columns are added and widened as the data requires."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import DuckType, insert_by_name
from cfsql.expressions import Expr, Query
from cfsql.ids import to_text
from cfsql.ingest.table import select_all_columns
from cfsql.queries import cell_parsing
from cfsql.schema import CATALOG
from cfsql.storage import model_objects
from cfsql.storage.connection import Connection
from cfsql.storage.table_rebuild import rebuild_table


class MergeResult(NamedTuple):
    added: int
    updated: int
    notes: list[str]


def get_filled_types(connection: Connection, relation: sa.FromClause) -> dict[str, str]:
    """Return the type of each column that has a value, by lower-case name. An empty column can take any type."""
    types = connection.get_column_types(relation)
    counts = connection.fetch_one(sa.select(*(func.count(sa.column(name)) for name in types)).select_from(relation))
    return {name.lower(): types[name] for name, count in zip(types, counts, strict=True) if count}


def select_other_items(connection: Connection, rows: sa.FromClause, removed_ids: Query | None = None) -> sa.Subquery:
    """Select the stored items that are in neither `rows` nor `removed_ids`."""
    stored = select_all_columns(connection, CATALOG)
    query = sa.select(stored).where(to_text(stored.c.item_id).not_in(sa.select(to_text(rows.c.item_id))))
    if removed_ids is not None:
        query = query.where(to_text(stored.c.item_id).not_in(removed_ids))
    return query.subquery()


def merge_items(connection: Connection, rows: sa.FromClause, removed_ids: Query | None = None) -> MergeResult:
    """Store `rows`, which have each item once, and delete the items in `removed_ids`."""
    stored = select_all_columns(connection, CATALOG)
    incoming = select_all_columns(connection, rows)
    old_types = connection.get_column_types(CATALOG)
    types, notes = _merge_types(connection, rows, select_other_items(connection, rows, removed_ids))
    incoming_columns = {column.name.lower(): column for column in incoming.c}
    old_values: dict[str, Expr] = {}
    new_values: dict[str, Expr] = {}
    for name, type_ in types.items():
        old_values[name] = sa.try_cast(stored.c.get(name), DuckType(type_))
        if name.lower() in incoming_columns:
            new_values[name] = sa.cast(incoming_columns[name.lower()], DuckType(type_))

    joined = stored.join(incoming, old_values["item_id"] == new_values["item_id"], full=True)
    is_stored = stored.c.item_id.is_not(None)
    is_incoming = incoming.c.item_id.is_not(None)
    is_changed = sa.or_(*(old_values[name].is_distinct_from(value) for name, value in new_values.items()))
    counts = sa.select(func.count().filter(~is_stored), func.count().filter(is_stored & is_incoming & is_changed))
    added_count, updated_count = connection.fetch_one(counts.select_from(joined))

    if added_count or updated_count or removed_ids is not None or types != old_types:
        updates = {name: sa.case((is_incoming, value), else_=old_values[name]) for name, value in new_values.items()}
        existing_rows = _select_values(old_values | updates, joined).where(is_stored)
        if removed_ids is not None:
            existing_rows = existing_rows.where(is_incoming | to_text(stored.c.item_id).not_in(removed_ids))
        new_rows = _select_values(new_values, joined).where(~is_stored)
        with rebuild_table(connection, CATALOG.name, types) as table:
            for query in (existing_rows, new_rows):
                connection.execute(insert_by_name(table.name, query.order_by(query.selected_columns.item_id)))
    if types != old_types:
        model_objects.reinstall_objects(connection)
    return MergeResult(added_count, updated_count, notes)


def _select_values(values: Mapping[str, Expr], rows: sa.FromClause) -> Query:
    return sa.select(*(value.label(name) for name, value in values.items())).select_from(rows)


def add_columns(connection: Connection, types: Mapping[str, str]) -> None:
    """Add an empty column to cf_items for each name in `types` that it lacks."""
    columns = [sa.cast(sa.null(), DuckType(type_)).label(name) for name, type_ in types.items()]
    merge_items(connection, sa.select(*columns).limit(0).subquery())


def _merge_types(
    connection: Connection, rows: sa.FromClause, other_items: sa.FromClause
) -> tuple[dict[str, str], list[str]]:
    """Return column types that fit both `rows` and the stored `other_items`, and a note on each widened column.

    The values that `rows` replace are ignored, so a corrected file also corrects a column's type.
    """
    types = connection.get_column_types(CATALOG)
    stored_types = get_filled_types(connection, other_items)
    incoming_types = get_filled_types(connection, rows)
    if types["item_id"] == "VARCHAR":
        stored_types["item_id"] = "VARCHAR"
    stored_names = {name.lower(): name for name in types}
    notes = []
    for incoming_name, declared_type in connection.get_column_types(rows).items():
        key = incoming_name.lower()
        name = stored_names.get(key, incoming_name)
        old_type = stored_types.get(key)
        new_type = incoming_types.get(key)
        if new_type == "VARCHAR[]" and get_filled_types(connection, CATALOG).get(key) == "VARCHAR":
            continue  # rules and programs read this column as text
        if old_type is None or new_type is None:
            types[name] = old_type or new_type or types.get(name, declared_type)
            continue
        types[name] = _find_common_type(old_type, new_type)
        if types[name] != old_type:
            notes.append(f"The catalogue's column {name!r} widened from {old_type} to {types[name]}.")
    return types, notes


def _find_common_type(left: str, right: str) -> str:
    if left == right:
        return left
    if {left, right} <= set(cell_parsing.INTEGER_TYPES):
        return "BIGINT"
    if cell_parsing.is_numeric_type(left) and cell_parsing.is_numeric_type(right):
        return "DOUBLE"
    if {left, right} == {"DATE", "TIMESTAMP"}:
        return "TIMESTAMP"
    return "VARCHAR"
