"""An item's or a user's nearest neighbours."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import TYPE_CHECKING

from cfsql.config.spec import ModelSpec
from cfsql.dialects.duckdb import to_sql
from cfsql.errors import ConfigError
from cfsql.ids import Axis, Id, format_id
from cfsql.queries.similar_ids import NeighborRanker, join_neighbor_catalog, select_similar
from cfsql.schema import ModelTables
from cfsql.serving import cache
from cfsql.serving.calls import (
    call_macro,
    diagnose_model_errors,
    make_parameter,
    run_statement,
    unnest_parameter,
    validate_list_length,
)
from cfsql.serving.options import RecommendOptions
from cfsql.storage.connection import Connection
from cfsql.storage.pool import OpenFile
from cfsql.training.context import BuildContext

if TYPE_CHECKING:
    import pandas as pd


def find_similar(
    connection: Connection,
    file: OpenFile,
    axis: Axis,
    requested_id: Id,
    n: int,
    model_name: str | None,
    options: RecommendOptions,
) -> pd.DataFrame:
    """Return the neighbours from a model's stored list, or with no `model_name`, from the current interactions."""
    raw_id = format_id(requested_id)
    n = validate_list_length(n)
    options.check_neighbor_options(axis)
    if (frame := _read_cache(file, axis, raw_id, n, model_name, options)) is not None:
        return frame
    options.check_catalog(connection)
    if model_name is None:
        return _run_query(BuildContext.for_live_comparison(connection, axis), raw_id, n, options, is_built=False)
    if not options.names:
        frame = call_macro(connection, model_name, "similar", raw_id, n=n)
        _check_axis(model_name, "item" if "item_id" in frame else "user", axis)
        return frame
    with diagnose_model_errors(connection, model_name):
        context = BuildContext.for_built_model(connection, model_name)
        _check_axis(model_name, context.spec.neighbors.by, axis)
        return _run_query(context, raw_id, n, options, is_built=True)


def _read_cache(
    file: OpenFile, axis: Axis, raw_id: str, n: int, model_name: str | None, options: RecommendOptions
) -> pd.DataFrame | None:
    if axis == "user" and model_name is None and (users := cache.get_cached(file, "live", "users")):
        return users.find_similar(raw_id, n, options)
    if axis == "item" and model_name is not None and (items := cache.get_cached(file, model_name, "neighbors")):
        return items.find_similar(raw_id, n, options)
    return None


def _check_axis(model_name: str, model_axis: Axis, axis: Axis) -> None:
    if model_axis != axis:
        raise ConfigError(
            f"The model {model_name!r} compares {model_axis}s, not {axis}s. "
            f"Name a model with by={axis!r}, or pass model=None to compare {axis}s live."
        )


def _run_query(
    context: BuildContext, raw_id: str, n: int, options: RecommendOptions, *, is_built: bool
) -> pd.DataFrame:
    options.warn_of_unknown_items(context.connection, context.tables)
    statement = _compile_query(context.spec, context.tables, n, options.clear_item_lists(), is_built)
    return run_statement(context.connection, statement, {"id": raw_id, **options.item_lists})


@lru_cache(maxsize=256)
def _compile_query(spec: ModelSpec, tables: ModelTables, n: int, options: RecommendOptions, is_built: bool) -> str:
    rules = options.build_rules(tables.schema, partial(unnest_parameter, tables.schema))
    if is_built:
        lists = select_similar(spec, tables, rules, make_parameter("id"), n)
    else:
        lists = NeighborRanker.for_spec(spec, tables, rules).select_live_similar(make_parameter("id"), n)
    return to_sql(join_neighbor_catalog(lists, spec.neighbors.by, tables.schema, options.columns))
