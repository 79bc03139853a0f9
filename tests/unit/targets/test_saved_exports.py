"""A refresh repeats the saved exports, and erases forgotten users from them."""

import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from cfsql import ConfigError, Model, StoreError
from cfsql.targets.snapshot import SnapshotTarget
from tests.helpers.commands import run_cli
from tests.helpers.stores import build_database, connect_to_copy, drop_models_except

APP_URL = "env:APP_URL"


@pytest.fixture(scope="module")
def store_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "store.duckdb"
    with build_database("ann: x; bob: x y; cy: y z", Model.preset("also_bought", store=2), path=path) as db:
        drop_models_except(db, "m")
    return path


@pytest.fixture
def app_path(tmp_path, monkeypatch):
    """The SQLite file at APP_URL."""
    path = tmp_path / "app.sqlite"
    monkeypatch.setenv("APP_URL", f"sqlite:///{path}")
    return path


@pytest.fixture
def db(store_template, app_path, tmp_path):
    with connect_to_copy(store_template, tmp_path) as db:
        yield db


def run_sqlite(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def create_wishlist(path):
    run_sqlite(path, "CREATE TABLE wishlist AS SELECT 'z' AS user_id, 'z' AS item_id, 1 AS rank")


def test_rows_of_an_existing_table_are_replaced_only_on_request(db, app_path):
    create_wishlist(app_path)
    with pytest.raises(ConfigError, match=r"'wishlist' has rows.*replace=True"):
        db.export(APP_URL, model="m", table="wishlist", save=True)
    assert run_sqlite(app_path, "SELECT user_id FROM wishlist") == [("z",)]
    assert db.status().exports == []
    db.export(APP_URL, model="m", table="wishlist", replace=True)
    db.export(APP_URL, model="m", table="wishlist", save=True)
    assert db.refresh().exported


def test_file_with_only_the_key_columns_is_not_replaced(db, tmp_path):
    (tmp_path / "wishlist.csv").write_text("user_id,item_id,rank\nz,z,1\n")
    with pytest.raises(ConfigError, match="not an earlier export"):
        db.export(tmp_path / "wishlist.csv", model="m")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["DROP TABLE wishlist", "DELETE FROM wishlist", "another database"])
def test_refresh_restores_a_lost_export(db, app_path, tmp_path, monkeypatch, change):
    row_count = db.export(APP_URL, model="m", table="wishlist", save=True)
    db.refresh()
    assert not db.refresh().exported
    if change == "another database":
        app_path = tmp_path / "other.sqlite"
        monkeypatch.setenv("APP_URL", f"sqlite:///{app_path}")
    else:
        run_sqlite(app_path, change)
    assert db.refresh().exported
    assert len(run_sqlite(app_path, "SELECT * FROM wishlist")) == row_count


def test_saved_export_does_not_empty_a_table_in_another_database(db, tmp_path, monkeypatch):
    db.export(APP_URL, model="m", table="wishlist", save=True)
    create_wishlist(tmp_path / "other.sqlite")
    monkeypatch.setenv("APP_URL", f"sqlite:///{tmp_path}/other.sqlite")
    with pytest.raises(ConfigError, match="replace=True"):
        db.refresh()


def test_failed_export_does_not_block_the_next(db, tmp_path, monkeypatch):
    path = tmp_path / "lists.csv"
    db.export(APP_URL, model="m", table="lists", save=True)
    db.export(path, model="m", save=True)
    path.unlink()
    monkeypatch.delenv("APP_URL")
    with pytest.raises(ConfigError, match="APP_URL is not set"):
        db.refresh()
    assert path.exists()


def test_failed_publish_blocks_the_exports(db, tmp_path, monkeypatch):
    def fail_to_send(*_):
        raise StoreError("The disk is full.")

    path = tmp_path / "lists.csv"
    db.export(path, model="m", save=True)
    path.unlink()
    monkeypatch.setattr(SnapshotTarget, "send", fail_to_send)
    with pytest.raises(StoreError, match="disk is full"):
        db.refresh(publish=tmp_path / "live.duckdb")
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("removal", ["stop_export", "drop"])
def test_forgotten_user_is_erased_from_exports_that_were_saved_at_the_time(db, app_path, tmp_path, caplog, removal):
    db.define("other", Model.preset("popular"))
    db.export(tmp_path / "saved.csv", model="m", save=True)
    db.export(APP_URL, model="m", table="lists", save=True)
    db.export(tmp_path / "once.csv", model="m")
    db.export(tmp_path / "neighbors.csv", model="m", what="neighbors")
    db.forget_user("ann")
    if removal == "drop":
        db.drop("m")
    else:
        db.stop_export(tmp_path / "saved.csv")
        db.stop_export(APP_URL, table="lists")
    report = db.refresh()
    assert set(pd.read_csv(tmp_path / "saved.csv").user_id) == {"bob", "cy"}
    assert set(run_sqlite(app_path, "SELECT user_id FROM lists")) == {("bob",), ("cy",)}
    expected_warning = f"may still hold a forgotten user: {[str(tmp_path / 'once.csv')]}"
    assert expected_warning in caplog.text
    assert expected_warning in str(report)


@pytest.mark.slow
def test_failed_erasure_does_not_block_the_others_and_is_retried(db, app_path, tmp_path, monkeypatch):
    paths = [tmp_path / "before.csv", tmp_path / "after.csv"]
    db.export(tmp_path / "before.csv", model="m", save=True)
    db.export(APP_URL, model="m", table="lists", save=True)
    db.export(tmp_path / "after.csv", model="m", save=True)
    db.forget_user("ann")
    db.drop("m")
    with monkeypatch.context() as patch:
        patch.delenv("APP_URL")
        with pytest.raises(ConfigError, match="A forgotten user may still be in env:APP_URL lists"):
            db.refresh()
    for path in paths:
        assert set(pd.read_csv(path).user_id) == {"bob", "cy"}
    db.refresh()
    assert set(run_sqlite(app_path, "SELECT user_id FROM lists")) == {("bob",), ("cy",)}


@pytest.mark.slow
def test_command_line_records_its_exports(db, run):
    db.close()
    run("export store.duckdb once.csv -m m")
    assert "once.csv" in run_cli("forget", "store.duckdb", "ann").stderr
