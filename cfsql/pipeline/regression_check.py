"""Refusing to deliver a result that has shrunk sharply, in one refresh or gradually over several."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

from cfsql.errors import CollapseError, QueryError
from cfsql.queries.candidates import get_filtered_items
from cfsql.queries.rules import Rules
from cfsql.schema import RATINGS, ModelTables
from cfsql.storage import metadata, model_objects
from cfsql.storage.connection import Connection
from cfsql.storage.registry import ModelRecord

# A smaller count can halve by chance.
MIN_COMPARABLE_SIZE = 20
# Parts of the series keys that are stored in cf_settings.
_RATINGS_KEY = "ratings"
_CANDIDATES_KEY = "items on offer"
_PERSONALIZED_KEY = "personal picks"


@dataclass(frozen=True, kw_only=True)
class _Measurement:
    series: str
    description: str
    size: int
    may_be_zero: bool = True


def check_sizes(connection: Connection, failed_models: Collection[str]) -> None:
    """Raise CollapseError if a size is under half its recent maximum. Of `failed_models`, only `top` is checked."""
    measurements = [_measure_ratings(connection)]
    for record, tables in model_objects.list_built_models(connection):
        if record.name in failed_models and record.name != "top":
            continue
        try:
            measurements += _measure_model(connection, record, tables)
        except QueryError as error:
            cause = str(error).splitlines()[0]
            raise _build_collapse_error(f"The model {record.name!r} can no longer answer ({cause})") from error
    for measurement in measurements:
        _check_measurement(measurement, metadata.get_recent_maximum(connection, measurement.series))


def record_sizes(connection: Connection, *, reset: bool) -> None:
    """Record the sizes of the result that is being delivered. `afresh` discards the earlier sizes."""
    measurements = [_measure_ratings(connection)]
    for record, tables in model_objects.list_built_models(connection):
        with suppress(QueryError):
            measurements += _measure_model(connection, record, tables)
    sizes = {measurement.series: measurement.size for measurement in measurements}
    metadata.record_sizes(connection, sizes, reset=reset)


def _measure_ratings(connection: Connection) -> _Measurement:
    return _Measurement(series=_RATINGS_KEY, description="ratings or purchases", size=connection.count_rows(RATINGS))


def _measure_model(connection: Connection, record: ModelRecord, tables: ModelTables) -> list[_Measurement]:
    spec = record.spec
    # Different settings may correctly give smaller sizes, so they start a new series.
    settings_hash = hashlib.sha256(repr(spec.model).encode()).hexdigest()[:16]
    candidate_items = get_filtered_items(Rules.from_config(spec.rules, tables), tables)
    measurements = [
        _Measurement(
            series=f"{record.name} {settings_hash} {_CANDIDATES_KEY}",
            description=f"candidate items in {record.name}",
            size=connection.count_rows(candidate_items),
            may_be_zero=False,
        )
    ]
    if spec.rules.store:
        score = tables.recommendations.c.score
        measurements.append(
            _Measurement(
                series=f"{record.name} {settings_hash} {_PERSONALIZED_KEY}",
                description=f"personalized recommendations in {record.name}",
                size=connection.count_rows(sa.select(score).where(score.is_not(None)).subquery()),
            )
        )
    return measurements


def _check_measurement(measurement: _Measurement, recent_maximum: int) -> None:
    has_halved = recent_maximum >= MIN_COMPARABLE_SIZE and 2 * measurement.size < recent_maximum
    is_empty = measurement.size == 0 and not measurement.may_be_zero
    if not (has_halved or is_empty):
        return
    cause = f"There are {measurement.size:,} {measurement.description}"
    if recent_maximum:
        cause += f", against a {metadata.SIZE_HISTORY_DAYS}-day maximum of {recent_maximum:,}"
    raise _build_collapse_error(cause)


def _build_collapse_error(cause: str) -> CollapseError:
    return CollapseError(
        f"{cause}. Nothing was published or exported, and the last build stays in service. "
        "Check cf_ratings, cf_items and the model's filters; if they are correct, refresh with force."
    )
