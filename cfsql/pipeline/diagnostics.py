"""Warnings about data or settings that make a built model's lists worse than the user may expect."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import EVENT_TYPES
from cfsql.config.spec import InteractionConfig, ModelSpec
from cfsql.expressions import Query, materialized_cte
from cfsql.ids import parse_ids
from cfsql.pipeline.variety import check_variety
from cfsql.queries.candidates import get_filtered_items
from cfsql.queries.interactions import get_order_purchases
from cfsql.queries.orders import MAX_ORDER_ITEMS, select_oversized_orders
from cfsql.queries.rating_scale import is_positive, select_implied_scale
from cfsql.queries.rules import Rules
from cfsql.queries.weights import select_outlier_users
from cfsql.schema import ModelTables
from cfsql.storage import metadata
from cfsql.storage.connection import Connection
from cfsql.validation import format_value

# There is a warning if at least this fraction of users get no personalized item.
MIN_BACKFILL_ONLY_FRACTION = 0.9
MAX_REPORTED_IDS = 5


def collect_warnings(
    connection: Connection, spec: ModelSpec, tables: ModelTables, *, is_auto: bool, is_catalog_unchanged: bool = True
) -> list[str]:
    """Return the warnings about a built model. They are never stored, as they may name a user who is later erased."""
    model = spec.model
    warnings = _check_scale(connection, spec.interactions, tables)
    warnings += _check_min_rating(connection, spec.interactions, tables)
    warnings += _check_event_weights(connection, spec.interactions, tables)
    if model.skip_bulk_users:
        warnings += _check_outlier_users(connection, tables)
    if spec.neighbors.compares_orders:
        warnings += _check_order_sizes(connection, spec.interactions, tables)
    if spec.rules.exclude:
        warnings += _check_excluded_items(connection, spec.rules.exclude, tables)

    # A changed catalogue may lack a column that `where` reads.
    if spec.rules.where and is_catalog_unchanged and not connection.has_rows(_get_candidate_items(spec, tables)):
        warnings.append(
            "no item passes the filters; check them, and that the catalogue has the same ids as the ratings"
        )
    elif spec.neighbors.has_similarity:
        backfill_warnings = _check_personalization(connection, spec, tables)
        warnings += backfill_warnings
        if is_catalog_unchanged and not backfill_warnings:
            warnings += check_variety(connection, spec, tables)
    elif spec.rules.min_rise is not None:
        if is_catalog_unchanged and not connection.has_rows(_get_candidate_items(spec, tables)):
            warnings.append(
                f"no item is rising, so the list is empty; check that the rows have times and that "
                "window is at most 0.5, or lower min_rise from "
                f"{spec.rules.min_rise:g}"
            )
    elif is_auto and spec.task == "top":
        warnings.append("everyone gets only best-sellers, because nothing beat them in tuning")
    return warnings


def _has_result(connection: Connection, query: Query) -> bool:
    return connection.has_rows(query.subquery())


def _get_candidate_items(spec: ModelSpec, tables: ModelTables) -> sa.FromClause:
    return get_filtered_items(Rules.from_config(spec.rules, tables), tables)


def _check_scale(connection: Connection, config: InteractionConfig, tables: ModelTables) -> list[str]:
    reads_scale = config.min_rating == "middle" or config.needs_ratings
    if not reads_scale or metadata.get_scale(connection) is not None:
        return []
    ratings = tables.ratings
    low, high, are_counts, outlier = connection.fetch_one(select_implied_scale(ratings))
    if are_counts and not config.needs_ratings:
        return ["the ratings look like counts, so any above 0 is a like; if they are on a scale, load them with scale="]
    if outlier is None:
        return []
    outlier_rows = sa.select(ratings.c.user_id, ratings.c.item_id).where(ratings.c.rating == outlier)
    user, item = connection.fetch_one(outlier_rows.limit(1))
    return [
        f"the rating {outlier:g} by user {format_value(user)} of item {format_value(item)} "
        f"is outside {low:g} to {high:g}, where nearly all others are, so those set the scale; "
        "correct it, or declare the scale= in a load"
    ]


def _check_min_rating(connection: Connection, config: InteractionConfig, tables: ModelTables) -> list[str]:
    if config.min_rating is None:
        return []
    ratings = tables.ratings
    negative_rows = sa.select(ratings).where(~is_positive(config, ratings.c.rating, tables.global_stats))
    negative_count = connection.count_rows(negative_rows.subquery())
    if 2 * negative_count <= connection.count_rows(ratings):
        return []
    return [
        f"most rows, {negative_count:,}, are below min_rating={config.min_rating!r}; "
        "check the scale, or lower min_rating"
    ]


def _check_event_weights(connection: Connection, config: InteractionConfig, tables: ModelTables) -> list[str]:
    events = tables.events
    warnings = []
    for name in config.events.event_weights or ():
        if name in EVENT_TYPES:
            continue
        if events is None or not _has_result(connection, sa.select(events).where(func.lower(events.c.event) == name)):
            warnings.append(f"event_weights names {format_value(name)}, which no event is called; check its spelling")
    return warnings


def _check_outlier_users(connection: Connection, tables: ModelTables) -> list[str]:
    outliers = select_outlier_users(tables.get_statistics("user"), tables.get_statistics("item"))
    largest_outliers = outliers.order_by(sa.column("n_ratings").desc(), sa.column("user_id")).limit(MAX_REPORTED_IDS)
    return [
        f"user {format_value(user)} holds {item_count:,} items, far more than anyone else, so it is taken for a bot "
        "or for all guests, and makes no items similar; if it is one person, set skip_bulk_users=False"
        for user, item_count in connection.fetch_all(largest_outliers)
    ]


def _check_order_sizes(connection: Connection, config: InteractionConfig, tables: ModelTables) -> list[str]:
    events = tables.events
    if events is None:
        return []
    # Counting rows is far quicker than finding each order's items, and rules out most stores.
    order_id = events.c.order_id
    long_orders = sa.select(order_id).group_by(order_id).having(func.count(order_id) > MAX_ORDER_ITEMS)
    if not _has_result(connection, long_orders):
        return []
    event_rows = materialized_cte(sa.select(events).where(order_id.in_(long_orders.correlate(None))), "long_orders")
    oversized_orders = select_oversized_orders(get_order_purchases(config, tables, event_rows, "oversized"))
    return [
        f"order {format_value(order)} has {item_count:,} items, and the limit is {MAX_ORDER_ITEMS:,}, "
        "so it makes no items similar; if it is several orders, check the order column"
        for order, item_count in connection.fetch_all(oversized_orders.limit(MAX_REPORTED_IDS))
    ]


def _check_excluded_items(connection: Connection, exclude: tuple[str, ...], tables: ModelTables) -> list[str]:
    excluded_ids = parse_ids(map(str, exclude), tables.schema.get_id_type("item"))
    item_id = tables.ratings.c.item_id
    if excluded_ids and _has_result(connection, sa.select(item_id).where(item_id.in_(excluded_ids))):
        return []
    return [f"no user has any of the items in exclude={format_value(exclude)}; check their spelling"]


def _check_personalization(connection: Connection, spec: ModelSpec, tables: ModelTables) -> list[str]:
    if not spec.rules.store:
        if connection.count_rows(tables.get_neighbors(spec.neighbors.by)):
            return []
        return [f"everyone gets only best-sellers, because {_diagnose_backfill(connection, spec, tables)}"]
    lists = tables.recommendations
    user_count = connection.count_rows(tables.get_statistics("user"))
    personalized_users = sa.select(func.count(lists.c.user_id.distinct())).where(lists.c.score.is_not(None))
    backfill_only_count = user_count - connection.fetch_scalar(personalized_users)
    if not user_count or backfill_only_count < MIN_BACKFILL_ONLY_FRACTION * user_count:
        return []
    cause = _diagnose_backfill(connection, spec, tables)
    return [f"{backfill_only_count:,} of {user_count:,} users get only best-sellers, because {cause}"]


def _diagnose_backfill(connection: Connection, spec: ModelSpec, tables: ModelTables) -> str:
    """Return the most likely reason why the lists have only popular items."""
    by = spec.neighbors.by
    items_per_user = tables.get_statistics("user").c.n_ratings
    if spec.interactions.likes_only:
        positive_count = connection.fetch_scalar(sa.select(func.sum(items_per_user))) or 0
        if 2 * positive_count < connection.count_rows(tables.ratings):
            return "few rows are likes"
    candidate_count = connection.count_rows(_get_candidate_items(spec, tables))
    if 2 * candidate_count < connection.count_rows(tables.get_statistics("item")):
        return "the filters pass few items; check them and the catalogue"
    if spec.neighbors.compares_orders:
        return "no order holds two items; check the order column"
    median_item_count = connection.fetch_scalar(sa.select(func.median(items_per_user))) or 0
    if median_item_count <= 1:
        return "most users hold one item, which links it to no other; check that the user column names people"
    if not connection.count_rows(tables.get_neighbors(by)):
        return f"no two {by}s are similar under these settings; check the columns, or relax the settings"
    return "they already hold every item that is similar to theirs; load more users, or set repeats=True"
