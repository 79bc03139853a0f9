"""Handle order-level fields: values that only an order's first line has, and the user id that all guests share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr
from cfsql.ids import extract_cell_id, parse_id_text
from cfsql.ingest.column_sample import ColumnSample
from cfsql.ingest.roles import get_base_role
from cfsql.ingest.table import SourceTable, find_mentioned_columns, get_columns, number_rows, replace_columns
from cfsql.queries import cell_parsing
from cfsql.validation import format_value

GUEST_IDS = ("0", "-1", "guest", "gast", "anonymous", "unknown")
# Such an id may be a real customer's, unless it has this many times the orders of any other.
MIN_GUEST_ORDER_RATIO = 3


def fill_order_fields(sample: ColumnSample, roles: Mapping[str, int], where: str | None) -> SourceTable:
    """Copy a user, time or status that only the first line of each order has to that order's other lines.

    In such a file, a column that `where` reads and that is blank on all later lines is copied too.
    """
    table = sample.table
    if "order" not in roles:
        return table
    order_fields = [
        index for role, index in roles.items() if get_base_role(role) in ("user", "time", "clock", "status")
    ]
    indices = [index for index in order_fields if _is_on_first_lines(sample, index, roles["order"])]
    if not indices:
        return table
    for index in find_mentioned_columns(table, where or ""):
        if not any(_get_later_cells(sample, index, roles["order"])):
            indices.append(index)
    rows = sa.select(number_rows(table), func.row_number().over().label("line_index")).subquery()
    order = rows.c[f"c{roles['order']}"]
    filled: dict[str, Expr] = dict(rows.c)
    for index in indices:
        cell = rows.c[f"c{index}"]
        value = sa.case((~cell_parsing.is_missing(cell), cell))
        line_index = sa.case((~cell_parsing.is_missing(cell), rows.c.line_index))
        latest_value = func.arg_max(value, line_index).over(partition_by=order, order_by=rows.c.line_index)
        filled[cell.name] = sa.case((cell_parsing.is_missing(order), cell), else_=latest_value)
    ordered = sa.select(*(cell.label(name) for name, cell in filled.items())).order_by(rows.c.line_index).subquery()
    return replace_columns(table, ordered, get_columns(table, ordered))


def _get_later_cells(sample: ColumnSample, index: int, order: int) -> list[str | None]:
    """Return the column's cells on every line but the first of each order."""
    return [cell for order_cells in sample.group_values(index, by=order).values() for cell in order_cells[1:]]


def _is_on_first_lines(sample: ColumnSample, index: int, order: int) -> bool:
    """Return whether the column is filled on the first line of most orders, and on no other line.

    A column that flags single lines, such as cancelled ones, is blank on the first line of most orders.
    """
    orders = list(sample.group_values(index, by=order).values())
    later_cells = _get_later_cells(sample, index, order)
    filled_count = sum(order_cells[0] is not None for order_cells in orders)
    return bool(later_cells) and not any(later_cells) and 2 * filled_count > len(orders)


def detect_guest_id(sample: ColumnSample, roles: Mapping[str, int]) -> str | None:
    """Return the user id that all guests share, as 0 is in WooCommerce, if the sampled orders have one."""
    orders_by_user = sample.group_values(roles["order"], by=roles["user"])
    order_counts = {user.removesuffix(".0"): len(set(orders) - {None}) for user, orders in orders_by_user.items()}
    if len(order_counts) < 2:
        return None
    (top_user, top_count), (_, second_count) = Counter(order_counts).most_common(2)
    is_dominant = top_count >= MIN_GUEST_ORDER_RATIO * max(second_count, 1)
    return top_user if is_dominant and top_user.lower() in GUEST_IDS else None


def describe_guest_ids(detected_id: str | None, saved_ids: Sequence[str] | None) -> list[str]:
    """Return the report's notes on `detected_id` and on `saved_ids`, which have priority unless they are None."""
    notes = [
        f"The user {format_value(guest_id)} had far more orders than any other when the source was saved, so its "
        "lines are guests'. If it is one customer, save the source with guest=False."
        for guest_id in saved_ids or ()
    ]
    if detected_id is None:
        return notes
    if saved_ids is None:
        notes.append(
            f"The user {format_value(detected_id)} has far more orders than any other, so its lines are guests'. "
            f"Give guest={detected_id!r} in every load to settle that, or guest=False if it is one customer."
        )
    elif detected_id not in saved_ids:
        notes.append(
            f"The user {format_value(detected_id)} now has far more orders than any other, but still counts as one "
            f"customer. If its lines are guests', save the source with guest={detected_id!r}."
        )
    return notes


def remove_guest_ids(table: SourceTable, user_index: int, guest_ids: Sequence[str]) -> SourceTable:
    """Return `table` with NULL in the column `user_index` on the lines that have one of the `guest_ids`."""
    if not guest_ids:
        return table
    new_columns = get_columns(table, table.rows)
    user = new_columns[user_index]
    user_id = parse_id_text(extract_cell_id(user.cell, user.type), "text")
    is_guest = sa.or_(*(user_id == guest_id for guest_id in guest_ids))
    new_columns[user_index] = user._replace(cell=sa.case((is_guest, sa.null()), else_=user.cell))
    return replace_columns(table, table.rows, new_columns)
