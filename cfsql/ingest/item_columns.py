"""Find the columns of order lines that describe the item.

Recommendations expose the catalogue to every customer, so no other column may enter it.
A name can show that rows are order lines. Only values can show that one of their columns describes the item.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr, Query
from cfsql.ids import to_text
from cfsql.ingest import columns
from cfsql.storage.connection import Connection

# With a smaller share of repeated ids, and no sign of customers, the rows are a catalogue with duplicates.
MIN_REPEAT_SHARE = 0.1
# How often two customers of one item may differ in a column, relative to any two lines. A title may hold remarks.
MAX_DISAGREEMENT = 0.1
MAX_TITLE_DISAGREEMENT = 0.5
# The items on which customers must agree, for a column that is blank on many lines.
MIN_CONFIRMED_ITEMS = 5
SAMPLE_LINES = 200_000
# A catalogue may have a tenant's client_id, or a retailer's buyer.
_CUSTOMER_NAMES = "(customer|kunden?)(id|no|nr|number|nummer)?|(customer|kunden|client|buyer|billing)(email|phone)"


class _Evidence(NamedTuple):
    """Each buyer counts once for an item and a value. Items with no value in the column are not compared."""

    item_count: int
    comparison_count: int
    disagreement_count: int
    confirmed_item_count: int  # items on whose value two buyers agree
    repeated_item_count: int
    single_valued_item_count: int  # repeated items with exactly one value, blanks aside
    filled_share: float
    mode_share: float


def has_order_columns(names: list[str], rating_columns: Mapping[str, str]) -> bool:
    """Return whether these column names are those of the loaded ratings, or are otherwise typical of order lines."""
    lower_names = {name.lower() for name in names}
    if len(rating_columns) >= 2 and {name.lower() for name in rating_columns.values()} <= lower_names:
        return True
    has_user = any(columns.is_named(name, "user") for name in names)
    has_order = any(columns.is_named(name, "order") for name in names)
    has_quantity = any(columns.is_named(name, "quantity") for name in names)
    # A catalogue may name each item's seller as its user, but only an order has a customer.
    has_customer = any(re.fullmatch(_CUSTOMER_NAMES, columns.normalize_name(name)) for name in names)
    has_line_items = any("lineitem" in columns.normalize_name(name) for name in names)
    return (has_order and (has_user or has_quantity)) or has_customer or has_line_items


def find_buyer_columns(names: list[str], rating_columns: Mapping[str, str]) -> list[str]:
    """Return the names of the user column and the order column, as far as they are known."""
    buyer_columns = []
    for role in ("user", "order"):
        loaded_name = rating_columns.get(role, "").lower()
        candidates = [name for name in names if name.lower() == loaded_name]
        candidates += [name for name in names if columns.is_named(name, role)]
        buyer_columns += candidates[:1]
    return buyer_columns


def select_sample(connection: Connection, rows: sa.FromClause, fields: Mapping[str, Expr]) -> Query:
    """Select `item_id`, `row_index` and the fields as text, for all lines of enough items to evaluate each column."""
    line_count, item_count = connection.fetch_one(sa.select(func.count(), func.count(rows.c.item_id.distinct())))
    stride = max(1, min(math.ceil(line_count / SAMPLE_LINES), item_count // 100))
    cells = [to_text(cell).label(f"value{index}") for index, cell in enumerate(fields.values())]
    return sa.select(rows.c.item_id, rows.c.row_index, *cells).where(func.hash(rows.c.item_id) % stride == 0)


def find_item_columns(
    connection: Connection, rows: sa.FromClause, fields: Mapping[str, Expr], buyer_columns: list[str], title_name: str
) -> set[str]:
    """Return the keys of the `fields` whose values show that they describe the item.

    `buyer_columns` are the keys that identify a line's customer, or failing that, its order.
    `title_name` is the source's name for the field "title".
    """
    with connection.create_temp_table(select_sample(connection, rows, fields), "lines") as lines:
        cells = {key: lines.c[f"value{index}"] for index, key in enumerate(fields)}
        buyer = get_buyer(lines, cells, buyer_columns)
        item_columns = set()
        for key, cell in cells.items():
            if key in buyer_columns:
                continue
            if key == "title":
                evidence = _collect_evidence(connection, lines, cell, buyer, cell.is_not(None))
                describes_item = _is_title(evidence, title_name, bool(buyer_columns))
            else:
                evidence = _collect_evidence(connection, lines, cell, buyer, sa.true())
                describes_item = _is_item_attribute(evidence, bool(buyer_columns))
                if describes_item and buyer_columns:
                    describes_item = not _is_buyer_attribute(connection, lines, cell, buyer)
            if describes_item:
                item_columns.add(key)
    return item_columns


def _collect_evidence(
    connection: Connection, lines: sa.FromClause, cell: Expr, buyer: Expr, condition: Expr
) -> _Evidence:
    buyer_count = func.count(buyer.distinct()).label("buyer_count")
    value_counts = sa.select(lines.c.item_id, cell.label("value"), buyer_count).where(condition)
    by_value = value_counts.group_by(lines.c.item_id, cell).cte("by_value")
    count = by_value.c.buyer_count
    is_filled = by_value.c.value.is_not(None)
    by_item = (
        sa.select(
            func.sum(count).label("total"),
            func.max(count).label("mode_count"),
            func.max(count).filter(is_filled).label("filled_mode_count"),
            func.sum(count).filter(is_filled).label("filled_total"),
            func.count(by_value.c.value).label("value_count"),
        )
        .group_by(by_value.c.item_id)
        .subquery()
    )
    value_totals = sa.select(func.sum(count).label("total")).group_by(by_value.c.value).subquery()
    total = func.sum(by_item.c.total)
    has_value = by_item.c.value_count > 0
    is_repeated = by_item.c.total > 1
    aggregates: dict[str, Expr] = {
        "item_count": func.count(),
        "comparison_count": func.sum(by_item.c.total - 1).filter(has_value),
        "disagreement_count": func.sum(by_item.c.total - by_item.c.mode_count).filter(has_value),
        "confirmed_item_count": func.count().filter(by_item.c.filled_mode_count > 1),
        "repeated_item_count": func.count().filter(is_repeated),
        "single_valued_item_count": func.count().filter(is_repeated & (by_item.c.value_count == 1)),
        "filled_share": func.sum(by_item.c.filled_total) / total,
        "mode_share": sa.select(func.max(value_totals.c.total)).scalar_subquery() / total,
    }
    row = connection.fetch_one(sa.select(*aggregates.values()))
    return _Evidence(**{name: value or 0 for name, value in zip(aggregates, row, strict=True)})


def _is_title(evidence: _Evidence, name: str, has_buyers: bool) -> bool:
    may_name_person = columns.normalize_name(name) == "name"
    if may_name_person and not evidence.confirmed_item_count:
        return not has_buyers and evidence.single_valued_item_count >= MIN_CONFIRMED_ITEMS
    if not (may_name_person or has_buyers):
        return True
    return evidence.disagreement_count <= MAX_TITLE_DISAGREEMENT * evidence.comparison_count


def _is_item_attribute(evidence: _Evidence, has_buyers: bool) -> bool:
    """Return whether buyers of one item agree in the column more than chance explains.

    A column that is nearly constant over all items agrees within each item by chance.
    """
    # A catalogue with a row for each variant may describe the item on its first row only.
    min_single_valued = max(MIN_CONFIRMED_ITEMS, 0.9 * evidence.repeated_item_count)
    if not has_buyers and evidence.filled_share < 0.9 and evidence.single_valued_item_count >= min_single_valued:
        return True
    min_confirmed = 1 if has_buyers else 2  # otherwise two agreeing lines may be one customer's
    if evidence.filled_share < 0.9:
        min_confirmed = MIN_CONFIRMED_ITEMS
    if evidence.confirmed_item_count < min_confirmed or (evidence.mode_share == 1 and evidence.item_count > 1):
        return False
    chance_disagreement = 1 - evidence.mode_share
    return evidence.disagreement_count <= MAX_DISAGREEMENT * chance_disagreement * evidence.comparison_count


def _is_buyer_attribute(connection: Connection, lines: sa.FromClause, cell: Expr, buyer: Expr) -> bool:
    """Return whether some buyers have several items, and each of them still has one value."""
    item_count = func.count(lines.c.item_id.distinct()).label("item_count")
    value_count = func.count(cell.distinct()).label("value_count")
    by_buyer = sa.select(item_count, value_count).group_by(buyer).subquery()
    max_items, max_values = connection.fetch_one(
        sa.select(func.max(by_buyer.c.item_count), func.max(by_buyer.c.value_count))
    )
    return bool(max_items > 1 and max_values <= 1)


def blank_contested_values(
    connection: Connection, stack: ExitStack, rows: sa.FromClause, cell: Expr, buyer: Expr, *, is_title: bool
) -> Expr:
    """Return a text column's `cell`, or NULL where it may be one buyer's personal text, such as an engraving.

    An item is contested if it has several values, and no two buyers agree on any. It gets no title if it has three.
    In any other column with a contested item, only values that two buyers have remain.
    """
    lines = sa.select(rows.c.item_id, cell.label("value"), buyer.label("buyer")).where(cell.is_not(None)).subquery()
    is_shared = func.min(lines.c.buyer) != func.max(lines.c.buyer)
    by_value = (
        sa.select(lines.c.item_id, is_shared.label("is_shared"), func.min(lines.c.buyer).label("buyer"))
        .group_by(lines.c.item_id, lines.c.value)
        .subquery()
    )
    min_buyer_count = 3 if is_title else 2
    is_contested = ~func.bool_or(by_value.c.is_shared) & (func.count(by_value.c.buyer.distinct()) >= min_buyer_count)
    contested_query = sa.select(by_value.c.item_id).group_by(by_value.c.item_id).having(is_contested)
    contested = stack.enter_context(connection.create_temp_table(contested_query, "contested"))
    if not connection.has_rows(contested):
        return cell
    if is_title:
        return sa.case((rows.c.item_id.not_in(sa.select(contested.c.item_id)), cell))
    shared_query = sa.select(lines.c.value).group_by(lines.c.value).having(is_shared)
    shared = stack.enter_context(connection.create_temp_table(shared_query, "shared_values"))
    return sa.case((cell.in_(sa.select(shared.c.value)), cell))


def get_buyer(rows: sa.FromClause, cells: Mapping[str, Expr], buyer_columns: list[str]) -> Expr:
    """Return what identifies a line's buyer: its customer, else its order, or with neither column, the line itself."""
    if not buyer_columns:
        return rows.c.row_index
    return func.coalesce(*(to_text(cells[key]) for key in buyer_columns), "")
