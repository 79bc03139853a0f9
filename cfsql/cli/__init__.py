"""The command line. An error prints one message to standard error and sets the exit code of its class."""

from __future__ import annotations

import atexit
import gc
import io
import signal
import sys
from types import FrameType

from cfsql import CfsqlError, StoreError
from cfsql.cli.application import app
from cfsql.cli.messages import format_error
from cfsql.cli.output import print_message

__all__ = ["app", "main"]


def main() -> None:
    """Run the command in `sys.argv` and exit."""
    # Garbage collection of the libraries' objects, at start and at exit, would take a quarter of a short command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    _configure_stream_encoding()
    received_signals = _install_signal_handlers()
    try:
        app(prog_name="cfsql")
    except BaseException as error:
        if received_signals:  # DuckDB and Typer convert KeyboardInterrupt to different exceptions
            print_message("Stopped. Nothing was left half done.", to_stderr=True)
            sys.exit(128 + received_signals[0])
        if not isinstance(error, CfsqlError | OSError):
            raise
        print_message(f"Error: {format_error(error)}", to_stderr=True)
        sys.exit(getattr(error, "exit_code", StoreError.exit_code))


def _configure_stream_encoding() -> None:
    """Write redirected output as UTF-8. Windows would otherwise use the local code page."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def _install_signal_handlers() -> list[int]:
    """Raise KeyboardInterrupt on SIGINT and SIGTERM. Return the list that collects the signal numbers."""
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _: FrameType | None) -> None:
        received_signals.append(signal_number)
        raise KeyboardInterrupt  # DuckDB cancels its query on this exception, and transactions roll back

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)
    return received_signals
