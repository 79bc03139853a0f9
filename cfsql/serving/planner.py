"""Choosing the route that answers a request for recommendations. Every route gives the same lists."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from cfsql.config.spec import ModelSpec
from cfsql.errors import LimitError
from cfsql.queries.reranking import MAX_RERANKED_ITEMS
from cfsql.serving.options import RecommendOptions

log = logging.getLogger("cfsql.route")


class Route(StrEnum):
    # For one user or one basket.
    CACHE = "cache"  # a reader's arrays; declines the options that need SQL
    STORED_MACRO = "stored_macro"  # cf_M_stored; declines if the stored list is stale
    LIVE_MACRO = "live_macro"  # cf_M_recommend or cf_M_recommend_for
    SQL_QUERY = "sql_query"  # a statement that is compiled for the call's options
    # For many users. Each passes the users that it declines to the next.
    STORED_BATCH = "stored_batch"  # cf_M_recommendations; declines the users whose lists are stale
    KERNEL_BATCH = "kernel_batch"  # declines where the cost model favours SQL
    SQL_BATCH = "sql_batch"


@dataclass(frozen=True, kw_only=True)
class RecommendRequest:
    """A request for one `user`, for a `basket` with optional `ratings`, or with neither, for a batch of users."""

    model_name: str
    n: int
    options: RecommendOptions
    user: str | None = None
    basket: Sequence[str] | None = None
    ratings: Sequence[float | None] | None = None
    reranks: bool = False  # whether a list has every item of the option `allow`, even those without a rank

    @classmethod
    def for_reranking(cls, model_name: str, options: RecommendOptions) -> RecommendRequest:
        """`options` come from `RecommendOptions.with_reranked_items`."""
        item_count = options.count_allowed_items()
        if item_count > MAX_RERANKED_ITEMS:
            raise LimitError(
                f"There are {item_count:,} items to rerank for one user, and the limit is {MAX_RERANKED_ITEMS:,}. "
                "Pass fewer, or use recommend()."
            )
        return cls(model_name=model_name, n=max(item_count, 1), options=options, reranks=True)


def choose_routes(request: RecommendRequest, spec: ModelSpec | None = None) -> list[Route]:
    """Return the routes to try for `request`, fastest first. The last never declines.

    Only a batch needs the `spec`, which would take a single call longer to read than to answer.
    """
    options = request.options
    routes = []
    if spec is not None:
        if not options.requires_rescoring and request.n + (options.skip or 0) <= spec.rules.store:
            routes.append(Route.STORED_BATCH)
        if spec.scoring.is_sparse_product and spec.neighbors.by == "item" and options.allow_by_user is None:
            routes.append(Route.KERNEL_BATCH)
        return [*routes, Route.SQL_BATCH]
    if all(rating is None for rating in request.ratings or ()):
        routes.append(Route.CACHE)
    if options.names:
        return [*routes, Route.SQL_QUERY]
    if request.user is not None:
        routes.append(Route.STORED_MACRO)
    return [*routes, Route.LIVE_MACRO]


def log_route(request: RecommendRequest, route: Route) -> None:
    log.debug("The model %s answered by the route %s.", request.model_name, route, extra={"route": route})
