"""`ModelSpec`: a `Model` resolved into typed parts. Each query builder takes only the part that it needs.

A part's field that has the name of a `Model` setting is a copy of that setting. `docs/models.md` defines them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Literal, TypeVar

from cfsql.config.model import Model
from cfsql.config.presets import PRESETS
from cfsql.config.settings import NON_TUNABLE_SETTINGS
from cfsql.config.similarities import Parameters, Similarity, get_similarity
from cfsql.ids import Axis

Part = TypeVar("Part")
_CLOCK_PATTERN = r"current_(date|time|local)|localtime|\b(now|today|age|random|transaction_timestamp)\"?\s*\("


@dataclass(frozen=True, kw_only=True)
class EventConfig:
    """How a (user, item) pair's events are aggregated. Models with equal configs can share the result."""

    event_weights: Mapping[str, float] | None = None
    counts_orders: bool = False  # whether each pair also gets its purchase frequencies
    dates_by_any_event: bool = False  # whether a view after a purchase makes the pair recent again


@dataclass(frozen=True, kw_only=True)
class InteractionConfig:
    """Which (user, item) pairs a model reads, and the value of each."""

    events: EventConfig
    binary: bool
    needs_ratings: bool
    min_rating: float | Literal["middle"] | None
    likes_only: bool
    graded: bool
    reads_times: bool  # whether a user's timestamps affect their list


@dataclass(frozen=True, kw_only=True)
class BiasConfig:
    baseline_rounds: int
    bias_damping: float | None


@dataclass(frozen=True, kw_only=True)
class StatisticsConfig:
    interactions: InteractionConfig
    biases: BiasConfig | None  # None if no formula reads a bias


@dataclass(frozen=True, kw_only=True)
class PopularityConfig:
    window: float | None
    trend: tuple[float, ...] | None
    lift: float | None
    lift_trend: tuple[float, ...] | None
    min_rise: float | None
    popularity_penalty: float | None
    by_order: bool

    @property
    def score_columns(self) -> tuple[str, ...]:
        """The optional columns of the items' statistics that a score or a similarity is multiplied by."""
        columns: tuple[str, ...] = ("prior", "gain") if self.lift else ()
        return (*columns, "discount") if self.popularity_penalty else columns


@dataclass(frozen=True, kw_only=True)
class NeighborConfig:
    """Everything that the neighbour table depends on, so equal configs give equal tables."""

    table_kind: str  # a key of `queries.neighbor_tables.NEIGHBOR_TABLES`
    statistics: StatisticsConfig
    by: Axis
    similarity: Similarity
    parameters: Parameters
    weighs_events: bool  # whether a pair's weight is scaled by the strength of its events
    skip_bulk_users: bool
    max_interactions: int | None
    order_life: float | None
    min_support: int
    shrinkage: float
    negatives: str
    keep: int | None
    next_weight: float
    words_weight: float
    self_weight: float
    two_hop_weight: float
    reads_sessions: bool  # whether any sessions count as users too
    matches_cold_start: bool  # whether items with no interactions get neighbours from their text

    @property
    def interactions(self) -> InteractionConfig:
        return self.statistics.interactions

    def without_components(self) -> NeighborConfig:
        """Return the config of the base similarity alone."""
        return replace(self, next_weight=0, words_weight=0, self_weight=0, two_hop_weight=0)

    @property
    def other_axis(self) -> Axis:
        """The axis that is summed over when two ids of `by` are compared."""
        return "item" if self.by == "user" else "user"

    @property
    def id_column(self) -> str:
        return f"{self.by}_id"

    @property
    def other_column(self) -> str:
        return f"{self.other_axis}_id"

    @property
    def has_similarity(self) -> bool:
        return self.table_kind != "none"

    @property
    def stores_pairs(self) -> bool:
        """Whether the table relates different ids to each other."""
        return self.has_similarity and not self.similarity.counts_orders

    @property
    def compares_orders(self) -> bool:
        return self.table_kind == "orders"

    @property
    def reads_orders(self) -> bool:
        return self.compares_orders or self.similarity.counts_orders


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    """How neighbours' ratings are combined into a score."""

    statistics: StatisticsConfig
    neighbors: NeighborConfig
    popularity: PopularityConfig
    k: int | None
    min_k: int
    normalize: str
    aggregate: str
    damping: float
    recency: float
    fading: tuple[float, ...] | None
    due: tuple[float, ...] | None
    ordered_baskets: bool
    max_history: int | None
    fallback: str
    clip: bool

    @property
    def interactions(self) -> InteractionConfig:
        return self.statistics.interactions

    @property
    def by(self) -> Axis:
        return self.neighbors.by

    @property
    def has_prior(self) -> bool:
        """Whether a score is an item's popularity prior plus a gain times the neighbours' sum."""
        return self.popularity.lift is not None

    @property
    def is_plain_sum(self) -> bool:
        """Whether the scores are the product of the user-item matrix and the neighbour table."""
        is_unrestricted = self.k is None and self.min_k == 1
        return self._is_raw_sum and is_unrestricted and self.neighbors.has_similarity

    @property
    def is_sparse_product(self) -> bool:
        """Whether `is_plain_sum` holds, or the model ranks items by popularity alone, for which that product is 0."""
        if self.neighbors.has_similarity:
            return self.is_plain_sum
        return self._is_raw_sum and self.by == "item"

    @property
    def _is_raw_sum(self) -> bool:
        return self.aggregate == "sum" and self.normalize == "none"


