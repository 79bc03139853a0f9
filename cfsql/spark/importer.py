"""`import_results`: loading the output of a build into a DuckDB file, which serves it like any other model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import sqlalchemy as sa

from cfsql.config.spec import resolve_model
from cfsql.errors import DataError, QueryError
from cfsql.expressions import Expr, Query, order_by_names, select_labeled
from cfsql.ids import IdType, to_text
from cfsql.ingest.events import add_events, cast_to_stored_types
from cfsql.ingest.options import ID_ROLES
from cfsql.ingest.ratings import exclude_erased_users, store_ratings, widen_id_types
from cfsql.ingest.report import LoadReport
from cfsql.ingest.staging import StagedRatings
from cfsql.ingest.table import select_all_columns
from cfsql.pipeline import building, planning
from cfsql.pipeline.lock import refresh_lock
from cfsql.pipeline.refresh_log import RefreshLog
from cfsql.pipeline.report import ModelReport, RefreshReport, time_stage
from cfsql.schema import CATALOG, DISMISSED, PAIR_COLUMNS, SESSION_COLUMN, ModelTables, get_id_axes, validate_model_name
from cfsql.spark.engine import Spark
from cfsql.spark.exchange import scan_parquet_directory
from cfsql.spark.location import Location, to_file_url
from cfsql.spark.manifest import MANIFEST_COLUMN, MANIFEST_PART, BuildReport, find_manifest, parse_manifest
from cfsql.storage import erasure, model_objects, registry
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.lease import StoreLease
from cfsql.storage.opening import ConnectOptions, open_file
from cfsql.training import stages
from cfsql.training.context import BuildContext


@dataclass(frozen=True)
class _LocalBuild:
    """A build's output in a `directory` on this machine."""

    directory: Path
    manifest: BuildReport

    @property
    def scale(self) -> tuple[float, float] | None:
        if self.manifest.scale is None:
            return None
        low, high = self.manifest.scale
        return low, high

    def scan_part(self, connection: Connection, part: str) -> sa.FromClause:
        return select_all_columns(connection, scan_parquet_directory(self.directory / part))


def import_results(
    path: str | os.PathLike[str],
    results: str | os.PathLike[str],
    name: str = "top",
    *,
    spark: Spark | None = None,
    threads: int | None = None,
    memory_limit: str | None = None,
    timeout: float = 30,
) -> RefreshReport:
    """Load the build at `results` into the DuckDB file at `path` as the model `name`, in one transaction.

    The file is created if it does not exist. A local directory needs no Spark; other results are fetched through it.
    """
    validate_model_name(name)
    store_path = Path(path).expanduser().absolute()
    options = ConnectOptions(threads, memory_limit, timeout)
    location = Location.from_argument(results)
    model_report = ModelReport(name, "built", "spark")
    report = RefreshReport([model_report])
    with ExitStack() as stack:
        directory = location.local_path
        if directory is None:
            spark = spark or stack.enter_context(Spark())
            directory = stack.enter_context(spark.create_staging_directory())
            _download_results(spark, location, directory)
        build = _open_complete_build(directory, location, options)
        with _open_logged_transaction(store_path, options, report) as connection:
            model_report.stages |= build.manifest.stages
            with time_stage(model_report.stages, "import"):
                _import_build(connection, build, model_report)
    return report


@contextmanager
def _open_logged_transaction(path: Path, options: ConnectOptions, report: RefreshReport) -> Iterator[Connection]:
    """Yield a connection in a transaction, under the refresh lock. The outcome is logged in cf_refreshes."""
    log = RefreshLog(report)
    with (
        StoreLease(path, options) as lease,
        refresh_lock(path),
        log.track_run(lease),
        lease.acquire() as connection,
        connection.transaction(),
    ):
        yield connection
        log.record_models(connection)
        log.record_success(connection)


def _commit_model(
    context: BuildContext, build: _LocalBuild, ratings: sa.FromClause, events: sa.FromClause | None, report: ModelReport
) -> None:
    """Publish the model as built from `ratings` and `events`, so that a refresh rebuilds it if the store has others."""
    connection = context.connection
    ratings_fingerprint = None
    if connection.get_column_types(ratings) == connection.get_column_types(build.scan_part(connection, "ratings")):
        ratings_fingerprint = planning.compute_fingerprint(connection, ratings)
    # The build had no dismissals and no catalogue text.
    no_dismissals = sa.select(*DISMISSED.c[PAIR_COLUMNS]).limit(0).subquery()
    inputs = planning.Inputs(
        ratings=ratings_fingerprint,
        events=None if events is None else planning.compute_fingerprint(connection, events),
        dismissed=planning.compute_fingerprint(connection, no_dismissals),
        catalog=planning.compute_fingerprint(connection, CATALOG),
        words=None,
        has_cold_start_items=False,
        scale=build.scale,
        schema=context.tables.schema,
    )
    record = replace(registry.get_record(connection, report.model), built=inputs.make_build_record(context.spec))
    building.commit_model(connection, record, save_tuning=False)
    if registry.has_events(connection):  # the store may have had events before this import
        model_objects.enable_events(connection)
    erasure.delete_derived_rows(connection)
    building.record_row_counts(context, report)


def _make_unfinished_error(location: Location) -> DataError:
    return DataError(f"{location} contains no finished build. Give the output of a completed `cfsql spark build`.")


