"""Recommendations for users and for baskets, and the routes that answer a single list."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.model import Model
from cfsql.config.spec import ModelSpec, NeighborConfig, resolve_model
from cfsql.dialects.duckdb import to_sql
from cfsql.errors import ConfigError
from cfsql.ids import format_id, format_ids, parse_ids, to_text
from cfsql.queries import ranking
from cfsql.queries.macros import format_lists
from cfsql.queries.reranking import MAX_RERANKED_ITEMS, RAW_ITEM, select_reranked, select_user_items
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UserBatch, select_known_items
from cfsql.schema import ModelTables, SchemaInfo
from cfsql.serving import cache, planner
from cfsql.serving.batch import open_batch
from cfsql.serving.calls import (
    call_macro,
    diagnose_model_errors,
    make_parameter,
    run_statement,
    unnest_parameter,
    validate_list_length,
)
from cfsql.serving.catalog_columns import fetch_with_catalog
from cfsql.serving.options import PER_USER_OPTIONS, RecommendOptions
from cfsql.serving.planner import RecommendRequest, Route
from cfsql.storage import metadata
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info
from cfsql.storage.known_ids import describe_titles
from cfsql.storage.pool import OpenFile
from cfsql.training.context import BuildContext
from cfsql.validation import is_scalar, to_list, validate_number

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("cfsql")
_DEFAULT_NEIGHBORS = resolve_model(Model()).neighbors


def recommend_for_users(
    connection: Connection, file: OpenFile, users: object, n: int, model_name: str, options: RecommendOptions
) -> pd.DataFrame:
    """Return the lists of one user, of a collection of users, or for None, of all users."""
    request = RecommendRequest(model_name=model_name, n=validate_list_length(n), options=options)
    return _answer_for_users(connection, file, users, request)


def rerank_items(
    connection: Connection, file: OpenFile, users: object, items: object, model_name: str, options: RecommendOptions
) -> pd.DataFrame:
    """Return each of `items` once, best first, for the `users` of `recommend_for_users`."""
    request = RecommendRequest.for_reranking(model_name, options.with_reranked_items(connection, items))
    frame = _answer_for_users(connection, file, users, request)
    if RAW_ITEM in frame:
        raw_items = frame.pop(RAW_ITEM)
        if raw_items.notna().any():
            frame["item_id"] = frame["item_id"].astype(object).where(raw_items.isna(), raw_items)
    return frame


def find_audiences(
    connection: Connection, items: object, n: int, model_name: str, options: RecommendOptions
) -> pd.DataFrame:
    """Return the top `n` users of one item, of a collection of items, or for None, of all items."""
    request = RecommendRequest(model_name=model_name, n=validate_list_length(n), options=options)
    with open_batch(connection, request) as batch:
        audiences = batch.select_audiences(None if items is None else to_list(items))
        return connection.fetch_frame(batch.join_to_audiences(audiences))


def _answer_for_users(connection: Connection, file: OpenFile, users: object, request: RecommendRequest) -> pd.DataFrame:
    if users is not None and is_scalar(users):
        return _answer_request(connection, file, replace(request, user=format_id(users)))
    with open_batch(connection, request) as batch:
        lists = batch.select_lists(None if users is None else to_list(users))
        return fetch_with_catalog(batch.context, lists, request.options.columns, has_input_index=users is not None)


def recommend_for_basket(
    connection: Connection, file: OpenFile, basket: object, n: int, model_name: str, options: RecommendOptions
) -> pd.DataFrame:
    """Return the list of an anonymous user, whose `basket` is a collection of items or `{item: rating}`."""
    if _is_ambiguous_series(basket):
        raise ConfigError("This Series could hold items or ratings. Pass its .tolist() or its .to_dict().")
    items = to_list(basket)
    request = RecommendRequest(
        model_name=model_name,
        basket=format_ids(items),
        n=validate_list_length(n),
        options=options,
        ratings=_validate_ratings(connection, basket) if isinstance(basket, Mapping) else None,
    )
    options.reject_options("a basket, which has no user", *PER_USER_OPTIONS)
    frame = _answer_request(connection, file, request)
    if "unknown_items" not in frame.attrs:
        frame.attrs["unknown_items"] = _find_unknown_items(connection, model_name, items)
    return frame


def _answer_request(connection: Connection, file: OpenFile, request: RecommendRequest) -> pd.DataFrame:
    request.options.check_list_options()
    for route in planner.choose_routes(request):
        frame = _ROUTES[route](connection, file, request)
        if frame is not None:
            planner.log_route(request, route)
            return frame
    raise AssertionError(f"Every route declined {request}.")


def _read_cache(connection: Connection, file: OpenFile, request: RecommendRequest) -> pd.DataFrame | None:
    recommender = cache.get_cached(file, request.model_name, "lists")
    return None if recommender is None else recommender.recommend_items(connection, request)


def _call_stored_macro(connection: Connection, _: OpenFile, request: RecommendRequest) -> pd.DataFrame | None:
    frame = call_macro(connection, request.model_name, "stored", request.user, n=request.n)
    return frame if len(frame) else None


def _call_live_macro(connection: Connection, _: OpenFile, request: RecommendRequest) -> pd.DataFrame:
    model_name = request.model_name
    if request.user is None:
        return call_macro(connection, model_name, "recommend_for", request.basket, n=request.n, ratings=request.ratings)
    return _restore_user_id(call_macro(connection, model_name, "recommend", request.user, n=request.n), request.user)


def _run_sql_query(connection: Connection, _: OpenFile, request: RecommendRequest) -> pd.DataFrame:
    options = request.options
    with diagnose_model_errors(connection, request.model_name):
        context = BuildContext.for_built_model(connection, request.model_name)
        if request.user is not None:
            options = options.filter_by_user(request.user, context.tables.schema)
        options.check_catalog(connection)
        options.warn_of_unknown_items(connection, context.tables, reranks=request.reranks)
        n = None if request.reranks else request.n
        statement = _compile_query(context.spec, context.tables, n, options.clear_item_lists(), request.user is None)
        parameters = {"user": request.user, "items": request.basket, "ratings": request.ratings, **options.item_lists}
        frame = run_statement(connection, statement, parameters)
    return frame if request.user is None else _restore_user_id(frame, request.user)


_ROUTES: dict[Route, Callable[[Connection, OpenFile, RecommendRequest], pd.DataFrame | None]] = {
    Route.CACHE: _read_cache,
    Route.STORED_MACRO: _call_stored_macro,
    Route.LIVE_MACRO: _call_live_macro,
    Route.SQL_QUERY: _run_sql_query,
}


@lru_cache(maxsize=256)
def _compile_query(
    spec: ModelSpec, tables: ModelTables, n: int | None, options: RecommendOptions, is_anonymous: bool
) -> str:
    """Return the statement for one list, or without `n`, for a reranking. Building it takes longer than running it."""
    spec = options.override_spec(spec)
    get_items = lru_cache(partial(unnest_parameter, tables.schema))  # a statement has one CTE of each name
    recent = None if options.recent is None else get_items("recent")
    if is_anonymous:
        items = make_parameter("items")
        batch = UserBatch.for_anonymous_user(spec.scoring, tables, items, make_parameter("ratings"), recent)
    else:
        batch = UserBatch.for_user(spec.interactions, tables, make_parameter("user"), recent)
    rules = Rules.from_config(spec.rules, tables) & options.build_rules(tables.schema, get_items)
    lists = ranking.select_recommendations(Scores(spec.scoring, tables, batch), rules, n or MAX_RERANKED_ITEMS)
    if n is None:
        requested = select_user_items(batch.users, get_items("allow"))
        filters = options.build_filter_rules(tables.schema, get_items)
        lists = select_reranked(tables, requested, lists.cte("user_list"), filters)
    return to_sql(format_lists(spec, tables.schema, lists, options.columns, is_anonymous=is_anonymous))


def _restore_user_id(frame: pd.DataFrame, user: str) -> pd.DataFrame:
    """Put back a `user` that an integer column cannot represent, and that is therefore NULL in SQL."""
    if frame["user_id"].dtype.kind in "iuf" and not parse_ids([user], "integers"):
        frame["user_id"] = user
    return frame


def _is_ambiguous_series(basket: Any) -> bool:
    if not hasattr(basket, "to_dict") or getattr(basket, "name", "") not in (None, "rating"):
        return False
    return list(basket.index) != list(range(len(basket)))


def _validate_ratings(connection: Connection, basket: Mapping[Any, Any]) -> list[float | None]:
    low, high = metadata.get_scale(connection) or (-math.inf, math.inf)
    return [
        None if rating is None else validate_number(f"basket[{item!r}]", rating, low, high, integer=False)
        for item, rating in basket.items()
    ]


def _find_unknown_items(connection: Connection, model_name: str, items: list[Any]) -> list[Any]:
    """Return and log the `items` of a basket that the model does not know."""
    raw_ids = format_ids(items)
    normalized_ids = list(map(str, parse_ids(raw_ids, "text")))
    if normalized_ids != raw_ids and read_schema_info(connection).get_id_type("item") == "names":
        normalized_ids = raw_ids

    def fetch_known_ids(config: NeighborConfig, tables: ModelTables) -> set[str]:
        return {item for (item,) in connection.fetch_all(_compile_known_items(config, tables), [normalized_ids])}

    # Most baskets have only items with interactions, which can be checked without reading the model.
    known_ids = fetch_known_ids(_DEFAULT_NEIGHBORS, ModelTables.for_model(model_name, SchemaInfo()))
    if not known_ids.issuperset(normalized_ids):
        context = BuildContext.for_built_model(connection, model_name)
        known_ids = fetch_known_ids(context.spec.neighbors, context.tables)
    unknown_items = [item for item, item_id in zip(items, normalized_ids, strict=True) if item_id not in known_ids]
    if unknown_items:
        titles = describe_titles(connection, read_schema_info(connection), format_ids(unknown_items))
        log.warning(
            "The model %s does not know these items, so they were left out: %r.%s", model_name, unknown_items, titles
        )
    return unknown_items


@lru_cache(maxsize=64)
def _compile_known_items(config: NeighborConfig, tables: ModelTables) -> str:
    item = to_text(select_known_items(config, tables).subquery().c.item_id)
    requested_items = sa.select(func.unnest(sa.cast(make_parameter(1), sa.ARRAY(sa.String))))
    return to_sql(sa.select(item).where(item.in_(requested_items)))
