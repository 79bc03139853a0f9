"""Detect rows that each list a basket of items, and expand them into one row for each item."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import find_event_type
from cfsql.errors import DataError
from cfsql.expressions import Expr
from cfsql.ids import to_text, trim_text
from cfsql.ingest import columns
from cfsql.ingest.column_sample import DATE, ColumnSample
from cfsql.ingest.nested_orders import has_role, make_order_column, to_elements, unnest_elements
from cfsql.ingest.options import LoadOptions
from cfsql.ingest.table import BLANK, Column, SourceTable, get_columns, number_rows, replace_columns
from cfsql.storage.connection import Connection
from cfsql.validation import format_value

_BASKET_SEPARATOR = "[,;|]"
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
_QUANTITY_PREFIX = r"^\s*(\d+) ?[x\xd7] +"  # as in "2 x Mug"


def _find_basket_columns(table: SourceTable, options: LoadOptions) -> list[int]:
    if options.item is not None:
        return [columns.resolve_column(table, "item", options.item)]
    if not table.has_header:
        return list(range(len(table.names)))
    indices = columns.find_named(table, list(range(len(table.names))), columns.BASKET_NAMES)
    if not indices:
        raise DataError(
            f"{table.label} has no column of baskets among {columns.format_names(table.names)}. "
            "Name it with item=, or give header=False."
        )
    return indices


def expand_baskets(sample: ColumnSample, options: LoadOptions) -> SourceTable:
    table = sample.table
    numbered = number_rows(table)
    basket_indices = _find_basket_columns(table, options)
    spans_all_columns = len(basket_indices) == len(table.names)
    user_column_count = 1 if spans_all_columns and options.user == 1 else 0
    if spans_all_columns:
        _refuse_fields_as_items(sample, user_column_count)
        basket_indices = basket_indices[user_column_count:]
    basket_cells = [to_text(numbered.c[f"c{index}"]) for index in basket_indices]
    items: Expr = func.list_value(*basket_cells)
    if spans_all_columns and table.row_unit == "line":
        # A line may be longer than those that set the number of columns.
        items = func.list_slice(numbered.c.cells, user_column_count + 1, -1)
    elif len(basket_indices) == 1:
        list_elements = to_elements(numbered.c[f"c{basket_indices[0]}"], table.types[basket_indices[0]], "VARCHAR")
        items = func.coalesce(list_elements, func.regexp_split_to_array(basket_cells[0], _BASKET_SEPARATOR))
    with_items = sa.select(numbered, items.label("basket")).subquery()
    rows = unnest_elements(with_items, with_items.c.basket)

    has_quantities = sample.mostly_matches(basket_indices[0], re.compile(_QUANTITY_PREFIX).match)
    item = func.regexp_replace(rows.c.element, _QUANTITY_PREFIX, "") if has_quantities else rows.c.element

    parent_columns = [column for index, column in enumerate(get_columns(table, rows)) if index not in basket_indices]
    if options.item is None:
        new_columns = [*parent_columns, Column("item", item)]
    else:  # the option has to find its column again, by name or by position
        new_columns = get_columns(table, rows)
        new_columns[basket_indices[0]] = Column(table.names[basket_indices[0]], item)
    if has_quantities and not has_role(parent_columns, "quantity"):
        new_columns.append(Column("quantity", func.regexp_extract(rows.c.element, _QUANTITY_PREFIX, 1)))
    if options.order is None and not has_role(parent_columns, "order"):
        new_columns.append(make_order_column(rows, parent_columns, rows.c.basket))
    is_padding = func.coalesce(trim_text(rows.c.element), "") == ""
    state = sa.case((is_padding, BLANK), else_=sa.null() if spans_all_columns else rows.c.state)
    return dataclasses.replace(replace_columns(table, rows, new_columns, state), has_header=True)


def _refuse_fields_as_items(sample: ColumnSample, user_column_count: int) -> None:
    """Raise if entire lines are to be baskets, but have fields other than items, which lists would expose."""
    table = sample.table
    if len(table.names) == user_column_count:
        raise DataError(f"With user=1, {table.label} has no column left for the items. Check its separator=.")
    if not user_column_count and sample.mostly_matches(0, _EMAIL.fullmatch):
        raise DataError(
            f"Each line of {table.label} starts with an email address, which is not an item. "
            "Give user=1 as well as baskets=True."
        )
    if len(table.names) > 2 + user_column_count and sample.has_distinct_fields():
        raise DataError(
            f"The lines of {table.label} are not baskets: each has {len(table.names)} cells, and no text is in two "
            "columns. Leave baskets= out, and name the columns with user= and item=."
        )


def refuse_baskets(connection: Connection, sample: ColumnSample, options: LoadOptions) -> None:
    """Raise if the rows look like baskets, whose items would otherwise be stored as users or as one id."""
    table = sample.table
    example: object = None
    if table.has_header:
        example = _find_basket_cell(sample, options)
    elif options.user is None and options.item is None:
        query = sa.select(table.rows.c.cells).where(table.rows.c.state.is_distinct_from(BLANK)).limit(columns.HEAD_ROWS)
        rows = [[cell.strip() for cell in row if cell and cell.strip()] for (row,) in connection.fetch_all(query)]
        rows = [row for row in rows if row]
        if rows and _are_baskets(rows, options):
            example = max(rows, key=len)
    if example is not None:
        raise DataError(
            f"{table.label} seems to have a basket of items on each row, such as {format_value(example)}. "
            "Give baskets=True to load each row as an order, or baskets=False if it has a user and one item."
        )


def _find_basket_cell(sample: ColumnSample, options: LoadOptions) -> str | None:
    table = sample.table
    has_item = any(columns.is_named(name, "item") for name in table.names)
    for index, name in enumerate(table.names):
        is_basket_name = re.fullmatch(columns.BASKET_NAMES, columns.normalize_name(name))
        is_plural = is_basket_name and not columns.is_named(name, "item")
        if is_plural and (name == options.item or (options.item is None and not has_item)):
            return next((value for value in sample.get_values(index) if re.search(_BASKET_SEPARATOR, value)), None)
    return None


def _are_baskets(rows: list[list[str]], options: LoadOptions) -> bool:
    widths = Counter(map(len, rows))
    if any(columns.NUMBER.fullmatch(cell) or DATE.fullmatch(cell) for row in rows for cell in row):
        is_one_kind = len({bool(columns.NUMBER.fullmatch(cell)) for row in rows for cell in row}) == 1
        return is_one_kind and len(widths) >= 3 and max(widths.values()) < 0.6 * len(rows)
    later_cells = {cell for row in rows for cell in row[1:]}
    if len(widths) > 1 and any(row[0] in later_cells for row in rows):
        return True
    wide_rows = [row for row in rows if len(row) >= 3 and find_event_type(row[2].lower()) is None]
    return options.rating is None and options.event is None and 2 * len(wide_rows) >= len(rows)
