"""One predicted rating from a reader's cache: one cell of a sparse product, finished by the query's own expression."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np
import sqlalchemy as sa

from cfsql.config.spec import ModelSpec
from cfsql.dialects.numpy import to_numpy
from cfsql.expressions import round_sort_key
from cfsql.queries import predictions
from cfsql.queries.similarity import get_neighbor_strength
from cfsql.schema import PAIR_COLUMNS, declare_table
from cfsql.serving.cached_rows import CachedIds, CachedModel, CachedRows, read_float_columns
from cfsql.sparse.matrix import Array
from cfsql.training.context import BuildContext


class CachedPredictor(CachedModel):
    @staticmethod
    def supports_spec(spec: ModelSpec) -> bool:
        return spec.neighbors.by == "item" and spec.neighbors.stores_pairs and spec.neighbors.negatives != "signed"

    def __init__(self, context: BuildContext, stack: ExitStack) -> None:
        connection = context.connection
        self.config = context.spec.scoring
        scores = context.make_scores()
        query = predictions.select_predictions(scores, declare_table("pair", *PAIR_COLUMNS))
        self.compute_prediction = to_numpy(query.selected_columns.prediction)
        item_stats = context.tables.get_statistics("item", *self.config.popularity.score_columns)
        profiles = stack.enter_context(connection.create_temp_table(sa.select(scores.profiles)))
        self.users = CachedIds(context, stack, "user", profiles.c.user_id)
        self.items = CachedIds(context, stack, "item", item_stats.c.item_id)

        edges = scores.neighbor_edges
        ratings = scores.supporting_ratings
        # A cold-start item has a neighbour list, and no statistics.
        rated_items = CachedIds(context, stack, "item", item_stats.c.item_id, edges.c.z)
        self.rated_item_count = len(rated_items)
        self.ratings = CachedRows(
            connection, ratings, (self.users, ratings.c.y), (rated_items, ratings.c.z), [ratings.c.normalized_rating]
        )
        strength = round_sort_key(get_neighbor_strength(self.config.neighbors, edges.c.similarity))
        self.edges = CachedRows(
            connection,
            edges,
            row=(self.items, edges.c.x),
            column=(rated_items, edges.c.z),
            values=[edges.c.similarity],
            order_by=[-strength, edges.c.z],
        )
        global_stats = context.tables.global_stats
        self.user_stats = _qualify_names(scores.profiles.name, read_float_columns(connection, profiles, "user_id"))
        self.item_stats = _qualify_names(
            context.tables.get_name("items"), read_float_columns(connection, item_stats, "item_id")
        )
        global_columns = _qualify_names(global_stats.name, read_float_columns(connection, global_stats, None))
        self.global_stats = {name: value for name, (value,) in global_columns.items()}

    def predict_rating(self, raw_user: str, raw_item: str) -> float | None:
        """Return the prediction, or None if the user or the item is unknown."""
        user = self.users.find_position(raw_user)
        item = self.items.find_position(raw_item)
        if user is None or item is None:
            return None
        rated_items, user_ratings = self.ratings.get_row(user)
        neighbors, all_similarities = self.edges.get_row(item)
        ratings = np.full(self.rated_item_count, np.nan)
        ratings[rated_items] = user_ratings
        neighbor_ratings = ratings[neighbors]
        top_k = np.flatnonzero(~np.isnan(neighbor_ratings))[: self.config.k]
        similarities = all_similarities[top_k]
        columns = {
            "totals.weighted": similarities @ neighbor_ratings[top_k],
            "totals.weight": np.abs(similarities).sum(),
            "totals.neighbors": len(top_k) if len(top_k) >= self.config.min_k else np.nan,
        }
        columns |= {name: values[user] for name, values in self.user_stats.items()}
        columns |= {name: values[item] for name, values in self.item_stats.items()}
        return float(self.compute_prediction(columns | self.global_stats))


def _qualify_names(table_name: str, columns: Mapping[str, Array]) -> dict[str, Array]:
    """Return `columns` under the keys that `to_numpy` looks up."""
    return {f"{table_name}.{name}": values for name, values in columns.items()}