def _download_results(spark: Spark, location: Location, directory: Path) -> None:
    with spark.open_executor("fetching results") as executor:
        manifest = find_manifest(executor, location)
        if manifest is None or not manifest.finished:
            raise _make_unfinished_error(location)
        for part in (*manifest.rows, MANIFEST_PART):
            location.get_part(part).read_frame(executor).write.parquet(to_file_url(directory / part))
        if find_manifest(executor, location) != manifest:  # another build started during the download
            raise _make_unfinished_error(location)


def _read_finished_manifest(connection: Connection, directory: Path, location: Location) -> BuildReport:
    """Read the manifest in `directory`. Messages name `location`, of which it may be a copy."""
    try:
        text = connection.fetch_scalar(sa.select(scan_parquet_directory(directory / MANIFEST_PART, [MANIFEST_COLUMN])))
    except QueryError as error:
        raise _make_unfinished_error(location) from error
    manifest = parse_manifest(text, location)
    if not manifest.finished:
        raise _make_unfinished_error(location)
    return manifest


def _open_complete_build(directory: Path, location: Location, options: ConnectOptions) -> _LocalBuild:
    """Return the build in `directory`, after checking each part's row count against the manifest."""
    with closing(open_file(None, options)) as connection:
        manifest = _read_finished_manifest(connection, directory, location)
        for part, expected_count in manifest.rows.items():
            row_count = 0
            if any((directory / part).glob("*.parquet")):
                row_count = connection.count_rows(scan_parquet_directory(directory / part))
            if row_count != expected_count:
                raise DataError(
                    f"{location.get_part(part)} has {row_count:,} rows, but the build wrote {expected_count:,}. "
                    "Copy all of its files again."
                )
    return _LocalBuild(directory, manifest)


def _import_build(connection: Connection, build: _LocalBuild, report: ModelReport) -> None:
    model = build.manifest.model
    has_events = "events" in build.manifest.rows
    model_objects.define_model(connection, report.model, model)
    widen_id_types(connection, _get_text_id_types(connection, build, "events" if has_events else "ratings"))
    tables = ModelTables.for_model(report.model, read_schema_info(connection))
    context = BuildContext(connection, resolve_model(model), tables)
    with ExitStack() as stack:
        ratings = stack.enter_context(connection.create_temp_table(_select_part(context, build, "ratings"), "ratings"))
        events = None
        if has_events:
            query = sa.select(cast_to_stored_types(connection, build.scan_part(connection, "events")))
            if tables.schema.sessions and SESSION_COLUMN not in query.selected_columns:
                query = query.add_columns(to_text(sa.null()).label(SESSION_COLUMN))
            events = stack.enter_context(connection.create_temp_table(query, "events"))
            context = replace(context, tables=replace(tables, events_name=events.name))
        _store_interactions(connection, ratings, events, build.scale)
        # Recomputed, because their checksums use DuckDB's hash and need a pass over the ratings anyway.
        build_tables = replace(context.tables, ratings_name=ratings.name, dismissed_name=None)
        stages.build_statistics(replace(context, tables=build_tables), build.scale)
        _create_result_tables(context, build)
        location = Location.from_argument(build.directory)
        if _read_finished_manifest(connection, build.directory, location) != build.manifest:
            raise _make_unfinished_error(location)  # another build replaced it during the import
        _commit_model(context, build, ratings, events, report)


def _get_text_id_types(connection: Connection, build: _LocalBuild, part: str) -> dict[str, IdType]:
    """Return the `IdType` of each role whose ids are text in `part`."""
    column_types = connection.get_column_types(build.scan_part(connection, part))
    id_types: dict[str, IdType] = {}
    for role in ID_ROLES:
        if column_types.get(f"{role}_id") == "VARCHAR":
            id_types[role] = "names" if role in build.manifest.names else "text"
    return id_types


def _select_part(context: BuildContext, build: _LocalBuild, part: str) -> Query:
    """Select the rows of `part`, in the column types that a refresh would produce."""
    axes = get_id_axes(context.spec.neighbors.by)
    columns: dict[str, Expr] = {}
    for name, column in build.scan_part(context.connection, part).c.items():
        if name in axes:
            columns[name] = sa.cast(column, context.tables.schema.get_sql_type(axes[name]))
        elif name == "rank":
            columns[name] = sa.cast(column, sa.BigInteger)
        else:
            columns[name] = column
    return select_labeled(columns)


def _store_interactions(
    connection: Connection, ratings: sa.FromClause, events: sa.FromClause | None, scale: tuple[float, float] | None
) -> None:
    """Add the rows to cf_ratings and cf_events as a load would."""
    staged = StagedRatings(rows=ratings, count=0, report=LoadReport(kind="ratings"), lines=events)
    staged = exclude_erased_users(connection, staged)
    if staged.lines is not None:
        add_events(connection, staged.lines, is_implicit=False, pair_count=0)
    store_ratings(connection, staged.rows, scale)


def _create_result_tables(context: BuildContext, build: _LocalBuild) -> None:
    model_objects.drop_relation(context.connection, context.tables.get_name("recommendations"))
    sort_columns = {
        "neighbors": (context.spec.neighbors.id_column, "neighbor_id"),
        "recommendations": ("user_id", "rank"),
    }
    for part, columns in sort_columns.items():
        if part in build.manifest.rows:
            rows = _select_part(context, build, part).subquery(f"built_{part}")
            context.create_table(part, order_by_names(sa.select(rows), *columns))
