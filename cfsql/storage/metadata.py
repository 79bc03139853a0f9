"""Settings of the store, such as the rating scale, as JSON values in `cf_settings`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import sqlalchemy as sa

from cfsql.dialects.duckdb import to_sql
from cfsql.schema import SETTINGS
from cfsql.storage.connection import Connection

# Keys of cf_settings.
DEFAULT_MODELS = "defaults"  # the names of the default models that have ever been defined
DEPLOYMENTS = "deployments"
ERASURE_TIME_PREFIX = "forgot "  # followed by the hash of a user id
EXPORTS = "exports"
FORGOTTEN_SESSION = "forgotten session"  # a row for each session of an erased user, with the hash of its id
PUBLISHED = "published"  # describes the newest snapshot
SCALE = "scale"
SIZES = "sizes"  # {series: {date: that day's maximum}}
SNAPSHOT = "snapshot"  # set only in a published snapshot
SOURCES = ("source_ratings", "source_items")
USERS_ARE_SESSIONS = "users are sessions"  # set once a session column has been loaded as the user

SIZE_HISTORY_DAYS = 14
_VALUE_SQL = to_sql(sa.select(SETTINGS.c.value).where(SETTINGS.c.key == sa.literal_column("$1")))


def get_setting(connection: Connection, key: str) -> Any:
    """Return the value that is saved under `key`, or None."""
    text = connection.fetch_scalar(_VALUE_SQL, [key])
    return None if text is None else json.loads(text)


def set_setting(connection: Connection, key: str, value: object) -> None:
    """Save `value` under `key`. None deletes the key."""
    with connection.transaction():
        connection.execute(sa.delete(SETTINGS).where(SETTINGS.c.key == key))
        if value is not None:
            connection.execute(sa.insert(SETTINGS).values(key=key, value=json.dumps(value)))


def get_scale(connection: Connection) -> tuple[float, float] | None:
    """Return the declared scale, or None if it is inferred from the ratings."""
    scale = get_setting(connection, SCALE)
    if scale is None:
        return None
    low, high = scale
    return float(low), float(high)


def get_default_model_names(connection: Connection) -> list[str]:
    """Return the default models that have ever been defined, including those dropped since."""
    return get_setting(connection, DEFAULT_MODELS) or []


def get_published_path(connection: Connection) -> str | None:
    publication = get_setting(connection, PUBLISHED) or {}
    return publication.get("path")


def has_saved_source(connection: Connection) -> bool:
    return any(get_setting(connection, key) for key in SOURCES)


def get_recent_maximum(connection: Connection, series: str) -> int:
    """Return the largest size of `series` in the last `SIZE_HISTORY_DAYS`, which also exposes a gradual decline."""
    sizes_by_day = _read_size_history(connection).get(series, {})
    return max(sizes_by_day.values(), default=0)


def record_sizes(connection: Connection, sizes: Mapping[str, int], *, reset: bool) -> None:
    """Record today's size of each series in `sizes`. `reset` discards the history of those series."""
    history = _read_size_history(connection)
    today = str(date.today())
    for series, size in sizes.items():
        sizes_by_day = {} if reset else history.get(series, {})
        sizes_by_day[today] = max(size, sizes_by_day.get(today, 0))
        history[series] = sizes_by_day
    set_setting(connection, SIZES, history)


def _read_size_history(connection: Connection) -> dict[str, dict[str, int]]:
    first_day = str(date.today() - timedelta(days=SIZE_HISTORY_DAYS))
    history = {}
    for series, sizes_by_day in (get_setting(connection, SIZES) or {}).items():
        recent_sizes = {day: size for day, size in sizes_by_day.items() if day >= first_day}
        if recent_sizes:
            history[series] = recent_sizes
    return history
