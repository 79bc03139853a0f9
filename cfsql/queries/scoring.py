"""Scores from neighbour lists, and their decomposition.

    score(x, y) = o(x, y) + c_x sum_z s(x, z) (r_zy - o(z, y)) / c_z / W

z runs over the k strongest neighbours of x that have a rating for y. With a `lift`, popularity is part of the score:

    score(x, y) = prior(x) + gain(x) sum_z s(x, z) r_zy
"""

from __future__ import annotations

from functools import cached_property

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.settings import DECAY_EXPONENTS
from cfsql.config.spec import ScoringConfig
from cfsql.expressions import (
    DECIMALS,
    ONE,
    ZERO,
    Expr,
    IdPredicate,
    Query,
    filter_by_id,
    get_columns_except,
    inline_cte,
    list_sum,
    materialized_cte,
    round_sort_key,
    row_number,
    safe_divide,
    select_labeled,
    top_k_values,
)
from cfsql.queries.interactions import get_seen_items
from cfsql.queries.orders import get_due_terms, get_recency_decay
from cfsql.queries.popularity import get_trend_score
from cfsql.queries.rating_scale import get_scale_midpoint, is_positive
from cfsql.queries.similarity import get_anonymous_neighbors, get_neighbor_strength
from cfsql.queries.statistics import Statistics, get_all_observations, get_observations, select_axis_stats
from cfsql.queries.timestamps import get_sort_time
from cfsql.queries.user_batch import UserBatch
from cfsql.schema import FREQUENCY_COLUMNS, PAIR_COLUMNS, ModelTables, has_frequencies, has_strength

_CONTRIBUTION_COLUMNS = ("user_id", "item_id", "neighbor_id", "similarity", "rating", "contribution")


