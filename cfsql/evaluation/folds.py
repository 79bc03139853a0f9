"""`Dataset`, and `Fold`: a dataset divided into training rows and test rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from typing import TypeAlias

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.model import Model
from cfsql.config.spec import EventConfig, resolve_model
from cfsql.errors import NotReadyError
from cfsql.evaluation.sampling import is_sampled
from cfsql.expressions import ONE, Expr, Query, get_columns_except, is_same_pair, order_by_names
from cfsql.ids import cast_id, to_text
from cfsql.queries import interactions, orders
from cfsql.queries.sessions import get_visitor_key
from cfsql.queries.timestamps import get_sort_time, is_dated
from cfsql.schema import (
    EVENTS,
    PAIR_COLUMNS,
    RATING_COLUMNS,
    RATINGS,
    ModelTables,
    SchemaInfo,
    declare_events,
    has_sessions,
)
from cfsql.storage import metadata, registry
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info

# Takes a relation and its time column, and returns the condition that selects some of its rows.
RowFilter: TypeAlias = Callable[[sa.FromClause, Expr], Expr]


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The stored ratings and events, or a subset of them."""

    ratings: sa.TableClause
    events: sa.TableClause | None
    schema: SchemaInfo
    scale: tuple[float, float] | None
    event_weights: Mapping[str, float] | None

    @classmethod
    def from_store(cls, connection: Connection, model: Model | None = None) -> Dataset:
        """Return the stored rows, as `model` reads them."""
        has_events = registry.has_events(connection)
        if not (has_events or connection.has_rows(RATINGS)):
            raise NotReadyError("cf_ratings is empty, so there is nothing to hold out. Load ratings first.")
        reads_orders = model is not None and resolve_model(model).neighbors.reads_orders
        schema = read_schema_info(connection)
        return cls(
            ratings=RATINGS,
            events=declare_events(EVENTS.name, sessions=schema.sessions) if has_events or reads_orders else None,
            schema=schema,
            scale=metadata.get_scale(connection),
            event_weights=None if model is None else model.event_weights,
        )

    def get_tables(self, prefix: str) -> ModelTables:
        events_name = None if self.events is None else self.events.name
        return ModelTables(prefix, self.schema, self.ratings.name, events_name=events_name)

    def get_times(self) -> sa.FromClause:
        """Return `user_id, time` for each loaded row."""
        return interactions.get_event_times(self.ratings, self.events)

    def get_seen_pairs(self, name: str) -> sa.FromClause:
        """Return the pairs with their `strength`, which is 0 after a return. `name` is the prefix of the CTEs.

        Pairs with only views are left out, if there are stronger events.
        """
        if self.events is None:
            return sa.select(self.ratings, ONE.label("strength")).subquery(name)
        config = EventConfig(event_weights=self.event_weights)
        pairs = interactions.select_pairs(config, self.get_tables(name), name).cte(name)
        global_stats = sa.select(func.max(pairs.c.level).label("strongest")).where(pairs.c.strength > 0).subquery()
        return interactions.get_seen_items(pairs, global_stats).alias(f"{name}_seen")

    def select_positive_pairs(self, known_data: Dataset | None = None) -> Query:
        """Select RATING_COLUMNS of the seen pairs that were not returned, except for those seen in `known_data`."""
        pairs = self.get_seen_pairs("test")
        query = sa.select(*pairs.c[RATING_COLUMNS]).where(pairs.c.strength > 0)
        if known_data is None:
            return query
        return query.where(~sa.exists().where(is_same_pair(known_data.get_seen_pairs("train"), pairs)))


@dataclass(frozen=True, kw_only=True)
class Fold:
    """`test_data` has all held-out rows."""

    train_data: Dataset
    test_data: Dataset
    create_test_pairs: Callable[[], sa.TableClause]
    period: tuple[datetime, datetime] | None = None  # the cutoff and the end of a temporal split

    @cached_property
    def test_pairs(self) -> sa.TableClause:
        """The positive test pairs that are new to their users. Not every task reads them."""
        return self.create_test_pairs()


