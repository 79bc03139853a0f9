"""`ModelEvaluator`: measures one model and its baseline on each fold, and pools the folds into an `Evaluation`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from statistics import fmean

import sqlalchemy as sa
from scipy.special import stdtrit
from sqlalchemy import func

from cfsql.config.model import Model
from cfsql.evaluation import tuning
from cfsql.evaluation.baselines import build_baseline, choose_window, describe_baseline
from cfsql.evaluation.examples import collect_examples
from cfsql.evaluation.folds import Fold
from cfsql.evaluation.metric_spec import MetricSpec
from cfsql.evaluation.options import EvaluationOptions
from cfsql.evaluation.replay import add_query_details
from cfsql.evaluation.results import Evaluation, Example, HistoryGroup, MetricResult, Segment
from cfsql.evaluation.trials import TrialRunner, open_trial_runner
from cfsql.queries import metrics
from cfsql.storage.connection import Connection

# The metrics of all lists together.
CATALOG_METRICS = ("coverage", "popularity_bias", "concentration")
# The upper quantile of a two-sided 95% interval.
CONFIDENCE_QUANTILE = 0.975


@dataclass
class _FoldMetrics:
    """The measurements of the model or of its baseline, with one element for each fold."""

    user_tables: list[sa.TableClause] = field(default_factory=list)
    catalog_metrics: list[dict[str, float]] = field(default_factory=list)

    def get_user_rows(self) -> sa.CTE:
        return sa.union_all(*map(sa.select, self.user_tables)).cte()

    def compute_mean(self, catalog_metric: str) -> float:
        return fmean(values[catalog_metric] for values in self.catalog_metrics)


class ModelEvaluator:
    """Its tables exist until `stack` closes."""

    def __init__(
        self,
        connection: Connection,
        stack: ExitStack,
        model: Model,
        metric_spec: MetricSpec,
        options: EvaluationOptions,
    ) -> None:
        self._connection = connection
        self._stack = stack
        self._model = model
        self._metric_spec = metric_spec
        self._options = options
        self._model_metrics = _FoldMetrics()
        self._baseline_metrics = _FoldMetrics()
        self._baseline_windows: set[float | None] = set()
        # These three are those of the latest fold.
        self._tuned_model = model
        self._tuning_reason: str | None = None
        self._examples: list[Example] = []

    def add_fold(self, fold: Fold, baseline_cache: dict[Model, Model]) -> None:
        """Measure both models. `baseline_cache` shares the results of `choose_window` between the models of `fold`."""
        connection = self._connection
        options = self._options
        train_data = replace(fold.train_data, event_weights=self._model.event_weights)
        # The default of `relevant` depends on the ratings, and test rows must not affect any choice.
        train_options = replace(options, metric=self._metric_spec.metric)
        train_spec = MetricSpec.from_options(connection, train_data, self._model, train_options)
        if self._model.auto:
            # The stored choice has seen the test rows, so tune again as a refresh would have without them.
            result = tuning.choose_settings(connection, self._model, train_data, options.engine, options.progress)
            self._tuned_model = result.best
            self._tuning_reason = result.reason
        untuned_baseline = build_baseline(self._model, train_spec)
        if untuned_baseline not in baseline_cache:
            baseline_cache[untuned_baseline] = choose_window(
                connection, untuned_baseline, train_spec, fold, options.engine
            )
        baseline = baseline_cache[untuned_baseline]
        self._baseline_windows.add(baseline.window)

        with open_trial_runner(connection, fold, self._metric_spec, options.engine) as runner:
            options.progress("evaluating", 0.0)
            with runner.compute_user_metrics(self._tuned_model) as user_metrics:
                self._save_metrics(runner, user_metrics, self._model_metrics)
            if self._metric_spec.is_ranking:
                self._examples = collect_examples(runner)
            options.progress("evaluating", 0.5)
            if self._metric_spec.task.replays:
                self._save_metrics(runner, runner.compute_obvious_metrics(baseline), self._baseline_metrics)
                return
            with runner.compute_user_metrics(baseline) as user_metrics:
                self._save_metrics(runner, user_metrics, self._baseline_metrics)

    def _save_metrics(self, runner: TrialRunner, user_metrics: sa.FromClause, fold_metrics: _FoldMetrics) -> None:
        """Add the `user_metrics` and the catalogue metrics of the runner's latest model to `fold_metrics`."""
        connection = self._connection
        task = self._metric_spec.task
        if task.replays:
            rows = add_query_details(user_metrics, runner.targets, len(fold_metrics.user_tables))
        elif task.queries_orders and runner.baskets is not None:
            rows = metrics.add_history_size(user_metrics, runner.baskets)
        else:
            rows = metrics.add_history_size(user_metrics, runner.fold.train_data.ratings)
        fold_metrics.user_tables.append(self._stack.enter_context(connection.create_temp_table(rows)))
        if not self._metric_spec.is_ranking:
            return
        tables = runner.context.tables
        user_count = max(1, runner.context.count_ids("user"))
        query = metrics.select_coverage(tables.recommendations, tables.get_statistics("item"), user_count)
        values = [value or 0.0 for value in connection.fetch_one(query)]
        values.append(runner.compute_concentration(self._metric_spec.n))
        fold_metrics.catalog_metrics.append(dict(zip(CATALOG_METRICS, values, strict=True)))

    def build_result(self, name: str, split_description: str, period_names: Sequence[str]) -> Evaluation:
        """Pool the folds. `period_names` has a name for each fold of a temporal split, and is otherwise empty."""
        model_rows = self._model_metrics.get_user_rows()
        baseline_rows = self._baseline_metrics.get_user_rows()
        segment_rows = self._split_into_segments(model_rows, baseline_rows)
        segments = {name: self._compare_segment(name, *rows) for name, rows in segment_rows.items()}
        segments = {name: segment for name, segment in segments.items() if segment.users}
        segment_groups = {}
        if self._metric_spec.task.replays:
            segment_groups = {name: self._compare_history_groups(*segment_rows[name]) for name in segments}
        periods = zip(period_names, self._model_metrics.user_tables, self._baseline_metrics.user_tables, strict=False)
        return Evaluation(
            name=name,
            model=self._tuned_model,
            metric_spec=self._metric_spec,
            split=split_description,
            users=self._connection.fetch_scalar(sa.select(func.count(model_rows.c.user_id.distinct()))),
            measures=self._compare_metrics(model_rows, baseline_rows),
            groups=self._compare_history_groups(model_rows, baseline_rows),
            tuned=self._tuning_reason,
            baseline=describe_baseline(self._metric_spec, self._baseline_windows),
            audiences=segments,
            audience_groups=segment_groups,
            windows=[self._compare_segment(*period) for period in periods],
            examples=self._examples,
        )

    def _compare_metrics(self, model_rows: sa.FromClause, baseline_rows: sa.FromClause) -> list[MetricResult]:
        is_ranking = self._metric_spec.is_ranking
        results = []
        cluster = "visitor" if self._metric_spec.task.replays else "user_id"
        for metric in metrics.RANKING_METRICS if is_ranking else metrics.RATING_METRICS:
            query = metrics.select_comparison(metric, model_rows, baseline_rows, cluster)
            model_value, baseline_value, cluster_count, standard_error = self._connection.fetch_one(query)
            margin = None
            if standard_error is not None:
                margin = float(stdtrit(cluster_count - 1, CONFIDENCE_QUANTILE)) * standard_error
            results.append(MetricResult.from_values(metric, model_value, baseline_value, margin))
        if is_ranking:
            for metric in CATALOG_METRICS:
                model_value = self._model_metrics.compute_mean(metric)
                baseline_value = self._baseline_metrics.compute_mean(metric)
                results.append(MetricResult.from_values(metric, model_value, baseline_value))
        return results

    def _compare_history_groups(self, model_rows: sa.FromClause, baseline_rows: sa.FromClause) -> list[HistoryGroup]:
        metric = self._metric_spec.metric
        model_groups = self._connection.fetch_all(metrics.select_metric_by_history(metric, model_rows))
        baseline_groups = self._connection.fetch_all(metrics.select_metric_by_history(metric, baseline_rows))
        groups = []
        for model_group, baseline_group in zip(model_groups, baseline_groups, strict=True):
            min_rows, max_rows, user_count, model_value = model_group
            *_, baseline_value = baseline_group
            groups.append(
                HistoryGroup(
                    min_rows=min_rows, max_rows=max_rows, users=user_count, model=model_value, baseline=baseline_value
                )
            )
        return groups

    def _split_into_segments(
        self, model_rows: sa.FromClause, baseline_rows: sa.FromClause
    ) -> dict[str, tuple[sa.FromClause, sa.FromClause]]:
        """Return both sides' rows for repeated and new items in a replay, and otherwise for known and new users."""
        task = self._metric_spec.task
        if task.queries_orders:
            return {}

        def filter_rows(rows: sa.FromClause, is_new: bool) -> sa.FromClause:
            condition = ~rows.c.is_repeat if task.replays else rows.c.history_size == 0
            return sa.select(rows).where(condition if is_new else ~condition).subquery()

        is_new_by_name = {"repeated" if task.replays else "known": False, "new": True}
        return {
            name: (filter_rows(model_rows, is_new), filter_rows(baseline_rows, is_new))
            for name, is_new in is_new_by_name.items()
        }

    def _compare_segment(self, name: str, model_rows: sa.FromClause, baseline_rows: sa.FromClause) -> Segment:
        metric = self._metric_spec.metric

        def aggregate_rows(rows: sa.FromClause) -> tuple[int, float]:
            value = metrics.aggregate_metric(metric, rows.c[metric], rows.c.size)
            return self._connection.fetch_one(sa.select(func.count(rows.c.user_id.distinct()), value))

        user_count, model_value = aggregate_rows(model_rows)
        _, baseline_value = aggregate_rows(baseline_rows)
        return Segment(name=name, users=user_count, model=model_value, baseline=baseline_value)
