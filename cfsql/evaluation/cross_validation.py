"""`CrossValidator`: fits weights to the validation queries, and never scores a fit on a query that it was made on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cfsql.config.model import Model
from cfsql.evaluation.trials import TrialRunner

CART_LIST_LENGTH = 5


class Fit(NamedTuple):
    half_models: list[Model]  # for each half of the queries, the model that was fitted to the other half
    signal_summary: str


@dataclass(kw_only=True)
class CrossValidator:
    """The options are those of `fit_weights.fit_model_weights`. `fits` is keyed by the model of all queries."""

    runner: TrialRunner
    has_dates: bool
    is_ordered: bool
    replay_trend: Sequence[float] | None
    fits: dict[Model, Fit] = field(default_factory=dict, init=False)
    concentrations: dict[Model, float] = field(default_factory=dict, init=False)  # of each scored ranking

    def fit_weights(self, model: Model) -> Model:
        """Return `model` with fitted weights, or unchanged if no query can be fitted to."""
        result = self.runner.fit_weights(
            model, has_dates=self.has_dates, is_ordered=self.is_ordered, replay_trend=self.replay_trend
        )
        if result is None:
            return model
        fitted = model.replace(**result.settings)
        self.fits[fitted] = Fit([model.replace(**settings) for settings in result.half_settings], result.signal_summary)
        return fitted

    def derive_model(self, model: Model, transform: Callable[[Model], Model]) -> Model:
        """Return `transform(model)`. If `model` is fitted, the result is scored by the transform of each half's."""
        derived = transform(model)
        if model in self.fits:
            fit = self.fits[model]
            self.fits[derived] = fit._replace(half_models=list(map(transform, fit.half_models)))
        return derived

    def compute_metric(self, model: Model) -> float:
        if model in self.fits:
            value = self.runner.compute_cross_validated_metric(self.fits[model].half_models)
        else:
            value = self.runner.compute_metric(model)
        if self.runner.metric_spec.is_ranking:
            self.concentrations[model] = self.runner.compute_concentration(CART_LIST_LENGTH)
        return value
