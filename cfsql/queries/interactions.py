"""A model's interactions: one row for each (user, item) pair, from cf_ratings and cf_events.

`schema.py` declares their columns, and `event_sums.py` defines `strength` and `level`.
"""

from __future__ import annotations

from functools import lru_cache

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import PURCHASE
from cfsql.config.spec import EventConfig, InteractionConfig, NeighborConfig
from cfsql.errors import ConfigError
from cfsql.expressions import ONE, ZERO, Expr, IdPredicate, Query, filter_by_id, in_subquery, inline_cte, is_same_pair
from cfsql.queries import orders
from cfsql.queries.event_amounts import weigh_events
from cfsql.queries.event_rows import EVENT_COLUMNS
from cfsql.queries.event_sums import get_repeat_strength, select_event_sums
from cfsql.queries.rating_scale import is_positive
from cfsql.queries.timestamps import MIN_TIME, get_sort_time, is_dated
from cfsql.schema import FREQUENCY_COLUMNS, RATING_COLUMNS, ModelTables, has_event_sums


def select_pairs(
    config: EventConfig,
    tables: ModelTables,
    name: str,
    *,
    id_filter: IdPredicate | None = None,
    id_column: str = "user_id",
) -> Query:
    """Select the interactions whose `id_column` satisfies `id_filter`. `name` is the prefix of the CTEs."""
    if (stored_pairs := tables.get_pairs(config.counts_orders)) is not None:
        return filter_by_id(sa.select(stored_pairs), id_column, id_filter)
    ratings = filter_by_id(sa.select(tables.ratings), id_column, id_filter)
    if tables.events is None:
        return ratings
    events = filter_by_id(sa.select(tables.events), id_column, id_filter)
    return _join_event_sums(
        config,
        inline_cte(ratings, f"{name}_pairs"),
        inline_cte(events, f"{name}_events"),
        name,
        is_filtered=id_filter is not None,
    )


def select_pairs_with_recent(
    config: InteractionConfig, tables: ModelTables, name: str, user_filter: IdPredicate, recent: sa.FromClause
) -> Query:
    """Select some users' interactions as they would be after storing the purchases `recent`, in RATING_COLUMNS."""
    stored_ratings = filter_by_id(sa.select(tables.ratings), "user_id", user_filter)
    if tables.events is None:
        return _merge_purchases(config, stored_ratings, recent)
    ratings = inline_cte(stored_ratings, f"{name}_pairs")
    events = inline_cte(filter_by_id(sa.select(tables.events), "user_id", user_filter), f"{name}_events")
    # A stored purchase with no events gets its event row when the pair is bought again.
    implicit_purchases = _select_implicit_purchases(ratings, events).where(
        ratings.c.rating.is_(None), sa.exists().where(is_same_pair(recent, ratings))
    )
    all_events = sa.union_all(sa.select(*events.c[EVENT_COLUMNS]), _select_as_purchases(recent), implicit_purchases)
    merged = _merge_purchases(config, sa.select(ratings), recent).subquery("merged")
    return _join_event_sums(
        config.events,
        inline_cte(sa.select(*merged.c[RATING_COLUMNS]), f"{name}_all_pairs"),
        inline_cte(all_events, f"{name}_all_events"),
        name,
        is_filtered=True,
    )