class _FoldBuilder:
    """Creates the temporary tables of one fold, which exist until `stack` closes."""

    def __init__(self, connection: Connection, stack: ExitStack) -> None:
        self._connection = connection
        self._stack = stack

    def create_table(self, query: Query, sort_columns: Sequence[str] = PAIR_COLUMNS) -> sa.TableClause:
        sorted_query = order_by_names(query, *sort_columns)
        return self._stack.enter_context(self._connection.create_temp_table(sorted_query, "fold"))

    def create_subset(self, data: Dataset, rating_filter: RowFilter, event_filter: RowFilter) -> Dataset:
        """Return what a store would contain if only the selected rows had been loaded."""
        ratings = data.ratings
        is_selected = rating_filter(ratings, ratings.c.rated_at)
        selected_ratings = sa.select(ratings).where(is_selected)
        if data.events is None:
            return replace(data, ratings=self.create_table(selected_ratings))
        events = self.create_table(sa.select(data.events).where(event_filter(data.events, data.events.c.happened_at)))
        # A pair's rating and time are those of its latest row. Without that row, its other events define the pair.
        pairs_from_events = (
            sa.select(*ratings.c[PAIR_COLUMNS], sa.cast(sa.null(), sa.Double), func.max(events.c.happened_at))
            .where(is_same_pair(events, ratings), ~is_selected)
            .group_by(*ratings.c[PAIR_COLUMNS])
        )
        all_pairs = sa.union_all(selected_ratings, pairs_from_events).subquery()
        return replace(data, ratings=self.create_table(sa.select(all_pairs)), events=events)

    def cast_ids(self, data: Dataset, ratings: sa.FromClause, events: sa.FromClause | None) -> Dataset:
        """Return `data` with copies of `ratings` and `events`, whose ids have the types of `data.schema`."""

        def copy_rows(rows: sa.FromClause) -> sa.TableClause:
            user = cast_id(rows.c.user_id, data.schema.text_users).label("user_id")
            item = cast_id(rows.c.item_id, data.schema.text_items).label("item_id")
            return self.create_table(sa.select(user, item, *get_columns_except(rows, *PAIR_COLUMNS)))

        schema = replace(data.schema, sessions=events is not None and has_sessions(events))
        return replace(
            data, ratings=copy_rows(ratings), events=None if events is None else copy_rows(events), schema=schema
        )

    def create_fold(
        self, train_data: Dataset, test_data: Dataset, period: tuple[datetime, datetime] | None = None
    ) -> Fold:
        create_test_pairs = partial(self.create_table, test_data.select_positive_pairs(train_data))
        return Fold(train_data=train_data, test_data=test_data, create_test_pairs=create_test_pairs, period=period)


@contextmanager
def hold_out_period(connection: Connection, data: Dataset, cutoff: datetime, end: datetime) -> Iterator[Fold]:
    """Yield the fold that tests on the rows in (`cutoff`, `end`], and trains on earlier and undated rows."""

    def is_train(_: sa.FromClause, time: Expr) -> Expr:
        return ~(is_dated(time) & (time > cutoff))

    def is_test(_: sa.FromClause, time: Expr) -> Expr:
        return is_dated(time) & (time > cutoff) & (time <= end)

    with ExitStack() as stack:
        builder = _FoldBuilder(connection, stack)
        train_data = builder.create_subset(data, is_train, is_train)
        test_data = builder.create_subset(data, is_test, is_test)
        yield builder.create_fold(train_data, test_data, (cutoff, end))


@contextmanager
def hold_out_pairs(connection: Connection, data: Dataset, test_rows: Query) -> Iterator[Fold]:
    """Yield the fold that tests on the stored pairs `test_rows`, and trains on all others."""
    with ExitStack() as stack:
        builder = _FoldBuilder(connection, stack)
        test_pairs = builder.create_table(test_rows)
        test_data = replace(data, ratings=test_pairs)
        train_rows = sa.select(data.ratings).where(~sa.exists().where(is_same_pair(test_pairs, data.ratings)))
        # The training rows keep their stored order.
        train_data = replace(data, ratings=builder.create_table(train_rows, sort_columns=()))
        if data.events is not None:
            test_pairs = builder.create_table(test_data.select_positive_pairs())
        yield Fold(train_data=train_data, test_data=test_data, create_test_pairs=lambda: test_pairs)


@contextmanager
def hold_out_orders(connection: Connection, data: Dataset, test_orders: Query) -> Iterator[Fold]:
    """Yield the fold that tests on the orders whose ORDER_KEY is in `test_orders`, and trains on all other rows."""
    with ExitStack() as stack:
        builder = _FoldBuilder(connection, stack)
        order_keys = builder.create_table(test_orders, sort_columns=("user_id", "order_id"))

        def is_test_event(events: sa.FromClause, time: Expr) -> Expr:
            day = orders.get_order_day(events.c.order_id, get_sort_time(time))
            return sa.exists().where(
                order_keys.c.user_id.is_not_distinct_from(events.c.user_id),
                order_keys.c.order_id.is_not_distinct_from(events.c.order_id),
                order_keys.c.day.is_not_distinct_from(day),
            )

        def is_test_rating(ratings: sa.FromClause, _: Expr) -> Expr:
            events = (EVENTS if data.events is None else data.events).alias()
            return sa.exists().where(is_same_pair(events, ratings), is_test_event(events, events.c.happened_at))

        train_data = builder.create_subset(data, _negate_filter(is_test_rating), _negate_filter(is_test_event))
        test_data = builder.create_subset(data, is_test_rating, is_test_event)
        yield builder.create_fold(train_data, test_data)


