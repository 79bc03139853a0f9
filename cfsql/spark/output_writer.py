"""Writing the parts of a build, without overwriting anything that cfsql did not write."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from contextlib import redirect_stdout
from urllib.parse import unquote, urlsplit

from cfsql.errors import StoreError
from cfsql.spark.executor import SparkExecutor
from cfsql.spark.location import Location
from cfsql.spark.manifest import MANIFEST_PART, BuildReport, find_manifest, write_manifest
from cfsql.spark.session import DataFrame


def find_replaceable_parts(
    executor: SparkExecutor, output: Location, parts: Iterable[str], source: DataFrame, *, replace: bool
) -> set[str]:
    """Return the parts of an earlier build at `output`. Raise if a write would destroy `source` or any other data."""
    previous = find_manifest(executor, output)
    if previous is not None and not replace:
        raise StoreError(f"{output} contains an earlier build. Choose a new output, or give replace=True (--replace).")
    replaceable_parts = set() if previous is None else {MANIFEST_PART, *previous.parts}
    source_files = set(source.inputFiles())
    # A cached frame lists no files, but its plan still names the directories that it reads.
    with redirect_stdout(io.StringIO()) as source_plan:
        source.explain("formatted")
    for part in sorted({MANIFEST_PART, *parts, *replaceable_parts}):
        location = output.get_part(part)
        files = location.list_files(executor)
        if files is None:
            continue
        if part not in replaceable_parts:
            raise StoreError(f"{location} exists, and cfsql did not write it. Choose another output.")
        if files & source_files or _mentions_directory(source_plan.getvalue(), files):
            raise StoreError(f"The ratings are read from {location}, which would be replaced. Choose another output.")
    return replaceable_parts


def _mentions_directory(plan: str, files: set[str]) -> bool:
    """Return whether a query `plan` has the path of a directory that contains one of `files`."""
    directories = set()
    for file in files:
        directory, _, _ = urlsplit(file).path.rpartition("/")
        directories |= {directory, unquote(directory)}
    return any(re.search(rf"{re.escape(directory)}(?![\w.-])", plan) for directory in directories)


class OutputWriter:
    """Writes each part to `output`, and records it in `report`."""

    def __init__(
        self, executor: SparkExecutor, output: Location, report: BuildReport, replaceable_parts: set[str]
    ) -> None:
        self._executor = executor
        self._output = output
        self._report = report
        self._replaceable_parts = replaceable_parts

    def start_build(self) -> None:
        """Mark the output as unfinished, so that an import cannot mix the parts of two builds."""
        obsolete_parts = sorted(self._replaceable_parts - {MANIFEST_PART, *self._report.parts})
        self._report.parts += obsolete_parts
        write_manifest(self._executor, self._output, self._report, overwrite=MANIFEST_PART in self._replaceable_parts)
        # Spark cannot delete a directory, so these are emptied. Their rows could be mistaken for this build's.
        for part in obsolete_parts:
            self._output.get_part(part).write_frame(self._executor.session.range(0), overwrite=True)

    def write_part(self, part: str, frame: DataFrame) -> None:
        """Write `frame`, and create the view `part` over the written files, which keeps later query plans short."""
        location = self._output.get_part(part)
        location.write_frame(frame, overwrite=part in self._replaceable_parts)
        view = self._executor.create_view(part, location.read_frame(self._executor))
        self._report.rows[part] = self._executor.count_rows(view)

    def finish_build(self) -> None:
        self._report.finished = True
        write_manifest(self._executor, self._output, self._report, overwrite=True)
