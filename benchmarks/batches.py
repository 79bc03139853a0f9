"""Recommendations for all users under a rule, beside a refresh that stores the same lists."""

import statistics

import pandas as pd

import cfsql
from benchmarks import data
from benchmarks.calls import DATASETS, UNTUNED_TOP
from benchmarks.harness import THREAD_COUNT, measure_seconds, print_columns, print_header, run_in_new_process

BASE_MODEL = UNTUNED_TOP.replace(store=10)


def _time_batch_and_refresh(db, options, stored_model):
    """Return the median seconds of `recommend` with `options`, and of a refresh of `stored_model`."""
    db.define("stored", stored_model)
    batch_durations = []
    refresh_durations = []
    for _ in range(3):
        batch_durations.append(measure_seconds(db.recommend, **options))
        refresh_durations.append(measure_seconds(db.refresh, "stored", engine="kernel", force=True))
    return statistics.median(batch_durations), statistics.median(refresh_durations)


def _time_batches(path):
    with cfsql.connect(path, threads=THREAD_COUNT) as db:
        data.load_generated_catalog(db)
        db.define("top", BASE_MODEL)
        db.refresh("top")
        user_ids = db.sql("FROM cf_top_users").user_id
        item_ids = db.sql("FROM cf_top_items").item_id
        storable_rules = {
            "`where`": {"where": "stock > 0"},
            "`allow`, half of the items": {"allow": item_ids[::2].tolist()},
            "`because`": {"because": True},
            "`boost`": {"boost": "1 + stock"},
            "`max_per`": {"max_per": {"family": 1}},
        }
        # A model cannot store these rules, so they are compared with a refresh of BASE_MODEL.
        per_call_rules = {
            "`skip=10`": {"skip": 10},
            "`exclude`, ten for each user": {"exclude": db.recommend(columns=[])},
            "`recent`, one for each user": {"recent": pd.DataFrame({"user_id": user_ids, "item_id": item_ids[0]})},
        }
        timings = {}
        for label, options in storable_rules.items():
            timings[label] = _time_batch_and_refresh(db, options, BASE_MODEL.replace(**options))
        for label, options in per_call_rules.items():
            timings[label] = _time_batch_and_refresh(db, options, BASE_MODEL)
    return timings


def _format_cell(durations):
    batch_seconds, refresh_seconds = durations
    return f"{batch_seconds:.2f}; {refresh_seconds:.2f}; {batch_seconds / refresh_seconds:.1f}x"


def benchmark_batches(directory):
    print_header("Everyone's top 10 under a rule: seconds, then the refresh's, then their ratio", "Rule", *DATASETS)
    columns = [run_in_new_process(_time_batches, data.create_store(name, directory)) for name in DATASETS]
    print_columns(columns, _format_cell)
