"""Private temporary directories. Those of killed processes are removed when another is created beside them."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import filelock

_PREFIX = ".cfsql-"
_LOCK_NAME = "lock"
# Created once the lock is acquired. Without it, an unlocked directory may still be starting up.
_MARKER_NAME = "taken"


@contextmanager
def open_temp_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new directory in `parent`, or in the system's temporary directory, and then remove it."""
    parent = parent or Path(tempfile.gettempdir())
    creator_process_id = os.getpid()
    _remove_abandoned_directories(parent)
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with filelock.FileLock(directory / _LOCK_NAME, thread_local=False):
            (directory / _MARKER_NAME).touch()
            yield directory
    finally:
        if os.getpid() == creator_process_id:  # false in a forked child
            shutil.rmtree(directory, ignore_errors=True)


def get_spill_directory() -> str:
    """Return a unique `temp_directory` for one DuckDB instance. On a read-only system, "" disables spilling."""
    try:
        return str(_get_spill_root(os.getpid()) / uuid.uuid4().hex)
    except OSError:
        return ""


def _remove_abandoned_directories(parent: Path) -> None:
    for marker in parent.glob(f"{_PREFIX}*/{_MARKER_NAME}"):
        # The operating system releases a lock when its process dies.
        with suppress(OSError):
            filelock.FileLock(marker.with_name(_LOCK_NAME)).acquire(blocking=False).lock.release()
            shutil.rmtree(marker.parent)


@cache
def _get_spill_root(process_id: int) -> Path:
    """Return a directory that lasts until exit. `process_id` is the cache key, so a forked child gets another."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(open_temp_directory())
