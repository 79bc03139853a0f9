"""The rules that compare two items' values in a catalogue column: `match_on` and `exclude_seen_by`.

Each element of a list is a value, and NULL is none.
"""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr, Query, filter_by_id
from cfsql.queries.catalog import get_catalog_id
from cfsql.queries.scoring import Scores
from cfsql.schema import CATALOG, PAIR_COLUMNS, ModelTables, declare_table


def get_item_values(tables: ModelTables, column: str) -> sa.Subquery:
    """Return the distinct `item_id, value` of the catalogue's `column`."""
    if tables.has_item_values:
        stored = tables.item_values
        return sa.select(stored.c.item_id, stored.c.value).where(stored.c.column_name == column).subquery()
    # The alias qualifies the column, which a macro's parameter could otherwise shadow.
    catalog = declare_table(CATALOG.name, *{"item_id", column}).alias("valued_items")
    cell = catalog.c[column]
    value = func.unnest(func.list_distinct(cell)) if column in tables.schema.list_columns else cell
    item = get_catalog_id(tables.schema, catalog)
    return sa.select(item.label("item_id"), value.label("value")).where(cell.is_not(None)).subquery()


def select_numbered_values(tables: ModelTables, column: str) -> Query:
    """Select `get_item_values` with an integer in place of each value, whatever its type."""
    values = get_item_values(tables, column)
    number = func.dense_rank().over(order_by=values.c.value)
    return sa.select(values.c.item_id, number.label("value")).where(values.c.item_id.is_not(None))


def has_common_value(tables: ModelTables, column: str, first_item: Expr, second_item: Expr) -> Expr:
    """Return whether two items share a value. As a join on the value, DuckDB could pair up the entire catalogue."""

    def collect_values(item: Expr) -> Expr:
        values = get_item_values(tables, column)
        query = sa.select(func.array_agg(values.c.value)).where(values.c.item_id == item)
        return query.correlate_except(values).scalar_subquery()

    return func.list_has_any(collect_values(first_item), collect_values(second_item))


def select_seen_value_pairs(scores: Scores, column: str, *, repeats: bool, among: sa.FromClause | None = None) -> Query:
    """Select the `user_id, item_id` for which the item shares a value with one that the user has seen.

    With `repeats`, the seen items themselves are left out. `among` has the only pairs to test.
    """
    seen = scores.seen_items
    values = get_item_values(scores.tables, column)
    seen_query = sa.select(seen.c.user_id, values.c.value).join_from(seen, values, values.c.item_id == seen.c.item_id)
    seen_values = seen_query.distinct().subquery("seen_values")
    other_values = get_item_values(scores.tables, column)
    is_same_value = other_values.c.value == seen_values.c.value
    if among is None:
        query = sa.select(seen_values.c.user_id, other_values.c.item_id)
        query = filter_by_id(query.join_from(seen_values, other_values, is_same_value), "item_id", scores.item_filter)
    else:
        query = sa.select(*among.c[PAIR_COLUMNS]).join_from(
            among, other_values, other_values.c.item_id == among.c.item_id
        )
        query = query.where(sa.exists().where(seen_values.c.user_id == among.c.user_id, is_same_value))
    if not repeats:
        return query
    return sa.select(sa.except_(query, sa.select(*seen.c[PAIR_COLUMNS])).subquery("unseen_pairs"))
