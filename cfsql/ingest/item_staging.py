"""Stage a catalogue: one validated row for each item, with typed columns that describe only the item."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr, Query
from cfsql.ids import IdType, to_text
from cfsql.ingest import checking, item_columns
from cfsql.ingest.catalog_merge import get_filled_types, select_other_items
from cfsql.ingest.checking import ROWS_PER_FILE, ValidatedPart
from cfsql.ingest.columns import format_names, resolve_column
from cfsql.ingest.options import LoadOptions
from cfsql.ingest.parts import Part, list_saved_columns, read_parts
from cfsql.ingest.saved_columns import SavedColumns
from cfsql.ingest.staging import StagedRatings
from cfsql.ingest.type_inference import cast_text_column
from cfsql.queries import cell_parsing
from cfsql.schema import CATALOG
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info

_TOTALS_PATTERN = r"((grand|sub)[ -]?)?totals?( ?[:(].*)?|sum|summe|gesamt(summe)?"
_MAX_NAME_LENGTH = 200


def stage_items(
    connection: Connection,
    stack: ExitStack,
    source: Any,
    options: LoadOptions,
    *,
    item_name: str,
    rating_columns: Mapping[str, str],
    is_store: bool,
    saved: Sequence[SavedColumns] = (),
) -> StagedRatings:
    """Read and validate `source`, and reduce it to one row for each item.

    `item_name` and `rating_columns` are the names of the loaded ratings' columns. `is_store` says that `connection`
    may read the stored catalogue. `saved` has the roles that a saved source must keep.
    """
    parts = list(read_parts(connection, stack, source, "items", options, item_name, saved))
    names_by_part = _assign_field_names(parts)
    field_names = list(dict.fromkeys(name for names in names_by_part for name in names.values()))
    # The source's names could collide with internal columns, so intermediate tables use aliases.
    aliases = {name: f"field{index}" for index, name in enumerate(field_names)}
    validated_parts = []
    for part, names in zip(parts, names_by_part, strict=True):
        cells = {aliases[name]: part.table.get_cell(index) for index, name in names.items()}
        validated_part = checking.validate_part(connection, stack, part, options, cells)
        _flag_totals_row(validated_part)
        validated_parts.append(validated_part)
    skips = [skip for validated_part in validated_parts for skip in validated_part.collect_skips(options)]

    name_axes = read_schema_info(connection).names if is_store else ()
    id_type = checking.find_common_id_type(validated_parts, "item", name_axes)
    usable = checking.concatenate_queries(connection, stack, _select_usable_rows(validated_parts, id_type, aliases))
    is_untyped = len(parts) > 1 or parts[0].table.is_untyped
    fields, notes = _cast_fields(connection, usable, aliases, options, is_untyped=is_untyped, is_store=is_store)

    forced_names = _get_forced_names(parts, names_by_part, options)
    buyer_columns = item_columns.find_buyer_columns(field_names, rating_columns)
    buyer = item_columns.get_buyer(usable, fields, buyer_columns)
    order_names = _find_order_columns(connection, usable, fields, parts[0], rating_columns, buyer_columns)
    excluded_names = [name for name in order_names if name not in forced_names]
    fields = {name: cell for name, cell in fields.items() if name not in excluded_names}
    mode_names = {"title"}
    if order_names:
        detected_fields = {name: cell for name, cell in fields.items() if name not in forced_names}
        fields |= _blank_personal_text(connection, stack, usable, detected_fields, buyer)
        mode_names.update(detected_fields)

    rows = stack.enter_context(connection.create_temp_table(_select_item_rows(usable, fields, mode_names), "items"))
    item_count = connection.count_rows(rows)
    repeat_count = connection.count_rows(usable) - item_count
    if excluded_names:
        notes += _describe_excluded_columns(connection, excluded_names, parts[0], is_store)
    if repeat_count:
        notes += _describe_conflicts(connection, usable, {name: fields[name] for name in fields.keys() - mode_names})
    report = checking.create_report("items", parts, skips)
    stored_roles = {role: name for role, name in report.columns.items() if role not in excluded_names}
    report = dataclasses.replace(report, repeats=repeat_count, columns=stored_roles, notes=report.notes + notes)
    return StagedRatings(rows=rows, count=item_count, report=report, columns=list_saved_columns(parts))


def _assign_field_names(parts: Sequence[Part]) -> list[dict[int, str]]:
    """Return for each part the stored name by column index. Names that differ only in case take the first's case."""
    canonical_names: dict[str, str] = {}
    names_by_part = []
    for part in parts:
        names = _make_unique_names(part)
        names_by_part.append({index: canonical_names.setdefault(name.lower(), name) for index, name in names.items()})
    return names_by_part


