"""Warnings that one item or one catalogue group fills most of a model's lists, with the rule that would help."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import ModelSpec
from cfsql.expressions import Query, row_number
from cfsql.ids import to_text
from cfsql.queries import metrics, ranking
from cfsql.queries.catalog import get_catalog_id
from cfsql.queries.item_values import get_item_values
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UserBatch
from cfsql.schema import CATALOG, PAIR_COLUMNS, ModelTables
from cfsql.storage.connection import Connection
from cfsql.validation import format_value

LIST_LENGTH = 10
SAMPLE_LIST_COUNT = 300
# With fewer lists or items, some item is in most lists whatever the model.
MIN_LIST_COUNT = 50
MIN_ITEM_COUNT = 5 * LIST_LENGTH
MAX_LIST_FRACTION = 0.5
# A group fills a list with this many items, unless it has over MAX_GROUP_FRACTION of the catalogue.
MIN_GROUP_ITEMS = 3
MAX_GROUP_FRACTION = 0.1


def check_variety(connection: Connection, spec: ModelSpec, tables: ModelTables) -> list[str]:
    """Return the warnings about a sample of the stored lists, or for `together`, of lists for one-item carts."""
    if spec.scoring.aggregate != "sum":
        return []
    if spec.task == "together" and tables.events is not None:
        sample = _select_cart_lists(spec, tables, tables.events)
    elif spec.task == "top" and spec.rules.store:
        sample = _select_stored_lists(tables)
    else:
        return []
    if connection.count_rows(tables.get_statistics("item")) < MIN_ITEM_COUNT:
        return []
    with connection.create_temp_table(sample, "sample") as lists:
        list_count = connection.fetch_scalar(sa.select(func.count(lists.c.user_id.distinct())))
        if list_count < MIN_LIST_COUNT:
            return []
        return _check_items(connection, spec, tables, lists) + _check_groups(
            connection, spec, tables, lists, list_count
        )


def _select_stored_lists(tables: ModelTables) -> Query:
    user = tables.get_statistics("user").c.user_id
    users = sa.select(user).order_by(func.hash(user)).limit(SAMPLE_LIST_COUNT)
    stored = tables.recommendations
    query = sa.select(*stored.c[PAIR_COLUMNS]).where(stored.c.rank <= LIST_LENGTH, stored.c.user_id.in_(users))
    return query.where(stored.c.source != "new")  # `new_items` gives those their positions on purpose


def _select_cart_lists(spec: ModelSpec, tables: ModelTables, events: sa.FromClause) -> Query:
    """Select the lists of carts that each have the item of one random event."""
    random_key = func.hash(events.c.order_id, events.c.item_id)
    items = sa.select(events.c.item_id).order_by(random_key).limit(SAMPLE_LIST_COUNT).subquery("cart_items")
    carts = sa.select(
        row_number(items.c.item_id).label("user_id"),
        items.c.item_id,
        sa.cast(sa.null(), sa.Double).label("rating"),
        sa.cast(sa.null(), sa.DateTime).label("rated_at"),
    ).cte("carts")
    scores = Scores(spec.scoring, tables, UserBatch(sa.select(carts.c.user_id).subquery("cart_ids"), carts))
    lists = ranking.select_top_items(scores, replace(Rules.from_config(spec.rules, tables), new_items=0), LIST_LENGTH)
    return lists.with_only_columns(*lists.selected_columns[PAIR_COLUMNS])


def _check_items(connection: Connection, spec: ModelSpec, tables: ModelTables, lists: sa.FromClause) -> list[str]:
    item, concentration = connection.fetch_one(metrics.select_most_listed(lists))
    if concentration <= MAX_LIST_FRACTION:
        return []
    name = format_value(item)
    if tables.schema.titles:
        title = connection.fetch_scalar(sa.select(CATALOG.c.title).where(get_catalog_id(tables.schema) == item))
        name += f" ({format_value(title)})" if title else ""
    penalty = spec.popularity.popularity_penalty
    advice = "exclude it"
    if not penalty:
        advice = "set popularity_penalty=0.3, or exclude it"
    elif penalty < 1:
        advice = f"set a popularity_penalty above {penalty:g}, or exclude it"
    return [f"item {name} is in {concentration:.0%} of the lists; for more variety, {advice}"]


def _select_filling_groups(tables: ModelTables, column: str, lists: sa.FromClause) -> Query:
    """Select `column_name, value, list_count, item_count` for each value that fills any of `lists`."""
    values = get_item_values(tables, column)
    filled_lists = (
        sa.select(values.c.value)
        .join_from(lists, values, values.c.item_id == lists.c.item_id)
        .group_by(values.c.value, lists.c.user_id)
        .having(func.count() >= MIN_GROUP_ITEMS)
        .subquery()
    )
    value = filled_lists.c.value
    members = get_item_values(tables, column)
    groups = sa.select(value, func.count().label("list_count")).group_by(value).subquery()
    return (
        sa.select(sa.literal(column).label("column_name"), to_text(groups.c.value).label("value"), groups.c.list_count)
        .add_columns(func.count().label("item_count"))
        .join_from(groups, members, members.c.value == groups.c.value)
        .group_by(groups.c.value, groups.c.list_count)
    )


def _check_groups(
    connection: Connection, spec: ModelSpec, tables: ModelTables, lists: sa.FromClause, list_count: int
) -> list[str]:
    """Return a warning about the smallest group that fills most `lists`."""
    columns = [
        name for name in tables.schema.text_columns if name != "title" and name not in (spec.rules.max_per or ())
    ]
    if not columns:
        return []
    group = sa.union_all(*(_select_filling_groups(tables, column, lists) for column in columns)).subquery().c
    query = sa.select(group.column_name, group.value, group.list_count).where(
        group.list_count > MAX_LIST_FRACTION * list_count,
        group.item_count <= MAX_GROUP_FRACTION * connection.count_rows(CATALOG),
    )
    return [
        f"{filled_count / list_count:.0%} of the lists have {MIN_GROUP_ITEMS} or more items whose {column} is "
        f"{format_value(value)}; for more variety, set max_per={{{column!r}: 1}} or exclude_seen_by={column!r}"
        for column, value, filled_count in connection.fetch_all(
            query.order_by(group.item_count, group.column_name, group.value).limit(1)
        )
    ]
