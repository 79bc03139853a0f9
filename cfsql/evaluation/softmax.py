"""The numerical fit: one softmax over each user's shortlist.

logit = inverse_temperature * (trend . terms + ln(1 + lift)), where an item's popularity terms are logarithms, and
lift = exp(lift_trend . terms + due . due terms) * max(0, sum of component weight * decay weight * contribution).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from cfsql.sparse.matrix import Array

# The solver allocates this many arrays with a value for each candidate.
SOLVER_ARRAY_COUNT = 12
MAX_SOLVER_RUNS = 6
MIN_LOSS_DECREASE = 0.01  # from one more run of the solver
# The number of users whose evidence moves an exponent by 1, or a weight by a factor of e.
EXPONENT_L2_PENALTY = 4.0
WEIGHT_L2_PENALTY = 0.2
MIN_EXPONENT = -1.5
MAX_EXPONENT = 2
MAX_LOG_WEIGHT_CHANGE = 8


@dataclass(frozen=True, kw_only=True)
class TrainingSet:
    """Arrays with a column for each candidate item, user after user."""

    user_starts: Array  # the index of each user's first column
    user_halves: Array  # 0 or 1 for each user
    contributions: Array  # a row for each component and decay exponent
    popularity_terms: Array  # a row for each exponent of `trend`
    due_terms: Array  # a row for each exponent of `due`, if that is fitted
    relevance: Array

    @property
    def shortlist_lengths(self) -> Array:
        return np.diff([*self.user_starts, len(self.relevance)])

    def filter_users(self, is_selected: Array) -> TrainingSet:
        columns = is_selected.repeat(self.shortlist_lengths)
        lengths = self.shortlist_lengths[is_selected]
        return TrainingSet(
            user_starts=lengths.cumsum() - lengths,
            user_halves=self.user_halves[is_selected],
            contributions=self.contributions.compress(columns, axis=1),
            popularity_terms=self.popularity_terms.compress(columns, axis=1),
            due_terms=self.due_terms.compress(columns, axis=1),
            relevance=self.relevance[columns],
        )


@dataclass(frozen=True, kw_only=True)
class Weights:
    components: Array
    decays: Array
    trend: Array
    lift_trend: Array
    due: Array


def solve_weights(
    training_set: TrainingSet,
    component_count: int,
    initial_trend: Array,
    *,
    fixes_trend: bool,
    probability_floor: float,
) -> Weights:
    """Return the weights that minimize the loss, with an L2 penalty on their distance from the initial values."""
    contributions = training_set.contributions
    relevance = training_set.relevance
    user_starts = training_set.user_starts
    shortlist_lengths = training_set.shortlist_lengths
    due_terms = training_set.due_terms
    decay_count = len(contributions) // component_count
    # The terms are centred, so that changing an exponent does not change the typical lift.
    term_means = training_set.popularity_terms.mean(axis=1)
    terms = training_set.popularity_terms - term_means[:, None]
    mean_contributions = np.abs(contributions).reshape(component_count, -1).mean(axis=1)

    # The parameters are the logarithms of the component and decay weights, trend, lift_trend, due, and the logarithm
    # of the inverse temperature. The last changes no ranking, but frees the others from calibrating the probabilities.
    initial_groups = [
        -np.log(np.where(mean_contributions > 0, mean_contributions, 1) * component_count * decay_count),
        np.zeros(decay_count),
        initial_trend,
        0 * initial_trend,
        np.zeros(len(due_terms)),
        np.zeros(1),
    ]
    initial = np.concatenate(initial_groups)
    group_boundaries = np.cumsum([len(group) for group in initial_groups])[:-1]
    is_weight = np.arange(len(initial)) < component_count + decay_count
    l2_penalty = np.where(is_weight, WEIGHT_L2_PENALTY, EXPONENT_L2_PENALTY)

    def split_parameters(parameters: Array) -> list[Array]:
        return np.split(np.where(is_weight, np.exp(parameters), parameters), group_boundaries)

    def reduce_by_user(operation: np.ufunc, values: Array) -> Array:
        """Return for each candidate the reduction of `values` over its user's shortlist."""
        return np.repeat(operation.reduceat(values, user_starts), shortlist_lengths)

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        components, decays, trend, lift_trend, due, (log_inverse_temperature,) = split_parameters(parameters)
        inverse_temperature = np.exp(log_inverse_temperature)
        weights = np.outer(components, decays)
        gain = np.exp(lift_trend @ terms + due @ due_terms)
        lift = gain * (weights.ravel() @ contributions).clip(0)
        logits = inverse_temperature * (trend @ terms + np.log1p(lift))
        odds = np.exp(logits - reduce_by_user(np.maximum, logits))
        probability = odds / reduce_by_user(np.add, odds)

        damped_relevance = relevance * probability / (probability + probability_floor)
        logit_gradient = probability * reduce_by_user(np.add, damped_relevance) - damped_relevance
        lift_gradient = logit_gradient * (lift > 0) / (1 + lift)
        weight_gradient = weights * (contributions @ (lift_gradient * gain)).reshape(weights.shape)
        group_gradients = [
            weight_gradient.sum(axis=1),
            weight_gradient.sum(axis=0),
            terms @ logit_gradient,
            terms @ (lift_gradient * lift),
            due_terms @ (lift_gradient * lift),
        ]
        gradient = np.append(inverse_temperature * np.concatenate(group_gradients), logit_gradient @ logits)
        penalty_gradient = l2_penalty * (parameters - initial)
        loss = penalty_gradient @ (parameters - initial) / 2 - relevance @ np.log1p(probability / probability_floor)
        return loss, gradient + penalty_gradient

    bounds = optimize.Bounds(
        np.where(is_weight, initial - MAX_LOG_WEIGHT_CHANGE, MIN_EXPONENT),
        np.where(is_weight, initial + MAX_LOG_WEIGHT_CHANGE, MAX_EXPONENT),
    )
    if fixes_trend:
        trend_indices = np.arange(len(initial_trend)) + component_count + decay_count
        bounds.lb[trend_indices] = initial_trend
        bounds.ub[trend_indices] = initial_trend
    solution = _minimize_with_restarts(compute_loss, initial, bounds)
    components, decays, trend, lift_trend, due, _ = split_parameters(solution)
    lift_trend = np.round(lift_trend, 2)
    return Weights(
        components=components * np.exp(-lift_trend @ term_means),
        decays=decays,
        trend=np.round(trend, 2),
        lift_trend=lift_trend,
        due=np.round(due, 2),
    )


def _minimize_with_restarts(
    compute_loss: Callable[[Array], tuple[float, Array]], initial: Array, bounds: optimize.Bounds
) -> Array:
    """Return a minimum of `compute_loss`, which returns its value and its gradient.

    The loss is not convex, so L-BFGS can stall on a wrong estimate of its curvature. A restart discards that estimate.
    """
    parameters = initial
    previous_loss = np.inf
    for _ in range(MAX_SOLVER_RUNS):
        result = optimize.minimize(
            compute_loss, parameters, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6, options={"maxcor": 50}
        )
        parameters = result.x
        if previous_loss - result.fun < MIN_LOSS_DECREASE:
            break
        previous_loss = result.fun
    return parameters
