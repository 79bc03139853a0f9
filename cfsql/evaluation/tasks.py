"""One `Task` for each value of `shelf`: its test queries, its baseline, its split and its tuning strategy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.model import Model
from cfsql.config.spec import resolve_model
from cfsql.evaluation.folds import Fold
from cfsql.evaluation.replay import select_replay_targets
from cfsql.evaluation.sampling import hash_keys
from cfsql.evaluation.strategies import (
    Strategy,
    fit_blend,
    fit_complements,
    fit_repeat_purchases,
    fit_trend,
    search_similarities,
)
from cfsql.expressions import Query, row_number
from cfsql.ids import cast_id
from cfsql.queries import interactions
from cfsql.schema import RATING_COLUMNS


class Queries(NamedTuple):
    """What a model is tested on. Both have RATING_COLUMNS, in which `user_id` identifies a query."""

    targets: Query  # the items to find, or the ratings to predict
    baskets: Query | None = None  # the input of each query, or None if that is the user's history


@dataclass(frozen=True, kw_only=True)
class Task:
    """How the models with `shelf=name` are evaluated and tuned."""

    name: str
    # Takes a fold and the lowest relevant rating.
    select_test_queries: Callable[[Fold, float | None], Queries]
    query_unit: Literal["user", "order", "event"] = "user"
    default_metric: str = "ndcg"
    # Whether an item that a user has in the training rows is no hit.
    excludes_seen_items: bool = False
    # Whether a split must keep each order on one side. Without dates, the default split is then "order".
    needs_complete_orders: bool = False
    # How the baseline differs from the preset `popular`, and its name if it does.
    baseline_settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    baseline_name: str | None = None
    tuning_strategy: Strategy = fit_trend
    # What a model with `auto` gets where there are too few queries to tune on.
    untuned_settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Whether tuning chooses the similarity and blends transitions and text into it, where others keep their preset's.
    tunes_similarity: bool = False

    @property
    def queries_orders(self) -> bool:
        return self.query_unit == "order"

    @property
    def replays(self) -> bool:
        """Whether each test event is a query, whose targets are those of `replay.select_replay_targets`."""
        return self.query_unit == "event"

    def with_replay(self, *, repeats: bool) -> Task:
        """Return this task with the queries of NEXT: all, or without `repeats`, those for an item that is new."""
        queries = _select_event_queries if repeats else _select_new_event_queries
        return replace(self, select_test_queries=queries, query_unit="event", needs_complete_orders=False)


def _select_relevant(pairs: sa.FromClause, min_rating: float | None) -> Query:
    """Select the `pairs` that are unrated or rated at least `min_rating`."""
    if min_rating is None:
        return sa.select(pairs)
    return sa.select(pairs).where(func.coalesce(pairs.c.rating >= min_rating, sa.true()))


def _select_all_relevant(fold: Fold, min_rating: float | None) -> Query:
    return _select_relevant(fold.test_data.select_positive_pairs().subquery("positive_pairs"), min_rating)


def _select_new_item_queries(fold: Fold, min_rating: float | None) -> Queries:
    """Query each user's history for the items that are new to that user."""
    return Queries(_select_relevant(fold.test_pairs, min_rating))


def _select_anonymous_queries(fold: Fold, min_rating: float | None) -> Queries:
    """Query an empty basket for all of each user's test items."""
    return Queries(_select_all_relevant(fold, min_rating), baskets=sa.select(fold.test_pairs).limit(0))


def _select_known_user_queries(fold: Fold, min_rating: float | None) -> Queries:
    """Query each known user's history for all of that user's test items."""
    targets = _select_all_relevant(fold, min_rating)
    is_known = targets.selected_columns.user_id.in_(sa.select(fold.train_data.ratings.c.user_id))
    return Queries(targets.where(is_known))


def _select_order_queries(fold: Fold, _: float | None) -> Queries:
    """Query one random item of each test order that has several, for its other items."""
    data = fold.test_data
    config = resolve_model(Model(event_weights=data.event_weights)).neighbors
    order_items = interactions.select_order_pairs(config, data.get_tables("test"), "test").subquery("order_items")
    order_number = order_items.c.user_id
    random_rank = row_number(hash_keys(0, order_number, order_items.c.item_id), partition_by=[order_number])
    shuffled = sa.select(
        cast_id(order_number, data.schema.text_users).label("user_id"),
        *order_items.c["item_id", "rating", "rated_at"],
        random_rank.label("random_rank"),
        func.count().over(partition_by=order_number).label("item_count"),
    ).subquery("shuffled")
    rows = sa.select(*shuffled.c[RATING_COLUMNS]).where(shuffled.c.item_count > 1)
    return Queries(rows.where(shuffled.c.random_rank > 1), baskets=rows.where(shuffled.c.random_rank == 1))


def _select_event_queries(fold: Fold, min_rating: float | None) -> Queries:
    return Queries(select_replay_targets(fold, min_rating))


def _select_new_event_queries(fold: Fold, min_rating: float | None) -> Queries:
    targets = select_replay_targets(fold, min_rating)
    return Queries(targets.where(~targets.selected_columns.is_repeat))


TOP = Task(
    name="top",
    select_test_queries=_select_new_item_queries,
    excludes_seen_items=True,
    tuning_strategy=search_similarities,
    tunes_similarity=True,
)
TRENDING = Task(name="trending", select_test_queries=_select_anonymous_queries)
TOGETHER = Task(
    name="together",
    select_test_queries=_select_order_queries,
    query_unit="order",
    default_metric="ips_ndcg",  # plain NDCG rewards naming the items that are in every order
    needs_complete_orders=True,
    baseline_settings={"similarity": "walk", "by_order": True, "a": 0, "b": 0, "c": 0, "keep": 300},
    baseline_name="plain counts of shared orders",
    tuning_strategy=fit_complements,
    untuned_settings={"popularity_penalty": 0.5},
)
AGAIN = Task(
    name="again",
    select_test_queries=_select_known_user_queries,
    needs_complete_orders=True,
    baseline_settings={"similarity": "own", "repeats": True},
    baseline_name="each customer's own most-bought",
    tuning_strategy=fit_repeat_purchases,
)
NEXT = Task(
    name="next",
    select_test_queries=_select_event_queries,
    query_unit="event",
    # `replay.select_baseline_scores` replaces this model's scores.
    baseline_settings={"similarity": "cosine"},
    baseline_name="the obvious query",
    tuning_strategy=fit_blend,
    tunes_similarity=True,
)
_TASKS = {task.name: task for task in (TOP, TRENDING, TOGETHER, AGAIN, NEXT)}


def get_task(model: Model) -> Task:
    return _TASKS[model.shelf]
