"""Exports: saved list rules, and memory use with long catalog text."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import cfsql
from cfsql import Model
from tests.helpers.assertions import assert_frames_close
from tests.helpers.stores import build_database, get_rows


def make_purchases(user_count, items_per_user, item_count):
    items = np.random.default_rng(0).integers(0, item_count, user_count * items_per_user)
    return pd.DataFrame({"user": np.arange(user_count).repeat(items_per_user), "item": items})


@pytest.mark.slow
def test_saved_export_applies_its_rules_on_refresh(tmp_path):
    catalog = pd.DataFrame(
        {"id": ["x", "p", "q", "r", "new"], "family": ["a", "b", "b", None, None], "margin": [0, 0, 1, None, 0]}
    )
    lists_path = tmp_path / "lists.csv"
    neighbors_path = tmp_path / "neighbors.csv"
    with build_database(
        "a: x; b: x p q r; c: x p q; d: x p", Model.preset("also_bought", store=5), items=catalog
    ) as db:
        db.export(lists_path, model="m", n=2, max_per={"family": 1}, where={"margin": [0, None]}, columns=[], save=True)
        db.export(neighbors_path, model="m", what="neighbors", n=1, exclude=["p"], columns=["family"], save=True)
        db.rate("e", "x")
        db.refresh("m")
    lists = pd.read_csv(lists_path)
    assert list(lists.columns) == ["user_id", "rank", "item_id", "score", "source"]
    assert list(lists[lists.user_id == "e"].item_id) == ["p", "r"]
    neighbors = pd.read_csv(neighbors_path)
    assert list(neighbors.columns) == ["item_id", "neighbor_id", "similarity", "family"]
    assert get_rows(neighbors, "item_id", "neighbor_id") == [("p", "q"), ("q", "r"), ("r", "q"), ("x", "q")]


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "read_export"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_wide_export_is_complete_and_sorted_under_small_memory_limit(tmp_path, suffix, read_export):
    random = np.random.default_rng(0)
    catalog = pd.DataFrame({"item_id": range(3_000), "body": [random.bytes(750).hex() for _ in range(3_000)]})
    purchases = make_purchases(user_count=5_000, items_per_user=4, item_count=3_000)
    store_path = tmp_path / "store.duckdb"
    export_path = tmp_path / f"lists.{suffix}"
    build_database(
        purchases, Model.preset("also_bought", store=20), engine="auto", items=catalog, path=store_path
    ).close()
    with cfsql.connect(store_path, memory_limit="150MB", threads=2) as db:
        assert db.export(export_path, model="m", save=True) == 100_000
        export_path.unlink()
        assert db.refresh("m").exported
        expected = db.sql("SELECT user_id, rank, item_id FROM cf_m_recommendations ORDER BY ALL")
    exported = read_export(export_path)
    assert_frames_close(exported[list(expected)], expected)
    assert list(exported.body) == list(catalog.body[exported.item_id])


PEAK_MEMORY_SCRIPT = r"""
import re
from pathlib import Path
import cfsql

def read_peak_megabytes():
    # getrusage would include the peak of the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

db = cfsql.connect("store.duckdb", read_only=True, memory_limit="1GB")
lists = db.recommend(model="m", where="item_id > 5")
assert len(lists) > 350_000
assert lists.title.iloc[-1].startswith(f"{lists.item_id.iloc[-1]:08}")
assert read_peak_megabytes() < 700
del lists
db.export("lists.parquet", model="m")
db.export("sqlite:///lists.sqlite", table="lists", model="m", n=3)
assert read_peak_megabytes() < 1_450  # the libraries use 350 MB
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_batch_and_export_with_long_titles_stay_within_memory_limit(tmp_path):
    catalog = pd.DataFrame({"item_id": range(3_000), "title": [f"{item:08} " * 230 for item in range(3_000)]})
    purchases = make_purchases(user_count=40_000, items_per_user=10, item_count=3_000).drop_duplicates()
    model = Model.preset("also_bought", store=10)
    build_database(purchases, model, engine="kernel", items=catalog, path=tmp_path / "store.duckdb").close()
    subprocess.run([sys.executable, "-c", PEAK_MEMORY_SCRIPT], cwd=tmp_path, check=True, timeout=600)
    with closing(sqlite3.connect(tmp_path / "lists.sqlite")) as connection:
        assert connection.execute("SELECT count(*) FROM lists").fetchall() == [(120_000,)]
