"""Fitting the weights of a blend to held-out rows.

SQL computes every term: each component's neighbours, each recency decay, and the counts of the trend. Only the weights
that combine them are fitted, and they become settings of a `Model`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import sqlalchemy as sa
from scipy import sparse

from cfsql.config.presets import DEFAULT_TREND
from cfsql.config.settings import DECAY_EXPONENTS, HALF_LIVES
from cfsql.config.spec import ModelSpec, NeighborConfig, resolve_model
from cfsql.evaluation.metric_spec import MIN_KNOWN_USERS
from cfsql.evaluation.shortlists import (
    ContributionReader,
    get_row,
    make_contribution_readers,
    read_csr_matrix,
)
from cfsql.evaluation.softmax import SOLVER_ARRAY_COUNT, TrainingSet, Weights, solve_weights
from cfsql.expressions import ONE, Expr, select_id_indices
from cfsql.queries import blending
from cfsql.queries.orders import get_due_terms
from cfsql.queries.popularity import get_trend_terms, select_item_counts
from cfsql.queries.scoring import Scores
from cfsql.queries.statistics import get_all_observations
from cfsql.queries.user_batch import UserBatchFactory
from cfsql.sparse.matrix import Array
from cfsql.training.context import BuildContext
from cfsql.training.id_index import IdIndex

# The fraction of memory_limit that the neighbours may use.
MEMORY_FRACTION = 0.3
# A shortlist has this many items from each component, and as many by popularity alone.
CANDIDATE_COUNT = 60
# A relevant item with a lower probability would not be in a short list, so it has little effect on the loss.
PROBABILITY_FLOOR = 0.02
# A replay has more components, and one relevant item for each query.
REPLAY_CANDIDATE_COUNT = 25
REPLAY_PROBABILITY_FLOOR = 0.001
# A component with a smaller fraction of the relevant items' scores is left out.
MIN_COMPONENT_SHARE = 0.02
# The initial exponent of an item's total count, where there are no dates.
UNDATED_TREND_EXPONENT = 0.2
# The DCG of a perfect list of ten, for a user with 1, 2, 3... relevant items.
IDEAL_DCG = np.cumsum(1 / np.log2(np.arange(2, 12)))
_COMPONENT_LABELS = {
    blending.TRANSITIONS: "what came next",
    blending.WORDS: "similar words",
    blending.SELF: "the visitor's own items",
    blending.TWO_HOP: "neighbours of neighbours",
}


@dataclass(frozen=True)
class FitResult:
    """The fitted settings, and a phrase that names the signals that they use.

    `half_settings` has, for each half of the queries, the settings that were fitted to the other half alone.
    """

    settings: dict[str, Any]
    half_settings: list[dict[str, Any]]
    signal_summary: str


@dataclass(frozen=True, kw_only=True)
class _Features:
    """The terms that are fitted."""

    decay_count: int  # the number of DECAY_EXPONENTS, from the first
    first_half_life: int  # an index into HALF_LIVES
    initial_trend: Array
    candidate_count: int


@dataclass(frozen=True, kw_only=True)
class _QueryRows:
    """Matrices of queries by items, and each query's half."""

    seen: sparse.csr_array
    relevant: sparse.csr_array
    due_terms: Sequence[sparse.csr_array]
    halves: Array


