"""A reader of a published snapshot in a forked process."""

import subprocess
import sys

import pytest

from tests.helpers import internals
from tests.helpers.stores import build_database

pytestmark = pytest.mark.slow

FORK_WHILE_WATCHING_SCRIPT = f"""
import os, sys
import cfsql

db = cfsql.connect("live.duckdb", read_only=True)

def serve_until_watching():
    while not ({internals.IS_WATCHING_EXPRESSION}):
        assert list(db.recommend(-5, model="m").item_id) == [-2]

serve_until_watching()
if child := os.fork():
    _, status = os.waitpid(child, 0)
    sys.exit(os.waitstatus_to_exitcode(status))
serve_until_watching()
"""

FORK_WITHOUT_HOOKS_SCRIPT = """
import ctypes, os, signal, subprocess, sys
import cfsql

reader = cfsql.connect("live.duckdb", read_only=True)
assert list(reader.recommend(-5, model="m").item_id) == [-2]
if ctypes.PyDLL(None).fork() == 0:
    signal.alarm(40)
    assert list(reader.recommend(-5, model="m").item_id) == [-2]
    for arguments in (["rate", "store.duckdb", "-5", "-2"], ["refresh", "store.duckdb", "-m", "m"]):
        subprocess.run([sys.executable, "-m", "cfsql", *arguments], check=True)
    assert reader.recommend(-5, model="m").empty
    reader.close()
    os._exit(0)
_, status = os.wait()
sys.exit(os.waitstatus_to_exitcode(status))
"""


@pytest.fixture
def published_directory(tmp_path):
    with build_database("-5: -1; 2: -1 -2", "also_bought", path=tmp_path / "store.duckdb") as db:
        db.refresh("m", publish=tmp_path / "live.duckdb")
    return tmp_path


def test_watching_reader_serves_after_fork_and_does_not_block_exit(published_directory):
    subprocess.run([sys.executable, "-c", FORK_WHILE_WATCHING_SCRIPT], cwd=published_directory, check=True, timeout=60)


def test_reader_follows_publish_after_fork_without_hooks(published_directory):
    subprocess.run([sys.executable, "-c", FORK_WITHOUT_HOOKS_SCRIPT], cwd=published_directory, check=True, timeout=60)
