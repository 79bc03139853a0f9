"""A refresh of `also_bought` with a peer library. As a script, this takes a store's path and uses similaripy.

It imports neither cfsql nor another benchmark module, because the time of the script's process is measured.
"""

import os
import sys
import warnings

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

MAX_NEIGHBORS = 100
LIST_LENGTH = 10
THREAD_COUNT = os.cpu_count()
# In both libraries an item counts as one of its neighbours.
PEER_NEIGHBOR_COUNT = MAX_NEIGHBORS + 1


def _fit_similaripy(matrix):
    import similaripy

    options = {"verbose": False, "format_output": "csr", "num_threads": THREAD_COUNT}
    similarities = similaripy.cosine(matrix.T, k=PEER_NEIGHBOR_COUNT, **options)
    scores = similaripy.dot_product(matrix, similarities, k=LIST_LENGTH, filter_cols=matrix, **options)
    return similarities.tocoo(), scores.tocoo()


def _fit_implicit(matrix):
    from implicit.nearest_neighbours import CosineRecommender

    model = CosineRecommender(K=PEER_NEIGHBOR_COUNT, num_threads=THREAD_COUNT)
    with warnings.catch_warnings(action="ignore"):
        model.fit(matrix.astype(float), show_progress=False)
    user_count, _ = matrix.shape
    item_indices, scores = model.recommend(np.arange(user_count), matrix.astype(float), N=LIST_LENGTH)
    is_valid = (item_indices >= 0) & (scores > 0)
    user_indices, _ = np.nonzero(is_valid)
    score_matrix = sparse.coo_matrix((scores[is_valid], (user_indices, item_indices[is_valid])), matrix.shape)
    return model.similarity.tocoo(), score_matrix


def _refresh_store(path, fit_peer):
    """Write cf_b_neighbors and cf_b_recommendations. `fit_peer` returns COO matrices of similarities and scores."""
    with duckdb.connect(path, config={"threads": THREAD_COUNT}) as connection:
        connection.execute("SET enable_progress_bar = false")
        ratings = connection.sql("SELECT user_id, item_id FROM cf_ratings").fetchnumpy()
        user_indices, user_ids = pd.factorize(ratings["user_id"])
        item_indices, item_ids = pd.factorize(ratings["item_id"])
        matrix = sparse.csr_matrix((np.ones(len(user_indices), np.float32), (user_indices, item_indices)))
        similarities, scores = fit_peer(matrix)
        neighbor_columns = {
            "item_id": item_ids[similarities.row],
            "neighbor_id": item_ids[similarities.col],
            "similarity": similarities.data,
        }
        score_columns = {"user_id": user_ids[scores.row], "item_id": item_ids[scores.col], "score": scores.data}
        connection.register("neighbors", pa.table(neighbor_columns))
        connection.register("scores", pa.table(score_columns))
        connection.execute(
            "CREATE TABLE cf_b_neighbors AS FROM neighbors WHERE item_id <> neighbor_id AND similarity > 0"
        )
        connection.execute(
            "CREATE TABLE cf_b_recommendations AS "
            "SELECT *, row_number() OVER (PARTITION BY user_id ORDER BY score DESC) AS rank FROM scores WHERE score > 0"
        )


def refresh_with_similaripy(path):
    _refresh_store(path, _fit_similaripy)


def refresh_with_implicit(path):
    _refresh_store(path, _fit_implicit)


if __name__ == "__main__":
    refresh_with_similaripy(sys.argv[1])
