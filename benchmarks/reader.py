"""Single calls on a reader of a published snapshot, beside LensKit."""

import time
from contextlib import ExitStack
from functools import partial

import cfsql
from benchmarks import data
from benchmarks.calls import DATASETS, UNTUNED_TOP
from benchmarks.harness import (
    THREAD_COUNT,
    measure_median_ms,
    measure_ms,
    measure_seconds,
    print_columns,
    print_header,
    run_in_new_process,
    start_worker,
)
from benchmarks.predict import train_lenskit_pipeline

IDLE_SECONDS = 5
WARM_UP_TIMEOUT_SECONDS = 120
# A slower call has run in SQL, and not on the cached model.
MAX_CACHED_CALL_MS = 3
BLENDED_MODEL = UNTUNED_TOP.replace(
    similarity="walk", keep=200, fading=(0.3, 0.4, 0.3), trend=(0.15, 0.25, 0.45, 0.15), lift=30
)


def _get_published_path(store_path):
    return store_path.with_name("live.duckdb")


def _build_and_publish(store_path):
    with cfsql.connect(store_path) as db:
        data.load_generated_catalog(db)
        db.define("top", UNTUNED_TOP)
        db.define("mix", BLENDED_MODEL)
        db.define("stars", cfsql.Model.preset("stars", auto=False))
        db.refresh(publish=_get_published_path(store_path))


def _republish_store(store_path):
    cfsql.refresh(store_path, "top", force=True)


def _time_cached_calls(function, inputs):
    """Return the median milliseconds once the reader has cached the model, or of the last warm-up round."""
    deadline = time.monotonic() + WARM_UP_TIMEOUT_SECONDS
    while True:
        warm_up_ms = measure_median_ms(function, inputs[:40])
        if warm_up_ms <= MAX_CACHED_CALL_MS:
            return measure_median_ms(function, inputs)
        if time.monotonic() >= deadline:
            return warm_up_ms


def _time_slowest_call_after_publish(db, user_ids, store_path):
    link = _get_published_path(store_path)
    with start_worker() as worker:
        old_target = link.readlink()
        refresh = worker.submit(_republish_store, store_path)
        while link.readlink() == old_target and not refresh.done():
            time.sleep(0.001)
        return max(measure_ms(db.recommend, user_id) for user_id in user_ids)


def _time_reader_calls(store_path):
    with cfsql.connect(_get_published_path(store_path), read_only=True, threads=THREAD_COUNT) as db:
        user_ids = data.sample_ids(db, "user_id", 1001)
        item_ids = data.sample_ids(db, "item_id", 1001)
        pairs = list(zip(user_ids, item_ids, strict=True))

        def recommend_with_recent(pair, model="top"):
            user_id, item_id = pair
            db.recommend(user_id, model=model, recent=[item_id])

        calls = {
            "`recommend`": (db.recommend, user_ids),
            "with `where`": (partial(db.recommend, where="stock > 0"), user_ids),
            "with `recent`": (recommend_with_recent, pairs),
            "with `recent`, for a mix with fading and 200 neighbours": (
                partial(recommend_with_recent, model="mix"),
                pairs,
            ),
            "with `because`": (partial(db.recommend, because=True), user_ids),
            "`recommend_for` three items": (lambda item_id: db.recommend_for([item_id, *item_ids[:2]]), item_ids),
            "`similar_items`": (db.similar_items, item_ids),
            "`predict`": (lambda pair: db.predict(*pair), pairs),
        }
        timings = {label: _time_cached_calls(function, inputs) for label, (function, inputs) in calls.items()}
        run_in_new_process(_republish_store, store_path)
        time.sleep(IDLE_SECONDS)
        timings[f"The first `recommend`, {IDLE_SECONDS} s after a publish"] = measure_ms(db.recommend, user_ids[0])
        slowest_ms = _time_slowest_call_after_publish(db, user_ids[:300], store_path)
        timings["The slowest of 300 calls from the moment of a publish"] = slowest_ms
    return timings


def _time_lenskit(store_path):
    import lenskit

    with cfsql.connect(store_path, read_only=True) as db:
        user_ids = data.sample_ids(db, "user_id", 501)
        ratings = db.sql("SELECT user_id, item_id FROM cf_ratings")
    pipeline = train_lenskit_pipeline(ratings, UNTUNED_TOP, predicts_ratings=False)
    return measure_median_ms(lambda user_id: lenskit.recommend(pipeline, user_id, n=10), user_ids)


def _measure_throughput(store_path, start_time):
    """Return the calls per second of one reader, which waits for the Unix time `start_time`."""
    with cfsql.connect(_get_published_path(store_path), read_only=True, threads=1) as db:
        user_ids = data.sample_ids(db, "user_id", 3001)
        _time_cached_calls(db.recommend, user_ids)
        time.sleep(max(0, start_time - time.time()))
        return len(user_ids) / measure_seconds(lambda: [db.recommend(user_id) for user_id in user_ids])


def _measure_total_throughput(store_path, process_count):
    start_time = time.time() + 15
    with ExitStack() as stack:
        workers = [stack.enter_context(start_worker()) for _ in range(process_count)]
        futures = [worker.submit(_measure_throughput, store_path, start_time) for worker in workers]
        return sum(future.result() for future in futures)


def _format_cell(value):
    return f"{value:,.2f}" if value < 10 else f"{value:,.0f}"


def benchmark_reader(directory):
    print_header("Calls on a published reader: milliseconds", "Call", *DATASETS)
    columns = []
    for name in DATASETS:
        store_path = data.create_store(name, directory)
        run_in_new_process(_build_and_publish, store_path)
        column = {"LensKit's `recommend`": run_in_new_process(_time_lenskit, store_path)}
        column |= run_in_new_process(_time_reader_calls, store_path)
        column["`recommend` calls a second, from two processes"] = _measure_total_throughput(store_path, 2)
        columns.append(column)
    print_columns(columns, _format_cell)
