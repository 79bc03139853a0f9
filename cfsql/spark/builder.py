"""`build`: a complete build in Spark, from and to tables or Parquet. Only counts pass through the driver."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa
import sqlalchemy as sa

from cfsql.config.model import Model
from cfsql.config.spec import ModelSpec, RankingRules, resolve_model
from cfsql.errors import ConfigError, DataError
from cfsql.expressions import Query
from cfsql.ids import to_text
from cfsql.ingest.options import LoadOptions, RoleOptions
from cfsql.pipeline.report import time_stage
from cfsql.queries import blending
from cfsql.queries.catalog import select_catalog_words
from cfsql.queries.interactions import get_all_pairs
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.statistics import build_statistics_queries
from cfsql.queries.user_batch import UserBatch
from cfsql.schema import ModelTables, SchemaInfo
from cfsql.spark.engine import Spark
from cfsql.spark.executor import SparkExecutor
from cfsql.spark.location import Location
from cfsql.spark.manifest import BuildReport
from cfsql.spark.neighbor_builder import check_neighbor_support, compute_neighbor_table
from cfsql.spark.output_writer import OutputWriter, find_replaceable_parts
from cfsql.spark.session import DataFrame
from cfsql.spark.validation import validate_ratings
from cfsql.storage import registry
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.opening import ConnectOptions
from cfsql.storage.pool import Pool
from cfsql.training.stages import check_values, compute_t_quantiles

# The length of each user's list, when a preset is passed by name.
DEFAULT_STORE = 20


class BuildOptions(RoleOptions, total=False):
    """The `LoadOptions` that apply to a DataFrame."""

    decimal: str | None
    day_first: bool | None
    skip_bad_rows: bool


def build(
    ratings: DataFrame | str | os.PathLike[str],
    output: str | os.PathLike[str],
    model: str | Model = "also_bought",
    *,
    spark: Spark | None = None,
    replace: bool = False,
    tuned_in: str | os.PathLike[str] | None = None,
    changes: Mapping[str, Any] | None = None,
    **options: Unpack[BuildOptions],
) -> BuildReport:
    """Write a model's statistics, neighbours and recommendations, together with the validated ratings.

    `ratings` is a Spark DataFrame, Parquet at a path or URL, or "table:NAME". `output` is a directory, or
    "table:NAME" for the tables NAME_neighbors and so on. `replace` overwrites an earlier build, and nothing else.
    With `tuned_in`, a DuckDB file, `model` names a model that was built there. `changes` override its settings.
    `options` are those of a load that do not describe a file format.
    """
    spec, words = _resolve_spec(model, tuned_in, changes or {})
    load_options = LoadOptions.parse("ratings", options, tuple(BuildOptions.__annotations__))
    session = getattr(ratings, "sparkSession", None)
    source_location = Location.from_argument(ratings) if session is None else None
    output_location = Location.from_argument(output)
    with ExitStack() as stack:
        spark = spark or stack.enter_context(Spark(session))
        executor = stack.enter_context(spark.open_executor("building"))
        source = ratings if source_location is None else _read_source(executor, source_location)
        scale = None if load_options.scale is None else list(load_options.scale)
        report = BuildReport(settings=vars(spec.model), scale=scale, parts=_list_parts(spec))
        possible_parts = [*report.parts, "events"]
        replaceable_parts = find_replaceable_parts(executor, output_location, possible_parts, source, replace=replace)
        writer = OutputWriter(executor, output_location, report, replaceable_parts)

        with time_stage(report.stages, "checks"):
            validated = validate_ratings(executor, source, str(source_location or "the DataFrame"), load_options)
            tables = executor.declare_tables(validated.schema, has_events=validated.events is not None)
            queries = {"ratings": validated.ratings}
            if validated.events is not None:
                queries["events"] = validated.events
                report.parts.append("events")
            elif spec.neighbors.reads_orders:
                raise ConfigError(
                    "This model reads orders or repeats, and these rows have none. Name the column with order=."
                )
            queries |= build_statistics_queries(spec.statistics, spec.popularity, tables, load_options.scale)
            _check_values_on_views(executor, spec, tables, queries)

        writer.start_build()
        with time_stage(report.stages, "statistics"):
            for part, query in queries.items():
                writer.write_part(part, executor.to_frame(query))
            if "quantiles" in _list_parts(spec):
                quantiles = compute_t_quantiles(executor.fetch_scalar, spec.neighbors, tables)
                writer.write_part("quantiles", executor.session.createDataFrame(quantiles))
        with time_stage(report.stages, "neighbors"):
            neighbors, report.pairs = compute_neighbor_table(spark, executor, spec.neighbors, tables, words)
            writer.write_part("neighbors", neighbors)
        if spec.rules.store:
            with time_stage(report.stages, "recommendations"):
                lists = _compute_all_lists(spark, executor, spec, tables, report.rows["items"])
                writer.write_part("recommendations", lists)

        report.skipped = validated.skipped_counts
        report.repeats = validated.user_row_count - report.rows["ratings"]
        report.guests = validated.guest_row_count
        report.names = list(validated.schema.names)
        report.notes = spark.notes
        writer.finish_build()
    return report


def _resolve_spec(
    model: str | Model, tuned_in: str | os.PathLike[str] | None, changes: Mapping[str, Any]
) -> tuple[ModelSpec, pa.Table | None]:
    """Return the model to build, and the catalogue's words if it reads them. Raise if it needs DuckDB."""
    words = None
    if tuned_in is not None:
        model, words = _read_tuned_model(tuned_in, model)  # type: ignore[arg-type]  # it refuses anything but a name
    elif isinstance(model, str):
        model = Model.preset(model, **{"store": DEFAULT_STORE, **changes})
    model = model.replace(**changes)
    if model.needs_ratings:
        model = model.replace(auto=False)  # `stars` is a complete model without tuning
    spec = resolve_model(model)
    check_neighbor_support(spec.neighbors)
    if model.auto:
        raise ConfigError(
            "auto=True tunes in DuckDB, which this build does not use. Refresh a sample in a DuckDB file and pass "
            "that file as tuned_in=, or set auto=False."
        )
    if model.words_weight and words is None:
        raise ConfigError(
            f"words_weight={model.words_weight:g} needs a catalogue. "
            "Take the model from a file that has one, with tuned_in=."
        )
    _refuse_catalog_rules(spec.rules)
    return spec, words


