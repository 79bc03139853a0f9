"""Opening a database file: creating it, resolving a published path, and applying the connection options."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import duckdb

from cfsql.errors import ConfigError, ReadOnlyError, StoreError
from cfsql.storage import file_lock, forks, metadata
from cfsql.storage.connection import Connection
from cfsql.storage.migration import ensure_format
from cfsql.storage.temp_directories import get_spill_directory, open_temp_directory
from cfsql.validation import validate_number

Result = TypeVar("Result")

# The oldest format that holds every view and macro, so that as many clients as possible can open the file.
STORAGE_VERSION = "v1.0.0"
# The snapshots of live.duckdb are in the directory live.duckdb.snapshots, where the file CURRENT names the newest.
SNAPSHOTS_SUFFIX = ".snapshots"
CURRENT = "current"
# A refresh of shop.duckdb uses shop.duckdb.refresh-work for its temporary files.
WORK_DIRECTORY_SUFFIX = ".refresh-work"

_SIZE_PATTERN = r"(?i)\d+(\.\d+)? ?[KMGT]i?B"
_DATABASE_NAME_PATTERN = r"\.(duckdb|wal|refresh-lock)$"
_DATA_FILE_NAME_PATTERN = r"(?i)\.(csv|tsv|parquet|json|jsonl|ndjson|xlsx)(\.gz|\.zst)?$"
_PERMISSION_RETRY_COUNT = 20

# A lock for each resolved path, which a thread holds while it opens and migrates that file.
_open_locks: dict[Path, threading.Lock] = {}
forks.register_child_handler(_open_locks.clear)
# The resolved paths that this process has opened as stores or snapshots.
_store_paths: set[Path] = set()


@dataclass(frozen=True)
class ConnectOptions:
    """`threads` and `memory_limit` apply to DuckDB and the kernel. `timeout` is the wait for a lock, in seconds."""

    threads: int | None = None
    memory_limit: str | None = None
    timeout: float = 30

    def __post_init__(self) -> None:
        if self.threads is not None:
            validate_number("threads", self.threads, 1, 4096, integer=True)
        validate_number("timeout", self.timeout, 0, float("inf"), integer=False)
        if self.memory_limit is not None and not re.fullmatch(_SIZE_PATTERN, str(self.memory_limit)):
            raise ConfigError(f"memory_limit={self.memory_limit!r} is not a size. Write it like '8GB'.")


def open_store(path: Path | None, options: ConnectOptions, *, read_only: bool = False) -> Connection:
    """Return a connection to a store in a readable format. If `path` is None, the store is in memory."""
    if path is None and read_only:
        raise ConfigError("read_only=True needs a path, as a database in memory starts empty. Name the file.")
    # Checked before opening, because even a brief write lock on a snapshot would lock its readers out.
    if path is not None and not read_only and _is_snapshot_path(path):
        raise _build_snapshot_error(path)
    with ExitStack() as locks, ExitStack() as on_failure:
        if path is not None:
            locks.enter_context(_open_locks.setdefault(path.resolve(), threading.Lock()))
        connection = on_failure.enter_context(closing(open_file(path, options, read_only=read_only)))
        ensure_format(connection, path, read_only)
        if not read_only and metadata.get_setting(connection, metadata.SNAPSHOT):
            raise _build_snapshot_error(path)
        on_failure.pop_all()
    if path is not None:
        _store_paths.add(path.resolve())
    return connection


def open_file(path: Path | None, options: ConnectOptions, *, read_only: bool = False) -> Connection:
    """Return a connection to any DuckDB file. A writer creates the file if it is missing."""
    if path is None:
        connection = Connection(duckdb.connect())
    else:
        _prepare_file(path, read_only)
        connection = Connection(file_lock.connect_to_file(path.resolve(), read_only, options.timeout))
    with ExitStack() as on_failure:
        on_failure.callback(connection.close)
        settings: dict[str, object] = {"threads": options.threads, "memory_limit": options.memory_limit}
        if (read_only or path is None) and file_lock.is_only_connection(connection.raw):
            # By default, all readers of a file would spill to the same directory.
            settings["temp_directory"] = get_spill_directory()
        for key, value in settings.items():
            if value is not None:
                connection.set_option(key, value)
        connection.apply_defaults()
        on_failure.pop_all()
    return connection


def get_current_snapshot(path: Path) -> Path | None:
    """Return the file that a published `path` refers to now, or None if it is an ordinary file."""
    if path.is_symlink():
        return path.parent / path.readlink()
    return retry_on_permission_error(partial(_read_snapshot_pointer, path))


def retry_on_permission_error(action: Callable[[], Result]) -> Result:
    """Retry `action`, because Windows refuses to replace a file while it is read, and the reverse."""
    for _ in range(_PERMISSION_RETRY_COUNT):
        with suppress(PermissionError):
            return action()
        time.sleep(0.05)
    return action()


def is_database(path: Path) -> bool:
    """Return whether `path` is a store, a snapshot or their auxiliary file. Reading a store would release its lock."""
    real_path = path.resolve()
    if re.search(_DATABASE_NAME_PATTERN, real_path.name):
        return True
    if real_path.parent.suffix in (SNAPSHOTS_SUFFIX, WORK_DIRECTORY_SUFFIX) or real_path in _store_paths:
        return True
    has_hard_links = path.exists() and path.stat().st_nlink > 1
    return has_hard_links and any(store.exists() and store.samefile(path) for store in list(_store_paths))


def build_missing_error(path: Path) -> StoreError:
    return StoreError(f"There is no database at {path}. Check the path, or create it with `cfsql load`.")


def _build_snapshot_error(path: Path | None) -> ReadOnlyError:
    return ReadOnlyError(
        f"{path} is a published snapshot, which the next refresh replaces. "
        "Open it with read_only=True, and write to the store that it came from."
    )


def _is_snapshot_path(path: Path) -> bool:
    return path.resolve().parent.suffix == SNAPSHOTS_SUFFIX or _read_snapshot_pointer(path) is not None


def _read_snapshot_pointer(path: Path) -> Path | None:
    directory = path.with_name(path.name + SNAPSHOTS_SUFFIX)
    try:
        return directory / (directory / CURRENT).read_text(encoding="utf-8")
    except (FileNotFoundError, NotADirectoryError):
        return None


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _prepare_file(path: Path, read_only: bool) -> None:
    # DuckDB would open a data file as a database in memory, where every write would be lost.
    if re.search(_DATA_FILE_NAME_PATTERN, path.name):
        raise StoreError(f"{path} names a data file, not a database. Use a name such as shop.duckdb.")
    if read_only and not path.exists():
        raise build_missing_error(path)
    if not read_only and not _has_content(path):
        _create_file(path.resolve())


def _create_file(path: Path) -> None:
    """Create an empty database atomically, so that neither a kill nor a concurrent creator leaves a partial file."""
    if not path.parent.is_dir():
        raise StoreError(f"Cannot create {path}: the directory {path.parent} does not exist. Create it first.")
    try:
        write_ahead_log = Path(f"{path}.wal")
        if write_ahead_log.exists() and not path.exists():
            write_ahead_log.unlink(missing_ok=True)  # it belongs to an earlier file of this name
        with open_temp_directory(path.parent) as directory:
            new_file = directory / "new.duckdb"
            # Only creation needs this setting. On later connections, it would conflict with the user's.
            duckdb.connect(new_file, config={"storage_compatibility_version": STORAGE_VERSION}).close()
            try:
                os.link(new_file, path)
            except OSError:  # the path exists by now, or the file system has no hard links
                if not _has_content(path):
                    new_file.replace(path)
    except (OSError, duckdb.Error) as error:
        raise StoreError(f"Cannot create {path}: {error}. Check the directory's free space and permissions.") from error
