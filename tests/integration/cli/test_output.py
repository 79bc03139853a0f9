"""Escaping of data, and the difference between a terminal and a pipe."""

import io
import os
import pty
import subprocess
from datetime import datetime

import pandas as pd
import pytest

from tests.helpers.commands import make_command, run_cli

REFRESH_ARGUMENTS = ("refresh", "s.duckdb", "--model", "top", "--force")


def test_table_escapes_control_characters_and_ignores_markup(run_in_shop):
    output = run_in_shop("recommend s.duckdb 1")
    assert "\x1b" not in output
    assert r"\x1b[31m [bold]x[/bold]" in output


def test_csv_escapes_formulas(run_in_shop, hostile_title):
    rows = pd.read_csv(io.StringIO(run_in_shop("recommend s.duckdb 1 --format csv")))
    assert set(rows.title) == {"'" + hostile_title.replace("; --", ";' --")}


@pytest.mark.slow
def test_redirected_refresh_has_timestamps_and_no_progress_bar(run_in_shop):
    process = run_cli(*REFRESH_ARGUMENTS)
    assert not process.stderr
    assert process.stdout
    for line in process.stdout.splitlines():
        timestamp, _, _ = line.partition(" ")
        assert datetime.fromisoformat(timestamp).tzinfo is not None


@pytest.mark.slow
def test_refresh_on_a_terminal_has_a_progress_bar(run_in_shop):
    controller_fd, terminal_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    output = b""
    with subprocess.Popen(make_command(*REFRESH_ARGUMENTS), stdout=terminal_fd, stderr=terminal_fd, env=environment):
        os.close(terminal_fd)
        while b"top: built" not in output:
            output += os.read(controller_fd, 4096)
    os.close(controller_fd)
    assert b"%" in output
