"""Splitting a query's rows into blocks of bounded cost, and collecting the blocks' results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import insert_by_name
from cfsql.expressions import Expr, Query, get_columns_except
from cfsql.storage.connection import Connection


def split_by_cost(
    connection: Connection, rows: Query, key_column: str, budget: float
) -> Iterator[tuple[sa.FromClause, float]]:
    """Yield blocks of `rows` whose column `cost` sums to about `budget`, each with the fraction done after it.

    The blocks follow the order of `key_column`, and never split one value of it. They lack the column `cost`.
    """
    costed = rows.subquery("costed")
    cumulative_cost = func.sum(costed.c.cost).over(order_by=costed.c[key_column])
    block_number = sa.cast(func.floor(cumulative_cost / float(budget)), sa.BigInteger)
    numbered = sa.select(*get_columns_except(costed, "cost"), block_number.label("block"))
    with connection.create_temp_table(numbered, "blocks") as table:
        numbers = connection.fetch_all(sa.select(table.c.block).distinct().order_by(table.c.block))
        for done_count, (number,) in enumerate(numbers, 1):
            block = sa.select(*get_columns_except(table, "block")).where(table.c.block == number)
            yield block.cte("block"), done_count / len(numbers)


def split_into_ranges(connection: Connection, key: Expr, row_count: float) -> list[tuple[Any, Any]]:
    """Return the first and last value of each run of about `row_count` rows, in the order of the column `key`."""
    counts = sa.select(key.label("key"), func.count().label("row_count")).group_by(key).subquery("key_counts")
    block = func.floor(func.sum(counts.c.row_count).over(order_by=counts.c.key) / float(row_count))
    keys = sa.select(counts.c.key, block.label("block")).subquery("key_blocks")
    ranges = sa.select(func.min(keys.c.key), func.max(keys.c.key)).group_by(keys.c.block).order_by(keys.c.block)
    return [(first, last) for first, last in connection.fetch_all(ranges)]


@contextmanager
def collect_rows(connection: Connection, first: Query, others: Iterable[Query]) -> Iterator[sa.TableClause]:
    """Yield a temporary table with the rows of all the queries. Each runs before the next is taken from `others`."""
    with connection.create_temp_table(first, "results") as table:
        for query in others:
            connection.execute(insert_by_name(table.name, query))
        yield table
