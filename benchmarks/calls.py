"""Single calls and batches at two data sizes, through Python, SQL and the command line."""

import functools
import subprocess
import sys

import duckdb

import cfsql
from benchmarks import data
from benchmarks.harness import (
    THREAD_COUNT,
    format_ms,
    measure_median_ms,
    measure_ms,
    print_columns,
    print_header,
    run_in_new_process,
)

DATASETS = ("ml-1m", "10m")
UNTUNED_TOP = cfsql.Model.preset("top", auto=False)


def _time_python_calls(db, user_ids, item_ids):
    pairs = list(zip(user_ids, item_ids, strict=True))
    # The order matters: `rate` invalidates the stored lists of these users.
    calls = {
        "`recommend`, stored list valid, read through SQL": (db.recommend, user_ids),
        "`recommend` with `where`": (functools.partial(db.recommend, where="stock > 0"), user_ids),
        "`recommend` with `because`": (functools.partial(db.recommend, because=True), user_ids),
        "`recommend_for` three items": (lambda item_id: db.recommend_for([item_id, *item_ids[:2]]), item_ids),
        "`similar_items`": (db.similar_items, item_ids),
        "`similar_users`, live": (db.similar_users, user_ids[:8]),
        "`predict`, one pair": (lambda pair: db.predict(*pair), pairs),
        "`explain`": (lambda pair: db.explain(*pair), pairs),
        "`complete`, one user": (db.complete, user_ids[:8]),
        "`recommend`, everyone": (lambda _: db.recommend(), range(3)),
        "`rate`": (lambda pair: db.rate(*pair, 5), pairs),
        "`recommend` after a new rating": (db.recommend, user_ids),
    }
    timings = {label: measure_median_ms(function, inputs) for label, (function, inputs) in calls.items()}
    timings["`evaluate`, untuned `top`"] = measure_ms(db.evaluate)
    timings["`evaluate`, `stars`"] = measure_ms(db.evaluate, "stars")
    return timings


def time_query(connection, query_template, ids):
    """Return the median milliseconds of `query_template`, with each of `ids` in place of its `{}`."""
    return measure_median_ms(lambda id_value: connection.execute(query_template.format(id_value)).fetchall(), ids)


def _time_sql_calls(path, user_ids, item_ids):
    queries = {
        "`cf_top_recommend(user)`": ("FROM cf_top_recommend({})", user_ids),
        "the same for `top` as it tunes itself": ("FROM cf_tuned_recommend({})", user_ids),
        "`cf_stars_predictions`, one user": ("FROM cf_stars_predictions WHERE user_id = {}", user_ids[:8]),
        "`cf_stars_similarity`, one item": ("FROM cf_stars_similarity WHERE item_id = {}", item_ids[:8]),
    }
    with duckdb.connect(path, read_only=True, config={"threads": THREAD_COUNT}) as connection:
        return {f"SQL: {label}": time_query(connection, query, ids) for label, (query, ids) in queries.items()}


def _time_all_calls(path):
    with cfsql.connect(path, threads=THREAD_COUNT) as db:
        data.load_generated_catalog(db)
        db.define("top", UNTUNED_TOP)
        db.refresh()
        user_ids = data.sample_ids(db, "user_id")
        item_ids = data.sample_ids(db, "item_id")
        timings = _time_python_calls(db, user_ids, item_ids)
        db.define("tuned", cfsql.Model.preset("top"))
        timings["`tune`"] = measure_ms(db.tune, "tuned")
        db.refresh("tuned")
    timings |= _time_sql_calls(path, user_ids, item_ids)

    def run_recommend_command(user_id):
        subprocess.check_output([sys.executable, "-m", "cfsql", "recommend", path, str(user_id)])

    timings["`cfsql recommend`, whole process"] = measure_median_ms(run_recommend_command, user_ids[:6])
    return timings


def benchmark_calls(directory):
    print_header("Calls: median milliseconds", "Call", *DATASETS)
    columns = [run_in_new_process(_time_all_calls, data.create_store(name, directory)) for name in DATASETS]
    print_columns(columns, format_ms)
