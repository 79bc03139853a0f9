"""The encoding of redirected output, and the age of the data in `status`."""

import os
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from tests.helpers.commands import make_command
from tests.helpers.stores import build_database, drop_models_except

pytestmark = pytest.mark.slow


def test_redirected_output_is_utf8(tmp_path):
    store_path = tmp_path / "store.duckdb"
    build_database("a: x; b: x 映画", "also_bought", path=store_path).close()
    for output_format in ("table", "csv"):
        command = make_command("recommend", store_path, "a", "-m", "m", "--format", output_format)
        output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
        assert "映画" in output.decode()


def test_status_reports_and_checks_the_newest_event(run):
    with build_database(
        [("a", "x", 5, "2019-05-04 10:30"), ("b", "x", 5, "2099-01-01")], "popular", path="store.duckdb"
    ) as db:
        drop_models_except(db, "m")
    assert "the newest event is from 2019-05-04 10:30 UTC" in run("status store.duckdb --max-age 2w")
    assert "the newest event is" in run("status store.duckdb --max-data-age 26h", 12)
    event_time = datetime.now(UTC).replace(tzinfo=None) - timedelta(hours=25)
    run(f"record store.duckdb a x --at {event_time.isoformat()}")
    run("status store.duckdb --max-data-age 26h")
    run("status store.duckdb --max-data-age 24h", 12)
