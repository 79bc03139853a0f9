"""Replaying a fold: each test event is a query, whose input is the earlier rows of its own user or session."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.evaluation.folds import Dataset, Fold
from cfsql.evaluation.sampling import hash_keys
from cfsql.expressions import (
    ONE,
    Expr,
    IdPredicate,
    Query,
    get_columns_except,
    in_subquery,
    is_same_pair,
    row_number,
    select_labeled,
)
from cfsql.ids import cast_id
from cfsql.queries.event_amounts import weigh_events
from cfsql.queries.sessions import get_visitor_key, select_with_user
from cfsql.queries.timestamps import MIN_TIME, get_sort_time
from cfsql.schema import EVENTS, PAIR_COLUMNS, ModelTables
from cfsql.storage.connection import Connection

# The rows in all queries' histories. Beyond this, queries are sampled, as the number is quadratic in a length.
MAX_HISTORY_ROWS = 5_000_000
# An event with a longer history is no query. It is a bot's, and a few would use up MAX_HISTORY_ROWS.
MAX_HISTORY_LENGTH = 10_000
# In a sample for tuning, the mean length of a history is at most this.
MAX_MEAN_HISTORY = 100
# A sample for tuning takes this many events of every visitor before it takes more of any.
EVENTS_PER_VISITOR = 3
MAX_FOLLOWERS = 200


class Histories(NamedTuple):
    """The input of each query, as cf_ratings and cf_events would have it if the query were a user."""

    ratings: sa.TableClause
    events: sa.TableClause | None


def _select_steps(
    data: Dataset, name: str, min_rating: float | None = None, visitor_filter: IdPredicate | None = None
) -> sa.Subquery:
    """Return `visitor, item_id, time` of each row that shows interest, unless its pair is rated below `min_rating`."""
    ratings = data.ratings
    is_disliked: Expr = sa.false() if min_rating is None else (ratings.c.rating < min_rating).is_(True)
    columns = {"visitor": get_visitor_key(ratings), "item_id": ratings.c.item_id}
    from_ratings = select_labeled(columns | {"time": get_sort_time(ratings.c.rated_at)}).where(~is_disliked)
    if visitor_filter is not None:
        from_ratings = from_ratings.where(visitor_filter(get_visitor_key(ratings)))
    events = data.events
    if events is None:
        return from_ratings.subquery(name)
    from_ratings = from_ratings.where(ratings.c.rating.is_not(None) | ~sa.exists().where(is_same_pair(events, ratings)))
    keyed_events = select_with_user(events, get_visitor_key(events))
    if visitor_filter is not None:
        keyed_events = keyed_events.where(visitor_filter(get_visitor_key(events)))
    if min_rating is not None:
        keyed_events = keyed_events.where(~sa.exists().where(is_same_pair(ratings, events), is_disliked))
    row = weigh_events(data.event_weights, keyed_events.subquery(f"{name}_events"), name).c
    from_events = sa.select(row.user_id, row.item_id, func.coalesce(row.time, MIN_TIME))
    return sa.union(from_ratings, from_events.where(row.amount > 0, row.user_id.is_not(None))).subquery(name)


def select_replay_targets(fold: Fold, min_rating: float | None) -> Query:
    """Select `visitor, item_id, time, history_size, is_repeat` of each test event that has an earlier one."""
    test_steps = sa.select(_select_steps(fold.test_data, "test_steps", min_rating)).cte("replayed")
    train_steps = _select_steps(fold.train_data, "train_steps", visitor_filter=in_subquery(test_steps, "visitor"))
    known_steps = sa.select(train_steps, sa.false().label("is_test"))
    row = sa.union_all(known_steps, sa.select(test_steps, sa.true())).subquery("steps").c
    history_size = func.rank().over(partition_by=row.visitor, order_by=row.time) - 1
    is_repeat = row.time > func.min(row.time).over(partition_by=[row.visitor, row.item_id])
    steps = sa.select(*row, history_size.label("history_size"), is_repeat.label("is_repeat")).subquery("ranked_steps")
    return sa.select(*get_columns_except(steps, "is_test")).where(
        steps.c.is_test, steps.c.history_size.between(1, MAX_HISTORY_LENGTH)
    )


def select_query_sample(targets: Query, max_queries: int | None, text_users: bool) -> Query:
    """Select those `targets` that fit the limits, each with the number of its query as `user_id`, and `rated_at`."""
    rows = targets.subquery("all_targets")
    random_key = hash_keys(0, rows.c.visitor, rows.c.item_id, rows.c.time)
    priority: Expr = sa.literal(0)
    max_rows = MAX_HISTORY_ROWS
    if max_queries is not None:
        priority = func.greatest(row_number(random_key, partition_by=[rows.c.visitor]), EVENTS_PER_VISITOR)
        max_rows = max_queries * MAX_MEAN_HISTORY
    shuffled = sa.select(rows, priority.label("priority"), random_key.label("random_key")).subquery("shuffled")
    order = shuffled.c["priority", "random_key"]
    earlier_rows = func.sum(shuffled.c.history_size).over(order_by=list(order)) - shuffled.c.history_size
    numbered = sa.select(shuffled, row_number(*order).label("number"), earlier_rows.label("earlier_rows")).subquery()
    query = sa.select(
        cast_id(numbered.c.number, text_users).label("user_id"),
        func.make_timestamp(numbered.c.time).label("rated_at"),
        *numbered.c[tuple(rows.c.keys())],
    ).where(numbered.c.earlier_rows < max_rows)
    return query if max_queries is None else query.where(numbered.c.number <= max_queries)


def _select_earlier_rows(queries: sa.FromClause, rows: sa.FromClause, time: Expr, *columns: Expr) -> Query:
    """Select each query's `user_id` with the `columns` of its visitor's `rows` from before its time."""
    is_earlier = (get_visitor_key(rows) == queries.c.visitor) & (get_sort_time(time) < queries.c.time)
    return sa.select(queries.c.user_id, *columns).join_from(queries, rows, is_earlier)


@contextmanager
def open_histories(connection: Connection, fold: Fold, queries: sa.FromClause) -> Iterator[Histories]:
    """Yield the histories of the `queries` from `select_query_sample`. They have events if the training rows do."""
    rating_queries = []
    event_queries = []
    for data in (fold.train_data, fold.test_data):
        ratings = data.ratings
        columns = get_columns_except(ratings, "user_id")
        rating_queries.append(_select_earlier_rows(queries, ratings, ratings.c.rated_at, *columns))
        if (events := data.events) is not None:
            columns = [events.c[column.name] for column in get_columns_except(EVENTS, "user_id")]
            event_queries.append(_select_earlier_rows(queries, events, events.c.happened_at, *columns))
    with ExitStack() as stack:
        earlier_events = None
        if event_queries:
            all_events = sa.select(sa.union_all(*event_queries).subquery())
            earlier_events = stack.enter_context(connection.create_temp_table(all_events, "history"))
            # A pair's row in cf_ratings has the time of its latest event, which may be after the query.
            pair = earlier_events.c[PAIR_COLUMNS]
            rating_queries.append(sa.select(*pair, sa.null(), earlier_events.c.happened_at))
        row = sa.union_all(*rating_queries).subquery().c
        time = func.coalesce(func.max(sa.case((row.rating.is_not(None), row.rated_at))), func.max(row.rated_at))
        pairs = sa.select(*row[PAIR_COLUMNS], func.max(row.rating).label("rating"), time.label("rated_at"))
        earlier_ratings = stack.enter_context(
            connection.create_temp_table(pairs.group_by(*row[PAIR_COLUMNS]), "history")
        )
        yield Histories(earlier_ratings, None if fold.train_data.events is None else earlier_events)


def add_query_details(by_query: sa.FromClause, queries: sa.FromClause, fold_index: int) -> Query:
    """Add `visitor, history_size, is_repeat` to each query's metrics, and make its `user_id` unique among folds."""
    query_id = func.concat_ws(":", fold_index, by_query.c.user_id).label("user_id")
    details = queries.c["visitor", "history_size", "is_repeat"]
    query = sa.select(query_id, *get_columns_except(by_query, "user_id"), *details)
    return query.join_from(by_query, queries, queries.c.user_id == by_query.c.user_id)


