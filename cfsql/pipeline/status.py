"""A store's freshness: each model's age and pending changes, and the last error."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.pipeline.diagnostics import collect_warnings
from cfsql.pipeline.lock import is_refreshing
from cfsql.pipeline.planning import Inputs, has_changed_sql, list_changes
from cfsql.pipeline.refresh_log import KILLED_MESSAGE
from cfsql.queries.freshness import count_changed_users
from cfsql.queries.sessions import count_anonymous_rows
from cfsql.queries.timestamps import is_dated
from cfsql.schema import CATALOG, EVENTS, MODELS, RATINGS, REFRESHES, declare_events
from cfsql.storage import metadata, model_objects, registry
from cfsql.storage.connection import Connection
from cfsql.storage.registry import ModelRecord
from cfsql.targets import exports
from cfsql.targets.postgres import deployments

# The inputs whose changes can be attributed to users.
_USER_INPUTS = frozenset({"ratings", "events", "dismissed"})


@dataclass(frozen=True)
class ModelStatus:
    """`age` is the seconds since a refresh last built the model or confirmed that it was up to date.

    `missing` names its tables, views and macros that have been dropped. `error` is why its last build failed.
    """

    model: str
    refreshed_at: datetime | None
    age: float | None
    pending: str | None
    changed_users: int | None
    tuned: str | None
    missing: list[str]
    error: str | None
    notes: list[str]

    def __str__(self) -> str:
        lines = [f"{self.model}: {self._format_freshness()}"]
        if self.missing:
            lines.append(f"missing until the next refresh: {', '.join(self.missing)}")
        if self.error:
            lines.append(f"its last build failed: {self.error}")
        if self.tuned and self.age is not None:
            lines.append(self.tuned)
        return "\n  ".join(lines + self.notes)

    def _format_freshness(self) -> str:
        if self.age is None:
            return "never built"
        age = f"refreshed {timedelta(seconds=round(self.age))} ago"
        if not self.pending:
            return f"{age}, up to date"
        user_count = f" ({self.changed_users:,} users)" if self.changed_users else ""
        return f"{age}, changes pending in {self.pending}{user_count}"


@dataclass(frozen=True)
class Status:
    """`failing` is whether the latest finished run is the one that gave `last_error`."""

    ratings: int
    anonymous_events: int
    catalog_items: int
    models: list[ModelStatus]
    published: str | None
    exports: list[str]
    deployments: list[str]
    running: bool
    failing: bool
    last_error: str | None
    last_error_at: datetime | None
    newest_event_at: datetime | None

    def __str__(self) -> str:
        lines = [f"{self.ratings:,} ratings or purchases, and {self.catalog_items:,} catalogue items"]
        if self.anonymous_events:
            lines.append(f"{self.anonymous_events:,} events of anonymous visitors")
        if self.newest_event_at is not None:
            lines.append(f"the newest event is from {_format_time(self.newest_event_at)}")
        lines += map(str, self.models)
        if self.published:
            lines.append(f"publishes to {self.published}")
        lines += [f"exports to {target}" for target in self.exports]
        lines += [f"deploys {deployment}" for deployment in self.deployments]
        if self.running:
            lines.append("a refresh is running")
        if self.last_error_at is not None:
            recovery = "" if self.failing else ", since recovered"
            lines.append(f"last error ({_format_time(self.last_error_at)}{recovery}): {self.last_error}")
        return "\n".join(lines)

    def problems(self, max_age: float = math.inf, max_data_age: float | None = None) -> list[str]:
        """Return the reasons why the store is unhealthy, if any.

        `max_age` limits the seconds since each model's refresh, and `max_data_age` those since the newest event.
        """
        problems: list[str | None] = []
        if not self.models:
            problems.append("there are no models")
        if max_data_age is not None:
            problems.append(_find_data_age_problem(self.newest_event_at, max_data_age))
        problems += [_find_model_problem(model, max_age) for model in self.models]
        is_model_error = any(model.error == self.last_error for model in self.models)
        if self.failing and not is_model_error:
            problems.append(f"the last refresh failed: {str(self.last_error).rstrip('.')}")
        return [problem for problem in problems if problem is not None]


def _format_time(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M} UTC"


def _find_data_age_problem(newest_event_at: datetime | None, max_data_age: float) -> str | None:
    if newest_event_at is None:
        return "no row has a time, so the data's age is unknown"
    data_age = (registry.get_utc_now() - newest_event_at).total_seconds()
    if data_age > max_data_age:
        return f"the newest event is {data_age:,.0f} s old, from {_format_time(newest_event_at)}"
    return None


def _find_model_problem(status: ModelStatus, max_age: float) -> str | None:
    if status.error:
        return f"{status.model} could not be built: {status.error.rstrip('.')}"
    if status.age is None:
        return f"{status.model} has never been built"
    if status.missing:
        return f"{status.model} has lost {', '.join(status.missing)}"
    if status.age > max_age:
        return f"{status.model} was last refreshed {status.age:,.0f} s ago"
    return None


class _ModelHistory(NamedTuple):
    last_success_at: datetime | None = None
    latest_error: str | None = None  # None if the model's latest run succeeded


class _LastFailure(NamedTuple):
    message: str | None = None
    started_at: datetime | None = None
    is_latest_run: bool = False


def get_status(connection: Connection, path: Path | None) -> Status:
    inputs = Inputs.from_store(connection)
    is_running = path is not None and is_refreshing(path)
    histories = _read_model_histories(connection)
    last_failure = _read_last_failure(connection, is_running)
    model_statuses = [
        _get_model_status(connection, record, inputs, histories.get(name, _ModelHistory()))
        for name, record in registry.list_records(connection).items()
    ]
    anonymous_count = 0
    if inputs.schema.sessions:
        anonymous_count = connection.fetch_scalar(count_anonymous_rows(declare_events(EVENTS.name, sessions=True)))
    return Status(
        ratings=inputs.rating_count,
        anonymous_events=anonymous_count,
        catalog_items=connection.count_rows(CATALOG),
        models=model_statuses,
        published=metadata.get_published_path(connection),
        exports=[str(export.destination) for export in exports.list_saved_exports(connection)],
        deployments=[str(deployment) for deployment in deployments.list_saved_deployments(connection)],
        running=is_running,
        failing=last_failure.is_latest_run,
        last_error=last_failure.message,
        last_error_at=last_failure.started_at,
        newest_event_at=_read_newest_time(connection, has_events=inputs.events is not None),
    )


def _read_model_histories(connection: Connection) -> dict[str, _ModelHistory]:
    runs = REFRESHES.c
    query = sa.select(
        runs.model,
        func.max(runs.started_at).filter(runs.status != "failed"),
        func.arg_max_null(runs.error, runs.refresh_id),
    )
    rows = connection.fetch_all(query.group_by(runs.model))
    return {name: _ModelHistory(last_success_at, latest_error) for name, last_success_at, latest_error in rows}


def _read_last_failure(connection: Connection, is_running: bool) -> _LastFailure:
    runs = REFRESHES.c
    # If no refresh holds the lock, a row with status `running` belongs to a killed one.
    failed_statuses = ["failed"] if is_running else ["failed", "running"]
    # The failure of a model no longer counts once that model is dropped.
    is_relevant = runs.model.is_(None) | runs.model.in_(sa.select(MODELS.c.name))
    is_failure = runs.status.in_(failed_statuses) & is_relevant
    query = sa.select(runs.refresh_id, func.coalesce(runs.error, KILLED_MESSAGE), runs.started_at).where(is_failure)
    failures = connection.fetch_all(query.order_by(runs.refresh_id.desc()).limit(1))
    if not failures:
        return _LastFailure()
    ((refresh_id, message, started_at),) = failures
    is_finished = is_failure | runs.model.is_not(None)
    latest_id = connection.fetch_scalar(sa.select(func.max(runs.refresh_id)).where(is_finished))
    return _LastFailure(message, started_at, is_latest_run=refresh_id == latest_id)


def _read_newest_time(connection: Connection, *, has_events: bool) -> datetime | None:
    """Return the latest time of any rating or event, other than dates in the future."""
    columns = [RATINGS.c.rated_at]
    if has_events:
        columns.append(EVENTS.c.happened_at)
    latest_times = [connection.fetch_scalar(sa.select(func.max(column)).where(is_dated(column))) for column in columns]
    return max(filter(None, latest_times), default=None)


def _get_model_status(
    connection: Connection, record: ModelRecord, inputs: Inputs, history: _ModelHistory
) -> ModelStatus:
    tuning_reason = (record.tuning or {}).get("reason")
    if record.built is None or record.refreshed_at is None:
        return ModelStatus(
            model=record.name,
            refreshed_at=None,
            age=None,
            pending="never built",
            changed_users=None,
            tuned=tuning_reason,
            missing=[],
            error=history.latest_error,
            notes=[],
        )

    spec = record.spec
    tables = record.get_tables(inputs.schema)
    changes = list_changes(inputs, record)
    if not changes and has_changed_sql(inputs, record):
        changes.append("formulas")
    missing_objects = model_objects.find_missing_objects(connection, record)
    changed_user_count = 0
    if missing_objects:
        changes.append("objects")
    elif _USER_INPUTS.intersection(changes):
        changed_user_count = connection.fetch_scalar(count_changed_users(spec.interactions, tables))
    warnings = []
    if not missing_objects and not history.latest_error:
        warnings = collect_warnings(
            connection, spec, tables, is_auto=record.defined.auto, is_catalog_unchanged="catalog" not in changes
        )
    verified_at = max(record.refreshed_at, history.last_success_at or record.refreshed_at)
    return ModelStatus(
        model=record.name,
        refreshed_at=record.refreshed_at,
        age=(registry.get_utc_now() - verified_at).total_seconds(),
        pending=", ".join(changes) or None,
        changed_users=changed_user_count,
        tuned=tuning_reason,
        missing=missing_objects,
        error=history.latest_error,
        notes=warnings,
    )
