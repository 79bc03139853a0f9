"""The files that a killed process leaves behind do not block the next one, which removes them."""

import os
import signal

import pytest

import cfsql
from tests.helpers.commands import run_cli
from tests.helpers.data import make_ratings
from tests.helpers.processes import start_python
from tests.helpers.stores import read_table

KILLED_SCRIPT = """
import os, signal, sys
import cfsql
from cfsql.storage.connection import Connection

def kill_process(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)

step = sys.argv[1]
if step == "create":
    os.link = kill_process
db = cfsql.connect("store.duckdb")
if step == "load":
    Connection.transaction = kill_process
db.load_ratings("ratings.csv")
db.refresh()
os.fsync = kill_process
db.export("out.csv")
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", ["create", "load", "export"])
def test_commands_after_a_kill_succeed_and_remove_temp_directories(tmp_path, step):
    # Without ratings or times, `top` is the only default model.
    make_ratings()[["user_id", "item_id"]].to_csv(tmp_path / "ratings.csv", index=False)
    (tmp_path / "tmp").mkdir()
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path / "tmp")}}
    assert start_python(KILLED_SCRIPT, step, **options).wait() == -signal.SIGKILL
    assert list(tmp_path.rglob(".cfsql-*"))

    run_cli("load", "store.duckdb", "ratings.csv", **options)
    run_cli("refresh", "store.duckdb", **options)
    run_cli("export", "store.duckdb", "out.csv", **options)
    file_names = sorted(path.name for path in tmp_path.rglob("*"))
    assert file_names == ["out.csv", "ratings.csv", "store.duckdb", "store.duckdb.refresh-lock", "tmp"]


def test_write_ahead_log_of_a_deleted_store_is_ignored(tmp_path):
    path = tmp_path / "store.duckdb"
    start_python("import os, sys, cfsql; db = cfsql.connect(sys.argv[1]); db.rate(1, 1); os._exit(0)", path).wait()
    assert path.with_name("store.duckdb.wal").exists()
    path.unlink()
    with cfsql.connect(path) as db:
        assert read_table(db, "cf_ratings").empty


def test_empty_file_becomes_a_store(tmp_path):
    path = tmp_path / "store.duckdb"
    path.touch()
    with cfsql.connect(path) as db:
        assert read_table(db, "cf_ratings").empty
