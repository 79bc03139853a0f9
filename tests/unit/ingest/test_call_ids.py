"""Ids in single calls are trimmed as in a load, never change a column's type, and are logged when unknown."""

import duckdb
import pytest
from alembic import command
from alembic.config import Config

import cfsql
from cfsql import DataError
from tests.helpers.data import make_csv
from tests.helpers.paths import ROOT
from tests.helpers.stores import build_database, read_rows


@pytest.fixture(scope="module")
def films_db():
    with build_database("1: 11; 2: 11 12", "also_bought", items={11: "Film 11", 12: "Film 12", 13: "Film 13"}) as db:
        db.record(2, 12, order=5)
        yield db


@pytest.mark.parametrize("is_csv", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_calls_and_loads_trim_ids_alike(is_csv):
    source = [(" ann ", "mug\xa0"), ("bob", "mug"), ("bob", " tea"), ("bob", "urn")]
    if is_csv:
        source = make_csv("user,item", *map(",".join, source))
    with build_database(source, "also_bought") as db:
        db.dismiss([("ann", "tea ")])
        assert list(db.recommend("\tann ", model="m").item_id) == ["urn"]
        assert read_rows(db, "SELECT user_id, item_id FROM cf_m_recommend(' ann')") == [("ann", "urn")]
        assert read_rows(db, "SELECT item_id FROM cf_m_recommend_for([' mug'], exclude := ['urn '])") == [("tea",)]
        assert db.unrate("bob ", " urn")
        assert db.forget_user(" ann ") == 1


def test_migration_trims_stored_ids_and_loses_no_row(tmp_path):
    path = tmp_path / "old.duckdb"
    with cfsql.connect(path) as db:
        db.load_ratings([("bob", "x", 1)])
    config = Config(ROOT / "alembic.ini")
    config.set_main_option("sqlalchemy.url", f"duckdb:///{path}")
    command.downgrade(config, "0003")
    with duckdb.connect(path) as connection:
        connection.execute("INSERT INTO cf_ratings VALUES (' ann ', 'x ', 5, NULL), (' bob', 'x', 2, NULL)")
        connection.execute("INSERT INTO cf_events (user_id, item_id) VALUES (' ann ', 'x ')")
    with cfsql.connect(path) as db:
        ratings = read_rows(db, "SELECT user_id, item_id, rating FROM cf_ratings ORDER BY rating")
        assert ratings == [("bob", "x", 1), (" bob", "x", 2), ("ann", "x", 5)]
        assert read_rows(db, "SELECT user_id, item_id FROM cf_events") == [("ann", "x")]
        assert db.forget_user("bob") == 2


def test_ids_that_differ_only_in_case_are_reported(empty_db, caplog):
    empty_db.load_ratings([("Ann@example.com", "x")])
    report = empty_db.load_ratings([("ann@example.com", "y")])
    assert "The users 'Ann@example.com' and 'ann@example.com' differ only in case" in str(report)
    assert empty_db.forget_user("ann@example.com") == 1
    assert "['Ann@example.com'] differ from 'ann@example.com' only in case" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: db.dismiss({1: ["Film 11"]}), "'Film 11' is a title; its item's id is 11"),
        (lambda db: db.dismiss([("ann", 11)]), "user 'ann' is not an integer"),
        (lambda db: db.record(2, "undefined"), "'undefined' stands for a missing value"),
        (lambda db: db.record(2, "011"), "item '011' is not an integer"),
        (lambda db: db.record(2, 11, order="A1"), "order 'A1' is not an integer"),
        (lambda db: db.rate("guest", 11, 5), "user 'guest' is not an integer"),
    ],
)
def test_single_call_never_changes_id_type(films_db, call, message):
    with pytest.raises(DataError, match=message):
        call(films_db)
    assert read_rows(films_db, "SELECT DISTINCT typeof(COLUMNS('_id')) FROM cf_events") == [("BIGINT",) * 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: db.rate(3, 9999), "unknown items: ['9999']"),
        (lambda db: db.dismiss({1: [9998]}), "unknown items: ['9998']"),
        (lambda db: db.dismiss({77: [11]}), "1 users who have no ratings"),
        (lambda db: db.unrate(1, 13), "nothing was removed"),
        (lambda db: db.forget_user(78), "check the id"),
        (lambda db: db.recommend(1, model="m", exclude=["Film 11"]), "its item's id is 11"),
        (lambda db: db.recommend(1, model="m", recent=["film 12"]), "its item's id is 12"),
        (lambda db: db.recommend([1], model="m", exclude={1: [404]}), "exclude has unknown items: ['404']"),
        (lambda db: db.similar_items(11, model="m", allow=[405]), "allow has unknown items: ['405']"),
        (lambda db: db.recommend_for(["Film 11"], model="m"), "its item's id is 11"),
    ],
)
def test_unknown_ids_are_logged(films_db, caplog, call, message):
    call(films_db)
    assert message in caplog.text


def test_known_ids_are_not_logged(films_db, caplog):
    films_db.recommend(1, model="m", exclude=[12, 13.0], recent=["11"])
    films_db.rate(2, 13)
    assert caplog.text == ""
