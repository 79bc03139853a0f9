"""The nearest neighbours of one user or item, with their current overlap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import ModelSpec, NeighborConfig, ScoringConfig, get_fallback_spec
from cfsql.expressions import (
    ONE,
    Expr,
    IdPredicate,
    Query,
    filter_by_id,
    get_columns_except,
    inline_cte,
    materialized_cte,
    round_sort_key,
    row_number,
    select_labeled,
)
from cfsql.ids import Axis, parse_id_argument
from cfsql.queries.candidates import add_rule_columns, get_cold_start_items
from cfsql.queries.catalog import join_catalog
from cfsql.queries.item_values import has_common_value
from cfsql.queries.neighbor_tables import get_neighbor_table
from cfsql.queries.paging import select_page
from cfsql.queries.ranking import get_source_label
from cfsql.queries.rules import NO_RULES, Rules
from cfsql.queries.similarity import get_compared_rows
from cfsql.schema import ModelTables, SchemaInfo, get_neighbor_columns

# With a `lift`, a neighbour keeps about half its similarity if it has this many more users than the requested item.
POPULARITY_SHRINKAGE = 10


@dataclass(frozen=True)
class NeighborRanker:
    """Ranks neighbour lists under `rules`, which include the model's. Only `skip` applies to lists of users."""

    config: ScoringConfig
    tables: ModelTables
    rules: Rules

    @classmethod
    def for_spec(cls, spec: ModelSpec, tables: ModelTables, call_rules: Rules = NO_RULES) -> NeighborRanker:
        if spec.neighbors.by == "user":
            return cls(spec.scoring, tables, Rules(skip=call_rules.skip))
        rules = Rules.from_config(spec.rules, tables) & call_rules
        if not spec.neighbors.matches_cold_start:
            rules = replace(rules, allowlists=())
        return cls(spec.scoring, tables, rules)

    @property
    def _id_column(self) -> str:
        return self.config.neighbors.id_column

    def _build_id_filter(self, requested_id: Expr) -> IdPredicate:
        stored_id = parse_id_argument(requested_id, self.tables.schema.get_id_type(self.config.by))
        return lambda column: column == stored_id

    def _select_stored_list(self, id_filter: IdPredicate) -> Query:
        return filter_by_id(sa.select(self.tables.get_neighbors(self.config.by)), self._id_column, id_filter)

    def _select_live_list(self, config: NeighborConfig, id_filter: IdPredicate) -> Query:
        pairs = inline_cte(get_neighbor_table(config, self.tables).select_view(), "similar_pairs")
        return filter_by_id(sa.select(pairs), self._id_column, id_filter)

    def select_stored_similar(self, requested_id: Expr, n: Expr | int) -> Query:
        """Select `id, rank, neighbor_id, similarity, overlap` from the stored list, and `source` with `new_items`."""
        config = self.config.neighbors
        id_filter = self._build_id_filter(requested_id)
        top = materialized_cte(self.rank_neighbors(self._select_stored_list(id_filter), n, id_filter), "top_neighbors")
        top_id = sa.select(top.c[config.id_column])
        neighbor_ids = sa.select(top.c.neighbor_id)
        all_ids = sa.union(top_id, neighbor_ids)
        observed = get_compared_rows(config, self.tables, "observed", lambda column: column.in_(all_ids))
        x = observed.c[config.id_column]
        y = observed.c[config.other_column]
        # DuckDB scans for a joined id faster than for a constant one.
        requested_ys = sa.select(y).where(x.in_(top_id)).correlate(None)
        counts = sa.select(x.label("neighbor_id"), func.count().label("overlap")).group_by(x)
        overlaps = inline_cte(counts.where(x.in_(neighbor_ids), y.in_(requested_ys)), "neighbor_overlaps")
        overlap = func.coalesce(overlaps.c.overlap, 0).label("overlap")
        query = sa.select(*top.c[config.id_column, "rank", "neighbor_id", "similarity"], overlap)
        if self.rules.new_items:
            query = query.add_columns(top.c.source)
        return query.outerjoin_from(top, overlaps, overlaps.c.neighbor_id == top.c.neighbor_id)

    def select_live_similar(self, requested_id: Expr, n: Expr | int) -> Query:
        """Select the same columns from the current interactions, with no stored table."""
        pairs = self._select_live_list(self.config.neighbors, self._build_id_filter(requested_id))
        ranker = replace(self, rules=replace(self.rules, allowlists=()))
        return ranker.rank_neighbors(pairs, n, has_overlap=True)

    def select_fallback_similar(self, fallback: NeighborConfig, requested_id: Expr, n: Expr | int) -> Query:
        """Select the same columns for a model that stores no pairs: live by `fallback`, plus cold-start lists."""
        id_filter = self._build_id_filter(requested_id)
        pairs = self._select_live_list(fallback, id_filter)
        if self.config.neighbors.matches_cold_start:
            stored = self._select_stored_list(id_filter).add_columns(sa.literal(0))
            row = sa.union_all(pairs, stored).subquery("both_lists").c
            pair = row[self._id_column, "neighbor_id"]
            similarity = func.max(row.similarity).label("similarity")
            pairs = sa.select(*pair, similarity, func.max(row.overlap).label("overlap")).group_by(*pair)
        return self.rank_neighbors(pairs, n, id_filter, has_overlap=True)

    def rank_neighbors(
        self, pairs: Query, n: Expr | int, id_filter: IdPredicate | None = None, *, has_overlap: bool = False
    ) -> Query:
        """Select `id, rank, neighbor_id, similarity` from `pairs`, then any `overlap`, and `source` with `new_items`.

        The highest similarity comes first, even in a list that was cut by absolute value.
        """
        rules = self.rules
        neighbors = self.config.neighbors
        if neighbors.self_weight:
            pairs = pairs.where(pairs.selected_columns.item_id != pairs.selected_columns.neighbor_id)
        pairs = self._adjust_for_popularity(pairs)
        all_pairs: sa.SelectBase = pairs
        if rules.includes_cold_start:
            all_pairs = self._add_cold_start_items(pairs, id_filter, has_overlap)
        source = all_pairs.subquery("all_neighbors")
        eligible = add_rule_columns(self.tables, rules, sa.select(source), source.c.neighbor_id)
        for column in rules.match_on:
            eligible = eligible.where(has_common_value(self.tables, column, source.c.item_id, source.c.neighbor_id))
        rows = inline_cte(eligible, "eligible_neighbors")
        list_id = rows.c[self._id_column]
        similarity = rows.c.similarity * rows.c.boost if rules.boosts else rows.c.similarity
        order: list[Expr] = [round_sort_key(similarity).desc(), rows.c.neighbor_id]
        if rules.includes_cold_start:
            order.insert(0, rows.c.is_new)
        ranked = sa.select(
            list_id.label("list_id"),
            row_number(*order, partition_by=[list_id]).label("rank"),
            rows.c.neighbor_id.label("item_id"),
            similarity.label("similarity"),
            *get_columns_except(rows, *get_neighbor_columns(neighbors.by)),
        )
        page = select_page(rules, ranked, "list_id", n)
        row = page.selected_columns
        columns = [row.list_id.label(self._id_column), row.rank, row.item_id.label("neighbor_id"), row.similarity]
        if has_overlap:
            columns.append(row.overlap)
        if rules.new_items:
            columns.append(get_source_label(row.similarity, row.is_new))
        return page.with_only_columns(*columns)

    def _adjust_for_popularity(self, pairs: Query) -> Query:
        neighbors = self.config.neighbors
        popularity = self.config.popularity
        stats = self.tables.get_statistics("item", "gain", "discount").alias("neighbor_stats")
        if popularity.lift and neighbors.compares_orders:
            # As in the list of a cart with that one item. The gain includes any discount.
            return _scale_similarities(pairs, stats, stats.c.gain / popularity.lift)
        if popularity.lift and neighbors.stores_pairs and not neighbors.parameters.norm_damping:
            pairs = self._shrink_by_popularity(pairs)
        if popularity.popularity_penalty and neighbors.by == "item":
            return _scale_similarities(pairs, stats, stats.c.discount)
        return pairs

    def _shrink_by_popularity(self, pairs: Query) -> Query:
        """Multiply each similarity by (n_z + 1) / (n_z + n_x + 10), where n counts an item's users.

        In a score, the prior lowers a rare item that shares only one user or one word. These lists have no prior.
        """
        rows = pairs.subquery("unshrunk")
        x_stats = self.tables.get_statistics("item").alias("x_stats")
        z_stats = self.tables.get_statistics("item").alias("z_stats")
        factor = (z_stats.c.n_ratings + ONE) / (z_stats.c.n_ratings + x_stats.c.n_ratings + POPULARITY_SHRINKAGE)
        return (
            select_labeled({**rows.c, "similarity": rows.c.similarity * func.coalesce(factor, ONE)})
            .outerjoin_from(rows, x_stats, x_stats.c.item_id == rows.c.item_id)
            .outerjoin(z_stats, z_stats.c.item_id == rows.c.neighbor_id)
        )

    def _add_cold_start_items(self, pairs: Query, id_filter: IdPredicate | None, has_overlap: bool) -> sa.SelectBase:
        """Add `is_new, is_allowlisted`, and the cold-start items whose stored lists contain the requested item."""
        cold_items = get_cold_start_items(self.config.interactions, self.tables, self.rules)
        stored = self.tables.get_neighbors("item").alias("cold_start_lists")
        reverse = sa.select(
            stored.c.neighbor_id.label("item_id"), stored.c.item_id.label("neighbor_id"), stored.c.similarity
        ).join_from(stored, cold_items, cold_items.c.item_id == stored.c.item_id)
        if has_overlap:
            reverse = reverse.add_columns(sa.literal(0).label("overlap"))
        reverse = reverse.add_columns(sa.true().label("is_new"), cold_items.c.is_allowlisted)
        known = inline_cte(pairs, "known_neighbors")
        if not self.config.neighbors.stores_pairs:
            # An item that has had interactions since the refresh may be in the live list too.
            reverse = reverse.where(stored.c.item_id.not_in(sa.select(known.c.neighbor_id)))
        forward = sa.select(known, sa.false().label("is_new"), sa.false().label("is_allowlisted"))
        return sa.union_all(forward, filter_by_id(reverse, "item_id", id_filter))


