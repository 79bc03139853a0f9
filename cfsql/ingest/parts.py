"""Split any source into parts: tables with one row for each item, and with their columns assigned to roles."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from cfsql.errors import DataError, QueryError
from cfsql.ids import format_id
from cfsql.ingest import columns, layouts, order_fields
from cfsql.ingest.column_sample import ColumnSample
from cfsql.ingest.options import Kind, LoadOptions
from cfsql.ingest.readers import files, objects
from cfsql.ingest.roles import choose_roles
from cfsql.ingest.row_filter import apply_condition
from cfsql.ingest.saved_columns import SavedColumns, get_saved_guest_ids, pin_roles
from cfsql.ingest.table import SourceTable
from cfsql.storage.connection import Connection


@dataclass(frozen=True, kw_only=True)
class Part:
    """One table of a source, the column index for each role, and a sample of its first rows."""

    table: SourceTable
    roles: dict[str, int]
    sample: ColumnSample
    detects_guest_id: bool = False
    detected_guest_id: str | None = None

    @property
    def column_names(self) -> dict[str, str]:
        """The column name for each role."""
        return {role: self.table.names[index] for role, index in self.roles.items()}

    def to_saved_columns(self) -> SavedColumns:
        saved_columns: SavedColumns = {"roles": self.column_names, "names": self.table.names}
        if self.detects_guest_id:
            saved_columns["guest"] = self.detected_guest_id
        return saved_columns


def read_parts(
    connection: Connection,
    stack: ExitStack,
    source: Any,
    kind: Kind,
    options: LoadOptions,
    item_name: str = "",
    saved: Sequence[SavedColumns] = (),
) -> Iterator[Part]:
    """Yield a part for each table of `source`.

    `item_name` is the name of the ratings' item column. `saved` has the roles that a saved source must keep.
    """
    for table in _read_tables(connection, stack, source, kind, options):
        if options.grid:
            yield _prepare_grid(connection, table, options)
            continue
        try:
            part = _prepare_lines(connection, table, kind, options, item_name, saved)
        except QueryError as error:
            raise DataError(f"Cannot read {table.label}: {error}. Check that it is complete.") from error
        yield part


def list_saved_columns(parts: Sequence[Part]) -> list[SavedColumns]:
    """Return the distinct column assignments of `parts`, to be saved with their source."""
    distinct: list[SavedColumns] = []
    for part in parts:
        saved_columns = part.to_saved_columns()
        if saved_columns not in distinct:
            distinct.append(saved_columns)
    return distinct


def _read_tables(
    connection: Connection, stack: ExitStack, source: Any, kind: Kind, options: LoadOptions
) -> Iterator[SourceTable]:
    if isinstance(source, SourceTable):
        yield source
    elif isinstance(source, str | os.PathLike) or (hasattr(source, "read") and not hasattr(source, "shape")):
        yield from files.read_files(connection, stack, source, kind, options)
    else:
        yield objects.read_object(connection, stack, source, kind, options)


def _prepare_lines(
    connection: Connection,
    table: SourceTable,
    kind: Kind,
    options: LoadOptions,
    item_name: str,
    saved: Sequence[SavedColumns],
) -> Part:
    sample = ColumnSample(connection, table)
    table = layouts.expand_to_lines(connection, sample, kind, options)
    if table is not sample.table:
        sample = ColumnSample(connection, table)
    if saved:
        options = pin_roles(sample, kind, options, saved)
    roles = choose_roles(table, kind, options, sample, item_name)
    table = order_fields.fill_order_fields(sample, roles, options.where)
    table = apply_condition(connection, table, options)
    part = Part(table=table, roles=roles, sample=sample)
    if kind == "ratings" and "user" in roles:
        return _remove_guest_ids(part, options, saved)
    return part


def _remove_guest_ids(part: Part, options: LoadOptions, saved: Sequence[SavedColumns]) -> Part:
    """Remove the user id that all guests share: that of `options`, else the `saved` one, else a detected one."""
    user_index = part.roles["user"]
    if options.guest is False:
        return part
    if options.guest is not None:
        table = order_fields.remove_guest_ids(part.table, user_index, [format_id(options.guest)])
        return dataclasses.replace(part, table=table)
    if "order" not in part.roles:
        return part
    detected_id = order_fields.detect_guest_id(part.sample, part.roles)
    guest_ids = get_saved_guest_ids(saved, part.column_names["user"])
    notes = part.table.notes + order_fields.describe_guest_ids(detected_id, guest_ids)
    if guest_ids is None:
        guest_ids = [] if detected_id is None else [detected_id]
    table = order_fields.remove_guest_ids(dataclasses.replace(part.table, notes=notes), user_index, guest_ids)
    return dataclasses.replace(part, table=table, detects_guest_id=True, detected_guest_id=detected_id)


def _prepare_grid(connection: Connection, table: SourceTable, options: LoadOptions) -> Part:
    table = apply_condition(connection, table, options)
    if len(table.names) < 2:
        raise DataError(f"{table.label} has one column, so it is no grid. Check its separator=.")
    user_index = 0 if options.user is None else columns.resolve_column(table, "user", options.user)
    table = layouts.expand_grid(connection, table, user_index)
    roles = {role: index for index, role in enumerate(table.names)}
    if options.rating is False:
        del roles["rating"]
    return Part(table=table, roles=roles, sample=ColumnSample(connection, table))
