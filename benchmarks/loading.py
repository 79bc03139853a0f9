"""Loading 10M ratings or order lines from a file, and reading a saved source again."""

import statistics

import duckdb

import cfsql
from benchmarks import data
from benchmarks.harness import THREAD_COUNT, measure_seconds, print_header, print_row, run_with_peak_memory, time_call

ROW_COUNT = data.GENERATED_SHAPES["10m"].rating_count
LINES_PER_DAY = 27_000
DELETED_LINE_COUNT = 100


def _write_file(frame, path):
    duckdb.from_df(frame).query("frame", f"COPY frame TO '{path}'")


def _format_result(seconds, peak_memory):
    return f"{seconds:.1f} ({peak_memory:,.0f})"


def _load_with_cfsql(input_path, store_path):
    with cfsql.connect(store_path, threads=THREAD_COUNT) as db:
        return db.load_ratings(input_path).added


def _load_with_plain_insert(input_path, store_path):
    with duckdb.connect(store_path, config={"threads": THREAD_COUNT}) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.execute(
            "CREATE TABLE ratings (user_id BIGINT, item_id BIGINT, rating DOUBLE, PRIMARY KEY (user_id, item_id))"
        )
        (row_count,) = connection.execute(f"INSERT INTO ratings FROM '{input_path}'").fetchone()
        return row_count


def _time_two_loads(load_file, input_path, store_path):
    """Return the mean seconds of two loads into a new store."""
    durations = []
    for _ in range(2):
        store_path.unlink(missing_ok=True)
        seconds, row_count = time_call(load_file, input_path, store_path)
        assert row_count == ROW_COUNT
        durations.append(seconds)
    return statistics.fmean(durations)


def benchmark_load(directory):
    print_header("Loading 10M ratings: seconds (peak MB)", "File", "cfsql", "Bare insert", "Ratio")
    ratings = data.get_source("10m")
    store_path = directory / "loaded.duckdb"
    for label, frame, input_path in (
        ("CSV", ratings, directory / "ratings.csv"),
        ("Parquet", ratings, directory / "ratings.parquet"),
        ("CSV, already in key order", ratings.sort_values(data.PAIR_COLUMNS), directory / "ratings.csv"),
    ):
        _write_file(frame, input_path)
        cells = []
        durations = []
        for load_file in (_load_with_cfsql, _load_with_plain_insert):
            seconds, peak_memory = run_with_peak_memory(_time_two_loads, load_file, input_path, store_path)
            cells.append(_format_result(seconds, peak_memory))
            durations.append(seconds)
        cfsql_seconds, insert_seconds = durations
        print_row(label, *cells, f"{insert_seconds / cfsql_seconds:.2f}x")


def _time_first_load(input_path, store_path):
    store_path.unlink(missing_ok=True)
    return measure_seconds(_load_with_cfsql, input_path, store_path)


def _time_source_sync(order_lines, input_path, store_path):
    """Write `order_lines` to the saved source, refresh, and return the seconds spent on reading the source."""
    _write_file(order_lines, input_path)
    is_new_store = not store_path.exists()
    with cfsql.connect(store_path, threads=THREAD_COUNT) as db:
        if is_new_store:
            db.set_source("ratings", input_path)
            db.define("top", cfsql.Model.preset("popular"))
        seconds = db.refresh().stages["sources"]
        assert db.sql("SELECT count(*) FROM cf_events").squeeze() == len(order_lines)
    return seconds


def benchmark_orders(directory):
    title = "Loading 10M rows: seconds (peak MB)"
    print_header(title, "File", "Ratings", "Order lines", "Ratio", "A night", "No change")
    order_lines = data.generate_order_lines(ROW_COUNT)
    ratings = data.get_source("10m").assign(rated_at=order_lines.ordered_at)
    store_path = directory / "loaded.duckdb"
    for file_type in ("CSV", "Parquet"):
        input_path = directory / f"rows.{file_type.lower()}"
        _write_file(ratings, input_path)
        ratings_seconds, ratings_memory = run_with_peak_memory(_time_first_load, input_path, store_path)
        _write_file(order_lines, input_path)
        orders_seconds, orders_memory = run_with_peak_memory(_time_first_load, input_path, store_path)

        store_path.unlink()
        _time_source_sync(order_lines[:-LINES_PER_DAY], input_path, store_path)
        changed_seconds = _time_source_sync(order_lines[DELETED_LINE_COUNT:], input_path, store_path)
        unchanged_seconds = _time_source_sync(order_lines[DELETED_LINE_COUNT:], input_path, store_path)
        print_row(
            file_type,
            _format_result(ratings_seconds, ratings_memory),
            _format_result(orders_seconds, orders_memory),
            f"{orders_seconds / ratings_seconds:.2f}x",
            f"{changed_seconds:.1f}",
            f"{unchanged_seconds:.1f}",
        )
