"""The next click of an anonymous visitor. The cases and the metrics are independent of cfsql's evaluation."""

import statistics
import warnings
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender, TFIDFRecommender
from scipy import sparse

import cfsql
from benchmarks import data
from benchmarks.harness import measure_ms, measure_seconds, print_header, print_row, run_with_peak_memory

LIST_LENGTH = 20
TIMED_CASE_COUNT = 2_000
MAX_SESSION_LENGTH = 1_000
PEER_CLASSES = (CosineRecommender, TFIDFRecommender, BM25Recommender)
OTHER_DATASETS = ("yoochoose", "beauty", "ml-100k")


class Case(NamedTuple):
    history: list
    target: int


def list_cases(clicks, first_test_time):
    """Return a case for each click from `first_test_time` on that is not the first of its session."""
    cases = []
    for _, session in clicks.sort_values("time").groupby("session_id"):
        items = session.item_id.tolist()
        for index, time in enumerate(session.time):
            if index > 0 and time >= first_test_time:
                cases.append(Case(items[:index], items[index]))
    return cases


def measure_lists(get_list, cases):
    """Return the hit rate and the mean reciprocal rank, formatted."""
    reciprocal_ranks = []
    for case in cases:
        items = get_list(case.history)
        reciprocal_ranks.append(1 / (items.index(case.target) + 1) if case.target in items else 0)
    return f"{statistics.fmean(map(bool, reciprocal_ranks)):.4f}", f"{statistics.fmean(reciprocal_ranks):.4f}"


def _refresh_model(path, model_name):
    with cfsql.connect(path) as db:
        return measure_seconds(db.refresh, model_name)


def _build_models(path, clicks, model_names):
    """Return the seconds and the peak memory of each model's first refresh, in a new process."""
    with cfsql.connect(path) as db:
        db.load_ratings(clicks)
    cells = {}
    for name in model_names:
        seconds, peak_memory = run_with_peak_memory(_refresh_model, path, name)
        cells[name] = f"{seconds:.0f} s ({peak_memory:,.0f} MB)"
    return cells


def _get_cfsql_list(reader, model_name, history):
    return reader.recommend_for(history, LIST_LENGTH, model_name).item_id.tolist()


def _time_calls(reader, model_names, cases):
    """Return each model's median milliseconds. The models take turns, so that other load affects them equally."""
    durations = defaultdict(list)
    for case in cases[:TIMED_CASE_COUNT]:
        for name in model_names:
            durations[name].append(measure_ms(reader.recommend_for, case.history, LIST_LENGTH, name))
    return {name: f"{statistics.median(values):.2f} ms" for name, values in durations.items()}


def benchmark_diginetica(directory):
    clicks = pd.read_parquet(data.get_public_path("diginetica/clicks.parquet"))
    # The sessions are numbered in time order, and have no dates.
    clicks["time"] = clicks.session_id * MAX_SESSION_LENGTH + clicks.position
    cases = list_cases(clicks[clicks.split == "test"], first_test_time=0)
    cases_by_model = {"next": cases, "top": [case for case in cases if case.target not in case.history]}
    path = directory / "diginetica.duckdb"
    refreshes = _build_models(
        path, clicks.loc[clicks.split == "train", ["session_id", "item_id", "time"]], cases_by_model
    )
    print_header("Diginetica", "Model", "Cases", "HR@20", "MRR@20", "First refresh", "A call on a reader")
    with cfsql.connect(path, read_only=True) as reader:
        results = {
            name: measure_lists(partial(_get_cfsql_list, reader, name), model_cases)
            for name, model_cases in cases_by_model.items()
        }
        calls = _time_calls(reader, cases_by_model, cases)
    for name, model_cases in cases_by_model.items():
        print_row(f"`{name}`", f"{len(model_cases):,}", *results[name], refreshes[name], calls[name])


def _make_obvious_query(train):
    followers = defaultdict(Counter)
    for items in train.sort_values("time").groupby("session_id").item_id.agg(list):
        for item, follower in pairwise(items):
            followers[item][follower] += 1
    popular_items = train.item_id.value_counts().index[:LIST_LENGTH].tolist()

    def get_list(history):
        followed_items = [item for item, _ in followers[history[-1]].most_common(LIST_LENGTH)]
        return list(dict.fromkeys([*reversed(history), *followed_items, *popular_items]))[:LIST_LENGTH]

    return get_list


def _make_implicit_query(train, peer_class, history_length):
    """Return a function that scores the latest `history_length` clicks, or all for None. Repeats are allowed."""
    session_indices, _ = pd.factorize(train.session_id)
    item_indices, item_ids = pd.factorize(train.item_id)
    model = peer_class(K=100)
    with warnings.catch_warnings(action="ignore"):
        model.fit(sparse.csr_matrix((np.ones(len(train)), (session_indices, item_indices))), show_progress=False)

    def get_list(history):
        columns = item_ids.get_indexer(history[::-1][:history_length])
        row = sparse.csr_matrix((np.ones(len(columns)), (0 * columns, columns)), shape=(1, len(item_ids)))
        indices, _ = model.recommend(0, row, N=LIST_LENGTH, filter_already_liked_items=False)
        return item_ids[indices].tolist()

    return get_list


def benchmark_yoochoose(directory):
    clicks = pd.read_csv(data.get_public_path("yoochoose"), sep="\t", header=0, names=["session_id", "item_id", "time"])
    cutoff = clicks.time.quantile(0.9)
    train = clicks[clicks.time < cutoff]
    cases = list_cases(clicks[clicks.item_id.isin(train.item_id)], cutoff)
    path = directory / "yoochoose.duckdb"
    _build_models(path, train, ["next"])
    print_header(f"Yoochoose: {len(cases):,} clicks in the latest tenth", "Model", "HR@20", "MRR@20")
    with cfsql.connect(path, read_only=True) as reader:
        print_row("`next`", *measure_lists(partial(_get_cfsql_list, reader, "next"), cases))
    print_row("The obvious query", *measure_lists(_make_obvious_query(train), cases))
    for peer_class in PEER_CLASSES:
        for label, history_length in (("the last click", 1), ("all clicks", None)):
            get_list = _make_implicit_query(train, peer_class, history_length)
            print_row(f"implicit's `{peer_class.__name__}`, from {label}", *measure_lists(get_list, cases))


def benchmark_replay(directory):
    """Run `evaluate(split="next")` on data with other lengths and other shares of repeats."""
    print_header("`next` and the obvious query", "Set", "Events", "Repeats", "HR@20", "MRR@20")
    for name in OTHER_DATASETS:
        with cfsql.connect() as db:
            db.load_ratings(data.get_public_path(name))
            result = db.evaluate(cfsql.Model.preset("next"), split="next", n=LIST_LENGTH)
        repeat_fraction = 1 - result.audiences["new"].users / result.users
        measures = map(result.measure, ("hit_rate", "mrr"))
        cells = [f"{measure.model:.4f}, {measure.baseline:.4f}" for measure in measures]
        print_row(name, f"{result.users:,}", f"{repeat_fraction:.0%}", *cells)