def fit_model_weights(
    context: BuildContext,
    component_tables: Mapping[str, sa.FromClause],
    targets: sa.FromClause,
    make_batch: UserBatchFactory,
    *,
    has_dates: bool,
    is_ordered: bool,
    replay_trend: Sequence[float] | None = None,
) -> FitResult | None:
    """Return settings for the model of `context`, or None if no row of `targets` is on a shortlist.

    `targets` has `user_id, item_id` and the query's `half`.
    `has_dates` adds the trend's short half-lives to the fit, and `is_ordered` the decay of each user's history.
    A replay keeps `replay_trend` and fits only the lift, because it has no query without a history.
    """
    config = context.spec.neighbors
    initial_trend = list(DEFAULT_TREND) if has_dates else [UNDATED_TREND_EXPONENT]
    if config.similarity.counts_orders:
        initial_trend.append(0)
    first_half_life = 0 if has_dates else len(HALF_LIVES) - 1
    is_replay = replay_trend is not None
    features = _Features(
        decay_count=len(DECAY_EXPONENTS) if is_ordered else 1,
        first_half_life=first_half_life,
        candidate_count=REPLAY_CANDIDATE_COUNT if is_replay else CANDIDATE_COUNT,
        initial_trend=np.array(initial_trend if replay_trend is None else replay_trend[first_half_life:]),
    )
    memory = context.connection.memory
    max_bytes = int(MEMORY_FRACTION * memory.get_limit())
    with memory.reserve_bytes(3 * max_bytes // 2):  # for the neighbours, and for the contributions read from them
        training_set = _read_training_set(context, component_tables, targets, make_batch, features, max_bytes)
        if training_set is None:
            return None
        fits_lift = _count_known_users(training_set) >= MIN_KNOWN_USERS

        def fit_settings(rows: TrainingSet) -> tuple[dict[str, Any], str]:
            if not len(rows.relevance):
                return {}, ""
            weights = solve_weights(
                rows,
                len(component_tables),
                features.initial_trend,
                fixes_trend=is_replay,
                probability_floor=REPLAY_PROBABILITY_FLOOR if is_replay else PROBABILITY_FLOOR,
            )
            shares = _compute_shares(rows, weights, list(component_tables)) if fits_lift else None
            return _to_settings(context.spec, features, weights, shares), _describe_fit(
                config, has_dates, weights, shares
            )

        def fit_other_half(half: int) -> dict[str, Any]:
            half_settings, _ = fit_settings(training_set.filter_users(training_set.user_halves != half))
            return half_settings

        # The two halves take about as long as the whole.
        with ThreadPoolExecutor(min(2, context.connection.get_thread_count())) as executor:
            full_fit = executor.submit(fit_settings, training_set)
            half_settings = list(executor.map(fit_other_half, (0, 1)))
        settings, summary = full_fit.result()
    return FitResult(settings, half_settings, summary)


def _to_settings(
    spec: ModelSpec, features: _Features, weights: Weights, shares: Mapping[str, float] | None
) -> dict[str, Any]:
    """Return `weights` as settings. Without the components' `shares`, only the trend is kept."""
    unused_exponents = [0] * features.first_half_life
    settings: dict[str, Any] = {"trend": (*unused_exponents, *weights.trend)}
    if shares is None:
        return settings
    component_weights = dict(zip(shares, weights.components, strict=True))
    base_weight = component_weights.pop(blending.BASE)
    for component, weight in component_weights.items():
        is_used = shares[component] >= MIN_COMPONENT_SHARE
        settings[f"{component}_weight"] = _round_weight(weight / base_weight) if is_used else 0.0
    settings["lift"] = _round_weight(base_weight * weights.decays.sum())
    settings["lift_trend"] = (*unused_exponents, *weights.lift_trend)
    if features.decay_count > 1 or spec.scoring.fading is None:
        unused_decays = [0] * (len(DECAY_EXPONENTS) - features.decay_count)
        settings["fading"] = (*np.round(weights.decays / weights.decays.sum(), 3), *unused_decays)
    if len(weights.due):
        settings["due"] = tuple(weights.due)
    return settings


def _describe_fit(config: NeighborConfig, has_dates: bool, weights: Weights, shares: Mapping[str, float] | None) -> str:
    popularity_label = "what is selling now" if has_dates else "what sells"
    if shares is not None:
        due_clause = ", and by when each item is due" if weights.due.any() else ""
        return f"leans on {popularity_label}{_describe_lift(config, shares, weights.decays)}{due_clause}"
    if config.has_similarity:
        return f"leans on {_get_label(config, blending.BASE)}, then on {popularity_label}"
    return f"leans on {popularity_label}"


def _round_weight(weight: float) -> float:
    """Round to three significant digits."""
    return float(f"{weight:.3g}")


def _count_known_users(training_set: TrainingSet) -> int:
    """Count the users whose history contributes to any item of their shortlist."""
    has_contribution = training_set.contributions.any(axis=0)
    return int(np.count_nonzero(np.add.reduceat(has_contribution, training_set.user_starts)))


def _compute_shares(training_set: TrainingSet, weights: Weights, components: Sequence[str]) -> dict[str, float]:
    """Return each component's fraction of the lift of the relevant items."""
    contributions = training_set.contributions.reshape(len(components), len(weights.decays), -1)
    lifts = np.einsum("pfn,f,p->pn", contributions, weights.decays, weights.components).clip(0)
    lifts *= np.exp(weights.lift_trend @ training_set.popularity_terms + weights.due @ training_set.due_terms)
    totals = lifts / (1 + lifts.sum(axis=0)) @ training_set.relevance
    grand_total = sum(totals) or 1
    return {component: total / grand_total for component, total in zip(components, totals, strict=True)}


def _get_label(config: NeighborConfig, component: str) -> str:
    if component != blending.BASE:
        return _COMPONENT_LABELS[component]
    if config.compares_orders:
        return "shared orders"
    if config.similarity.counts_orders:
        return "each customer's own orders"
    return "shared buyers"


def _describe_lift(config: NeighborConfig, shares: Mapping[str, float], decays: Array) -> str:
    """Return the clause that lists the components in use, largest share first. It is empty if there are none."""
    used_shares = {_get_label(config, name): share for name, share in shares.items() if share >= MIN_COMPONENT_SHARE}
    if not used_shares:
        return ""
    labels = sorted(used_shares, key=lambda label: (-used_shares[label], label))
    clause = ", lifted by " + " + ".join(f"{label} ({used_shares[label]:.0%})" for label in labels)
    constant_weight = decays[0]
    if decays[1:].sum() > constant_weight:
        unit = "orders" if config.similarity.counts_orders else "items"
        clause += f", mostly from each user's latest {unit}"
    return clause


def _read_training_set(
    context: BuildContext,
    component_tables: Mapping[str, sa.FromClause],
    targets: sa.FromClause,
    make_batch: UserBatchFactory,
    features: _Features,
    max_bytes: int,
) -> TrainingSet | None:
    connection = context.connection
    spec = context.spec
    item_index = IdIndex.from_statistics(connection, context.tables, "item")
    with connection.create_temp_table(select_id_indices("user_id", targets.c.user_id)) as users:
        user_index = IdIndex(connection, users, "user_id")
        batch = make_batch(users)

        def read_pairs(rows: sa.FromClause, value: Expr = ONE) -> sparse.csr_array:
            return read_csr_matrix(connection, rows, (user_index, rows.c.user_id), (item_index, rows.c.item_id), value)

        histories = []
        for fading in np.eye(len(DECAY_EXPONENTS))[: features.decay_count]:
            model = spec.model.replace(fading=tuple(fading), due=None) if spec.neighbors.has_similarity else spec.model
            rows = Scores(resolve_model(model).scoring, context.tables, batch).supporting_ratings
            user = (user_index, rows.c.y)
            item = (item_index, rows.c.z)
            histories.append(read_csr_matrix(connection, rows, user, item, rows.c.normalized_rating))
        relevant = read_pairs(targets)
        halves = sa.select(sa.func.min(targets.c.half).label("half")).group_by(targets.c.user_id)
        user_halves = connection.fetch_arrays(halves.order_by(targets.c.user_id))["half"]
        due_terms = []
        if spec.scoring.due is not None:
            observed = context.make_scores(batch).observed
            due_terms = [read_pairs(observed, term) for term in get_due_terms(observed, context.tables)]
        if spec.rules.repeats:
            seen = sparse.csr_array(relevant.shape)
        else:
            seen = read_pairs(context.make_scores(batch).seen_items)
    popularity_terms = _read_popularity_terms(context, features.first_half_life)
    readers = make_contribution_readers(connection, item_index, list(component_tables.values()), histories, max_bytes)
    queries = _QueryRows(seen=seen, relevant=relevant, due_terms=due_terms, halves=user_halves)
    return _build_training_set(readers, popularity_terms, features, queries, max_bytes)


def _read_popularity_terms(context: BuildContext, first_half_life: int) -> Array:
    """Return a row for each term of the trend, with a column for each item position."""
    spec = context.spec
    items = context.tables.get_statistics("item")
    observations = get_all_observations(spec.interactions, context.tables)
    counts = select_item_counts(spec.popularity, spec.interactions, context.tables, observations).subquery("counts")
    terms = get_trend_terms(spec.interactions, counts)[first_half_life:]
    query = sa.select(*terms).where(counts.c.item_id == items.c.item_id).order_by(items.c.position)
    return np.array(list(context.connection.fetch_arrays(query).values()))


def _build_training_set(
    readers: Sequence[ContributionReader],
    popularity_terms: Array,
    features: _Features,
    queries: _QueryRows,
    max_bytes: int,
) -> TrainingSet | None:
    """Return the shortlists of the users who have a relevant item on theirs. No weights could help the others.

    The last users are also left out, if the training set and the solver's arrays would exceed `max_bytes`.
    """
    seen = queries.seen
    relevant = queries.relevant
    popularity = np.exp(features.initial_trend @ popularity_terms / 2)
    popular_items = np.argsort(-popularity, kind="stable")
    candidates_by_component = [reader.find_candidates(seen, popularity, features.candidate_count) for reader in readers]
    array_count = 2 * (len(readers) * features.decay_count + len(popularity_terms)) + SOLVER_ARRAY_COUNT
    remaining_count = max_bytes // (8 * array_count)
    shortlists: dict[int, Array] = {}
    relevance_by_user = []
    for user, candidates in enumerate(zip(*candidates_by_component, strict=True)):
        seen_items, _ = get_row(seen, user)
        relevant_items, relevant_values = get_row(relevant, user)
        popular_candidates = popular_items[: features.candidate_count + len(seen_items)]
        items = np.setdiff1d(np.concatenate([popular_candidates, *candidates]), seen_items)
        _, hit_indices, relevant_indices = np.intersect1d(
            items, relevant_items, assume_unique=True, return_indices=True
        )
        if len(hit_indices) and remaining_count > 0:
            ideal_dcg = IDEAL_DCG[min(len(relevant_items), len(IDEAL_DCG)) - 1]
            relevance = np.zeros(len(items))
            relevance[hit_indices] = relevant_values[relevant_indices] / ideal_dcg
            shortlists[user] = items
            relevance_by_user.append(relevance)
            remaining_count -= len(items)
    if not shortlists:
        return None
    lengths = np.array([len(items) for items in shortlists.values()])
    users = np.repeat(list(shortlists), lengths)
    items = np.concatenate(list(shortlists.values()))
    return TrainingSet(
        user_starts=lengths.cumsum() - lengths,
        user_halves=queries.halves[list(shortlists)],
        due_terms=np.array([terms[users, items] for terms in queries.due_terms]).reshape(-1, len(items)),
        contributions=np.concatenate([reader.sum_contributions(shortlists) for reader in readers]),
        popularity_terms=popularity_terms[:, items],
        relevance=np.concatenate(relevance_by_user),
    )
