"""Saved sources: record where the ratings or the catalogue come from, and read that location."""

from __future__ import annotations

import dataclasses
import glob
import json
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal, TypeAlias, Unpack

import duckdb
import sqlalchemy as sa

from cfsql.errors import ConfigError, DataError, QueryError
from cfsql.external import databases
from cfsql.ingest import catalog_merge, ratings, remote, sync_state
from cfsql.ingest.catalog import ITEM_NAME, RATING_COLUMNS
from cfsql.ingest.checking import require_rows
from cfsql.ingest.item_staging import stage_items
from cfsql.ingest.options import LoadOptions, SourceOptions
from cfsql.ingest.saved_columns import SavedColumns
from cfsql.ingest.staging import StagedRatings, stage_ratings
from cfsql.ingest.table import SourceTable, select_all_columns, wrap_relation
from cfsql.schema import SOURCED, SOURCED_EVENTS, WITHDRAWN
from cfsql.storage import metadata
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import query_catalog
from cfsql.storage.temp_directories import open_temp_directory
from cfsql.validation import format_value

SourceKind: TypeAlias = Literal["ratings", "items"]
KINDS: tuple[SourceKind, ...] = ("ratings", "items")
# Matches the start of a query, as opposed to a table name or a path.
QUERY_PATTERN = r"(?is)(\s|\(|--[^\n]*\n|/\*.*?\*/)*(select|with|from)\s"


@dataclass(frozen=True, kw_only=True)
class Source:
    """Files at `path`, or else a `table` or `query`, in the store or at `url`. Field names are the stored JSON keys."""

    kind: SourceKind
    path: str | None = None
    url: str | None = None
    table: str | None = None
    query: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    item_name: str = ""  # the name of the ratings' item column when a catalogue was saved
    columns: list[SavedColumns] = field(default_factory=list, compare=False)  # empty until the first read

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Source:
        return cls(**document)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def in_store(self) -> bool:
        return self.path is None and self.url is None

    def refuse_target(self, to: Mapping[str, Any]) -> None:
        """Raise if an export with the destination `to` would replace, or add to, what the next refresh reads."""
        target = to["target"]
        if self.path is not None:
            is_same = fnmatch(target, self.path) or Path(target).resolve() == Path(self.path).resolve()
        else:
            is_same = self.url == target and _strip_schema(self.table) == _strip_schema(to["table"])
        if is_same:
            raise ConfigError(
                f"The export to {target} would write into the {self.kind} source, {self}. Export elsewhere."
            )

    def __str__(self) -> str:
        if self.path:
            return self.path
        relation = f"the table {self.table!r}" if self.table else f"the query {format_value(self.query)}"
        return f"{relation} at {self.url}" if self.url else relation


def _strip_schema(table: str | None) -> str:
    _, _, name = str(table).rpartition(".")
    return name.lower()


def list_saved_sources(connection: Connection) -> list[Source]:
    """Return the saved sources, ratings first."""
    documents = [metadata.get_setting(connection, f"source_{kind}") for kind in KINDS]
    return [Source.from_json(document) for document in documents if document]


def write_definition(connection: Connection, source: Source) -> None:
    metadata.set_setting(connection, f"source_{source.kind}", source.to_json())


def save_source(connection: Connection, kind: str, source: Any, **options: Unpack[SourceOptions]) -> Source | None:
    """Save `source` as the origin of `kind`, if it can be read. None removes the saved source and keeps its rows."""
    if kind not in KINDS:
        raise ConfigError(f"A source holds 'ratings' or 'items', not {format_value(kind)}. Choose one of those.")
    if source is None:
        _remove_source(connection, kind)
        return None
    definition = _parse_source(connection, kind, source, options)
    if kind == "items":
        definition = dataclasses.replace(definition, item_name=metadata.get_setting(connection, ITEM_NAME) or "")
    for export in metadata.get_setting(connection, metadata.EXPORTS) or []:
        definition.refuse_target(export["to"])
    with ExitStack() as stack:
        staged = stage_source(connection, stack, definition, metadata.get_setting(connection, RATING_COLUMNS) or {})
        require_rows(staged.report, staged.line_count)
        column_types = connection.get_column_types(staged.rows)
    definition = dataclasses.replace(definition, columns=list(staged.columns))
    with connection.transaction():
        if kind == "ratings":
            ratings.save_column_names(connection, staged)
            ratings.declare_scale(connection, LoadOptions.parse(kind, definition.options).scale)
        else:
            catalog_merge.add_columns(connection, column_types)  # so that a rule can name them before the first refresh
        write_definition(connection, definition)
        sync_state.clear_fingerprint(connection, kind)
    return definition


