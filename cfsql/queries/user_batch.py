"""The users that one query scores: all, some, one, or an anonymous user with a basket."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import InteractionConfig, NeighborConfig, ScoringConfig
from cfsql.expressions import (
    Expr,
    IdPredicate,
    Query,
    in_subquery,
    inline_cte,
    is_same_pair,
    materialized_cte,
    select_constant,
    select_labeled,
)
from cfsql.ids import parse_id_argument
from cfsql.queries.catalog import get_catalog_id
from cfsql.queries.cold_start import has_content_neighbors
from cfsql.queries.dismissals import select_dismissed_pairs
from cfsql.queries.event_sums import get_repeat_strength
from cfsql.queries.interactions import get_all_pairs, select_pairs, select_pairs_with_recent
from cfsql.queries.timestamps import get_current_time
from cfsql.schema import ModelTables, SchemaInfo

# Where user ids are integers, the id of a user whose own id is not one, so that their `recent` items can be joined.
UNKNOWN_USER_ID = -(2**63) + 1
# The user of tables that have only one user's rows.
SINGLE_USER_ID = sa.cast(0, sa.BigInteger)


def unnest_item_list(ids: Expr, schema: SchemaInfo, name: str, *, keeps_text: bool = False) -> sa.CTE:
    """Return `item_id, list_index` for each element of a SQL list of any type. NULL is an empty list.

    `keeps_text` adds the element as `raw_item`.
    """
    texts = sa.cast(ids, sa.ARRAY(sa.String))
    query = sa.select(func.unnest(texts).label("cf_element"), func.generate_subscripts(texts, 1).label("cf_index"))
    elements = query.where(ids.is_not(None)).subquery("elements")
    item = parse_id_argument(elements.c.cf_element, schema.get_id_type("item"), ids)
    items = sa.select(item.label("item_id"), elements.c.cf_index.label("list_index"))
    if keeps_text:
        items = items.add_columns(elements.c.cf_element.label("raw_item"))
    return items.cte(name)


def _select_recent_purchases(user: Expr, recent: sa.FromClause) -> Query:
    """Select the rows that cf_ratings would get for the items `recent`."""
    return sa.select(
        user.label("user_id"),
        recent.c.item_id,
        sa.cast(sa.null(), sa.Double).label("rating"),
        get_current_time(recent.c.list_index).label("rated_at"),
    )


@dataclass(frozen=True)
class UserBatch:
    """`users` has a `user_id` for each user, known or not, and `ratings` has their current interactions."""

    users: sa.FromClause
    ratings: sa.FromClause
    user_filter: IdPredicate | None = None  # None for all users
    is_anonymous: bool = False
    excluded_pairs: tuple[Query, ...] = ()  # queries of the `user_id, item_id` that must not be recommended
    allowed_pairs: sa.FromClause | None = None  # the distinct `user_id, item_id` that may be, or None for all

    @classmethod
    def for_all_users(cls, config: InteractionConfig, tables: ModelTables) -> UserBatch:
        user = tables.ratings.c.user_id
        users = inline_cte(sa.select(user).group_by(user), "requested_users")
        return cls(users, get_all_pairs(config.events, tables), excluded_pairs=select_dismissed_pairs(tables))

    @classmethod
    def for_users(
        cls, config: InteractionConfig, tables: ModelTables, users: sa.FromClause, recent: sa.FromClause | None = None
    ) -> UserBatch:
        """`users` has distinct ids, and `recent` has `user_id, item_id, list_index`."""
        user_filter = in_subquery(users, "user_id")
        purchases = None
        if recent is not None:
            purchases = _select_recent_purchases(recent.c.user_id, recent).where(user_filter(recent.c.user_id))
        return cls._from_filter(config, tables, users, user_filter, purchases)

    @classmethod
    def for_user(
        cls, config: InteractionConfig, tables: ModelTables, user: Expr, recent: sa.FromClause | None = None
    ) -> UserBatch:
        """`user` is an argument of any type, and `recent` has `item_id, list_index`."""
        user_id = parse_id_argument(user, tables.schema.get_id_type("user"))
        joinable_id = user_id
        if recent is not None and not tables.schema.text_users:
            joinable_id = func.coalesce(user_id, UNKNOWN_USER_ID)
        users = inline_cte(select_constant(joinable_id, "user_id"), "requested_users")
        purchases = None
        if recent is not None:
            purchases = _select_recent_purchases(users.c.user_id, recent).join_from(users, recent, sa.true())
        return cls._from_filter(config, tables, users, lambda column: column == user_id, purchases)

    @classmethod
    def for_filtered_tables(cls, pairs: Query, tables: ModelTables) -> UserBatch:
        """`tables` have only one user's rows, and `pairs` are that user's interactions."""
        return cls(
            users=inline_cte(sa.select(SINGLE_USER_ID.label("user_id")), "requested_users"),
            ratings=materialized_cte(pairs, "user_ratings"),
            user_filter=lambda _: sa.true(),
            excluded_pairs=select_dismissed_pairs(tables),
        )

    @classmethod
    def _from_filter(
        cls,
        config: InteractionConfig,
        tables: ModelTables,
        users: sa.FromClause,
        user_filter: IdPredicate,
        purchases: Query | None,
    ) -> UserBatch:
        if purchases is None:
            pairs = select_pairs(config.events, tables, "user", id_filter=user_filter)
        else:
            recent = inline_cte(purchases, "recent_purchases")
            pairs = select_pairs_with_recent(config, tables, "user", user_filter, recent)
        return cls(
            users=users,
            ratings=materialized_cte(pairs, "user_ratings"),
            user_filter=user_filter,
            excluded_pairs=select_dismissed_pairs(tables, user_filter),
        )

    @classmethod
    def for_anonymous_user(
        cls, config: ScoringConfig, tables: ModelTables, items: Expr, ratings: Expr, recent: sa.FromClause | None = None
    ) -> UserBatch:
        """`items` is a list, and `ratings` a list of the same length or NULL. Unknown items are left out."""
        null_user = sa.cast(sa.null(), tables.schema.get_sql_type("user")).label("user_id")
        queries = [_select_basket(config, null_user, items, ratings, tables.schema)]
        if recent is not None:
            queries.append(_select_recent_purchases(null_user, recent))
        basket = inline_cte(sa.union_all(*queries), "basket_rows")
        global_stats = tables.global_stats
        is_off_scale = global_stats.c.declared & ~basket.c.rating.between(global_stats.c.low, global_stats.c.high)
        error = func.error(func.concat("The rating ", basket.c.rating, " is outside the declared scale. Correct it."))
        rating: Expr = func.max(sa.case((is_off_scale, error), else_=basket.c.rating))
        if config.interactions.needs_ratings:
            # An item with no rating counts as rated at the top of the scale.
            rating = func.coalesce(rating, func.max(global_stats.c.high))
        pairs = (
            select_basket_pairs(config, null_user, basket.c.item_id, rating, basket.c.rated_at)
            .join_from(basket, global_stats, sa.true())
            .where(basket.c.item_id.in_(select_known_items(config.neighbors, tables)))
        )
        users = inline_cte(sa.select(null_user), "requested_users")
        return cls(users, materialized_cte(pairs, "user_ratings"), is_anonymous=True)

    def exclude_pairs(self, pairs: sa.FromClause) -> UserBatch:
        """Return the batch with the `user_id, item_id` of `pairs` excluded too."""
        is_in_batch = in_subquery(self.users, "user_id")
        query = sa.select(pairs.c.user_id, pairs.c.item_id).where(is_in_batch(pairs.c.user_id))
        return replace(self, excluded_pairs=(*self.excluded_pairs, query))

    def exclude_items(self, items: sa.FromClause) -> UserBatch:
        """Return the batch with each `item_id` of `items` excluded for every user."""
        query = sa.select(self.users.c.user_id, items.c.item_id).join_from(self.users, items, sa.true())
        return replace(self, excluded_pairs=(*self.excluded_pairs, query))

    def allow_pairs(self, pairs: sa.FromClause) -> UserBatch:
        """Return the batch in which each user's candidates are the items that `pairs` has for that user."""
        is_in_batch = in_subquery(self.users, "user_id")
        query = sa.select(pairs.c.user_id, pairs.c.item_id).where(is_in_batch(pairs.c.user_id)).distinct()
        return replace(self, allowed_pairs=query.cte("allowed_pairs"))

    def filter_allowed(self, rows: sa.FromClause) -> sa.FromClause:
        """Return those `rows` whose `user_id, item_id` is allowed."""
        if self.allowed_pairs is None:
            return rows
        return sa.select(rows).where(sa.exists().where(is_same_pair(self.allowed_pairs, rows))).subquery()

    def is_same_user(self, left: Expr, right: Expr) -> Expr:
        """Compare two user ids. An anonymous user's is NULL, which no stored user has."""
        return left.is_not_distinct_from(right) if self.is_anonymous else left == right


