"""Accuracy on a global temporal split. The splits and the metrics are independent of cfsql's evaluation."""

import statistics
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender, TFIDFRecommender
from scipy import sparse
from threadpoolctl import threadpool_limits

import cfsql
from benchmarks import data
from benchmarks.data import PAIR_COLUMNS
from benchmarks.harness import print_header, print_row, time_call
from tests.helpers.ranking_metrics import compute_ranking_metrics
from tests.helpers.rating_accuracy import drop_null_columns

DATASETS = ("ml-100k", "movietweetings", "online-retail", "beauty", "ml-latest-small", "yoochoose")
TRAIN_FRACTIONS = (0.9, 0.8, 0.7)
TEST_FRACTION = 0.1
# The fractions of the latest training rows that a baseline learns from.
POPULARITY_WINDOWS = (0.02, 0.05, 0.1, 0.3, 1)
PEER_WINDOWS = (0.3, 1)
PEER_FACTORIES = (
    partial(CosineRecommender, K=100),
    partial(TFIDFRecommender, K=100),
    partial(BM25Recommender, K=100),
    partial(AlternatingLeastSquares, factors=64, regularization=10, alpha=1, random_state=0),
    partial(AlternatingLeastSquares, factors=64, regularization=10, alpha=10, random_state=0),
)


@dataclass(frozen=True)
class TemporalSplit:
    """`train_rows` has every row up to the cutoff. The purchases omit returns, and include guests' rows."""

    train_rows: pd.DataFrame
    train_purchases: pd.DataFrame
    test_purchases: pd.DataFrame


def read_history(name):
    """Return every row of the data set `name` as cfsql loads it, in time order."""
    with cfsql.connect() as db:
        db.load_ratings(data.get_public_path(name))
        events = db.sql("SELECT * RENAME happened_at AS rated_at FROM cf_events ORDER BY rated_at, user_id, item_id")
        if len(events):
            return events
        return drop_null_columns(db.sql("FROM cf_ratings ORDER BY rated_at, user_id, item_id"))


def drop_guests(rows):
    return rows[rows.user_id.notna()]


def split_by_time(name, train_fraction):
    """Split at the time of `train_fraction` of the customers' purchases. The next TEST_FRACTION is the test set."""
    rows = read_history(name)
    purchases = rows[rows.quantity > 0] if "quantity" in rows else rows
    times = drop_guests(purchases).rated_at

    def get_time_quantile(fraction):
        return times.iloc[min(round(len(times) * fraction), len(times) - 1)]

    cutoff = get_time_quantile(train_fraction)
    test_end = get_time_quantile(train_fraction + TEST_FRACTION)
    return TemporalSplit(
        train_rows=rows[rows.rated_at <= cutoff],
        train_purchases=purchases[purchases.rated_at <= cutoff],
        test_purchases=purchases[purchases.rated_at.between(cutoff, test_end, inclusive="right")],
    )


def select_new_relevant_pairs(split, name):
    """Return the relevant `(user_id, item_id)` test pairs that are not training pairs."""
    test_pairs = data.filter_relevant(drop_guests(split.test_purchases), name)[PAIR_COLUMNS].drop_duplicates()
    train_pairs = drop_guests(split.train_purchases)[PAIR_COLUMNS].drop_duplicates()
    merged = test_pairs.merge(train_pairs, how="left", indicator="origin")
    return merged[merged.origin == "left_only"][PAIR_COLUMNS]


def select_latest_pairs(purchases, fraction):
    return purchases.tail(round(len(purchases) * fraction)).drop_duplicates(PAIR_COLUMNS)


def rank_by_popularity(rows):
    return rows.item_id.value_counts().index.tolist()


def compute_ndcg(recommendations, relevant_items):
    return compute_ranking_metrics(recommendations, relevant_items, 10)["ndcg"]


def _backfill_recommendations(train, user_ids, items_by_user, popular_items):
    """Return each user's top 10: unseen items from `items_by_user`, and then from `popular_items`."""
    seen_items_by_user = train.groupby("user_id").item_id.agg(set)
    rows = []
    for user_id in user_ids:
        seen_items = seen_items_by_user.get(user_id, set())
        candidates = [*items_by_user.get(user_id, ()), *popular_items[: len(seen_items) + 20]]
        unseen_items = [item_id for item_id in dict.fromkeys(candidates) if item_id not in seen_items]
        rows += [(user_id, rank, item_id) for rank, item_id in enumerate(unseen_items[:10], 1)]
    return pd.DataFrame(rows, columns=["user_id", "rank", "item_id"])


