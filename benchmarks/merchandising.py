"""The time and the peak memory of `rerank`, `recommend_users`, the rules on catalogue values, and `rising`."""

import subprocess
import sys

import cfsql
from benchmarks import data, temporal
from benchmarks.harness import (
    format_ms,
    measure_median_ms,
    measure_ms,
    print_columns,
    print_header,
    run_with_peak_memory,
)
from tests.helpers import internals

DATASETS = ("online-retail", "complete-journey")
CANDIDATE_COUNT = 50
CALL_COUNT = 8
MAX_WARM_UP_ROUNDS = 200


def _prepare_store(name, directory):
    """Return the path of a store with the untouched `top` on 90% of the rows, and the catalogue column `family`."""
    path = directory / f"top-{name}.duckdb"
    if not path.exists():
        split = temporal.split_by_time(name, 0.9)
        temporal.measure_top(name, split.train_rows, temporal.select_new_relevant_pairs(split, name), path=path)
    with cfsql.connect(path) as db:
        family = "product_type" if name == "complete-journey" else r"regexp_extract(title, '(\S+) *$')"
        db.load_items(db.sql(f"SELECT item_id, hash({family}) % 100000 AS family FROM cf_items"))
        db.define("rising", cfsql.Model.preset("rising"))
    return path


def _time_calls(path):
    with cfsql.connect(path) as db:
        all_users = db.sql("SELECT user_id FROM cf_top_users").user_id.tolist()
        users = data.sample_ids(db, "user_id", CALL_COUNT)
        candidates = data.sample_ids(db, "item_id", CANDIDATE_COUNT)
        items = candidates[:3]
        allow = {user: candidates[index % 2 :: 2] for index, user in enumerate(all_users)}
        times = {
            "`rerank`, 50 items": measure_median_ms(lambda user: db.rerank(user, candidates), users),
            "`cf_top_rerank`": measure_median_ms(
                lambda user: db.sql("FROM cf_top_rerank(?, ?)", [user, candidates]), users
            ),
            "`rerank`, for everyone": measure_ms(db.rerank, None, candidates),
            "`recommend_users`": measure_median_ms(db.recommend_users, items),
            "`cf_top_recommend_users`": measure_median_ms(
                lambda item: db.sql("FROM cf_top_recommend_users(?)", [item]), items
            ),
            "`recommend_users`, 50 items": measure_ms(db.recommend_users, candidates),
            "`similar_items` with `match_on`": measure_median_ms(
                lambda item: db.similar_items(item, match_on="family"), candidates[:CALL_COUNT]
            ),
            "`exclude_seen_by`": measure_median_ms(lambda user: db.recommend(user, exclude_seen_by="family"), users),
            "`exclude_seen_by`, for everyone": measure_ms(db.recommend, exclude_seen_by="family"),
            "`allow`, 25 items for each user": measure_ms(db.recommend, allow=allow),
            "A refresh of `rising`": measure_ms(db.refresh, "rising"),
        }
    with cfsql.connect(path, read_only=True) as reader:
        # A large model is loaded only after hundreds of calls.
        assert any(internals.warm_cache(reader, "lists", "top") for _ in range(MAX_WARM_UP_ROUNDS))
        times["`rerank` on a reader"] = measure_median_ms(lambda user: reader.rerank(user, candidates), users)
        times["`exclude_seen_by` on a reader"] = measure_median_ms(
            lambda user: reader.recommend(user, exclude_seen_by="family"), users
        )
    for command, arguments in {"rerank": [users[0], *candidates], "recommend-users": items[:1]}.items():
        line = [sys.executable, "-m", "cfsql", command, str(path), *map(str, arguments)]
        times[f"`cfsql {command}`"] = measure_ms(subprocess.run, line, check=True, capture_output=True)
    return times


def benchmark_merchandising(directory):
    columns = []
    for name in DATASETS:
        times, peak_mebibytes = run_with_peak_memory(_time_calls, _prepare_store(name, directory))
        columns.append(times | {"Peak memory of the Python calls, MB": peak_mebibytes})
    print_header("Merchandising calls, in milliseconds", "Call", *DATASETS)
    print_columns(columns, format_ms)
