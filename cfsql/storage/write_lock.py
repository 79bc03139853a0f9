"""The lock that serializes one file's writers, across all of this process's connections."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cfsql.errors import LockedError

_MIN_WAIT_SECONDS = 0.01


class WriteLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.in_user_transaction = False

    @contextmanager
    def acquire(self, timeout: float) -> Iterator[None]:
        """Hold the lock for a block. `timeout` applies only to a user's transaction, as cfsql's writes always end."""
        wait_seconds = min(max(timeout, _MIN_WAIT_SECONDS), threading.TIMEOUT_MAX)
        while not self._lock.acquire(timeout=wait_seconds):
            if self.in_user_transaction:
                raise LockedError(
                    f"Another transaction in this process stayed open for over timeout={timeout:g} s. "
                    "End it in the thread and on the connection that began it, or raise the timeout."
                )
        try:
            yield
        finally:
            self.in_user_transaction = False
            self._lock.release()


_locks_by_path: weakref.WeakValueDictionary[Path, WriteLock] = weakref.WeakValueDictionary()
_registry_guard = threading.Lock()


def get_write_lock(path: Path | None) -> WriteLock:
    """Return the lock that all pools on `path` share, or a new one for a database in memory."""
    with _registry_guard:
        if path is None:
            return WriteLock()
        return _locks_by_path.setdefault(path.resolve(), WriteLock())


def discard_inherited_locks() -> None:
    """Discard every lock in a forked child, where the threads that hold them do not exist."""
    global _registry_guard
    _locks_by_path.clear()
    _registry_guard = threading.Lock()
