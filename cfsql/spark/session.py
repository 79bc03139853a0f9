"""Finding or starting a Spark session."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from cfsql.errors import ConfigError

# pyspark is optional, and its classic and Connect classes differ.
SparkSession: TypeAlias = Any
DataFrame: TypeAlias = Any

LOOPBACK = "127.0.0.1"
MIN_MAJOR_VERSION = 4


def check_dependencies(*, is_remote: bool) -> None:
    """Raise unless this machine has pyspark, and either gRPC for a remote session or Java for any other."""
    if importlib.util.find_spec("pyspark") is None:
        raise ConfigError("The Spark engine needs pyspark, which is not installed. Run `pip install 'cfsql[spark]'`.")
    check_version("This machine", importlib.import_module("pyspark.version").__version__)
    # pyspark warns about pandas 3 even where, as here, no rows pass through pandas.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
    if is_remote:
        if importlib.util.find_spec("grpc") is None:
            raise ConfigError("Spark Connect needs gRPC, which is not installed. Run `pip install 'pyspark[connect]'`.")
        return
    java_home = os.environ.get("JAVA_HOME")
    java_command = Path(java_home, "bin", "java") if java_home else "java"
    if not shutil.which(java_command) and get_active_session() is None:
        search_path = f"in JAVA_HOME={java_home}" if java_home else "on the PATH"
        raise ConfigError(
            f"Spark needs Java, and there is none {search_path}. Install Java 17 or 21 "
            "(`apt install openjdk-17-jre-headless`, `brew install openjdk@17`), or set JAVA_HOME to an installation."
        )


def check_version(subject: str, version: str) -> None:
    major_version, _, _ = version.partition(".")
    if int(major_version) < MIN_MAJOR_VERSION:
        raise ConfigError(
            f"{subject} runs Spark {version}, and cfsql needs {MIN_MAJOR_VERSION}.0 or later. "
            "Upgrade Spark, or use engine='auto'."
        )


def get_active_session() -> SparkSession | None:
    from pyspark.errors import PySparkRuntimeError
    from pyspark.sql import SparkSession

    try:
        return SparkSession.active()
    except PySparkRuntimeError:
        return None


def is_local_master(master: str) -> bool:
    return bool(re.fullmatch(r"local(-cluster)?(\[.*\])?", master))


def is_spark_submit() -> bool:
    """Return whether spark-submit started this process, and so has chosen the master."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def _is_not_from_py4j(record: logging.LogRecord) -> bool:
    """Filter out the traceback that py4j logs to the root logger for each interrupt or lost connection."""
    return Path(record.pathname).parent.name != "py4j"


@contextmanager
def _override_environment(**variables: str) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def start_session(master: str | None) -> SparkSession:
    """Start a session on `master`. A local one listens on loopback only, and has no web UI."""
    from pyspark.logger import PySparkLogger
    from pyspark.sql import SparkSession

    # pyspark logs each failed query as JSON, in addition to raising it.
    PySparkLogger.getLogger("SQLQueryContextLogger").disabled = True
    logging.getLogger().addFilter(_is_not_from_py4j)
    builder = SparkSession.builder
    if master is None and is_spark_submit():
        return builder.getOrCreate()
    master = master or "local[*]"
    builder = builder.appName("cfsql").master(master).config("spark.ui.showConsoleProgress", "false")
    if not is_local_master(master):
        return builder.config("spark.log.level", "ERROR").getOrCreate()
    local_settings = {
        "spark.driver.bindAddress": LOOPBACK,
        "spark.driver.host": LOOPBACK,
        "spark.driver.memory": os.environ.get("SPARK_DRIVER_MEMORY", "4g"),
        "spark.log.level": "OFF",
        "spark.sql.shuffle.partitions": str(4 * (os.cpu_count() or 1)),
        "spark.ui.enabled": "false",
    }
    # This interpreter has cfsql, which the one on the PATH may lack.
    python = os.environ.get("PYSPARK_PYTHON", sys.executable)
    # The workers of a local-cluster ignore the settings above, and bind to SPARK_LOCAL_IP.
    with _override_environment(SPARK_LOCAL_IP=LOOPBACK, PYSPARK_PYTHON=python):
        return builder.config(map=local_settings).getOrCreate()


def connect_session(url: str) -> SparkSession:
    """Open a new Spark Connect session, without changing the active session."""
    from pyspark.sql.connect.client.retries import DefaultPolicy
    from pyspark.sql.connect.session import SparkSession

    session = SparkSession(connection=url)
    default_policies = session.client.get_retry_policies()
    # The default policy would retry a mistyped URL for ten minutes.
    session.client.set_retry_policies([DefaultPolicy(max_retries=3)])
    try:
        session.conf.get("spark.sql.session.timeZone")
    except BaseException:
        session.client.close()
        raise
    session.client.set_retry_policies(default_policies)
    return session
