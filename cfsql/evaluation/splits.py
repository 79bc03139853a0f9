"""`Split`: the choice of the rows that are held out."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import ConfigError
from cfsql.evaluation.folds import Dataset, Fold, hold_out_orders, hold_out_pairs, hold_out_period, hold_out_visitors
from cfsql.evaluation.options import EvaluationOptions
from cfsql.evaluation.sampling import hash_keys, is_sampled
from cfsql.evaluation.tasks import TOP, Task
from cfsql.expressions import Expr, Query, inline_cte, row_number
from cfsql.queries import orders
from cfsql.queries.event_amounts import weigh_events
from cfsql.schema import RATING_COLUMNS
from cfsql.storage.connection import Connection
from cfsql.storage.defaults import has_dates
from cfsql.validation import parse_duration, parse_timestamp, validate_choice, validate_number

SPLITS = ("auto", "future", "time", "random", "kfold", "order", "next")
DEFAULT_FOLDS = 5
DEFAULT_HOLDOUT = 0.2
DEFAULT_FUTURE_HOLDOUT = 0.1
_PRIME = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Split:
    """`kind` is the option `split`. `holdout` is a fraction of all rows for "future", and else of each user's.

    Once resolved, "next" holds out that fraction of the visitors. Data with dates gets "future" instead.
    """

    kind: str = "auto"
    holdout: float | None = None
    folds: int = DEFAULT_FOLDS
    seed: int = 0
    cutoff: datetime | None = None
    horizon: timedelta | None = None
    windows: int = 1
    task: Task = TOP

    @classmethod
    def from_options(cls, options: EvaluationOptions, task: Task) -> Split:
        cutoff = None if options.cutoff is None else parse_timestamp("cutoff", options.cutoff)
        horizon = None if options.horizon is None else parse_duration("horizon", options.horizon)
        if options.folds is not None and options.split not in ("auto", "kfold"):
            raise ConfigError(f"folds={options.folds} has no meaning with split={options.split!r}. Use split='kfold'.")
        return cls(
            kind=options.split if options.folds is None else "kfold",
            holdout=options.holdout,
            folds=DEFAULT_FOLDS if options.folds is None else options.folds,
            seed=options.seed,
            cutoff=cutoff,
            horizon=horizon,
            windows=options.windows,
            task=task,
        )

    def __post_init__(self) -> None:
        validate_choice("split", self.kind, SPLITS)
        validate_number("holdout", self.test_fraction, 0.01, 0.9, integer=False)
        validate_number("windows", self.windows, 1, 100, integer=True)
        validate_number("folds", self.folds, 2, 100, integer=True)
        validate_number("seed", self.seed, 0, 2**63, integer=True)
        if self.has_time_options and self.kind not in ("auto", "future", "next"):
            raise ConfigError(f"cutoff, horizon and windows have no meaning with split={self.kind!r}. Leave split out.")
        if self.task.replays and self.kind not in ("auto", "future", "next"):
            raise ConfigError(
                f"split={self.kind!r} holds out pairs, but shelf={self.task.name!r} is evaluated on one event after "
                "another. Use split='next'."
            )
        if self.task.needs_complete_orders and self.kind not in ("auto", "future", "order"):
            raise ConfigError(
                f"split={self.kind!r} holds out pairs, but shelf={self.task.name!r} is evaluated on whole orders. "
                "Use split='future' or split='order'."
            )
        if self.holdout is None:
            return
        if self.kind == "order" and not self.task.queries_orders:
            raise ConfigError(
                f"holdout={self.holdout} has no effect, because split='order' holds out each customer's last order. "
                "Leave holdout out."
            )
        if self.cutoff or self.horizon:
            raise ConfigError(f"holdout={self.holdout} has no effect with a cutoff or a horizon. Leave holdout out.")

    @property
    def has_time_options(self) -> bool:
        return bool(self.cutoff or self.horizon or self.windows > 1)

    @property
    def has_cutoff(self) -> bool:
        """Whether all test rows are later than all training rows."""
        return self.kind == "future"

    @property
    def is_chronological(self) -> bool:
        """Whether each user's test rows are later than that user's training rows."""
        return self.kind in ("future", "time", "next")

    @property
    def test_fraction(self) -> float:
        if self.holdout is not None:
            return self.holdout
        return DEFAULT_FUTURE_HOLDOUT if self.kind in ("future", "next") else DEFAULT_HOLDOUT

    def resolve_kind(self, connection: Connection, data: Dataset) -> Split:
        """Return this split with "auto" replaced by the kind that suits `data`."""
        future_split = replace(self, kind="future")
        if self.has_cutoff or self.has_time_options:
            return future_split
        if self.kind in ("auto", "next") and _allows_cutoff(connection, data, future_split.test_fraction):
            return future_split
        if self.task.replays:
            return replace(self, kind="next")
        if self.kind not in ("auto", "time"):
            return self
        if self.task.needs_complete_orders:
            return replace(self, kind="order")

        ratings = data.ratings
        row_count, timed_count = connection.fetch_one(sa.select(func.count(), func.count(ratings.c.rated_at)))
        test_count = 0
        if timed_count:
            test_count = connection.count_rows(_select_latest_rows(ratings, self.test_fraction).subquery())
        if self.kind == "time":
            if not test_count:
                raise ConfigError("split='time' needs users with rows at different times. Use split='random'.")
            return self
        # Times that are mostly missing, or mostly one import date, would hold out almost nothing.
        has_usable_times = timed_count >= row_count / 2 and test_count >= row_count * self.test_fraction / 4
        return replace(self, kind="time" if has_usable_times else "random")

    def iterate_folds(self, connection: Connection, data: Dataset) -> Generator[Fold, None, None]:
        """Yield each fold of a resolved split. Its tables exist until the next fold is requested."""
        for fold_context in self._plan_folds(connection, data):
            with fold_context as fold:
                yield fold

    @contextmanager
    def open_first_fold(self, connection: Connection, data: Dataset) -> Iterator[Fold]:
        with closing(self.iterate_folds(connection, data)) as folds:
            yield next(folds)

    def _plan_folds(self, connection: Connection, data: Dataset) -> list[AbstractContextManager[Fold]]:
        match self.kind:
            case "future":
                periods = self._compute_periods(connection, data)
                return [hold_out_period(connection, data, cutoff, end) for cutoff, end in periods]
            case "order":
                return [hold_out_orders(connection, data, self._select_test_orders(data))]
            case "next":
                return [hold_out_visitors(connection, data, self.test_fraction, self.seed)]
            case "time":
                test_sets = [_select_latest_rows(data.ratings, self.test_fraction)]
            case "random":
                test_sets = [_select_random_rows(data.ratings, self.test_fraction, self.seed)]
            case _:
                test_sets = [self._select_kfold_rows(data.ratings, index) for index in range(self.folds)]
        return [hold_out_pairs(connection, data, test_rows) for test_rows in test_sets]

    def _compute_periods(self, connection: Connection, data: Dataset) -> list[tuple[datetime, datetime]]:
        """Return the cutoff and the end of each window, earliest first. Extra windows precede `cutoff`."""
        time = data.get_times().c.time
        first_time, last_time = connection.fetch_one(sa.select(func.min(time), func.max(time)))
        if first_time is None:
            raise ConfigError("The rows have no times, so they cannot be split at a cutoff. Use split='random'.")
        # The boundaries of the windows, latest first. None is one that would precede all rows.
        boundaries: list[datetime | None] = []
        if self.cutoff or self.horizon:
            horizon = self.horizon or last_time - self.cutoff
            last_cutoff = self.cutoff or last_time - horizon
            for index in range(-1, self.windows):
                offset = horizon * index
                boundaries.append(last_cutoff - offset if offset <= last_cutoff - first_time else None)
        else:
            boundaries.append(last_time)
            for index in range(1, self.windows + 1):
                boundaries.append(_find_cutoff(connection, data, 1 - self.test_fraction * index))
        if None in boundaries or len(set(boundaries)) < len(boundaries) or not first_time <= boundaries[1] < last_time:
            raise ConfigError(
                f"The rows run from {first_time} to {last_time}, so a cutoff has no rows before or after it. "
                "Use a cutoff between those times, a shorter horizon, fewer windows, or split='random'."
            )
        periods = [(cutoff, min(end, last_time)) for end, cutoff in pairwise(filter(None, boundaries))]
        return periods[::-1]

    def _select_kfold_rows(self, ratings: sa.FromClause, fold_index: int) -> Query:
        user = ratings.c.user_id
        random_rank = row_number(hash_keys(self.seed, user, ratings.c.item_id), partition_by=[user])
        user_offset = hash_keys(self.seed, user) % self.folds
        return _filter_by_window(ratings, RATING_COLUMNS, (random_rank + user_offset) % self.folds == fold_index)

    def _select_test_orders(self, data: Dataset) -> Query:
        """Select ORDER_KEY of each returning customer's last order, or of random orders if orders are the queries."""
        if data.events is None:
            raise ConfigError("split='order' needs orders or repeats, and these rows have none. Use split='random'.")
        purchases = orders.select_purchase_rows(weigh_events(data.event_weights, data.events, "all")).subquery()
        all_orders = orders.select_order_ages(orders.select_order_items(purchases).subquery()).subquery()
        if self.task.queries_orders:
            is_test = is_sampled(self.test_fraction, self.seed, *all_orders.c[orders.ORDER_KEY])
        else:
            is_returning = func.max(all_orders.c.age).over(partition_by=all_orders.c.user_id) > 1
            is_test = (all_orders.c.age == 1) & is_returning & all_orders.c.user_id.is_not(None)
        return _filter_by_window(all_orders, orders.ORDER_KEY, is_test)

    def __str__(self) -> str:
        percentage = f"{self.test_fraction:.0%}"
        match self.kind:
            case "order" if self.task.queries_orders:
                return f"a random {percentage} of the orders"
            case "order":
                return "each customer's last order"
            case "next":
                return f"a random {percentage} of the visitors"
            case "kfold":
                return f"{self.folds} folds"
            case "future":
                return f"the latest {percentage} of all rows"
            case "time":
                return f"the latest {percentage} of each user's rows"
            case _:
                return f"a random {percentage} of each user's rows"


