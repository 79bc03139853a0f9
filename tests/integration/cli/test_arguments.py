"""Command-line arguments: negative ids, repeated options, quoted SQL and failed commands."""

import os
import shutil
from datetime import UTC, datetime

import pytest

import cfsql
from tests.helpers.commands import run_cli
from tests.helpers.stores import build_database


@pytest.fixture(scope="module")
def template_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("arguments") / "s.duckdb"
    build_database("-5: -1; 2: -1 -2", "also_bought", path=path).close()
    return path


@pytest.fixture
def store_path(template_path, tmp_path):
    return shutil.copy(template_path, tmp_path)


def test_negative_number_is_parsed_as_argument(store_path, run):
    assert "-5,1,-2," in run("recommend s.duckdb -5 -m m -n 1 --format csv")
    assert "-1,1,-2," in run("similar s.duckdb --model m -1 --format csv")
    assert "rank,item_id,score,source\n1,-1," in run("recommend s.duckdb --basket -2 -m m --format csv")
    assert "No such option" in run("recommend s.duckdb -5 --modle m", 2)


@pytest.mark.parametrize(
    "line",
    ["refresh s.duckdb -m top --model m", "recommend s.duckdb -n 1 -n 2", "load s.duckdb x --header --no-header"],
)
def test_repeated_option_is_rejected(run, line):
    assert "given 2 times" in run(line, 2)


def test_error_quotes_sql_unchanged(store_path, run):
    message = run('define s.duckdb m --set "where=stock > 0 AND rating=5"', 3)
    assert "where='stock > 0 AND rating=5'" in message


@pytest.mark.parametrize(("source", "exit_code"), [("missing.csv", 4), ("sqlite:///empty.sqlite --table t", 11)])
def test_failed_source_command_creates_no_store(run, tmp_path, source, exit_code):
    (tmp_path / "empty.sqlite").touch()
    run(f"source new.duckdb ratings {source}", exit_code)
    assert [path.name for path in tmp_path.iterdir()] == ["empty.sqlite"]


@pytest.mark.slow
def test_sql_command_stores_times_in_utc(store_path):
    statement = "INSERT INTO cf_ratings VALUES (9, 9, NULL, now())"
    run_cli("sql", store_path, statement, env=os.environ | {"TZ": "Australia/Sydney"})
    with cfsql.connect(store_path) as db:
        stored_time = db.sql("FROM cf_ratings WHERE user_id = 9").rated_at[0]
    assert abs(stored_time - datetime.now(UTC).replace(tzinfo=None)).total_seconds() < 600
