"""The rows that a refresh writes to `cf_refreshes`."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import CfsqlError
from cfsql.pipeline.report import RefreshReport, format_error
from cfsql.schema import REFRESHES
from cfsql.storage.connection import Connection
from cfsql.storage.driver_errors import INTERRUPTED
from cfsql.storage.erasure import redact_error
from cfsql.storage.lease import Lease
from cfsql.storage.registry import get_utc_now

KILLED_MESSAGE = "The refresh was killed before it finished."
_STOPPED_MESSAGE = "The refresh was stopped before it finished."
# The columns that are copied from the `ModelReport` attribute of the same name.
_MODEL_COLUMNS = (
    "model",
    "status",
    "engine",
    "seconds",
    "ratings",
    "users",
    "items",
    "neighbors",
    "recommendations",
    "coverage",
)


class RefreshLog:
    """Logs the run that `report` describes. Its first row has status `running`, so a killed run leaves a record."""

    def __init__(self, report: RefreshReport) -> None:
        self._report = report
        self._started_at = get_utc_now()
        self._refresh_id: int | None = None

    @contextmanager
    def track_run(self, lease: Lease) -> Iterator[None]:
        """Log the start of a block, and its failure, and set `report.seconds`. The caller holds the refresh lock."""
        start_time = time.perf_counter()
        with lease.acquire() as connection, connection.transaction():
            self._record_start(connection)
        try:
            yield
        except BaseException as error:
            self._report.seconds = time.perf_counter() - start_time
            was_stopped = not isinstance(error, Exception) or str(error) == INTERRUPTED
            message = _STOPPED_MESSAGE if was_stopped else format_error(error)
            # If this fails too, the next run marks this one as killed.
            with suppress(CfsqlError), lease.acquire() as connection:
                self._record_failure(connection, message)
            raise
        self._report.seconds = time.perf_counter() - start_time

    def record_models(self, connection: Connection) -> None:
        """Insert a row for each model in the report."""
        for model in self._report.models:
            row = {column: getattr(model, column) for column in _MODEL_COLUMNS}
            row["stages"] = json.dumps(self._report.stages | model.stages)
            if model.error:
                row["error"] = redact_error(sa.literal(model.error))
            self._insert_row(connection, row)

    def record_success(self, connection: Connection) -> None:
        connection.execute(sa.delete(REFRESHES).where(self._is_running_row()))

    def _record_start(self, connection: Connection) -> None:
        # Under the refresh lock, any other run with status `running` is dead.
        dead_runs = sa.update(REFRESHES).where(REFRESHES.c.status == "running")
        connection.execute(dead_runs.values(status="failed", error=KILLED_MESSAGE))
        self._refresh_id = connection.fetch_scalar(sa.select(func.coalesce(func.max(REFRESHES.c.refresh_id), 0) + 1))
        self._insert_row(connection, {"status": "running"})

    def _record_failure(self, connection: Connection, message: str) -> None:
        stages = dict(self._report.stages)
        for model in self._report.models:
            for stage, seconds in model.stages.items():
                stages[f"{model.model} {stage}"] = seconds
        failure = sa.update(REFRESHES).values(
            status="failed",
            error=redact_error(sa.literal(message)),
            seconds=self._report.seconds,
            stages=json.dumps(stages),
        )
        connection.execute(failure.where(self._is_running_row()))

    def _is_running_row(self) -> sa.ColumnElement[bool]:
        return sa.and_(REFRESHES.c.refresh_id == self._refresh_id, REFRESHES.c.status == "running")

    def _insert_row(self, connection: Connection, row: dict[str, object]) -> None:
        values = {column: value for column, value in row.items() if value is not None}
        insert = sa.insert(REFRESHES).values(refresh_id=self._refresh_id, started_at=self._started_at, **values)
        connection.execute(insert)
