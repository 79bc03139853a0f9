"""python -m benchmarks.spark [SET...]: a build in Spark beside MLlib and the local kernel, on the same cores."""

import argparse
import tempfile
from importlib.metadata import version
from pathlib import Path

import duckdb
import numpy as np

import cfsql
from benchmarks import data
from benchmarks.harness import THREAD_COUNT, measure_seconds, print_header, print_row
from cfsql.spark import Spark, build
from tests.helpers.rating_accuracy import drop_null_columns
from tests.helpers.synthetic_ratings import generate_ratings

MODEL = cfsql.Model.preset("also_bought", store=10)
DEFAULT_DATASETS = ("ml-100k", "gowalla", "ml-1m")


def get_shuffled_bytes(spark):
    """Return the bytes written to shuffles since the session started."""
    context = spark.session.sparkContext._jsc.sc()
    context.listenerBus().waitUntilEmpty()
    executors = context.statusStore().executorList(False)
    return sum(executors.apply(index).totalShuffleWrite() for index in range(executors.size()))


def read_list_sums(directory, key_column, value_column):
    """Return the sum of `value_column` for each key in order. It does not depend on how ties were broken."""
    rows = duckdb.read_parquet(f"{directory}/*.parquet")
    return rows.aggregate(f"{key_column}, sum({value_column}) AS total").order(key_column).df().total


def _time_local_kernel(ratings):
    with cfsql.connect() as db:
        db.load_ratings(ratings)
        db.define("m", MODEL)
        return db.refresh("m", engine="kernel")["m"].seconds


def _build_in_spark(spark, ratings, directory):
    """Build into `directory`/results. Return the build's report and the bytes that it shuffled."""
    directory.mkdir()
    duckdb.from_df(ratings).write_parquet(str(directory / "ratings.parquet"))
    bytes_before = get_shuffled_bytes(spark)
    report = build(directory / "ratings.parquet", directory / "results", MODEL, spark=spark)
    return report, get_shuffled_bytes(spark) - bytes_before


def _time_mllib(spark, ratings, output_directory):
    """Write MLlib's exact cosines, with the same neighbour limit. Return the seconds, not counting its input."""
    from pyspark.mllib.common import callMLlibFunc
    from pyspark.mllib.linalg import Vectors
    from pyspark.mllib.linalg.distributed import RowMatrix

    item_count = ratings.item_id.nunique()
    item_indices = ratings.item_id.rank(method="dense").astype(int) - 1
    user_vectors = [
        Vectors.sparse(item_count, sorted(indices), [1.0] * len(indices))
        for _, indices in item_indices.groupby(ratings.user_id)
    ]
    matrix = RowMatrix(spark.session.sparkContext.parallelize(user_vectors, 8 * THREAD_COUNT))
    matrix._java_matrix_wrapper._java_model.rows().cache().count()

    def write_neighbors():
        # As a DataFrame, the pairs stay in the JVM.
        entries = callMLlibFunc("getMatrixEntries", matrix.columnSimilarities()._java_matrix_wrapper._java_model)
        symmetric_entries = entries.selectExpr(
            "inline(array(struct(i AS item, j AS neighbor), struct(j AS item, i AS neighbor)))", "value"
        )
        ranked_entries = symmetric_entries.selectExpr(
            "*", "row_number() OVER (PARTITION BY item ORDER BY value DESC, neighbor) AS neighbor_rank"
        )
        ranked_entries.where(f"neighbor_rank <= {MODEL.keep}").write.parquet(str(output_directory))

    return measure_seconds(write_neighbors)


def _format_megabytes(byte_count):
    return f"{byte_count / 1e6:,.0f} MB"


def _print_build_row(dataset, engine_label, spark, ratings, directory):
    report, shuffled_bytes = _build_in_spark(spark, ratings, directory)
    print_row(
        dataset,
        f"{report.pairs / 1e6:.0f}M",
        engine_label,
        _format_megabytes(shuffled_bytes),
        f"{report.stages['neighbors']:.1f}",
        f"{report.stages['recommendations']:.1f}",
        f"{sum(report.stages.values()):.1f}",
    )


def _print_mllib_row(spark, ratings, build_directory):
    """Time MLlib, and assert that it agrees with the build in `build_directory`."""
    bytes_before = get_shuffled_bytes(spark)
    seconds = _time_mllib(spark, ratings, build_directory / "mllib")
    np.testing.assert_allclose(
        read_list_sums(build_directory / "mllib", "item", "value"),
        read_list_sums(build_directory / "results" / "neighbors", "item_id", "similarity"),
        rtol=1e-5,
    )
    print_row("", "", "MLlib", _format_megabytes(get_shuffled_bytes(spark) - bytes_before), f"{seconds:.1f}", "", "")


def benchmark_spark(dataset_names, include_sql_engine, directory):
    datasets = {name: drop_null_columns(data.read_dataset(name)) for name in dataset_names}
    warm_up_ratings = generate_ratings(5_000, 200, 200)
    _time_local_kernel(warm_up_ratings)  # compiles the kernel
    local_seconds = {name: _time_local_kernel(ratings) for name, ratings in datasets.items()}
    with Spark(master=f"local[{THREAD_COUNT}]") as spark:
        start_seconds = measure_seconds(_build_in_spark, spark, warm_up_ratings, directory / "warm-up")
        _time_mllib(spark, warm_up_ratings, directory / "warm-up" / "mllib")
        environment = f"{THREAD_COUNT} cores, Spark {version('pyspark')}"
        print(f"{environment}; {start_seconds:.0f} s to start and warm up are not counted.")
        print_header("Spark: seconds", "Set", "Pairs", "Path", "Shuffled", "Neighbours", "Lists", "All")
        engines = {"kernel": spark}
        if include_sql_engine:
            engines["SQL alone"] = Spark(spark.session, kernel=False)
        for name, ratings in datasets.items():
            for engine_label, engine in engines.items():
                build_directory = directory / f"{name} {engine_label}"
                _print_build_row(name, engine_label, engine, ratings, build_directory)
            _print_mllib_row(spark, ratings, build_directory)
            print_row("", "", "No Spark, the kernel in memory", "", "", "", f"{local_seconds[name]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sets_help = f"from {', '.join(data.RATING_FILES)}; by default, {', '.join(DEFAULT_DATASETS)}"
    parser.add_argument("sets", nargs="*", help=sets_help)
    parser.add_argument("--plain", action="store_true", help="also time the path with SQL alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_spark(arguments.sets or DEFAULT_DATASETS, arguments.plain, Path(directory))


if __name__ == "__main__":
    main()
