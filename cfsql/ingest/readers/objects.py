"""Read Python objects: frames, Arrow tables, matrices, dicts, lists, and parsed JSON documents and sheets."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cfsql.errors import DataError
from cfsql.ids import format_id
from cfsql.ingest.columns import HEAD_ROWS, count_known_names, find_header, is_named
from cfsql.ingest.options import Kind, LoadOptions
from cfsql.ingest.table import (
    BLANK,
    MALFORMED,
    SourceTable,
    build_rows,
    make_column_names,
    validate_width,
    wrap_relation,
)
from cfsql.storage.connection import Connection
from cfsql.validation import format_value, to_list


def read_object(connection: Connection, stack: ExitStack, source: Any, kind: Kind, options: LoadOptions) -> SourceTable:
    """Return a table over the in-memory `source`, which is valid until `stack` closes."""
    if isinstance(source, pd.Series):
        source = source.to_frame("title" if kind == "items" else source.name or "rating")
    if isinstance(source, pd.DataFrame):
        return _read_frame(connection, stack, source, options)
    if kind == "ratings" and (isinstance(source, np.ndarray) or hasattr(source, "tocoo")):
        return _read_arrow(connection, stack, _convert_matrix(source), "the matrix")
    if hasattr(source, "__arrow_c_stream__"):
        return _read_arrow(connection, stack, pa.table(source), "the table")
    if isinstance(source, Mapping):
        return _read_records(connection, stack, _convert_mapping(source, kind), "the dict", "entry")
    if isinstance(source, Iterable) and not isinstance(source, bytes):
        records = source.tolist() if isinstance(source, np.ndarray) else list(source)
        if options.baskets and not any(isinstance(record, dict) for record in records):
            records = [[record if isinstance(record, str) else to_list(record)] for record in records]
        return _read_records(connection, stack, records, "the list", "row")
    raise DataError(f"Cannot read {format_value(source)}. Give a path, a DataFrame, an Arrow table, a dict or a list.")


def _read_arrow(connection: Connection, stack: ExitStack, data: pa.Table, label: str) -> SourceTable:
    if not data.num_columns:
        raise DataError(f"There are no columns in {label}. Check that it holds the data.")
    view = stack.enter_context(connection.register_arrow(data.rename_columns(make_column_names(data.num_columns))))
    return replace(wrap_relation(connection, view, label), names=data.column_names)


def _read_frame(connection: Connection, stack: ExitStack, frame: pd.DataFrame, options: LoadOptions) -> SourceTable:
    has_header = options.grid or not frame.columns.equals(pd.RangeIndex(len(frame.columns)))
    # A grid's users are in its index, unless its first column is the only one with a name or with text.
    has_user_index = options.grid and options.user is None and not _starts_with_users(frame)
    has_named_index = any(name is not None and name not in frame.columns for name in frame.index.names)
    if has_user_index or has_named_index:
        frame = frame.reset_index(allow_duplicates=True)
    arrays = [to_arrow_array(values) for _, values in frame.items()]
    names = [format_cell(name) or "" for name in frame.columns] if has_header else make_column_names(len(arrays))
    table = _read_arrow(connection, stack, pa.table(arrays, names=names), "the DataFrame")
    return replace(table, has_header=has_header)


def _starts_with_users(frame: pd.DataFrame) -> bool:
    if frame.index.name or not frame.index.equals(pd.RangeIndex(len(frame))) or frame.empty:
        return False
    name, dtype = next(iter(frame.dtypes.items()))
    return count_known_names([str(name)], LoadOptions()) > 0 or dtype.kind == "O"


def to_arrow_array(values: pd.Series[Any] | Sequence[Any]) -> pa.Array:
    """Convert `values` to their common Arrow type, or to text if they have none."""
    try:
        array = pa.array(values, from_pandas=True)
        if not (pa.types.is_null(array.type) or isinstance(array.type, pa.BaseExtensionType)):
            return array
    except (pa.ArrowException, OverflowError, TypeError):
        pass  # mixed types, or integers of over 64 bits
    return pa.array(map(format_cell, values), pa.string())


def format_cell(value: Any) -> str | None:
    """Return `value` as text, or None if it is missing. Workbooks store integers as floats, so 7.0 gives "7"."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float | np.floating) and np.isfinite(value):
        if abs(float(value)) >= 2**53:
            return f"{value:.16E}"  # digits are lost, and this notation is rejected as an id
        return str(int(value)) if value == int(value) else str(value)
    if isinstance(value, bytes) or (isinstance(value, Decimal) and value.is_finite()):
        return format_id(value)  # the text that a typed column would give
    return None if pd.isna(value) is True else str(value)


