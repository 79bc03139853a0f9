"""Every preset's queries compile to Spark SQL. These tests need neither Java nor pyspark."""

import re

import pytest
import sqlglot

from cfsql import Model
from cfsql.config.presets import PRESETS
from cfsql.config.spec import resolve_model
from cfsql.dialects.spark import to_spark
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.statistics import build_statistics_queries
from cfsql.queries.user_batch import UserBatch
from cfsql.schema import ModelTables, SchemaInfo, declare_table
from cfsql.spark import sql_products


def list_queries(spec):
    tables = ModelTables("m", SchemaInfo(), in_duckdb=False)
    scores = Scores(spec.scoring, tables, UserBatch.for_all_users(spec.interactions, tables))
    queries = list(build_statistics_queries(spec.statistics, spec.popularity, tables, None).values())
    queries.append(sql_products.select_lists(scores, Rules.from_config(spec.rules, tables), n=10, item_count=100))
    if spec.neighbors.has_similarity:
        weights = sql_products.select_tiled_weights(spec.neighbors, tables, is_left=True)
        left = declare_table("left_weights", *weights.selected_columns.keys())
        right = declare_table("right_weights", *weights.selected_columns.keys())
        queries += [weights, sql_products.select_neighbors(spec.neighbors, tables, left, right)]
    return queries


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "ease"])
def test_preset_compiles(preset):
    model = Model.with_overrides(PRESETS[preset] | {"max_interactions": 50}, because=True)
    for query in list_queries(resolve_model(model)):
        sql = to_spark(query)
        assert isinstance(sqlglot.parse_one(sql, dialect="spark"), sqlglot.exp.Select)
        assert not re.search(r"MATERIALIZED|list_sum|VARCHAR|`position`", sql)
        assert not re.search(r"\d\.\d+(?![\de])", sql), "Spark reads a number with no exponent as a DECIMAL"
