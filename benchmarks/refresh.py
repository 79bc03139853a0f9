"""From a ratings table in a DuckDB file to 100 stored neighbours for each item and a stored top 10 for each user."""

import itertools
import shutil
import statistics
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass

import duckdb
import numpy as np
import pandas as pd

import cfsql
from benchmarks import data, peer_refresh
from benchmarks.harness import (
    THREAD_COUNT,
    measure_seconds,
    print_header,
    print_row,
    run_with_peak_memory,
    start_worker,
    time_call,
)
from tests.helpers.process_memory import get_peak_memory
from tests.helpers.synthetic_ratings import generate_ratings

MODEL = cfsql.Model.preset("also_bought", keep=peer_refresh.MAX_NEIGHBORS, store=peer_refresh.LIST_LENGTH)
REFRESH_COMMAND = ("-m", "cfsql", "refresh")
ENGINE_SHAPES = (
    data.Shape(20_000, 1_000, 500),
    data.Shape(60_000, 20_000, 4_000),
    data.Shape(60_000, 600, 3_000),
    data.Shape(300_000, 100_000, 30_000),
)
STORED_LENGTH_BY_PRESET = {"also_bought": 10, "walk": 0, "stars": 0, "popular": 10}
LARGE_FILE_COUNT = 10


@dataclass(frozen=True)
class Checksums:
    """Sums over each stored list, which do not depend on how ties at the end of the list were broken."""

    similarity_by_item: pd.Series
    total_score: float


def _read_checksums(path):
    with duckdb.connect(path, read_only=True) as connection:
        query = "SELECT item_id, sum(similarity) AS total FROM cf_b_neighbors GROUP BY item_id ORDER BY item_id"
        similarity_sums = connection.sql(query).df()
        query = "SELECT sum(score) AS total FROM cf_b_recommendations GROUP BY user_id HAVING total > 0"
        score_sums = connection.sql(query).df()
    return Checksums(similarity_sums.set_index("item_id").total, score_sums.total.sum())


def _assert_checksums_close(actual, expected):
    np.testing.assert_allclose(actual.similarity_by_item, expected.similarity_by_item, rtol=1e-4)
    # The choice among tied neighbours does change some scores.
    assert abs(actual.total_score / expected.total_score - 1) < 0.01


def _create_template(dataset, model, directory):
    """Return the path of a store with the ratings of `dataset` and only `model`, named b and not yet built."""
    path = data.create_store(dataset, directory)
    with cfsql.connect(path) as db:
        for name in db.models():
            db.drop(name)
        db.define("b", model)
    return path.rename(directory / "template.duckdb")


def _time_process(python_arguments, template_path, copy_path):
    """Copy the template to `copy_path`, and return the seconds of a Python process with that as last argument."""
    shutil.copy(template_path, copy_path)
    command = [sys.executable, *python_arguments, copy_path]
    return measure_seconds(subprocess.run, command, check=True, capture_output=True)


def benchmark_process(directory):
    print_header("Refresh, the whole process: seconds", "Set", "`cfsql refresh`", "A similaripy script", "Ratio")
    copy_path = directory / "copy.duckdb"
    for name in ("ml-100k", "movietweetings", "four-each", "ml-1m", "gowalla", "long-tail", "10m"):
        template_path = _create_template(name, MODEL, directory)
        cfsql_durations = []
        peer_durations = []
        for _ in range(4 if name in data.GENERATED_SHAPES else 6):
            cfsql_durations.append(_time_process(REFRESH_COMMAND, template_path, copy_path))
            cfsql_checksums = _read_checksums(copy_path)
            peer_durations.append(_time_process([peer_refresh.__file__], template_path, copy_path))
            _assert_checksums_close(_read_checksums(copy_path), cfsql_checksums)
        # The first round warms the page cache.
        cfsql_seconds = statistics.median(cfsql_durations[1:])
        peer_seconds = statistics.median(peer_durations[1:])
        print_row(name, f"{cfsql_seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / cfsql_seconds:.2f}x")


def _find_auto_engine(template_path, copy_path):
    _time_process([*REFRESH_COMMAND, "--engine", "auto"], template_path, copy_path)
    with duckdb.connect(copy_path) as connection:
        ((engine,),) = connection.sql("SELECT engine FROM cf_refreshes").fetchall()
    return engine


def benchmark_engines(directory):
    """Compare the engines. `auto` gets the time of the engine that it selects, so that noise does not count."""
    title = "Engines in a fresh process: seconds"
    print_header(title, "Rows, users, items", "Model", "`sql`", "`kernel`", "`auto` takes", "Over the better")
    copy_path = directory / "copy.duckdb"
    for shape, (preset, stored_length) in itertools.product(ENGINE_SHAPES, STORED_LENGTH_BY_PRESET.items()):
        model = cfsql.Model.preset(preset, store=stored_length, auto=False)
        template_path = _create_template(shape, model, directory)
        auto_engine = _find_auto_engine(template_path, copy_path)
        best_seconds = {"sql": float("inf"), "kernel": float("inf")}
        for engine in ("sql", "kernel", "sql", "kernel"):
            seconds = _time_process([*REFRESH_COMMAND, "--engine", engine], template_path, copy_path)
            best_seconds[engine] = min(best_seconds[engine], seconds)
        print_row(
            ", ".join(f"{count:,}" for count in shape),
            f"`{preset}`, `store={stored_length}`",
            f"{best_seconds['sql']:.2f}",
            f"{best_seconds['kernel']:.2f}",
            auto_engine,
            f"{best_seconds[auto_engine] / min(best_seconds.values()):.2f}x",
        )