def _scale_similarities(pairs: Query, stats: sa.FromClause, factor: Expr) -> Query:
    """Multiply each similarity by `factor`, which reads the neighbour's row of `stats`."""
    rows = pairs.subquery("unscaled")
    query = select_labeled({**rows.c, "similarity": rows.c.similarity * func.coalesce(factor, ONE)})
    return query.outerjoin_from(rows, stats, stats.c.item_id == rows.c.neighbor_id)


def select_similar(spec: ModelSpec, tables: ModelTables, call_rules: Rules, requested_id: Expr, n: Expr | int) -> Query:
    """Select a built model's nearest neighbours of `requested_id`."""
    ranker = NeighborRanker.for_spec(spec, tables, call_rules)
    if spec.neighbors.stores_pairs:
        return ranker.select_stored_similar(requested_id, n)
    return ranker.select_fallback_similar(get_fallback_spec(spec.model).neighbors, requested_id, n)


def join_neighbor_catalog(lists: Query, by: Axis, schema: SchemaInfo, columns: Sequence[str] | None = None) -> Query:
    """Sort neighbour `lists`, and for items, add the catalogue's `columns` (None for all)."""
    rows = inline_cte(lists, "nearest")
    query = sa.select(rows)
    if by == "item":
        query = join_catalog(query, rows.c.neighbor_id, schema, columns)
    return query.order_by(rows.c[f"{by}_id"], rows.c.rank)
