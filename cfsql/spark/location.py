"""`Location`: where a build reads its ratings or writes its output."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from cfsql.errors import ConfigError
from cfsql.spark.errors import redact_secrets
from cfsql.spark.executor import SparkExecutor, escape_glob
from cfsql.spark.session import DataFrame

TABLE_PREFIX = "table:"


def to_file_url(path: Path) -> str:
    """Add a scheme, without which a cluster would use its default file system. Hadoop decodes no %-escapes."""
    return f"file://{path.as_posix()}"


@dataclass(frozen=True)
class Location:
    """A Spark table, or Parquet at a URL or a local path. `name` is the table's name or the URL."""

    name: str
    is_table: bool = False
    local_path: Path | None = None

    @classmethod
    def from_argument(cls, value: object) -> Location:
        text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
        if not text:
            raise ConfigError(f"{value!r} is not a location. Give a path, a URL, or a table as 'table:shop.ratings'.")
        if text.startswith(TABLE_PREFIX):
            return cls(text.removeprefix(TABLE_PREFIX), is_table=True)
        if re.match(r"[a-z][a-z0-9+.-]+:/", text):
            return cls(text.rstrip("/"))
        path = Path(text).expanduser().resolve()
        return cls(to_file_url(path), local_path=path)

    def __str__(self) -> str:
        if self.is_table:
            return TABLE_PREFIX + self.name
        return str(self.local_path or redact_secrets(self.name))

    def get_part(self, part: str) -> Location:
        """Return the location of one `part` of the build at this location."""
        if self.is_table:
            return Location(f"{self.name}_{part}", is_table=True)
        return Location(f"{self.name}/{part}", local_path=self.local_path and self.local_path / part)

    def read_frame(self, executor: SparkExecutor) -> DataFrame:
        if self.is_table:
            return executor.session.table(self.name)
        return executor.read_parquet(self.name)

    def write_frame(self, frame: DataFrame, *, overwrite: bool) -> None:
        writer = frame.write.mode("overwrite" if overwrite else "error")
        if self.is_table:
            writer.saveAsTable(self.name)
        else:
            writer.parquet(self.name)

    def list_files(self, executor: SparkExecutor) -> set[str] | None:
        """Return the URLs of the files at this location, or None if it does not exist."""
        from pyspark.errors import AnalysisException

        try:
            if self.is_table:
                return set(self.read_frame(executor).inputFiles())
            reader = executor.session.read.format("binaryFile").option("recursiveFileLookup", True)
            return set(reader.load(escape_glob(self.name)).inputFiles())
        except AnalysisException as error:
            if error.getCondition() in ("PATH_NOT_FOUND", "TABLE_OR_VIEW_NOT_FOUND"):
                return None
            raise
