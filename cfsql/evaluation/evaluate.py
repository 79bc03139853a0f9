"""`evaluate_models`: measures models on the same held-out rows, each beside a baseline."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Any

from cfsql.config.model import Model
from cfsql.errors import ConfigError, DataError
from cfsql.evaluation.evaluator import ModelEvaluator
from cfsql.evaluation.folds import Dataset, Fold, hold_out_test_set
from cfsql.evaluation.metric_spec import EvaluatedModel, MetricSpec, resolve_evaluated_model
from cfsql.evaluation.options import EvaluationOptions, Models
from cfsql.evaluation.report import validate_report_path
from cfsql.evaluation.results import Comparison, Evaluation
from cfsql.evaluation.splits import Split
from cfsql.storage.connection import Connection
from cfsql.training.engine_selection import LOCAL_ENGINES
from cfsql.validation import validate_choice


def evaluate_models(
    connection: Connection,
    model: str | Model | Models,
    options: EvaluationOptions,
    test: Any,
    report: str | os.PathLike[str] | None,
) -> Evaluation | Comparison:
    """Evaluate one model or compare several. `test` is a source of test rows, and `report` the path of a page."""
    validate_choice("engine", options.engine, LOCAL_ENGINES)
    if report is not None:
        validate_report_path(Path(report))
    models = {name: resolve_evaluated_model(connection, value, options) for name, value in _name_models(model).items()}
    if len({evaluated.metric_spec.is_ranking for evaluated in models.values()}) > 1:
        raise ConfigError(
            "Some of these models rank items and others predict ratings, so they have no default metric in common. "
            "Use metric='ndcg', or evaluate them separately."
        )
    evaluations: dict[str, Evaluation] = {}
    for task in dict.fromkeys(evaluated.metric_spec.task for evaluated in models.values()):
        task_models = {name: evaluated for name, evaluated in models.items() if evaluated.metric_spec.task is task}
        evaluations |= _evaluate_task(connection, task_models, options, test)

    result: Evaluation | Comparison
    if isinstance(model, str | Model):
        (result,) = evaluations.values()
    else:
        result = Comparison({name: evaluations[name] for name in models})
    if report is not None:
        result.save_report(Path(report))
    return result


def _name_models(models: str | Model | Models) -> Mapping[str, str | Model]:
    """Return `models` by their names in the result."""
    if isinstance(models, str):
        return {models: models}
    if isinstance(models, Model):
        return {"model": models}
    if not (isinstance(models, Sequence | Mapping) and models):
        raise ConfigError(f"model={models!r} is not a model. Pass a name, a Model, or a non-empty list of those.")
    if isinstance(models, Mapping):
        return models
    return {model if isinstance(model, str) else f"model {number}": model for number, model in enumerate(models, 1)}


def _evaluate_task(
    connection: Connection, models: Mapping[str, EvaluatedModel], options: EvaluationOptions, test: Any
) -> dict[str, Evaluation]:
    """Evaluate `models`, which have the same task, on the same folds."""
    # The folds have events if any model reads them.
    _, data, metric_spec = max(models.values(), key=lambda evaluated: evaluated.data.events is not None)
    split = Split.from_options(options, metric_spec.task)
    if test is not None and split.has_time_options:
        raise ConfigError("test= defines the test rows, so cutoff, horizon and windows have no effect. Leave them out.")
    with ExitStack() as stack:
        folds: Iterable[Fold]
        if test is None:
            split = split.resolve_kind(connection, data)
            folds = stack.enter_context(closing(split.iterate_folds(connection, data)))
            split_description = str(split)
        else:
            folds = [_load_test_fold(connection, stack, data, test, metric_spec)]
            split_description = "the given test set"
        evaluators = {
            name: ModelEvaluator(connection, stack, evaluated.model, metric_spec, options)
            for name, evaluated in models.items()
        }
        period_names = []
        for fold in folds:
            fold_name = split_description
            if fold.period is not None:
                fold_name = " to ".join(map(_format_time, fold.period))
                period_names.append(fold_name)
            _check_fold(connection, fold, fold_name, metric_spec)
            baseline_cache: dict[Model, Model] = {}
            with connection.table_cache.open_scope():
                for evaluator in evaluators.values():
                    evaluator.add_fold(fold, baseline_cache)
        if period_names:
            split_description = f"what came after a cut in time, from {'; '.join(period_names)}"
        if metric_spec.task.replays:
            split_description += ", one event at a time"
        elif data.schema.sessions and not metric_spec.task.queries_orders:
            split_description += ", without the anonymous sessions, which split='next' evaluates"
        return {
            name: evaluator.build_result(name, split_description, period_names)
            for name, evaluator in evaluators.items()
        }


def _load_test_fold(
    connection: Connection, stack: ExitStack, data: Dataset, test: Any, metric_spec: MetricSpec
) -> Fold:
    """Return the fold for the source `test`. Its tables exist until `stack` closes."""
    from cfsql.ingest import staging  # slow to import
    from cfsql.ingest.checking import require_rows
    from cfsql.ingest.options import LoadOptions

    staged = staging.stage_ratings(connection, stack, test, LoadOptions(), data.schema.names)
    require_rows(staged.report, staged.line_count)
    events = None if staged.is_implicit and not metric_spec.task.replays else staged.lines
    return stack.enter_context(
        hold_out_test_set(connection, data, staged.rows, events, is_ranking=metric_spec.is_ranking)
    )


def _check_fold(connection: Connection, fold: Fold, fold_name: str, metric_spec: MetricSpec) -> None:
    if not connection.has_rows(fold.train_data.get_times()):
        raise DataError(
            f"The training set is empty after holding out {fold_name}. Load more rows, or hold out fewer rows."
        )
    if connection.has_rows(metric_spec.select_test_queries(fold).targets.subquery()):
        return
    problem = f"The test set is empty after holding out {fold_name}"
    if metric_spec.task.replays:
        raise DataError(
            f"{problem}, as no event there follows an earlier one of its user or session. "
            "Load the rows with their times or positions, as time=, or hold out other rows."
        )
    if metric_spec.is_ranking and metric_spec.relevant is not None:
        raise DataError(
            f"{problem} with relevant={metric_spec.relevant:g}. Load more rows, hold out other rows, or lower relevant."
        )
    raise DataError(f"{problem}. Load more rows, or hold out other rows.")


def _format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