def select_basket_pairs(config: ScoringConfig, user: Expr, item: Expr, rating: Expr, time: Expr) -> Query:
    """Group a basket's rows into one interaction for each `item`. `rating` is an aggregate or a constant."""
    columns = {"user_id": user, "item_id": item, "rating": rating, "rated_at": func.max(time)}
    if config.ordered_baskets:
        columns["strength"] = get_repeat_strength(func.count())
    return select_labeled(columns).group_by(item)


def get_basket_time(config: ScoringConfig, list_index: Expr) -> Expr:
    """Return the time of a basket's item. In an ordered basket, it rises with the index and precedes any date."""
    if config.ordered_baskets:
        return func.make_timestamp(sa.cast(list_index, sa.BigInteger))
    return sa.cast(sa.null(), sa.DateTime)


def _select_basket(config: ScoringConfig, user: Expr, items: Expr, ratings: Expr, schema: SchemaInfo) -> Query:
    """Select RATING_COLUMNS for the parallel lists `items` and `ratings`."""
    item_list = sa.cast(items, sa.ARRAY(sa.String))
    rating_list = sa.cast(ratings, sa.ARRAY(sa.Double))
    error = func.error("Give one rating for each item.")
    valid_ratings = sa.case((func.len(rating_list) != func.len(item_list), error), else_=rating_list)
    basket = sa.select(func.unnest(item_list).label("cf_element"), func.unnest(valid_ratings).label("cf_rating"))
    if config.ordered_baskets:
        basket = basket.add_columns(func.generate_subscripts(item_list, 1).label("cf_index"))
    element = basket.subquery("basket").c
    item = parse_id_argument(element.cf_element, schema.get_id_type("item"), items)
    time = get_basket_time(config, element.get("cf_index", sa.null()))
    return sa.select(user, item.label("item_id"), element.cf_rating.label("rating"), time.label("rated_at"))


def select_known_items(config: NeighborConfig, tables: ModelTables) -> sa.SelectBase:
    """Select `item_id` of the items that count in a basket."""
    queries = [sa.select(tables.get_statistics("item").c.item_id)]
    if has_content_neighbors(config, tables.schema):
        queries.append(sa.select(get_catalog_id(tables.schema)))
    return sa.union_all(*queries)


# Returns the batch for a relation of distinct `user_id`.
UserBatchFactory: TypeAlias = Callable[[sa.FromClause], UserBatch]
