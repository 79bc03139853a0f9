"""The baseline that each model is compared with."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from cfsql.config.model import Model
from cfsql.config.presets import PRESETS
from cfsql.config.settings import RULE_SETTINGS, TUNABLE_SETTINGS
from cfsql.evaluation.folds import Fold, is_temporal
from cfsql.evaluation.metric_spec import MetricSpec
from cfsql.evaluation.search import Search
from cfsql.evaluation.splits import Split
from cfsql.evaluation.tasks import get_task
from cfsql.evaluation.trials import open_trial_runner
from cfsql.storage.connection import Connection

# The values of `window` that the popularity baseline tries. A tie goes to the earlier, longer one.
POPULARITY_WINDOWS = (None, 0.3, 0.1, 0.05, 0.02)
MAX_WINDOW_QUERIES = 2_500
_INHERITED_SETTINGS = {*RULE_SETTINGS, "min_rating", "likes_only", "event_weights", "shelf"} - {"popularity_penalty"}
_BIASES_ALONE: dict[str, Any] = {"similarity": None, "normalize": "baseline", "baseline_rounds": 10}
# The closest that `next` comes to `replay.select_baseline_scores`: own items, then what followed the latest one.
_OBVIOUS_SETTINGS = {"self_weight": 1e8, "next_weight": 1e3, "two_hop_weight": 0, "recency": 2, "lift": None}


def build_baseline(model: Model, metric_spec: MetricSpec) -> Model:
    """Return the task's baseline with the rules of `model`. For ratings, it is the global mean plus both biases."""
    if not metric_spec.is_ranking:
        return Model(**_BIASES_ALONE)
    inherited = {name: getattr(model, name) for name in _INHERITED_SETTINGS}
    return Model.with_overrides({**PRESETS["popular"], **inherited, **metric_spec.task.baseline_settings})


def build_tuning_baseline(base: Model, metric_spec: MetricSpec) -> Model:
    """Return the baseline as a candidate for tuning `base`, from which it differs only in tunable settings."""
    if base.needs_ratings:
        return Model.with_overrides(vars(base), **_BIASES_ALONE)
    if base.shelf == "next":
        return Model.with_overrides(vars(base), **_OBVIOUS_SETTINGS)
    if base.shelf == "top":
        return base.replace(similarity=None)  # its trend stands for the window of `choose_window`
    baseline = build_baseline(base, metric_spec)
    return Model.with_overrides(vars(base), **{name: getattr(baseline, name) for name in TUNABLE_SETTINGS})


def describe_tuning_baseline(base: Model) -> str:
    if base.needs_ratings:
        return "biases alone"
    if base.shelf == "next":
        return "own items, then what came next"
    return get_task(base).baseline_name or "best-sellers"


def choose_window(connection: Connection, baseline: Model, metric_spec: MetricSpec, fold: Fold, engine: str) -> Model:
    """Return `baseline`. On a temporal fold, a popularity baseline gets the best `window` for the training rows."""
    if not (metric_spec.is_ranking and baseline.similarity is None and is_temporal(connection, fold)):
        return baseline
    split = Split().resolve_kind(connection, fold.train_data)
    if not split.has_cutoff:
        return baseline
    with (
        split.open_first_fold(connection, fold.train_data) as validation_fold,
        open_trial_runner(connection, validation_fold, metric_spec, engine, max_queries=MAX_WINDOW_QUERIES) as runner,
    ):
        if not runner.count_queries():
            return baseline
        candidates = [baseline.replace(window=window) for window in POPULARITY_WINDOWS]
        return Search(objective=runner.compute_metric, max_trials=len(candidates)).find_best(candidates)


def describe_baseline(metric_spec: MetricSpec, windows: Collection[float | None]) -> str:
    """Return the baseline's name. `windows` has the distinct values of its `window` over all folds."""
    if not metric_spec.is_ranking:
        return "biases alone"
    if metric_spec.task.baseline_name is not None:
        return metric_spec.task.baseline_name
    if len(windows) > 1:
        return "best-sellers of the best recent window"
    (window,) = windows
    if window is None:
        return "best-sellers"
    return f"best-sellers of the latest {window:.0%} of rows"
