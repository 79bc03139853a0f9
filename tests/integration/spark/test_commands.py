"""The commands that start a Spark session in their process."""

import re
import subprocess
import sys
import time

import pytest

from tests.helpers.commands import make_command, run_cli
from tests.helpers.data import make_ratings
from tests.helpers.spark import write_parquet
from tests.helpers.stores import build_database

pytestmark = [pytest.mark.spark, pytest.mark.usefixtures("spark")]


def test_missing_java_error_says_what_to_install(tmp_path):
    store_path = tmp_path / "shop.duckdb"
    build_database(make_ratings(), "also_bought", path=store_path).close()
    environment = {"PATH": str(tmp_path), "PYTHONPATH": ":".join(sys.path)}
    process = run_cli("refresh", store_path, "--engine", "spark", code=3, env=environment)
    assert "Install Java 17" in process.stderr


@pytest.mark.slow
def test_build_prints_only_its_report(tmp_path):
    source_path = write_parquet(make_ratings(), tmp_path / "ratings.parquet")
    process = run_cli("spark", "build", source_path, tmp_path / "output", "--set", "keep=5", "--master", "local[1]")
    assert re.fullmatch(r"Built in .* 125 neighbours .*\n", process.stdout)
    assert not re.search(r"Stage|\tat |Exception|Warning", process.stderr)


@pytest.mark.slow
def test_terminated_refresh_leaves_no_staged_files(tmp_path):
    store_path = tmp_path / "shop.duckdb"
    staging = tmp_path / "staging"
    staging.mkdir()
    build_database(make_ratings(users=500, items=300), "walk", path=store_path).close()
    command = make_command("refresh", store_path, "-m", "m", "--force", "--engine", "spark", "--staging", staging)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(staging.glob("*/neighbors")):
            time.sleep(0.05)
        process.terminate()
        _, stderr = process.communicate(timeout=60)
    assert "Traceback" not in stderr
    assert process.returncode == 143
    assert not list(staging.iterdir())
