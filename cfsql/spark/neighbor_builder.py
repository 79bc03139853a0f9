"""A build's neighbour table: the base similarity, blended with any other components."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import sqlalchemy as sa

from cfsql.config.spec import ModelSpec, NeighborConfig, get_text_spec
from cfsql.errors import ConfigError
from cfsql.expressions import Query
from cfsql.ids import parse_id_text
from cfsql.queries import blending
from cfsql.queries.neighbor_tables import get_neighbor_table
from cfsql.queries.similarity import select_no_neighbors, select_top_neighbors
from cfsql.queries.statistics import build_statistics_queries
from cfsql.schema import ModelTables, SchemaInfo, has_event_sums
from cfsql.spark.engine import Spark
from cfsql.spark.executor import SparkExecutor
from cfsql.spark.session import DataFrame

if TYPE_CHECKING:
    import pyarrow as pa


class _DryRunBuilder:
    """The `NeighborBuilder` that computes nothing, and refuses the operations that Spark lacks."""

    def compare_interactions(self) -> None:
        pass

    def compare_rows(self, spec: ModelSpec, rows: Query) -> None:
        pass

    def solve_ease(self) -> None:
        raise ConfigError("ease inverts one dense matrix, which Spark cannot distribute. Use the preset 'walk'.")

    def insert_rows(self, rows: Query) -> None:
        pass


@dataclass
class _FrameBuilder(_DryRunBuilder):
    """The `NeighborBuilder` whose table is the DataFrame `neighbors`. `name` is the prefix of its views."""

    spark: Spark
    executor: SparkExecutor
    config: NeighborConfig
    tables: ModelTables
    name: str
    neighbors: DataFrame | None = None
    pair_count: int = 0

    def compare_interactions(self) -> None:
        self.neighbors, self.pair_count = self.spark.compute_neighbors(self.executor, self.config, self.tables)

    def compare_rows(self, spec: ModelSpec, rows: Query) -> None:
        executor = self.executor
        pairs = executor.create_view(f"{self.name}_ratings", executor.to_frame(rows))
        tables = ModelTables(
            prefix=self.tables.get_name(self.name),
            schema=replace(self.tables.schema, text_users=False),
            ratings_name=pairs.name,
            in_duckdb=False,
            pairs_name=pairs.name if has_event_sums(pairs) else None,
        )
        for suffix, query in build_statistics_queries(spec.statistics, spec.popularity, tables, None).items():
            executor.create_view(f"{self.name}_{suffix}", executor.to_frame(query))
        self.neighbors, self.pair_count = self.spark.compute_neighbors(executor, spec.neighbors, tables)

    def insert_rows(self, rows: Query) -> None:
        self.neighbors = self.executor.to_frame(rows)

    def create_view(self) -> sa.TableClause:
        """Return a view of the table, which stays valid when a later product replaces the views that it reads."""
        if self.neighbors is None:
            self.insert_rows(select_no_neighbors(self.config.by, self.tables.schema))
        return self.executor.create_view(f"{self.name}_neighbors", self.neighbors)


def check_neighbor_support(config: NeighborConfig) -> None:
    """Raise if Spark cannot fill this kind of neighbour table. No session is needed."""
    tables = ModelTables.for_model("any", SchemaInfo(), events=True)
    get_neighbor_table(config, tables).fill_table(_DryRunBuilder())


def compute_neighbor_table(
    spark: Spark, executor: SparkExecutor, config: NeighborConfig, tables: ModelTables, words: pa.Table | None
) -> tuple[DataFrame, int]:
    """Return the neighbour table, and the number of multiplications that its base similarity takes.

    `words` has `word, item_id` from a catalogue, with the ids as text.
    """
    builder = _FrameBuilder(spark=spark, executor=executor, config=config, tables=tables, name=blending.BASE)
    get_neighbor_table(config, tables).fill_table(builder)
    components: dict[str, sa.FromClause] = {blending.BASE: builder.create_view()}
    # The text similarity is blended only if the schema has a text column.
    schema = replace(tables.schema, text_columns=() if words is None else ("words",))
    weights = blending.get_component_weights(config, schema)

    def create_view(query: Query, name: str) -> sa.FromClause:
        frame = executor.to_frame(query)
        if config.two_hop_weight:
            # Two hops read each list three times. Without a checkpoint, Spark would plan and compute each copy.
            frame = frame.localCheckpoint()
        return executor.create_view(name, frame)

    if config.two_hop_weight:
        components[blending.BASE] = create_view(sa.select(components[blending.BASE]), "base_lists")
    components |= blending.get_sequence_components(config, tables, components[blending.BASE], create_view)
    if blending.WORDS in weights:
        components[blending.WORDS] = _compare_words(spark, executor, config, tables, words)
    query: Query = sa.select(components[blending.BASE])
    if weights:
        query = select_top_neighbors(config, blending.blend_similarities(config, schema, components))
    return executor.to_frame(query), builder.pair_count


def _compare_words(
    spark: Spark, executor: SparkExecutor, config: NeighborConfig, tables: ModelTables, words: pa.Table
) -> sa.FromClause:
    """Return `item_id, neighbor_id, similarity` from the `words` that items share."""
    view = executor.create_view("words", executor.session.createDataFrame(words))
    item = parse_id_text(view.c.item_id, tables.schema.get_id_type("item"))
    all_words = sa.select(view.c.word, item.label("item_id")).subquery("all_words")
    builder = _FrameBuilder(spark=spark, executor=executor, config=config, tables=tables, name=blending.WORDS)
    builder.compare_rows(get_text_spec(config.keep), blending.select_word_ratings(tables, all_words))
    return blending.select_word_similarities(builder.create_view()).subquery("word_similarities")
