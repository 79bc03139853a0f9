"""`TuningRecord`, which `cf_models.tuning` stores, and the summaries of the data that it was tuned on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.evaluation.folds import Dataset
from cfsql.schema import SESSION_COLUMN
from cfsql.storage.connection import Connection
from cfsql.storage.defaults import has_dates

SKETCH_SIZE = 256
# Rows of a single day show no trend.
MIN_TREND_SPAN = timedelta(days=1)


@dataclass(frozen=True, kw_only=True)
class DataProfile:
    """The signals that the data has besides its (user, item) pairs."""

    has_dates: bool
    has_text: bool

    @classmethod
    def from_dataset(cls, connection: Connection, data: Dataset) -> DataProfile:
        return cls(
            has_dates=has_dates(connection, data.get_times(), MIN_TREND_SPAN), has_text=bool(data.schema.text_columns)
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> DataProfile:
        return cls(has_dates=stored["dates"], has_text=stored["words"])

    def to_json(self) -> dict[str, bool]:
        return {"dates": self.has_dates, "words": self.has_text}


@dataclass(frozen=True, kw_only=True)
class TuningRecord:
    reason: str
    metric: str
    chosen_settings: dict[str, Any]
    # Each candidate's differences from the base model, and its value of `metric`, best first.
    trials: list[tuple[dict[str, Any], float]] = field(default_factory=list)
    # From `compute_sketch`. It is empty if there was too little data to tune, so that any change makes it stale.
    sketch: list[int] = field(default_factory=list)
    # None in a record from a release that did not store it.
    profile: DataProfile | None
    # False in a record from a release that scored a fit on the queries that it was made on.
    is_cross_validated: bool = True

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> TuningRecord:
        """Parse a record of any release. Missing keys get empty values, and unknown keys are ignored."""
        profile = stored.get("offers")
        return cls(
            reason=stored.get("reason", ""),
            metric=stored.get("metric", ""),
            chosen_settings=stored.get("chosen", {}),
            trials=[(settings, value) for settings, value in stored.get("tried", [])],
            sketch=stored.get("sketch", []),
            profile=None if profile is None else DataProfile.from_json(profile),
            is_cross_validated=stored.get("cross_validated", False),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "reason": self.reason,
            "metric": self.metric,
            "tried": self.trials,
            "chosen": self.chosen_settings,
            "sketch": self.sketch,
            "offers": None if self.profile is None else self.profile.to_json(),
            "cross_validated": self.is_cross_validated,
        }


def compute_sketch(connection: Connection, data: Dataset) -> list[int]:
    """Return the bottom-k MinHash sketch of the (user, item) pairs and the anonymous (session, item) pairs."""
    # After only one round, the hashes of a user's pairs are correlated.
    queries = [sa.select(func.hash(func.hash(data.ratings.c.user_id, data.ratings.c.item_id)).label("digest"))]
    if data.events is not None and data.schema.sessions:
        row = data.events.c
        anonymous = sa.select(func.hash(func.hash(row[SESSION_COLUMN], row.item_id))).distinct()
        queries.append(anonymous.where(row.user_id.is_(None), row[SESSION_COLUMN].is_not(None)))
    digest = sa.union_all(*queries).subquery().c.digest
    return list(connection.fetch_scalar(sa.select(func.min(digest, SKETCH_SIZE))) or [])


def estimate_jaccard(left_sketch: Sequence[int], right_sketch: Sequence[int]) -> float:
    """Estimate the Jaccard index of two sets of pairs. It is 1 for two empty sets."""
    sample = set(sorted({*left_sketch, *right_sketch})[:SKETCH_SIZE])
    if not sample:
        return 1.0
    return len(sample.intersection(left_sketch, right_sketch)) / len(sample)
