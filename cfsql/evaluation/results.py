"""The results of `evaluate`. In each record, `model` and `baseline` are the two values of a metric."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from cfsql.config.model import Model
from cfsql.errors import ConfigError
from cfsql.evaluation.metric_spec import MetricSpec
from cfsql.evaluation.report import write_report
from cfsql.expressions import DECIMALS
from cfsql.validation import suggest_choice, validate_choice

if TYPE_CHECKING:
    import pandas as pd


class MetricResult(NamedTuple):
    """`low` and `high` are the 95% confidence interval of `difference`, which is `model` minus `baseline`."""

    metric: str
    model: float
    baseline: float
    difference: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_values(cls, metric: str, model: float, baseline: float, margin: float | None = None) -> MetricResult:
        difference = round(model - baseline, DECIMALS) + 0.0  # equal sums differ in their last bits; + 0.0 avoids -0.0
        result = cls(metric=metric, model=model, baseline=baseline, difference=difference)
        if margin is None:
            return result
        return result._replace(low=difference - margin, high=difference + margin)


class HistoryGroup(NamedTuple):
    """The primary metric of the users who have from `min_rows` to `max_rows` training rows."""

    min_rows: int
    max_rows: int
    users: int
    model: float
    baseline: float

    @property
    def name(self) -> str:
        if self.min_rows == self.max_rows:
            return "1 row" if self.min_rows == 1 else f"{self.min_rows:,} rows"
        return f"{self.min_rows:,} to {self.max_rows:,} rows"


class Segment(NamedTuple):
    """The primary metric of some of the users, or of one time window."""

    name: str
    users: int
    model: float
    baseline: float


class Example(NamedTuple):
    """The titles of one user's latest items, of the recommended items, and of the relevant test items."""

    user: object
    history: list[str]
    recommendations: list[tuple[str, bool]]  # each with whether it is a hit
    relevant_items: list[str]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One model beside its baseline. `evaluation["ndcg"]` is the model's value, and `metrics` has all values."""

    name: str
    model: Model
    metric_spec: MetricSpec
    split: str
    users: int
    measures: list[MetricResult]
    groups: list[HistoryGroup]
    tuned: str | None
    baseline: str
    audiences: dict[str, Segment]  # "known" and "new" users, or in a replay, "repeated" and "new" items
    audience_groups: dict[str, list[HistoryGroup]]  # in a replay, `groups` for each of `audiences`
    windows: list[Segment]
    examples: list[Example]

    @property
    def metrics(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.table_measures).set_index("metric")

    @property
    def table_measures(self) -> list[MetricResult]:
        """`measures` without MRR, unless it was requested or each query has one target, which is what it suits."""
        if self.metric_spec.task.replays or self.metric_spec.metric == "mrr":
            return self.measures
        return [result for result in self.measures if result.metric != "mrr"]

    def measure(self, metric: str) -> MetricResult:
        results = {result.metric: result for result in self.measures}
        if metric not in results:
            raise ConfigError(f"{metric!r} was not measured. {suggest_choice(metric, results)}")
        return results[metric]

    def __getitem__(self, metric: str) -> float:
        return self.measure(metric).model

    @property
    def verdict(self) -> str:
        result = self.measure(self.metric_spec.metric)
        values = self._format_values(result)
        if result.low is None or result.high is None:
            return f"One user is too few to compare {self.name} with {self.baseline}: {values}."
        is_significant = result.low > 0 or result.high < 0
        if not is_significant:
            outcome = "cannot be told from"
        elif (result.difference > 0) == self.metric_spec.is_ranking:
            outcome = "beats"
        else:
            outcome = "loses to"
        interval = f"95% interval {result.low:+.4f} to {result.high:+.4f}"
        evidence = f"{result.difference:+.4f}, {interval}; {self.users:,} {self.metric_spec.task.query_unit}s"
        return f"{self.name} {outcome} {self.baseline}: {values} ({evidence})."

    @property
    def summary(self) -> str:
        """The split, the primary metric of each user segment and of each window, and the verdict."""
        noun = "items" if self.metric_spec.task.replays else "users"
        labeled_segments: list[tuple[str, Segment | HistoryGroup]] = []
        for name, segment in self.audiences.items():
            labeled_segments.append((f"{name.capitalize()} {noun}", segment))
            labeled_segments += [(f"  after {group.name}", group) for group in self.audience_groups.get(name, ())]
        if len(self.windows) > 1:
            labeled_segments += [(window.name, window) for window in self.windows]
        lines = [f"{label} ({segment.users:,}): {self._format_values(segment)}." for label, segment in labeled_segments]
        return "\n".join([f"Held out: {self.split}.", *lines, self.verdict])

    def _format_values(self, result: MetricResult | Segment | HistoryGroup) -> str:
        return f"{self.metric_spec.format_label()} {result.model:.4f} against {result.baseline:.4f}"

    def save_report(self, path: str | Path) -> None:
        """Write one self-contained HTML page."""
        write_report({self.metric_spec.task.name: [self]}, Path(path))

    def __repr__(self) -> str:
        return f"{_format_table(self.metrics)}\n{self.summary}"


@dataclass(frozen=True)
class Comparison:
    """Several models on the same rows. `comparison["top"]` is the `Evaluation` of one."""

    results: dict[str, Evaluation]

    def __getitem__(self, name: str) -> Evaluation:
        return self.results[validate_choice("model", name, self.results)]

    def _group_by_task(self) -> dict[str, list[Evaluation]]:
        groups: dict[str, list[Evaluation]] = {}
        for result in self.results.values():
            groups.setdefault(result.metric_spec.task.name, []).append(result)
        return groups

    @property
    def metrics(self) -> pd.DataFrame:
        """For each task, a row for each model and then a row for each baseline."""
        import pandas as pd

        rows: dict[str, dict[str, float]] = {}
        groups = self._group_by_task()
        for task_name, results in groups.items():
            for result in results:
                rows[result.name] = _get_metric_values(result, "model")
            for result in results:
                label = f"{result.baseline} ({task_name})" if len(groups) > 1 else result.baseline
                rows.setdefault(label, _get_metric_values(result, "baseline"))
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")

    @property
    def summary(self) -> str:
        """Each distinct split, and each verdict."""
        lines = []
        for result in self.results.values():
            lines += [f"Held out: {result.split}.", result.verdict]
        return "\n".join(dict.fromkeys(lines))

    def save_report(self, path: str | Path) -> None:
        """Write one self-contained HTML page."""
        write_report(self._group_by_task(), Path(path))

    def __repr__(self) -> str:
        return f"{_format_table(self.metrics)}\n{self.summary}"


def _get_metric_values(evaluation: Evaluation, side: Literal["model", "baseline"]) -> dict[str, float]:
    """Return each metric, and the primary metric of each user segment."""
    values = {result.metric: getattr(result, side) for result in evaluation.table_measures}
    for name, segment in evaluation.audiences.items():
        values[f"{evaluation.metric_spec.metric}_{name}"] = getattr(segment, side)
    return values


def _format_table(frame: pd.DataFrame) -> str:
    return frame.to_string(float_format="{:.4f}".format, na_rep="")
