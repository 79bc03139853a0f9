"""Memory reservations across threads, and independence from SQLAlchemy's dialect registry."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

import cfsql
from tests.helpers import internals


def test_concurrent_memory_reservations_are_summed_and_released():
    barrier = threading.Barrier(2, timeout=30)

    def read_limit_while_reserved(db):
        with internals.reserve_memory(db, 2**28) as get_limit:
            barrier.wait()
            limit = get_limit()
            barrier.wait()
        return limit

    with cfsql.connect(memory_limit="1GiB") as db, ThreadPoolExecutor(2) as executor:
        limits = list(executor.map(read_limit_while_reserved, [db, db]))
        assert limits == pytest.approx([2**29, 2**29], rel=0.01)
        assert db.sql("SELECT current_setting('memory_limit') AS setting").setting[0] == "1.0 GiB"


def test_another_dialect_named_duckdb_is_ignored(monkeypatch):
    monkeypatch.setitem(sa.dialects.registry.impls, "duckdb", lambda: sa.dialects.registry.load("sqlite"))
    with cfsql.connect() as db:
        assert db.load_ratings([(1, 2)]).added == 1
