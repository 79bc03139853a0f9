"""Choosing a model's settings on held-out rows, and detecting when that choice is stale."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.model import Model
from cfsql.config.presets import DEFAULT_TREND, PRESETS
from cfsql.config.settings import DEFAULTS, NON_TUNABLE_SETTINGS, RULE_SETTINGS
from cfsql.config.similarities import get_similarity
from cfsql.config.spec import resolve_model
from cfsql.evaluation.baselines import build_tuning_baseline, describe_tuning_baseline
from cfsql.evaluation.cross_validation import CrossValidator
from cfsql.evaluation.folds import Dataset
from cfsql.evaluation.metric_spec import MetricSpec, resolve_evaluated_model
from cfsql.evaluation.options import EvaluationOptions
from cfsql.evaluation.search import Search
from cfsql.evaluation.splits import Split
from cfsql.evaluation.strategies import SearchContext, Strategy, refine_settings, search_rating_settings
from cfsql.evaluation.tasks import TOP, Task, get_task
from cfsql.evaluation.trials import TrialRunner
from cfsql.evaluation.tuning_data import (
    MIN_QUERIES,
    count_anonymous_events,
    has_few_known_visitors,
    open_validation_runner,
    sample_users,
)
from cfsql.evaluation.tuning_record import DataProfile, TuningRecord, compute_sketch, estimate_jaccard
from cfsql.queries.popularity import add_median_frequency
from cfsql.storage import model_objects, registry
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info
from cfsql.training import limits
from cfsql.training.context import Progress, ignore_progress
from cfsql.training.engine_selection import ENGINES, get_local_engine_name
from cfsql.validation import format_settings, validate_choice

if TYPE_CHECKING:
    import pandas as pd

MAX_TRIALS = 36
# A refresh waits for a model with `auto`, so that gets AUTO_TRIAL_ROWS / (sampled rows) trials, within these bounds.
MIN_AUTO_TRIALS = 7
MAX_AUTO_TRIALS = 20
AUTO_TRIAL_ROWS = 3_000_000
# With more items, a few matrix inverses would take the time of the entire search.
MAX_EASE_ITEMS = 6_000
# The choice must still fit in memory after the number of items has grown by this factor.
EASE_GROWTH_FACTOR = 1.5
# A choice is stale once the Jaccard index of the old and the new pairs is below these.
MIN_JACCARD_WITH_DATES = 0.75
MIN_JACCARD_WITHOUT_DATES = 0.5
# The rules that change only what is stored or shown, and not which items a list has.
_OUTPUT_SETTINGS = ("store", "because")


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`. `best` is the winner, and `reason` summarizes the evidence."""

    best: Model
    tuning_record: TuningRecord

    @property
    def reason(self) -> str:
        return self.tuning_record.reason

    @property
    def metric(self) -> str:
        return self.tuning_record.metric

    @property
    def trials(self) -> pd.DataFrame:
        """Each candidate's `settings` and its value of the metric, best first."""
        import pandas as pd

        rows = [(format_settings(changes) or "as defined", value) for changes, value in self.tuning_record.trials]
        return pd.DataFrame(rows, columns=["settings", self.metric])

    def to_record(self) -> dict[str, Any]:
        """Return the value of `cf_models.tuning`."""
        return self.tuning_record.to_json()

    def __repr__(self) -> str:
        return self.reason


def is_tuning_stale(connection: Connection, entry: registry.ModelRecord, ratings_changed: bool, engine: str) -> bool:
    """Return whether `entry` has no choice yet, `engine` cannot build it, or the data has changed too much since."""
    record = TuningRecord.from_json(entry.tuning or {})
    profile = record.profile
    if profile is None:
        return True
    if record.chosen_settings.get("trend") and not record.is_cross_validated:
        return True
    if engine == "spark" and record.chosen_settings.get("similarity") == "ease":
        return True
    uses_text = get_task(entry.defined).tunes_similarity and not entry.defined.needs_ratings
    if uses_text and profile.has_text != bool(read_schema_info(connection).text_columns):
        return True
    if not ratings_changed:
        return False
    min_jaccard = MIN_JACCARD_WITH_DATES if profile.has_dates else MIN_JACCARD_WITHOUT_DATES
    data = Dataset.from_store(connection)
    if estimate_jaccard(record.sketch, compute_sketch(connection, data)) < min_jaccard:
        return True
    return profile.has_dates != DataProfile.from_dataset(connection, data).has_dates


