"""The stages that build one model's tables, in order: statistics, neighbours, candidates, recommendations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import ModelSpec, NeighborConfig
from cfsql.dialects.duckdb import to_sql
from cfsql.errors import ConfigError, NotReadyError
from cfsql.expressions import Query
from cfsql.queries import blending, cold_start, ranking
from cfsql.queries.freshness import get_candidates_checksum
from cfsql.queries.neighbor_tables import get_neighbor_table
from cfsql.queries.similarity import select_no_neighbors
from cfsql.queries.statistics import build_statistics_queries
from cfsql.schema import ModelTables
from cfsql.training import components, limits
from cfsql.training.context import BuildContext, Engine
from cfsql.training.engine_selection import LOCAL_ENGINES, choose_local_engine

if TYPE_CHECKING:
    import pyarrow as pa

# Runs a query wherever the tables are, and returns its one value.
ScalarFetcher: TypeAlias = Callable[[sa.Select[Any]], Any]
MIN_QUANTILE_ROWS = 1_000


def build_statistics(
    context: BuildContext, scale: tuple[float, float] | None, previous_sql: Sequence[str] = ()
) -> Sequence[str]:
    """Create the tables of statistics, except those that `previous_sql` has already made. Return their SQL."""
    spec = context.spec
    queries = build_statistics_queries(spec.statistics, spec.popularity, context.tables, scale)
    sql = [to_sql(query) for query in queries.values()]
    has_new_input = False
    for (suffix, query), statement in zip(queries.items(), sql, strict=True):
        if has_new_input or statement not in previous_sql:
            context.create_table(suffix, query)
            # The users' statistics read only the biases of the items'.
            has_new_input = suffix == "overall" or spec.statistics.biases is not None or has_new_input
    check_values(context.connection.fetch_scalar, spec, context.tables)
    if spec.neighbors.parameters.max_p is not None:
        quantiles = compute_t_quantiles(context.connection.fetch_scalar, spec.neighbors, context.tables)
        with context.connection.register_arrow(quantiles) as rows:
            context.create_table("quantiles", sa.select(rows))
    return sql


def check_values(fetch_scalar: ScalarFetcher, spec: ModelSpec, tables: ModelTables) -> None:
    """Refuse ratings that the model cannot use."""
    config = spec.interactions
    if fetch_scalar(sa.select(tables.global_stats.c.mean)) is None:
        raise NotReadyError(
            "This model averages ratings, and the data are purchases with none. "
            "Load ratings, drop the model, or set binary=True and aggregate='sum'."
        )
    item_count = fetch_scalar(sa.select(func.count()).select_from(tables.get_statistics("item")))
    if tables.has_history and not (item_count or fetch_scalar(sa.select(tables.global_stats.c.n_ratings))):
        raise NotReadyError(
            "Every event was taken back or weighs 0, so nothing counts. Check event_weights and the data."
        )
    if config.likes_only and not item_count:
        raise NotReadyError(
            f"No rating reaches min_rating={config.min_rating!r}, so nothing is liked. Check the scale, or lower that."
        )
    if spec.neighbors.similarity.reads_counts and not config.binary:
        min_rating = fetch_scalar(sa.select(func.min(tables.ratings.c.rating)))
        if min_rating is not None and min_rating < 0:
            raise ConfigError(
                f"similarity={spec.model.similarity!r} reads ratings as counts, but one is {min_rating:g}. "
                "Set binary=True, or choose another similarity."
            )


def compute_t_quantiles(fetch_scalar: ScalarFetcher, config: NeighborConfig, tables: ModelTables) -> pa.Table:
    """Return `overlap, t`: Student's two-sided critical values, up to overlaps that only later ratings could reach."""
    import numpy as np
    import pyarrow as pa
    from scipy.special import stdtrit  # slow to import, and few models need it

    max_overlap = fetch_scalar(sa.select(func.max(tables.get_statistics(config.by).c.n_ratings)))
    overlaps = np.arange(3, max(MIN_QUANTILE_ROWS, 2 * max_overlap))
    return pa.table({"overlap": overlaps, "t": stdtrit(overlaps - 2, 1 - (config.parameters.max_p or 0) / 2)})


@dataclass(frozen=True)
class _StoreBuilder:
    """The `NeighborBuilder` that fills a table in DuckDB."""

    context: BuildContext
    engine: Engine

    def compare_interactions(self) -> None:
        self.engine.build_neighbors(self.context)

    def compare_rows(self, spec: ModelSpec, rows: Query) -> None:
        # A local engine is chosen again, for the size of these rows.
        engine = self.engine.name if self.engine.name in LOCAL_ENGINES else self.engine
        with components.compare_over_rows(self.context, spec, rows, engine) as neighbors:
            self.insert_rows(sa.select(neighbors))

    def solve_ease(self) -> None:
        from cfsql.training import ease  # imports SciPy

        if self.engine.name not in LOCAL_ENGINES:
            raise ConfigError("ease inverts one dense matrix, which Spark cannot distribute. Use engine='auto'.")
        ease.build_ease_neighbors(self.context, choose_local_engine(self.context, self.engine.name).fill_gram_matrix)

    def insert_rows(self, rows: Query) -> None:
        self.context.insert_rows("neighbors", rows)


def build_base_neighbors(context: BuildContext, engine: Engine) -> None:
    """Create the neighbour table from the model's similarity alone."""
    config = context.spec.neighbors
    if config.stores_pairs:
        limits.check_neighbors(context)
    context.create_table("neighbors", select_no_neighbors(config.by, context.tables.schema))
    get_neighbor_table(config, context.tables).fill_table(_StoreBuilder(context, engine))


def build_neighbors(context: BuildContext, engine: Engine) -> None:
    """Create the neighbour table, with any other components and with the lists of cold-start items."""
    build_base_neighbors(context, engine)
    with ExitStack() as stack:
        if other_components := components.build_components(context, engine.name, stack):
            base = stack.enter_context(context.connection.create_temp_table(sa.select(context.neighbor_table), "base"))
            components.blend_components(context, {blending.BASE: base, **other_components})
    components.match_cold_start_items(context, engine.name)


def build_candidates(context: BuildContext) -> None:
    """Store the cold-start candidates, and a checksum of all candidates if they depend on the catalogue."""
    tables = context.tables
    if context.spec.rules.new_items:
        context.create_table("new", cold_start.select_estimated_popularity(tables))
    if context.saved_rules.reads_catalog:
        checksum = get_candidates_checksum(context.spec.scoring, tables, context.saved_rules)
        context.connection.execute(sa.update(tables.global_stats).values(offered=checksum))


def build_recommendations(context: BuildContext, engine: Engine, n: int, users: sa.FromClause | None = None) -> None:
    spec = context.spec
    no_rows = ranking.select_no_recommendations(spec.neighbors.by, context.tables.schema, spec.rules.because)
    context.create_table("recommendations", no_rows)
    engine.build_recommendations(context, n, users)
