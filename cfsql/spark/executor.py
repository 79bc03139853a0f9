"""`SparkExecutor`, through which all SQL runs on Spark, with the temporary views and settings of one operation."""

from __future__ import annotations

import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.spark import to_spark
from cfsql.schema import ModelTables, SchemaInfo, declare_table
from cfsql.spark.session import DataFrame, SparkSession

log = logging.getLogger("cfsql.sql")

# These only save time or memory, so a session may refuse them.
SESSION_SETTINGS = {
    # A row of packed cells is large, and a batch of them has to fit in a worker's memory.
    "spark.sql.execution.arrow.maxRecordsPerBatch": "2000",
    # Above this list length, which is 1,000 by default, Spark would shuffle entire lists before truncating them.
    "spark.sql.optimizer.windowGroupLimitThreshold": str(2**31 - 1),
}
# A query that is between two stages misses a single interrupt.
INTERRUPT_ATTEMPTS = 4
INTERRUPT_INTERVAL_SECONDS = 0.25


class SparkExecutor:
    """Runs queries from the driver. It is unrelated to the executor processes of a cluster."""

    def __init__(self, session: SparkSession) -> None:
        self.session = session
        self.prefix = f"cf_{uuid.uuid4().hex[:12]}"  # unique, because operations may share a session
        self.view_names: set[str] = set()

    def declare_tables(self, schema: SchemaInfo, *, has_events: bool = False, has_pairs: bool = False) -> ModelTables:
        """Return tables that the query builders can read once `create_view` has been called with their suffixes."""
        return ModelTables(
            prefix=self.prefix,
            schema=schema,
            ratings_name=self._get_view_name("ratings"),
            in_duckdb=False,
            events_name=self._get_view_name("events") if has_events else None,
            pairs_name=self._get_view_name("pairs") if has_pairs else None,
        )

    def _get_view_name(self, suffix: str) -> str:
        return f"{self.prefix}_{suffix}"

    def to_frame(self, query: sa.SelectBase) -> DataFrame:
        sql = to_spark(query)
        log.debug("%s", sql)
        return self.session.sql(sql)

    def fetch_rows(self, query: sa.SelectBase) -> list[Any]:
        """Collect pyspark `Row`s on the driver. Use it only for counts and examples."""
        return list(self.to_frame(query).collect())

    def fetch_scalar(self, query: sa.SelectBase) -> Any:
        ((value,),) = self.fetch_rows(query)
        return value

    def count_rows(self, relation: sa.FromClause) -> int:
        return int(self.fetch_scalar(sa.select(func.count()).select_from(relation)))

    def create_view(self, suffix: str, frame: DataFrame) -> sa.TableClause:
        """Create or replace a temporary view of `frame`. Nothing is computed."""
        name = self._get_view_name(suffix)
        frame.createOrReplaceTempView(name)
        self.view_names.add(name)
        return declare_table(name, *frame.columns)

    def read_parquet(self, url: str) -> DataFrame:
        return self.session.read.parquet(escape_glob(url))


def escape_glob(path: str) -> str:
    """Escape `path` for Spark's readers, which take it as a glob pattern."""
    return re.sub(r"([][{}*?\\])", r"\\\1", path)


def _call_ignoring_errors(function: Callable[..., object], *arguments: str) -> None:
    with suppress(Exception):  # cleaning up a failed session must not hide the original error
        function(*arguments)


@contextmanager
def open_executor(session: SparkSession) -> Iterator[SparkExecutor]:
    """Yield an executor. Afterwards, restore the settings of `session` and drop the executor's views."""
    executor = SparkExecutor(session)
    with ExitStack() as stack:
        for key, value in SESSION_SETTINGS.items():
            with suppress(Exception):
                stack.callback(_call_ignoring_errors, session.conf.set, key, session.conf.get(key))
                session.conf.set(key, value)
        _call_ignoring_errors(session.addTag, executor.prefix)
        stack.callback(_call_ignoring_errors, session.removeTag, executor.prefix)
        try:
            yield executor
        except KeyboardInterrupt:
            # The cluster would otherwise continue, and write its output.
            for _ in range(INTERRUPT_ATTEMPTS):
                _call_ignoring_errors(session.interruptTag, executor.prefix)
                time.sleep(INTERRUPT_INTERVAL_SECONDS)
            raise
        finally:
            for name in executor.view_names:
                _call_ignoring_errors(session.catalog.dropTempView, name)
