"""Every use of a private name by the tests of config, queries, training and serving: one function for each."""

import logging
import time
from contextlib import contextmanager

import sqlalchemy as sa

from cfsql import Model
from cfsql.config import event_types
from cfsql.config.presets import PRESETS
from cfsql.config.settings import TASKS
from cfsql.config.similarities import SIMILARITIES
from cfsql.config.spec import EventConfig, resolve_model
from cfsql.queries import interactions, orders
from cfsql.schema import EVENTS, ModelTables
from cfsql.serving import cache
from cfsql.storage.introspection import read_schema_info
from cfsql.training import engine_selection, limits

# Modules that a reader imports only when it fills its cache.
CACHE_MODULES = ("cfsql.serving.cached_recommender", "cfsql.serving.cached_neighbors")
# An expression for scripts: whether the reader `db` has started its snapshot watcher.
IS_WATCHING_EXPRESSION = "db._pool._watcher is not None"


# Configuration


def list_formula_presets():
    """List the presets that are not for one task."""
    return [name for name in PRESETS if name not in (*TASKS, "rising")]


def list_similarities():
    return list(SIMILARITIES)


def make_model_from_applicable(settings):
    """Return a Model with `settings`, less those that the other settings leave unused."""
    return Model.with_overrides(settings)


def make_preset_with_applicable(preset, **settings):
    """Return `preset` with `settings`, less those that it does not use."""
    return make_model_from_applicable(PRESETS[preset] | settings)


def find_event_type(name):
    return event_types.find_event_type(name.lower())


# Queries


def _get_event_tables(connection):
    return ModelTables.for_model("m", read_schema_info(connection), events=True)


def read_item_strengths(db):
    """Return {item: total strength over users and guests}, rounded to 6 digits, without zeros."""
    with db._pool.open_reader() as connection:
        user_pairs = interactions.get_all_pairs(EventConfig(), _get_event_tables(connection))
        guest_pairs = interactions.select_guest_pairs(EventConfig(), EVENTS).subquery()
        pairs = sa.union_all(
            sa.select(user_pairs.c.item_id, user_pairs.c.strength),
            sa.select(guest_pairs.c.item_id, guest_pairs.c.strength),
        ).subquery()
        query = sa.select(pairs.c.item_id, sa.func.sum(pairs.c.strength)).group_by(pairs.c.item_id)
        return {item: round(total, 6) for item, total in connection.fetch_all(query) if total}


def read_order_items(db):
    """Return one string of sorted item ids for each order that `together` would compare."""
    with db._pool.open_reader() as connection:
        pairs = interactions.select_order_pairs(
            resolve_model(Model()).neighbors, _get_event_tables(connection), "orders"
        ).subquery()
        query = sa.select(sa.func.list_sort(sa.func.list(pairs.c.item_id))).group_by(pairs.c.user_id)
        return sorted("".join(items) for (items,) in connection.fetch_all(query))


def get_max_order_items():
    return orders.MAX_ORDER_ITEMS


def get_inlined_cte_name():
    """Return the name of a CTE in the predictions view that a plan shows only if DuckDB materializes it."""
    return "user_observed"


# Training


def force_engine(monkeypatch, engine):
    """Make engine="auto" and batch calls choose `engine` ("sql" or "kernel") for data of any size."""
    monkeypatch.setattr(engine_selection, "is_kernel_faster", lambda _: engine == "kernel")
    monkeypatch.setattr(engine_selection, "MIN_WORK_PER_EDGE", 0)


def force_kernel_for_new_items(monkeypatch):
    monkeypatch.setattr("cfsql.training.cross_product.is_kernel_faster", lambda _: True)


def make_text_exceed_kernel_memory(monkeypatch):
    """Make the kernel's memory estimate fit for the blended model, and not for its text component."""

    def estimate_size(context):
        return engine_selection.KernelCost(1 if context.spec.neighbors.words_weight else 10**15, 1)

    monkeypatch.setattr(engine_selection, "_estimate_build_cost", estimate_size)


