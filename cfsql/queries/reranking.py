"""Reranking: the caller's items in the order of a list that allows only those, followed by the ones that it lacks."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr, Query, inline_cte, row_number, select_labeled
from cfsql.queries.catalog import get_catalog_id
from cfsql.queries.rules import NO_RULES, Rules
from cfsql.schema import ModelTables

MAX_RERANKED_ITEMS = 100_000  # for one user
# The column that has an item's text, where the stored type cannot represent it and `item_id` is NULL.
RAW_ITEM = "raw_item"


def select_user_items(users: sa.FromClause, items: sa.FromClause) -> Query:
    """Select the input of `select_reranked`, where all `users` have the same `items`."""
    return sa.select(users.c.user_id, items).join_from(users, items, sa.true())


def select_reranked(tables: ModelTables, requested: Query, lists: sa.FromClause, call_rules: Rules = NO_RULES) -> Query:
    """Select LIST_COLUMNS, any `because` and RAW_ITEM, once for each user and item that `call_rules` pass.

    `requested` has `user_id, item_id, list_index` and RAW_ITEM, and `lists` has each user's complete list among those.
    Then come the items that a rule keeps out of that list, and last those without a rank, both by `list_index`.
    """
    row = requested.subquery("requested_rows").c
    raw_item = sa.case((row.item_id.is_(None), row[RAW_ITEM]))
    distinct_rows = sa.select(row.user_id, row.item_id, raw_item.label(RAW_ITEM))
    distinct_rows = distinct_rows.add_columns(func.min(row.list_index).label("list_index"))
    for condition in call_rules.get_filter_conditions(row.item_id):
        distinct_rows = distinct_rows.where(condition.is_not(False))
    items = inline_cte(distinct_rows.group_by(row.user_id, row.item_id, raw_item), "requested_items")

    is_known: Expr = items.c.item_id.in_(sa.select(tables.get_statistics("item").c.item_id))
    is_known |= items.c.item_id.in_(sa.select(get_catalog_id(tables.schema)))
    source = func.coalesce(lists.c.source, sa.case((is_known, "excluded"), else_="unknown"))
    # A cold-start item with no score has its rank from its id alone.
    list_rank = sa.case((lists.c.score.is_not(None) | (lists.c.source != "new"), lists.c.rank))
    order = (list_rank.nulls_last(), source != "excluded", items.c.list_index)
    columns: dict[str, Expr] = {
        "user_id": items.c.user_id,
        "rank": row_number(*order, partition_by=[items.c.user_id]),
        "item_id": items.c.item_id,
        "score": lists.c.score,
        "source": source,
    }
    if "because" in lists.c:
        columns["because"] = lists.c.because
    columns[RAW_ITEM] = items.c[RAW_ITEM]
    is_listed = lists.c.user_id.is_not_distinct_from(items.c.user_id) & (lists.c.item_id == items.c.item_id)
    return select_labeled(columns).outerjoin_from(items, lists, is_listed)


def drop_raw_item(reranked: Query) -> Query:
    columns = [column for name, column in reranked.selected_columns.items() if name != RAW_ITEM]
    return reranked.with_only_columns(*columns)
