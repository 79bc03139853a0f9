"""The rows of an export, the exports that a store saves, and `ExportTarget`, by which a refresh repeats one."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfsql.errors import ConfigError
from cfsql.queries.macros import DEFAULT_N
from cfsql.schema import get_id_axes
from cfsql.serving.batch import open_batch
from cfsql.serving.calls import validate_list_length
from cfsql.serving.catalog_columns import measure_catalog
from cfsql.serving.options import PER_USER_OPTIONS, RecommendOptions
from cfsql.serving.planner import RecommendRequest
from cfsql.storage import metadata, registry
from cfsql.storage.connection import Connection
from cfsql.storage.opening import open_file
from cfsql.storage.pool import Pool
from cfsql.storage.temp_directories import open_temp_directory
from cfsql.targets import export_history, export_writers, wide_rows
from cfsql.targets.export_history import PastExport
from cfsql.targets.export_writers import Destination
from cfsql.targets.target import ForgottenUsers, StageName, StoreVersion, TargetContext
from cfsql.targets.wide_rows import ExportRows
from cfsql.validation import to_python_scalar, validate_choice

EXPORT_KINDS = ("recommendations", "neighbors", "audiences", "reranked")


@dataclass(frozen=True, kw_only=True)
class Export:
    """What to export and where. The last three fields describe its last delivery by a refresh."""

    model_name: str
    kind: str  # the argument `what`
    options: Mapping[str, Any]  # `n` and the `ListOptions`
    destination: Destination
    store_digest: str | None = None
    location: str | None = None
    row_count: int | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Export:
        """Read an entry of the setting "exports". Earlier releases wrote no options, location or row_count."""
        return cls(
            model_name=stored["model"],
            kind=stored["what"],
            options=stored.get("options", {}),
            destination=Destination.from_json(stored["to"]),
            store_digest=stored.get("state"),
            location=stored.get("location"),
            row_count=stored.get("row_count"),
        )

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "model": self.model_name,
            "what": self.kind,
            "options": dict(self.options),
            "to": self.destination.to_json(),
        }
        if self.store_digest is not None:
            stored["state"] = self.store_digest
        if self.row_count is not None:
            stored["location"] = self.location
            stored["row_count"] = self.row_count
        return stored


@dataclass(frozen=True)
class StagedExport:
    rows: ExportRows
    can_replace: bool


@dataclass(frozen=True)
class ExportTarget:
    """A saved export as a `Target`. The result of `send` is the number of rows."""

    export: Export
    history_entry: PastExport
    stage_name: StageName = "export"

    def is_stale(self, version: StoreVersion) -> bool:
        export = self.export
        destination = export.destination
        if export.store_digest != version.digest:
            return True
        if destination.table is None:
            return not Path(destination.target).exists()
        from cfsql.targets import table_export  # slow to import

        if export.location != destination.get_location():
            return True
        return not table_export.is_populated(destination.target, destination.table, expects_rows=bool(export.row_count))

    def stage(self, store: Connection, context: TargetContext) -> StagedExport:
        with _open_rows(store, self.export, context.temp_directory) as rows:
            if not rows.is_staged:
                rows = ExportRows(wide_rows.stage_blocks(store, [rows.query], context.temp_directory), is_staged=True)
        return StagedExport(rows, _has_exported_to(store, self.export.destination))

    def send(self, staged: StagedExport, version: StoreVersion, context: TargetContext) -> int:
        with closing(open_file(context.temp_directory / "export.duckdb", context.options)) as connection:
            return _write_rows(connection, staged.rows, self.export.destination, replace=staged.can_replace)

    def format_result(self, result: int) -> str:
        return f"exported {result:,} {self.export.kind} of {self.export.model_name} to {self.export.destination}"

    def record_delivery(self, store: Connection, version: StoreVersion, result: int) -> None:
        saved_exports = list_saved_exports(store)
        if self.export not in saved_exports:  # it was stopped, or its model was dropped, during `send`
            return
        location = self.export.destination.get_location()
        export_history.record_export(store, _build_history_entry(store, self.export, location))
        delivered = dataclasses.replace(self.export, store_digest=version.digest, location=location, row_count=result)
        _set_saved_exports(store, [delivered if export == self.export else export for export in saved_exports])

    def erase_users(self, users: ForgottenUsers, context: TargetContext) -> None:
        self.history_entry.erase_users(users, context)


def list_saved_exports(connection: Connection) -> list[Export]:
    return [Export.from_json(stored) for stored in metadata.get_setting(connection, metadata.EXPORTS) or []]


def list_targets(connection: Connection) -> list[ExportTarget]:
    return [ExportTarget(export, _build_history_entry(connection, export)) for export in list_saved_exports(connection)]


def _set_saved_exports(connection: Connection, exports: list[Export]) -> None:
    metadata.set_setting(connection, metadata.EXPORTS, [export.to_json() for export in exports] or None)


def _list_other_exports(connection: Connection, destination: Destination) -> list[Export]:
    return [export for export in list_saved_exports(connection) if export.destination != destination]


def run_export(pool: Pool, export: Export, *, save: bool, replace: bool) -> int:
    """Write `export` now, record it unless `pool` is read-only, and return the number of rows."""
    from cfsql.ingest import sources  # slow to import

    destination = export.destination
    open_connection = pool.open_writer if save else pool.open_reader
    with open_connection() as connection:
        if connection.in_transaction:
            raise ConfigError("This export could contain rows that are not committed. End the transaction first.")
        for source in sources.list_saved_sources(connection):
            source.refuse_target(destination.to_json())
        if save:
            export = dataclasses.replace(export, options=_serialize_options(connection, export.options))
        can_replace = replace or _has_exported_to(connection, destination)
        with open_temp_directory() as directory, _open_rows(connection, export, directory) as rows:
            row_count = _write_rows(connection, rows, destination, replace=can_replace)
    if not pool.read_only:
        with pool.open_writer() as connection, connection.transaction():
            history_entry = _build_history_entry(connection, export, destination.get_location())
            export_history.record_export(connection, history_entry)
            if save:
                _set_saved_exports(connection, [*_list_other_exports(connection, destination), export])
    return row_count


def stop_export(connection: Connection, destination: Destination) -> None:
    """Remove the saved export to `destination`. A second call also cancels the erasure of forgotten users from it."""
    for export in list_saved_exports(connection):
        if export.destination == destination:
            if not export_history.list_locations(connection, destination):
                export_history.record_export(connection, _build_history_entry(connection, export))
            _set_saved_exports(connection, _list_other_exports(connection, destination))
            return
    pending_entries = export_history.list_pending_erasures(connection)
    other_entries = [entry for entry in pending_entries if entry.destination != destination]
    if other_entries == pending_entries:
        raise ConfigError(f"No export is saved for {destination}. `cfsql status` lists the saved exports.")
    export_history.set_pending_erasures(connection, other_entries)


@contextmanager
def _open_rows(connection: Connection, export: Export, directory: Path) -> Iterator[ExportRows]:
    """Yield the model's sorted rows of the export's kind, with their catalogue columns."""
    options = dict(export.options)
    n = options.pop("n", None)
    kind = validate_choice("what", export.kind, EXPORT_KINDS)
    if n is None:
        list_length = registry.get_record(connection, export.model_name).serving.store or DEFAULT_N
    else:
        list_length = validate_list_length(n)
    if kind == "reranked":
        items = options.pop("allow", None)
        if n is not None:
            raise ConfigError(f"n={n!r} has no meaning for what='reranked', which has every item. Leave it out.")
        parsed = RecommendOptions.from_keywords(connection, options).with_reranked_items(connection, items)
        request = RecommendRequest.for_reranking(export.model_name, parsed)
    else:
        parsed = RecommendOptions.from_keywords(connection, options)
        request = RecommendRequest(model_name=export.model_name, n=list_length, options=parsed)
    with open_batch(connection, request) as batch:
        catalog_columns = parsed.columns
        if kind == "neighbors":
            rows = batch.select_neighbors(None if n is None else list_length)
            join = batch.join_to_neighbors
            sort_column = batch.context.spec.neighbors.id_column
            catalog_columns = catalog_columns or ()
        elif kind == "audiences":
            rows = batch.select_audiences(parsed.allow)
            join = batch.join_to_audiences
            sort_column = "item_id"
            catalog_columns = catalog_columns or ()
        else:
            rows = batch.select_stored_lists()
            join = batch.join_to_lists
            sort_column = "user_id"
        item_count, catalog_bytes = measure_catalog(connection, catalog_columns)
        bytes_per_row = catalog_bytes / max(item_count, 1)
        yield wide_rows.join_catalog(
            connection, rows, join, sort_column=sort_column, bytes_per_row=bytes_per_row, directory=directory
        )


def _write_rows(connection: Connection, rows: ExportRows, destination: Destination, *, replace: bool) -> int:
    return export_writers.write(
        connection, rows.query, destination.target, table=destination.table, replace=replace, batch_size=rows.batch_size
    )


def _serialize_options(connection: Connection, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` as JSON values that have the same meaning when they are parsed again."""
    list_options = dict(options)
    n = list_options.pop("n", None)
    parsed = RecommendOptions.from_keywords(connection, list_options)
    if parsed.names.intersection(PER_USER_OPTIONS):
        raise ConfigError(
            "A saved export cannot name users in allow, exclude or recent, because their items would become outdated. "
            "Use dismiss() or record()."
        )
    values = {"n": to_python_scalar(n)} | vars(parsed)
    set_values = {name: value for name, value in values.items() if value is not None}
    return dict(json.loads(json.dumps(set_values, default=str)))


def _has_exported_to(connection: Connection, destination: Destination) -> bool:
    """Return whether `destination` is a table that this store has filled, in the database that its URL now names."""
    if destination.is_file:
        return False
    locations = export_history.list_locations(connection, destination)
    if locations:
        return destination.get_location() in locations
    # Earlier releases saved exports without recording them.
    return any(export.destination == destination for export in list_saved_exports(connection))


def _build_history_entry(connection: Connection, export: Export, location: str | None = None) -> PastExport:
    by = registry.get_record(connection, export.model_name).serving.by
    if export.kind == "neighbors" and by == "item":
        return PastExport(export.destination, location, user_columns=())
    user_columns = tuple(column for column, axis in get_id_axes(by).items() if axis == "user")
    return PastExport(export.destination, location, user_columns)
