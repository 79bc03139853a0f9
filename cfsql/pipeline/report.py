"""The reports that a refresh returns."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from cfsql.storage.connection import Connection

# The type of a lease's `acquire` method.
StoreAcquirer: TypeAlias = Callable[[], AbstractContextManager[Connection]]

# The values of `ModelReport.status` for a model whose tables a refresh replaces.
REBUILT_STATUSES = ("built", "rescored")


@dataclass
class ModelReport:
    """`status` is `built`, `rescored` (the neighbours were reused), `unchanged`, or `failed` with an `error`.

    `coverage` is the fraction of rated items that are in some stored list. `stages` are in seconds.
    """

    model: str
    status: str
    engine: str | None = None
    ratings: int | None = None
    users: int | None = None
    items: int | None = None
    neighbors: int | None = None
    recommendations: int | None = None
    coverage: float | None = None
    tuned: str | None = None
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    stages: dict[str, float] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())

    def __str__(self) -> str:
        if self.status == "unchanged":
            return f"{self.model}: nothing has changed, so nothing was done"
        if self.status == "failed":
            return f"{self.model}: failed, and stays as it was: {self.error}"
        outputs = f"{self.neighbors:,} neighbours"
        if self.recommendations:
            outputs += f" and {self.recommendations:,} recommendations"
        summary = (
            f"{self.status} in {self.seconds:.1f} s ({self.engine} engine): "
            f"{outputs} from {self.ratings:,} rows, {self.users:,} users and {self.items:,} items"
        )
        return "\n".join(f"{self.model}: {line}" for line in (summary, self.tuned, *self.notes) if line)


@dataclass
class RefreshReport:
    """`stages` has the seconds spent outside the models: sources, copying, publishing, exports and deployments."""

    models: list[ModelReport] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    published: str | None = None
    exported: list[str] = field(default_factory=list)
    deployed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0
    stages: dict[str, float] = field(default_factory=dict)

    @property
    def changed(self) -> bool:
        """Whether any model was built or rescored."""
        return any(model.status in REBUILT_STATUSES for model in self.models)

    def __getitem__(self, name: str) -> ModelReport:
        return {model.model: model for model in self.models}[name]

    def __str__(self) -> str:
        lines = [*self.sources, *map(str, self.models)]
        if self.published:
            lines.append(f"published {self.published}")
        lines += [*self.exported, *self.deployed, *self.notes]
        return "\n".join(lines) or "There are no models to refresh."

    __repr__ = __str__


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def time_stage(stages: dict[str, float], stage: str) -> Iterator[None]:
    """Add the duration of a block, in seconds, to `stages[stage]`."""
    start_time = time.perf_counter()
    try:
        yield
    finally:
        stages[stage] = round(stages.get(stage, 0) + time.perf_counter() - start_time, 4)