def _refresh_with_cfsql(path):
    with cfsql.connect(path, threads=THREAD_COUNT) as db:
        db.define("b", MODEL)
        db.refresh("b")


IMPLEMENTATIONS = {
    "cfsql": _refresh_with_cfsql,
    "similaripy": peer_refresh.refresh_with_similaripy,
    "implicit": peer_refresh.refresh_with_implicit,
}


@dataclass(frozen=True)
class RefreshRun:
    seconds: float
    checksums: Checksums
    peak_memory: float


def _measure_refresh(implementation, dataset, directory):
    path = data.create_store(dataset, directory)
    seconds = measure_seconds(IMPLEMENTATIONS[implementation], path)
    return RefreshRun(seconds, _read_checksums(path), get_peak_memory())


def _run_rounds(dataset, directory):
    """Return each implementation's runs. They alternate, so that other load on the machine affects all equally."""
    warm_up_dataset = "ml-1m"
    # Load the data here, so that the load counts in no worker's peak memory.
    data.create_store(warm_up_dataset, directory)
    data.create_store(dataset, directory)
    runs = {implementation: [] for implementation in IMPLEMENTATIONS}
    with ExitStack() as stack:
        workers = {implementation: stack.enter_context(start_worker()) for implementation in IMPLEMENTATIONS}
        for implementation, worker in workers.items():
            worker.submit(_measure_refresh, implementation, warm_up_dataset, directory).result()
        for _ in range(3 if dataset in data.GENERATED_SHAPES else 9):
            for implementation, worker in workers.items():
                future = worker.submit(_measure_refresh, implementation, dataset, directory)
                runs[implementation].append(future.result())
    return runs


def benchmark_refresh(directory):
    print_header("Refresh: seconds (peak MB)", "Set", *IMPLEMENTATIONS, "Ratio")
    for dataset in ("ml-100k", "ml-1m", "gowalla", "10m", "long-tail"):
        runs_by_implementation = _run_rounds(dataset, directory)
        expected_checksums = runs_by_implementation["cfsql"][-1].checksums
        median_seconds = {}
        cells = []
        for implementation, runs in runs_by_implementation.items():
            _assert_checksums_close(runs[-1].checksums, expected_checksums)
            median_seconds[implementation] = statistics.median(run.seconds for run in runs)
            cells.append(f"{median_seconds[implementation]:.2f} ({runs[-1].peak_memory:,.0f})")
        peer_seconds = min(median_seconds["similaripy"], median_seconds["implicit"])
        print_row(dataset, *cells, f"{peer_seconds / median_seconds['cfsql']:.2f}x")


def _open_large_store(directory):
    return cfsql.connect(directory / "large.duckdb", memory_limit="8GB", threads=THREAD_COUNT)


def _time_large_load(directory):
    with _open_large_store(directory) as db:
        return measure_seconds(db.load_ratings, directory / "large-*.parquet")


def _time_large_refresh(directory, model_name):
    """Return the seconds of the refresh, and the engine that it selected."""
    with _open_large_store(directory) as db:
        db.define("also_bought", MODEL)
        db.define("stars", cfsql.Model.preset("stars", auto=False))
        seconds, report = time_call(db.refresh, model_name)
    return seconds, report[model_name].engine


def benchmark_large(directory):
    print_header("100M generated ratings, with memory_limit 8GB", "Step", "Seconds", "Peak MB")
    shape = data.GENERATED_SHAPES["100m"]
    ratings_per_file = shape.rating_count // LARGE_FILE_COUNT
    users_per_file = shape.user_count // LARGE_FILE_COUNT
    for index in range(LARGE_FILE_COUNT):
        ratings = generate_ratings(
            ratings_per_file, users_per_file, shape.item_count, seed=index, user_id_offset=index * users_per_file
        )
        ratings.to_parquet(directory / f"large-{index}.parquet")
    seconds, peak_memory = run_with_peak_memory(_time_large_load, directory)
    print_row("Load from Parquet", f"{seconds:.0f}", f"{peak_memory:,.0f}")
    for model_name in ("also_bought", "stars"):
        (seconds, engine), peak_memory = run_with_peak_memory(_time_large_refresh, directory, model_name)
        print_row(f"Refresh `{model_name}` ({engine})", f"{seconds:.0f}", f"{peak_memory:,.0f}")