def _read_tuned_model(path: str | os.PathLike[str], name: str) -> tuple[Model, pa.Table | None]:
    """Return the model `name` with its tuned settings, and the catalogue's `word, item_id` if it reads them."""
    with (
        closing(Pool(Path(path).expanduser().absolute(), ConnectOptions(), read_only=True)) as pool,
        pool.open_reader() as connection,
    ):
        model = registry.get_record(connection, name).serving
        schema = read_schema_info(connection)
        if blending.WORDS not in blending.get_component_weights(resolve_model(model).neighbors, schema):
            return model.replace(words_weight=0), None
        words = select_catalog_words(schema).subquery()
        return model, connection.fetch_arrow(sa.select(words.c.word, to_text(words.c.item_id).label("item_id")))


def _refuse_catalog_rules(config: RankingRules) -> None:
    """Raise for the first setting in `config` that, applied by itself, reads the catalogue."""
    default_config = resolve_model(Model()).rules
    tables = ModelTables("any", SchemaInfo(text_items=True), in_duckdb=False)
    for setting, value in vars(config).items():
        single_rule = dataclasses.replace(default_config, **{setting: value})
        if Rules.from_config(single_rule, tables).reads_catalog:
            raise ConfigError(
                f"{setting}={value!r} needs the catalogue, which Spark does not have. "
                "Remove the setting, or refresh a DuckDB file with engine='spark'."
            )


def _list_parts(spec: ModelSpec) -> list[str]:
    """Return the parts that the model determines. Whether there are `events` depends on the ratings."""
    parts = ["ratings", "overall", "items", "users"]
    if spec.neighbors.parameters.max_p is not None:
        parts.append("quantiles")
    parts.append("neighbors")
    if spec.rules.store:
        parts.append("recommendations")
    return parts


def _read_source(executor: SparkExecutor, location: Location) -> DataFrame:
    files = location.list_files(executor)
    if files is None or not (files or location.is_table):
        raise DataError(f"Spark finds no ratings at {location}. Give a Parquet file or directory, or 'table:NAME'.")
    return location.read_frame(executor)


def _check_values_on_views(
    executor: SparkExecutor, spec: ModelSpec, tables: ModelTables, queries: Mapping[str, Query]
) -> None:
    """Run `check_values` on views of `queries`, so that it raises before the first write."""
    config = spec.interactions
    if config.binary and not (config.likes_only or tables.has_history):
        return  # no check can fail
    for part, query in queries.items():
        if part == "users":  # which no check reads
            continue
        frame = executor.to_frame(query)
        if part == "overall":
            # The items' query reads this one row many times. With a copy of its plan for each, planning takes minutes.
            frame = executor.session.createDataFrame(frame.collect(), frame.schema)
        executor.create_view(part, frame)
    check_values(executor.fetch_scalar, spec, tables)


def _compute_all_lists(
    spark: Spark, executor: SparkExecutor, spec: ModelSpec, tables: ModelTables, item_count: int
) -> DataFrame:
    all_users = UserBatch(tables.get_statistics("user"), get_all_pairs(spec.interactions.events, tables))
    scores = Scores(spec.scoring, tables, all_users)
    return spark.compute_lists(executor, scores, Rules.from_config(spec.rules, tables), spec.rules.store, item_count)
