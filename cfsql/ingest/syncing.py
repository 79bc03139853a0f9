"""Synchronize the store with a saved source.

`fetch_source` does the slow reading, and needs the store only for a source inside it. `apply_source` then stores the
differences from the previous read, which `sync_state` records.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import DuckType, copy_to_parquet, insert_by_name
from cfsql.errors import DataError, SourceShrankError
from cfsql.expressions import Expr
from cfsql.ids import to_text
from cfsql.ingest import catalog, catalog_merge, ratings, sources, sync_state
from cfsql.ingest.readers.files import scan_parquet
from cfsql.ingest.report import LoadReport
from cfsql.ingest.sources import Source
from cfsql.ingest.staging import StagedRatings
from cfsql.ingest.sync_ratings import apply_rating_changes
from cfsql.ingest.table import select_all_columns
from cfsql.queries.event_rows import select_event_rows
from cfsql.schema import CATALOG, SETTINGS, SOURCED_EVENTS, WITHDRAWN
from cfsql.storage import metadata, registry
from cfsql.storage.connection import Connection, make_temp_name


@dataclass(frozen=True)
class Fetched:
    """A source's validated rows, which are read from Parquet files."""

    source: Source
    staged: StagedRatings
    fingerprint: str


def fetch_source(
    connection: Connection, source: Source, output_directory: Path, rating_columns: Mapping[str, str] | None = None
) -> Fetched:
    """Read and validate `source` into files in `output_directory`. Unless it is `in_store`, any connection works."""

    def write_parquet(rows: sa.FromClause) -> sa.FromClause:
        path = output_directory / f"{make_temp_name(source.kind)}.parquet"
        connection.execute(copy_to_parquet(sa.select(rows), path))
        return select_all_columns(connection, scan_parquet(path))

    def compute_checksum(columns: Iterable[Expr]) -> object:
        return connection.fetch_scalar(sa.select(func.sum(func.hash(*columns))))

    with ExitStack() as stack:
        staged = sources.stage_source(connection, stack, source, rating_columns or {})
        rows = write_parquet(staged.rows)
        checksums = [compute_checksum(sync_state.get_state_columns(connection, source.kind, rows).values())]
        lines = staged.lines
        if lines is not None and staged.is_implicit and not staged.report.repeats:
            lines = select_event_rows(rows).subquery()  # the pairs represent these lines in full
        elif lines is not None:
            lines = write_parquet(lines)
            checksums.append(compute_checksum(lines.c))
    fingerprint = ":".join(map(str, [staged.count, *checksums]))
    return Fetched(source, dataclasses.replace(staged, rows=rows, lines=lines), fingerprint)


def apply_source(connection: Connection, fetched: Fetched, *, force: bool = False) -> LoadReport:
    """Store what changed since the previous read, in one transaction. Without `force`, raise if the source shrank."""
    source = fetched.source
    staged = fetched.staged
    if source.kind == "ratings":
        staged = ratings.exclude_erased_users(connection, staged)
    unchanged_report = dataclasses.replace(staged.report, unchanged=staged.count)
    if source not in sources.list_saved_sources(connection):
        return dataclasses.replace(unchanged_report, notes=[f"{source} is no longer the saved source."])
    if not source.columns:
        sources.write_definition(connection, dataclasses.replace(source, columns=list(staged.columns)))
    previous_fingerprint = sync_state.get_fingerprint(connection, source.kind)
    if previous_fingerprint == fetched.fingerprint:
        return unchanged_report

    is_first_read = previous_fingerprint is None
    changes_query = sync_state.select_changes(connection, source.kind, staged.rows, is_first_read=is_first_read)
    with connection.transaction(), connection.create_temp_table(changes_query) as changes:
        if not force:
            _check_row_count(connection, fetched, changes, is_first_read=is_first_read)
        if source.kind == "ratings":
            if not (force or is_first_read):
                _check_line_count(connection, fetched)
            report = apply_rating_changes(connection, staged, changes, is_first_read=is_first_read)
        else:
            report = _apply_item_changes(connection, fetched, changes, force=force)
        sync_state.record_changes(connection, changes)
        sync_state.set_fingerprint(connection, source.kind, fetched.fingerprint)
        sizes = {
            f"source {source.kind}": fetched.staged.count,
            f"source {source.kind} lines": fetched.staged.line_count,
        }
        metadata.record_sizes(connection, sizes, reset=force or is_first_read)
    return report if source.kind == "ratings" else catalog.add_match_counts(connection, report)


