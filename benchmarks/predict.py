"""Fitting on four fifths of MovieLens 1M, from a DataFrame, and predicting the rest.

Peer libraries are imported inside functions, so that they do not count in another implementation's peak memory.
"""

from dataclasses import dataclass
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import cfsql
from benchmarks import data
from benchmarks.data import PAIR_COLUMNS
from benchmarks.harness import THREAD_COUNT, print_header, print_row, run_in_new_process, time_call
from tests.helpers.process_memory import get_peak_memory
from tests.helpers.rating_accuracy import compute_rmse, drop_null_columns

SCALE = (1, 5)
# The largest median difference from a peer's predictions. Surprise differs only in the order of ties, and LensKit
# centres on item means.
SURPRISE_TOLERANCE = 0.001
LENSKIT_TOLERANCE = 0.15


@dataclass(frozen=True, kw_only=True)
class PredictionRun:
    seconds: float
    peak_memory: float
    predictions: np.ndarray
    rmse: float

    def __str__(self):
        return f"{self.seconds:.1f} ({self.peak_memory:,.0f}), {self.rmse:.4f}"


def _run_cfsql(train, test, model):
    with TemporaryDirectory() as directory, cfsql.connect(f"{directory}/m.duckdb", threads=THREAD_COUNT) as db:
        db.load_ratings(train, scale=SCALE)
        db.define("m", model)
        db.refresh("m")
        return db.predict(test[PAIR_COLUMNS], "m").prediction.to_numpy()


def _run_surprise(train, test, model):
    import surprise

    from tests.helpers.surprise_peer import predict_with_surprise

    options = {"name": "pearson", "user_based": model.by == "user"}
    algorithm = surprise.KNNWithMeans(k=model.k, sim_options=options, verbose=False)
    return predict_with_surprise(algorithm, train, test, SCALE)


def train_lenskit_pipeline(train, model, *, predicts_ratings):
    import lenskit
    from lenskit.knn import ItemKNNScorer

    feedback = "explicit" if predicts_ratings else "implicit"
    scorer = ItemKNNScorer(max_nbrs=model.k or 100, save_nbrs=model.keep, feedback=feedback)
    pipeline = lenskit.topn_pipeline(scorer, predicts_ratings=predicts_ratings)
    pipeline.train(lenskit.data.from_interactions_df(train if predicts_ratings else train[PAIR_COLUMNS]))
    return pipeline


def _run_lenskit(train, test, model):
    from lenskit import batch
    from lenskit.data import ItemListCollection

    pairs = ItemListCollection.from_df(test[PAIR_COLUMNS], "user_id")
    pipeline = train_lenskit_pipeline(train, model, predicts_ratings=True)
    predictions = batch.predict(pipeline, pairs, n_jobs=1).to_df()
    return test.merge(predictions[[*PAIR_COLUMNS, "score"]], how="left").score.clip(*SCALE).to_numpy()


def _measure_implementation(fit_and_predict, directory, model):
    train = pd.read_parquet(directory / "train.parquet")
    test = pd.read_parquet(directory / "test.parquet")
    fit_and_predict(train[:60_000], test[:1000], model)  # warms up
    seconds, predictions = time_call(fit_and_predict, train, test, model)
    rmse = compute_rmse(predictions, test)
    return PredictionRun(seconds=seconds, peak_memory=get_peak_memory(), predictions=predictions, rmse=rmse)


def benchmark_predict(directory):
    print_header("Fit and predict: seconds (peak MB), RMSE", "Model", "cfsql", "Peer", "Ratio", "Memory")
    train, test = data.split_per_user(data.read_dataset("ml-1m"))
    drop_null_columns(train).reset_index(drop=True).to_parquet(directory / "train.parquet")
    drop_null_columns(test).reset_index(drop=True).to_parquet(directory / "test.parquet")
    pearson = cfsql.Model.preset("knn_with_means", similarity="pearson")
    for label, model, run_peer, tolerance in (
        ("`knn_with_means`, user; Surprise", pearson, _run_surprise, SURPRISE_TOLERANCE),
        ("`knn_with_means`, item; Surprise", pearson.replace(by="item"), _run_surprise, SURPRISE_TOLERANCE),
        ("`stars`; LensKit", cfsql.Model.preset("stars", auto=False), _run_lenskit, LENSKIT_TOLERANCE),
    ):
        cfsql_run = run_in_new_process(_measure_implementation, _run_cfsql, directory, model)
        peer_run = run_in_new_process(_measure_implementation, run_peer, directory, model)
        assert np.median(np.abs(cfsql_run.predictions - peer_run.predictions)) < tolerance
        speedup = peer_run.seconds / cfsql_run.seconds
        memory_ratio = cfsql_run.peak_memory / peer_run.peak_memory
        print_row(label, cfsql_run, peer_run, f"{speedup:.1f}x", f"{memory_ratio:.0%}")
