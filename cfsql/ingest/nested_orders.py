"""Expand orders whose lines are nested lists or objects into one row for each item."""

from __future__ import annotations

import dataclasses
import re

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import DuckType
from cfsql.errors import DataError
from cfsql.expressions import Expr
from cfsql.ids import to_text
from cfsql.ingest import columns
from cfsql.ingest.column_sample import SAMPLE_ROWS, ColumnSample
from cfsql.ingest.options import Kind, LoadOptions
from cfsql.ingest.table import Column, SourceTable, get_columns, number_rows, replace_columns
from cfsql.storage.connection import Connection

_LINE_LIST_NAMES = "(order|line|cart)?(items|lines|products)"


def unnest_elements(rows: sa.FromClause, elements: Expr) -> sa.Subquery:
    """Add `element`, with a row for each. A row with no elements stays, so that the report counts it."""
    at_least_one = sa.case((func.len(elements) > 0, elements), else_=func.list_value(sa.null()))
    return sa.select(rows, func.unnest(at_least_one).label("element")).subquery()


def make_order_column(rows: sa.FromClause, parent_columns: list[Column], items: Expr) -> Column:
    """Derive an order id from a row's content, so that loading the row again adds nothing.

    A row with neither a user nor a time also includes its position, because equal baskets are separate orders.
    """
    parts = [to_text(items), *(to_text(column.cell) for column in parent_columns)]
    if not any(columns.is_named(column.name, role) for column in parent_columns for role in ("user", "time")):
        parts.append(to_text(rows.c.source_index))
    digest = func.left(func.md5(func.concat_ws("|", *parts)), 15)
    return Column("order", sa.cast(func.concat("0x", digest), sa.BigInteger), "BIGINT")


def has_role(table_columns: list[Column], role: str) -> bool:
    return any(columns.is_named(column.name, role) for column in table_columns)


def _is_object(value: str) -> bool:
    return bool(re.match(r"\{\s*[\"']", value))


def _to_json(cell: Expr, type_: str) -> Expr:
    return sa.try_cast(cell, DuckType("JSON")) if type_ == "VARCHAR" else func.to_json(cell)


def to_elements(cell: Expr, type_: str, element_type: str) -> Expr:
    elements = func.from_json(_to_json(cell, type_), f'["{element_type}"]')
    if type_ == "VARCHAR" and element_type == "VARCHAR":  # as pandas writes a list: ['a', 'b']
        return func.coalesce(elements, sa.try_cast(cell, DuckType("VARCHAR[]")))
    return elements


def _has_object_elements(sample: ColumnSample, index: int) -> bool:
    return any(_is_object(value[1:].lstrip()) for value in sample.get_values(index))


def _read_keys(connection: Connection, table: SourceTable, objects: Expr) -> list[str]:
    """Return the keys of a column of JSON objects in the sampled rows, in order of first use."""
    key_lists = connection.fetch_all(sa.select(func.json_keys(objects)).select_from(table.rows).limit(SAMPLE_ROWS))
    return list(dict.fromkeys(key for (keys,) in key_lists for key in keys or ()))


def _extract_key(objects: Expr, key: str) -> Expr:
    return func.json_extract_string(objects, "/" + key.replace("~", "~0").replace("/", "~1"))


def find_line_list(connection: Connection, sample: ColumnSample, kind: Kind, options: LoadOptions) -> int | None:
    """Return the index of the column that lists each order's lines, if there is one."""
    table = sample.table
    list_indices = [
        index for index in range(len(table.names)) if sample.mostly_matches(index, lambda value: value.startswith("["))
    ]
    list_indices = [index for index in list_indices if table.types[index].endswith("]") or _is_list_text(sample, index)]
    if not (list_indices and table.has_header):
        return None
    names = [columns.normalize_name(name) for name in table.names]
    has_item = any(columns.is_named(name, "item") for index, name in enumerate(names) if index not in list_indices)
    if kind == "items":
        named = [index for index in list_indices if re.fullmatch(_LINE_LIST_NAMES, names[index])]
        return None if has_item else next((index for index in named if _has_object_elements(sample, index)), None)
    if options.item in table.names or isinstance(options.item, int):
        index = columns.resolve_column(table, "item", options.item)
        return index if index in list_indices else None
    if has_item:
        return None
    for index in list_indices:
        if re.fullmatch(f"{_LINE_LIST_NAMES}|{columns.BASKET_NAMES}", names[index]):
            return index
    for index in list_indices:
        first_element = func.list_extract(to_elements(table.get_cell(index), table.types[index], "JSON"), 1)
        keys = _read_keys(connection, table, first_element)
        if any(key == options.item or columns.is_named(key, "item") for key in keys):
            return index
    return None


