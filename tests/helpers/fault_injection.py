"""Scenarios in which a refresh is killed, terminated, duplicated or out of disk space.

Each scenario asserts its invariants. The tests run them with small counts, and the benchmarks with large ones.
"""

import functools
import os
import random
import resource
import signal
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace

import duckdb

import cfsql
from cfsql.pipeline.lock import is_refreshing
from tests.helpers import concurrent_clients as clients
from tests.helpers.commands import make_command
from tests.helpers.synthetic_ratings import generate_ratings

RATING_COUNT = 20_000
REFRESH_TIMEOUT_SECONDS = 900
MAX_DISK_GROWTH_FACTOR = 1.15


@dataclass(frozen=True)
class KillReport:
    kill_count: int
    read_count: int
    write_count: int


def create_published_store(directory, ratings=None, *, tune_stars=False):
    """Build and publish `top` and `stars` in `directory`, by default from RATING_COUNT generated ratings."""
    if ratings is None:
        ratings = generate_ratings(RATING_COUNT, user_count=1_000, item_count=200)
    directory.mkdir(exist_ok=True)
    store = clients.PublishedStore(directory)
    with cfsql.connect(store.path) as db:
        db.load_ratings(ratings)
        db.define("top", cfsql.Model.preset("also_bought", store=20))
        db.define("stars", cfsql.Model.preset("stars", auto=tune_stars))
        db.refresh(publish=store.published_path)
    return store


def start_refresh(store, preexec_fn=None):
    # The file lock has no queue, so on a busy machine the writers can keep it for longer than the default timeout.
    command = make_command("refresh", store.path, "--force", "--timeout", clients.LOCK_TIMEOUT_SECONDS)
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, preexec_fn=preexec_fn
    )


def wait_for_exit(process, allowed_codes=(0,)):
    """Return the exit code of `process`. Assert that it is in `allowed_codes`, and that there is no traceback."""
    _, stderr = process.communicate(timeout=REFRESH_TIMEOUT_SECONDS)
    assert process.returncode in allowed_codes, (process.returncode, stderr)
    assert "Traceback" not in stderr, stderr
    return process.returncode


def _wait_until(condition, process):
    """Poll until `condition()` is true or `process` has exited."""
    while process.poll() is None and not condition():
        time.sleep(0.002)


def kill_refreshes(directory, kill_count, idle_factor=0):
    """Send SIGKILL to `kill_count` refreshes at random times, beside clients. Each next refresh must succeed."""
    store = replace(create_published_store(directory), idle_factor=idle_factor)
    readers = [clients.read_with_one_connection, clients.read_with_plain_duckdb, clients.read_in_forks]
    writers = [clients.write_with_reconnects, clients.write_in_threads, clients.write_without_closing]
    generator = random.Random(0)
    killed_count = 0
    refresh_seconds = 1.0
    with clients.run_clients(store, readers, writers) as results:
        for _ in range(kill_count * 3):  # a refresh may finish before the signal
            process = start_refresh(store)
            _wait_until(store.work_directory.exists, process)
            time.sleep(generator.uniform(0, refresh_seconds))
            process.kill()
            if wait_for_exit(process, (0, -signal.SIGKILL)) != 0:
                killed_count += 1

            process = start_refresh(store)
            _wait_until(store.work_directory.exists, process)
            start = time.perf_counter()
            wait_for_exit(process)
            refresh_seconds = time.perf_counter() - start
            if killed_count == kill_count:
                break
    assert killed_count == kill_count
    rating_counts = results[clients.read_with_plain_duckdb]
    assert len(set(rating_counts)) > 1, "the reader saw only one snapshot"
    read_count = len(results[clients.read_with_one_connection]) + len(rating_counts) + results[clients.read_in_forks]
    write_count = sum(len(results[writer]) for writer in writers)
    return KillReport(killed_count, read_count, write_count)


def overlap_refreshes(store):
    """Start a second refresh during a first. The second must be refused, and the first must succeed."""
    first_process = start_refresh(store)
    with duckdb.connect(store.path):  # blocks the first refresh, so that the two overlap
        _wait_until(lambda: is_refreshing(store.path), first_process)
        wait_for_exit(start_refresh(store), (cfsql.RefreshRunningError.exit_code,))
    wait_for_exit(first_process)


def terminate_refresh(store):
    """Send SIGTERM to a refresh. The store must record the error, and the next refresh must succeed."""
    process = start_refresh(store)
    _wait_until((store.work_directory / "work.duckdb").exists, process)
    process.terminate()
    wait_for_exit(process, (128 + signal.SIGTERM,))
    with cfsql.connect(store.path, read_only=True) as db:
        assert "stopped" in db.status().last_error
    wait_for_exit(start_refresh(store))


@contextmanager
def _mount_small_disk(directory):
    """Create `directory`, mount a 64 MB tmpfs on it if this user may, and yield whether it is mounted."""
    directory.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", directory], capture_output=True)
    is_mounted = mount.returncode == 0
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", directory], check=True)


def _refresh_with_free_space(store, free_bytes, is_mounted):
    """Return the exit code of a refresh with `free_bytes` on the disk, or without a mount, as its file size limit."""
    allowed_codes = (0, cfsql.StoreError.exit_code)
    if not is_mounted:
        limit_file_size = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (free_bytes, free_bytes))
        return wait_for_exit(start_refresh(store, limit_file_size), allowed_codes)
    file_system = os.statvfs(store.directory)
    filler = store.directory / "filler"
    filler.write_bytes(bytes(max(0, file_system.f_bavail * file_system.f_frsize - free_bytes)))
    exit_code = wait_for_exit(start_refresh(store), allowed_codes)
    filler.unlink()
    return exit_code


def _read_published_rating_count(store):
    with duckdb.connect(store.published_path, read_only=True) as connection:
        return clients.read_consistent_rating_count(connection)


def refresh_on_full_disk(directory, free_kilobyte_values):
    """Refresh with each amount of free space, and return the number of failures. Each next refresh must succeed."""
    failure_count = 0
    with _mount_small_disk(directory) as is_mounted:
        store = create_published_store(directory)
        for number, free_kilobytes in enumerate(free_kilobyte_values, 1):
            with cfsql.connect(store.path) as db:
                db.rate(clients.USER_ID_RANGE_SIZE + number, 1, 4)
            if _refresh_with_free_space(store, free_kilobytes * 1024, is_mounted) != 0:
                failure_count += 1
            assert _read_published_rating_count(store) in (RATING_COUNT + number - 1, RATING_COUNT + number)
            wait_for_exit(start_refresh(store))
            assert _read_published_rating_count(store) == RATING_COUNT + number
    assert failure_count > 0
    return failure_count


def measure_disk_use(directory, refresh_count):
    """Return the megabytes in `directory` after each refresh, and assert that they do not keep growing."""
    store = create_published_store(directory)
    sizes = []
    for index in range(refresh_count):
        with cfsql.connect(store.path) as db:
            db.rate(1, 1, 1 + index % 5)
        cfsql.refresh(store.path)
        sizes.append(sum(path.lstat().st_size for path in directory.rglob("*")) / 1e6)
    midpoint = refresh_count // 2
    assert max(sizes[midpoint:]) <= MAX_DISK_GROWTH_FACTOR * max(sizes[:midpoint])
    return sizes
