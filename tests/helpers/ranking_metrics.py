"""Ranking metrics in pandas, independent of cfsql's evaluation."""

import numpy as np


def compute_ranking_metrics(recommendations, relevant_items, n):
    """Return the mean `ndcg`, `precision` and `recall` at `n` over the users in `relevant_items`.

    `recommendations` has `user_id`, `item_id` and `rank`. `relevant_items` has `user_id` and `item_id`.
    """
    relevant_counts = relevant_items.groupby("user_id").size()
    user_ids = relevant_counts.index
    hits = recommendations[recommendations["rank"] <= n].merge(relevant_items, on=["user_id", "item_id"])
    hit_counts = hits.groupby("user_id").size().reindex(user_ids, fill_value=0)
    gains = 1 / np.log2(hits["rank"] + 1)
    dcg = gains.groupby(hits.user_id).sum().reindex(user_ids, fill_value=0)
    ideal_dcg_by_length = np.cumsum(1 / np.log2(np.arange(n) + 2))
    ideal_dcg = ideal_dcg_by_length[np.minimum(relevant_counts, n) - 1]
    return {
        "ndcg": (dcg / ideal_dcg).mean(),
        "precision": (hit_counts / n).mean(),
        "recall": (hit_counts / relevant_counts).mean(),
    }
