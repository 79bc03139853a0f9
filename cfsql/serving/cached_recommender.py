"""The cache's scorer: one row of the product that the kernel computes for all users, with every term from SQL."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import PURCHASE, get_relative_weights
from cfsql.config.spec import ModelSpec, reads_clock
from cfsql.dialects.numpy import to_numpy
from cfsql.expressions import MIN_NONZERO, Expr
from cfsql.ids import parse_ids
from cfsql.queries import ranking
from cfsql.queries.coefficients import select_score_coefficients
from cfsql.queries.event_sums import get_repeat_strength
from cfsql.queries.interactions import select_rejected
from cfsql.queries.item_values import select_numbered_values
from cfsql.queries.scoring import Scores
from cfsql.queries.timestamps import get_sort_time
from cfsql.queries.user_batch import select_known_items
from cfsql.schema import CATALOG, PAIR_COLUMNS
from cfsql.serving.cached_rows import CachedIds, CachedModel, CachedRows, build_frame, take_as_sql, take_details
from cfsql.serving.catalog_columns import fetch_item_details
from cfsql.serving.options import ITEM_LIST_OPTIONS, RecommendOptions
from cfsql.serving.planner import RecommendRequest
from cfsql.sparse.matrix import Array
from cfsql.sparse.top_k import Coefficients, ItemRows, rank_items, select_top_k
from cfsql.storage.conditions import check_catalog_rules
from cfsql.storage.connection import Connection
from cfsql.training.context import BuildContext
from cfsql.training.id_index import read_positions

# The cached coefficients, one set for each `where` and `boost` that calls have used, may cover this many items.
MAX_CACHED_COEFFICIENTS = 1_000_000
# Lower scores may tie once they are rounded, and SQL's backfill depth then decides their order.
MIN_DISTINCT_SCORE = 1e-4
_NEVER_EXPIRES = 1e18
# A call with any other option goes to SQL.
_SUPPORTED_OPTIONS = {*ITEM_LIST_OPTIONS, "where", "repeats", "because", "boost", "exclude_seen_by", "skip", "columns"}
_get_repeat_strengths = to_numpy(get_repeat_strength(sa.column("count")))


class Support(NamedTuple):
    """The items that support a user's scores, and the weight of each."""

    items: Array
    weights: Array


