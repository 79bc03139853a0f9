"""Evaluations as one HTML page, with no scripts and no external resources."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from cfsql.errors import ConfigError
from cfsql.validation import format_settings

METRIC_DESCRIPTIONS = {
    "ndcg": "Hits, weighted towards the top of the list; 1 is a perfect list.",
    "precision": "The fraction of a list that is relevant.",
    "recall": "The fraction of a user's relevant items that are in the list.",
    "hit_rate": "The fraction of users with at least one hit.",
    "mrr": "The mean of 1 / the rank of the first hit, which is 0 for a list with none.",
    "ips_ndcg": "NDCG in which a hit counts for less, the more popular its item is.",
    "coverage": "The fraction of items that are in any list.",
    "popularity_bias": "The fraction of users who already have the average recommended item.",
    "concentration": "The fraction of lists that have the most-listed item; lower is more varied.",
    "rmse": "Root mean squared error of the predicted ratings; lower is better.",
    "mae": "Mean absolute error of the predicted ratings; lower is better.",
}


def validate_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise ConfigError(f"Cannot write a report to {path}. Name an .html file in a directory that exists.")


def write_report(evaluations_by_task: Mapping[str, Sequence[object]], path: Path) -> None:
    validate_report_path(path)
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(
        evaluations_by_task=evaluations_by_task,
        evaluations=[evaluation for group in evaluations_by_task.values() for evaluation in group],
        descriptions=METRIC_DESCRIPTIONS,
        format_settings=format_settings,
    )
    path.write_text(page, encoding="utf-8")
