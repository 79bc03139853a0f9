"""Accuracy on test rows. The splits and the metrics are independent of cfsql's evaluation."""

import statistics

import numpy as np
import surprise

import cfsql
from benchmarks import data
from benchmarks.harness import print_header, print_row, time_call
from tests.helpers.ranking_metrics import compute_ranking_metrics
from tests.helpers.rating_accuracy import compute_rmse, drop_null_columns, measure_stars_rmse, split_randomly
from tests.helpers.surprise_peer import predict_with_surprise

INTERACTION_LIMITS = (1000, 500, 200, 50)


def benchmark_published_protocols(directory):
    print_header("Published protocols, on undated rows", "Set", "Measure", "Value", "First refresh", "Chosen")
    train = data.read_dataset("gowalla/train.tsv.gz")
    test = data.read_dataset("gowalla/test.tsv.gz")
    _print_protocol_row("gowalla", train, test, metric="recall", n=20)
    train, test = split_randomly(data.read_dataset("ml-1m").assign(rating=np.nan), seed=0)
    _print_protocol_row("ml-1m", train, test, metric="precision", n=10)


def _print_protocol_row(name, train, test, *, metric, n):
    with cfsql.connect() as db:
        db.load_ratings(drop_null_columns(train))
        seconds, report = time_call(db.refresh)
        value = compute_ranking_metrics(db.recommend(n=n), test, n)[metric]
    tuned_settings, _, _ = report["top"].tuned.removeprefix("chose ").partition(":")
    print_row(name, f"{metric}@{n}", f"{value:.4f}", f"{seconds:.0f} s", tuned_settings)


def benchmark_max_interactions(directory):
    title = "`also_bought` under `max_interactions`: NDCG@10 (share of the multiplications)"
    print_header(title, "Set", "No cap", *INTERACTION_LIMITS)
    for name in ("ml-1m", "online-retail", "gowalla"):
        train, test = data.split_per_user(data.read_dataset(name))
        relevant_items = data.filter_relevant(test, name)
        history_lengths = train.groupby("user_id").size()
        cells = []
        with cfsql.connect() as db:
            db.load_ratings(drop_null_columns(train))
            for limit in (None, *INTERACTION_LIMITS):
                db.define("m", cfsql.Model.preset("also_bought", store=10, max_interactions=limit))
                db.refresh("m")
                ndcg = compute_ranking_metrics(db.recommend(model="m"), relevant_items, 10)["ndcg"]
                work_fraction = (history_lengths.clip(upper=limit) ** 2).sum() / (history_lengths**2).sum()
                cells.append(f"{ndcg:.4f} ({work_fraction:.0%})")
        print_row(name, *cells)


def _measure_surprise_rmses(ratings, seed):
    """Return the test RMSE of BaselineOnly, KNNBaseline and SVD."""
    train, test = split_randomly(ratings, seed)
    scale = (ratings.rating.min(), ratings.rating.max())
    algorithms = [
        surprise.BaselineOnly(verbose=False),
        surprise.KNNBaseline(sim_options={"name": "pearson_baseline", "user_based": False}, verbose=False),
        surprise.SVD(random_state=0),
    ]
    return [compute_rmse(predict_with_surprise(algorithm, train, test, scale), test) for algorithm in algorithms]


def benchmark_stars(directory):
    peer_names = ("BaselineOnly", "KNNBaseline", "SVD")
    stars_names = ("`stars`, on the same split", "`stars`, the mean of five")
    print_header("RMSE on seeded 80/20 splits", "Set", *peer_names, *stars_names)
    for name in ("ml-100k", "ml-1m", "ml-latest-small", "movietweetings"):
        ratings = data.read_dataset(name)
        rmse_by_seed = {seed: measure_stars_rmse(ratings, seed) for seed in range(5)}
        rmses = [*_measure_surprise_rmses(ratings, seed=0), rmse_by_seed[0], statistics.fmean(rmse_by_seed.values())]
        print_row(name, *(f"{rmse:.4f}" for rmse in rmses))