def _join_event_sums(
    config: EventConfig, ratings: sa.FromClause, events: sa.FromClause, name: str, *, is_filtered: bool
) -> Query:
    """Add `strength` and `level`. A pair with no events counts as one purchase, and a rated one as at least that."""
    if config.counts_orders:
        implicit_purchases = _select_implicit_purchases(ratings, events)
        events = inline_cte(sa.union_all(sa.select(*events.c[EVENT_COLUMNS]), implicit_purchases), f"{name}_implied")
    weighted_events = weigh_events(config.event_weights, events, name, is_filtered=is_filtered)
    sums = inline_cte(select_event_sums(config, weighted_events, ["user_id"], name), f"{name}_sums")
    is_unrated = ratings.c.rating.is_(None)
    # cf_ratings has the time of a pair's latest event, which may be a return or an impression.
    rated_at = sa.case((is_unrated & sums.c.item_id.is_not(None), sums.c.rated_at), else_=ratings.c.rated_at)
    minimum = sa.case((is_unrated, ZERO), else_=ONE)
    query = sa.select(
        *ratings.c["user_id", "item_id", "rating"],
        rated_at.label("rated_at"),
        func.greatest(minimum, func.coalesce(sums.c.strength, ONE)).label("strength"),
        func.greatest(minimum, func.coalesce(sums.c.level, ONE)).label("level"),
    ).outerjoin_from(ratings, sums, is_same_pair(sums, ratings))
    if not config.counts_orders:
        return query
    is_stored_pair = sa.exists().where(is_same_pair(ratings, weighted_events))
    purchases = inline_cte(orders.select_purchase_rows(weighted_events).where(is_stored_pair), f"{name}_purchases")
    frequencies = inline_cte(
        orders.select_purchase_frequencies(purchases, name, is_filtered=is_filtered), f"{name}_frequencies"
    )
    counts = [func.coalesce(frequencies.c[column], ZERO).label(column) for column in ("orders", *FREQUENCY_COLUMNS)]
    query = query.add_columns(*counts, frequencies.c.order_interval)
    return query.outerjoin(frequencies, is_same_pair(frequencies, ratings))


def select_unrated_pairs(config: EventConfig, events: sa.FromClause, name: str, *, is_filtered: bool) -> Query:
    """Select the interactions in one pass, where nothing is rated and every pair has events."""
    weighted_events = weigh_events(config.event_weights, events, name, is_filtered=is_filtered)
    sums = select_event_sums(config, weighted_events, ["user_id"], name)
    return sums.add_columns(sa.cast(sa.null(), sa.Double).label("rating"))


def _select_as_purchases(ratings: sa.FromClause) -> Query:
    """Select rows of cf_ratings as rows of cf_events."""
    return sa.select(ratings.c.user_id, ratings.c.item_id, ratings.c.rated_at, sa.literal(PURCHASE), ONE, sa.null())


def _select_implicit_purchases(ratings: sa.FromClause, events: sa.FromClause) -> Query:
    return _select_as_purchases(ratings).where(~sa.exists().where(is_same_pair(events, ratings)))


def _merge_purchases(config: InteractionConfig, ratings: Query, recent: sa.FromClause) -> Query:
    """Select RATING_COLUMNS and the `strength` of the unrated rows alone. A rating keeps its time."""
    row = sa.union_all(ratings, sa.select(recent)).subquery("with_recent").c
    time: Expr = func.max(row.rated_at)
    if config.reads_times:
        priority = sa.case((row.rating.is_(None), get_sort_time(row.rated_at)), else_=-MIN_TIME)
        time = func.arg_max_null(row.rated_at, priority)
    purchase_count = func.greatest(1, func.count() - func.count(row.rating))
    return sa.select(
        row.user_id,
        row.item_id,
        func.max(row.rating).label("rating"),
        time.label("rated_at"),
        get_repeat_strength(purchase_count).label("strength"),
    ).group_by(row.user_id, row.item_id)


def get_all_pairs(config: EventConfig, tables: ModelTables) -> sa.FromClause:
    """Return all users' interactions."""
    if (stored_pairs := tables.get_pairs(config.counts_orders)) is not None:
        return stored_pairs
    if tables.events is None:
        return tables.ratings
    return _get_history_cte(config, tables)


@lru_cache(maxsize=64)
def _get_history_cte(config: EventConfig, tables: ModelTables) -> sa.CTE:
    """Return the same object for the same arguments, because a statement may have only one CTE of a name."""
    return inline_cte(select_pairs(config, tables, "history"), "history")


def get_purchases(
    config: InteractionConfig, tables: ModelTables, name: str, item_filter: IdPredicate | None = None
) -> sa.CTE:
    """Return the purchase rows that a model reads: those of guests, and those of the pairs that it observes."""
    if tables.events is None:
        raise ConfigError("by_order=True needs orders, and these rows have none. Name the column with order=.")
    events = inline_cte(filter_by_id(sa.select(tables.events), "item_id", item_filter), f"{name}_events")
    pairs = select_pairs(config.events, tables, f"{name}_observed", id_filter=item_filter, id_column="item_id")
    return _get_observed_purchases(config, tables, events, pairs, name, is_filtered=item_filter is not None)


