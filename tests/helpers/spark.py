"""A Spark engine on this machine, and comparisons of its results with DuckDB's.

To use the fixture `spark`, import it into a conftest.py, and mark the tests `spark`.
"""

import importlib.util
import os
import socket
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pytest

import cfsql
from cfsql.spark import Spark, build, import_results
from cfsql.spark.session import get_active_session
from tests.helpers.assertions import assert_frames_close
from tests.helpers.stores import build_database, read_table

CONNECT_TOKEN = "hunter2"
# Has every character that needs escaping in a Spark SQL string or name.
ID_PREFIX = 'it\'s \\ a "${x}" `'
TOLERANCE = 1e-6


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory):
    """A local `Spark` engine. It is a single JVM, which is faster, unless a selected test uses `spark_cluster`."""
    try:
        engine = Spark()
    except cfsql.ConfigError as error:
        if os.environ.get("CI"):
            pytest.fail(str(error))
        pytest.skip(str(error))
    if get_active_session() is not None:  # started by this fixture in another conftest.py
        yield engine
        return
    is_cluster = any("spark_cluster" in item.fixturenames for item in request.session.items)
    with _start_spark(tmp_path_factory.mktemp("spark"), is_cluster=is_cluster) as engine:
        yield engine


@pytest.fixture(scope="session")
def spark_cluster(spark):
    """The engine `spark`, with two executor processes and a Spark Connect server."""
    return spark


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
        return port


@contextmanager
def _start_spark(spark_home, *, is_cluster):
    # A temporary SPARK_HOME, because workers write inside it.
    installation = Path(importlib.util.find_spec("pyspark").origin).parent
    for name in ("bin", "jars", "python"):
        (spark_home / name).symlink_to(installation / name)
    settings = {"spark.sql.warehouse.dir": spark_home / "warehouse"}
    if is_cluster:
        settings |= {
            "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
            "spark.connect.grpc.binding.address": "127.0.0.1",
            "spark.connect.grpc.binding.port": _find_free_port(),
            "spark.connect.authenticate.token": CONNECT_TOKEN,
        }
    else:
        # On small data, the JVM's optimizing compiler and parallel collector cost more CPU time than they save.
        java_options = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseSerialGC"
        settings["spark.driver.extraJavaOptions"] = java_options
    settings_path = spark_home / "conf" / "spark-defaults.conf"
    settings_path.parent.mkdir()
    settings_path.write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(spark_home))
        with Spark(master="local-cluster[2,1,1024]" if is_cluster else "local[2]") as engine:
            jvm_process = engine.session.sparkContext._gateway.proc
            settings_path.unlink()  # so that a command under test starts its session with the defaults
            yield engine
    jvm_process.stdin.close()
    jvm_process.wait(60)


@contextmanager
def use_time_zone(spark, time_zone):
    key = "spark.sql.session.timeZone"
    previous_zone = spark.session.conf.get(key)
    spark.session.conf.set(key, time_zone)
    try:
        yield
    finally:
        spark.session.conf.set(key, previous_zone)


def make_sql_only_engine(spark):
    return Spark(spark.session, kernel=False)


def add_id_prefix(ratings):
    return ratings.assign(**{column: ID_PREFIX + ratings[column].astype(str) for column in ("user_id", "item_id")})


def write_parquet(frame, path):
    duckdb.from_df(frame).write_parquet(str(path))
    return path


def read_results(db, name="m"):
    """Return a model's neighbors and recommendations, by those names."""
    return {suffix: read_table(db, f"cf_{name}_{suffix}") for suffix in ("neighbors", "recommendations")}


def assert_results_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_frames_close(actual[name], expected[name], TOLERANCE)


def assert_engines_match_duckdb(ratings, model, engines, **options):
    """Assert that a refresh on each of the Spark `engines` stores the same results as the SQL engine."""
    with build_database(ratings, model, **options) as db:
        expected = read_results(db)
        assert len(expected["recommendations"])
        for engine in engines:
            report = db.refresh("m", engine=engine, force=True)["m"]
            assert report.engine == "spark"
            assert "SQL alone" not in str(report)
            assert_results_close(read_results(db), expected)


def build_and_import(spark, ratings, model, directory, **options):
    """Build `model` from the frame `ratings`, and import it as m. Return the build's report and the store's path."""
    source = write_parquet(ratings, directory / "ratings.parquet")
    report = build(source, directory / "output", model, spark=spark, **options)
    store_path = directory / "imported.duckdb"
    import_results(store_path, directory / "output", "m")
    return report, store_path