@dataclass(frozen=True, kw_only=True)
class RankingRules:
    """The rules that are saved with a model. `queries.rules.Rules.from_config` turns them into SQL."""

    store: int
    allow: tuple[str, ...] | None
    exclude: tuple[str, ...] | None
    where: str | None
    repeats: bool
    because: bool
    max_per: Mapping[str, int] | None
    boost: str | None
    new_items: int
    exclude_seen_by: tuple[str, ...] | None
    match_on: tuple[str, ...] | None
    min_rise: float | None

    @property
    def depends_on_clock(self) -> bool:
        return reads_clock(self.where) or reads_clock(self.boost)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The parts of `model`. `task` is its `shelf`."""

    model: Model
    task: str
    statistics: StatisticsConfig
    popularity: PopularityConfig
    neighbors: NeighborConfig
    scoring: ScoringConfig
    rules: RankingRules

    @property
    def interactions(self) -> InteractionConfig:
        return self.statistics.interactions


def reads_clock(sql: str | None) -> bool:
    """Return whether a user's SQL expression may change its value while the file does not change."""
    return sql is not None and re.search(_CLOCK_PATTERN, sql, re.IGNORECASE) is not None


def _build_part(part_type: type[Part], model: Model, **derived_values: Any) -> Part:
    """Build a part from `derived_values`, and copy its other fields from the settings of the same names."""
    names = [field.name for field in fields(part_type) if field.name not in derived_values]  # type: ignore[arg-type]
    return part_type(**{name: getattr(model, name) for name in names}, **derived_values)


@lru_cache(maxsize=512)
def resolve_model(model: Model) -> ModelSpec:
    similarity = get_similarity(model.similarity)
    interactions = _build_part(
        InteractionConfig,
        model,
        events=EventConfig(
            event_weights=model.event_weights,
            counts_orders=similarity.counts_orders,
            dates_by_any_event=model.shelf == "next",
        ),
        reads_times=bool(model.recency or model.fading or model.max_history),
    )
    reads_biases = model.normalize == "baseline" or similarity.reads_biases
    statistics = StatisticsConfig(
        interactions=interactions, biases=_build_part(BiasConfig, model) if reads_biases else None
    )
    popularity = _build_part(PopularityConfig, model)
    neighbors = _resolve_neighbors(model, similarity, statistics)
    return ModelSpec(
        model=model,
        task=model.shelf,
        statistics=statistics,
        popularity=popularity,
        neighbors=neighbors,
        scoring=_build_part(ScoringConfig, model, statistics=statistics, neighbors=neighbors, popularity=popularity),
        rules=_build_part(RankingRules, model),
    )


def _resolve_neighbors(model: Model, similarity: Similarity, statistics: StatisticsConfig) -> NeighborConfig:
    # What only scoring reads is left out, so that changing it does not invalidate the neighbour table.
    interactions = replace(statistics.interactions, reads_times=False)
    if not (model.likes_only or model.graded):
        interactions = replace(interactions, min_rating=None)
    biases = statistics.biases if similarity.reads_biases else None
    uses_cold_start = model.new_items > 0 or not (model.shelf == "trending" or similarity.counts_orders)
    is_item_sum = (model.by, model.aggregate) == ("item", "sum")
    return _build_part(
        NeighborConfig,
        model,
        table_kind="orders" if model.by_order else similarity.table_kind,
        statistics=StatisticsConfig(interactions=interactions, biases=biases),
        similarity=similarity,
        parameters=_build_part(Parameters, model),
        weighs_events=model.aggregate == "sum" and not similarity.has_constant_weight,
        shrinkage=similarity.default_shrinkage if model.shrinkage is None else model.shrinkage,
        matches_cold_start=uses_cold_start and is_item_sum,
        reads_sessions=is_item_sum,
    )


def get_fallback_spec(model: Model) -> ModelSpec:
    """Return what compares ids for a model that stores no pairs, so that `similar_items` still has an answer."""
    user_settings = {name: getattr(model, name) for name in (*NON_TUNABLE_SETTINGS, "by")}
    return resolve_model(Model.with_overrides(PRESETS["also_bought"] | user_settings))


def get_derived_spec(config: NeighborConfig) -> ModelSpec:
    """Return what compares items over derived rows, in which each order or each visitor is a user."""
    base = resolve_model(Model(aggregate="sum", binary=config.interactions.binary))
    neighbors = replace(
        config.without_components(), table_kind="cooccurrence", statistics=base.statistics, order_life=None
    )
    return replace(base, neighbors=neighbors)


def get_text_spec(keep: int | None) -> ModelSpec:
    """Return what compares items by cosine, over rows in which each word is a user."""
    return resolve_model(Model(aggregate="sum", keep=keep))
