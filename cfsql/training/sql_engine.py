"""The SQL engine: a self-join and a hash aggregate, a block at a time. It spills to disk and needs no compiler."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from numpy.typing import NDArray
from sqlalchemy import func

from cfsql.expressions import Query, in_subquery, inline_cte
from cfsql.queries.similarity import compare_weights, select_pair_sums, select_top_neighbors
from cfsql.queries.weights import select_factors
from cfsql.storage.connection import Connection
from cfsql.training.blocks import split_by_cost
from cfsql.training.context import BuildContext
from cfsql.training.sql_scorer import select_sql_lists

# The joined rows in one block, which bound the pairs that it keeps in memory.
BLOCK_ROWS = 1e7


def select_join_costs(left: sa.FromClause, right: sa.FromClause) -> Query:
    """Select `x, cost`: the number of rows that each x of `left` produces in a join with `right` on y."""
    sizes = sa.select(right.c.y, func.count().label("size")).group_by(right.c.y).subquery("sizes")
    query = sa.select(left.c.x, func.sum(sizes.c.size).label("cost")).group_by(left.c.x)
    return query.join_from(left, sizes, sizes.c.y == left.c.y)


def split_weights(
    connection: Connection, left: sa.FromClause, right: sa.FromClause
) -> Iterator[tuple[sa.FromClause, float]]:
    """Yield blocks of the weights `left` whose join with `right` has about BLOCK_ROWS, with the fraction done."""
    for block, done in split_by_cost(connection, select_join_costs(left, right), "x", BLOCK_ROWS):
        yield inline_cte(sa.select(left).where(in_subquery(block, "x")(left.c.x)), "block_weights"), done


class SqlEngine:
    name = "sql"

    def fill_gram_matrix(self, context: BuildContext, matrix: NDArray[Any]) -> None:
        """Write the sum_xz of each pair of different items into the dense `matrix`."""
        connection = context.connection
        x_stats = context.tables.get_statistics("item").alias()
        z_stats = context.tables.get_statistics("item").alias()
        with connection.create_temp_table(context.select_weights(), "weights") as weights:
            for block, done in split_weights(connection, weights, weights):
                sums = inline_cte(select_pair_sums(["sum_xz"], block, weights.alias("other")), "products")
                query = sa.select(x_stats.c.position.label("x"), z_stats.c.position.label("z"), sums.c.sum_xz)
                cells = connection.fetch_arrays(
                    query.where(x_stats.c.item_id == sums.c.x, z_stats.c.item_id == sums.c.z)
                )
                matrix[cells["x"], cells["z"]] = cells["sum_xz"]
                context.progress("neighbors", done)

    def build_neighbors(self, context: BuildContext) -> None:
        connection = context.connection
        config = context.spec.neighbors
        with (
            connection.create_temp_table(context.select_weights(), "weights") as weights,
            connection.create_temp_table(select_factors(config, weights)) as factors,
        ):
            for block, done in split_weights(connection, weights, weights):
                similarities = compare_weights(config, block, weights, context.tables.quantiles, factors=factors)
                context.insert_neighbors(select_top_neighbors(config, similarities))
                context.progress("neighbors", done)

    def build_recommendations(self, context: BuildContext, n: int, users: sa.FromClause | None) -> None:
        for lists in select_sql_lists(context, context.make_batch, users, context.saved_rules, n):
            context.insert_rows("recommendations", lists)
