"""Infer the type of a text column from its values."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr
from cfsql.ingest.options import LoadOptions
from cfsql.queries import cell_parsing, time_parsing
from cfsql.storage.connection import Connection


def cast_text_column(
    connection: Connection, cell: Expr, options: LoadOptions, is_usable: Expr
) -> tuple[Expr, str | None]:
    """Cast `cell` to the type that fits every row that `is_usable`.

    The second result is None, or the reason why the column stays text until an option resolves an ambiguity.
    """
    distinct_cell = sa.select(cell.label("cell")).where(is_usable, cell.is_not(None)).distinct().subquery().c.cell
    distinct_text = cell_parsing.get_present_text(distinct_cell)
    query = sa.select(
        cell_parsing.infer_column_type(distinct_cell, options.decimal),
        func.bool_and(time_parsing.is_date_text(distinct_text)),
    )
    type_, looks_like_dates = connection.fetch_one(query)
    if type_ == "VARCHAR" and looks_like_dates:
        return _cast_date_column(connection, cell, distinct_text, options)
    ambiguity = None
    if type_ == cell_parsing.AMBIGUOUS_TYPE:
        ambiguity = "1,200 and 1.200 can be read two ways. Give decimal="
    return cell_parsing.cast_cell(cell, type_, options.decimal), ambiguity


def _cast_date_column(
    connection: Connection, cell: Expr, distinct_text: Expr, options: LoadOptions
) -> tuple[Expr, str | None]:
    orders_query = sa.select(func.list(time_parsing.detect_date_order(distinct_text).distinct()))
    date_orders = set(connection.fetch_scalar(orders_query)) - {None}
    day_first = "day" in date_orders if options.day_first is None else options.day_first
    distinct_time = time_parsing.parse_local_timestamp(distinct_text, day_first)
    query = sa.select(
        func.count(distinct_time) == func.count(distinct_text),
        func.bool_and(distinct_time == sa.cast(distinct_time, sa.Date)),
    )
    all_parse, all_midnight = connection.fetch_one(query)
    is_order_known = date_orders != {"either"} or options.day_first is not None
    if all_parse and is_order_known:
        time = time_parsing.parse_local_timestamp(cell_parsing.get_present_text(cell), day_first)
        return (sa.cast(time, sa.Date) if all_midnight else time), None
    ambiguity = "its dates do not show whether the day comes first. Give day_first=" if date_orders else None
    return cell_parsing.cast_cell(cell, "VARCHAR", options.decimal), ambiguity
