"""`MetricSpec`: what a model is measured by."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from cfsql.config.model import Model
from cfsql.errors import ConfigError
from cfsql.evaluation.folds import Dataset, Fold
from cfsql.evaluation.options import EvaluationOptions
from cfsql.evaluation.tasks import NEXT, Queries, Task, get_task
from cfsql.queries.metrics import RANKING_METRICS, RATING_METRICS
from cfsql.queries.rating_scale import select_implied_scale
from cfsql.storage import conditions, registry
from cfsql.storage.connection import Connection
from cfsql.training.limits import MAX_LIST_LENGTH
from cfsql.validation import validate_choice, validate_number

# By default, a rating is relevant from this fraction of the scale upwards.
RELEVANT_SCALE_FRACTION = 0.75
# With fewer test users who have a history, only the trend can be fitted.
MIN_KNOWN_USERS = 20
_ACRONYMS = ("ndcg", "ips_ndcg", "mrr", *RATING_METRICS)


@dataclass(frozen=True, kw_only=True)
class MetricSpec:
    """`metric` is the primary metric, `n` the list length, and `relevant` the lowest rating that is a hit."""

    metric: str
    n: int
    relevant: float | None
    task: Task

    @classmethod
    def from_options(
        cls, connection: Connection, data: Dataset, model: Model, options: EvaluationOptions
    ) -> MetricSpec:
        """Validate `options`. The default metric is RMSE for a model that predicts ratings, or else the task's."""
        task = NEXT if options.split == "next" else get_task(model)
        metric = options.metric or ("rmse" if model.needs_ratings and not task.replays else task.default_metric)
        validate_choice("metric", metric, (*RANKING_METRICS, *RATING_METRICS))
        if metric in RATING_METRICS and not model.needs_ratings:
            raise ConfigError(
                f"metric={metric!r} measures predicted ratings, but this model only ranks. Use metric='ndcg'."
            )
        if task.replays and (metric in RATING_METRICS or model.by == "user"):
            raise ConfigError(
                f"split='next' measures the lists of an item-based model, but metric={metric!r} and by={model.by!r}. "
                "Use a ranking metric and by='item', or another split."
            )
        if options.relevant is None:
            relevant = _get_default_relevant(connection, data)
        else:
            relevant = validate_number("relevant", options.relevant, -math.inf, math.inf, integer=False)
        n = validate_number("n", options.n, 1, MAX_LIST_LENGTH, integer=True)
        return cls(metric=metric, n=n, relevant=relevant, task=task)

    @property
    def is_ranking(self) -> bool:
        """Whether lists are measured, so that a higher value is better. Otherwise, prediction errors are."""
        return self.metric in RANKING_METRICS

    def format_label(self, metric: str | None = None) -> str:
        """Return the display name of `metric`, or of the primary metric, such as NDCG@10."""
        metric = metric or self.metric
        label = metric.upper().replace("_", "-") if metric in _ACRONYMS else metric.replace("_", " ")
        return f"{label}@{self.n}" if metric in RANKING_METRICS else label

    def select_test_queries(self, fold: Fold) -> Queries:
        if self.is_ranking:
            return self.task.select_test_queries(fold, self.relevant)
        return Queries(sa.select(fold.test_pairs).where(fold.test_pairs.c.rating.is_not(None)))


def _get_default_relevant(connection: Connection, data: Dataset) -> float | None:
    low, high, *_ = data.scale or connection.fetch_one(select_implied_scale(data.ratings))
    if high is None:
        return None
    return float(low + RELEVANT_SCALE_FRACTION * (high - low))


class EvaluatedModel(NamedTuple):
    model: Model
    data: Dataset
    metric_spec: MetricSpec


def resolve_evaluated_model(connection: Connection, model: str | Model, options: EvaluationOptions) -> EvaluatedModel:
    """Look up `model` if it is a name, and validate it and `options` against the store."""
    if not isinstance(model, Model):
        model = registry.get_record(connection, model).defined
    conditions.check_model(connection, model)
    data = Dataset.from_store(connection, model)
    return EvaluatedModel(model, data, MetricSpec.from_options(connection, data, model, options))