class CachedRecommender(CachedModel):
    @staticmethod
    def supports_spec(spec: ModelSpec) -> bool:
        needs_sql_ranker = spec.rules.max_per or spec.rules.new_items or spec.rules.allow is not None
        return spec.neighbors.by == "item" and spec.scoring.is_sparse_product and not needs_sql_ranker

    @staticmethod
    def count_edges(context: BuildContext) -> int:
        """Every item's list is padded to the longest, and a padded cell takes half the memory of a row."""
        item = context.neighbor_table.c.item_id
        lengths = sa.select(func.count(item).label("n")).group_by(item).subquery()
        max_length = context.connection.fetch_scalar(sa.select(func.max(lengths.c.n))) or 0
        return int(max_length) * (context.count_ids("item") + context.connection.count_rows(CATALOG)) // 2

    def __init__(self, context: BuildContext, stack: ExitStack) -> None:
        connection = context.connection
        tables = context.tables
        self.spec = context.spec
        self.tables = replace(tables, pairs_name=None)
        scores = context.make_scores()
        ratings = tables.ratings
        known_items = select_known_items(self.spec.neighbors, tables).subquery("known_items")
        self.items = CachedIds(context, stack, "item", known_items.c.item_id, ratings.c.item_id)
        user_tables = [ratings] if tables.dismissed is None else [ratings, tables.dismissed]
        self.users = CachedIds(context, stack, "user", *(table.c.user_id for table in user_tables))
        self.basket_items = self._read_item_set(connection, known_items)
        self.warm_items = self._read_item_set(connection, scores.stats.items)
        self._load_interactions(context, scores)
        self._load_neighbors(connection, scores)
        self._load_output_columns(connection)
        self.get_recency_weights = None
        if self.spec.interactions.reads_times:
            self.get_recency_weights = to_numpy(scores.get_recency_weight(sa.column("age"), sa.column("user")))
        self.purchase_weight = get_relative_weights(self.spec.interactions.events.event_weights).by_type[PURCHASE]
        self.latest_time = connection.fetch_scalar(sa.select(func.max(get_sort_time(ratings.c.rated_at)) / 1e6))
        self.item_values: dict[str, tuple[Array, Array]] = {}
        self.coefficients: dict[object, Coefficients] = {}
        self._get_coefficients(connection, RecommendOptions())

    def _read_item_set(self, connection: Connection, items: sa.FromClause) -> set[int]:
        (positions,) = read_positions(connection, items, [(self.items.index, items.c.item_id)])
        return set(positions.tolist())

    def _load_interactions(self, context: BuildContext, scores: Scores) -> None:
        connection = context.connection
        tables = context.tables

        def read_pairs(rows: sa.FromClause, *values: Expr) -> CachedRows:
            return CachedRows(connection, rows, (self.users, rows.c.user_id), (self.items, rows.c.item_id), values)

        rows = scores.undecayed_ratings.subquery("undecayed_ratings")
        values = [rows.c.normalized_rating, rows.c.age] if scores.has_ages else [rows.c.normalized_rating]
        self.support = CachedRows(connection, rows, (self.users, rows.c.y), (self.items, rows.c.z), values)
        self.seen_items = read_pairs(scores.seen_items)
        rejected = select_rejected(scores.batch.ratings)
        self.rejected_items = None if rejected is None else read_pairs(rejected.subquery("rejected"))
        # Every pair with a stored row. Only SQL can compute what buying one of these again would add.
        self.stored_pairs = self.seen_items
        if (events := tables.events) is not None:
            all_pairs = sa.union(sa.select(*tables.ratings.c[PAIR_COLUMNS]), sa.select(*events.c[PAIR_COLUMNS]))
            self.stored_pairs = read_pairs(all_pairs.subquery())
        self.dismissals = None
        if (dismissed := tables.dismissed) is not None:
            self.dismissals = read_pairs(dismissed, func.coalesce(func.epoch(dismissed.c.until), _NEVER_EXPIRES))

    def _load_neighbors(self, connection: Connection, scores: Scores) -> None:
        """Load the lists as a rectangle, whose rows can be gathered in one step. Padding adds 0 to the first item."""
        edges = scores.neighbor_edges
        rows = CachedRows(connection, edges, (self.items, edges.c.z), (self.items, edges.c.x), [edges.c.similarity])
        lengths = np.diff(rows.indptr) if self.spec.neighbors.has_similarity else np.zeros(len(self.items), int)
        is_filled = np.arange(lengths.max(initial=0)) < lengths[:, None]
        self.neighbors = np.zeros(is_filled.shape, np.int32)
        self.similarities = np.zeros(is_filled.shape)
        if lengths.any():
            self.neighbors[is_filled], self.similarities[is_filled] = rows.arrays

    def _load_output_columns(self, connection: Connection) -> None:
        details = fetch_item_details(connection, self.tables.schema, self.items.index.table.c.id, None, because=True)
        self.details = {name: values.array for name, values in details.columns.items()}
        self.titles = None
        if details.title is not None:
            _, titles = details.title
            self.titles = titles.array
        self.nullable_items = (
            details.ids.astype("Int64").array if self.items.id_type == "integers" else self.items.values
        )
        # The labels of an item without a score, and of one with a score.
        labels = ranking.get_source_label(func.unnest(func.list_value(None, 1)))
        self.source_labels = connection.fetch_frame(sa.select(labels))["source"].array

    def _get_coefficients(self, connection: Connection, options: RecommendOptions) -> Coefficients:
        key = (options.where, options.boost)
        if (coefficients := self.coefficients.get(key)) is not None:
            return coefficients
        options.check_catalog(connection)
        context = BuildContext(connection, self.spec, self.tables)
        rules = context.saved_rules & options.build_catalog_rules(self.tables.schema)
        rows = connection.fetch_arrays(select_score_coefficients(context.make_scores(), rules))
        positions = np.array([self.items.positions[item] for item in rows["item_id"].tolist()], np.int64)
        coefficients = Coefficients.from_columns(positions, rows, len(self.items), self.spec.scoring.has_prior)
        if len(self.coefficients) * len(self.items) > MAX_CACHED_COEFFICIENTS:
            self.coefficients = {}
        self.coefficients[key] = coefficients
        return coefficients

    def _get_item_values(self, connection: Connection, column: str) -> tuple[Array, Array]:
        """Return an item's position and a value's number, for each value that an item has in `column`."""
        if column not in self.item_values:
            check_catalog_rules(connection, None, None, [column])
            rows = connection.fetch_arrays(select_numbered_values(self.tables, column))
            positions = np.array([self.items.positions.get(item, -1) for item in rows["item_id"].tolist()], int)
            self.item_values[column] = (positions[positions >= 0], rows["value"][positions >= 0])
        return self.item_values[column]

    def recommend_items(self, connection: Connection, request: RecommendRequest) -> pd.DataFrame | None:
        """Return the list of one user or basket, or None if the request needs SQL."""
        options = request.options
        user = None
        if request.user is not None:
            options = options.filter_by_user(request.user, self.tables.schema)
            user = self.users.find_position(request.user)
        rules = options.override_spec(self.spec).rules
        if not self._supports_options(options):
            return None
        basket = self._find_all(request.basket, self.basket_items)
        recent = self._find_all(options.recent, self.basket_items)
        allowed = self._find_all(options.allow, self.warm_items)  # any other item may be a cold-start candidate
        if basket is None or recent is None or allowed is None:
            return None
        support = self._get_support(user, basket, recent)
        if support is None:
            return None

        coefficients = self._get_coefficients(connection, options)
        backfill = coefficients.backfill
        is_eligible = coefficients.is_candidate.copy()
        if options.allow is not None:
            is_allowed = np.zeros(len(self.items), bool)
            is_allowed[allowed] = True
            is_eligible &= is_allowed
            backfill = backfill.filter_items(is_allowed)
        excluded = self._get_excluded_items(connection, options, user, rules.repeats, basket + recent)
        is_eligible[excluded] = False

        neighbors = self.neighbors[support.items]
        terms = self.similarities[support.items] * support.weights[:, None]
        sums = np.bincount(neighbors.ravel(), terms.ravel(), len(self.items))
        is_eligible &= sums > 0 if self.spec.scoring.has_prior else sums >= MIN_NONZERO
        all_scores = coefficients.offsets + coefficients.slopes * sums
        skip = options.skip or 0
        supported = is_eligible.nonzero()[0]
        top_items = select_top_k(supported, all_scores[supported], request.n + skip)
        ranked = rank_items(_to_rows(top_items), all_scores[top_items], _to_rows(excluded), backfill, request.n + skip)
        items = ranked.items[skip:]
        is_scored = ranked.score_indices[skip:] >= 0
        if not len(items):  # an empty result has other dtypes
            return None
        if request.reranks and len(items) < len(set(allowed)):  # SQL adds the items that have no rank
            return None
        if (
            self.spec.scoring.has_prior
            and max(all_scores[items[-1]], coefficients.offsets[items[-1]]) < MIN_DISTINCT_SCORE
        ):
            return None

        columns = self._get_user_column(request.user, user, len(items)) | {
            "rank": np.arange(skip + 1, skip + 1 + len(items)),
            "item_id": self.items.values.take(items),
            "score": np.where(is_scored, all_scores[items], np.nan),
            "source": self.source_labels.take(is_scored.astype(int)),
        }
        contributors = None
        if rules.because:
            contributors = np.where(is_scored, _find_top_contributors(support.items, neighbors, terms, items), -1)
        frame = self._add_details(columns, items, contributors, options.columns)
        if request.user is None:
            frame.attrs["unknown_items"] = []
        return frame

    def _supports_options(self, options: RecommendOptions) -> bool:
        if options.names - _SUPPORTED_OPTIONS or not set(options.columns or ()) <= self.details.keys():
            return False
        return not (reads_clock(options.boost) or (isinstance(options.where, str) and reads_clock(options.where)))

    def _find_all(self, raw_ids: Sequence[str] | None, known_positions: set[int]) -> list[int] | None:
        """Return the positions of the items `raw_ids`, or None if one is not among `known_positions`."""
        if not raw_ids:
            return []
        positions = self.items.find_positions(raw_ids)
        return positions if len(positions) == len(raw_ids) and known_positions.issuperset(positions) else None

    def _get_support(self, user: int | None, basket: list[int], recent: list[int]) -> Support | None:
        """Return the support, or None if it needs SQL. A first purchase has the weight 1, and is the latest."""
        items, weights, *age_arrays = self.support.get_row(user)
        if basket and self.spec.scoring.ordered_baskets:
            counts = Counter(reversed(basket))  # whose keys start with the latest item
            items = np.array(list(counts))
            weights = _get_repeat_strengths({".count": np.array(list(counts.values()))})
            ages = np.arange(1.0, len(items) + 1)
        elif basket:
            items = np.unique(basket)
            weights = np.ones(len(items))
            ages = weights
        elif self.spec.interactions.events.counts_orders:  # SQL has already applied the decay over orders
            return None if recent else Support(items, weights)
        else:
            (ages,) = age_arrays or [weights]  # which are not read unless the model has ages
        if recent:
            previous_items = set((items if basket else self.stored_pairs.get_columns(user)).tolist())
            are_first_purchases = len(previous_items.union(recent)) == len(previous_items) + len(recent)
            is_latest = self.latest_time < time.time()
            if not (are_first_purchases and is_latest) or self.purchase_weight != 1:
                return None
            items = np.append(items, recent)
            weights = np.append(weights, np.ones(len(recent)))
            ages = np.append(ages + len(recent), np.arange(len(recent), 0, -1))
        max_history = self.spec.scoring.max_history
        if max_history is not None and len(items) > max_history:
            return None
        if self.get_recency_weights is not None and len(items):
            weights = weights * self.get_recency_weights({".age": ages})
        return Support(items, weights)

    def _get_excluded_items(
        self, connection: Connection, options: RecommendOptions, user: int | None, repeats: bool, new_items: list[int]
    ) -> Array:
        """Return the positions that the list must not contain. `new_items` are those of the basket and `recent`."""
        positions = self.items.find_positions(options.exclude or ())
        if len(positions) < len(options.exclude or ()):
            options.warn_of_unknown_items(connection, self.tables)
        arrays = [np.array(positions, np.int32)]
        seen_items = np.concatenate([self.seen_items.get_columns(user), np.array(new_items, np.int32)])
        if not repeats:
            arrays.append(seen_items)
        elif self.rejected_items is not None:
            arrays.append(self.rejected_items.get_columns(user))
        for column in (*(self.spec.rules.exclude_seen_by or ()), *(options.exclude_seen_by or ())):
            items, values = self._get_item_values(connection, column)
            is_seen = np.isin(items, seen_items)
            arrays.append(items[np.isin(values, values[is_seen]) & ~is_seen])
        if self.dismissals is not None:
            items, expiry_times = self.dismissals.get_row(user)
            arrays.append(items[expiry_times > time.time()])
        return np.concatenate(arrays)

    def _get_user_column(self, raw_id: str | None, user: int | None, row_count: int) -> dict[str, Any]:
        if raw_id is None:
            return {}
        if user is not None:
            return {"user_id": self.users.repeat_id(user, row_count)}
        return {"user_id": pd.Series(parse_ids([raw_id], self.users.id_type) or [raw_id]).array.repeat(row_count)}

    def _add_details(
        self, columns: dict[str, Any], items: Array, contributors: Array | None, catalog_columns: Sequence[str] | None
    ) -> pd.DataFrame:
        if contributors is not None:
            columns["because"] = take_as_sql(self.nullable_items, contributors)
        columns |= take_details(self.details, catalog_columns, items)
        has_title = self.titles is not None and (catalog_columns is None or "title" in catalog_columns)
        if contributors is not None and has_title:
            columns["because_title"] = take_as_sql(self.titles, contributors)
        return build_frame(columns)


def _to_rows(items: Array) -> ItemRows:
    return ItemRows(np.array([len(items)]), items)


def _find_top_contributors(support_items: Array, neighbors: Array, terms: Array, items: Array) -> Array:
    """Return the supporting item with the largest term for each of `items`, or -1. Ties go to the lower id."""
    rows, cells = np.nonzero(np.isin(neighbors, items, kind="table") & (terms != 0))
    contributors = support_items[rows]
    order = np.lexsort((-contributors, terms[rows, cells].astype(np.float32)))
    # The largest term comes last, and so remains in the dict.
    top_contributors = dict(zip(neighbors[rows, cells][order].tolist(), contributors[order].tolist(), strict=True))
    return np.array([top_contributors.get(item, -1) for item in items.tolist()])