def _check_row_count(connection: Connection, fetched: Fetched, changes: sa.FromClause, *, is_first_read: bool) -> None:
    """Raise if the source is empty, has under half of its recent maximum, or lost over half of its previous rows."""
    source = fetched.source
    row_count = fetched.staged.count
    previous_count = connection.fetch_scalar(sa.select(func.count()).where(sync_state.has_kind(source.kind)))
    recent_maximum = previous_count
    removed_count = 0
    if not is_first_read:  # a source that was just saved may have other rows on purpose
        recent_maximum = max(previous_count, metadata.get_recent_maximum(connection, f"source {source.kind}"))
        removed_count = connection.fetch_scalar(sa.select(func.count()).where(changes.c.row_hash.is_(None)))
    if fetched.staged.line_count == 0 or 2 * row_count < recent_maximum or 2 * removed_count > previous_count:
        removed_text = f", of which {removed_count:,} are gone" if removed_count else ""
        raise SourceShrankError(
            f"The {source.kind} source, {source}, has {row_count:,} usable rows where it had {recent_maximum:,}"
            f"{removed_text}, so nothing was changed. Check the source; if it is right, refresh with force."
        )


def _check_line_count(connection: Connection, fetched: Fetched) -> None:
    """Raise if the source has under half of its recent lines, which can happen while it still has every pair."""
    line_count = fetched.staged.line_count
    previous_count = connection.count_rows(SOURCED_EVENTS)
    recent_maximum = max(previous_count, metadata.get_recent_maximum(connection, "source ratings lines"))
    if 2 * line_count < recent_maximum:
        raise SourceShrankError(
            f"The ratings source, {fetched.source}, has {line_count:,} usable lines where it had {recent_maximum:,}, "
            "so nothing was changed. Check the source; if it is right, refresh with force."
        )


def _apply_item_changes(connection: Connection, fetched: Fetched, changes: sa.FromClause, *, force: bool) -> LoadReport:
    staged = fetched.staged
    # A column that the source no longer has is emptied, because its values would become stale.
    source_names = [column.name.lower() for column in staged.rows.c]
    dropped_types = _find_dropped_columns(connection, source_names)
    if not force:
        _require_unused_columns(connection, fetched.source, dropped_types)
    metadata.set_setting(connection, sync_state.ITEM_COLUMNS, source_names)
    empty_columns = [sa.cast(sa.null(), DuckType(type_)).label(name) for name, type_ in dropped_types.items()]
    is_changed = changes.c.item_id == to_text(staged.rows.c.item_id)
    changed_rows = sa.select(staged.rows, *empty_columns).join(changes, is_changed)

    removed_ids = sa.select(changes.c.item_id).where(changes.c.row_hash.is_(None))
    removed_count = connection.fetch_scalar(sa.select(func.count()).where(to_text(CATALOG.c.item_id).in_(removed_ids)))
    with connection.create_temp_table(changed_rows) as incoming:
        result = catalog_merge.merge_items(connection, incoming, removed_ids if removed_count else None)
    _record_withdrawn_items(connection, changes)
    return dataclasses.replace(
        staged.report,
        added=result.added,
        updated=result.updated,
        unchanged=staged.count - result.added - result.updated,
        removed=removed_count,
        notes=staged.report.notes + result.notes,
    )


def _find_dropped_columns(connection: Connection, source_names: list[str]) -> dict[str, str]:
    """Return the type of each column of cf_items that the source had last time and that `source_names` lacks."""
    dropped_names = set(metadata.get_setting(connection, sync_state.ITEM_COLUMNS) or []) - set(source_names)
    types = connection.get_column_types(CATALOG)
    return {name: type_ for name, type_ in types.items() if name.lower() in dropped_names}


def _require_unused_columns(connection: Connection, source: Source, names: Iterable[str]) -> None:
    """Raise if a model's `where`, `boost` or `max_per` mentions one of the column `names`."""
    for name in names:
        for record in registry.list_records(connection).values():
            model = record.defined
            rule_text = " ".join([model.where or "", model.boost or "", *(model.max_per or ())])
            if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", rule_text):
                raise DataError(
                    f"The items source, {source}, no longer has the column {name!r}, which the model "
                    f"{record.name!r} reads, so nothing was changed. "
                    "Restore the column, or refresh with force to empty it, and change the model."
                )


def _record_withdrawn_items(connection: Connection, changes: sa.FromClause) -> None:
    """Mark the removed items in `changes` as withdrawn, and unmark the others."""
    is_changed = SETTINGS.c.value.in_(sa.select(changes.c.item_id))
    connection.execute(sa.delete(SETTINGS).where(SETTINGS.c.key == WITHDRAWN, is_changed))
    settings = sa.select(sa.literal(WITHDRAWN).label("key"), changes.c.item_id.label("value"))
    connection.execute(insert_by_name(SETTINGS.name, settings.where(changes.c.row_hash.is_(None))))
