"""`Search`: a memoized objective with a budget of trials, and coordinate search over it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cfsql.config.model import Model
from cfsql.config.similarities import get_similarity

# The values to try for each setting, in the order in which the settings are searched.
SearchGrid: TypeAlias = Mapping[str, Sequence[Any]]

# A matrix inverse takes as long as this many other trials.
EASE_TRIAL_COST = 3
# Scores are rounded, so that the last bits of a parallel sum cannot change the choice.
SCORE_DECIMALS = 7
# Past b + c = 1, walk's similarities shrink as data grows. The winner on a sample could round to 0 on all users.
MAX_SAMPLED_WALK_EXPONENT = 1.05


class TrialBudgetExhausted(Exception):
    """The search has used `max_trials`."""


@dataclass(kw_only=True)
class Search:
    """Maximizes `objective`. `scores` has each candidate's value, in the order in which they were tried."""

    objective: Callable[[Model], float]
    max_trials: int
    is_sampled: bool = False  # whether `objective` is computed on a sample of the users
    weighs_trials: bool = False  # whether EASE_TRIAL_COST applies
    trial_count: int = field(default=0, init=False)
    scores: dict[Model, float] = field(default_factory=dict, init=False)

    def score_candidate(self, model: Model) -> float:
        if model in self.scores:
            return self.scores[model]
        if self.trial_count >= self.max_trials:
            raise TrialBudgetExhausted
        is_costly = self.weighs_trials and get_similarity(model.similarity).is_solved
        self.trial_count += EASE_TRIAL_COST if is_costly else 1
        self.scores[model] = round(self.objective(model), SCORE_DECIMALS)
        return self.scores[model]

    def find_best(self, models: Sequence[Model] | None = None) -> Model:
        """Return the best of `models`, or of all candidates so far. A tie goes to the earlier, simpler one."""
        return max(list(self.scores) if models is None else models, key=self.score_candidate)

    def run_coordinate_search(self, model: Model, grid: SearchGrid) -> None:
        """Move one setting of `model` at a time through its values: upwards, or downwards if that does not help."""
        for setting, grid_values in grid.items():
            start_value = getattr(model, setting)
            values = sorted({*grid_values, start_value}, key=lambda value: math.inf if value is None else value)
            start_index = values.index(start_value)
            improved = self._step_while_improving(model, setting, values[start_index + 1 :])
            if improved is model:
                improved = self._step_while_improving(model, setting, values[:start_index][::-1])
            model = improved

    def _step_while_improving(self, model: Model, setting: str, values: Sequence[Any]) -> Model:
        for value in values:
            if not self._is_feasible(vars(model) | {setting: value}):
                break
            candidate = model.replace(**{setting: value})
            if self.find_best([model, candidate]) is model:
                break
            model = candidate
        return model

    def _is_feasible(self, settings: Mapping[str, Any]) -> bool:
        is_sampled_walk = self.is_sampled and settings["similarity"] == "walk"
        if is_sampled_walk and settings["b"] + settings["c"] > MAX_SAMPLED_WALK_EXPONENT:
            return False
        return bool(settings["k"] is None or settings["k"] >= settings["min_k"])