def tune_model(
    connection: Connection,
    model: str | Model,
    options: EvaluationOptions,
    candidates: Sequence[Model] | None,
    save: bool,
) -> Tuning:
    """Tune `model` on the stored rows. With `save`, a named model stores the winner."""
    validate_choice("engine", options.engine, ENGINES)
    definition, data, metric_spec = resolve_evaluated_model(connection, model, options)
    split = Split.from_options(options, metric_spec.task)
    result = _Tuner(connection, definition, data, metric_spec, options).run_tuning(split, candidates)
    if save and isinstance(model, str):
        if definition.auto:
            # It stays a model with `auto`, whose tuned settings are only in the record.
            kept_names = set(NON_TUNABLE_SETTINGS) - result.tuning_record.chosen_settings.keys()
            definition = definition.replace(**{name: getattr(result.best, name) for name in kept_names})
        else:
            definition = result.best
        with connection.transaction():
            model_objects.define_model(connection, model, definition)
            registry.update_record(connection, model, tuning=result.to_record())
    return result


def choose_settings(
    connection: Connection, model: Model, data: Dataset, engine: str, progress: Progress = ignore_progress
) -> Tuning:
    """Tune `model` on `data` alone, with the default metric and split."""
    options = EvaluationOptions(engine=engine, progress=progress)
    metric_spec = MetricSpec.from_options(connection, data, model, options)
    return _Tuner(connection, model, data, metric_spec, options).run_tuning(Split(task=metric_spec.task))