def shrink_training_blocks(monkeypatch):
    monkeypatch.setattr("cfsql.training.sql_engine.BLOCK_ROWS", 600)
    monkeypatch.setattr("cfsql.training.sql_scorer.BLOCK_CONTRIBUTIONS", 600)
    monkeypatch.setattr("cfsql.training.kernel_engine.BLOCK_CELLS", 100)
    monkeypatch.setattr("cfsql.training.kernel_engine.BLOCK_SUMS", 100)
    monkeypatch.setattr("cfsql.training.ease.BLOCK_CELLS", 100)
    monkeypatch.setattr("cfsql.training.sql_scorer.MIN_BLOCK_RATINGS", 900)
    monkeypatch.setattr("cfsql.training.sql_scorer.MAX_BLOCK_RATINGS", 900)
    monkeypatch.setattr("cfsql.training.kernel_scorer.BLOCK_CELLS", 100)


def shrink_tuning_and_blending_blocks(monkeypatch):
    monkeypatch.setattr("cfsql.evaluation.shortlists.BYTES_PER_NEIGHBOR", 10**30)
    monkeypatch.setattr("cfsql.training.components.MAX_BLOCK_ROWS", 700)


def shrink_event_blocks(monkeypatch, db):
    """Make the events of `db` appear to need three times its memory limit."""
    with db._pool.open_reader() as connection:
        bytes_per_event = 3 * connection.memory.get_limit() / connection.count_rows(EVENTS)
    monkeypatch.setattr("cfsql.training.context.BYTES_PER_EVENT", bytes_per_event)


def shrink_kernel_overfetch(monkeypatch):
    """Make the kernel fetch so few candidates that list rules exhaust them."""
    monkeypatch.setattr("cfsql.training.kernel_scorer.OVERFETCH_FACTOR", 2)


def set_size_limits(monkeypatch, limit):
    for name in ("MAX_RETURNED_ROWS", "MAX_STORED_ROWS", "MIN_CHECKED_ROWS", "MAX_EASE_ITEMS"):
        monkeypatch.setattr(limits, name, limit)


@contextmanager
def reserve_memory(db, byte_count):
    """Reserve `byte_count` bytes, and yield a function that returns DuckDB's remaining limit."""
    with db._pool.open_reader() as connection, connection.memory.reserve_bytes(byte_count):
        yield connection.memory.get_limit


# Serving


def force_shared_catalog_text(monkeypatch):
    """Make a batch result share catalog strings between rows, as a large result does."""
    monkeypatch.setattr("cfsql.serving.catalog_columns.MAX_COPIED_TEXT_SHARE", 0)


def warm_cache(reader, kind, model_name="m"):
    """Load the "lists", "neighbors" or "ratings" cache of a model, and return whether it is in memory."""
    with reader._pool.checkout() as (_, file):
        for _ in range(cache.MIN_CALLS):
            cache.get_cached(file, model_name, kind)
        file.wait()
        return cache.get_cached(file, model_name, kind) is not None


def wait_for_cache(reader):
    """Wait for the cache loads that earlier calls started."""
    with reader._pool._guard:
        reader._pool._file.wait()


def wait_for_prefetch(reader, snapshot_path, timeout=30):
    """Wait, without a call to `reader`, until it has opened `snapshot_path` and loaded its cache."""
    deadline = time.monotonic() + timeout
    while True:
        file = reader._pool._file
        if file.real_path == snapshot_path.resolve() and file.cache_entries:
            break
        assert time.monotonic() < deadline, f"The reader did not prefetch {snapshot_path} in {timeout} s."
        time.sleep(0.01)
    wait_for_cache(reader)


def advance_cache_clock(monkeypatch, seconds):
    timestamp = time.time() + seconds
    monkeypatch.setattr("cfsql.serving.cached_recommender.time.time", lambda: timestamp)


@contextmanager
def capture_sql(caplog):
    """Yield a list that has the logged SQL statements once the block ends."""
    statements = []
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "cfsql.sql"):
        yield statements
    statements.extend(caplog.messages)
