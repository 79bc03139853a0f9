"""The files in sql/ are current, and they run."""

import re

import duckdb
import pytest

import cfsql
from sql.generate import PRESETS, generate_script
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_ratings
from tests.helpers.pages import run_sql_script
from tests.helpers.paths import ROOT
from tests.helpers.stores import build_database, read_table


def read_sql_file(name):
    """Return the text of sql/`name`.sql, with its line endings unchanged."""
    return (ROOT / "sql" / f"{name}.sql").read_bytes().decode()


@pytest.mark.parametrize("preset", PRESETS)
def test_generated_sql_is_current(preset):
    assert read_sql_file(preset) == generate_script(preset), "run: ./run python sql/generate.py"


@pytest.mark.parametrize("preset", PRESETS)
def test_generated_sql_equals_a_refresh(preset):
    with build_database(make_ratings(), preset) as db:
        db.sql(read_sql_file(preset))
        for name in ("neighbors", "similarity", "predictions", "recommend(1)"):
            assert_frames_close(read_table(db, f"example_{preset}_{name}"), read_table(db, f"cf_m_{name}"))


@pytest.mark.parametrize("preset", PRESETS)
def test_every_generated_subquery_has_a_name_and_a_comment(preset):
    text = read_sql_file(preset)
    assert not re.search(r"anon_|[a-z]_\d+\b", text)
    first_lines = re.findall(r"(?:MATERIALIZED|FROM) \(\n *(.*)", text)
    assert len(first_lines) > 15
    assert all(line.startswith("-- ") for line in first_lines)


@pytest.mark.slow
def test_every_example_returns_rows(page_runner):
    assert run_sql_script(page_runner.get_demo_store(), read_sql_file("examples")) == 12


@pytest.mark.parametrize("axis", ["user", "item"])
def test_tutorial_equals_the_preset(axis):
    # Large enough that the limit of 20 neighbours applies on both axes.
    ratings = make_ratings(users=70, items=60, density=0.45, integer=True)
    with build_database(ratings, cfsql.Model.preset("user_pearson", by=axis, clip=False)) as db:
        results = [db.sql(statement.query) for statement in duckdb.extract_statements(read_sql_file("tutorial"))]

        similarities = db.sql(f"FROM {axis}_similarity WHERE round(similarity, 9) <> 0 ORDER BY ALL")
        assert_frames_close(similarities, read_table(db, "cf_m_similarity").drop(columns="overlap"))

        expected = read_table(db, "cf_m_predictions").query("source == 'neighbors'")
        assert expected.neighbors.max() == 20
        assert_frames_close(read_table(db, f"{axis}_predictions"), expected[["user_id", "item_id", "prediction"]])

        user_based_list, item_based_list = [result for result in results if "prediction" in result]
        recommendations = user_based_list if axis == "user" else item_based_list
        assert list(recommendations.item_id) == list(db.recommend(1, model="m").item_id)
