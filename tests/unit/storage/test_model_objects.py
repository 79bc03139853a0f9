"""A model's objects share a file with the user's tables and connections."""

import duckdb
import pytest

import cfsql
from tests.helpers.stores import build_database

OBJECT_NAMES_SQL = "FROM (SHOW TABLES) UNION SELECT function_name FROM duckdb_functions() WHERE NOT internal"


def test_model_is_visible_to_user_connection_and_drop_removes_only_its_objects(tmp_path):
    path = tmp_path / "store.duckdb"
    with duckdb.connect(path) as user_connection:
        user_connection.execute("CREATE TABLE orders AS SELECT 1 AS n")
        with build_database("a: x y; b: x", "also_bought", path=path) as db:
            assert user_connection.execute("SELECT item_id FROM cf_m_recommend('b')").fetchall() == [("y",)]
            db.drop("m")
            names = {name for (name,) in user_connection.execute(OBJECT_NAMES_SQL).fetchall()}
    assert {name for name in names if not name.startswith("cf_")} == {"orders"}
    assert not any(name.startswith("cf_m_") for name in names)


def test_model_that_would_replace_a_user_table_is_refused(empty_db):
    empty_db.sql("CREATE TABLE cf_mine_items AS SELECT 2 AS n")
    with pytest.raises(cfsql.ConfigError, match="cf_mine_items"):
        empty_db.define("mine", cfsql.Model())
