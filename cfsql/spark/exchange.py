"""Moving tables between DuckDB and Spark as Parquet files."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import copy_to_parquet
from cfsql.expressions import Query, get_columns_except, order_by_names
from cfsql.queries.interactions import get_all_pairs
from cfsql.schema import declare_table
from cfsql.spark.executor import SparkExecutor
from cfsql.spark.location import to_file_url
from cfsql.spark.session import DataFrame
from cfsql.training.context import BuildContext

_DUCKDB_ONLY_COLUMNS = ("position", "checksum", "offered")


class ParquetExchange:
    """Copies the tables of `context` to views in Spark, which `tables` names, and copies results back."""

    def __init__(self, context: BuildContext, executor: SparkExecutor, directory: Path) -> None:
        self.context = context
        self.executor = executor
        self.directory = directory
        schema = replace(context.tables.schema, withdrawn=False)
        self.tables = executor.declare_tables(schema, has_pairs=context.tables.has_history)

    def send_rows(self, suffix: str, rows: Query) -> sa.TableClause:
        """Run `rows` in DuckDB, and return the view in Spark that has the result."""
        path = self.directory / f"{suffix}.parquet"
        self.context.connection.execute(copy_to_parquet(rows, path))
        return self.executor.create_view(suffix, self.executor.read_parquet(to_file_url(path)))

    def send_inputs(self) -> None:
        """Send the interactions and the statistics."""
        spec = self.context.spec
        stored = self.context.tables
        global_columns = stored.global_stats.c.keys()
        if spec.scoring.due:
            global_columns += stored.latest_time.c.keys()
        relations = {
            "pairs" if stored.has_history else "ratings": get_all_pairs(spec.interactions.events, stored),
            "overall": declare_table(stored.global_stats.name, *global_columns),
            "users": stored.get_statistics("user"),
            "items": stored.get_statistics("item", *spec.popularity.score_columns),
        }
        if spec.neighbors.parameters.max_p is not None:
            relations["quantiles"] = stored.quantiles
        for suffix, relation in relations.items():
            self.send_rows(suffix, sa.select(*get_columns_except(relation, *_DUCKDB_ONLY_COLUMNS)))

    def receive_rows(self, suffix: str, frame: DataFrame, sort_columns: Sequence[str]) -> None:
        """Compute `frame`, and insert its rows into the context's table `suffix`."""
        frame.write.parquet(to_file_url(self.directory / suffix))
        rows = scan_parquet_directory(self.directory / suffix, frame.columns)
        self.context.insert_rows(suffix, order_by_names(sa.select(rows), *sort_columns))


def scan_parquet_directory(directory: Path, columns: Sequence[str] = ()) -> sa.FromClause:
    """Return a DuckDB relation of the files that Spark wrote in `directory`."""
    pattern = str(Path(glob.escape(str(directory)), "*.parquet"))
    # Otherwise a directory named like rank=1, anywhere in the path, would become a column.
    no_partitioning = sa.column("hive_partitioning") == sa.false()
    return func.read_parquet(pattern, no_partitioning).table_valued(*columns)
