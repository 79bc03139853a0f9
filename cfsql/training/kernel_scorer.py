"""Scoring many users with the kernel, which finds each user's top scores as one sparse product.

The array ranker turns those into lists. Lists with cold-start items go to the SQL ranker instead.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import MIN_NONZERO, Expr, Query, in_subquery, is_same_pair, order_by_names, row_number
from cfsql.ids import Axis
from cfsql.queries import ranking
from cfsql.queries.candidates import get_candidate_items
from cfsql.queries.coefficients import select_score_coefficients
from cfsql.queries.item_values import select_seen_value_pairs
from cfsql.queries.paging import select_page
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UserBatchFactory
from cfsql.schema import get_list_columns
from cfsql.sparse import kernel
from cfsql.sparse.matrix import Array, Matrix, SparseBlock, get_offsets_in_rows, make_empty_matrix, take_rows
from cfsql.sparse.product import Product
from cfsql.sparse.top_k import Backfill, Coefficients, ItemRows, RankedRows, rank_items, take_scored_values
from cfsql.training.context import BuildContext
from cfsql.training.id_index import IdIndex, read_coordinates, read_positions, to_arrow
from cfsql.training.sql_scorer import make_list_scores, split_users

BLOCK_CELLS = 4_000_000
# With caps or `exclude_seen_by`, the first attempt ranks this many times the list's length.
# Each retry ranks this many times the last.
OVERFETCH_FACTOR = 4


@dataclass(kw_only=True)
class KernelScorer:
    """`seen_items` and `neighbors` are the user-item matrix and the neighbour table, if they are already loaded."""

    context: BuildContext
    indices: Mapping[Axis, IdIndex]
    make_batch: UserBatchFactory
    rules: Rules
    n: int
    seen_items: Matrix | None = None
    neighbors: Matrix | None = None

    def __post_init__(self) -> None:
        self._connection = self.context.connection
        self._has_cold_start_items = self.context.has_cold_start_items(self.rules)
        # Whether SQL removes some of the ranked items, so that a list may need more of them.
        self._overfetches = bool(self.rules.caps or self.rules.exclude_seen_by)

    def select_lists(self, users: sa.FromClause | None) -> Iterator[Query]:
        """Yield queries that together give the lists of `users`, or of all. Run each before taking the next."""
        if users is None:
            scores = self.context.make_scores()
            rows = np.arange(len(self.indices["user"]), dtype=np.uint32)
        else:
            scores = self.context.make_scores(self.make_batch(users))
            rows = np.sort(self._read_user_rows(users))
        product, backfill = self._read_product(scores)
        depth = self.n + int(self.rules.skip)
        if self._overfetches:
            depth *= OVERFETCH_FACTOR
        threads = self._connection.get_thread_count()
        while len(rows):
            unfinished_rows = [rows[:0]]
            # A row that the product leaves short is backfilled to `depth` cells too.
            for part in np.array_split(rows, math.ceil(len(rows) * min(depth, product.width) / BLOCK_CELLS) or 1):
                for block, _ in replace(product, keep=depth).compute_blocks(part, threads, BLOCK_CELLS):
                    excluded = ItemRows(*take_rows(product.mask, block.rows))
                    ranked = rank_items(ItemRows(block.counts, block.columns), block.values, excluded, backfill, depth)
                    unfinished_rows.append((yield from self._finish_block(scores, block, ranked, depth)))
                    self.context.progress("recommendations", (rows.searchsorted(block.rows[-1]) + 1) / len(rows))
            rows = np.concatenate(unfinished_rows)
            depth *= OVERFETCH_FACTOR

    def _read_user_rows(self, users: sa.FromClause) -> Array:
        (rows,) = read_positions(self._connection, users, [(self.indices["user"], users.c.user_id)])
        return rows

    def _read_user_matrix(self, source: sa.FromClause, user: Expr, item: Expr, value: Expr | None = None) -> Matrix:
        row = (self.indices["user"], user)
        column = (self.indices["item"], item)
        return kernel.build_csr(*read_coordinates(self._connection, source, row, column, value))

    def _read_product(self, scores: Scores) -> tuple[Product, Backfill]:
        """Return the product whose cells are the scores of the items that are not excluded, and the backfill."""
        config = scores.config
        coefficients = self._read_coefficients(scores)
        seen = scores.seen_items
        seen_items = self.seen_items or self._read_user_matrix(seen, seen.c.user_id, seen.c.item_id)
        ratings = scores.supporting_ratings
        if not config.neighbors.has_similarity:
            support = make_empty_matrix(len(self.indices["user"]))
        elif scores.has_unit_support:
            support = seen_items
        elif config.by == "item":
            support = self._read_user_matrix(ratings, ratings.c.y, ratings.c.z, ratings.c.normalized_rating)
        else:
            support = self._read_user_matrix(ratings, ratings.c.z, ratings.c.y, ratings.c.normalized_rating)
        neighbors = self.neighbors or self._read_neighbors(scores)
        product = Product(
            a=support if config.by == "item" else neighbors,
            b=neighbors if config.by == "item" else support,
            mask=self._read_exclusions(scores, seen_items),
            width=len(self.indices["item"]),
            column_scale=coefficients.slopes,
            column_shift=coefficients.offsets if config.has_prior else None,
            floor=MIN_NONZERO,
            ordered=True,
            finds_contributors=self.rules.because,
        )
        return product, coefficients.backfill

    def _read_coefficients(self, scores: Scores) -> Coefficients:
        items = self.indices["item"]
        rows = select_score_coefficients(scores, self.rules).subquery("coefficients")
        names = ("slope", "offset", "popularity")
        positions, *arrays = read_positions(self._connection, rows, [(items, rows.c.item_id)], list(rows.c[names]))
        columns = dict(zip(names, arrays, strict=True))
        return Coefficients.from_columns(positions, columns, len(items), scores.config.has_prior)

    def _read_neighbors(self, scores: Scores) -> Matrix:
        edges = scores.neighbor_edges
        index = self.indices[scores.config.by]
        list_id, neighbor_id = (edges.c.z, edges.c.x) if scores.config.by == "item" else (edges.c.x, edges.c.z)
        cells = read_coordinates(self._connection, edges, (index, list_id), (index, neighbor_id), edges.c.similarity)
        return kernel.build_csr(*cells)

    def _read_exclusions(self, scores: Scores, seen_items: Matrix) -> Matrix:
        queries = ranking.list_excluded_pairs(scores, replace(self.rules, exclude_seen_by=()))
        if not queries:
            return make_empty_matrix(len(self.indices["user"]))
        has_more = (self._connection.has_rows(query.subquery()) for query in scores.batch.excluded_pairs)
        if not self.rules.repeats and not any(has_more):
            return seen_items
        excluded = sa.union_all(*queries).subquery("excluded_pairs")
        return self._read_user_matrix(excluded, excluded.c.user_id, excluded.c.item_id)

    @cached_property
    def _has_zero_boost(self) -> bool:
        """Whether an item can have the score 0, which is no cell of the product but ranks before the backfill."""
        if not self.rules.boosts:
            return False
        items = get_candidate_items(self.context.spec.scoring, self.context.tables, self.rules)
        return self._connection.has_rows(sa.select(items).where(items.c.boost < MIN_NONZERO).subquery())

    def _finish_block(
        self, scores: Scores, block: SparseBlock, ranked: RankedRows, depth: int
    ) -> Generator[Query, None, Array]:
        """Yield the lists that the top `depth` items decide, and return the users who need more items."""
        # A user is covered if `ranked` has the first rows of their list before any caps.
        is_covered = np.full(len(block.rows), self._overfetches or not self._has_cold_start_items)
        if self._has_zero_boost:
            is_covered &= block.counts == depth
        if self._overfetches:
            is_covered &= ranked.counts == depth
        unfinished_rows = block.rows[:0]
        with self._connection.register_arrow(self._to_table(block, ranked, is_covered)) as items:
            if not self._overfetches:
                yield self._select_page(scores, items)
            elif is_covered.any():
                unfinished_rows = yield from self._select_full_lists(scores, block.rows[is_covered], items)
            if not is_covered.all():
                yield from self._rank_in_sql(block.rows[~is_covered], None if self._has_zero_boost else items)
        return unfinished_rows

    def _to_table(self, block: SparseBlock, ranked: RankedRows, is_covered: Array) -> pa.Table:
        columns = {
            "user_id": self.indices["user"].get_ids(np.repeat(block.rows, ranked.counts)),
            "rank": to_arrow(get_offsets_in_rows(ranked.counts) + 1),
            "item_id": self.indices["item"].get_ids(ranked.items),
            "score": to_arrow(take_scored_values(block.values, ranked.score_indices, 0)),
            "is_scored": to_arrow((ranked.score_indices >= 0).view(np.uint8)),
            "is_covered": to_arrow(np.repeat(is_covered, ranked.counts).view(np.uint8)),
        }
        if block.top_contributors is not None:
            contributors = take_scored_values(block.top_contributors, ranked.score_indices, 0)
            columns["because"] = self.indices[self.context.spec.neighbors.by].get_ids(contributors)
        return pa.Table.from_arrays(list(columns.values()), names=list(columns))

    def _select_page(self, scores: Scores, items: sa.FromClause) -> Query:
        """Select the covered users' lists from their ranked `items`, under any caps and `exclude_seen_by`."""
        is_scored = items.c.is_scored == 1
        score = sa.case((is_scored, items.c.score))
        rank: Expr = items.c.rank
        if self.rules.exclude_seen_by:
            rank = row_number(items.c.rank, partition_by=[items.c.user_id]).label("rank")
        columns = [
            items.c.user_id,
            rank,
            items.c.item_id,
            score.label("score"),
            ranking.get_source_label(score),
        ]
        if self.rules.because:
            columns.append(sa.case((is_scored, items.c.because)).label("because"))
        rules = Rules(caps=self.rules.caps, skip=self.rules.skip, list_columns=self.rules.list_columns)
        rows = sa.select(*columns).where(items.c.is_covered == 1)
        for column in self.rules.exclude_seen_by:
            excluded = select_seen_value_pairs(scores, column, repeats=self.rules.repeats, among=items.alias())
            rows = rows.where(~sa.exists().where(is_same_pair(excluded.subquery(), items)))
        rows = rules.add_rule_columns(rows, items.c.item_id, self.context.tables.schema)
        page = select_page(rules, rows, "user_id", self.n)
        return page.with_only_columns(*page.selected_columns[get_list_columns(self.rules.because)])

    def _select_full_lists(self, scores: Scores, rows: Array, items: sa.FromClause) -> Generator[Query, None, Array]:
        """Yield the lists that `items` fill under the rules, and return those of the users `rows` who are left."""
        queries = self._rank_in_sql(rows, items) if self._has_cold_start_items else [self._select_page(scores, items)]
        for query in queries:
            with (
                self._connection.create_temp_table(query) as lists,
                self._connection.create_temp_table(self._select_finished_users(lists, items)) as users,
            ):
                finished_lists = sa.select(lists).where(in_subquery(users, "user_id")(lists.c.user_id))
                yield order_by_names(finished_lists, "user_id", "rank")
                rows = rows[~np.isin(rows, self._read_user_rows(users))]
        return rows

    def _select_finished_users(self, lists: sa.FromClause, items: sa.FromClause) -> Query:
        """Select the users whose list is full, and has only their ranked `items` and cold-start items."""
        is_within_depth = func.bool_and(items.c.item_id.is_not(None) | (lists.c.source == "new"))
        is_full = func.max(lists.c.rank) == self.n + self.rules.skip
        query = sa.select(lists.c.user_id).outerjoin_from(lists, items, is_same_pair(items, lists))
        return query.group_by(lists.c.user_id).having(is_full & is_within_depth)

    def _rank_in_sql(self, rows: Array, items: sa.FromClause | None) -> Iterator[Query]:
        """Yield the SQL ranker's lists of the users `rows`, from the scores in `items`, or else from SQL's."""
        user_table = pa.Table.from_arrays([self.indices["user"].get_ids(rows)], ["user_id"])
        with self._connection.register_arrow(user_table) as users:
            for block, _ in split_users(self.context, users, self.rules, self.n):
                scores = make_list_scores(self.context, self.make_batch(block), self.rules)
                precomputed = None
                if items is not None:
                    is_in_block = in_subquery(block, "user_id")(items.c.user_id)
                    precomputed = sa.select(*items.c["user_id", "item_id", "score"])
                    precomputed = precomputed.where(items.c.is_scored == 1, is_in_block)
                lists = ranking.select_top_items(scores, self.rules, self.n, precomputed)
                yield order_by_names(ranking.add_top_contributor(scores, self.rules, lists), "user_id", "rank")


def select_kernel_lists(
    context: BuildContext, make_batch: UserBatchFactory, users: sa.FromClause, rules: Rules, n: int
) -> Iterator[Query]:
    """Run `KernelScorer` on an item-based model that was built earlier, and may not know every user and item."""
    connection = context.connection
    item_columns = (context.tables.get_statistics("item").c.item_id, context.neighbor_table.c.item_id)
    with ExitStack() as stack:
        indices: dict[Axis, IdIndex] = {
            "user": IdIndex.from_columns(connection, stack, users.c.user_id),
            "item": IdIndex.from_columns(connection, stack, *item_columns),
        }
        scorer = KernelScorer(context=context, indices=indices, make_batch=make_batch, rules=rules, n=n)
        yield from scorer.select_lists(users)
