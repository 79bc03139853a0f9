"""A digest of each build stage's SQL, and the input tables that this SQL reads.

A stage is stale if its digest or the fingerprint of one of those tables has changed. So no list of settings says
what a stage depends on, and a new setting or formula needs no change here.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import sqlalchemy as sa

from cfsql.config.spec import ModelSpec, NeighborConfig, get_text_spec
from cfsql.dialects.duckdb import to_sql
from cfsql.expressions import Query
from cfsql.queries import cold_start
from cfsql.queries.catalog import select_catalog_words
from cfsql.queries.cold_start import has_content_neighbors
from cfsql.queries.macros import compile_definitions
from cfsql.queries.neighbor_tables import get_neighbor_table
from cfsql.queries.similarity import select_top_neighbors
from cfsql.queries.statistics import (
    Statistics,
    build_statistics_queries,
    get_all_observations,
    select_axis_stats,
    select_item_stats,
    select_stored_global_stats,
)
from cfsql.schema import (
    CATALOG,
    DISMISSED,
    EVENTS,
    RATINGS,
    WEIGHT_COLUMNS,
    ModelTables,
    declare_table,
    get_neighbor_columns,
)

_INPUT_TABLES = (RATINGS.name, EVENTS.name, DISMISSED.name, CATALOG.name)


class StageDigest(NamedTuple):
    sql_hash: str
    input_tables: frozenset[str]


@lru_cache(maxsize=256)
def compute_neighbors_digest(spec: ModelSpec, tables: ModelTables, scale: tuple[float, float] | None) -> StageDigest:
    """Return the digest of the stage that fills the neighbour table."""
    config = spec.neighbors
    queries = get_neighbor_table(config, tables).list_build_inputs()
    queries.append(select_top_neighbors(config, sa.select(tables.get_neighbors(config.by))))
    if has_content_neighbors(config, tables.schema):
        queries += _list_cold_start_queries(config, tables)
    statements = [compile_definitions(spec, tables)["similarity"], *map(to_sql, queries)]

    # Add the queries of the statistics that those statements read. They do not read an item's popularity.
    stats = Statistics.from_tables(tables)
    observed = get_all_observations(config.interactions, tables)
    if _reads_table(statements, tables.get_name("users")):
        statements.append(
            to_sql(select_axis_stats(config.statistics, "user", observed, stats.global_stats, stats.items))
        )
    if _reads_table(statements, tables.get_name("items")):
        statements.append(to_sql(select_item_stats(config.statistics, observed, stats.global_stats)))
    if _reads_table(statements, tables.get_name("overall")):
        statements.append(to_sql(select_stored_global_stats(config.interactions, tables, scale)))
    return _compute_digest(statements)


@lru_cache(maxsize=256)
def compute_lists_digest(spec: ModelSpec, tables: ModelTables, scale: tuple[float, float] | None) -> StageDigest:
    """Return the digest of the other stages: the statistics, the stored lists, and the views and macros."""
    queries = list(build_statistics_queries(spec.statistics, spec.popularity, tables, scale).values())
    if spec.rules.new_items:
        queries.append(cold_start.select_estimated_popularity(tables))
    return _compute_digest([*map(to_sql, queries), *compile_definitions(spec, tables).values()])


def _list_cold_start_queries(config: NeighborConfig, tables: ModelTables) -> list[Query]:
    """Return the queries that match cold-start items, on placeholders for their temporary tables."""
    words = select_catalog_words(tables.schema).subquery("words")
    cold_items = cold_start.select_cold_start_items(tables).subquery("cold_start_items")
    term_weights = declare_table("term_weights", *WEIGHT_COLUMNS, "is_new")
    cosines = declare_table("cosines", *get_neighbor_columns("item"))
    return [
        cold_start.select_term_weights(words, cold_items),
        *cold_start.select_match_operands(tables, term_weights),
        select_top_neighbors(get_text_spec(cold_start.MAX_MATCHES).neighbors, sa.select(cosines)),
        cold_start.select_content_neighbors(config, tables, cosines),
    ]


def _reads_table(statements: Sequence[str], table_name: str) -> bool:
    pattern = re.compile(rf"{table_name}\b")
    return any(pattern.search(statement) for statement in statements)


def _compute_digest(statements: Sequence[str]) -> StageDigest:
    sql_hash = hashlib.sha256("\n".join(statements).encode()).hexdigest()
    return StageDigest(sql_hash, frozenset(name for name in _INPUT_TABLES if _reads_table(statements, name)))
