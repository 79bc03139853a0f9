"""The fixed tables, each model's objects, and the columns of the relations that modules exchange."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

from cfsql.errors import ConfigError
from cfsql.ids import Axis, IdType

FORMAT = "0004"
# What a reader, which cannot migrate a file, still opens. They lack the tables that came later.
READABLE_FORMATS = ("0001", "0002", "0003", FORMAT)
DISMISSED_SINCE = "0003"
VERSION_TABLE = "cf_version"


def declare_table(name: str, /, *columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns))


# Alembic creates these; `migrations/` has their types and keys.
RATINGS = declare_table("cf_ratings", "user_id", "item_id", "rating", "rated_at")
EVENTS = declare_table("cf_events", "user_id", "item_id", "happened_at", "event", "quantity", "order_id")
DISMISSED = declare_table("cf_dismissed", "user_id", "item_id", "until")
CATALOG = declare_table("cf_items", "item_id", "title")
MODELS = declare_table("cf_models", "name", "settings", "tuning", "built", "defined_at", "refreshed_at")
REFRESHES = declare_table(
    "cf_refreshes",
    *("refresh_id", "started_at", "model", "status", "engine", "seconds", "stages", "ratings"),
    *("users", "items", "neighbors", "recommendations", "coverage", "error"),
)
SETTINGS = declare_table("cf_settings", "key", "value")
FORGOTTEN = declare_table("cf_forgotten", "user_hash")
SOURCED = declare_table("cf_sourced", "user_id", "item_id", "row_hash")
SOURCED_EVENTS = declare_table("cf_sourced_events", *EVENTS.c.keys())
# cf_settings has a row under this key for each item that the saved catalogue has dropped.
WITHDRAWN = "withdrawn"
# And one under this key for each axis whose ids are names.
NAMES = "names"
# And one under this key once cf_events and cf_sourced_events have the text column SESSION_COLUMN.
SESSIONS = "sessions"
SESSION_COLUMN = "session_id"

# A model M owns cf_M_<suffix> for each of these.
TABLE_SUFFIXES = ("overall", "users", "items", "quantiles", "neighbors", "new", "recommendations")
VIEW_SUFFIXES = ("similarity", "predictions", "recommendations")
# The macros of a build whose record lists none.
CORE_MACRO_SUFFIXES = ("recommend", "recommend_among", "recommend_for", "stored", "predict", "similar", "explain")
MACRO_SUFFIXES = (*CORE_MACRO_SUFFIXES, "rerank", "recommend_users")


# The columns of the relations that several modules exchange.
PAIR_COLUMNS = ("user_id", "item_id")
RATING_COLUMNS = (*PAIR_COLUMNS, "rating", "rated_at")
WEIGHT_COLUMNS = ("x", "y", "w")
SUMMARY_COLUMNS = ("bias", "n_ratings", "total", "mean", "deviation")
PREDICTION_COLUMNS = ("prediction", "neighbors", "source")
LIST_COLUMNS = ("user_id", "rank", "item_id", "score", "source")  # followed by `because`, on request
# The interactions of a model have RATING_COLUMNS. Where there are events, they also have these,
EVENT_SUM_COLUMNS = ("strength", "level")
# and where the model counts orders, `orders`, `order_interval` and a purchase frequency for each of DECAY_EXPONENTS.
FREQUENCY_COLUMNS = ("frequency_0", "frequency_1", "frequency_2")


def has_strength(interactions: sa.FromClause) -> bool:
    """Return whether the rows have a `strength`, which events, `graded` and `recent` purchases each add."""
    return "strength" in interactions.c


def has_event_sums(interactions: sa.FromClause) -> bool:
    """Return whether the rows were aggregated from events. A basket's rows are not, even in a store with events."""
    return "level" in interactions.c


def has_frequencies(interactions: sa.FromClause) -> bool:
    return "orders" in interactions.c


def has_sessions(events: sa.FromClause) -> bool:
    """Return whether the event rows have a SESSION_COLUMN."""
    return SESSION_COLUMN in events.c


def declare_events(name: str, *, sessions: bool) -> sa.TableClause:
    """Return a table with the columns of cf_events, and with `sessions`, the SESSION_COLUMN."""
    if sessions:
        return declare_table(name, *EVENTS.c.keys(), SESSION_COLUMN)
    return declare_table(name, *EVENTS.c.keys())


def get_neighbor_columns(by: Axis) -> tuple[str, str, str]:
    return f"{by}_id", "neighbor_id", "similarity"


def get_list_columns(because: bool) -> tuple[str, ...]:
    return (*LIST_COLUMNS, "because") if because else LIST_COLUMNS


@dataclass(frozen=True)
class SchemaInfo:
    """The properties of a store's fixed tables that generated SQL depends on."""

    text_users: bool = False
    text_items: bool = False
    text_catalog: bool = False
    titles: bool = False  # whether the catalogue has a column `title`
    text_columns: tuple[str, ...] = ()  # the catalogue's columns that describe an item in words
    code_columns: tuple[str, ...] = ()  # those of `text_columns` that are integer category codes
    list_columns: tuple[str, ...] = ()  # the catalogue's columns of a list type
    withdrawn: bool = False  # whether the saved catalogue source has dropped any item
    dismissals: bool = False  # whether there is a cf_dismissed
    sessions: bool = False  # whether cf_events has a SESSION_COLUMN
    names: tuple[str, ...] = ()  # the axes whose `IdType` is "names"

    def is_text(self, axis: Axis) -> bool:
        return self.text_users if axis == "user" else self.text_items

    def get_id_type(self, axis: Axis) -> IdType:
        if not self.is_text(axis):
            return "integers"
        return "names" if axis in self.names else "text"

    def get_sql_type(self, axis: Axis) -> TypeEngine[Any]:
        return sa.String() if self.is_text(axis) else sa.BigInteger()


