"""The queries without the kernel have plans that scale."""

import re

import pytest
import sqlalchemy as sa

from cfsql import Model
from cfsql.config.spec import resolve_model
from cfsql.queries.rules import NO_RULES
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UserBatch
from cfsql.schema import SchemaInfo
from cfsql.spark import sql_products
from cfsql.spark.location import Location

pytestmark = pytest.mark.spark

SPEC = resolve_model(Model.preset("also_bought", keep=5000))
QUADRATIC_JOIN = "NestedLoop|Cartesian"


@pytest.fixture
def executor(spark, finished_build):
    """An executor with a view of each part of `finished_build`."""
    output = Location.from_argument(finished_build.output_directory)
    with spark.open_executor("planning") as executor:
        for part in ("ratings", "overall", "users", "items", "neighbors"):
            executor.create_view(part, output.get_part(part).read_frame(executor))
        yield executor


@pytest.fixture
def tables(executor):
    return executor.declare_tables(SchemaInfo(text_users=True, text_items=True))


def get_plan(frame):
    """Return the physical plan, which lists its last step first."""
    return frame._jdf.queryExecution().executedPlan().toString()


def test_neighbors_are_joined_by_tile_and_truncated_before_the_last_shuffle(executor, tables):
    plan = get_plan(sql_products.compute_neighbors(executor, SPEC.neighbors, tables, pair_count=0))
    last_step, previous_step, *_ = re.findall(r"Exchange|WindowGroupLimit.*Partial", plan)
    assert last_step == "Exchange"
    assert previous_step.endswith("5000, Partial")
    assert len(re.findall(r"Exchange hashpartitioning\(y#\w+, tile_row#\w+, tile_column#\w+, 8\)", plan)) == 2
    assert not re.search(QUADRATIC_JOIN, plan)


def test_lists_have_no_quadratic_join(executor, tables):
    scores = Scores(SPEC.scoring, tables, UserBatch.for_all_users(SPEC.interactions, tables))
    lists = sql_products.select_lists(scores, NO_RULES, n=10, item_count=25)
    assert not re.search(QUADRATIC_JOIN, get_plan(executor.to_frame(lists)))


def test_user_with_ten_billion_pairs_is_split_into_even_tiles(executor, tables):
    columns = ("1 AS user_id", "id AS item_id", "1e0 AS rating", "NULL AS rated_at")
    executor.create_view("ratings", executor.session.range(100_000).selectExpr(*columns))
    executor.create_view("users", executor.session.sql("SELECT 1 AS user_id, 100000L AS n_ratings"))
    weights = sql_products.select_tiled_weights(SPEC.neighbors, tables, is_left=True).subquery()
    query = sa.select(sa.func.count()).select_from(weights).group_by(*weights.c[sql_products.TILE_KEY])
    tile_sizes = [size for (size,) in executor.fetch_rows(query)]
    assert len(tile_sizes) == 50 * 50
    assert max(tile_sizes) < 1.2 * sql_products.TILE_SIDE
