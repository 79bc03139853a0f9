"""This version beside 0.1.0, which is extracted from the git history. Each builds a store, and their runs alternate.

Both versions import this module, so it and its imports may use only the API of 0.1.0.
"""

import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time

import duckdb

import cfsql
from benchmarks import data
from benchmarks.calls import time_query
from benchmarks.harness import format_ms, measure_median_ms, measure_ms, print_header, print_row
from tests.helpers.paths import ROOT

RELEASE_COMMIT = "ee143d2"
MACRO_CALLS = {
    "`cf_top_recommend` with `recent`": "cf_top_recommend({}, recent := [1, 50])",
    "`cf_top_recommend`": "cf_top_recommend({})",
    "`cf_top_recommend_among`": "cf_top_recommend_among({}, (SELECT list(item_id) FROM cf_items WHERE title < 'G'))",
    "`cf_top_recommend_for`": "cf_top_recommend_for([{}, 1, 50])",
    "`cf_top_similar`": "cf_top_similar({})",
    "`cf_stars_predict`": "cf_stars_predict({}, 1)",
}


def build_store(path, ratings, catalog=None, tune=False):
    with cfsql.connect(path) as db:
        db.load_ratings(ratings)
        if catalog:
            db.load_items(catalog)
        if not tune:
            db.define("top", cfsql.Model.preset("top", auto=False))
            db.define("stars", cfsql.Model.preset("stars", auto=False))
        db.refresh()


def time_macros(path):
    calls = dict(MACRO_CALLS)
    with duckdb.connect(path, read_only=True) as connection:
        query = "SELECT parameters FROM duckdb_functions() WHERE function_name = 'cf_top_recommend'"
        (parameter_names,) = connection.sql(query).fetchone()
        if "recent" not in parameter_names:  # 0.1.0, whose plain call is the baseline
            calls["`cf_top_recommend` with `recent`"] = calls["`cf_top_recommend`"]
        return {label: time_query(connection, f"FROM {call}", range(1, 62)) for label, call in calls.items()}


def time_large_store(path):
    timings = {}
    with cfsql.connect(path, read_only=True) as db:
        timings["`evaluate` at 10M"] = measure_ms(db.evaluate)
        timings["`similar_users` at 10M, the first calls"] = measure_median_ms(db.similar_users, range(1, 9))
        time.sleep(8)  # the reader caches the weights in the background
        timings["The same on a reader, later calls"] = measure_median_ms(db.similar_users, range(1, 9))
    return timings


def time_nightly_refresh(path):
    copy_path = shutil.copy(path, f"{path}.copy")
    with cfsql.connect(copy_path) as db:
        db.rate(12347, "22699")
    milliseconds = measure_ms(subprocess.check_output, [sys.executable, "-m", "cfsql", "refresh", copy_path])
    return {"The nightly refresh of Online Retail, whole process": milliseconds}


def _call_in_checkout(checkout, function, *arguments, **options):
    """Return the JSON result of a function of this module, from a process that imports cfsql from `checkout`."""
    script = (
        f"import json; from {__name__} import {function.__name__} as function; "
        f"print(json.dumps(function(*{arguments!r}, **{options!r})))"
    )
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{ROOT}"}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=checkout, env=environment))


def _extract_release(directory):
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "cfsql", "migrations"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")


def _compare_versions(old_checkout, directory, time_workload, **build_options):
    old_path = str(directory / f"{time_workload.__name__}-old.duckdb")
    new_path = str(directory / f"{time_workload.__name__}-new.duckdb")
    _call_in_checkout(old_checkout, build_store, old_path, **build_options)
    _call_in_checkout(ROOT, build_store, new_path, **build_options)
    old_runs = []
    new_runs = []
    for _ in range(3):
        old_runs.append(_call_in_checkout(old_checkout, time_workload, old_path))
        new_runs.append(_call_in_checkout(ROOT, time_workload, new_path))
    for label in old_runs[0]:
        old_ms = statistics.median(run[label] for run in old_runs)
        new_ms = statistics.median(run[label] for run in new_runs)
        print_row(label, format_ms(old_ms), format_ms(new_ms), f"{old_ms / new_ms:.2f}x")


def benchmark_released(directory):
    print_header("Beside 0.1.0: milliseconds", "Work", "0.1.0", "Now", "Speed")
    old_checkout = directory / RELEASE_COMMIT
    _extract_release(old_checkout)

    ratings_path = str(data.get_public_path("ml-1m"))
    catalog_path = str(data.get_public_path("ml-1m/movies.dat"))
    _compare_versions(old_checkout, directory, time_macros, ratings=ratings_path, catalog=catalog_path)

    ratings_path = str(directory / "10m.parquet")
    data.get_source("10m").to_parquet(ratings_path)
    _compare_versions(old_checkout, directory, time_large_store, ratings=ratings_path)

    orders_path = str(data.get_public_path("online-retail"))
    _compare_versions(
        old_checkout, directory, time_nightly_refresh, ratings=orders_path, catalog=orders_path, tune=True
    )