def _make_unique_names(part: Part) -> dict[int, str]:
    """Name each column other than the id. DuckDB ignores case, so a name that collides gets its position appended."""
    names = {}
    if "title" in part.roles:
        names[part.roles["title"]] = "title"
    used_names = {"item_id", "title", "rowid"}
    for index, source_name in enumerate(part.table.names):
        name = "".join(filter(str.isprintable, source_name)).strip()[:_MAX_NAME_LENGTH]
        if not name or index in part.roles.values():
            continue
        while name.lower() in used_names:
            name = f"{name}_{index + 1}"
        used_names.add(name.lower())
        names[index] = name
    return names


def _flag_totals_row(validated_part: ValidatedPart) -> None:
    """Set the problem code of the last row if its id is a word such as "Total"."""
    rows = validated_part.rows
    if "item_text" not in rows.c:
        return
    row_id: Expr = sa.column("rowid")
    last_row = sa.select(func.max(row_id)).select_from(rows).where(validated_part.is_usable).correlate(None)
    is_totals = func.regexp_full_match(func.lower(rows.c.item_text), _TOTALS_PATTERN)
    update = sa.update(rows).where(is_totals, row_id == last_row.scalar_subquery())
    validated_part.connection.execute(update.values(problem=checking.TOTALS_ROW))


def _select_usable_rows(
    validated_parts: Sequence[ValidatedPart], id_type: IdType, aliases: Mapping[str, str]
) -> list[Query]:
    """Select from each part `item_id`, `row_index` and a column for each of the `aliases`."""
    queries = []
    for file_index, validated_part in enumerate(validated_parts):
        columns: list[Expr] = [
            validated_part.get_id("item", id_type).label("item_id"),
            (validated_part.row_index + file_index * ROWS_PER_FILE).label("row_index"),
        ]
        for alias in aliases.values():
            cell: Expr = validated_part.rows.c.get(alias, sa.null())
            if len(validated_parts) > 1:
                cell = to_text(cell)  # the files of a glob may disagree on types, so those are inferred again
            columns.append(cell.label(alias))
        queries.append(sa.select(*columns).where(validated_part.is_usable))
    return queries


def _cast_fields(
    connection: Connection,
    rows: sa.FromClause,
    aliases: Mapping[str, str],
    options: LoadOptions,
    *,
    is_untyped: bool,
    is_store: bool,
) -> tuple[dict[str, Expr], list[str]]:
    """Return each field of `rows` in the type to store, by name, and a note on each ambiguous column."""
    types = connection.get_column_types(rows)
    stored_types = get_filled_types(connection, select_other_items(connection, rows)) if is_store else {}
    fields = {}
    notes = []
    for name, alias in aliases.items():
        cell: Expr = rows.c[alias]
        if is_untyped and (name == "title" or stored_types.get(name.lower()) == "VARCHAR"):
            # A column that has to stay text keeps its cells verbatim: 2.50, not 2.5.
            cell = cell_parsing.cast_cell(cell, "VARCHAR", None)
        elif is_untyped and types[alias] == "VARCHAR":
            cell, ambiguity = cast_text_column(connection, cell, options, sa.true())
            if ambiguity:
                notes.append(f"The column {name!r} stays text: {ambiguity}.")
        if name == "title" or types[alias].startswith(("ENUM", '"NULL"')):
            cell = to_text(cell)
        fields[name] = cell
    return fields, notes


def _get_forced_names(
    parts: Sequence[Part], names_by_part: Sequence[Mapping[int, str]], options: LoadOptions
) -> set[str]:
    """Return the fields that `keep_columns` and `title` name, which are stored whatever their values."""
    forced_names = {"title"} if options.title else set()
    for part, names in zip(parts, names_by_part, strict=True):
        for key in options.keep_columns or ():
            index = resolve_column(part.table, "keep_columns", key)
            if index in names:
                forced_names.add(names[index])
    return forced_names