def _find_cutoff(connection: Connection, data: Dataset, train_fraction: float) -> datetime | None:
    """Return the `train_fraction` quantile of the times, or the latest time below the maximum if that is earlier."""
    if train_fraction <= 0:
        return None
    time = data.get_times().c.time
    quantile, last_time = connection.fetch_one(sa.select(func.quantile_disc(time, train_fraction), func.max(time)))
    cutoff: datetime | None = quantile
    if quantile == last_time:
        cutoff = connection.fetch_scalar(sa.select(func.max(time)).where(time < last_time))
    return cutoff


def _allows_cutoff(connection: Connection, data: Dataset, test_fraction: float) -> bool:
    """Return whether a cutoff holds out about `test_fraction`. It does not if most rows have the time of an import."""
    if not has_dates(connection, data.get_times()):
        return False
    cutoff = _find_cutoff(connection, data, 1 - test_fraction)
    if cutoff is None:
        return False
    is_test = data.get_times().c.time > cutoff
    actual_fraction = connection.fetch_scalar(sa.select(func.avg(sa.case((is_test, 1), else_=0))))
    return bool(test_fraction / 4 <= actual_fraction <= max(0.5, test_fraction + 0.05))


def _filter_by_window(rows: sa.FromClause, columns: tuple[str, ...], is_test: Expr) -> Query:
    """Select `columns` of the `rows` for which `is_test` holds. Unlike WHERE, it may have a window function."""
    labeled = sa.select(*rows.c[columns], is_test.label("is_test")).subquery("labeled")
    return sa.select(*labeled.c[columns]).where(labeled.c.is_test)