class _Tuner:
    """One run of tuning for `model`."""

    def __init__(
        self, connection: Connection, model: Model, data: Dataset, metric_spec: MetricSpec, options: EvaluationOptions
    ) -> None:
        self._connection = connection
        self._model = model
        self._data = replace(data, schema=replace(data.schema, withdrawn=False))
        self._metric_spec = metric_spec
        if metric_spec.task.replays:
            self._metric_spec = replace(metric_spec, task=get_task(model).with_replay(repeats=model.repeats))
        self._options = options
        self._profile = DataProfile.from_dataset(connection, data)
        # The search maximizes, so errors are negated.
        self._sign = 1 if metric_spec.is_ranking else -1
        self._untuned_model = model.replace(auto=False)
        # Candidates derive from this. Stock, block lists and other rules are temporary, so they must not affect it.
        default_rules = {name: DEFAULTS[name] for name in RULE_SETTINGS if name not in _OUTPUT_SETTINGS}
        default_rules["repeats"] = model.repeats and (
            self._task.replays or get_similarity(model.similarity).counts_orders
        )
        self._base = self._untuned_model.replace(**default_rules)
        if model.auto and self._profile.has_dates and not model.needs_ratings:
            self._base = self._base.replace(trend=DEFAULT_TREND)

    @property
    def _task(self) -> Task:
        return self._metric_spec.task

    def run_tuning(self, requested_split: Split, candidates: Sequence[Model] | None = None) -> Tuning:
        connection = self._connection
        user_count = connection.fetch_scalar(sa.select(func.count(self._data.ratings.c.user_id.distinct())))
        anonymous_count = count_anonymous_events(connection, self._data)
        if user_count + anonymous_count < MIN_QUERIES and not self._task.queries_orders:
            if not (user_count or anonymous_count) and self._model.auto and self._task is TOP:
                return self._make_guest_result()
            return self._make_untuned_result(f"{user_count} users are known")

        engine_name = get_local_engine_name(self._options.engine)
        neighbor_config = resolve_model(self._model).neighbors
        with ExitStack() as stack:
            sample, fraction = stack.enter_context(sample_users(connection, self._data, neighbor_config, engine_name))
            runner, split = self._open_runner(stack, sample, requested_split, self._metric_spec)
            # The trend for visitors with no history, which a replay cannot fit.
            replay_trend: Sequence[float] = DEFAULT_TREND
            is_default_top = self._task is TOP and self._model.auto and not self._model.needs_ratings and not candidates
            if is_default_top and requested_split.kind == "auto" and has_few_known_visitors(runner, split):
                replay_spec = replace(self._metric_spec, task=self._task.with_replay(repeats=False))
                replay_runner, replay_split = self._open_runner(stack, sample, requested_split, replay_spec)
                if replay_runner.count_queries() >= MIN_QUERIES:
                    replay_trend = self._fit_trend(runner, split)
                    runner = replay_runner
                    split = replay_split

            task = runner.metric_spec.task
            query_count = runner.count_queries()
            if query_count < MIN_QUERIES:
                return self._make_untuned_result(f"{query_count} {task.query_unit}s have a row to hold out")
            counts_orders = neighbor_config.similarity.counts_orders
            validator = CrossValidator(
                runner=runner,
                has_dates=split.has_cutoff,
                is_ordered=counts_orders or (task.tunes_similarity and split.is_chronological),
                replay_trend=replay_trend if task.replays else None,
            )
            max_trials = len(candidates) if candidates else self._get_max_trials(sample)
            search = self._make_search(
                validator, max_trials, is_sampled=fraction < 1, weighs_trials=self._model.auto and not candidates
            )
            if candidates:
                winner = search.find_best([candidate.replace(auto=False) for candidate in candidates])
            else:
                winner = self._get_strategy()(search, self._base, self._make_search_context(validator, split))
        fit = validator.fits.get(winner)
        evidence = f"best of {len(search.scores)} on {split}, for {query_count:,} {task.query_unit}s"
        return self._make_tuned_result(search, winner, None if fit is None else fit.signal_summary, fraction, evidence)

    def _open_runner(
        self, stack: ExitStack, sample: Dataset, split: Split, metric_spec: MetricSpec
    ) -> tuple[TrialRunner, Split]:
        engine_name = get_local_engine_name(self._options.engine)
        split = replace(split, task=metric_spec.task)
        return stack.enter_context(
            open_validation_runner(self._connection, sample, split, metric_spec, engine_name, MAX_AUTO_TRIALS)
        )

    def _fit_trend(self, runner: TrialRunner, split: Split) -> Sequence[float]:
        """Return the trend of best-sellers that suits the queries of `runner`, or the default if those are too few."""
        if not split.has_cutoff or runner.count_queries() < MIN_QUERIES:
            return DEFAULT_TREND
        result = runner.fit_weights(self._base.replace(similarity=None), has_dates=True, is_ordered=False)
        return DEFAULT_TREND if result is None else tuple(result.settings["trend"])

    def _get_max_trials(self, sample: Dataset) -> int:
        if not self._model.auto:
            return MAX_TRIALS
        row_count = max(self._connection.count_rows(sample.ratings), 1)
        return min(MAX_TRIALS, MAX_AUTO_TRIALS, max(MIN_AUTO_TRIALS, AUTO_TRIAL_ROWS // row_count))

    def _get_strategy(self) -> Strategy:
        if not self._model.auto:
            return refine_settings
        if self._model.needs_ratings:
            return search_rating_settings
        return self._task.tuning_strategy

    def _make_search(
        self, validator: CrossValidator, max_trials: int, *, is_sampled: bool, weighs_trials: bool
    ) -> Search:
        def compute_objective(candidate: Model) -> float:
            self._options.progress("tuning", search.trial_count / (search.max_trials + 1))
            return self._sign * validator.compute_metric(candidate)

        search = Search(
            objective=compute_objective, max_trials=max_trials, is_sampled=is_sampled, weighs_trials=weighs_trials
        )
        return search

    def _make_search_context(self, validator: CrossValidator, split: Split) -> SearchContext:
        row = self._data.ratings.c
        item_count, has_varied_ratings, variance = self._connection.fetch_one(
            sa.select(
                func.count(row.item_id.distinct()),
                func.min(row.rating) < func.max(row.rating),
                func.var_pop(row.rating),
            )
        )
        sample = validator.runner.fold.train_data.ratings.c
        history_lengths = sa.select(func.count(sample.item_id).label("length")).group_by(sample.user_id).subquery()
        frequencies = sa.select(func.count(sample.user_id).label("frequency")).group_by(sample.item_id).subquery()
        median_frequency = add_median_frequency(frequencies).subquery().c.median_frequency
        allows_ease = (
            self._options.engine != "spark"
            and not self._data.schema.sessions  # which ease does not read
            and item_count <= MAX_EASE_ITEMS
            and limits.can_fit_ease(self._connection, int(item_count * EASE_GROWTH_FACTOR))
        )
        return SearchContext(
            item_count=item_count,
            median_history_length=self._connection.fetch_scalar(sa.select(func.median(history_lengths.c.length))) or 0,
            median_item_frequency=self._connection.fetch_scalar(sa.select(func.max(median_frequency))) or 0,
            rating_variance=variance or 1,
            has_varied_ratings=bool(has_varied_ratings),
            has_text=self._profile.has_text,
            is_chronological=split.is_chronological,
            has_cutoff=split.has_cutoff,
            replays=validator.runner.metric_spec.task.replays,
            allows_ease=allows_ease,
            fit_weights=validator.fit_weights,
            derive_model=validator.derive_model,
            get_concentration=validator.concentrations.__getitem__,
            baseline=self._build_baseline(),
        )

    def _build_baseline(self) -> Model:
        if not self._model.auto:
            return self._base
        return build_tuning_baseline(self._base, self._metric_spec)

    def _make_untuned_result(self, shortfall: str) -> Tuning:
        """Return the default settings. `shortfall` is a clause that counts the available queries."""
        reason = f"not tuned: only {shortfall}, and {MIN_QUERIES} are needed to judge"
        if self._base.trend and self._model.auto and self._task is TOP:
            reason += "; leans on shared buyers, then on what is selling now"
        return self._make_default_result(reason, dict(self._task.untuned_settings) if self._model.auto else {})

    def _make_guest_result(self) -> Tuning:
        """Return the similarity of `together`. With no users, only orders show which items are related."""
        settings = {name: PRESETS["together"][name] for name in ("similarity", "by_order", "a", "b", "c")}
        reason = "not tuned: every order is a guest's, so items are compared by shared orders"
        return self._make_default_result(reason, settings)

    def _make_default_result(self, reason: str, settings: dict[str, Any]) -> Tuning:
        if self._base.trend:
            settings = {"trend": self._base.trend, **settings}
        record = TuningRecord(
            reason=reason, metric=self._metric_spec.metric, chosen_settings=settings, profile=self._profile
        )
        return Tuning(self._apply_changes(settings), record)

    def _apply_changes(self, changes: dict[str, Any]) -> Model:
        """Return the model with `changes`, of which an owner's own `popularity_penalty` overrides a tuned one."""
        model = self._untuned_model.replace(**changes)
        if self._model.auto and self._model.popularity_penalty is not None:
            return model.replace(popularity_penalty=self._model.popularity_penalty)
        return model

    def _make_tuned_result(
        self, search: Search, sample_winner: Model, signal_summary: str | None, fraction: float, evidence: str
    ) -> Tuning:
        winner = _scale_to_all_users(sample_winner, fraction)
        chosen_settings = {name: value for name, value in vars(winner).items() if name not in NON_TUNABLE_SETTINGS}
        if winner.popularity_penalty is not None:
            chosen_settings["popularity_penalty"] = winner.popularity_penalty
        choice = self._describe_choice(winner, signal_summary)
        ranked_models = sorted(search.scores, key=lambda model: -search.scores[model])
        record = TuningRecord(
            reason=f"chose {choice}: {self._format_values(search, sample_winner)}; {evidence}",
            metric=self._metric_spec.metric,
            chosen_settings=chosen_settings,
            trials=[(_get_changes(self._base, model), self._sign * search.scores[model]) for model in ranked_models],
            sketch=compute_sketch(self._connection, self._data),
            profile=self._profile,
        )
        return Tuning(self._apply_changes(_get_changes(self._untuned_model, winner)), record)

    def _describe_choice(self, winner: Model, signal_summary: str | None) -> str:
        if signal_summary and winner.popularity_penalty:
            return f"a mix that {signal_summary}, with popularity_penalty={winner.popularity_penalty:g}"
        if signal_summary:
            return f"a mix that {signal_summary}"
        if self._model.auto and winner == self._build_baseline():
            return describe_tuning_baseline(self._base)
        return format_settings(_get_changes(self._base, winner)) or "the settings as they were"

    def _format_values(self, search: Search, winner: Model) -> str:
        """Format the metric of `winner`, and of those reference models that the search tried."""
        models = {self._metric_spec.format_label(): winner, "untuned": self._base}
        if self._model.auto:
            models[describe_tuning_baseline(self._base)] = self._build_baseline()
        values = {label: search.scores[model] for label, model in models.items() if model in search.scores}
        return ", ".join(f"{label} {self._sign * score:.4f}" for label, score in values.items())


def _scale_to_all_users(model: Model, fraction: float) -> Model:
    """Rescale the settings that depend on counts, for a `model` that was tuned on `fraction` of the users."""
    if get_similarity(model.similarity).is_solved and fraction < 1:
        model = model.replace(l2=model.l2 / fraction)
    if model.similarity == "walk" and model.norm_damping:
        model = model.replace(norm_damping=model.norm_damping / fraction)
    if model.lift and model.lift_trend:
        model = model.replace(lift=model.lift * fraction ** sum(model.lift_trend))
    return model


def _get_changes(base: Model, model: Model) -> dict[str, Any]:
    """Return the settings in which `model` differs from `base`, except for rules that it leaves at their defaults."""
    unset_rules = set(RULE_SETTINGS) - model.settings().keys()
    return {
        name: value for name, value in vars(model).items() if value != getattr(base, name) and name not in unset_rules
    }
