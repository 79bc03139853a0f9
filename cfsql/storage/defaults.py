"""The default models. Each is defined once, when the data first supports it, so a dropped one stays dropped."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.model import Model
from cfsql.expressions import Query
from cfsql.queries import interactions, orders
from cfsql.queries.event_amounts import get_event_type, weigh_events
from cfsql.schema import EVENTS, MODELS, RATINGS, SESSIONS
from cfsql.storage import metadata, model_objects, registry
from cfsql.storage.connection import Connection

_SAMPLE_ROW_COUNT = 20_000
_EPOCH_YEAR = 1970


def has_dates(connection: Connection, times: sa.FromClause, span: timedelta = timedelta(0)) -> bool:
    """Return whether most `user_id, time` rows of `times` have a time on one clock, over more than `span`."""
    time = times.c.time
    summary = sa.select(func.count(time), func.count(), func.min(time), func.max(time))
    dated_count, row_count, first_time, last_time = connection.fetch_one(summary)
    if not dated_count or 2 * dated_count < row_count or last_time - first_time <= span:
        return False
    if last_time.year > _EPOCH_YEAR:
        return True
    # Small numbers that restart for each user are sequence numbers, which only order that user's rows.
    start_times = sa.select(func.min(time).label("time")).group_by(times.c.user_id).subquery()
    return bool(connection.fetch_scalar(sa.select(func.median(start_times.c.time) > first_time)))


def _has_dated_interactions(connection: Connection) -> bool:
    events = EVENTS if connection.has_rows(EVENTS) else None
    return has_dates(connection, interactions.get_event_times(RATINGS, events))


def _has_matching_purchases(connection: Connection, select_matches: Callable[[sa.FromClause], Query]) -> bool:
    """Return whether `select_matches` gives any row. The first events usually do, which avoids a full scan."""

    def has_match(events: sa.FromClause, is_filtered: bool) -> bool:
        weighted_events = weigh_events(None, events, "stored", is_filtered=is_filtered)
        purchases = orders.select_purchase_rows(weighted_events).subquery()
        return connection.has_rows(select_matches(purchases).subquery())

    event_count = connection.count_rows(EVENTS)
    if event_count == 0:
        return False
    if has_match(sa.select(EVENTS).limit(_SAMPLE_ROW_COUNT).subquery(), is_filtered=True):
        return True
    return event_count > _SAMPLE_ROW_COUNT and has_match(EVENTS, is_filtered=False)


def _select_multi_item_orders(purchases: sa.FromClause) -> Query:
    items = orders.select_order_items(purchases).where(purchases.c.order_id.is_not(None)).subquery()
    return sa.select(items.c.order_id).group_by(items.c.user_id, items.c.order_id).having(func.count() > 1)


def _select_repeat_purchases(purchases: sa.FromClause) -> Query:
    items = orders.select_order_items(purchases).where(purchases.c.user_id.is_not(None)).subquery()
    return sa.select(items.c.item_id).group_by(items.c.user_id, items.c.item_id).having(func.sum(items.c.times) > 1)


def _has_visits(connection: Connection) -> bool:
    """Return whether the data has sessions, views or clicks."""
    if metadata.get_setting(connection, SESSIONS) or metadata.get_setting(connection, metadata.USERS_ARE_SESSIONS):
        return True
    if not connection.has_rows(EVENTS):
        return False
    names = sa.select(EVENTS.c.event).distinct().subquery()
    return connection.has_rows(sa.select(names).where(get_event_type(names.c.event).in_(["view", "click"])).subquery())


# For each default model, the function that tests whether the data supports it.
_DATA_TESTS: dict[str, Callable[[Connection], bool]] = {
    "top": lambda _: True,
    "stars": registry.has_ratings,
    "trending": _has_dated_interactions,
    "together": lambda connection: _has_matching_purchases(connection, _select_multi_item_orders),
    "again": lambda connection: _has_matching_purchases(connection, _select_repeat_purchases),
    "next": _has_visits,
}
# The tests of these need no table scan, so even a single-row write runs them.
MODELS_WITHOUT_SCAN = ("top", "stars")


def define_default_models(connection: Connection, names: Iterable[str] = _DATA_TESTS) -> None:
    """Define those of `names` that the data supports and that have never been defined by default."""
    handled_names = metadata.get_default_model_names(connection)
    for name in names:
        if name in handled_names or not _DATA_TESTS[name](connection):
            continue
        has_conflict = name not in MODELS_WITHOUT_SCAN and model_objects.find_name_conflicts(connection, name)
        if name not in registry.list_records(connection) and not has_conflict:
            registry.save_definition(connection, name, Model.preset(name))
        handled_names.append(name)
        metadata.set_setting(connection, metadata.DEFAULT_MODELS, handled_names)


def upgrade_default_stars(connection: Connection) -> None:
    """Set auto=True on an unmodified `stars` from a release that could not tune it, and had no `norm_damping`."""
    settings_json = connection.fetch_scalar(sa.select(MODELS.c.settings).where(MODELS.c.name == "stars"))
    if not settings_json or "norm_damping" in settings_json:
        return
    if registry.parse_definition(json.loads(settings_json)) == Model.preset("stars", auto=False):
        registry.save_definition(connection, "stars", Model.preset("stars"))
