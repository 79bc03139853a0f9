"""The local cluster's sockets, Spark Connect, and the loss of an executor."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pandas as pd
import psutil
import pytest

import cfsql
from cfsql import Model
from cfsql.spark import Spark, build, import_results, partitioning
from tests.helpers.data import make_ratings
from tests.helpers.spark import (
    CONNECT_TOKEN,
    assert_engines_match_duckdb,
    assert_results_close,
    build_and_import,
    read_results,
    write_parquet,
)
from tests.helpers.stores import build_database, read_table

pytestmark = pytest.mark.spark

# No other stage has this number of tasks.
PRODUCT_TASK_COUNT = 11


def test_local_session_listens_only_on_loopback(spark):
    assert spark.session.sparkContext.uiWebUrl is None
    listening_ips = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            connections = process.net_connections()
            listening_ips |= {socket.laddr.ip for socket in connections if socket.status == psutil.CONN_LISTEN}
    assert listening_ips
    assert listening_ips <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.fixture
def connect_url(spark_cluster):
    pytest.importorskip("grpc", reason="Spark Connect needs pyspark[connect]")
    port = spark_cluster.session.sparkContext.getConf().get("spark.connect.grpc.binding.port")
    return f"sc://localhost:{port}/;token={CONNECT_TOKEN}"


@pytest.mark.slow
def test_spark_connect_matches_duckdb_and_logs_no_token(connect_url, tmp_path, caplog):
    caplog.set_level("DEBUG", "cfsql")
    ratings = make_ratings()
    model = Model.preset("pearsonR", store=5)
    with Spark(remote=connect_url, staging=tmp_path) as remote:
        assert_engines_match_duckdb(ratings, model, [remote])
        build(write_parquet(ratings, tmp_path / "ratings.parquet"), tmp_path / "output", model, spark=remote)
        import_results(tmp_path / "shop.duckdb", f"file://{tmp_path}/output", "m", spark=remote)
    with cfsql.connect(tmp_path / "shop.duckdb") as db, build_database(ratings, model) as expected_db:
        assert_results_close(read_results(db), read_results(expected_db))
        assert CONNECT_TOKEN not in caplog.text + read_table(db, "cf_refreshes").to_csv()


@pytest.mark.slow
def test_spark_connect_failure_reveals_no_token(connect_url, tmp_path, caplog):
    caplog.set_level("DEBUG", "cfsql")
    invalid_urls = (connect_url + "x", connect_url.replace("token=", "token"), connect_url.replace("/;", ";"))
    with build_database(make_ratings(), "also_bought") as db:
        for url in invalid_urls:
            with pytest.raises(cfsql.QueryError, match="Spark failed while starting") as raised:
                db.refresh("m", engine=Spark(remote=url, staging=tmp_path), force=True)
            assert CONNECT_TOKEN not in "".join(traceback.format_exception(raised.value))
        assert CONNECT_TOKEN not in caplog.text + read_table(db, "cf_refreshes").to_csv()


def has_partial_product(tracker):
    """Return whether some of a product's output is on the executors' disks, and so would be lost with one of them."""
    stages = [tracker.getStageInfo(stage_id) for stage_id in tracker.getActiveStageIds()]
    return any(stage and stage.numTasks == PRODUCT_TASK_COUNT and stage.numCompletedTasks >= 3 for stage in stages)


def kill_executor_during_product(spark_context, stop_event):
    """Kill one executor of this test session's cluster, and return its process. None if `stop_event` is set first."""
    driver = psutil.Process(spark_context._gateway.proc.pid)
    while not stop_event.wait(0.05):
        if not has_partial_product(spark_context.statusTracker()):
            continue
        for process in driver.children():
            with suppress(psutil.NoSuchProcess):  # the driver also has short-lived children
                if "ExecutorBackend" in " ".join(process.cmdline()):
                    process.kill()
                    return process
    return None


@pytest.mark.slow
@pytest.mark.parametrize("repetition", range(3))
def test_build_survives_the_loss_of_an_executor(spark_cluster, data, tmp_path, monkeypatch, repetition):
    monkeypatch.setattr(partitioning, "BLOCK_CELLS", 200_000)
    monkeypatch.setattr(partitioning, "MAX_TASKS", PRODUCT_TASK_COUNT)
    ratings = pd.read_csv(data / "ml-1m" / "ratings.csv.gz")
    model = Model.preset("also_bought", keep=20, store=10)
    stop_event = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(kill_executor_during_product, spark_cluster.session.sparkContext, stop_event)
        try:
            _, store_path = build_and_import(spark_cluster, ratings, model, tmp_path)
        finally:
            stop_event.set()
    killed_process = future.result()
    assert killed_process is not None
    assert not killed_process.is_running()
    with cfsql.connect(store_path) as db, build_database(ratings, model) as expected_db:
        assert_results_close(read_results(db), read_results(expected_db))
