"""Deciding which stages of a model a refresh must run.

A stage is stale if the digest of its SQL has changed, or the fingerprint of an input table that this SQL reads.
"""

from __future__ import annotations

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import ModelSpec, resolve_model
from cfsql.errors import CfsqlError, DataError, NotReadyError, StoreError
from cfsql.evaluation import tuning
from cfsql.pipeline.report import REBUILT_STATUSES, ModelReport, format_error
from cfsql.queries.catalog import select_catalog_text
from cfsql.queries.cold_start import select_cold_start_items
from cfsql.queries.digests import compute_lists_digest, compute_neighbors_digest
from cfsql.queries.dismissals import select_active_dismissals
from cfsql.queries.rules import Rules
from cfsql.queries.statistics import aggregate_checksum
from cfsql.schema import CATALOG, DISMISSED, EVENTS, RATINGS, ModelTables, SchemaInfo, declare_events
from cfsql.storage import metadata, model_objects, registry
from cfsql.storage.build_record import EVENTS_EMPTY, BuildRecord, Fingerprint
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.registry import ModelRecord

# For each input table, the field of `BuildRecord` that covers what the neighbours' SQL reads from it.
_NEIGHBOR_INPUTS = {RATINGS.name: "ratings", EVENTS.name: "events", DISMISSED.name: "dismissed", CATALOG.name: "words"}
# For queries that read only the fixed tables, and so do not depend on a model's name.
_PLACEHOLDER_NAME = "any"


