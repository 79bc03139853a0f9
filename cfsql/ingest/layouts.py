"""Reshape nested orders, baskets and grids into one row for each item."""

from __future__ import annotations

import dataclasses
from collections import Counter

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import DataError
from cfsql.ids import trim_text
from cfsql.ingest.baskets import expand_baskets, refuse_baskets
from cfsql.ingest.column_sample import ColumnSample
from cfsql.ingest.nested_orders import expand_list, expose_order_id, find_line_list, flatten_id_objects
from cfsql.ingest.options import Kind, LoadOptions
from cfsql.ingest.table import BLANK, SourceTable, build_rows
from cfsql.storage.connection import Connection
from cfsql.validation import format_value


def expand_to_lines(connection: Connection, sample: ColumnSample, kind: Kind, options: LoadOptions) -> SourceTable:
    """Return the sampled table with a row for each item, or that table itself if it has that shape."""
    table = sample.table
    if options.baskets:
        return expand_baskets(sample, options)
    if kind == "ratings":
        table = expose_order_id(connection, sample)
        if table is not sample.table:
            sample = ColumnSample(connection, table)
    list_index = find_line_list(connection, sample, kind, options)
    if list_index is not None:
        table = expand_list(connection, sample, list_index)
        sample = ColumnSample(connection, table)
    elif kind == "items":
        return table
    elif kind == "ratings" and options.baskets is None:
        refuse_baskets(connection, sample, options)
    return flatten_id_objects(connection, sample)


def expand_grid(connection: Connection, table: SourceTable, user_index: int) -> SourceTable:
    """Return the columns user, item and rating for each cell of a user-by-item grid. An empty cell is a blank row."""
    item_indices = [index for index in range(len(table.names)) if index != user_index]
    item_ids = [table.names[index] for index in item_indices]
    _refuse_duplicate_ids(connection, table, user_index, item_ids)
    ratings = func.list_value(*(sa.cast(table.get_cell(index), sa.String) for index in item_indices))
    cells = sa.select(
        table.get_cell(user_index).label("user_id"),
        func.unnest(func.list_value(*item_ids)).label("item_id"),
        func.unnest(ratings).label("rating"),
        table.rows.c.state,
    ).subquery()
    is_unrated = func.coalesce(func.trim(cells.c.rating), "") == ""
    state = func.coalesce(cells.c.state, sa.case((is_unrated, BLANK)))
    return dataclasses.replace(
        table,
        rows=build_rows([cells.c.user_id, cells.c.item_id, cells.c.rating], state),
        names=["user", "item", "rating"],
        types=[table.types[user_index], "VARCHAR", "VARCHAR"],
        rows_per_unit=len(item_indices),
    )


def _refuse_duplicate_ids(connection: Connection, table: SourceTable, user_index: int, item_ids: list[str]) -> None:
    user = func.nullif(trim_text(table.get_cell(user_index)), "")
    duplicate_users = sa.select(user).where(table.rows.c.state.is_(None)).group_by(user).having(func.count(user) > 1)
    duplicates = {
        "user": connection.fetch_scalar(duplicate_users.limit(1)),
        "item": next((item for item, count in Counter(item_ids).items() if item and count > 1), None),
    }
    for axis, duplicate in duplicates.items():
        if duplicate:
            raise DataError(
                f"{table.label} has the {axis} {format_value(duplicate)} more than once, but a grid needs each item "
                "once in its header and each user once in its first column. "
                "Add those, or leave out grid=True for a row per rating."
            )
