"""The default models `again`, `together` and `trending`, and `new_items`, each against a baseline for its task.

The splits, the metrics and the baselines are independent of cfsql's evaluation.
"""

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer

import cfsql
from benchmarks import data, temporal
from benchmarks.data import PAIR_COLUMNS
from benchmarks.harness import print_header, print_row
from benchmarks.temporal import TemporalSplit, compute_ndcg, drop_guests, rank_by_popularity, split_by_time
from tests.helpers.ranking_metrics import compute_ranking_metrics
from tests.helpers.rating_accuracy import drop_null_columns


def _build_default_model(train_rows, model_name):
    db = cfsql.connect()
    db.load_ratings(drop_null_columns(train_rows))
    db.refresh(model_name)
    return db


def _rank_by_count(counts, popular_items, user_ids, excluded_item_by_user=None):
    """Return a top 10 for `user_ids` from `user_id, item_id, count`. `popular_items` breaks ties and backfills."""
    popularity_ranks = pd.Series(range(len(popular_items)), popular_items, name="popularity_rank")
    # Eleven items, because one may be excluded.
    backfill = pd.MultiIndex.from_product([user_ids, popular_items[:11]], names=PAIR_COLUMNS).to_frame(index=False)
    candidates = pd.concat([counts[counts.user_id.isin(user_ids)], backfill.assign(count=0)])
    candidates = candidates.drop_duplicates(PAIR_COLUMNS).join(popularity_ranks, on="item_id")
    if excluded_item_by_user is not None:
        candidates = candidates[candidates.item_id != candidates.user_id.map(excluded_item_by_user)]
    candidates = candidates.sort_values(["user_id", "count", "popularity_rank"], ascending=[True, False, True])
    recommendations = candidates.groupby("user_id").head(10)
    return recommendations.assign(rank=recommendations.groupby("user_id").cumcount() + 1)


def _measure_again(split, metric):
    """Return `metric` at 10 for each customer's most frequent purchases, and for `again`."""
    is_known_customer = split.test_purchases.user_id.isin(split.train_purchases.user_id.dropna())
    relevant_items = split.test_purchases[is_known_customer][PAIR_COLUMNS].drop_duplicates()
    user_ids = relevant_items.user_id.unique()
    order_lines = split.train_purchases.drop_duplicates([*PAIR_COLUMNS, "order_id"])
    counts = order_lines.value_counts(PAIR_COLUMNS).reset_index()
    baseline = _rank_by_count(counts, rank_by_popularity(order_lines), user_ids)
    with _build_default_model(split.train_rows, "again") as db:
        recommendations = db.recommend(user_ids, model="again")
    baseline_metrics = compute_ranking_metrics(baseline, relevant_items, 10)
    model_metrics = compute_ranking_metrics(recommendations, relevant_items, 10)
    return baseline_metrics[metric], model_metrics[metric]


def split_last_ta_feng_orders():
    rows = pd.read_csv(data.get_public_path("ta-feng")).set_axis([*PAIR_COLUMNS, "order_id", "rated_at"], axis=1)
    last_times = rows.groupby("user_id").rated_at.transform("max")
    train = rows[rows.rated_at < last_times]
    return TemporalSplit(train_rows=train, train_purchases=train, test_purchases=rows[rows.rated_at == last_times])


def _measure_together(split):
    """Return NDCG@10 for co-occurrence counts, and for `together`.

    Each test order of two or more items is a query: one random item is the cart, and the others are relevant.
    """
    train_lines = split.train_purchases[["order_id", "item_id"]].drop_duplicates()
    test_lines = split.test_purchases[["order_id", "item_id"]].drop_duplicates()
    test_lines = test_lines[test_lines.duplicated("order_id", keep=False)].sample(frac=1, random_state=0)
    test_lines = test_lines.rename(columns={"order_id": "user_id"})  # the metrics are averaged over user_id
    carts = test_lines.drop_duplicates("user_id").rename(columns={"item_id": "cart_item"})
    relevant_items = test_lines[test_lines.duplicated("user_id")]

    cart_lines = train_lines[train_lines.item_id.isin(carts.cart_item)].rename(columns={"item_id": "cart_item"})
    pair_counts = cart_lines.merge(train_lines, on="order_id").value_counts(["cart_item", "item_id"])
    counts = carts.merge(pair_counts.groupby("cart_item").head(100).reset_index())[[*PAIR_COLUMNS, "count"]]
    cart_item_by_order = carts.set_index("user_id").cart_item
    baseline = _rank_by_count(counts, rank_by_popularity(train_lines), cart_item_by_order.index, cart_item_by_order)

    with _build_default_model(split.train_rows, "together") as db:
        lists = [
            db.recommend_for([item_id], model="together").assign(cart_item=item_id)
            for item_id in carts.cart_item.unique()
        ]
    recommendations = carts.merge(pd.concat(lists))
    return compute_ndcg(baseline, relevant_items), compute_ndcg(recommendations, relevant_items)