@contextmanager
def hold_out_visitors(connection: Connection, data: Dataset, fraction: float, seed: int) -> Iterator[Fold]:
    """Yield the fold that tests on all rows of a random `fraction` of the users and anonymous sessions."""

    def is_test(rows: sa.FromClause, _: Expr) -> Expr:
        visitor = get_visitor_key(rows)
        return visitor.is_not(None) & is_sampled(fraction, seed, visitor)

    with ExitStack() as stack:
        builder = _FoldBuilder(connection, stack)
        train_data = builder.create_subset(data, _negate_filter(is_test), _negate_filter(is_test))
        yield builder.create_fold(train_data, builder.create_subset(data, is_test, is_test))


def _negate_filter(row_filter: RowFilter) -> RowFilter:
    return lambda rows, time: ~row_filter(rows, time)


@contextmanager
def hold_out_test_set(
    connection: Connection, data: Dataset, ratings: sa.FromClause, events: sa.FromClause | None, *, is_ranking: bool
) -> Iterator[Fold]:
    """Yield the fold that tests on the caller's `ratings` and `events`, and trains on the other stored rows.

    For a ranking metric, a stored row of a test pair is a test row from that pair's first test time on. If either has
    no time, it is a test row only if all test pairs are stored. Guests' rows are matched by order or session.
    """
    column_types = connection.get_column_types(ratings)
    # If only one side has text ids, both get them.
    schema = replace(
        data.schema,
        text_users=data.schema.text_users or column_types["user_id"] == "VARCHAR",
        text_items=data.schema.text_items or column_types["item_id"] == "VARCHAR",
    )
    data = replace(data, schema=schema)
    with ExitStack() as stack:
        builder = _FoldBuilder(connection, stack)
        stored_data = builder.cast_ids(data, data.ratings, data.events)
        test_data = builder.cast_ids(data, ratings, events)
        is_stored = sa.exists().where(is_same_pair(stored_data.ratings, test_data.ratings))
        are_all_stored = not connection.has_rows(sa.select(test_data.ratings).where(~is_stored).subquery())
        first_times = builder.create_table(_select_first_times(test_data))

        def is_train_rating(rows: sa.FromClause, time: Expr) -> Expr:
            is_test = func.coalesce(time >= first_times.c.time, are_all_stored) if is_ranking else sa.true()
            return ~sa.exists().where(is_same_pair(first_times, rows), is_test)

        def is_train_event(rows: sa.FromClause, time: Expr) -> Expr:
            test_events = test_data.events
            if test_events is None:
                return is_train_rating(rows, time)
            guest_orders = sa.select(to_text(test_events.c.order_id)).where(test_events.c.user_id.is_(None))
            is_test_guest = rows.c.user_id.is_(None) & to_text(rows.c.order_id).in_(guest_orders)
            if has_sessions(rows) and has_sessions(test_events):
                test_sessions = sa.select(get_visitor_key(test_events)).where(test_events.c.user_id.is_(None))
                is_test_guest |= get_visitor_key(rows).in_(test_sessions)
            return is_train_rating(rows, time) & is_test_guest.is_not(True)

        train_data = builder.create_subset(stored_data, is_train_rating, is_train_event)
        if is_ranking:
            yield builder.create_fold(train_data, test_data)
        else:
            yield Fold(train_data=train_data, test_data=test_data, create_test_pairs=lambda: test_data.ratings)


def _select_first_times(data: Dataset) -> Query:
    """Select `user_id, item_id, time` with each pair's earliest time."""
    if data.events is None:
        rows = data.ratings
        time = rows.c.rated_at
    else:
        rows = data.events
        time = rows.c.happened_at
    return sa.select(*rows.c[PAIR_COLUMNS], func.min(time).label("time")).group_by(*rows.c[PAIR_COLUMNS])


def is_temporal(connection: Connection, fold: Fold) -> bool:
    """Return whether most test rows are later than all training rows, as they may also be in a caller's test set."""
    if fold.period is not None:
        return True
    last_train_time = sa.select(func.max(fold.train_data.get_times().c.time)).scalar_subquery()
    return bool(connection.fetch_scalar(sa.select(func.median(fold.test_pairs.c.rated_at) > last_train_time)))
