"""Readers and writers that use a published store from other processes, and assert that it stays consistent.

Each client runs until the store's stop file exists. A writer adds one rating for each new user, from `first_user_id`.
"""

import itertools
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb

import cfsql

CLIENT_TIMEOUT_SECONDS = 1800
LOCK_TIMEOUT_SECONDS = 120
MAX_IDLE_SECONDS = 3
USER_ID_RANGE_SIZE = 10_000_000
# These five counts are equal only if every table comes from the same refresh.
_RATING_COUNTS = """
SELECT (SELECT sum(n_ratings) FROM cf_top_users), (SELECT sum(n_ratings) FROM cf_top_items),
       (SELECT sum(n_ratings) FROM cf_stars_users),
       (SELECT count(*) FROM cf_ratings SEMI JOIN cf_top_recommendations USING (user_id)),
       (SELECT split_part(built ->> 'ratings', ' ', 1)::BIGINT FROM cf_models WHERE name = 'top')
"""
_WRITE_AND_EXIT = f"""
import os, sys, cfsql
db = cfsql.connect(sys.argv[1], timeout={LOCK_TIMEOUT_SECONDS})
db.rate(sys.argv[2], 1, 4)
os._exit(0)
"""


@dataclass(frozen=True)
class PublishedStore:
    directory: Path
    # After each operation, a client pauses for this multiple of its duration, which leaves CPU time for a refresh.
    idle_factor: float = 0

    @property
    def path(self):
        return self.directory / "shop.duckdb"

    @property
    def published_path(self):
        return self.directory / "live.duckdb"

    @property
    def work_directory(self):
        return self.directory / "shop.duckdb.refresh-work"

    @property
    def stop_file(self):
        return self.directory / "stop"


def read_consistent_rating_count(connection):
    """Return the number of ratings in a snapshot, and assert that all of its tables agree on that number."""
    counts = set(connection.execute(_RATING_COUNTS).fetchone())
    assert len(counts) == 1, counts
    return counts.pop()


def _count_until_stopped(store, start=0, step=1):
    deadline = time.monotonic() + CLIENT_TIMEOUT_SECONDS
    for number in itertools.count(start, step):
        if store.stop_file.exists() or time.monotonic() >= deadline:
            return
        start_time = time.monotonic()
        yield number
        idle_seconds = store.idle_factor * (time.monotonic() - start_time)
        time.sleep(0.05 + min(idle_seconds, MAX_IDLE_SECONDS))


def _recommend_until_stopped(db, store, check_consistency):
    latencies = []
    for index in _count_until_stopped(store):
        start = time.perf_counter()
        recommendations = db.recommend(index % 500 + 1)
        latencies.append(time.perf_counter() - start)
        assert len(recommendations) == 10
        if check_consistency:
            assert db.sql(_RATING_COUNTS).squeeze().nunique() == 1
    return latencies


def read_with_one_connection(store, check_consistency=True):
    """Follow the snapshots with one connection. Return the seconds that each call took."""
    with cfsql.connect(store.published_path, read_only=True, timeout=0) as db:
        return _recommend_until_stopped(db, store, check_consistency)


def read_with_plain_duckdb(store):
    """Reconnect for each read, without cfsql. Return the number of ratings at each read."""
    rating_counts = []
    for _ in _count_until_stopped(store):
        with duckdb.connect(store.published_path, read_only=True) as connection:
            rating_counts.append(read_consistent_rating_count(connection))
            assert len(connection.execute("FROM cf_top_recommend(1)").fetchall()) == 10
        time.sleep(0.1)
    assert rating_counts == sorted(rating_counts)
    return rating_counts


def read_in_forks(store):
    """Connect once and then read in two forks, as a preloading web server does. Return the number of reads."""
    context = multiprocessing.get_context("fork")
    read_counts = context.SimpleQueue()
    with cfsql.connect(store.published_path, read_only=True, timeout=0) as db:

        def count_reads():
            read_counts.put(len(_recommend_until_stopped(db, store, check_consistency=True)))

        db.recommend(1)
        children = [context.Process(target=count_reads) for _ in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
    assert [child.exitcode for child in children] == [0, 0]
    return sum(read_counts.get() for _ in children)


def write_with_reconnects(store, first_user_id):
    """Connect for each write. Return the seconds that each write waited for the file."""
    wait_times = []
    for user_id in _count_until_stopped(store, first_user_id):
        start = time.perf_counter()
        with cfsql.connect(store.path, timeout=LOCK_TIMEOUT_SECONDS) as db:
            wait_times.append(time.perf_counter() - start)
            db.rate(user_id, 1, 4)
        time.sleep(0.1)
    return wait_times


def write_in_threads(store, first_user_id):
    """Run transactions in one thread while two others rate on the same connection. Return the users written."""

    def roll_back_and_commit(db, user_id):
        db.sql("BEGIN")
        db.rate(user_id, 2, 4)
        db.sql("ROLLBACK")
        with db.transaction():
            db.rate(user_id, 1, 4)

    user_ids = []
    for user_id in _count_until_stopped(store, first_user_id, step=3):
        with cfsql.connect(store.path, timeout=LOCK_TIMEOUT_SECONDS) as db, ThreadPoolExecutor(3) as executor:
            futures = [
                executor.submit(roll_back_and_commit, db, user_id),
                executor.submit(db.rate, user_id + 1, 1, 4),
                executor.submit(db.rate, user_id + 2, 1, 4),
            ]
            for future in futures:
                future.result()
        user_ids += range(user_id, user_id + 3)
        time.sleep(0.5)
    return user_ids


def write_without_closing(store, first_user_id):
    """Write each row in a process that exits with the row still in the write-ahead log. Return the users written."""
    user_ids = []
    for user_id in _count_until_stopped(store, first_user_id):
        subprocess.run([sys.executable, "-c", _WRITE_AND_EXIT, store.path, str(user_id)], check=True)
        user_ids.append(user_id)
    return user_ids


@contextmanager
def run_clients(store, readers, writers):
    """Run each client in a process during the block, and then assert that every acknowledged write is stored.

    Yield a dict that, after the block, maps each client to its result. A writer returns one element for each write.
    """
    first_user_ids = {writer: USER_ID_RANGE_SIZE * number for number, writer in enumerate(writers, 1)}
    results = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(readers) + len(writers), mp_context=context) as executor:
        futures = {reader: executor.submit(reader, store) for reader in readers}
        for writer, first_user_id in first_user_ids.items():
            futures[writer] = executor.submit(writer, store, first_user_id)
        try:
            yield results
        finally:
            store.stop_file.touch()
        for client, future in futures.items():
            results[client] = future.result()
    with cfsql.connect(store.path, read_only=True) as db:
        for writer, first_user_id in first_user_ids.items():
            id_range = [first_user_id, first_user_id + USER_ID_RANGE_SIZE]
            stored_rows = db.sql("FROM cf_ratings WHERE user_id >= ? AND user_id < ?", id_range)
            assert len(stored_rows) == len(results[writer]) > 0