def _convert_matrix(matrix: Any) -> pa.Table:
    """Return the columns `user`, `item` and `rating` for the nonzero cells of a dense or sparse `matrix`."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise DataError(
            f"An array of shape {matrix.shape} and type {matrix.dtype} is not a user-by-item matrix of "
            "numbers. For a row per rating, give a DataFrame."
        )
    if isinstance(matrix, np.ndarray):
        dense = np.asarray(np.ma.filled(matrix, 0))
        users, items = np.nonzero(dense)
        return pa.table({"user": users, "item": items, "rating": dense[users, items].astype(float)})
    cells = matrix.tocoo(copy=True)
    cells.sum_duplicates()
    cells.eliminate_zeros()
    return pa.table({"user": cells.row, "item": cells.col, "rating": cells.data.astype(float)})


def _convert_mapping(source: Mapping[Any, Any], kind: Kind) -> list[dict[Any, Any]]:
    """Return records for {item: title or fields}, {user: {item: rating}} or {pair: rating}."""
    records: list[dict[Any, Any]] = []
    for key, value in source.items():
        if kind == "items":
            fields = value if isinstance(value, Mapping) else {"title": value}
            records.append({"item_id": key, **fields})
        elif isinstance(value, Mapping):
            records.extend({"user": key, "item": item, "rating": rating} for item, rating in value.items())
        else:
            user, item = _split_pair_key(key)
            records.append({"user": user, "item": item, "rating": value})
    if kind != "items" and all(record["rating"] is None for record in records):
        return [{"user": record["user"], "item": record["item"]} for record in records]
    return records


def _split_pair_key(key: object) -> Sequence[object]:
    pair = key.split("_") if isinstance(key, str) else key
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise DataError(f"The key {format_value(key)} does not split into one user and one item. Use (user, item).")
    return pair


def read_document(
    connection: Connection, stack: ExitStack, document: Any, row_unit: str, label: str, kind: Kind, options: LoadOptions
) -> SourceTable:
    """Return a table over a parsed JSON `document`. `row_unit` is what messages call one of its records."""
    records = _extract_records(document, kind, options) if isinstance(document, dict) else document
    if records and all(isinstance(record, list) for record in records):
        return read_sheet(connection, stack, records, label, options)
    return replace(_read_records(connection, stack, records, label, row_unit), is_editable=True)


def _extract_records(document: dict[str, Any], kind: Kind, options: LoadOptions) -> list[Any]:
    """Return the records of a JSON object, which is one record, a wrapper around a list, or a mapping of ids."""
    lists = [value for value in document.values() if isinstance(value, list) and value]
    other_keys = [key for key, value in document.items() if not isinstance(value, list)]
    if lists and any(is_named(key, "user") or is_named(key, "order") for key in other_keys):
        return [document]  # one order
    if len(lists) == 1 and isinstance(lists[0][0], dict | list):
        return lists[0]  # {"ratings": [...]}
    if count_known_names(list(document), options) >= 2:
        return [document]
    return _convert_mapping(document, kind)


def _read_records(
    connection: Connection, stack: ExitStack, records: list[Any], label: str, row_unit: str
) -> SourceTable:
    """Read dicts or tuples. Among them, None is a blank row and any other value is a malformed one."""
    records = [record._asdict() if hasattr(record, "_asdict") else record for record in records]
    keys = list(dict.fromkeys(key for record in records if isinstance(record, dict) for key in record))
    validate_width(len(keys), label)
    width = len(keys) or _find_common_width(records)
    rows: list[Sequence[Any]] = []
    states: list[int | None] = []
    for record in records:
        if keys and isinstance(record, dict):
            rows.append([record.get(key) for key in keys])
            states.append(None)
        elif not keys and isinstance(record, tuple | list) and len(record) == width:
            rows.append(record)
            states.append(None)
        else:
            rows.append([format_cell(record), *[None] * width])
            states.append(BLANK if record is None else MALFORMED)
    names = list(map(str, keys)) or make_column_names(width)
    table = _read_cells(connection, stack, rows, states, names, label)
    return replace(table, has_header=bool(keys), row_unit=row_unit)


def _find_common_width(records: list[Any]) -> int:
    widths = Counter(len(record) for record in records if isinstance(record, tuple | list) and record)
    return max(widths, key=widths.__getitem__, default=2)


def read_sheet(
    connection: Connection, stack: ExitStack, rows: list[list[Any]], label: str, options: LoadOptions
) -> SourceTable:
    """Return a table over `rows`, which may have a title, a header and empty columns on the left."""
    filled_indices = {index for index, row in enumerate(rows) if any(cell not in ("", None) for cell in row)}
    if not filled_indices:
        raise DataError(f"{label} is empty. Check that it is the right file, or choose another sheet=.")
    head = [[(format_cell(cell) or "").strip() for cell in row] for row in rows[: min(filled_indices) + HEAD_ROWS]]
    margin = min(index for row in head for index, cell in enumerate(row) if cell)
    header_index, names = find_header([row[margin:] for row in head], options)
    first_data_index = 0 if header_index is None else header_index + 1
    padded_rows = [[*row[margin:], *[None] * (margin + len(names) - len(row))] for row in rows[first_data_index:]]
    states = [None if index in filled_indices else BLANK for index in range(first_data_index, len(rows))]
    table = _read_cells(connection, stack, padded_rows, states, names, label)
    return replace(table, has_header=header_index is not None, is_editable=True, first_row_number=first_data_index + 1)


def _read_cells(
    connection: Connection,
    stack: ExitStack,
    rows: Sequence[Sequence[Any]],
    states: Sequence[int | None],
    names: list[str],
    label: str,
) -> SourceTable:
    width = len(names)
    validate_width(width, label)
    try:
        arrays = [pa.array([format_cell(row[index]) for row in rows], pa.string()) for index in range(width)]
    except UnicodeError as error:
        raise DataError(f"{label} holds invalid Unicode ({error}). Correct it there.") from error
    keys = make_column_names(width)
    data = pa.table([*arrays, pa.array(states, pa.int8())], names=[*keys, "row_state"])
    view = stack.enter_context(connection.register_arrow(data))
    table_rows = build_rows([view.c[key] for key in keys], view.c.row_state)
    return SourceTable(label=label, rows=table_rows, names=names, types=["VARCHAR"] * width, is_untyped=True)
