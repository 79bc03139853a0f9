"""The options of `evaluate` and `tune`, which `docs/evaluation.md` defines. This module is quick to import."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any, TypeAlias, TypedDict

from cfsql.config.model import Model
from cfsql.training.context import Progress, ignore_progress

# The models of a comparison. The keys of a mapping name them in the result.
Models: TypeAlias = Sequence[str | Model] | Mapping[str, str | Model]
DEFAULT_LIST_LENGTH = 10


class EvaluateKeywords(TypedDict, total=False):
    """The keyword options of `Database.evaluate`."""

    cutoff: datetime | date | str | None
    horizon: timedelta | str | None
    windows: int
    split: str
    holdout: float | None
    folds: int | None
    seed: int
    test: Any
    metric: str | None
    n: int
    relevant: float | None
    engine: str
    report: str | os.PathLike[str] | None
    progress: Progress


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """The options as the caller passed them. `MetricSpec` and `Split` validate them."""

    metric: str | None = None
    n: int = DEFAULT_LIST_LENGTH
    relevant: float | None = None
    split: str = "auto"
    holdout: float | None = None
    folds: int | None = None
    seed: int = 0
    cutoff: datetime | date | str | None = None
    horizon: timedelta | str | None = None
    windows: int = 1
    engine: str = "auto"
    progress: Progress = ignore_progress
