import gc
import os
import shlex
import signal
import sys
from pathlib import Path

import hypothesis
import psycopg
import pytest

import cfsql
from cfsql.cli import main
from tests.helpers import servers

NO_DATA_REASON = "CFSQL_DATA does not name the directory of public data sets"

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection, which would otherwise scan them in each test."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))


def fail_unexpected_skip(report):
    """In CI, which installs everything that the tests need, only missing public data may skip a test."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if NO_DATA_REASON not in reason:
            report.outcome = "failed"
            report.longrepr = f"Unexpected skip in CI. {reason}"
    return report


@pytest.fixture(scope="session")
def data():
    """The directory of public data sets."""
    if not os.environ.get("CFSQL_DATA"):
        pytest.skip(NO_DATA_REASON)
    return Path(os.environ["CFSQL_DATA"]).resolve()


@pytest.fixture(scope="session")
def postgres_url():
    if servers.find_postgres_programs() is None:
        pytest.skip("Debian's postgresql package is not installed")
    with servers.start_postgres() as url:
        yield url


@pytest.fixture
def server(postgres_url, monkeypatch):
    """A superuser's connection to the database at env:SHOP_URL, whose schema `app` is empty."""
    monkeypatch.setenv("SHOP_URL", postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("DROP SCHEMA IF EXISTS app CASCADE; CREATE SCHEMA app")
        yield connection


@pytest.fixture
def empty_db():
    with cfsql.connect() as db:
        yield db


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in this process. Return its output, or its error output if `code` is not 0."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_command(line, code=0):
        monkeypatch.setattr(sys, "argv", ["cfsql", *shlex.split(line)])
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = capsys.readouterr()
        assert stopped.value.code == code, printed.err
        return printed.err if code else printed.out

    return run_command
