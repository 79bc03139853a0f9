"""The array ranker: `queries/ranking.py` for scores that are already in memory, from the kernel or a reader's cache.

A scorer gives each user's best supported items, and the ranker backfills them with popular items.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cfsql.expressions import DECIMALS
from cfsql.sparse.matrix import Array, get_offsets_in_rows


class ItemRows(NamedTuple):
    """A list of item indices for each user: `counts` has the lengths, and `items` the concatenated lists."""

    counts: Array
    items: Array


class RankedRows(NamedTuple):
    """Each user's list. `score_indices` has each item's index in the scorer's arrays, or -1 for a backfilled item."""

    counts: Array
    items: Array
    score_indices: Array


class Backfill:
    """The candidate `items` from the most popular down, out of `item_count` items.

    With `priors`, which are in the same order, an item is ranked among the scored ones by its prior. Otherwise it
    comes after them all.
    """

    def __init__(self, items: Array, priors: Array | None, item_count: int) -> None:
        self.items = items
        self.priors = priors
        # Ascending sort keys. One that is rounded can rise, and must not reorder the items.
        if priors is None:
            self.keys = np.full(len(items), np.finfo(float).max)
        else:
            self.keys = np.maximum.accumulate(_get_sort_keys(priors))
        self.rank_of_item = np.full(item_count, item_count, np.int32)
        self.rank_of_item[items] = np.arange(len(items))

    def filter_items(self, is_allowed: Array) -> Backfill:
        """Return the backfill of the items for which `is_allowed` is true."""
        mask = is_allowed[self.items]
        return Backfill(self.items[mask], None if self.priors is None else self.priors[mask], len(is_allowed))


def _get_sort_keys(scores: Array) -> Array:
    return np.asarray(-scores.round(DECIMALS))


def select_top_k(indices: Array, scores: Array, k: int) -> Array:
    """Return those `k` of the ascending `indices` that have the highest `scores`. As in SQL, ties go to the lower."""
    if k < len(scores):
        threshold = np.partition(scores, -k)[-k] - 10.0**-DECIMALS
        is_near = scores >= threshold
        indices = indices[is_near]
        scores = scores[is_near]
    return np.asarray(indices[_get_sort_keys(scores).argsort(kind="stable")[:k]])


def rank_items(scored: ItemRows, scores: Array, excluded: ItemRows, backfill: Backfill, n: int) -> RankedRows:
    """Return each user's top `n` among the `scored` items and the `backfill`, without the `excluded` items.

    `scored` has each user's best `n` items that are not excluded, in order, or all if there are fewer.
    """
    score_keys = _get_sort_keys(scores)
    # Only the popular items that sort before a full list's last item can enter that list.
    is_full = scored.counts == n
    depths = np.minimum(len(backfill.items), n + scored.counts + excluded.counts)
    last_keys = score_keys[scored.counts.cumsum()[is_full] - 1]
    depths[is_full] = np.minimum(depths[is_full], backfill.keys.searchsorted(last_keys, side="right"))
    fill = _find_free_ranks(depths, [scored, excluded], backfill, n)
    if not len(fill.items):
        return RankedRows(scored.counts, scored.items, np.arange(len(scores)))

    # An index from len(scores) on stands for a cell of `fill`.
    all_keys = np.concatenate([score_keys, backfill.keys[fill.items]])
    all_items = np.concatenate([scored.items, backfill.items[fill.items].astype(scored.items.dtype)])
    counts = np.minimum(n, scored.counts + fill.counts)
    indices = (scored.counts.cumsum() - scored.counts).repeat(counts) + get_offsets_in_rows(counts)
    has_fill = fill.counts > 0
    indices[has_fill.repeat(counts)] = _merge_rows(scored.counts, fill.counts, all_keys, has_fill, n)
    items = all_items[indices]
    indices[indices >= len(scores)] = -1
    return RankedRows(counts, items, indices)


def _merge_rows(scored_counts: Array, fill_counts: Array, keys: Array, is_selected: Array, n: int) -> Array:
    """Return the indices of each selected row's first `n` cells. `keys` has all scored cells, then the fill."""
    padded_keys = np.append(keys, np.inf)
    scored_indices = _pad_indices(scored_counts, 0, is_selected)
    fill_indices = _pad_indices(fill_counts, scored_counts.sum(), is_selected)
    # The running maximum keeps the scorer's order. The backfill is first, so the stable sort breaks ties as SQL does.
    scored_keys = np.maximum.accumulate(padded_keys[scored_indices], axis=1)
    order = np.hstack([padded_keys[fill_indices], scored_keys]).argsort(axis=1, kind="stable")[:, :n]
    indices = np.hstack([fill_indices, scored_indices])[np.arange(len(order))[:, None], order]
    return np.asarray(indices[indices >= 0])


def _pad_indices(counts: Array, first_index: int, is_selected: Array) -> Array:
    """Return a matrix of the cell indices of each selected row, padded with -1."""
    starts = (first_index + counts.cumsum() - counts)[is_selected, None]
    selected_counts = counts[is_selected, None]
    offsets = np.arange(selected_counts.max())
    return np.where(offsets < selected_counts, starts + offsets, -1)


def _find_free_ranks(depths: Array, taken: Sequence[ItemRows], backfill: Backfill, n: int) -> ItemRows:
    """Return each user's first `n` popularity ranks below their `depths` whose items are not among `taken`."""
    if not depths.any():
        return ItemRows(depths, depths[:0])
    ends = depths.cumsum()
    starts = ends - depths
    is_free = np.ones(ends[-1], bool)
    for rows in taken:
        ranks = backfill.rank_of_item[rows.items]
        is_in_range = ranks < depths.repeat(rows.counts)
        is_free[(starts.repeat(rows.counts) + ranks)[is_in_range]] = False
    free_cells = is_free.nonzero()[0]
    first_cells = free_cells.searchsorted(starts)
    counts = np.minimum(n, free_cells.searchsorted(ends) - first_cells)
    cells = free_cells[first_cells.repeat(counts) + get_offsets_in_rows(counts)]
    return ItemRows(counts, cells - starts.repeat(counts))


def take_scored_values(values: Array, score_indices: Array, missing: float) -> Array:
    """Return the scorer's `values` for each ranked item, and `missing` for a backfilled one."""
    return np.asarray(np.append(values, np.array(missing, values.dtype))[score_indices])


class Coefficients(NamedTuple):
    """A candidate item scores offset + slope * sum. Both are 0 for any other item."""

    slopes: Array
    offsets: Array
    is_candidate: Array
    backfill: Backfill

    @classmethod
    def from_columns(
        cls, positions: Array, columns: Mapping[str, Array], item_count: int, has_prior: bool
    ) -> Coefficients:
        """Read the `columns` of `select_score_coefficients`, whose items have the indices `positions`."""
        slopes = np.zeros(item_count)
        offsets = np.zeros(item_count)
        is_candidate = np.zeros(item_count, bool)
        slopes[positions] = columns["slope"]
        offsets[positions] = columns["offset"]
        is_candidate[positions] = True
        popular_items = positions[np.argsort(columns["popularity"])]
        backfill = Backfill(popular_items, offsets[popular_items] if has_prior else None, item_count)
        return cls(slopes, offsets, is_candidate, backfill)
