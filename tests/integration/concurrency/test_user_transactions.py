"""A user's transactions, begun by `db.transaction()` or by SQL, and their isolation from other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

import cfsql
from tests.helpers.data import make_ratings
from tests.helpers.processes import count_ratings, create_empty_store
from tests.helpers.stores import read_table


class RollbackRequest(Exception):
    pass


@contextmanager
def open_sql_transaction(db):
    """Behave like `db.transaction()`, by running BEGIN, and then COMMIT or ROLLBACK."""
    db.sql("BEGIN")
    try:
        yield
    except RollbackRequest:
        db.sql("ROLLBACK")
        raise
    db.sql("COMMIT")


@pytest.fixture(params=[open_sql_transaction, cfsql.Database.transaction], ids=["sql", "block"])
def open_transaction(request):
    return request.param


@pytest.fixture
def store(tmp_path):
    return create_empty_store(tmp_path)


@pytest.mark.slow
def test_rollback_does_not_affect_other_threads(store, open_transaction):
    def commit_odd_items():
        for item in range(30):
            with suppress(RollbackRequest), open_transaction(db):
                db.rate(0, item, 3)
                if item % 2 == 0:
                    raise RollbackRequest

    def rate_all_items(user):
        for item in range(30):
            db.rate(user, item, 3)

    with cfsql.connect(store) as db, ThreadPoolExecutor(5) as executor:
        futures = [executor.submit(rate_all_items, user) for user in range(1, 5)]
        futures.append(executor.submit(commit_odd_items))
        for future in futures:
            future.result()
    assert count_ratings(store) == 4 * 30 + 15


def test_other_thread_sees_no_uncommitted_rows_and_its_write_times_out(store):
    with cfsql.connect(store, timeout=0.1) as db, ThreadPoolExecutor(1) as executor:
        with db.transaction():
            db.rate(1, 1, 5)
            assert executor.submit(read_table, db, "cf_ratings").result().empty
            with pytest.raises(cfsql.LockedError, match="Another transaction"):
                executor.submit(db.rate, 2, 1, 5).result()
            with pytest.raises(cfsql.ConfigError, match="Leave the block"):
                db.sql("COMMIT")
        assert len(executor.submit(read_table, db, "cf_ratings").result()) == 1


def test_transaction_is_rolled_back_when_its_thread_ends(store):
    def begin_and_rate():
        db.sql("BEGIN")
        db.rate(1, 1, 5)

    with cfsql.connect(store, timeout=2) as db:
        thread = threading.Thread(target=begin_and_rate)
        thread.start()
        thread.join()
        db.rate(3, 1, 5)
    assert count_ratings(store) == 1


def test_transaction_is_rolled_back_when_its_script_fails(store):
    with cfsql.connect(store, timeout=2) as db:
        with pytest.raises(cfsql.QueryError):
            db.sql("BEGIN; INSERT INTO cf_ratings VALUES (2, 1, 5, NULL); SELECT error('no'); COMMIT")
        db.rate(3, 1, 5)
    assert count_ratings(store) == 1


def insert_duplicate_pair(db):
    db.sql("INSERT INTO cf_ratings VALUES (1, 1, 5, NULL)")


def declare_too_narrow_scale(db):
    db.load_ratings([(2, 2, 1)], scale=(1, 2))


@pytest.mark.parametrize("failing_write", [insert_duplicate_pair, declare_too_narrow_scale])
def test_commit_raises_after_a_failed_write(store, open_transaction, failing_write):
    with cfsql.connect(store) as db:
        with pytest.raises(cfsql.QueryError, match="none of it was committed"), open_transaction(db):
            db.rate(1, 1, 5)
            with pytest.raises(cfsql.CfsqlError):
                failing_write(db)
        db.rate(3, 3, 3)
    assert count_ratings(store) == 1


def test_uncommitted_rows_are_not_published_or_exported(store):
    with cfsql.connect(store) as db, db.transaction():
        db.load_ratings(make_ratings())
        with pytest.raises(cfsql.ConfigError, match="End the transaction"):
            db.refresh(publish=store.with_name("live.duckdb"))
        with pytest.raises(cfsql.ConfigError, match="End the transaction"):
            db.export(store.with_name("out.csv"))
