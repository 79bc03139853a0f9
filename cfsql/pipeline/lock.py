"""The lock that allows one refresh of a store at a time. The operating system releases it if its process dies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from cfsql.errors import RefreshRunningError, StoreError

# Long enough to outlast `is_refreshing`, which acquires the lock to test it.
_TIMEOUT_SECONDS = 0.25


def _get_lock_path(store_path: Path) -> Path:
    return Path(f"{store_path.resolve()}.refresh-lock")


@contextmanager
def refresh_lock(store_path: Path | None) -> Iterator[None]:
    """Hold the lock for a block, or raise RefreshRunningError. A store in memory has no path, and needs no lock."""
    if store_path is None:
        yield
        return
    try:
        acquired_lock = filelock.FileLock(_get_lock_path(store_path)).acquire(timeout=_TIMEOUT_SECONDS)
    except filelock.Timeout:
        raise RefreshRunningError(
            f"Another refresh of {store_path} is running, so this one did nothing. "
            "Let it finish, or schedule less often."
        ) from None
    except OSError as error:
        raise StoreError(
            f"Cannot lock {store_path}: {error}. A refresh must be able to write in its directory."
        ) from error
    with acquired_lock:
        yield


def is_refreshing(store_path: Path) -> bool:
    lock_path = _get_lock_path(store_path)
    if not lock_path.exists():
        return False
    try:
        with filelock.FileLock(lock_path).acquire(blocking=False):
            return False
    except OSError:  # locked, or this process has no permission to test it
        return True
