"""Errors that are raised before a session starts. These tests need neither Java nor pyspark."""

import re
import sys
from types import SimpleNamespace

import pytest

import cfsql
from cfsql import Model
from cfsql.spark import Spark, build, builder, engine, import_results
from cfsql.spark.errors import translate_errors
from tests.helpers.stores import read_table


@pytest.fixture
def db(empty_db):
    """A store in which the model m is defined and not built."""
    empty_db.rate(1, 2, 5)
    empty_db.define("m", Model.preset("also_bought"))
    return empty_db


def test_missing_pyspark_error_says_what_to_install(db, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", None)
    with pytest.raises(cfsql.ConfigError, match=r"pip install 'cfsql\[spark\]'"):
        db.refresh("m", engine="spark")
    assert read_table(db, "cf_refreshes").empty


def test_spark_flags_need_the_spark_engine(run):
    assert "Add --engine spark" in run("refresh shop.duckdb --master yarn", code=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"master": "local", "remote": "sc://localhost/;token=hunter2"}, "one of them"),
        ({"master": "sc://localhost/;token=hunter2"}, "as remote"),
        ({"remote": "localhost/;token=hunter2"}, "sc://host"),
        ({"session": "sc://localhost/;token=hunter2"}, "not a SparkSession"),
        ({"master": "cluster"}, "not a Spark master URL"),
        ({"staging": "no/such/directory"}, "not a directory"),
    ],
)
def test_invalid_option_is_refused_without_quoting_a_token(options, message):
    with pytest.raises(cfsql.ConfigError, match=message) as raised:
        Spark(**options)
    assert "hunter2" not in str(raised.value)


def test_cluster_needs_a_staging_directory(db, monkeypatch):
    monkeypatch.setattr(engine, "check_dependencies", lambda is_remote: None)
    monkeypatch.setattr(engine, "start_session", lambda master: pytest.fail("No session should start"))
    with pytest.raises(cfsql.ConfigError, match="--staging"):
        db.refresh("m", engine=Spark(master="yarn"))


def test_old_cluster_version_is_refused(db):
    session = SimpleNamespace(sql=None, version="3.5.1", sparkContext=SimpleNamespace(master="local"))
    with pytest.raises(cfsql.ConfigError, match=r"runs Spark 3\.5\.1, and cfsql needs 4\.0"):
        db.refresh("m", engine=Spark(session))


def test_translated_error_has_no_secret_and_no_cause():
    url = "sc://localhost/;token=hunter%32;x-key=sesame"
    with pytest.raises(cfsql.QueryError) as raised, translate_errors("starting", url):
        raise ValueError(f"{url} refused hunter2 and sesame")
    assert not re.search("hunter|sesame", str(raised.value))
    assert raised.value.__cause__ is None
    assert raised.value.__suppress_context__


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("ease", {}, "dense matrix"),
        ("top", {}, "auto=True"),
        ("also_bought", {"words_weight": 2}, "words_weight=2 needs a catalogue"),
        ("also_bought", {"where": "stock > 0"}, "where='stock > 0' needs the catalogue"),
        ("also_bought", {"where": "true"}, "where='true' needs the catalogue"),
        ("also_bought", {"boost": "margin"}, "boost='margin' needs the catalogue"),
        ("also_bought", {"max_per": {"brand": 1}}, "max_per=.* needs the catalogue"),
        ("also_bought", {"new_items": 1}, "new_items=1 needs the catalogue"),
    ],
)
def test_build_refuses_settings_that_need_duckdb(tmp_path, model, changes, message):
    with pytest.raises(cfsql.ConfigError, match=message):
        build(tmp_path / "ratings.parquet", tmp_path / "output", model, changes=changes)


def test_build_accepts_rules_that_need_no_catalog(tmp_path, monkeypatch):
    class SessionRequested(Exception):
        pass

    def raise_session_requested(session):
        raise SessionRequested

    monkeypatch.setattr(builder, "Spark", raise_session_requested)
    changes = {"allow": [1, "a"], "exclude": [2], "because": True, "repeats": True}
    with pytest.raises(SessionRequested):
        build(tmp_path / "ratings.parquet", tmp_path / "output", changes=changes)


def test_build_refuses_file_format_options(tmp_path):
    with pytest.raises(cfsql.ConfigError, match="'separator' is not an option"):
        build(tmp_path / "ratings.parquet", tmp_path / "output", separator=";")


def test_import_of_an_empty_directory_creates_no_store(tmp_path):
    with pytest.raises(cfsql.DataError, match="no finished build"):
        import_results(tmp_path / "shop.duckdb", tmp_path)
    assert not list(tmp_path.iterdir())