@dataclass(frozen=True)
class ModelTables:
    """The tables that one model reads and writes: in the store, temporary, in PostgreSQL or in Spark."""

    prefix: str
    schema: SchemaInfo
    ratings_name: str = RATINGS.name
    temporary: bool = False
    # Only DuckDB's statistics have checksums, and positions, whose global sort a cluster could not distribute.
    in_duckdb: bool = True
    # None if there are no events, which saves every query a join.
    events_name: str | None = None
    # The table in which a build has already aggregated each pair's events.
    pairs_name: str | None = None
    # None where dismissals do not apply, as in an evaluation.
    dismissed_name: str | None = None
    # The columns of `candidates`, where the saved rules were applied in advance, as for PostgreSQL.
    candidate_columns: tuple[str, ...] = field(default=(), kw_only=True)
    # Whether `item_values` has the catalogue's values that rules compare, as in PostgreSQL.
    has_item_values: bool = field(default=False, kw_only=True)

    @classmethod
    def for_model(cls, model_name: str, schema: SchemaInfo, *, events: bool = False) -> ModelTables:
        return cls(
            f"cf_{validate_model_name(model_name)}",
            schema,
            events_name=EVENTS.name if events else None,
            dismissed_name=DISMISSED.name if schema.dismissals else None,
        )

    def get_name(self, suffix: str) -> str:
        return f"{self.prefix}_{suffix}"

    @property
    def has_history(self) -> bool:
        """Whether the interactions come from events."""
        return bool(self.events_name or self.pairs_name)

    @property
    def ratings(self) -> sa.TableClause:
        return declare_table(self.ratings_name, *RATING_COLUMNS)

    @property
    def events(self) -> sa.TableClause | None:
        return None if self.events_name is None else declare_events(self.events_name, sessions=self.schema.sessions)

    @property
    def session_events(self) -> sa.TableClause | None:
        """`events`, if they have sessions."""
        return self.events if self.schema.sessions else None

    def get_pairs(self, counts_orders: bool = False) -> sa.TableClause | None:
        if self.pairs_name is None:
            return None
        columns = [*RATING_COLUMNS, *EVENT_SUM_COLUMNS]
        if counts_orders:
            columns += ["orders", "order_interval", *FREQUENCY_COLUMNS]
        return declare_table(self.pairs_name, *columns)

    @property
    def dismissed(self) -> sa.TableClause | None:
        return None if self.dismissed_name is None else declare_table(self.dismissed_name, *DISMISSED.c.keys())

    @property
    def candidates(self) -> sa.TableClause | None:
        return declare_table(self.get_name("offered"), *self.candidate_columns) if self.candidate_columns else None

    @property
    def item_values(self) -> sa.TableClause:
        return declare_table(self.get_name("values"), "item_id", "column_name", "value")

    @property
    def latest_time(self) -> sa.TableClause:
        """The table of `global_stats`, with the column that only a model that counts orders has."""
        return declare_table(self.get_name("overall"), "latest_time")

    @property
    def global_stats(self) -> sa.TableClause:
        """One row. `strongest` is the highest event level, and `offered` the checksum of the candidate items."""
        columns = ["n_ratings", "mean", "deviation", "low", "high", "declared"]
        if self.has_history:
            columns.append("strongest")
        return declare_table(self.get_name("overall"), *columns, "offered")

    def get_statistics(self, axis: Axis, *optional_columns: str) -> sa.TableClause:
        """Return the table of users or of items. Items may also have `demand`, and a model's `score_columns`."""
        axis_column = "checksum" if axis == "user" else "popularity"
        columns = (f"{axis}_id", *SUMMARY_COLUMNS, "position", axis_column, *optional_columns)
        return declare_table(self.get_name(f"{axis}s"), *columns)

    @property
    def quantiles(self) -> sa.TableClause:
        return declare_table(self.get_name("quantiles"), "overlap", "t")

    def get_neighbors(self, by: Axis) -> sa.TableClause:
        return declare_table(self.get_name("neighbors"), *get_neighbor_columns(by))

    @property
    def new_items(self) -> sa.TableClause:
        return declare_table(self.get_name("new"), "item_id", "demand")

    @property
    def recommendations(self) -> sa.TableClause:
        return declare_table(self.get_name("recommendations"), *get_list_columns(because=True))


def validate_model_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,62}", name)):
        raise ConfigError(
            f"{name!r} cannot name a model, because it becomes part of SQL names. "
            "Use up to 63 lower-case letters, digits and underscores, starting with a letter."
        )
    return name


def get_id_axes(by: Axis) -> dict[str, Axis]:
    """Return the axis of each id column of a model's tables."""
    return {"user_id": "user", "item_id": "item", "neighbor_id": by, "because": by}
