"""Running the command line, in a subprocess or in this process."""

import shlex
import signal
import subprocess
import sys

import pytest

from cfsql.cli import main

COMMAND_TIMEOUT_SECONDS = 120


def make_command(*arguments):
    return [sys.executable, "-m", "cfsql", *map(str, arguments)]


def run_cli(*arguments, code=0, **subprocess_options):
    """Run `cfsql` in a subprocess, and assert that it exits with `code` and prints no traceback."""
    process = subprocess.run(
        make_command(*arguments), capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS, **subprocess_options
    )
    assert process.returncode == code, process.stderr
    assert "Traceback" not in process.stderr
    return process


def run_in_process(command_line):
    """Run `command_line`, which starts with `cfsql`, in this process, and assert that it exits with code 0."""
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SystemExit) as exit_info:
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(sys, "argv", shlex.split(command_line, comments=True))
        main()
    assert exit_info.value.code == 0, command_line
