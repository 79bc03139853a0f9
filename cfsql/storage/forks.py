"""Running code in a forked process, whether or not the fork ran Python's hooks. uWSGI's does not by default."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

_handlers: list[Callable[[], None]] = []
_handled_process_id = os.getpid()
# A lock for each process id, because an inherited lock may belong to a thread that exists only in the parent.
_locks: dict[int, threading.Lock] = {}


def register_child_handler(handler: Callable[[], None]) -> None:
    _handlers.append(handler)


def handle_fork() -> None:
    """Run the handlers once if this process was forked since the last call. Call it before any use of DuckDB."""
    global _handled_process_id
    process_id = os.getpid()
    if process_id == _handled_process_id:
        return
    with _locks.setdefault(process_id, threading.Lock()):
        if process_id != _handled_process_id:
            for handler in _handlers:
                handler()
            _handled_process_id = process_id


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=handle_fork)