def _is_list_text(sample: ColumnSample, index: int) -> bool:
    """Return whether the column has lists, as opposed to titles such as "[REC] 2"."""
    return sample.mostly_matches(index, lambda value: re.match(r"\[\s*(\]$|[\"'{]|\d+(, ?\d*)*(\]$|$))", value))


def expand_list(connection: Connection, sample: ColumnSample, list_index: int) -> SourceTable:
    table = sample.table
    numbered = number_rows(table)
    has_objects = _has_object_elements(sample, list_index)
    elements = to_elements(numbered.c[f"c{list_index}"], table.types[list_index], "JSON" if has_objects else "VARCHAR")
    rows = unnest_elements(numbered, elements)
    parent_columns = get_columns(table, rows)
    list_column = parent_columns.pop(list_index)

    if has_objects:
        keys = _read_keys(connection, dataclasses.replace(table, rows=rows), rows.c.element)
        if not keys:
            raise DataError(f"The column {list_column.name!r} of {table.label} is not valid JSON. Save it as JSON.")
        line_columns = [Column(_name_line_key(key, keys), _extract_key(rows.c.element, key)) for key in keys]
    else:
        is_item_name = columns.is_named(list_column.name, "item")
        line_columns = [Column(list_column.name if is_item_name else "item", rows.c.element)]

    line_names = {column.name.lower() for column in line_columns}
    has_user = has_role(parent_columns, "user") or not has_role(line_columns, "rating")
    if not has_role(parent_columns, "order") and has_user:
        line_names.add("id")
    parent_columns = [
        column._replace(name=f"order.{column.name}") if column.name.lower() in line_names else column
        for column in parent_columns
    ]
    new_columns = parent_columns + line_columns
    is_one_order = not any(has_role(line_columns, role) for role in ("rating", "time", "event"))
    if is_one_order and not has_role(new_columns, "order"):
        new_columns.append(make_order_column(rows, parent_columns, list_column.cell))
    return dataclasses.replace(replace_columns(table, rows, new_columns), is_untyped=True)


def _name_line_key(key: str, keys: list[str]) -> str:
    """Return the column name for an element's `key`. Its `id` is the item's, unless another of `keys` is."""
    if key.lower() == "name":
        return "item.name"
    if key.lower() != "id":
        return key
    has_item_id = any(columns.is_named(other, "item", tiers=1) for other in keys)
    return "line.id" if has_item_id else "item.id"


def expose_order_id(connection: Connection, sample: ColumnSample) -> SourceTable:
    """Add a column for an order id that is a key of an object, such as `ecommerce: {"transaction_id": 7}`."""
    table = sample.table
    old_columns = get_columns(table, table.rows)
    if not table.has_header or has_role(old_columns, "order"):
        return table
    for index, column in enumerate(old_columns):
        if sample.mostly_matches(index, _is_object) and not has_role([column], "user"):
            objects = _to_json(column.cell, column.type)
            for key in _read_keys(connection, table, objects):
                if columns.is_named(key, "order") and columns.normalize_name(key).endswith("id"):
                    return replace_columns(table, table.rows, [*old_columns, Column(key, _extract_key(objects, key))])
    return table


def flatten_id_objects(connection: Connection, sample: ColumnSample) -> SourceTable:
    """Replace an object in an id column, such as `customer: {"id": 7}`, with a column for each key."""
    table = sample.table
    old_columns = get_columns(table, table.rows)
    new_columns = []
    is_flattened = False
    for index, column in enumerate(old_columns):
        is_id = any(columns.is_named(column.name, role) for role in ("user", "item", "order"))
        if is_id and sample.mostly_matches(index, _is_object):
            objects = _to_json(column.cell, column.type)
            keys = _read_keys(connection, table, objects)
            new_columns += [Column(f"{column.name}.{key}", _extract_key(objects, key)) for key in keys]
            is_flattened = True
        else:
            new_columns.append(column)
    return replace_columns(table, table.rows, new_columns) if is_flattened else table
