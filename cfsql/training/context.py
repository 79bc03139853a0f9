"""`BuildContext`, which every stage and engine works on, and the `Engine` protocol."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol, TypeAlias

import sqlalchemy as sa

from cfsql.config.model import Model
from cfsql.config.spec import ModelSpec, resolve_model
from cfsql.dialects.duckdb import create_table, insert_by_name, to_sql
from cfsql.expressions import IdPredicate, Query, order_by_names
from cfsql.ids import Axis
from cfsql.queries.candidates import get_cold_start_items
from cfsql.queries.interactions import get_all_pairs, select_pairs
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UserBatch
from cfsql.queries.weights import select_stored_weights
from cfsql.schema import TABLE_SUFFIXES, ModelTables, SchemaInfo
from cfsql.storage import registry
from cfsql.storage.connection import Connection, make_temp_name
from cfsql.storage.introspection import read_schema_info
from cfsql.training.blocks import split_into_ranges

# Takes the name of the current stage, and the fraction of it that is done.
Progress: TypeAlias = Callable[[str, float], None]
# The peak memory of aggregating one row of cf_events.
BYTES_PER_EVENT = 1_000


def ignore_progress(stage: str, done: float) -> None:
    """The default `Progress`."""


@dataclass(frozen=True)
class BuildContext:
    """One model, and the tables that it is built into or served from."""

    connection: Connection
    spec: ModelSpec
    tables: ModelTables
    progress: Progress = ignore_progress

    @classmethod
    def for_built_model(cls, connection: Connection, model_name: str) -> BuildContext:
        """Return the context of a model as it was last built."""
        record = registry.get_record(connection, model_name)
        return cls(connection, resolve_model(record.serving), record.get_tables(read_schema_info(connection)))

    @classmethod
    def for_live_comparison(cls, connection: Connection, by: Axis) -> BuildContext:
        """Return the context that compares users or items when a call names no model."""
        if registry.has_ratings(connection):
            model = Model(by=by, similarity="centered_cosine")
            reads_events = False
        else:
            model = Model.preset("also_bought", by=by)
            reads_events = registry.has_events(connection)
        tables = ModelTables.for_model("live", read_schema_info(connection), events=reads_events)
        return cls(connection, resolve_model(model), tables)

    @cached_property
    def saved_rules(self) -> Rules:
        return Rules.from_config(self.spec.rules, self.tables)

    @property
    def neighbor_table(self) -> sa.TableClause:
        return self.tables.get_neighbors(self.spec.neighbors.by)

    def make_batch(self, users: sa.FromClause) -> UserBatch:
        """Return the batch of the distinct `user_id` in `users`. This is the default `UserBatchFactory`."""
        return UserBatch.for_users(self.spec.interactions, self.tables, users)

    def make_scores(self, batch: UserBatch | None = None, item_filter: IdPredicate | None = None) -> Scores:
        """Return the scores of `batch`, or of all users."""
        if batch is None:
            batch = UserBatch.for_all_users(self.spec.interactions, self.tables)
        return Scores(self.spec.scoring, self.tables, batch, item_filter)

    def select_weights(self) -> Query:
        return select_stored_weights(self.spec.neighbors, self.tables)

    def count_ids(self, axis: Axis) -> int:
        return self.connection.count_rows(self.tables.get_statistics(axis))

    def has_cold_start_items(self, rules: Rules) -> bool:
        if not rules.includes_cold_start:
            return False
        return self.connection.has_rows(get_cold_start_items(self.spec.interactions, self.tables, rules))

    def create_table(self, suffix: str, query: sa.SelectBase) -> None:
        self.connection.execute(create_table(self.tables.get_name(suffix), query, temporary=self.tables.temporary))

    def insert_rows(self, suffix: str, query: sa.SelectBase) -> None:
        self.connection.execute(insert_by_name(self.tables.get_name(suffix), query))

    def insert_neighbors(self, query: Query) -> None:
        """Insert neighbour lists in id order, so that a lookup of one id can skip the other row groups."""
        self.insert_rows("neighbors", order_by_names(query, self.spec.neighbors.id_column))

    @contextmanager
    def aggregate_pairs(self) -> Iterator[BuildContext]:
        """Yield this context with each pair's events aggregated once, for all stages."""
        if self.tables.events is None or self.tables.pairs_name:
            yield self
            return
        all_pairs = sa.select(get_all_pairs(self.spec.interactions.events, self.tables))
        temp_table = self._create_pairs_table(all_pairs, self.tables.events)
        with self.connection.table_cache.cache_table(to_sql(all_pairs), temp_table) as pairs:
            yield replace(self, tables=replace(self.tables, pairs_name=pairs.name))

    @contextmanager
    def _create_pairs_table(self, all_pairs: Query, events: sa.TableClause) -> Iterator[sa.TableClause]:
        """Yield a table of `all_pairs`. A large one is filled in blocks of users, because its query cannot spill."""
        connection = self.connection
        block_count = math.ceil(connection.count_rows(events) * BYTES_PER_EVENT / connection.memory.get_limit())
        with connection.create_temp_table(all_pairs if block_count <= 1 else all_pairs.limit(0), "pairs") as table:
            if block_count > 1:
                ratings = self.tables.ratings
                block_rows = max(1, connection.count_rows(ratings) / block_count)
                for first, last in split_into_ranges(connection, ratings.c.user_id, block_rows):
                    is_in_block = partial(sa.between, lower_bound=first, upper_bound=last)
                    block = select_pairs(self.spec.interactions.events, self.tables, "block", id_filter=is_in_block)
                    connection.execute(insert_by_name(table.name, block))
            yield table


class Engine(Protocol):
    """Fills a context's empty tables, once its statistics are built."""

    @property
    def name(self) -> str:
        """The value of the option `engine` that selects it."""

    def build_neighbors(self, context: BuildContext) -> None: ...

    def build_recommendations(self, context: BuildContext, n: int, users: sa.FromClause | None) -> None:
        """Store the top `n` for the distinct and known `users`, or for all users."""


def get_engine_name(engine: str | Engine) -> str:
    return engine if isinstance(engine, str) else engine.name


@contextmanager
def open_temp_context(
    connection: Connection, spec: ModelSpec, ratings: sa.TableClause, events: sa.TableClause | None, schema: SchemaInfo
) -> Iterator[BuildContext]:
    """Yield a context that builds into temporary tables, which are dropped when the block ends."""
    events_name = None if events is None else events.name
    tables = ModelTables(make_temp_name("model"), schema, ratings.name, temporary=True, events_name=events_name)
    try:
        yield BuildContext(connection, spec, tables)
    finally:
        for suffix in TABLE_SUFFIXES:
            connection.drop_temp_table(tables.get_name(suffix))
