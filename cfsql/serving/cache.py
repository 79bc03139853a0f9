"""When a reader loads a model into memory.

DuckDB takes several milliseconds to plan any list. A file that is open read-only cannot change, so what SQL would
compute for each call can be computed once, for all users. A call that the cache declines goes to SQL.
"""

from __future__ import annotations

import logging
import math
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, overload

import sqlalchemy as sa

from cfsql.errors import CfsqlError
from cfsql.schema import validate_model_name
from cfsql.serving.catalog_columns import measure_catalog
from cfsql.storage.connection import Connection
from cfsql.storage.pool import OpenFile
from cfsql.training.context import BuildContext

if TYPE_CHECKING:
    from cfsql.serving.cached_neighbors import CachedItemNeighbors, CachedUserNeighbors
    from cfsql.serving.cached_predictor import CachedPredictor
    from cfsql.serving.cached_recommender import CachedRecommender
    from cfsql.serving.cached_rows import CachedModel

log = logging.getLogger("cfsql")
# Loading this many rows takes as long as one call through SQL. A model is loaded once calls have cost as much.
ROWS_PER_CALL = 40_000
MIN_CALLS = 8
# At the peak of loading.
BYTES_PER_ROW = 48
BYTES_PER_ID = 200


class CacheKey(NamedTuple):
    model_name: str
    kind: str


@dataclass
class CacheEntry:
    """`model` is loaded once `call_count` reaches `min_call_count`, which is infinite after loading has begun."""

    model: CachedModel | None = None
    call_count: float = 0
    min_call_count: float = MIN_CALLS
    lock: threading.Lock = field(default_factory=threading.Lock)


@overload
def get_cached(file: OpenFile, model_name: str, kind: Literal["lists"]) -> CachedRecommender | None: ...
@overload
def get_cached(file: OpenFile, model_name: str, kind: Literal["neighbors"]) -> CachedItemNeighbors | None: ...
@overload
def get_cached(file: OpenFile, model_name: str, kind: Literal["ratings"]) -> CachedPredictor | None: ...
@overload
def get_cached(file: OpenFile, model_name: str, kind: Literal["users"]) -> CachedUserNeighbors | None: ...
def get_cached(file: OpenFile, model_name: str, kind: str) -> CachedModel | None:
    """Count one call, and return the cached model, or None if it is not loaded. No call waits for the loading."""
    if not file.read_only:
        return None
    return _count_calls(CacheKey(validate_model_name(model_name), kind), 1, file).model


def _count_calls(key: CacheKey, call_count: float, file: OpenFile) -> CacheEntry:
    """Return the entry for `key`, and start loading it in the background if these calls make it due."""
    entry: CacheEntry = file.cache_entries.get(key) or file.cache_entries.setdefault(key, CacheEntry())
    if entry.min_call_count < math.inf:
        with entry.lock:
            entry.call_count += call_count
            if entry.min_call_count <= entry.call_count and entry.min_call_count < math.inf:
                entry.min_call_count = math.inf
                file.run_in_background(partial(_load_entry, file, entry, key))
    return entry


def _get_model_class(kind: str) -> type[CachedModel]:
    from cfsql.serving.cached_neighbors import CachedItemNeighbors, CachedUserNeighbors
    from cfsql.serving.cached_predictor import CachedPredictor
    from cfsql.serving.cached_recommender import CachedRecommender

    classes: dict[str, type[CachedModel]] = {
        "lists": CachedRecommender,
        "neighbors": CachedItemNeighbors,
        "ratings": CachedPredictor,
        "users": CachedUserNeighbors,
    }
    return classes[kind]


def _load_entry(file: OpenFile, entry: CacheEntry, key: CacheKey, connection: Connection) -> None:
    try:
        _load_if_due(file, entry, key, connection)
    except CfsqlError as error:  # each call gets its own answer or error through SQL
        log.debug("The model %s was not loaded into memory: %s", key.model_name, error)


def _load_if_due(file: OpenFile, entry: CacheEntry, key: CacheKey, connection: Connection) -> None:
    model_class = _get_model_class(key.kind)
    is_live = key.kind == "users"
    if is_live:
        context = BuildContext.for_live_comparison(connection, "user")
    else:
        context = BuildContext.for_built_model(connection, key.model_name)
    if context.spec.rules.depends_on_clock or not model_class.supports_spec(context.spec):
        return
    ratings = context.tables.ratings
    row_count = connection.count_rows(ratings) + model_class.count_edges(context)
    # A live comparison reads every row on each call, so loading is due at once.
    if not is_live and entry.call_count < row_count // ROWS_PER_CALL:
        entry.min_call_count = row_count // ROWS_PER_CALL
        return
    item_count, text_bytes = measure_catalog(connection)
    user_count = connection.fetch_scalar(sa.select(sa.func.approx_count_distinct(ratings.c.user_id)))
    byte_count = BYTES_PER_ROW * row_count + BYTES_PER_ID * (user_count + item_count) + 2 * text_bytes
    if byte_count > connection.memory.get_limit() / 2:
        return
    with connection.memory.reserve_bytes(byte_count), context.aggregate_pairs() as aggregated, ExitStack() as stack:
        model = model_class(aggregated, stack)
    connection.memory.adjust_reservation(byte_count // 2)
    entry.model = model
    file.cache_loaders[key] = partial(_count_calls, key, math.inf)