def get_order_purchases(config: InteractionConfig, tables: ModelTables, events: sa.CTE, name: str) -> sa.CTE:
    """Return `get_purchases` for `events`, which has all rows of cf_events for some order ids."""
    pairs = select_pairs(config.events, tables, f"{name}_observed", id_filter=in_subquery(events, "user_id"))
    return _get_observed_purchases(config, tables, events, pairs, name, is_filtered=True)


def _get_observed_purchases(
    config: InteractionConfig,
    tables: ModelTables,
    events: sa.FromClause,
    pairs_query: Query,
    name: str,
    *,
    is_filtered: bool,
) -> sa.CTE:
    weighted_events = weigh_events(config.events.event_weights, events, name, is_filtered=is_filtered)
    pairs = pairs_query.subquery("observed_pairs")
    is_observed = sa.exists().where(is_same_pair(pairs, weighted_events), pairs.c.strength > 0)
    if config.likes_only:
        is_observed = is_observed.where(is_positive(config, pairs.c.rating, tables.global_stats))
    guest_events = _get_guest_events(config.events, events, f"{name}_guest", is_filtered=is_filtered)
    guest_purchases = orders.select_purchase_rows(guest_events)
    user_purchases = orders.select_purchase_rows(weighted_events).where(is_observed)
    return inline_cte(sa.union_all(guest_purchases, user_purchases), f"{name}_purchases")


def select_order_pairs(
    config: NeighborConfig, tables: ModelTables, name: str, item_filter: IdPredicate | None = None
) -> Query:
    """Select interactions in which each order is a user."""
    purchases = get_purchases(config.interactions, tables, name, item_filter)
    return orders.select_orders_as_pairs(purchases, config.order_life, name)


def _get_guest_events(config: EventConfig, events: sa.FromClause, name: str, *, is_filtered: bool = False) -> sa.CTE:
    """Return the weighted events of guests. `order_id` and `day` together identify one order."""
    is_guest_event = events.c.user_id.is_(None) & events.c.order_id.is_not(None)
    guest_events = inline_cte(sa.select(events).where(is_guest_event), f"{name}_events")
    weighted_events = weigh_events(config.event_weights, guest_events, name, is_filtered=is_filtered)
    return inline_cte(orders.split_reused_order_ids(weighted_events, name), f"{name}_lines")


def select_guest_pairs(config: EventConfig, events: sa.FromClause) -> Query:
    """Select `order_id, day, item_id, rated_at, strength, level`, in which each guest's order is a user."""
    guest_events = _get_guest_events(config, events, "guest")
    sums = inline_cte(select_event_sums(config, guest_events, ["order_id", "day"], "guest"), "guest_sums")
    return sa.select(sums).where(sums.c.strength > 0)


def select_rejected(pairs: sa.FromClause) -> Query | None:
    """Select `user_id, item_id` of the pairs that were disliked or returned in full. None if there are no events."""
    if not has_event_sums(pairs):
        return None
    return sa.select(pairs.c.user_id, pairs.c.item_id).where(pairs.c.strength == 0, pairs.c.level >= 1)


def get_seen_items(pairs: sa.FromClause, global_stats: sa.FromClause) -> sa.FromClause:
    """Return the pairs that are not recommended again. A view is not one, if the store has any stronger event."""
    if not has_event_sums(pairs):
        return pairs
    threshold = sa.select(func.least(global_stats.c.strongest, ONE)).correlate(None).scalar_subquery()
    return sa.select(pairs).where(pairs.c.level >= threshold).subquery("seen_items")


def get_event_times(ratings: sa.FromClause, events: sa.FromClause | None) -> sa.FromClause:
    """Return `user_id, time` for each row that was loaded. A missing or future time is NULL."""
    rating_times = _select_valid_times(ratings, ratings.c.rated_at)
    if events is None:
        return rating_times.subquery("times")
    rating_times = rating_times.where(~sa.exists().where(is_same_pair(events, ratings)))
    return sa.union_all(_select_valid_times(events, events.c.happened_at), rating_times).subquery("times")


def _select_valid_times(rows: sa.FromClause, time: Expr) -> Query:
    return sa.select(rows.c.user_id, sa.case((is_dated(time), time)).label("time"))