def _select_latest_rows(ratings: sa.FromClause, test_fraction: float) -> Query:
    """Select each user's latest rows, and never the first. Rows of one time go to the side of their median rank."""
    user = ratings.c.user_id
    row_count = func.count().over(partition_by=user)
    earlier_count = func.rank().over(partition_by=user, order_by=ratings.c.rated_at.nulls_first()) - 1
    tie_count = func.count().over(partition_by=[user, ratings.c.rated_at])
    is_test = sa.and_(earlier_count > 0, earlier_count + tie_count / 2 > row_count * (1 - test_fraction))
    return _filter_by_window(ratings, RATING_COLUMNS, is_test)


def _select_random_rows(ratings: sa.FromClause, test_fraction: float, seed: int) -> Query:
    """Select a random `test_fraction` of each user's rows.

    Hashing is slow, so only ids are hashed. A row's sort key is a linear function, modulo a prime, of its item's hash.
    """
    user = ratings.c.user_id
    item = ratings.c.item_id

    def hash_id(salt: str, id_column: Expr, name: str) -> Expr:
        return sa.cast(hash_keys(seed, sa.literal(salt), id_column) % (_PRIME - 1) + 1, sa.BigInteger).label(name)

    # Changing a salt changes every split.
    coefficients = [hash_id("slope", user, "slope"), hash_id("start", user, "intercept")]
    users = sa.select(user, *coefficients).group_by(user).cte("hashed_users")
    items = sa.select(item, hash_id("spot", item, "item_hash")).group_by(item).cte("hashed_items")
    sort_key = (users.c.slope * items.c.item_hash + users.c.intercept) % _PRIME
    rows = inline_cte(
        sa.select(ratings, sort_key.label("sort_key")).where(users.c.user_id == user, items.c.item_id == item),
        "keyed_rows",
    )
    # A quantile is three times as fast as a sort. It rounds its rank up, so its row may be a test row too.
    row_count = func.count()
    train_fraction = 1.0 - test_fraction
    train_count = func.greatest(1, func.floor(row_count * train_fraction + 0.5))
    quantile_rank = row_count - func.floor(row_count - row_count * train_fraction)
    threshold = func.quantile_disc(rows.c.sort_key, train_fraction) - sa.case((train_count < quantile_rank, 1), else_=0)
    thresholds = sa.select(rows.c.user_id, threshold.label("threshold")).group_by(rows.c.user_id).subquery("thresholds")
    return sa.select(*rows.c[RATING_COLUMNS]).where(
        thresholds.c.user_id == rows.c.user_id, rows.c.sort_key > thresholds.c.threshold
    )
