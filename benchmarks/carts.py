"""`together` on carts of two items, beside plain counts, cosine and lift. The metrics are independent of cfsql's."""

import numpy as np
import pandas as pd
from scipy import sparse

import cfsql
from benchmarks.harness import print_header, print_row
from benchmarks.task_models import split_last_ta_feng_orders
from benchmarks.temporal import split_by_time
from tests.helpers.rating_accuracy import drop_null_columns

CART_SIZE = 2
MAX_CARTS = 5_000
DISCOUNTS = 1 / np.log2(np.arange(2, 12))
# Each baseline sums, over a cart's items j, the shared orders of j and i over n_j^p n_i^p. This is p.
BASELINE_EXPONENTS = {"Plain counts": 0, "Cosine": 0.5, "Lift": 1}


def _list_queries(test_purchases):
    """Return random test orders, each as a cart of random items, and the order's other items."""
    lines = test_purchases[["order_id", "item_id"]].drop_duplicates().sample(frac=1, random_state=0)
    orders = lines.groupby("order_id").item_id.agg(list).sample(frac=1, random_state=0)
    queries = [(items[:CART_SIZE], set(items[CART_SIZE:])) for items in orders if len(items) > CART_SIZE]
    return queries[:MAX_CARTS]


def _recommend_with_baseline(train_lines, carts, exponent):
    """Return a top 10 for each cart. Best-sellers break ties and backfill."""
    item_ids = train_lines.item_id.value_counts().index
    cells = (pd.factorize(train_lines.order_id)[0], item_ids.get_indexer(train_lines.item_id))
    orders = sparse.csr_array((np.ones(len(train_lines)), cells))
    scaled_orders = (orders * orders.sum(axis=0) ** -exponent).tocsr()
    by_item = scaled_orders.T.tocsr()
    lists = []
    for cart in carts:
        indices = [index for index in item_ids.get_indexer(cart) if index >= 0]
        scores = (by_item[indices] @ scaled_orders).sum(axis=0)
        candidates = np.setdiff1d(np.r_[np.flatnonzero(scores), : 10 + CART_SIZE], indices)
        lists.append(item_ids[candidates[np.argsort(-scores[candidates], kind="stable")[:10]]].tolist())
    return lists


def _recommend_with_together(train_rows, carts, path):
    with cfsql.connect(path) as db:
        db.load_ratings(drop_null_columns(train_rows))
        db.refresh("together")
    with cfsql.connect(path, read_only=True) as reader:
        return [reader.recommend_for(cart, model="together").item_id.tolist() for cart in carts]


def _compute_ndcg(lists, queries, get_gain):
    values = []
    for items, (_, relevant_items) in zip(lists, queries, strict=True):
        gains = [get_gain(item) if item in relevant_items else 0 for item in items]
        ideal_gains = sorted(map(get_gain, relevant_items), reverse=True)[:10]
        values.append(gains @ DISCOUNTS[: len(gains)] / (ideal_gains @ DISCOUNTS[: len(ideal_gains)]))
    return np.mean(values)


def print_cart_metrics(name, split, path):
    train_lines = split.train_purchases[["order_id", "item_id"]].drop_duplicates()
    order_counts = train_lines.item_id.value_counts().to_dict()
    min_count = train_lines.item_id.map(order_counts).median() / 4
    queries = _list_queries(split.test_purchases)
    carts = [cart for cart, _ in queries]
    lists_by_model = {
        label: _recommend_with_baseline(train_lines, carts, exponent) for label, exponent in BASELINE_EXPONENTS.items()
    }
    lists_by_model["`together`"] = _recommend_with_together(split.train_rows, carts, path)
    for label, lists in lists_by_model.items():
        ndcg = _compute_ndcg(lists, queries, lambda _: 1)
        ips_ndcg = _compute_ndcg(lists, queries, lambda item: 1 / max(order_counts.get(item, 0), min_count))
        concentration = pd.Series([item for items in lists for item in items[:5]]).value_counts().max() / len(lists)
        print_row(name, label, f"{ndcg:.4f}", f"{ips_ndcg:.4f}", f"{concentration:.0%}")


def benchmark_carts(directory):
    print_header("Carts of two items", "Set", "Model", "NDCG@10", "`ips_ndcg`", "Top 5s with the most-listed item")
    for name in ("complete-journey", "online-retail"):
        print_cart_metrics(name, split_by_time(name, 0.9), directory / f"carts-{name}.duckdb")
    print_cart_metrics("ta-feng", split_last_ta_feng_orders(), directory / "carts-ta-feng.duckdb")
