"""One refresh, from the lock to the last export."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cfsql.errors import CfsqlError, ConfigError, StoreError
from cfsql.pipeline import building, planning, regression_check
from cfsql.pipeline.lock import refresh_lock
from cfsql.pipeline.planning import BuildPlan, Inputs
from cfsql.pipeline.publisher import TargetPublisher
from cfsql.pipeline.refresh_log import RefreshLog
from cfsql.pipeline.report import RefreshReport, time_stage
from cfsql.schema import CATALOG, DISMISSED, EVENTS, RATINGS, SETTINGS, VERSION_TABLE
from cfsql.storage import defaults, erasure, metadata, model_objects, registry
from cfsql.storage.connection import Connection
from cfsql.storage.copies import attach_database, copy_tables_in, copy_tables_out
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.lease import Lease
from cfsql.storage.opening import WORK_DIRECTORY_SUFFIX, open_file
from cfsql.storage.registry import ModelRecord
from cfsql.training import engine_selection
from cfsql.training.context import Engine, Progress, get_engine_name, ignore_progress

log = logging.getLogger("cfsql")

# The tables that a build in a copy reads.
_INPUT_TABLES = (VERSION_TABLE, RATINGS.name, EVENTS.name, DISMISSED.name, CATALOG.name, SETTINGS.name)


@dataclass(frozen=True, kw_only=True)
class RefreshOptions:
    """The arguments of `Database.refresh`. If `model_name` is None, all models are refreshed."""

    model_name: str | None = None
    engine: str | Engine = "auto"
    force: bool = False
    publish: str | os.PathLike[str] | None = None
    progress: Progress = ignore_progress


@dataclass(frozen=True)
class _StagedModel:
    """A model that was built in the copy. `tables` are those to copy back to the store."""

    plan: BuildPlan
    record: ModelRecord
    tables: list[str]


class _RestartTransaction(Exception):
    """Rolls back the transaction that all models share, after one of them has failed."""


class RefreshRun:
    """If `lease` is releasable, models are built in a copy, and the store is locked only to copy and to swap."""

    def __init__(self, lease: Lease, options: RefreshOptions) -> None:
        self._lease = lease
        self._options = options
        self._report = RefreshReport()
        self._log = RefreshLog(self._report)
        self._errors_by_model: dict[str, CfsqlError] = {}
        self._kernel_loader = ThreadPoolExecutor(1)
        self._checks_regression = False

    def run_refresh(self) -> RefreshReport:
        """Run every step. If a model fails, the others are built and delivered before its error is raised."""
        lease = self._lease
        # The work directory is removed before a failure is logged, which frees the space for that on a full disk.
        with (
            refresh_lock(lease.path),
            self._log.track_run(lease),
            _open_work_directory(lease.path) as directory,
            self._kernel_loader,
        ):
            publisher = TargetPublisher(
                lease.acquire, lease.release, lease.path, lease.options, self._options.force, self._report, directory
            )
            with self._erase_afterwards(publisher):
                self._run_steps(publisher, directory)
            with lease.acquire() as store:
                self._log.record_success(store)
        log.info("%s", self._report)
        self._raise_model_errors()
        return self._report

    @contextmanager
    def _erase_afterwards(self, publisher: TargetPublisher) -> Iterator[None]:
        """Erase forgotten users from every target after a block, even if the block fails."""
        try:
            yield
        except Exception:
            try:
                publisher.erase_forgotten_users()
            except (CfsqlError, OSError) as error:  # the block's error is the one to raise
                log.warning("A forgotten user could not be removed everywhere: %s", error)
            raise
        try:
            publisher.erase_forgotten_users()
        except CfsqlError as error:
            error.report = self._report  # every other step has succeeded
            raise

    def _raise_model_errors(self) -> None:
        if not self._errors_by_model:
            return
        first_error = next(iter(self._errors_by_model.values()))
        names = ", ".join(map(repr, self._errors_by_model))
        error = type(first_error)(f"Could not build {names}; any other model went on. {first_error}")
        error.report = self._report
        raise error from first_error

    def _run_steps(self, publisher: TargetPublisher, directory: Path) -> None:
        with self._lease.acquire() as store:
            has_targets = publisher.prepare_targets(store, self._options.publish)
            has_sources = metadata.has_saved_source(store)
        self._checks_regression = has_targets and not self._options.force
        if has_sources:
            with time_stage(self._report.stages, "sources"):
                self._sync_sources(directory)
        if self._lease.is_releasable:
            self._build_in_copy(directory / "work.duckdb")
        else:
            self._build_in_store()
        publisher.publish_targets()

    def _sync_sources(self, directory: Path) -> None:
        """Fetch each saved source, the external ones while the store is released, and apply all atomically."""
        from cfsql.ingest import catalog, sources, syncing

        fetched_sources = []
        with self._lease.acquire() as store:
            saved_sources = sources.list_saved_sources(store)
            rating_columns = metadata.get_setting(store, catalog.RATING_COLUMNS) or {}
            for source in saved_sources:
                if source.in_store:
                    fetched_sources.append(syncing.fetch_source(store, source, directory, rating_columns))
        self._lease.release()
        with closing(open_file(directory / "reading.duckdb", self._lease.options)) as connection:
            for source in saved_sources:
                if not source.in_store:
                    fetched_sources.append(syncing.fetch_source(connection, source, directory, rating_columns))
        with self._lease.acquire() as store, store.transaction():
            self._report.sources = [
                str(syncing.apply_source(store, fetched, force=self._options.force)) for fetched in fetched_sources
            ]
        self._lease.release()

    def _plan_builds(self, store: Connection) -> tuple[Inputs, list[BuildPlan]]:
        """Add each model to the report. Return the inputs, and the plans of the models that need work."""
        options = self._options
        inputs = Inputs.from_store(store)
        planning.check_ratings(store, inputs)
        defaults.define_default_models(store)
        defaults.upgrade_default_stars(store)
        if options.model_name is None:
            records = list(registry.list_records(store).values())
        else:
            records = [registry.get_record(store, options.model_name)]
        engine_name = get_engine_name(options.engine)
        plans = [planning.plan_build(store, inputs, record, engine_name, options.force) for record in records]
        for plan in plans:
            try:
                model_objects.check_names_are_free(store, plan.record.name)
            except ConfigError as error:
                self._record_model_error(plan, error)
        self._report.models = [plan.report for plan in plans]
        due_plans = [plan for plan in plans if plan.is_due]
        self._preload_kernel(inputs, due_plans)
        return inputs, due_plans

    def _preload_kernel(self, inputs: Inputs, plans: list[BuildPlan]) -> None:
        """Start loading the kernel in the background, if a build is likely to use it."""
        has_similarity = any(plan.record.defined.similarity for plan in plans)
        is_large = inputs.rating_count >= engine_selection.MIN_ROWS_TO_PRELOAD_KERNEL
        if has_similarity and is_large and self._options.engine in ("auto", "kernel"):
            self._kernel_loader.submit(engine_selection.load_kernel)

    def _record_model_error(self, plan: BuildPlan, error: CfsqlError) -> None:
        plan.mark_failed(error)
        self._errors_by_model[plan.record.name] = error

    def _try_build(self, connection: Connection, plan: BuildPlan, inputs: Inputs) -> ModelRecord | None:
        """Return the record of the new build, or None if this model cannot be built."""
        try:
            with connection.memory.reserve_headroom():
                return building.build_model(connection, plan, inputs, self._options.engine, self._options.progress)
        except CfsqlError as error:
            self._record_model_error(plan, error)
            return None

    def _check_and_log_models(self, store: Connection) -> None:
        """Run the last step of the transaction that swaps the models in."""
        if self._checks_regression:
            regression_check.check_sizes(store, self._errors_by_model.keys())
        self._log.record_models(store)

    def _build_in_store(self) -> None:
        with self._lease.acquire() as store:
            inputs, plans = self._plan_builds(store)
            in_user_transaction = store.in_transaction
            while True:
                # DuckDB has no savepoints, so after one model has failed, the others are built again.
                with suppress(_RestartTransaction), store.transaction(), store.table_cache.open_scope():
                    for plan in plans:
                        if plan.is_due:
                            self._build_and_commit(store, plan, inputs, can_restart=not in_user_transaction)
                    self._check_and_log_models(store)
                    return

    def _build_and_commit(self, store: Connection, plan: BuildPlan, inputs: Inputs, *, can_restart: bool) -> None:
        record = self._try_build(store, plan, inputs)
        if record is None:
            if can_restart:
                raise _RestartTransaction
            raise self._errors_by_model[plan.record.name]
        building.commit_model(store, record, save_tuning=plan.needs_tuning)

    def _build_in_copy(self, copy_path: Path) -> None:
        with time_stage(self._report.stages, "copy"), self._lease.acquire() as store:
            inputs, plans = self._plan_builds(store)
            if not plans:
                self._check_and_log_models(store)
                return
            reused_tables = [
                model_objects.get_object_name(plan.record.name, "neighbors") for plan in plans if plan.reuses_neighbors
            ]
            with attach_database(store, copy_path) as alias:
                copy_tables_out(store, alias, [*_INPUT_TABLES, *reused_tables])
        self._lease.release()

        staged_models = []
        with closing(open_file(copy_path, self._lease.options)) as connection, connection.table_cache.open_scope():
            for plan in plans:
                record = self._try_build(connection, plan, inputs)
                if record is not None:
                    model_tables = model_objects.list_model_tables(connection, record.name)
                    new_tables = [table for table in model_tables if table not in reused_tables]
                    staged_models.append(_StagedModel(plan, record, new_tables))

        with (
            time_stage(self._report.stages, "swap"),
            self._lease.acquire() as store,
            attach_database(store, copy_path, read_only=True) as alias,
            store.transaction(),
        ):
            _swap_models(store, alias, staged_models)
            self._check_and_log_models(store)


def _swap_models(store: Connection, alias: str, staged_models: list[_StagedModel]) -> None:
    """Copy models from the database `alias`, and reconcile them with the writes that happened during the build."""
    current_records = registry.list_records(store)
    schema = read_schema_info(store)
    for staged in staged_models:
        name = staged.record.name
        if name not in current_records:  # dropped during the build
            continue
        model_objects.drop_list_relations(store, name)
        copy_tables_in(store, alias, staged.tables)
        model_objects.convert_id_types(store, staged.record, schema)
        is_tuning_unchanged = current_records[name].tuning == staged.plan.record.tuning
        building.commit_model(store, staged.record, save_tuning=staged.plan.needs_tuning and is_tuning_unchanged)
    if registry.has_events(store):  # the first event may have arrived during the build
        model_objects.enable_events(store)
    erasure.delete_derived_rows(store)  # of users who were forgotten during the build


@contextmanager
def _open_work_directory(store_path: Path | None) -> Iterator[Path]:
    """Yield a private directory beside the store. Under the refresh lock, an existing one is from a killed run."""
    if store_path is None:
        directory = Path(tempfile.mkdtemp(prefix="cfsql-"))
    else:
        directory = Path(f"{store_path.resolve()}{WORK_DIRECTORY_SUFFIX}")
    shutil.rmtree(directory, ignore_errors=True)
    try:
        directory.mkdir(mode=0o700)
        yield directory
    except OSError as error:
        raise StoreError(f"{error}. Check the disk's free space and permissions.") from error
    finally:
        shutil.rmtree(directory, ignore_errors=True)
