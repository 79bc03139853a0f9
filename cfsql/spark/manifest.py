"""`BuildReport`, which is stored with a build's output as its manifest."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from cfsql.config.model import Model
from cfsql.errors import DataError
from cfsql.spark.executor import SparkExecutor
from cfsql.spark.location import Location

MANIFEST_PART = "manifest"
# The manifest's only column. cfsql recognizes its output by this name.
MANIFEST_COLUMN = "cfsql_manifest"
MANIFEST_FORMAT = 1


@dataclass
class BuildReport:
    """The result of a build. The field names are the keys of the manifest's JSON."""

    settings: dict[str, Any]
    scale: list[float] | None
    parts: list[str]  # all that a later build may overwrite, including emptied parts of an earlier build
    finished: bool = False
    pairs: int = 0  # the multiplications that comparing ids took
    repeats: int = 0  # the rows that repeated a (user, item) pair
    guests: int = 0  # the rows with an order and no user
    names: list[str] = field(default_factory=list)  # the axes whose `IdType` is "names"
    skipped: dict[str, int] = field(default_factory=dict)  # row counts by reason
    rows: dict[str, int] = field(default_factory=dict)  # row counts by part
    stages: dict[str, float] = field(default_factory=dict)  # seconds by stage
    notes: list[str] = field(default_factory=list)
    format: int = MANIFEST_FORMAT

    @property
    def model(self) -> Model:
        return Model.with_overrides(self.settings)

    def __str__(self) -> str:
        rows = self.rows
        results = f"{rows['neighbors']:,} neighbours"
        if "recommendations" in rows:
            results += f" and {rows['recommendations']:,} recommendations"
        lines = [
            f"Built in {sum(self.stages.values()):.1f} s: {results} from "
            f"{rows['ratings']:,} rows, {rows['users']:,} users and {rows['items']:,} items ({self.pairs:,} pairs)."
        ]
        lines += [f"Skipped {count:,}: {reason}." for reason, count in self.skipped.items()]
        if self.guests:
            lines.append(f"{self.guests:,} rows were in guests' orders.")
        if self.repeats:
            lines.append(f"{self.repeats:,} rows repeated a pair.")
        return "\n".join(lines + self.notes)


def parse_manifest(text: str, output: Location) -> BuildReport:
    record = json.loads(text)
    if record.get("format") != MANIFEST_FORMAT:
        raise DataError(f"{output} was written in format {record.get('format')}, not {MANIFEST_FORMAT}. Upgrade cfsql.")
    return BuildReport(**record)


def write_manifest(executor: SparkExecutor, output: Location, report: BuildReport, *, overwrite: bool) -> None:
    text = sa.literal(json.dumps(dataclasses.asdict(report)))
    frame = executor.to_frame(sa.select(text.label(MANIFEST_COLUMN)))
    output.get_part(MANIFEST_PART).write_frame(frame, overwrite=overwrite)


def find_manifest(executor: SparkExecutor, output: Location) -> BuildReport | None:
    """Return the manifest at `output`, or None if cfsql wrote none there."""
    location = output.get_part(MANIFEST_PART)
    files = location.list_files(executor)
    if files is None:
        return None
    is_parquet = bool(files) and all(file.endswith(".parquet") for file in files)
    if not (location.is_table or is_parquet):
        return None
    frame = location.read_frame(executor)
    if frame.columns != [MANIFEST_COLUMN]:
        return None
    row = frame.first()
    return None if row is None else parse_manifest(row[MANIFEST_COLUMN], output)