class Scores:
    """The CTEs that score a `batch` of users. Each is built once, so that one statement can share it.

    `item_filter` declares that no other item will be scored, which saves reading its neighbours.
    """

    def __init__(
        self, config: ScoringConfig, tables: ModelTables, batch: UserBatch, item_filter: IdPredicate | None = None
    ) -> None:
        self.config = config
        self.tables = tables
        self.batch = batch
        self.item_filter = item_filter
        self.stats = Statistics.from_tables(tables)
        self.observed = get_observations(config.interactions, batch.ratings, self.stats.global_stats, "user_observed")
        self.seen_items = get_seen_items(batch.ratings, self.stats.global_stats)
        # One integer sorts several times faster than two keys.
        self._packs_sort_key = config.k is not None and config.neighbors.similarity.is_bounded and tables.in_duckdb

    @cached_property
    def profiles(self) -> sa.CTE:
        """The statistics of the batch's users, from their current ratings."""
        query = select_axis_stats(
            self.config.statistics, "user", self.observed, self.stats.global_stats, self.stats.items
        )
        if self.batch.user_filter is None:
            return inline_cte(query, "profiles")
        return materialized_cte(query, "profiles")

    @cached_property
    def neighbor_edges(self) -> sa.CTE:
        """`x, z, similarity`. A stored list belongs to the scored user, or to the item that is already rated."""
        config = self.config.neighbors
        stored: sa.FromClause = self.tables.get_neighbors(config.by)
        if config.by == "item":
            query = sa.select(stored.c.neighbor_id.label("x"), stored.c.item_id.label("z"), stored.c.similarity)
            return inline_cte(filter_by_id(query, "x", self.item_filter), "neighbor_edges")
        if self.batch.is_anonymous and config.has_similarity:
            stored = get_anonymous_neighbors(config, self.tables, self.observed, self.profiles)
        query = sa.select(stored.c.user_id.label("x"), stored.c.neighbor_id.label("z"), stored.c.similarity)
        return inline_cte(filter_by_id(query, "x", self.batch.user_filter), "neighbor_edges")

    @cached_property
    def _rated(self) -> sa.CTE:
        """The observations that can support a score: all users' for a user-based model, otherwise the batch's."""
        if self.config.by == "user":
            return get_all_observations(self.config.interactions, self.tables, "neighbor_observed")
        return self.observed

    @property
    def has_ages(self) -> bool:
        """Whether a rating's weight depends on its recency rank. Purchase frequencies are decayed already."""
        return self.config.interactions.reads_times and not has_frequencies(self._rated)

    @cached_property
    def supporting_ratings(self) -> sa.CTE:
        """`z, y, rating, normalized_rating`, where the last is (r_zy - o(z, y)) / c_z times any weights."""
        if not self.has_ages:
            return inline_cte(self.undecayed_ratings, "supporting_ratings")
        aged = self.undecayed_ratings.subquery("aged")
        columns: dict[str, Expr] = {name: column for name, column in aged.c.items() if name != "age"}
        columns["normalized_rating"] = aged.c.normalized_rating * self.get_recency_weight(aged.c.age, aged.c.y)
        return inline_cte(select_labeled(columns), "supporting_ratings")

    @cached_property
    def undecayed_ratings(self) -> Query:
        """`supporting_ratings` before the recency weight, with the recency rank `age` if `has_ages`."""
        config = self.config
        rated = self._rated
        query = self._select_normalized_ratings()
        if config.interactions.min_rating is not None and not config.interactions.likes_only:
            query = query.where(is_positive(config.interactions, rated.c.rating, self.stats.global_stats))
        if config.by == "user":
            query = filter_by_id(query, "y", self.item_filter)
        if not self.has_ages:
            return query
        age = func.rank().over(partition_by=rated.c.user_id, order_by=get_sort_time(rated.c.rated_at).desc())
        query = query.add_columns(age.label("age"))
        if config.max_history is None:
            return query
        by_age = query.subquery("by_age")
        return sa.select(by_age).where(by_age.c.age <= config.max_history)

    def _select_normalized_ratings(self) -> Query:
        config = self.config
        rated = self._rated
        z = rated.c[config.neighbors.id_column]
        y = rated.c[config.neighbors.other_column]
        z_stats = self.stats.get_axis_stats(config.by)
        y_stats = self.stats.items if config.by == "user" else self.profiles
        is_centered = config.normalize not in ("none", "blend")
        source: sa.FromClause = rated
        if is_centered or self._packs_sort_key:
            source = source.join(z_stats, z_stats.c[z.name] == z)
        if config.normalize == "baseline":
            source = source.join(y_stats, self.batch.is_same_user(y_stats.c[y.name], y))
        if config.normalize in ("baseline", "zscore"):
            source = source.join(self.stats.global_stats, sa.true())

        value: Expr = rated.c.value
        if is_centered:
            value = value - self._get_baseline(z_stats, y_stats)
        if config.normalize == "zscore":
            value = func.coalesce(safe_divide(value, self._get_deviation(z_stats)), ZERO)
        if has_frequencies(rated) and config.fading:
            value = value * self._blend_decays([rated.c[column] for column in FREQUENCY_COLUMNS])
        elif has_frequencies(rated):
            value = rated.c.orders
        elif has_strength(rated) and config.aggregate == "sum":
            value = value * rated.c.strength
        if has_frequencies(rated) and config.due:
            value = value * get_trend_score(config.due, get_due_terms(rated, self.tables))
        query = sa.select(z.label("z"), y.label("y"), rated.c.rating, value.label("normalized_rating"))
        if self._packs_sort_key:
            query = query.add_columns(z_stats.c.position)
        return query.select_from(source)

    def get_recency_weight(self, age: Expr, user: Expr) -> Expr:
        """Return the weight of a user's j-th latest item: j^-recency, times the blend of decays in `fading`.

        Rows with equal times have equal weights, and rows with no time are the oldest.
        """
        weight: Expr = ONE
        if self.config.fading:
            weight = self._blend_decays([get_recency_decay(age, exponent, user) for exponent in DECAY_EXPONENTS])
        if self.config.recency:
            weight = weight * func.power(age, -self.config.recency)
        return weight

    def _blend_decays(self, decays: list[Expr]) -> Expr:
        terms = [weight * decay for weight, decay in zip(self.config.fading or (), decays, strict=True) if weight]
        return sum(terms, start=ZERO)

    @property
    def has_unit_support(self) -> bool:
        """Whether `supporting_ratings` are the batch's rows, each with a `normalized_rating` of 1."""
        interactions = self.config.interactions
        is_binary = self.config.by == "item" and interactions.binary and self.config.normalize == "none"
        is_weighted = interactions.reads_times or has_strength(self.observed)
        return is_binary and not is_weighted and interactions.min_rating is None

    def _get_baseline(self, x_stats: sa.FromClause, y_stats: sa.FromClause) -> Expr:
        """Return o(x, y). The bias of an unknown x or y is 0."""
        if self.config.normalize == "none":
            return ZERO
        if self.config.normalize == "baseline":
            mean = self.stats.global_stats.c.mean
            return mean + func.coalesce(x_stats.c.bias, ZERO) + func.coalesce(y_stats.c.bias, ZERO)
        return x_stats.c.mean

    def _get_deviation(self, x_stats: sa.FromClause) -> Expr:
        return func.coalesce(func.nullif(x_stats.c.deviation, 0), self.stats.global_stats.c.deviation)

    def _select_contributions(self, user: Expr, item: Expr, similarity: Expr) -> Query:
        ratings = self.supporting_ratings
        return sa.select(
            user.label("user_id"),
            item.label("item_id"),
            ratings.c.z.label("neighbor_id"),
            similarity.label("similarity"),
            *get_columns_except(ratings, "z", "y"),
        )

    def get_all_contributions(self) -> sa.CTE:
        """Return `user_id, item_id, neighbor_id, similarity, rating, normalized_rating` for every supported item."""
        if self.config.neighbors.negatives == "signed" and self.config.k is not None:
            # A rater with no similarity counts toward k too, and is in no neighbour list.
            users = self.batch.users
            items = self.stats.items
            all_pairs = sa.select(users.c.user_id, items.c.item_id).join_from(users, items, sa.true())
            all_pairs = filter_by_id(all_pairs, "item_id", self.item_filter)
            return self.get_pair_contributions(inline_cte(all_pairs, "all_pairs"), "neighbor_ratings")
        edges = self.neighbor_edges
        ratings = self.supporting_ratings
        if self.config.by == "user":
            query = self._select_contributions(edges.c.x, ratings.c.y, edges.c.similarity)
        else:
            query = self._select_contributions(ratings.c.y, edges.c.x, edges.c.similarity)
        return inline_cte(query.join_from(ratings, edges, edges.c.z == ratings.c.z), "neighbor_ratings")

    def get_pair_contributions(self, pairs: sa.FromClause, name: str) -> sa.CTE:
        """Return the columns of `get_all_contributions` for the distinct `user_id, item_id` in `pairs`."""
        config = self.config.neighbors
        edges = self.neighbor_edges
        ratings = self.supporting_ratings
        x = pairs.c[config.id_column]
        y = pairs.c[config.other_column]
        # The outer join also fixes the join order: ratings first, as a neighbour list can be far longer. DuckDB would
        # make it an inner join, and reorder it, if the filter below read only the edges.
        query = (
            self._select_contributions(pairs.c.user_id, pairs.c.item_id, func.coalesce(edges.c.similarity, ZERO))
            .join_from(pairs, ratings, self.batch.is_same_user(ratings.c.y, y))
            .outerjoin(edges, self.batch.is_same_user(edges.c.x, x) & (edges.c.z == ratings.c.z))
        )
        is_neighbor: Expr
        if config.similarity.counts_orders:
            is_neighbor = ratings.c.z == x
        elif config.self_weight:
            is_neighbor = edges.c.z.is_not_distinct_from(ratings.c.z)
        elif config.negatives == "signed":
            is_neighbor = ratings.c.z.is_distinct_from(x)
        else:
            is_neighbor = func.coalesce(edges.c.z, x).is_distinct_from(x)
        return inline_cte(query.where(is_neighbor), name)

    def _get_sort_keys(self, contributions: sa.FromClause) -> list[Expr]:
        """Return ascending keys that put the strongest neighbour first, with ties to the lower id."""
        strength = get_neighbor_strength(self.config.neighbors, contributions.c.similarity)
        if self._packs_sort_key:
            return [contributions.c.position - sa.cast(strength * float(10**DECIMALS), sa.BigInteger) * 2**31]
        return [-round_sort_key(strength), contributions.c.neighbor_id]

    def sum_contributions(self, contributions: sa.FromClause) -> sa.CTE:
        """Return `user_id, item_id, weighted, weight, neighbors` over the k strongest, where there are `min_k`."""
        config = self.config
        similarity = contributions.c.similarity
        is_signed = config.neighbors.negatives == "signed"

        def sum_top_k(value: Expr) -> Expr:
            if config.k is None:
                return func.sum(value)
            return list_sum(top_k_values(value, config.k, *self._get_sort_keys(contributions)))

        neighbor_count: Expr = func.count()
        if is_signed:
            neighbor_count = sa.cast(sum_top_k(func.abs(func.sign(similarity)) * ONE), sa.BigInteger)
        elif config.k is not None:
            neighbor_count = func.least(neighbor_count, config.k)
        pair = contributions.c[PAIR_COLUMNS]
        query = sa.select(
            *pair,
            sum_top_k(similarity * contributions.c.normalized_rating).label("weighted"),
            sum_top_k(func.abs(similarity)).label("weight"),
            neighbor_count.label("neighbors"),
        ).group_by(*pair)
        if config.min_k > 1 or is_signed:
            query = query.having(neighbor_count >= config.min_k)
        return inline_cte(query, "totals")

    def join_statistics(self, source: sa.FromClause, pairs: sa.FromClause) -> sa.FromClause:
        """Join `source` to the statistics of `pairs` that a score or a fallback reads."""
        return (
            source.outerjoin(self.profiles, self.batch.is_same_user(self.profiles.c.user_id, pairs.c.user_id))
            .outerjoin(self.stats.items, self.stats.items.c.item_id == pairs.c.item_id)
            .join(self.stats.global_stats, sa.true())
        )

    def _join_item_stats(self, rows: sa.FromClause) -> sa.FromClause:
        return rows.join(self.stats.items, self.stats.items.c.item_id == rows.c.item_id)

    @property
    def _x_stats(self) -> sa.FromClause:
        return self.profiles if self.config.by == "user" else self.stats.items

    @property
    def _y_stats(self) -> sa.FromClause:
        return self.stats.items if self.config.by == "user" else self.profiles

    @property
    def offset(self) -> Expr:
        """The part of a score that no neighbour contributes. `normalize="blend"` halves both parts."""
        if self.config.has_prior:
            return self.stats.items.c.prior
        baseline = self._get_baseline(self._x_stats, self._y_stats)
        return baseline / 2 if self.config.normalize == "blend" else baseline

    def scale_contribution(self, weighted: Expr, weight: Expr) -> Expr:
        """Return what `weighted`, a similarity times a normalized rating or a sum of those, adds to a score."""
        config = self.config
        if config.has_prior:
            weighted = self.stats.items.c.gain * weighted
        elif config.popularity.popularity_penalty:
            weighted = self.stats.items.c.discount * weighted
        if config.normalize == "zscore":
            weighted = self._get_deviation(self._x_stats) * weighted
        if config.aggregate == "mean":
            weighted = safe_divide(weighted, weight + config.damping if config.damping else weight)
        return weighted / 2 if config.normalize == "blend" else weighted

    def get_score(self, totals: sa.FromClause) -> Expr:
        contribution = self.scale_contribution(totals.c.weighted, totals.c.weight)
        if self.config.normalize == "none" and not self.config.has_prior:
            return contribution
        return self.offset + contribution

    def get_fallback_score(self, is_known: Expr) -> Expr:
        """Return the score of a pair with no usable neighbour. `is_known` is true if its user and item both are."""
        config = self.config
        if config.aggregate == "sum":
            return func.coalesce(self.offset, ZERO) if config.has_prior else ZERO
        global_mean = self.stats.global_stats.c.mean
        baseline: Expr = global_mean
        if config.normalize != "none":
            baseline = func.coalesce(self._get_baseline(self._x_stats, self._y_stats), global_mean)
        if config.fallback == "offset":
            return baseline
        midpoint = func.coalesce(get_scale_midpoint(self.stats.global_stats), global_mean)
        return midpoint if config.normalize == "none" else sa.case((is_known, midpoint), else_=baseline)

    def select_scores(self) -> Query:
        """Select `user_id, item_id, score` for every item that a neighbour supports, whether seen or not."""
        totals = self.sum_contributions(self.batch.filter_allowed(self.get_all_contributions()))
        query = sa.select(totals.c.user_id, totals.c.item_id, self.get_score(totals).label("score"))
        if self.config.has_prior:
            return query.select_from(self._join_item_stats(totals)).where(totals.c.weighted > 0)
        if self.config.popularity.popularity_penalty:
            return query.select_from(self._join_item_stats(totals))
        if self.config.normalize == "none":
            return query.select_from(totals)
        return query.select_from(self.join_statistics(totals, totals))

    def get_content_contributions(self, cold_start_filter: IdPredicate, name: str) -> sa.CTE:
        """Return `user_id, item_id, neighbor_id, contribution` from each user's items to the cold-start items."""
        ratings = self.supporting_ratings
        stored = self.tables.get_neighbors("item").alias(f"{name}_lists")
        contribution = (stored.c.similarity * ratings.c.normalized_rating).label("contribution")
        query = (
            sa.select(ratings.c.y.label("user_id"), stored.c.item_id, stored.c.neighbor_id, contribution)
            .join_from(ratings, stored, stored.c.neighbor_id == ratings.c.z)
            .where(cold_start_filter(stored.c.item_id))
        )
        return inline_cte(query, name)

    def explain_pairs(self, pairs: sa.FromClause) -> sa.CTE:
        """Return _CONTRIBUTION_COLUMNS for `pairs`. A pair's contributions and its `offset` sum to its score."""
        config = self.config
        rows = self.get_pair_contributions(pairs, "pair_neighbors")
        if config.k is not None:
            rank = row_number(*self._get_sort_keys(rows), partition_by=list(rows.c[PAIR_COLUMNS]))
            ranked = sa.select(rows, rank.label("neighbor_rank")).subquery("ranked_neighbors")
            rows = inline_cte(sa.select(ranked).where(ranked.c.neighbor_rank <= config.k), "top_neighbors")
        pair = list(rows.c[PAIR_COLUMNS])
        similarity = rows.c.similarity
        total_weight = func.sum(func.abs(similarity)).over(partition_by=pair)
        contribution = self.scale_contribution(similarity * rows.c.normalized_rating, total_weight)
        source: sa.FromClause = rows
        if config.popularity.score_columns:
            source = self._join_item_stats(rows)
        elif config.normalize == "zscore":
            source = self.join_statistics(rows, rows)
        query = sa.select(*pair, rows.c.neighbor_id, similarity, rows.c.rating, contribution.label("contribution"))
        query = query.select_from(source).where(similarity != 0)
        if config.min_k > 1:
            counted = query.add_columns(func.count().over(partition_by=pair).label("neighbors")).subquery("counted")
            query = sa.select(*counted.c[_CONTRIBUTION_COLUMNS]).where(counted.c.neighbors >= config.min_k)
        return inline_cte(query, "contributions")