def _recommend_with_implicit(create_model, window_rows, train, requested_users):
    """Fit on `window_rows`. Return ranked items for each user, enough for 10 that the user lacks in `train`."""
    user_indices, user_ids = pd.factorize(window_rows.user_id)
    item_indices, item_ids = pd.factorize(window_rows.item_id)
    matrix = sparse.csr_matrix((np.ones(len(window_rows)), (user_indices, item_indices))).sign()
    requested_indices = np.flatnonzero(user_ids.isin(requested_users))
    requested_matrix = matrix[requested_indices]

    known_rows = train[train.user_id.isin(user_ids) & train.item_id.isin(item_ids)]
    seen_counts = known_rows.groupby("user_id").item_id.nunique().reindex(user_ids[requested_indices]).to_numpy()
    seen_before_window = seen_counts - requested_matrix.getnnz(axis=1)
    list_length = min(10 + int(seen_before_window.max()), len(item_ids))
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1, "blas"):
        model = create_model()
        model.fit(matrix, show_progress=False)
        ranked_indices, ranked_scores = model.recommend(requested_indices, requested_matrix, N=list_length)

    items_by_user = {}
    for user_index, indices, scores in zip(requested_indices, ranked_indices, ranked_scores, strict=True):
        items_by_user[user_ids[user_index]] = item_ids[indices[(indices >= 0) & (scores > 0)]]
    return items_by_user


def measure_peers(train, relevant_items):
    """Return NDCG@10 of the best popularity window, and of the best of all fifteen baselines."""
    user_ids = relevant_items.user_id.unique()

    def measure_ndcg(items_by_user, popular_items):
        return compute_ndcg(_backfill_recommendations(train, user_ids, items_by_user, popular_items), relevant_items)

    rankings = [rank_by_popularity(select_latest_pairs(train, window)) for window in POPULARITY_WINDOWS]
    popularity_ndcg, popular_items = max((measure_ndcg({}, ranking), ranking) for ranking in rankings)
    best_ndcg = popularity_ndcg
    for create_model in PEER_FACTORIES:
        for window in PEER_WINDOWS:
            items_by_user = _recommend_with_implicit(create_model, select_latest_pairs(train, window), train, user_ids)
            best_ndcg = max(best_ndcg, measure_ndcg(items_by_user, popular_items))
    return popularity_ndcg, best_ndcg


def measure_top(name, train_rows, relevant_items, model=None, path=None):
    """Return NDCG@10 of `top`, the seconds of its first refresh, and its tuning summary.

    `model` replaces the default definition of `top`, and `path` keeps the store.
    """
    with cfsql.connect(path) as db:
        db.load_ratings(drop_null_columns(train_rows))
        if (catalog_path := data.get_catalog_path(name)) is not None:
            db.load_items(catalog_path)
        if model is not None:
            db.define("top", model)
        seconds, report = time_call(db.refresh, "top")
        ndcg = compute_ndcg(db.recommend(relevant_items.user_id.unique()), relevant_items)
    return ndcg, seconds, report["top"].tuned


def benchmark_temporal_split(directory):
    title = "NDCG@10 after a cut in time"
    print_header(title, "Set", "Cut", "Best-sellers", "Best peer", "`top`", "Ratio", "First refresh")
    for train_fraction in TRAIN_FRACTIONS:
        ratios = []
        for name in DATASETS:
            split = split_by_time(name, train_fraction)
            relevant_items = select_new_relevant_pairs(split, name)
            popularity_ndcg, peer_ndcg = measure_peers(drop_guests(split.train_purchases), relevant_items)
            top_ndcg, seconds, _ = measure_top(name, split.train_rows, relevant_items)
            ratio = top_ndcg / peer_ndcg
            ratios.append(ratio)
            ndcg_cells = [f"{ndcg:.4f}" for ndcg in (popularity_ndcg, peer_ndcg, top_ndcg)]
            print_row(name, f"{train_fraction:.0%}", *ndcg_cells, f"{ratio:.2f}x", f"{seconds:.0f} s")
        mean_ratio = statistics.geometric_mean(ratios[:4])
        print_row("Geometric mean of the first four", f"{train_fraction:.0%}", "", "", "", f"{mean_ratio:.2f}x", "")


def benchmark_last_item(directory):
    print_header("Beauty: each user's last item by position", "NDCG@10", "First refresh", "It says")
    rows = pd.read_csv(data.get_public_path("beauty"))
    rows = rows.drop(columns="timestamp").rename(columns={"position": "rated_at"})
    is_last = rows.rated_at == rows.groupby("user_id").rated_at.transform("max")
    ndcg, seconds, tuning_summary = measure_top("beauty", rows[~is_last], rows[is_last])
    print_row(f"{ndcg:.4f}", f"{seconds:.0f} s", tuning_summary)
