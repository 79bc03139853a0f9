"""The array ranker, against a sort of every item."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cfsql.sparse.top_k import Backfill, ItemRows, rank_items, select_top_k

ITEM_COUNT = 9
item_sets = st.sets(st.integers(0, ITEM_COUNT - 1))


def make_rows(lists):
    items = [item for row in lists for item in row]
    return ItemRows(np.array([len(row) for row in lists]), np.array(items, np.uint32))


def sort_all_items(popular_items, priors, scores, excluded):
    """Order as queries/ranking.py does: by score or prior, and on a tie, unscored items first by popularity."""

    def get_sort_key(item):
        if item in scores:
            return -scores[item], 1, item
        return -priors.get(item, -np.inf), 0, popular_items.index(item)

    return sorted(set(popular_items) - excluded, key=get_sort_key)


@settings(max_examples=300)
@given(
    popular_items=st.lists(st.integers(0, ITEM_COUNT - 1), unique=True),
    has_priors=st.booleans(),
    users=st.lists(
        st.tuples(st.dictionaries(st.integers(0, ITEM_COUNT - 1), st.integers(1, 4)), item_sets), min_size=1
    ),
    n=st.integers(1, ITEM_COUNT + 1),
)
def test_rank_items_equals_a_full_sort(popular_items, has_priors, users, n):
    # Priors fall in steps, so that they tie with each other and with scores.
    priors = {item: 5.0 - rank // 2 for rank, item in enumerate(popular_items)} if has_priors else {}
    scored_lists = []
    top_scores = []
    expected_lists = []
    for gains, excluded in users:
        candidates = set(popular_items) - excluded
        scores = {item: priors.get(item, 0.0) + gain for item, gain in gains.items() if item in candidates}
        top_items = sorted(sorted(scores), key=scores.get, reverse=True)[:n]
        scored_lists.append(top_items)
        top_scores += [scores[item] for item in top_items]
        expected_lists.append(sort_all_items(popular_items, priors, scores, excluded)[:n])

    backfill = Backfill(
        np.array(popular_items, int), np.array(list(priors.values())) if has_priors else None, ITEM_COUNT
    )
    scored = make_rows(scored_lists)
    ranked = rank_items(scored, np.array(top_scores), make_rows([excluded for _, excluded in users]), backfill, n)

    expected = make_rows(expected_lists)
    assert ranked.counts.tolist() == expected.counts.tolist()
    assert ranked.items.tolist() == expected.items.tolist()
    is_scored = ranked.score_indices >= 0
    assert is_scored.tolist() == [
        item in top for row, top in zip(expected_lists, scored_lists, strict=True) for item in row
    ]
    assert scored.items[ranked.score_indices[is_scored]].tolist() == ranked.items[is_scored].tolist()


def test_select_top_k_breaks_rounded_ties_by_index():
    scores = np.array([0.5, 0.7, 0.7 + 1e-12, 0.1, 0.7 - 1e-12])
    assert select_top_k(np.array([2, 4, 6, 8, 9]), scores, 2).tolist() == [4, 6]