def select_baseline_scores(train_data: Dataset, histories: sa.FromClause, tables: ModelTables) -> Query:
    """Select `user_id, item_id, score` for the obvious query, from the observations `histories`.

    First come the visitor's own items from the latest, and then what most often followed the latest one.
    As for any model, only the items of the training rows are candidates.
    """
    step = _select_steps(train_data, "train_steps").c
    follower = func.lead(step.item_id).over(partition_by=step.visitor, order_by=(step.time, step.item_id))
    pair = sa.select(step.item_id, follower.label("follower")).subquery("successions").c
    follower_rank = row_number(func.count().desc(), pair.follower, partition_by=[pair.item_id])
    followers = (
        sa.select(*pair, follower_rank.label("rank")).where(pair.follower.is_not(None)).group_by(*pair).subquery()
    )
    order = (get_sort_time(histories.c.rated_at).desc(), histories.c.item_id)
    age = row_number(*order, partition_by=[histories.c.user_id])
    aged = sa.select(*histories.c[PAIR_COLUMNS], age.label("age")).cte("aged_histories")
    own_items = sa.select(*aged.c[PAIR_COLUMNS], (1 + ONE / aged.c.age).label("score"))
    own_items = own_items.where(aged.c.item_id.in_(sa.select(tables.get_statistics("item").c.item_id)))
    followed_items = (
        sa.select(aged.c.user_id, followers.c.follower, ONE / followers.c.rank)
        .join_from(aged, followers, followers.c.item_id == aged.c.item_id)
        .where(aged.c.age == 1, followers.c.rank <= MAX_FOLLOWERS)
    )
    return sa.select(sa.union_all(own_items, followed_items).subquery("baseline_scores"))