def _remove_source(connection: Connection, kind: str) -> None:
    with connection.transaction():
        metadata.set_setting(connection, f"source_{kind}", None)
        sync_state.clear_fingerprint(connection, kind)
        connection.execute(sa.delete(SOURCED).where(sync_state.has_kind(kind)))
        if kind == "items":
            metadata.set_setting(connection, WITHDRAWN, None)
        else:
            connection.execute(sa.delete(SOURCED_EVENTS))


def _parse_source(connection: Connection, kind: SourceKind, source: Any, arguments: SourceOptions) -> Source:
    """Classify `source` as a URL, a query, a table or a path, and validate the `arguments` that go with it."""
    table = arguments.get("table")
    query = arguments.get("query")
    options = _normalize_options(kind, arguments)
    if databases.is_url(source):
        url = databases.validate_url(source)
        if (table is None) == (query is None):
            raise ConfigError(f"{url} is a database. Say what to read there with either table= or query=.")
        return Source(kind=kind, url=url, table=table, query=query and _strip_query(query), options=options)
    if table is not None or query is not None:
        raise ConfigError("table= and query= go with a URL. Give one in this file as the source itself.")
    if not isinstance(source, str | os.PathLike) or source == "-":
        raise ConfigError(
            f"A refresh could not read this {type(source).__name__} again. "
            "Give a table, a query, a file pattern or a URL, or load it once instead."
        )
    if isinstance(source, str) and re.match(QUERY_PATTERN, source):
        _require_single_select(source)
        return Source(kind=kind, query=_strip_query(source), options=options)
    if isinstance(source, str) and _has_table(connection, source):
        return Source(kind=kind, table=source, options=options)
    return Source(kind=kind, path=_resolve_pattern(source), options=options)


def _normalize_options(kind: SourceKind, arguments: SourceOptions) -> dict[str, Any]:
    """Return the validated load options as JSON values, so that a source equals itself after it is saved."""
    load_arguments = {name: value for name, value in arguments.items() if name not in ("table", "query")}
    load_options = LoadOptions.parse(kind, load_arguments)
    values = {name: getattr(load_options, name) for name, value in load_arguments.items() if value is not None}
    return dict(json.loads(json.dumps(values)))


def _resolve_pattern(pattern: str | os.PathLike[str]) -> str:
    """Return the absolute form of a path or a glob that matches a file."""
    path = Path(pattern).expanduser()
    if os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it accepts a name of any length
        return str(Path.cwd() / path)
    if not glob.glob(str(path), recursive=True):  # noqa: PTH207
        raise DataError(f"There is no table, view or file {format_value(str(pattern))}. Check the name.")
    return str(Path(glob.escape(str(Path.cwd()))) / path)


def _has_table(connection: Connection, qualified_name: str) -> bool:
    schema_name, _, table_name = qualified_name.lower().rpartition(".")
    rows = query_catalog(
        connection, "duckdb_columns", "schema_name", "table_name", schema_name=sa.column("schema_name")
    )
    return (schema_name or "main", table_name) in {(schema.lower(), table.lower()) for schema, table in rows}


def _strip_query(query: str) -> str:
    return query.strip().rstrip(";")


def _require_single_select(query: str) -> None:
    try:
        statements = duckdb.extract_statements(query)
    except duckdb.Error as error:
        raise ConfigError(f"{format_value(query)} is not valid SQL: {error}. Correct it.") from error
    if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
        raise ConfigError(f"{format_value(query)} is not a single SELECT. Give one query that only reads.")


def stage_source(
    connection: Connection, stack: ExitStack, source: Source, rating_columns: Mapping[str, str]
) -> StagedRatings:
    """Read and validate `source`. `rating_columns` are the names of the loaded ratings' columns by role."""
    options = LoadOptions.parse(source.kind, source.options)
    data: SourceTable | str | None = source.path
    if source.url:
        temp_directory = stack.enter_context(open_temp_directory())
        data = remote.read_table(connection, source.url, source.table, source.query, temp_directory)
    elif source.in_store:
        data = _copy_local_relation(connection, stack, source)
    if source.kind == "ratings":
        return stage_ratings(connection, stack, data, options, names=(), saved=source.columns)
    return stage_items(
        connection,
        stack,
        data,
        options,
        item_name=source.item_name,
        rating_columns=rating_columns,
        is_store=False,
        saved=source.columns,
    )


def _copy_local_relation(connection: Connection, stack: ExitStack, source: Source) -> SourceTable:
    """Copy the table or query of `source`, because a view may return its rows in another order on each read."""
    relation: sa.FromClause
    if source.query:
        relation = sa.func.query(source.query).table_valued()
    else:
        relation = databases.parse_table_name(source.table or "")
    try:
        rows = select_all_columns(connection, sa.select(sa.text("*")).select_from(relation).subquery())
        copy = stack.enter_context(connection.create_temp_table(sa.select(rows)))
    except QueryError as error:
        raise DataError(f"Cannot read {source}: {error}. Correct it, or save another source.") from error
    return wrap_relation(connection, copy, str(source))
