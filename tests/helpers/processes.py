"""Running Python scripts in subprocesses, and checking what they left in a store."""

import subprocess
import sys
import time

import cfsql
from tests.helpers.stores import read_table


def start_python(script, *arguments, **options):
    """Start `script` with `arguments` in sys.argv. `options` go to subprocess.Popen."""
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], text=True, **options)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout} s."
        time.sleep(0.005)


def create_empty_store(directory):
    path = directory / "store.duckdb"
    cfsql.connect(path).close()
    return path


def count_ratings(path):
    with cfsql.connect(path, read_only=True) as db:
        return len(read_table(db, "cf_ratings"))
