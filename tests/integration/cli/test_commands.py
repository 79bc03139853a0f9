"""The commands. They run in this process, as starting a process takes longer than they do."""

import json

import pandas as pd
import pytest

import cfsql
from tests.helpers.commands import run_cli

PYTHON_EQUIVALENTS = {
    "recommend s.duckdb 1 -n 3 --model mine": lambda db: db.recommend(1, 3, "mine"),
    "recommend s.duckdb 2 1 --where 'stock > 0' --because": lambda db: db.recommend(
        [2, 1], where="stock > 0", because=True
    ),
    "recommend s.duckdb --exclude 103,104": lambda db: db.recommend(exclude=[103, 104]),
    "recommend s.duckdb --basket 101=5,102": lambda db: db.recommend_for({101: 5, 102: None}),
    "predict s.duckdb 1 101 102": lambda db: db.predict([(1, 101), (1, 102)]),
    "predict s.duckdb 1": lambda db: db.complete(1),
    "predict s.duckdb --pairs r.csv": lambda db: db.predict("r.csv"),
    "similar s.duckdb 101": lambda db: db.similar_items(101),
    "similar s.duckdb 1 --users": lambda db: db.similar_users(1),
    "explain s.duckdb 1 110": lambda db: db.explain(1, 110),
    "sql s.duckdb 'FROM cf_top_recommend(1)'": lambda db: db.recommend(1),
    "evaluate s.duckdb -m stars --split random": lambda db: db.evaluate("stars", split="random").metrics.reset_index(),
}


@pytest.mark.parametrize("command_line", PYTHON_EQUIVALENTS)
def test_command_prints_what_python_returns(run_in_shop, command_line):
    with cfsql.connect("s.duckdb", read_only=True) as db:
        expected = PYTHON_EQUIVALENTS[command_line](db)
        actual = pd.DataFrame(json.loads(run_in_shop(f"{command_line} --format json")))
    pd.testing.assert_frame_equal(actual.fillna(-1), expected.fillna(-1), check_dtype=False)


def test_define_applies_settings_to_the_preset(run_in_shop):
    with cfsql.connect("s.duckdb", read_only=True) as db:
        assert db.models()["mine"] == cfsql.Model.preset("user_pearson", k=30, exclude=[101, 102])


def test_define_rejects_a_mistyped_model_name(run):
    pd.DataFrame({"user": [1, 1, 2], "item": [1, 2, 1]}).to_csv("r.csv", index=False)
    run("load s.duckdb r.csv")
    assert "Did you mean 'top'" in run("define s.duckdb topp --set exclude=1", 3)
    assert "topp" not in run("status s.duckdb")


def test_refresh_reports_whether_it_built(run_in_shop):
    assert json.loads(run_in_shop("refresh s.duckdb -m mine --format json"))["status"] == "unchanged"
    assert json.loads(run_in_shop("refresh s.duckdb -m mine --force --format json"))["status"] == "built"


def test_load_reports_the_added_items(run_in_shop):
    assert "25 added" in run_in_shop("load new.duckdb r.csv --items i.csv --scale 1 5")


def test_load_of_two_files_is_atomic(run_in_shop, tmp_path):
    (tmp_path / "more.csv").write_text("user,item,rating\n500,101,3\n")
    run_in_shop("load s.duckdb more.csv --items missing.csv", 4)
    assert json.loads(run_in_shop("sql s.duckdb 'FROM cf_ratings WHERE user_id = 500' --format json")) == []


def test_catalog_from_order_lines_omits_customer_columns(run, tmp_path):
    order_lines = "InvoiceNo,StockCode,Description,Kind,CustomerID,Date\n1,A,Mug,cup,17,2023\n2,A,Mug,cup,18,2024\n"
    (tmp_path / "orders.csv").write_text(order_lines)
    assert "order lines" in run("load s.duckdb orders.csv --items orders.csv")
    with cfsql.connect("s.duckdb") as db:
        assert list(db.sql("FROM cf_items").columns) == ["item_id", "title", "Kind"]
        assert list(db.sql("FROM cf_ratings").rated_at.dt.year) == [2023, 2024]


def test_repeated_where_applies_every_condition(run_in_shop):
    rows = json.loads(run_in_shop("recommend s.duckdb 1 --where 'stock > 0' --where 'item_id > 115' --format json"))
    assert rows
    assert all(row["stock"] > 0 and row["item_id"] > 115 for row in rows)


def test_forget_warns_about_an_unknown_user(run_in_shop):
    assert "check the id" in run_cli("forget", "s.duckdb", 999).stderr


def test_folds_implies_the_kfold_split(run_in_shop):
    assert "3 folds" in run_in_shop("evaluate s.duckdb -m stars --folds 3")


def test_status_fails_above_max_age(run_in_shop):
    assert "up to date" in run_in_shop("status s.duckdb --max-age 1d")
    assert "last refreshed" in run_in_shop("status s.duckdb --max-age 0.001s", 12)


def test_status_reports_pending_changes(run_in_shop):
    run_in_shop("sql s.duckdb 'DELETE FROM cf_ratings WHERE user_id < 3'")
    assert "pending in ratings (2 users)" in run_in_shop("status s.duckdb")


def test_status_fails_after_a_failed_refresh(run_in_shop):
    run_in_shop("sql s.duckdb 'DELETE FROM cf_ratings'")
    run_in_shop("refresh s.duckdb", 6)
    assert "the last refresh failed" in run_in_shop("status s.duckdb --max-age 1d", 12)


@pytest.mark.slow
def test_demo_writes_a_new_file_and_suggests_working_sql(run, tmp_path):
    existing_file = tmp_path / "cfsql-demo.duckdb"
    existing_file.write_text("existing content")
    output = run("demo")
    assert existing_file.read_text() == "existing content"
    assert "generated" in output
    assert "Pearson" in output
    suggestions = [line.removeprefix("  cfsql ") for line in output.splitlines() if line.startswith("  cfsql sql")]
    assert len(suggestions) == 3
    for command_line in suggestions:
        assert len(run(command_line).splitlines()) >= 7