def _find_order_columns(
    connection: Connection,
    rows: sa.FromClause,
    fields: Mapping[str, Expr],
    part: Part,
    rating_columns: Mapping[str, str],
    buyer_columns: list[str],
) -> list[str]:
    """Return the names of the `fields` that do not describe the item, if `rows` are order lines or repeat items."""
    if not item_columns.has_order_columns(part.table.names, rating_columns):
        # The files of a glob may each list an item, and a row may be duplicated.
        file_index = rows.c.row_index // ROWS_PER_FILE
        query = sa.select(
            func.count(func.hash(file_index, rows.c.item_id, *fields.values()).distinct()),
            func.count(func.hash(file_index, rows.c.item_id).distinct()),
        )
        row_count, item_count = connection.fetch_one(query)
        max_repeats = 0 if buyer_columns else item_columns.MIN_REPEAT_SHARE * row_count
        if row_count - item_count <= max_repeats:
            return []
    title_name = part.column_names.get("title", "")
    item_names = item_columns.find_item_columns(connection, rows, fields, buyer_columns, title_name)
    return [name for name in fields if name not in item_names]


def _blank_personal_text(
    connection: Connection, stack: ExitStack, rows: sa.FromClause, fields: Mapping[str, Expr], buyer: Expr
) -> dict[str, Expr]:
    """Return the text `fields` with NULL for each value that may be one buyer's personal text."""
    if not fields:
        return {}
    types = connection.get_column_types(sa.select(*(cell.label(name) for name, cell in fields.items())).subquery())
    return {
        name: item_columns.blank_contested_values(connection, stack, rows, cell, buyer, is_title=name == "title")
        for name, cell in fields.items()
        if types[name].startswith("VARCHAR")
    }


def _select_item_rows(rows: sa.FromClause, fields: Mapping[str, Expr], mode_names: Collection[str]) -> Query:
    """Select for each item the last value of each field, or for those in `mode_names`, the most frequent."""
    columns: list[Expr] = [rows.c.item_id]
    for index, (name, cell) in enumerate(fields.items()):
        priority: Expr = rows.c.row_index
        if name in mode_names:
            priority = func.list_value(func.count().over(partition_by=(rows.c.item_id, cell)), rows.c.row_index)
        columns += [cell.label(f"value{index}"), priority.label(f"priority{index}")]
    ranked = sa.select(*columns).subquery()
    values = [
        func.arg_max(ranked.c[f"value{index}"], ranked.c[f"priority{index}"]).label(name)
        for index, name in enumerate(fields)
    ]
    return sa.select(ranked.c.item_id, *values).group_by(ranked.c.item_id)


def _describe_excluded_columns(connection: Connection, names: list[str], part: Part, is_store: bool) -> list[str]:
    title_name = part.column_names.get("title", "title")
    source_names = [title_name if name == "title" else name for name in names]
    notes = [
        f"These rows are order lines, or several for each item, so {format_names(source_names)} were left out: "
        "they conflict within an item, or too few rows show that they describe it. "
        "To store one regardless, give keep_columns=."
    ]
    if "title" in names:
        notes.append("No column is the title. If another has the items' names, name it with title=.")
    stored_types = get_filled_types(connection, CATALOG) if is_store else {}
    if stale_names := [name for name in names if name.lower() in stored_types]:
        notes.append(
            f"cf_items has {format_names(stale_names)} from an earlier load, and every list shows them. "
            "Remove any that holds customers' data with ALTER TABLE cf_items DROP COLUMN, then refresh."
        )
    return notes


def _describe_conflicts(connection: Connection, rows: sa.FromClause, fields: Mapping[str, Expr]) -> list[str]:
    """Name the `fields` in which two rows of one file disagree about an item."""
    if not fields:
        return []
    names = sorted(fields)
    flags = [
        (func.min(to_text(fields[name])) != func.max(to_text(fields[name]))).label(f"conflict{index}")
        for index, name in enumerate(names)
    ]
    by_item = sa.select(*flags).select_from(rows).group_by(rows.c.item_id, rows.c.row_index // ROWS_PER_FILE).subquery()
    has_conflicts = connection.fetch_one(sa.select(*map(func.bool_or, by_item.c)))
    conflicting_names = [name for name, has_conflict in zip(names, has_conflicts, strict=True) if has_conflict]
    if not conflicting_names:
        return []
    return [f"Rows of one item conflict in {format_names(conflicting_names)}, and its last row was used."]
