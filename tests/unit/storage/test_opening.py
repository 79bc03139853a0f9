"""Creating and opening a store, and the connection options."""

import pytest

import cfsql
from tests.helpers.data import parse_ratings
from tests.helpers.stores import build_database, read_rows


def test_new_file_has_the_oldest_storage_version(tmp_path):
    with build_database("a: x y; b: x", "also_bought", path=tmp_path / "store.duckdb") as db:
        tags = db.sql("SELECT tags FROM duckdb_databases() WHERE path IS NOT NULL").tags[0]
    assert tags["storage_version"].startswith("v1.0")


@pytest.mark.parametrize(
    ("name", "read_only"),
    [("ratings.csv", False), ("notes", False), ("missing.duckdb", True), ("missing/store.duckdb", False)],
)
def test_invalid_path_is_refused_and_no_file_is_created(tmp_path, name, read_only):
    (tmp_path / "ratings.csv").write_text("user,item\n1,2\n")
    (tmp_path / "notes").write_text("not a database")
    with pytest.raises(cfsql.StoreError, match=name):
        cfsql.connect(tmp_path / name, read_only=read_only)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "ratings.csv"]


@pytest.mark.slow
def test_threads_and_memory_limit_remain_set_after_a_kernel_build():
    with cfsql.connect(threads=1, memory_limit="1.8GiB") as db:
        db.load_ratings(parse_ratings("a: x y; b: x"))
        assert db.refresh(engine="kernel")["top"].engine == "kernel"
        assert read_rows(db, "SELECT current_setting('threads'), current_setting('memory_limit')") == [(1, "1.7 GiB")]


def test_invalid_memory_limit_is_refused():
    with pytest.raises(cfsql.ConfigError, match="8GB"):
        cfsql.connect(memory_limit="lots")


def test_closed_connection_is_refused():
    db = cfsql.connect()
    db.close()
    with pytest.raises(cfsql.StoreError, match="closed"):
        db.recommend("a")