def _measure_trending(name, train_fraction):
    """Return NDCG@10 on new users for the popularity window that is best on the test rows, and for `trending`."""
    split = split_by_time(name, train_fraction)
    train = drop_guests(split.train_purchases)
    test = drop_guests(split.test_purchases)
    new_user_rows = test[~test.user_id.isin(train.user_id)]
    relevant_items = data.filter_relevant(new_user_rows, name)[PAIR_COLUMNS].drop_duplicates()
    users = relevant_items[["user_id"]].drop_duplicates()

    def measure_ndcg(ranked_items):
        top_items = pd.DataFrame({"item_id": ranked_items[:10], "rank": range(1, 11)})
        return compute_ndcg(users.merge(top_items, how="cross"), relevant_items)

    baseline_ndcg = max(
        measure_ndcg(rank_by_popularity(temporal.select_latest_pairs(train, window)))
        for window in temporal.POPULARITY_WINDOWS
    )
    with _build_default_model(split.train_rows, "trending") as db:
        return baseline_ndcg, measure_ndcg(db.recommend_for([], model="trending").item_id.tolist())


def _measure_new_items():
    """Return NDCG@10 among items with no training rows: for a random order, for TF-IDF, and for `top`."""
    rows = temporal.read_history("beauty")
    catalog = pd.read_csv(data.get_catalog_path("beauty"))
    cold_start_items = catalog.item_id.sample(frac=0.1, random_state=0).to_numpy()
    is_cold_start = rows.item_id.isin(cold_start_items)
    train = rows[~is_cold_start]
    relevant_items = rows[is_cold_start & rows.user_id.isin(train.user_id)][PAIR_COLUMNS]
    user_ids = relevant_items.user_id.unique()

    def measure_ndcg(score_matrix):
        columns = {
            "user_id": user_ids.repeat(10),
            "item_id": cold_start_items[np.argsort(-score_matrix, axis=1)[:, :10]].ravel(),
            "rank": np.tile(range(1, 11), len(user_ids)),
        }
        return compute_ndcg(pd.DataFrame(columns), relevant_items)

    generator = np.random.default_rng(0)
    random_ndcg = np.mean([measure_ndcg(generator.random((len(user_ids), len(cold_start_items)))) for _ in range(10)])

    item_vectors = TfidfVectorizer().fit_transform(catalog.tags)
    get_row_indices = pd.Index(catalog.item_id).get_indexer
    seen_items = train.groupby("user_id").item_id.agg(list)
    user_vectors = [item_vectors[get_row_indices(seen_items[user_id])].sum(axis=0).A1 for user_id in user_ids]
    tfidf_ndcg = measure_ndcg(np.vstack(user_vectors) @ item_vectors[get_row_indices(cold_start_items)].T)

    with cfsql.connect() as db:
        db.load_ratings(train)
        db.load_items(catalog)
        db.define("top", cfsql.Model.preset("top", new_items=10))
        db.refresh("top")
        return random_ndcg, tfidf_ndcg, compute_ndcg(db.recommend(user_ids), relevant_items)


def _print_comparison(model_name, workload, baseline_name, values):
    baseline_value, model_value = values
    value_cells = (f"{baseline_value:.4f}", f"{model_value:.4f}", f"{model_value / baseline_value:.2f}x")
    print_row(f"`{model_name}`", workload, baseline_name, *value_cells)


def benchmark_task_models(directory):
    print_header("Each shelf on its own job", "Model", "Work", "Rival", "Rival's", "cfsql's", "Ratio")
    for fraction in temporal.TRAIN_FRACTIONS:
        values = _measure_again(split_by_time("online-retail", fraction), "ndcg")
        _print_comparison("again", f"online-retail, cut at {fraction:.0%}", "Own most-bought", values)
    values = _measure_again(split_last_ta_feng_orders(), "recall")
    _print_comparison("again", "ta-feng, last order, recall@10", "Own most-bought", values)
    for fraction in temporal.TRAIN_FRACTIONS:
        values = _measure_together(split_by_time("online-retail", fraction))
        _print_comparison("together", f"online-retail, cut at {fraction:.0%}", "Plain counts", values)
    for name in ("online-retail", "ml-100k", "movietweetings", "beauty", "yoochoose"):
        _print_comparison("trending", f"{name}, cut at 90%", "Best window", _measure_trending(name, 0.9))
    random_ndcg, tfidf_ndcg, top_ndcg = _measure_new_items()
    _print_comparison("new_items", "beauty", "A random order", (random_ndcg, top_ndcg))
    _print_comparison("new_items", "beauty", "Plain TF-IDF", (tfidf_ndcg, top_ndcg))


def benchmark_groceries(directory):
    name = "complete-journey"
    print_header("Long histories: Complete Journey", "Model", "Work", "Rival", "Rival's", "cfsql's", "Ratio")
    split = split_by_time(name, 0.9)
    _print_comparison("again", "Cut at 90%", "Own most-bought", _measure_again(split, "ndcg"))
    relevant_items = temporal.select_new_relevant_pairs(split, name)
    popularity_ndcg, peer_ndcg = temporal.measure_peers(split.train_purchases, relevant_items)
    top_ndcg, seconds, _ = temporal.measure_top(
        name, split.train_rows, relevant_items, path=directory / f"top-{name}.duckdb"
    )
    _print_comparison("top", "Cut at 90%", "Best-sellers", (popularity_ndcg, top_ndcg))
    _print_comparison("top", f"The same; first refresh {seconds:.0f} s", "Best peer", (peer_ndcg, top_ndcg))
