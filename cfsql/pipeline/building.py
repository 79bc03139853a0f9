"""Running one model's `BuildPlan`, and putting the result into service."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import resolve_model
from cfsql.evaluation import tuning
from cfsql.evaluation.folds import Dataset
from cfsql.pipeline.diagnostics import collect_warnings
from cfsql.pipeline.planning import BuildPlan, Inputs
from cfsql.pipeline.report import ModelReport, time_stage
from cfsql.queries.digests import compute_lists_digest, compute_neighbors_digest
from cfsql.queries.sessions import count_anonymous_rows
from cfsql.storage import conditions, model_objects, registry
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.registry import ModelRecord
from cfsql.training import engine_selection, limits, stages
from cfsql.training.context import BuildContext, Engine, Progress, get_engine_name


def build_model(
    connection: Connection, plan: BuildPlan, inputs: Inputs, engine: str | Engine, progress: Progress
) -> ModelRecord:
    """Replace one model's tables and fill in `plan.report`. Return the record to pass to `commit_model`."""
    record = plan.record
    report = plan.report

    def report_progress(stage: str, fraction_done: float) -> None:
        progress(f"{plan.record.name}: {stage}", fraction_done)

    conditions.check_model(connection, record.defined)
    if plan.needs_tuning:
        with time_stage(report.stages, "tuning"):
            data = Dataset.from_store(connection, record.defined)
            result = tuning.choose_settings(connection, record.defined, data, get_engine_name(engine), report_progress)
        record = replace(record, tuning=result.to_record())
        report.tuned = result.reason

    spec = resolve_model(record.effective)
    tables = inputs.get_tables(record.name, spec)
    with BuildContext(connection, spec, tables, report_progress).aggregate_pairs() as context:
        _run_stages(context, plan, inputs, engine)
        record_row_counts(context, report)
        report.notes = collect_warnings(connection, spec, context.tables, is_auto=record.defined.auto)
        report.notes += getattr(engine, "notes", [])  # only Spark has any
    return replace(record, built=inputs.make_build_record(spec))


def _run_stages(context: BuildContext, plan: BuildPlan, inputs: Inputs, engine: str | Engine) -> None:
    report = plan.report
    with time_stage(report.stages, "statistics"):
        context.progress("statistics", 0)
        stages.build_statistics(context, inputs.scale)
        limits.check_stored_lists(context)
        if isinstance(engine, str):
            engine = engine_selection.choose_local_engine(context, engine)
    report.engine = engine.name
    if not plan.reuses_neighbors:
        with time_stage(report.stages, "neighbors"):
            stages.build_neighbors(context, engine)
    with time_stage(report.stages, "recommendations"):
        model_objects.drop_list_relations(context.connection, plan.record.name)
        stages.build_candidates(context)
        if context.spec.rules.store:
            stages.build_recommendations(context, engine, context.spec.rules.store)


def record_row_counts(context: BuildContext, report: ModelReport) -> None:
    """Set the counts and the coverage in `report` from the model's tables."""
    connection = context.connection
    spec = context.spec
    item_count = context.count_ids("item")
    report.ratings = connection.fetch_scalar(sa.select(context.tables.global_stats.c.n_ratings))
    if (events := context.tables.session_events) is not None and spec.neighbors.reads_sessions:
        report.ratings += connection.fetch_scalar(count_anonymous_rows(events))
    report.items = item_count
    report.users = context.count_ids("user")
    report.neighbors = connection.count_rows(context.neighbor_table)
    if spec.rules.store:
        counts = sa.select(func.count(), func.count(context.tables.recommendations.c.item_id.distinct()))
        report.recommendations, covered_count = connection.fetch_one(counts)
        report.coverage = min(covered_count / item_count, 1)  # item_count excludes cold-start items
    elif spec.neighbors.by == "item" and spec.neighbors.stores_pairs:
        covered_count = connection.fetch_scalar(sa.select(func.count(context.neighbor_table.c.neighbor_id.distinct())))
        report.coverage = covered_count / item_count


def commit_model(connection: Connection, record: ModelRecord, *, save_tuning: bool) -> None:
    """Install the views and macros of a model whose tables exist, and save its build in cf_models."""
    spec = record.spec
    tables = record.get_tables(read_schema_info(connection))
    model_objects.install_objects(connection, spec.model, tables)
    built = record.require_build()
    built = replace(
        built,
        neighbors_sql_hash=compute_neighbors_digest(spec, tables, built.scale).sql_hash,
        lists_sql_hash=compute_lists_digest(spec, tables, built.scale).sql_hash,
    )
    columns: dict[str, object] = {"built": built, "refreshed_at": registry.get_utc_now()}
    if save_tuning:
        columns["tuning"] = record.tuning
    registry.update_record(connection, record.name, **columns)
