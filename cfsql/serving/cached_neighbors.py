"""One item's or one user's nearest neighbours, from a reader's cache."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from cfsql.config.spec import ModelSpec
from cfsql.expressions import MIN_NONZERO, select_labeled
from cfsql.ids import Axis
from cfsql.queries.similar_ids import NeighborRanker, join_neighbor_catalog
from cfsql.queries.similarity import get_compared_rows, ignores_overlap, select_live_weights
from cfsql.queries.weights import select_factors
from cfsql.schema import PAIR_COLUMNS
from cfsql.serving.cached_rows import CachedIds, CachedModel, CachedRows, build_frame, read_float_columns, take_details
from cfsql.serving.options import RecommendOptions
from cfsql.sparse.matrix import Array
from cfsql.sparse.top_k import select_top_k
from cfsql.training.context import BuildContext
from cfsql.training.limits import MAX_STORED_ROWS


def _build_neighbor_columns(
    ids: CachedIds, axis: Axis, position: int, skip: int, neighbors: Array, similarities: Array, overlaps: Array
) -> dict[str, Any]:
    return {
        f"{axis}_id": ids.repeat_id(position, len(neighbors)),
        "rank": np.arange(skip + 1, skip + 1 + len(neighbors)),
        "neighbor_id": ids.values.take(neighbors),
        "similarity": similarities.copy(),
        "overlap": overlaps,
    }


class CachedItemNeighbors(CachedModel):
    """Each item's list under the model's rules, and each item's users, from which the overlaps are counted."""

    @staticmethod
    def supports_spec(spec: ModelSpec) -> bool:
        return spec.neighbors.by == "item" and spec.neighbors.stores_pairs and not spec.rules.new_items

    def __init__(self, context: BuildContext, stack: ExitStack) -> None:
        connection = context.connection
        stored = context.neighbor_table
        self.items = CachedIds(context, stack, "item", stored.c.item_id, stored.c.neighbor_id)
        ranker = NeighborRanker.for_spec(context.spec, context.tables)
        lists = ranker.rank_neighbors(sa.select(stored), MAX_STORED_ROWS).subquery("all_lists")
        self.lists = CachedRows(
            connection,
            lists,
            row=(self.items, lists.c.item_id),
            column=(self.items, lists.c.neighbor_id),
            values=[lists.c.similarity],
            order_by=[lists.c.rank],
        )
        observed = get_compared_rows(context.spec.neighbors, context.tables, "observed")
        pairs = stack.enter_context(connection.create_temp_table(sa.select(*observed.c[PAIR_COLUMNS])))
        users = CachedIds(context, stack, "user", pairs.c.user_id)
        self.user_count = len(users)
        self.item_users = CachedRows(
            connection, pairs, (self.items, pairs.c.item_id), (users, pairs.c.user_id), order_by=[pairs.c.user_id]
        )
        # DuckDB renames a catalogue column that has a list column's name, so the query has those columns too.
        list_columns = ["item_id", "rank", "neighbor_id", "similarity", "overlap"]
        rows = select_labeled(dict.fromkeys(list_columns, self.items.index.table.c.id))
        details = connection.fetch_frame(join_neighbor_catalog(rows, "item", context.tables.schema))
        self.details = {str(name): values.array for name, values in details.drop(columns=list_columns).items()}

    def find_similar(self, raw_id: str, n: int, options: RecommendOptions) -> pd.DataFrame | None:
        """Return the item's neighbours, or None if the request needs SQL."""
        item = self.items.find_position(raw_id)
        if item is None or options.requires_rescoring or not set(options.columns or ()) <= self.details.keys():
            return None
        skip = options.skip or 0
        all_neighbors, all_similarities = self.lists.get_row(item)
        neighbors = all_neighbors[skip : skip + n]
        has_item = np.zeros(self.user_count, bool)
        has_item[self.item_users.get_columns(item)] = True
        overlaps = [np.count_nonzero(has_item.take(self.item_users.get_columns(other))) for other in neighbors.tolist()]
        columns = _build_neighbor_columns(
            self.items, "item", item, skip, neighbors, all_similarities[skip : skip + n], np.array(overlaps, np.int64)
        )
        return build_frame(columns | take_details(self.details, options.columns, neighbors))


class CachedUserNeighbors(CachedModel):
    """The weights of a live comparison and their transpose. One user's similarities are one row of their product."""

    @staticmethod
    def supports_spec(spec: ModelSpec) -> bool:
        return ignores_overlap(spec.neighbors)

    @staticmethod
    def count_edges(context: BuildContext) -> int:
        return context.connection.count_rows(context.tables.ratings)

    def __init__(self, context: BuildContext, stack: ExitStack) -> None:
        connection = context.connection
        config = context.spec.neighbors
        weights = stack.enter_context(connection.create_temp_table(select_live_weights(config, context.tables)))
        self.users = CachedIds(context, stack, "user", weights.c.x)
        user = (self.users, weights.c.x)
        item = (CachedIds(context, stack, "item", weights.c.y), weights.c.y)
        self.user_items = CachedRows(connection, weights, user, item, [weights.c.w])
        self.item_users = CachedRows(connection, weights, item, user, [weights.c.w])
        self.factors = read_float_columns(connection, select_factors(config, weights).subquery(), "x")

    def find_similar(self, raw_id: str, n: int, options: RecommendOptions) -> pd.DataFrame | None:
        """Return the user's neighbours, or None if the user is unknown."""
        user = self.users.find_position(raw_id)
        if user is None:
            return None
        items, weights = self.user_items.get_row(user)
        user_arrays, weight_arrays = zip(*map(self.item_users.get_row, items.tolist()), strict=True)
        other_users = np.concatenate(user_arrays)
        products = np.concatenate(weight_arrays) * weights.repeat(list(map(len, user_arrays)))
        sums = np.bincount(other_users, products, len(self.users))
        similarities = sums * self.factors["as_x"][user] * self.factors["as_z"]
        similarities[user] = 0
        candidates = np.flatnonzero(similarities >= MIN_NONZERO)
        skip = options.skip or 0
        neighbors = select_top_k(candidates, similarities[candidates], n + skip)[skip:]
        overlaps = np.bincount(other_users, minlength=len(self.users))[neighbors]
        columns = _build_neighbor_columns(self.users, "user", user, skip, neighbors, similarities[neighbors], overlaps)
        return build_frame(columns)
