"""python -m benchmarks.spark_large [SET]: a build in Spark on two executors that are each too small for the ratings."""

import argparse
import importlib.util
import os
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import numpy as np
import psutil

import cfsql
from benchmarks import data
from benchmarks.harness import print_header, print_row, run_in_new_process
from benchmarks.spark import MODEL, get_shuffled_bytes, read_list_sums
from cfsql.spark import Spark, build

HEAP_MB = 1024
EXECUTOR_CLASS = "org.apache.spark.executor.CoarseGrainedExecutorBackend"


def _write_ratings(dataset, path):
    duckdb.from_df(data.get_source(dataset).drop(columns="rating")).write_parquet(str(path))


def _build_locally(ratings_path):
    """Return the seconds of the local kernel, each item's sum of similarities and each user's sum of scores."""
    with cfsql.connect(ratings_path.with_suffix(".duckdb")) as db:
        db.load_ratings(ratings_path)
        db.define("m", MODEL)
        seconds = db.refresh("m", engine="kernel")["m"].seconds
        similarities = db.sql("SELECT sum(similarity) AS total FROM cf_m_neighbors GROUP BY item_id ORDER BY item_id")
        scores = db.sql("SELECT sum(score) AS total FROM cf_m_recommendations GROUP BY user_id ORDER BY user_id")
    return seconds, similarities.total, scores.total


def _create_spark_home(directory):
    """Point SPARK_HOME at `directory`, because Spark's workers write inside it."""
    package_directory = Path(importlib.util.find_spec("pyspark").origin).parent
    (directory / "conf").mkdir(parents=True)
    for name in ("bin", "jars", "python"):
        (directory / name).symlink_to(package_directory / name)
    (directory / "conf" / "spark-defaults.conf").write_text(f"spark.executor.memory {HEAP_MB}m\n")
    os.environ["SPARK_HOME"] = str(directory)


@contextmanager
def _monitor_peaks(directory):
    """Yield a dict of peak MB: on `disk`, of one executor's Python `workers`, and of an `executor` with them."""
    peaks = {"disk": 0, "workers": 0, "executor": 0}
    stop_event = threading.Event()
    initial_free_bytes = psutil.disk_usage(directory).free

    def record_sample(label, byte_count):
        peaks[label] = max(peaks[label], byte_count / 1e6)

    def sample_until_stopped():
        while not stop_event.wait(1):
            record_sample("disk", initial_free_bytes - psutil.disk_usage(directory).free)
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if EXECUTOR_CLASS in process.cmdline():
                        worker_bytes = sum(child.memory_full_info().pss for child in process.children(recursive=True))
                        record_sample("workers", worker_bytes)
                        record_sample("executor", worker_bytes + process.memory_info().rss)

    thread = threading.Thread(target=sample_until_stopped)
    thread.start()
    try:
        yield peaks
    finally:
        stop_event.set()
        thread.join()


def benchmark_spark_cluster(dataset, directory):
    ratings_path = directory / "ratings.parquet"
    output_directory = directory / "results"
    run_in_new_process(_write_ratings, dataset, ratings_path)
    _create_spark_home(directory / "spark")
    with Spark(master=f"local-cluster[2,1,{HEAP_MB}]") as spark, _monitor_peaks(directory) as peaks:
        report = build(ratings_path, output_directory, MODEL, spark=spark)
        shuffled_bytes = get_shuffled_bytes(spark)

    print_header(f"{dataset} on two executors with a heap of {HEAP_MB} MB each", "Figure", "Value")
    print_row("Pairs", f"{report.pairs:,}")
    for stage, seconds in report.stages.items():
        print_row(f"Seconds, {stage}", f"{seconds:,.0f}")
    print_row("Seconds, all", f"{sum(report.stages.values()):,.0f}")
    print_row("Shuffled, MB", f"{shuffled_bytes / 1e6:,.0f}")
    for label, megabytes in peaks.items():
        print_row(f"Peak MB, {label}", f"{megabytes:,.0f}")

    local_seconds, expected_similarities, expected_scores = run_in_new_process(_build_locally, ratings_path)
    similarities = read_list_sums(output_directory / "neighbors", "item_id", "similarity")
    scores = read_list_sums(output_directory / "recommendations", "user_id", "score")
    np.testing.assert_allclose(similarities, expected_similarities, rtol=1e-6)
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-6)
    print_row("Seconds without Spark, for the same sums", f"{local_seconds:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", nargs="?", default="100m", choices=data.GENERATED_SHAPES)
    dataset = parser.parse_args().set
    with tempfile.TemporaryDirectory() as directory:
        benchmark_spark_cluster(dataset, Path(directory))


if __name__ == "__main__":
    main()
