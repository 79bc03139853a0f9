"""Getting a DuckDB connection to a file, without losing what the previous lock holder wrote.

Given a plain path, DuckDB 2.0 reads the file's headers before it has the lock, and then trusts them. So it can undo
whatever was checkpointed in between. Given `duckdb:PATH` it does not, but then the user's connection to the plain
path would be refused in this process. So the prefixed open does the waiting and any recovery. The plain open follows
immediately, and is discarded unused if the file has changed since.
"""

from __future__ import annotations

import os
import random
import re
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

import duckdb
import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import to_sql
from cfsql.errors import LockedError, StoreError

RawConnection: TypeAlias = duckdb.DuckDBPyConnection

_CONNECTION_COUNT_SQL = to_sql(sa.select(func.duckdb_connection_count().table_valued("count").c["count"]))
# DuckDB's part of the message for a locked file. The operating system's part follows, and may be in any language.
_LOCKED_PATTERN = "Could not set lock|Cannot open file"
_LOCKING_PROCESS_PATTERN = r"(?:held|open) in\s+(.*?\(PID \d+\))"
_HANDLE_CONFLICT = "file handle conflict"


class _FileVersion(NamedTuple):
    mtime_ns: int
    size: int
    inode: int


@dataclass
class _ForkHistory:
    """`read_only_by_path` has the files that were open when this process, or an ancestor, was forked."""

    depth: int = 0
    read_only_by_path: dict[Path, bool] = field(default_factory=dict)


_fork_history = _ForkHistory()


def record_fork(read_only_by_path: Mapping[Path, bool]) -> None:
    """Record, in a forked child, which files its parent had open."""
    _fork_history.depth += 1
    _fork_history.read_only_by_path.update(read_only_by_path)


def is_only_connection(connection: RawConnection) -> bool:
    """Return whether `connection` opened its database, as opposed to joining one that the process had open."""
    return connection.execute(_CONNECTION_COUNT_SQL).fetchall() == [(1,)]


def connect_to_file(path: Path, read_only: bool, timeout: float) -> RawConnection:
    """Connect to the resolved `path`. The caller keeps this process's other threads from opening it meanwhile."""
    deadline = time.monotonic() + timeout
    is_retry = False
    while True:
        locking_process = None
        try:
            connection = _try_connect(path, read_only)
            if connection is not None:
                return connection
        except duckdb.Error as error:
            _raise_unless_locked(error, path, read_only)
            locking_process = re.search(_LOCKING_PROCESS_PATTERN, str(error))
        if is_retry and time.monotonic() >= deadline:
            process_name = locking_process.group(1) if locking_process else "another process"
            raise LockedError(
                f"{path} is held by {process_name}, and was not freed in {timeout:g} s. Close it there or raise the "
                "timeout. To keep readers from locking it, point them at a snapshot from `cfsql refresh --publish`."
            )
        is_retry = True
        time.sleep(random.uniform(0.005, 0.03))


def _raise_unless_locked(error: duckdb.Error, path: Path, read_only: bool) -> None:
    """Raise the cfsql error for `error`, unless it means that another process has the lock."""
    if isinstance(error, duckdb.ConnectionException) or _HANDLE_CONFLICT in str(error):
        raise LockedError(
            f"This process already has {path} open in another mode. Close that connection, "
            "or use it instead of a new one."
        ) from error
    has_permission = path.is_file() and os.access(path, os.R_OK if read_only else os.W_OK)
    if not (has_permission and re.search(_LOCKED_PATTERN, str(error))):
        raise StoreError(f"Cannot open {path}: {error}. Check the path and its permissions.") from error


def _try_connect(path: Path, read_only: bool) -> RawConnection | None:
    """Return a connection, or None if another process wrote the file while it was being opened."""
    if path in _fork_history.read_only_by_path:
        return _connect_after_fork(path, read_only)
    expected_version = None
    if read_only:
        expected_version = _wait_for_mtime_tick(path)
    elif (prefixed_connection := _connect_with_prefix(path)) is not None:
        if not is_only_connection(prefixed_connection):
            return prefixed_connection  # the user has the file open with the prefix
        with closing(prefixed_connection):
            with suppress(duckdb.Error):  # on a full disk, the write-ahead log stays
                prefixed_connection.execute("CHECKPOINT")
            expected_version = _wait_for_mtime_tick(path)
    try:
        connection = duckdb.connect(str(path), read_only=read_only)
    except duckdb.Error as error:
        is_unchanged = expected_version is None or _read_version(path) == expected_version
        if is_unchanged or re.search(_LOCKED_PATTERN, str(error)):
            raise
        return None
    if _read_version(path) == expected_version or not is_only_connection(connection):
        return connection
    with closing(connection):
        connection.execute("PRAGMA disable_checkpoint_on_shutdown")
    return None


def _connect_after_fork(path: Path, read_only: bool) -> RawConnection:
    if not (read_only and _fork_history.read_only_by_path[path]):
        raise StoreError(
            f"{path} was open when this process was forked, and only a reader survives that. "
            "Close it before the fork, and open it in the new process."
        )
    # For the usual path, DuckDB would return the parent's instance, whose threads do not exist here.
    distinct_directory = str(path.parent) + "/." * _fork_history.depth
    return duckdb.connect(f"duckdb:{distinct_directory}/{path.name}", read_only=True)


def _connect_with_prefix(path: Path) -> RawConnection | None:
    """Return a connection, or None if this process has the file open under its plain path."""
    try:
        return duckdb.connect(f"duckdb:{path}")
    except duckdb.Error as error:
        if _HANDLE_CONFLICT not in str(error):
            raise
        return None


def _read_version(path: Path) -> _FileVersion:
    # The headers would be more exact, but closing any descriptor of a file releases the process's lock on it.
    file_status = path.stat()
    return _FileVersion(file_status.st_mtime_ns, file_status.st_size, file_status.st_ino)


def _wait_for_mtime_tick(path: Path) -> _FileVersion:
    """Return the file's version once the file system's clock has advanced, so that any later write changes it."""
    version = _read_version(path)
    has_fraction = version.mtime_ns % 10**9 != 0  # some file systems store only seconds
    tick_seconds = 0.02 if has_fraction else 2
    age_seconds = time.time() - version.mtime_ns / 1e9
    if abs(age_seconds) < tick_seconds:
        time.sleep(tick_seconds - max(age_seconds, 0))
    return version
