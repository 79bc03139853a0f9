"""The rows of `cf_models`: each model as defined, as tuned and as last built."""

from __future__ import annotations

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from cfsql.config.model import Model
from cfsql.config.presets import PRESETS
from cfsql.config.settings import TASKS, TUNABLE_SETTINGS
from cfsql.config.spec import ModelSpec, resolve_model
from cfsql.errors import CfsqlError, ConfigError, NotReadyError
from cfsql.schema import EVENTS, MODELS, RATINGS, ModelTables, SchemaInfo, validate_model_name
from cfsql.storage import metadata
from cfsql.storage.build_record import BuildRecord
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import list_tables
from cfsql.validation import suggest_choice

# What the data must have before each default model is defined.
_DATA_REQUIREMENTS = {
    "trending": "times",
    "together": "an order with two items",
    "again": "a repeat purchase",
    "next": "sessions, views or clicks",
}
# The default models that are listed, and so built, after all others.
_SECONDARY_MODELS = [task for task in TASKS if task != "top"]


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """One row of `cf_models`. `tuning` describes the last search, and `built` the last build."""

    name: str
    defined: Model
    tuning: dict[str, Any] | None
    built: BuildRecord | None
    refreshed_at: datetime | None

    @property
    def effective(self) -> Model:
        """The model that the next refresh builds, unless it tunes again."""
        if not self.defined.auto:
            return self.defined
        tuned_settings = (self.tuning or {}).get("chosen", {})
        settings = vars(self.defined) | tuned_settings
        if self.defined.popularity_penalty is not None:  # the owner's value overrides a tuned one
            settings["popularity_penalty"] = self.defined.popularity_penalty
        return Model.with_overrides(settings, auto=False)

    @property
    def serving(self) -> Model:
        """The model that the stored tables, views and macros implement."""
        return Model.with_overrides(dict(self.require_build().settings))

    @property
    def spec(self) -> ModelSpec:
        """The parts of `serving`."""
        return resolve_model(self.serving)

    def require_build(self) -> BuildRecord:
        """Return `built`, or raise NotReadyError."""
        if self.built is None:
            raise NotReadyError(f"The model {self.name!r} has not been built yet. Run db.refresh() or `cfsql refresh`.")
        return self.built

    def get_tables(self, schema: SchemaInfo) -> ModelTables:
        """Return the tables that the model's views and macros read."""
        reads_events = self.built is not None and self.built.reads_events
        return ModelTables.for_model(self.name, schema, events=reads_events)


def get_utc_now() -> datetime:
    """Return the time in UTC without a time zone, as TIMESTAMP columns store it."""
    return datetime.now(UTC).replace(tzinfo=None)


def parse_definition(settings: dict[str, Any]) -> Model:
    """Return the model of stored `settings`. An auto model from before `shelf` gets the later defaults of `top`."""
    if settings.get("auto") and settings.get("aggregate") == "sum" and "shelf" not in settings:
        later_defaults = {key: PRESETS["top"][key] for key in ("likes_only", "skip_bulk_users")}
        settings = later_defaults | settings
    return Model.with_overrides(settings)


def list_records(connection: Connection) -> dict[str, ModelRecord]:
    """Return every record by name, in build order."""
    query = sa.select(MODELS.c.name, MODELS.c.settings, MODELS.c.tuning, MODELS.c.built, MODELS.c.refreshed_at)
    query = query.order_by(MODELS.c.name.in_(_SECONDARY_MODELS), MODELS.c.name)
    records = {}
    for name, settings_json, tuning_json, built_json, refreshed_at in connection.fetch_all(query):
        built = json.loads(built_json or "null")
        records[name] = ModelRecord(
            name=name,
            defined=parse_definition(json.loads(settings_json)),
            tuning=json.loads(tuning_json or "null"),
            built=None if built is None else BuildRecord.from_json(built),
            refreshed_at=refreshed_at,
        )
    return records


def get_record(connection: Connection, name: str) -> ModelRecord:
    records = list_records(connection)
    if validate_model_name(name) not in records:
        raise _build_unknown_model_error(connection, name, list(records))
    return records[name]


def _build_unknown_model_error(connection: Connection, name: str, defined_names: list[str]) -> CfsqlError:
    if not defined_names:
        return NotReadyError(
            f"There is no model {name!r}, as nothing is loaded. Load ratings or save a source, then refresh."
        )
    if name in _DATA_REQUIREMENTS and name not in metadata.get_default_model_names(connection):
        return NotReadyError(
            f"There is no model {name!r}. "
            f"It appears once the data has {_DATA_REQUIREMENTS[name]}, at the next load or refresh."
        )
    if name == "stars" and not has_ratings(connection):
        return NotReadyError(
            "There is no model 'stars', because the data are purchases with no ratings to predict. "
            "Use the model 'top', or load ratings."
        )
    advice = suggest_choice(name, defined_names)
    if name in PRESETS:
        advice = f"It is a preset, so define a model from it, and refresh. {advice}"
    return ConfigError(f"There is no model {name!r}. {advice}")


def save_definition(connection: Connection, name: str, model: Model) -> None:
    """Save or replace a model, with all its settings, so that no later default can alter it.

    The last build stays in service until the next refresh.
    """
    validate_model_name(name)
    with connection.transaction():
        previous = list_records(connection).get(name)
        if previous is None:
            connection.execute(sa.insert(MODELS).values(name=name, settings="{}", defined_at=get_utc_now()))
        update_record(connection, name, settings=vars(model), defined_at=get_utc_now())
        # The settings that tuning chose for one starting point must not override another.
        if previous is not None and not (model.auto and _has_same_start(model, previous.defined)):
            update_record(connection, name, tuning=None)


def _has_same_start(model: Model, other: Model) -> bool:
    """Return whether tuning would start from the same settings for both models."""
    return all(getattr(model, name) == getattr(other, name) for name in TUNABLE_SETTINGS)


def update_record(connection: Connection, name: str, /, **columns: object) -> None:
    """Set `columns` of a model's row. A dict or a `BuildRecord` is stored as JSON."""
    values = {column: _encode_column(value) for column, value in columns.items()}
    connection.execute(sa.update(MODELS).where(MODELS.c.name == name).values(values))


def _encode_column(value: object) -> object:
    if isinstance(value, BuildRecord):
        return json.dumps(value.to_json())
    if isinstance(value, dict):
        return json.dumps(value)
    return value


def delete_record(connection: Connection, name: str) -> None:
    connection.execute(sa.delete(MODELS).where(MODELS.c.name == name))


def has_ratings(connection: Connection) -> bool:
    """Return whether any row has a rating, as opposed to only purchases and views."""
    return bool(connection.fetch_all(sa.select(RATINGS.c.rating).where(RATINGS.c.rating.is_not(None)).limit(1)))


def has_events(connection: Connection) -> bool:
    return EVENTS.name in list_tables(connection) and connection.has_rows(EVENTS)
