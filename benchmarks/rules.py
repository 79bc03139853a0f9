"""The latency of calls with rules, and of the other default models, on a catalogue with long descriptions."""

from functools import partial

import numpy as np
import pandas as pd

import cfsql
from benchmarks import data
from benchmarks.harness import (
    THREAD_COUNT,
    measure_median_ms,
    measure_ms,
    print_columns,
    print_header,
    run_in_new_process,
)

NEW_ITEM_COUNTS = {"online-retail": 500, "10m": 100_000}
FIRST_NEW_ITEM_ID = 1_000_000
VOCABULARY_SIZE = 50_000
WORDS_PER_DESCRIPTION = 250
CALL_COUNT = 21


def _generate_catalog(item_ids):
    """Return titles, descriptions with Zipf word frequencies, and the columns that the rules read."""
    numbers = np.arange(1, len(item_ids) + 1)
    frequencies = 1 / (np.arange(VOCABULARY_SIZE) + 10.0)
    vocabulary = np.array([f"w{index:x}ord" for index in range(VOCABULARY_SIZE)], object)
    word_indices = np.random.default_rng(0).choice(
        VOCABULARY_SIZE, (len(item_ids), WORDS_PER_DESCRIPTION), p=frequencies / frequencies.sum()
    )
    columns = {
        "item_id": item_ids,
        "title": [f"Item {number}" for number in numbers],
        "description": [" ".join(words) for words in vocabulary[word_indices]],
        "family": numbers % 400,
        "shade": numbers % 7,
        "margin": numbers % 10 / 10,
    }
    return pd.DataFrame(columns)


def _load_dataset(db, name):
    """Load the orders and a generated catalogue. Return the ids of the items with orders, and of those without."""
    if name == "10m":
        db.load_ratings(data.generate_order_lines(10_000_000))
        id_type = int
    else:
        db.load_ratings(data.get_public_path(name))
        id_type = str
    known_items = db.sql("SELECT DISTINCT item_id FROM cf_ratings ORDER BY item_id").item_id
    new_items = [id_type(FIRST_NEW_ITEM_ID + index) for index in range(NEW_ITEM_COUNTS[name])]
    db.load_items(_generate_catalog([*known_items, *new_items]))
    return known_items, new_items


def _time_calls(db, user_ids, item_ids, new_item_ids):
    recent_items = item_ids[:2]
    recommend_options = {
        "`recent`": {"recent": recent_items},
        "`max_per` on one column": {"max_per": {"family": 1}},
        "`max_per` on two": {"max_per": {"family": 1, "shade": 2}},
        "`boost`": {"boost": "1 + margin"},
        "`skip`": {"skip": 10},
        "`columns`": {"columns": ["title"]},
        "`new_items`": {"model": "launch"},
        "the model `again`": {"model": "again"},
    }
    calls = {
        f"`recommend` with {label}": (partial(db.recommend, **options), user_ids)
        for label, options in recommend_options.items()
    }

    def call_macro(user_id):
        db.sql("FROM cf_top_recommend(?, recent := ?)", [user_id, recent_items])

    calls |= {
        "`recommend_for`, `trending`": (lambda _: db.recommend_for([], model="trending"), item_ids),
        "`recommend_for`, `together`": (lambda item_id: db.recommend_for([item_id], model="together"), item_ids),
        "`similar_items`, `together`": (partial(db.similar_items, model="together"), item_ids),
        "`similar_items` for a new item": (db.similar_items, new_item_ids),
        "`recommend_for` a new item": (lambda item_id: db.recommend_for([item_id]), new_item_ids),
        "SQL: `cf_top_recommend` with `recent`": (call_macro, user_ids),
        "`dismiss`, one pair": (lambda user_id: db.dismiss([(user_id, item_ids[0])]), user_ids),
    }
    return {label: measure_median_ms(function, inputs) for label, (function, inputs) in calls.items()}


def _time_dataset(path, name):
    with cfsql.connect(path, threads=THREAD_COUNT) as db:
        known_items, new_items = _load_dataset(db, name)
        db.define("launch", cfsql.Model.preset("also_bought", new_items=1))
        timings = {f"First refresh of `{report.model}`": 1000 * report.seconds for report in db.refresh().models}
        users = db.sql(f"SELECT DISTINCT user_id FROM cf_ratings ORDER BY hash(user_id) LIMIT {CALL_COUNT}")
        item_ids = known_items.sample(CALL_COUNT, random_state=0).tolist()
        timings |= _time_calls(db, users.user_id.tolist(), item_ids, new_items[-CALL_COUNT:])
        timings["`dismiss`, everyone's top 10"] = measure_ms(db.dismiss, db.recommend(columns=[]))
    return timings


def benchmark_rules(directory):
    print_header("Shelves and rules: milliseconds", "Call", *NEW_ITEM_COUNTS)
    columns = [run_in_new_process(_time_dataset, directory / f"rules-{name}.duckdb", name) for name in NEW_ITEM_COUNTS]
    print_columns(columns, "{:,.0f}".format)
