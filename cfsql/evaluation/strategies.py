"""The tuning strategies: which candidates each one tries, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from cfsql.config.model import Model
from cfsql.config.presets import PRESETS
from cfsql.config.similarities import get_similarity
from cfsql.config.spec import resolve_model
from cfsql.evaluation.search import Search, SearchGrid, TrialBudgetExhausted

# The most rows that a candidate's neighbour table may have.
MAX_STORED_NEIGHBORS = 50_000_000
# From this many items for the median user, some item of a history supports every candidate.
MIN_LONG_HISTORY = 100
LONG_HISTORY_DAMPING = 3  # in units of `median_item_frequency`
# The fractions of its lift that a blend tries in turn, if it loses to best-sellers.
LIFT_FRACTIONS = (1, 0.1, 0.01)
DEFAULT_LIFT = 10  # for a blend whose lift could not be fitted
POPULARITY_PENALTIES = (0.15, 0.3, 0.45, 0.6, 0.75)
LIFT_PER_PENALTY = 5
# A higher penalty loses plain hits, so it must raise the metric by this factor.
MIN_PENALTY_GAIN = 1.03
# Or, while one item is in a larger fraction of the one-item carts' lists than this, it must reduce that
# fraction, which is about twice as large for carts of two items,
MAX_CONCENTRATION = 0.1
# and keep this fraction of the metric.
MIN_RETAINED_METRIC = 0.9
# An item in more of the lists is a staple. It may lose rank over several steps before it leaves any list.
STAPLE_CONCENTRATION = 0.5


@dataclass(frozen=True, kw_only=True)
class SearchContext:
    """The properties of the data and of the split that decide which candidates apply."""

    item_count: int
    median_history_length: float
    median_item_frequency: float  # the number of users who have the median row's item
    rating_variance: float
    has_varied_ratings: bool
    has_text: bool
    is_chronological: bool  # as in `Split`
    has_cutoff: bool  # as in `Split`
    replays: bool  # as in `Task`
    allows_ease: bool
    # Returns the model with fitted weights for its components, its recency decay and its trend.
    fit_weights: Callable[[Model], Model]
    # Applies a function to a model. It is the only way to change a fitted one and keep its score out of sample.
    derive_model: Callable[[Model, Callable[[Model], Model]], Model]
    # Returns the fraction of a scored model's short lists that have its most-listed item.
    get_concentration: Callable[[Model], float]
    # The task's baseline. A model with `auto` never keeps a candidate that scores less.
    baseline: Model


# Scores candidates that derive from a base model. Returns the winner.
Strategy: TypeAlias = Callable[[Search, Model, SearchContext], Model]


def _filter_keep_values(context: SearchContext, *values: int) -> list[int]:
    """Return those `values` of `keep` that the number of items allows."""
    item_count = context.item_count
    return [keep for keep in values if keep * item_count <= MAX_STORED_NEIGHBORS and keep < 3 * item_count]


def _build_search_grid(model: Model, context: SearchContext) -> SearchGrid:
    """Return the grid for `model`, starting with the settings that usually have the largest effect."""
    if model.similarity is None:
        return {}
    similarity = get_similarity(model.similarity)
    grid: dict[str, Sequence[Any]] = {}
    if model.aggregate == "mean":
        grid["k"] = (10, 20, 30, 50, 100)
        grid["damping"] = (0, 0.05, 0.15, 0.5, 1.5, 5)
        if not similarity.is_solved:
            grid["shrinkage"] = (0, 25, 100, 400)
        if model.keep is not None:
            grid["keep"] = _filter_keep_values(context, 100, 300, 1000)
        return grid
    if context.is_chronological and model.by == "item":
        grid["recency"] = (0, 0.4, 0.8, 1.2)
    grid |= {setting: values for setting, values in similarity.settings.items() if values}
    grid["keep"] = _filter_keep_values(context, 30, 100, 300, 1000)
    if context.has_varied_ratings and not similarity.reads_ratings:
        grid["binary"] = (False, True)  # here, ratings only weigh the user's history
    return grid


def _search_grid(search: Search, start: Model, grid: SearchGrid) -> Model:
    """Search from `start` while there are trials, and return the best candidate so far."""
    with suppress(TrialBudgetExhausted):
        search.run_coordinate_search(start, grid)
    return search.find_best()


def refine_settings(search: Search, base: Model, context: SearchContext) -> Model:
    """Tune a model without `auto`, and keep its similarity."""
    search.score_candidate(base)
    # The search needs a number to start from, where `shrinkage=None` means the similarity's default.
    shrinkage = resolve_model(base).neighbors.shrinkage
    start = base.replace(shrinkage=shrinkage) if shrinkage else base
    return _search_grid(search, start, _build_search_grid(base, context))


def search_similarities(search: Search, base: Model, context: SearchContext) -> Model:
    """Tune `top`. With times, one fit gains more than any search."""
    search.score_candidate(context.baseline)
    if context.is_chronological:
        return _weaken_while_losing(search, _fit_chronological_blend(search, base, context), context)

    keep = max([100, *_filter_keep_values(context, 300)])
    candidates = [base, base.replace(similarity="walk", a=0.8, b=0.6, power=0.8, keep=keep)]
    if context.allows_ease:
        ease = base.replace(similarity="ease", negatives="strongest", item_l2=1.5, user_power=0.5, tilt=0.1, keep=keep)
        candidates.append(ease)
    start = search.find_best(candidates)
    best = _search_grid(search, start, _build_search_grid(start, context))
    if context.has_text and best.similarity is not None:
        search.max_trials = search.trial_count + 1
        search.score_candidate(context.fit_weights(best))
    return search.find_best()


def _fit_chronological_blend(search: Search, base: Model, context: SearchContext) -> Model:
    graded = context.has_varied_ratings and base.min_rating is not None
    walk = base.replace(similarity="walk", b=0.4, c=0.8, keep=200, graded=graded)
    if context.replays:
        walk = walk.replace(keep=100, fading=PRESETS["next"]["fading"], ordered_baskets=True)
        # The larger blend is built first, as the other reuses its components.
        with_two_hops = context.fit_weights(walk.replace(two_hop_weight=1))
        return search.find_best([context.fit_weights(walk), with_two_hops])
    if context.median_history_length >= MIN_LONG_HISTORY:
        # Only items that sell can enter such a user's list, so each neighbour list must keep those.
        walk = walk.replace(a=0.3, b=0.6, c=0.7, norm_damping=LONG_HISTORY_DAMPING * context.median_item_frequency)
    return context.fit_weights(walk)


def _weaken_while_losing(search: Search, blend: Model, context: SearchContext) -> Model:
    """Return the first of `blend` and of its ever closer approximations to the baseline that does not lose to it.

    A blend that only ties is kept, because all test users may be new, and baskets still need it.
    """
    baseline = context.baseline
    if search.find_best([blend, baseline]) is blend:
        return blend

    def weaken_lift(model: Model, fraction: float) -> Model:
        return model.replace(trend=baseline.trend or (0, 0, 0, 1), lift=(model.lift or DEFAULT_LIFT) * fraction)

    for fraction in LIFT_FRACTIONS:
        weakened = context.derive_model(blend, partial(weaken_lift, fraction=fraction))
        if search.find_best([weakened, baseline]) is weakened:
            return weakened
    return baseline


def search_rating_settings(search: Search, base: Model, context: SearchContext) -> Model:
    """Tune `stars`, starting with a form that weighs close neighbours with many ratings more than `base` does."""
    norm_dampings = [float(f"{rating_count * context.rating_variance:.2g}") for rating_count in (8, 25, 80)]
    candidate = base.replace(baseline_rounds=3, bias_damping=5, power=2, damping=0.02, norm_damping=norm_dampings[1])
    grid: SearchGrid = {
        "damping": (0.004, 0.01, 0.02, 0.05, 0.15, 0.5),
        "norm_damping": norm_dampings,
        "k": (20, 30, 50),
    }
    best = _search_grid(search, search.find_best([base, candidate]), grid)
    search.max_trials = search.trial_count + 1
    return search.find_best([best, context.baseline])


def fit_trend(search: Search, base: Model, context: SearchContext) -> Model:
    """Tune `trending`: try the preset, and the same form with fitted weights."""
    return search.find_best([base, context.fit_weights(base), context.baseline])


def fit_repeat_purchases(search: Search, base: Model, context: SearchContext) -> Model:
    """Tune `again`: fit its weights, and where there are dates, fit them again with `due`."""
    candidates = [base, context.fit_weights(base)]
    if context.has_cutoff:
        candidates.append(context.fit_weights(base.replace(due=(0, 0))))
    return search.find_best([*candidates, context.baseline])


def _penalize_popularity(model: Model, penalty: float) -> Model:
    """Also raise any lift, because the prior stands for what is bought whatever the cart has."""
    lift = model.lift and round(model.lift * (1 + LIFT_PER_PENALTY * penalty), 6)
    return model.replace(popularity_penalty=penalty, lift=lift)


def fit_complements(search: Search, base: Model, context: SearchContext) -> Model:
    """Tune `together`: fit the chance that an item is in the order, and then choose the `popularity_penalty`."""
    fitted = context.fit_weights(base.replace(order_life=0.5 if context.has_cutoff else None))
    start = search.find_best([fitted, context.baseline])
    best = start
    for penalty in POPULARITY_PENALTIES:
        candidate = context.derive_model(start, partial(_penalize_popularity, penalty=penalty))
        score = search.score_candidate(candidate)
        min_score = max(MIN_RETAINED_METRIC * max(search.scores.values()), search.score_candidate(context.baseline))
        concentration = context.get_concentration(best)
        is_more_varied = concentration > MAX_CONCENTRATION and context.get_concentration(candidate) < concentration
        has_staple = concentration > STAPLE_CONCENTRATION
        is_better = score > MIN_PENALTY_GAIN * search.score_candidate(best)
        if is_better or ((is_more_varied or has_staple) and score >= min_score):
            best = candidate
        elif not has_staple:
            break
    return best


def fit_blend(search: Search, base: Model, context: SearchContext) -> Model:
    """Tune `next`: fit the weights of the preset's signals."""
    return search.find_best([context.fit_weights(base), context.baseline])
