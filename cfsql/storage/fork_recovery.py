"""Abandoning the DuckDB connections that a forked child inherits, so that its pools open new ones.

DuckDB's threads stay in the parent, so using or even closing an inherited connection would hang or crash.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from pathlib import Path
from typing import Protocol

import duckdb

from cfsql.storage import file_lock, forks, write_lock


class InheritableFile(Protocol):
    real_path: Path | None
    read_only: bool

    def wait(self) -> None:
        """Wait for the file's background threads."""


class InheritablePool(Protocol):
    def reset_after_fork(self) -> None: ...


# The files that this process opened, as opposed to inherited.
open_files: weakref.WeakSet[InheritableFile] = weakref.WeakSet()
pools: weakref.WeakSet[InheritablePool] = weakref.WeakSet()
_fork_lock = threading.Lock()


def get_fork_lock() -> threading.Lock:
    """Return the lock that delays a fork. A snapshot watcher holds it while it is in DuckDB."""
    return _fork_lock


def _prepare_fork() -> None:
    _fork_lock.acquire()
    for file in list(open_files):
        file.wait()


def _resume_parent() -> None:
    _fork_lock.release()


def _reset_child() -> None:
    global _fork_lock
    import ctypes

    # These must never be freed, not even at exit. Importing DuckDB creates the default connection.
    pool_attributes = [vars(pool).copy() for pool in pools]
    inherited_objects = [duckdb.default_connection(), *open_files, *pool_attributes]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited_objects))

    file_lock.record_fork({file.real_path: file.read_only for file in open_files if file.real_path})
    open_files.clear()
    write_lock.discard_inherited_locks()
    for pool in pools:
        pool.reset_after_fork()
    _fork_lock = threading.Lock()


forks.register_child_handler(_reset_child)
# Closing an inherited connection at exit would hang a process that never made a call.
atexit.register(forks.handle_fork)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_parent=_resume_parent)
