"""Opening a store while other threads and processes use it. No committed row may be lost."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest

import cfsql
from tests.helpers.commands import run_cli
from tests.helpers.data import make_ratings
from tests.helpers.processes import count_ratings, create_empty_store, start_python, wait_until
from tests.helpers.stores import drop_models_except

LOCKED_EXIT_CODE = 8
WRITER_SCRIPT = """
import os, sys, duckdb
db = duckdb.connect("duckdb:" + sys.argv[1])
db.execute("INSERT INTO cf_ratings SELECT range, 1, 3, NULL FROM range(5000)")
"""
# The last line of WRITER_SCRIPT.
WRITER_EXITS = {
    "close": "db.close()",
    "kill": "os._exit(0)",
    "kill_after_checkpoint": "db.execute('CHECKPOINT; UPDATE cf_ratings SET rating = 4'); os._exit(0)",
    "kill_in_checkpoint": """db.execute("SET debug_checkpoint_abort = 'before_truncate'; CHECKPOINT")""",
}


@pytest.fixture
def store(tmp_path):
    return create_empty_store(tmp_path)


@pytest.fixture(scope="module")
def pause_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("library") / "pause_open.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("pause_open.c")], check=True)
    return library


def run_race(store, pause_library, opener_script, writer_exit, open_number):
    """Pause `opener_script` before it locks `store`, while another process inserts 5,000 rows and exits."""
    marker = store.with_name("paused")
    environment = os.environ | {
        "LD_PRELOAD": str(pause_library),
        "PAUSE_FILE": str(store),
        "PAUSE_MARKER": str(marker),
        "PAUSE_OPEN_NUMBER": str(open_number),
    }
    with start_python(opener_script, store, env=environment) as opener:
        wait_until(marker.exists)
        start_python(WRITER_SCRIPT + WRITER_EXITS[writer_exit], store, stderr=subprocess.DEVNULL).wait()
        marker.unlink()
    assert opener.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer_exit", "open_number"),
    [
        ("close", 1),
        ("kill", 1),
        ("kill_after_checkpoint", 1),
        ("kill_in_checkpoint", 1),
        ("close", 2),
        ("kill", 2),
        ("kill_after_checkpoint", 2),
    ],
)
def test_open_preserves_rows_of_previous_lock_holder(store, pause_library, writer_exit, open_number):
    opener_script = "import sys, cfsql\nwith cfsql.connect(sys.argv[1]) as db: db.rate(-1, 1, 5)"
    run_race(store, pause_library, opener_script, writer_exit, open_number)
    assert count_ratings(store) == 5001


@pytest.mark.skipif(duckdb.__version__ != "2.0.1", reason="the race is known to occur in DuckDB 2.0.1")
@pytest.mark.parametrize(("prefix", "expected_count"), [("", 1), ("duckdb:", 5001)])
def test_plain_client_loses_rows_unless_path_has_prefix(store, pause_library, prefix, expected_count):
    insert = "INSERT INTO cf_ratings VALUES (-1, 1, 5, NULL)"
    opener_script = f"import sys, duckdb\nwith duckdb.connect('{prefix}' + sys.argv[1]) as db: db.execute('{insert}')"
    run_race(store, pause_library, opener_script, "close", open_number=1)
    assert count_ratings(store) == expected_count


@pytest.mark.parametrize("prefix", ["", "duckdb:"])
def test_user_connection_stays_usable_and_locked(store, prefix):
    with duckdb.connect(f"{prefix}{store}") as user_connection:
        with cfsql.connect(store) as db:
            db.rate(1, 1, 5)
        assert user_connection.execute("SELECT count(*) FROM cf_ratings").fetchall() == [(1,)]
        run_cli("rate", store, 2, 1, "--timeout", 0, code=LOCKED_EXIT_CODE)


def test_connect_waits_for_lock_and_names_locking_process(tmp_path):
    script = "import sys, time, cfsql; db = cfsql.connect(sys.argv[1]); print(flush=True); input(); time.sleep(0.3)"
    path = tmp_path / "store.duckdb"
    with start_python(script, path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        start_time = time.monotonic()
        with pytest.raises(cfsql.LockedError, match=rf"PID {process.pid}.*--publish"):
            cfsql.connect(path, timeout=0.2)
        assert time.monotonic() - start_time >= 0.2
        print(file=process.stdin, flush=True)
        cfsql.connect(path).close()


@pytest.mark.slow
def test_threads_create_one_file_and_rate_one_pair(tmp_path):
    path = tmp_path / "store.duckdb"

    def connect_and_rate(rating):
        with cfsql.connect(path) as db:
            db.rate(1, 1, rating)
            db.sql("UPDATE cf_ratings SET rating = ?", [rating])

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(connect_and_rate, range(60)))
    assert count_ratings(path) == 1


@pytest.mark.slow
def test_processes_create_one_file_and_never_close_it(tmp_path):
    path = tmp_path / "store.duckdb"
    # The lock is not fair, so on a busy machine one process may wait until the other two have finished.
    script = (
        "import sys, cfsql\nfor item in range(25): cfsql.connect(sys.argv[1], timeout=300).rate(sys.argv[2], item, 3)"
    )
    processes = [start_python(script, path, user) for user in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert count_ratings(path) == 75


@pytest.mark.slow
@pytest.mark.parametrize("file_name", ["shop.duckdb", "shop"])
def test_store_is_never_read_as_input_which_would_release_its_lock(tmp_path, file_name):
    ratings = make_ratings()
    ratings.to_csv(tmp_path / "shop.csv", index=False)
    path = tmp_path / file_name
    with cfsql.connect(path) as db:
        db.rate(0, 0, 1)
        assert db.load_ratings(tmp_path / "shop*").added == len(ratings)
        drop_models_except(db, "top")
        db.set_source("ratings", tmp_path / "**")
        db.refresh(publish=tmp_path / "live")
        db.refresh()
        with pytest.raises(cfsql.DataError, match="is a DuckDB database"):
            db.load_items(path)
        run_cli("rate", path, 1, 1, "--timeout", 0, code=LOCKED_EXIT_CODE)
