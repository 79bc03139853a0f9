"""Scoring many users or pairs in SQL, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr, Query, in_subquery, order_by_names
from cfsql.queries import ranking
from cfsql.queries.audiences import select_audiences
from cfsql.queries.predictions import select_predictions
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UserBatch, UserBatchFactory
from cfsql.schema import PAIR_COLUMNS
from cfsql.training.blocks import collect_rows, split_by_cost
from cfsql.training.context import BuildContext

# The ratings times the neighbours of one block of users.
BLOCK_CONTRIBUTIONS = 8e6
# The range of the number of ratings that one block of pairs reads.
MIN_BLOCK_RATINGS = 2e6
MAX_BLOCK_RATINGS = 4e7


def split_users(
    context: BuildContext, users: sa.FromClause | None, rules: Rules, extra_cost: int
) -> Iterator[tuple[sa.FromClause, float]]:
    """Yield blocks of `users`, or of all users, that are small enough for `make_list_scores` to score at once."""
    connection = context.connection
    config = context.spec.neighbors
    stats = context.tables.get_statistics("user")
    if users is None:
        users = stats.alias("all_users")
    # With negatives="signed", every rating is read, whatever the neighbour lists contain.
    list_length = context.count_ids(config.by)
    if config.negatives != "signed":
        edges = sa.select(context.neighbor_table)
        if rules.allowlists and config.by == "item":
            edge = edges.selected_columns
            edges = edges.where(rules.is_allowlisted(edge.neighbor_id) | rules.is_allowlisted(edge.item_id))
        list_length = min(list_length, connection.count_rows(edges.subquery()) // max(list_length, 1) + 1)
    rating_count: Expr = func.coalesce(stats.c.n_ratings, 0)
    if config.by == "user":
        total_count, user_count = connection.fetch_one(sa.select(func.sum(stats.c.n_ratings), func.count()))
        rating_count = sa.literal((total_count or 0) / max(user_count, 1))
    costs = sa.select(users.c.user_id, (rating_count * list_length + extra_cost).label("cost"))
    costs = costs.outerjoin_from(users, stats, stats.c.user_id == users.c.user_id)
    yield from split_by_cost(connection, costs, "user_id", BLOCK_CONTRIBUTIONS)


def make_list_scores(context: BuildContext, batch: UserBatch, rules: Rules) -> Scores:
    """Return the scores of `batch`, for only the items that an allowlist leaves."""
    return context.make_scores(batch, rules.is_allowlisted if rules.allowlists else None)


def select_sql_lists(
    context: BuildContext, make_batch: UserBatchFactory, users: sa.FromClause | None, rules: Rules, n: int
) -> Iterator[Query]:
    """Yield a query of the lists of each block of users."""
    may_need_any_item = rules.caps or rules.exclude_seen_by
    backfill_cost = context.count_ids("item") if may_need_any_item else n
    for block, done in split_users(context, users, rules, backfill_cost):
        lists = ranking.select_recommendations(make_list_scores(context, make_batch(block), rules), rules, n)
        yield order_by_names(lists, "user_id", "rank")
        context.progress("recommendations", done)


def select_sql_audiences(
    context: BuildContext, batch: UserBatch, items: sa.FromClause, rules: Rules, n: int
) -> Iterator[Query]:
    """Yield a query of the audiences of each block of the distinct `item_id` in `items`."""
    connection = context.connection
    stats = context.tables.get_statistics("item")
    stored = context.neighbor_table
    rating_count = connection.count_rows(context.tables.ratings)
    if context.spec.neighbors.by == "item" and context.spec.neighbors.negatives != "signed":
        contributions = sa.select(stored.c.neighbor_id.label("item_id"), func.sum(stats.c.n_ratings).label("cost"))
        contributions = contributions.join_from(stored, stats, stats.c.item_id == stored.c.item_id)
        contributions = contributions.where(in_subquery(items, "item_id")(stored.c.neighbor_id))
        known_costs = contributions.group_by(stored.c.neighbor_id).subquery("item_costs")
    else:
        cost = stats.c.n_ratings * context.count_ids("user")
        known_costs = sa.select(stats.c.item_id, cost.label("cost")).subquery("item_costs")
    costs = sa.select(items.c.item_id, func.coalesce(known_costs.c.cost, context.count_ids("user")).label("cost"))
    costs = costs.outerjoin_from(items, known_costs, known_costs.c.item_id == items.c.item_id)
    # Each block reads all users' ratings.
    for block, _ in split_by_cost(connection, costs, "item_id", max(BLOCK_CONTRIBUTIONS, 10 * rating_count)):
        yield select_audiences(context.spec.scoring, context.tables, batch, rules, block, n)


@contextmanager
def predict_pairs(context: BuildContext, pairs: sa.FromClause) -> Iterator[sa.TableClause]:
    """Yield a table of `user_id, item_id` and PREDICTION_COLUMNS for each distinct pair. An id may be NULL."""
    connection = context.connection
    config = context.spec.neighbors
    y_stats = context.tables.get_statistics(config.other_axis)
    costs = (
        sa.select(*pairs.c[PAIR_COLUMNS], func.coalesce(y_stats.c.n_ratings, 1).label("cost"))
        .outerjoin_from(pairs, y_stats, y_stats.c[config.other_column] == pairs.c[config.other_column])
        .distinct()
    )

    def predict_block(block: sa.FromClause) -> Query:
        users = sa.select(block.c.user_id).distinct().cte("requested_users")
        scores = context.make_scores(context.make_batch(users), in_subquery(block, "item_id"))
        return select_predictions(scores, block)

    # Blocks follow x, so that each reads only its part of the neighbour table. Each also scans all ratings, so it
    # must be several times their size to be efficient. Item-based blocks scan the entire neighbour table too.
    efficient_size = (7 if config.by == "item" else 2.5) * connection.count_rows(context.tables.ratings)
    budget = min(max(MIN_BLOCK_RATINGS, efficient_size), MAX_BLOCK_RATINGS)
    queries = (predict_block(block) for block, _ in split_by_cost(connection, costs, config.id_column, budget))
    no_pairs = sa.select(*pairs.c[PAIR_COLUMNS]).limit(0).cte("block")
    with collect_rows(connection, predict_block(no_pairs).limit(0), queries) as table:
        yield table
