"""Predicted ratings for one pair or many, and the explanation of a score."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from cfsql.config.spec import ScoringConfig
from cfsql.dialects.duckdb import to_sql
from cfsql.errors import ConfigError
from cfsql.expressions import Expr, Query, in_subquery, select_labeled
from cfsql.ids import AXES, Axis, Id, format_id, parse_id_text
from cfsql.queries import predictions
from cfsql.queries.ranking import INPUT_INDEX
from cfsql.queries.rules import NO_RULES
from cfsql.schema import PAIR_COLUMNS, PREDICTION_COLUMNS, ModelTables, validate_model_name
from cfsql.serving import cache
from cfsql.serving.calls import (
    call_macro,
    compile_macro_call,
    diagnose_model_errors,
    get_output_id,
    make_parameter,
    register_ids,
)
from cfsql.storage.connection import Connection
from cfsql.storage.pool import OpenFile
from cfsql.training.blocks import collect_rows
from cfsql.training.context import BuildContext
from cfsql.training.limits import check_returned_rows
from cfsql.training.sql_scorer import predict_pairs, split_users
from cfsql.validation import is_scalar

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_USAGE = "Call predict(user, item) or predict(pairs)."


def predict_ratings(
    connection: Connection, file: OpenFile, first: Any, second: Any, model_name: str, options: Mapping[str, Any]
) -> float | pd.DataFrame:
    """Dispatch `predict(user, item)`, by position or by name, and `predict(pairs)` or `predict(pairs, model)`."""
    if first is None or (second is not None and is_scalar(first) and not isinstance(first, os.PathLike)):
        user, item = _get_pair(first, second, options)
        return _predict_pair(connection, file, model_name, format_id(user), format_id(item))
    if isinstance(first, tuple | list) and first and is_scalar(first[0]):
        raise ConfigError(
            "Pairs go in one list, as in predict([(user, item), ...]). For one, call predict(user, item)."
        )
    from cfsql.ingest import staging  # slow to import

    return _predict_table(connection, staging.read_pairs(connection, first, **options), second or model_name)


def _get_pair(first: object, second: object, options: Mapping[str, object]) -> tuple[object, object]:
    """Return the user and the item of a call, which may give each by position or by name."""
    arguments = {name: value for name, value in (("user", first), ("item", second)) if value is not None}
    for name, value in options.items():
        if name not in AXES or name in arguments:
            raise ConfigError(f"predict() cannot take {name}= here. {_USAGE}")
        arguments[name] = value
    for name in AXES:
        if name not in arguments:
            raise ConfigError(f"predict() is missing the argument {name!r}. {_USAGE}")
    return arguments["user"], arguments["item"]


def _predict_pair(connection: Connection, file: OpenFile, model_name: str, user: str, item: str) -> float:
    predictor = cache.get_cached(file, model_name, "ratings")
    if predictor and (cached_prediction := predictor.predict_rating(user, item)) is not None:
        return cached_prediction
    with diagnose_model_errors(connection, model_name):
        statement = compile_macro_call(validate_model_name(model_name), "predict", 2)
        _user, _item, prediction, _neighbors, _source = connection.fetch_one(statement, [user, item])
    return float(prediction)


def _predict_table(connection: Connection, pairs: pa.Table, model_name: str) -> pd.DataFrame:
    """Predict each row of `pairs`, which has the text columns `user_id, item_id`."""
    import numpy as np

    with (
        diagnose_model_errors(connection, model_name),
        connection.transaction(writes=False),
        connection.register_arrow(pairs.append_column(INPUT_INDEX, [np.arange(len(pairs))])) as raw_pairs,
    ):
        context = BuildContext.for_built_model(connection, model_name)
        columns: dict[str, Expr] = {INPUT_INDEX: raw_pairs.c[INPUT_INDEX]}
        for axis in AXES:
            raw_id = raw_pairs.c[f"{axis}_id"]
            id_type = context.tables.schema.get_id_type(axis)
            columns[f"{axis}_id"] = parse_id_text(raw_id, id_type)
            columns[f"output_{axis}"] = get_output_id(connection, raw_id, id_type)
        with (
            connection.create_temp_table(select_labeled(columns)) as requested,
            predict_pairs(context, requested) as rows,
        ):
            is_match = sa.and_(*(rows.c[name].is_not_distinct_from(requested.c[name]) for name in PAIR_COLUMNS))
            query = sa.select(
                requested.c.output_user.label("user_id"),
                requested.c.output_item.label("item_id"),
                *rows.c[PREDICTION_COLUMNS],
            )
            return connection.fetch_frame(query.join_from(requested, rows, is_match).order_by(requested.c[INPUT_INDEX]))


def _create_id_table(context: BuildContext, stack: ExitStack, axis: Axis, ids: object) -> sa.TableClause:
    """Return a table of the stored id, `output_id` and INPUT_INDEX for each of `ids`, or for None, for all ids."""
    connection = context.connection
    id_column = f"{axis}_id"
    if ids is None:
        stored_id = context.tables.ratings.c[id_column]
        query = select_labeled({id_column: stored_id, "output_id": stored_id, INPUT_INDEX: stored_id}).distinct()
    else:
        raw_ids = stack.enter_context(register_ids(connection, ids))
        id_type = context.tables.schema.get_id_type(axis)
        query = sa.select(
            parse_id_text(raw_ids.c.raw_id, id_type).label(id_column),
            get_output_id(connection, raw_ids.c.raw_id, id_type).label("output_id"),
            raw_ids.c[INPUT_INDEX],
        )
    return stack.enter_context(connection.create_temp_table(query))


def predict_unrated(connection: Connection, user_ids: object, item_ids: object, model_name: str) -> pd.DataFrame:
    """Predict every unrated pair of `user_ids` and `item_ids`. None stands for all ids."""
    with diagnose_model_errors(connection, model_name), connection.transaction(writes=False), ExitStack() as stack:
        context = BuildContext.for_built_model(connection, model_name)
        users = _create_id_table(context, stack, "user", user_ids)
        items = _create_id_table(context, stack, "item", item_ids)
        item_count = connection.count_rows(items)
        remedy = "Pass users= or items=, or use recommend() for each user's best few."
        check_returned_rows(connection.count_rows(users) * item_count, "complete()", remedy)
        distinct_users = sa.select(users.c.user_id).distinct().subquery("distinct_users")
        distinct_items = sa.select(items.c.item_id).distinct().cte("distinct_items")
        item_filter = None if item_ids is None else in_subquery(items, "item_id")

        def predict_block(block: sa.FromClause) -> Query:
            scores = context.make_scores(context.make_batch(block), item_filter)
            return predictions.select_unrated_predictions(scores, distinct_items)

        no_rows = predict_block(sa.select(distinct_users).limit(0).cte("block")).limit(0)
        queries = (predict_block(block) for block, _ in split_users(context, distinct_users, NO_RULES, item_count))
        rows = stack.enter_context(collect_rows(connection, no_rows, queries))
        query = (
            sa.select(users.c.output_id.label("user_id"), items.c.output_id.label("item_id"))
            .add_columns(*rows.c[PREDICTION_COLUMNS])
            .join_from(rows, users, rows.c.user_id.is_not_distinct_from(users.c.user_id))
            .join(items, rows.c.item_id.is_not_distinct_from(items.c.item_id))
        )
        return connection.fetch_frame(query.order_by(users.c[INPUT_INDEX], items.c[INPUT_INDEX]))


def explain_score(connection: Connection, user: Id, item: Id, model_name: str) -> pd.DataFrame:
    arguments = [format_id(user), format_id(item)]
    with diagnose_model_errors(connection, model_name), connection.transaction(writes=False):
        context = BuildContext.for_built_model(connection, model_name)
        frame = call_macro(connection, model_name, "explain", *arguments)
        offset, score = connection.fetch_one(_compile_offset_query(context.spec.scoring, context.tables), arguments)
    frame.attrs.update(offset=offset, score=score)
    return frame


@lru_cache(maxsize=64)
def _compile_offset_query(config: ScoringConfig, tables: ModelTables) -> str:
    return to_sql(predictions.select_offset_and_score(config, tables, make_parameter(1), make_parameter(2)))