def compute_fingerprint(connection: Connection, table: sa.FromClause) -> Fingerprint:
    """Scan `table`, so that the result also reflects changes by plain SQL."""
    column_types = connection.get_column_types(table)
    query = sa.select(func.count(), aggregate_checksum(*map(sa.column, column_types))).select_from(table)
    row_count, checksum = connection.fetch_one(query)
    type_list = " ".join(f"{column}:{column_type}" for column, column_type in column_types.items())
    return Fingerprint(row_count, str(checksum), type_list)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Everything that a model is built from, besides its settings."""

    ratings: Fingerprint | None  # None if it is unknown, as it can be for an imported build
    events: Fingerprint | None  # None if there are no events
    dismissed: Fingerprint | None  # None if the store's format has no cf_dismissed
    catalog: Fingerprint
    words: Fingerprint | None  # None if the catalogue has no text
    has_cold_start_items: bool
    scale: tuple[float, float] | None
    schema: SchemaInfo

    @classmethod
    def from_store(cls, connection: Connection) -> Inputs:
        schema = read_schema_info(connection)
        # The subqueries leave out any columns that the user has added.
        ratings = compute_fingerprint(connection, sa.select(RATINGS).subquery())
        events = None
        if registry.has_events(connection):
            events = compute_fingerprint(
                connection, sa.select(declare_events(EVENTS.name, sessions=schema.sessions)).subquery()
            )
        dismissed = None
        if schema.dismissals:
            dismissed = compute_fingerprint(connection, select_active_dismissals(DISMISSED).distinct().subquery())
        words = None
        has_cold_start_items = False
        if schema.text_columns:
            words = compute_fingerprint(connection, select_catalog_text(schema).subquery())
            tables = ModelTables.for_model(_PLACEHOLDER_NAME, schema, events=events is not None)
            has_cold_start_items = connection.has_rows(select_cold_start_items(tables).subquery())
        return cls(
            ratings=ratings,
            events=events,
            dismissed=dismissed,
            catalog=compute_fingerprint(connection, CATALOG),
            words=words,
            has_cold_start_items=has_cold_start_items,
            scale=metadata.get_scale(connection),
            schema=schema,
        )

    @property
    def rating_count(self) -> int:
        return 0 if self.ratings is None else self.ratings.row_count

    def get_tables(self, model_name: str, spec: ModelSpec) -> ModelTables:
        """Return the tables that a build from these inputs reads and writes."""
        reads_events = self.events is not None or spec.neighbors.reads_orders
        return ModelTables.for_model(model_name, self.schema, events=reads_events)

    def make_build_record(self, spec: ModelSpec) -> BuildRecord:
        """Return the record of a build of `spec` from these inputs, without its SQL hashes."""
        events: Fingerprint | str | None = self.events
        if events is None and spec.neighbors.reads_orders:
            events = EVENTS_EMPTY
        dismissed: tuple[str, ...] = ()
        if self.dismissed is not None:
            dismissed = (str(self.dismissed.row_count), self.dismissed.checksum)
        # The SQL always depends on the catalogue's columns. Only a rule makes the lists depend on its rows.
        rules = Rules.from_config(spec.rules, ModelTables.for_model(_PLACEHOLDER_NAME, self.schema))
        reads_words = spec.neighbors.words_weight or (spec.neighbors.matches_cold_start and self.has_cold_start_items)
        return BuildRecord(
            settings=vars(spec.model),
            ratings=self.ratings,
            events=events,
            dismissed=dismissed,
            catalog=self.catalog if rules.reads_catalog else self.catalog.column_types,
            words=self.words if reads_words else None,
            scale=self.scale,
        )


@dataclass
class BuildPlan:
    """The work that one model needs. `report.status` says which stages run."""

    record: ModelRecord
    report: ModelReport
    needs_tuning: bool
    error: CfsqlError | None = None

    @property
    def is_due(self) -> bool:
        """Whether there is anything to build. It is False once the build has failed."""
        return self.report.status in REBUILT_STATUSES

    @property
    def reuses_neighbors(self) -> bool:
        return self.report.status == "rescored"

    def mark_failed(self, error: CfsqlError) -> None:
        """Skip this model from now on. A StoreError affects every model, so it is raised instead."""
        if isinstance(error, StoreError):
            raise error
        self.error = error
        self.report.status = "failed"
        self.report.error = format_error(error)


def list_changes(inputs: Inputs, record: ModelRecord) -> list[str]:
    """Return the names of the inputs, and "settings", that have changed since the last build of `record`."""
    effective_model = record.effective
    changes = record.require_build().list_changed_inputs(inputs.make_build_record(resolve_model(effective_model)))
    if record.serving != effective_model:
        changes.insert(0, "settings")
    return changes


def has_changed_sql(inputs: Inputs, record: ModelRecord) -> bool:
    """Return whether this release generates different SQL for the settings that `record` was built with."""
    built = record.require_build()
    spec = record.spec
    tables = record.get_tables(inputs.schema)
    if built.neighbors_sql_hash != compute_neighbors_digest(spec, tables, inputs.scale).sql_hash:
        return True
    return built.lists_sql_hash != compute_lists_digest(spec, tables, inputs.scale).sql_hash


def plan_build(connection: Connection, inputs: Inputs, record: ModelRecord, engine_name: str, force: bool) -> BuildPlan:
    changes = ["ratings"] if record.built is None else list_changes(inputs, record)
    has_changed_rows = "ratings" in changes or "events" in changes
    needs_tuning = record.defined.auto and tuning.is_tuning_stale(connection, record, has_changed_rows, engine_name)
    if force or needs_tuning or _needs_full_build(connection, inputs, record, changes):
        status = "built"
    elif changes or has_changed_sql(inputs, record) or record.spec.rules.depends_on_clock:
        status = "rescored"
    else:
        status = "unchanged"
    return BuildPlan(record, ModelReport(record.name, status), needs_tuning)


def _needs_full_build(connection: Connection, inputs: Inputs, record: ModelRecord, changes: list[str]) -> bool:
    """Return whether the neighbour table is absent or stale, or any object of the model has been dropped."""
    if record.built is None:
        return True
    spec = resolve_model(record.effective)
    digest = compute_neighbors_digest(spec, inputs.get_tables(record.name, spec), inputs.scale)
    if digest.sql_hash != record.built.neighbors_sql_hash:
        return True
    if any(_NEIGHBOR_INPUTS[table] in changes for table in digest.input_tables):
        return True
    return bool(model_objects.find_missing_objects(connection, record))


def check_ratings(connection: Connection, inputs: Inputs) -> None:
    """Refuse an empty store, and ratings outside the declared scale, which plain SQL can write."""
    if not inputs.rating_count and inputs.events is None:
        raise NotReadyError("cf_ratings is empty, so there is nothing to build from. Load ratings, or save a source.")
    if inputs.scale is None:
        return
    low, high = inputs.scale
    rating = RATINGS.c.rating
    query = sa.select(RATINGS.c.user_id, RATINGS.c.item_id, rating).where(sa.or_(rating < low, rating > high))
    invalid_rows = connection.fetch_all(query.limit(1))
    if invalid_rows:
        ((user, item, value),) = invalid_rows
        raise DataError(
            f"User {user!r} rated item {item!r} {value:g}, outside the declared scale {low:g} to {high:g}. "
            "Correct that row in cf_ratings, or load with a wider scale."
        )
