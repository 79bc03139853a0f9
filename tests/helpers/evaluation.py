"""Data and helpers for the tests of evaluation and tuning."""

import numpy as np
import pandas as pd

import cfsql
from cfsql.evaluation.folds import Dataset
from cfsql.evaluation.splits import Split
from tests.helpers.data import make_ratings, make_seasonal_purchases

# Both have enough users for tuning.
RATINGS = make_ratings(users=260, items=50, density=0.3, integer=True)
PURCHASES, CATALOG = make_seasonal_purchases()
# It leaves about a week of PURCHASES to test on.
CUTOFF = "2024-02-03"


def load_database(ratings, items=None, path=None):
    db = cfsql.connect(path)
    db.load_ratings(ratings)
    if items is not None:
        db.load_items(items)
    return db


def parse_rows(text, columns=("user", "item", "date")):
    """Parse `a x 2015; b y 2024`."""
    return pd.DataFrame([row.split() for row in text.split(";")], columns=list(columns))


def read_folds(db, **split_options):
    """Return the training ratings and the test pairs of each fold."""
    with db._pool.open_reader() as connection:

        def read_sorted(table):
            return connection.fetch_frame(f"FROM {table.name} ORDER BY user_id, item_id")

        data = Dataset.from_store(connection)
        split = Split(**split_options).resolve_kind(connection, data)
        return [
            (read_sorted(fold.train_data.ratings), read_sorted(fold.test_pairs))
            for fold in split.iterate_folds(connection, data)
        ]


def compute_ndcg(lists, test_rows, n=10):
    """Return the mean NDCG@n of `lists` (user_id, rank, item_id) over the users in `test_rows`."""
    relevant = test_rows[["user_id", "item_id"]].drop_duplicates()
    relevant_counts = relevant.groupby("user_id").size()
    hits = lists[lists["rank"] <= n].merge(relevant, on=["user_id", "item_id"])
    dcg = (1 / np.log2(hits["rank"] + 1)).groupby(hits.user_id).sum().reindex(relevant_counts.index, fill_value=0)
    ideal_dcg = np.cumsum(1 / np.log2(np.arange(n) + 2))[np.minimum(relevant_counts, n) - 1]
    return (dcg / ideal_dcg).mean()
