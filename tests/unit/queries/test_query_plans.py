"""The work that DuckDB plans for a filtered view."""

import json

import pytest

import cfsql
from cfsql import Model
from tests.helpers import internals
from tests.helpers.data import make_ratings
from tests.helpers.stores import build_database, read_table


def list_cardinalities(node):
    """List the row count of every operator in a JSON query plan."""
    if isinstance(node, dict):
        counts = [node[key] for key in ("operator_cardinality", "intermediate_rows") if key in node]
        return counts + list_cardinalities(list(node.values()))
    if isinstance(node, list):
        return [count for child in node for count in list_cardinalities(child)]
    return []


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["stars", "user_pearson", "also_bought"])
def test_filter_on_view_computes_only_that_id(preset):
    ratings = make_ratings(users=200, items=150, density=0.2)
    model = Model.preset(preset)
    with build_database(ratings, model) as db:
        # Without the filter, the joins produce over twenty rows for each rating.
        max_rows = 2 * max(len(ratings), len(read_table(db, "cf_m_neighbors")))
        for query in (
            f"FROM cf_m_similarity WHERE {model.by}_id = 107",
            "FROM cf_m_predictions WHERE user_id = 7",
            "FROM cf_m_recommendations WHERE user_id = 7",
        ):
            plan = json.loads(db.sql(f"EXPLAIN (ANALYZE, FORMAT json) {query}").explain_value[0])
            assert 0 < max(list_cardinalities(plan)) <= max_rows, query


@pytest.mark.slow
def test_view_inlines_ctes_after_file_is_reopened(tmp_path):
    build_database(make_ratings(), "stars", path=tmp_path / "store.duckdb").close()
    cte_name = internals.get_inlined_cte_name()
    with cfsql.connect(tmp_path / "store.duckdb") as db:
        definition = db.sql("SELECT sql FROM duckdb_views() WHERE view_name = 'cf_m_predictions'").sql[0]
        plan = db.sql("EXPLAIN (FORMAT json) FROM cf_m_predictions WHERE user_id = 7").explain_value[0]
    assert cte_name in definition
    assert "cf_ratings" in plan
    assert cte_name not in plan
