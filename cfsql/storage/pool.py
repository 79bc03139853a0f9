"""`Pool`, which lends connections to any number of threads, on a store or on the newest published snapshot."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfsql.errors import CfsqlError, ReadOnlyError, StoreError
from cfsql.storage import fork_recovery, forks
from cfsql.storage.connection import Connection
from cfsql.storage.driver_errors import translate_errors
from cfsql.storage.opening import ConnectOptions, get_current_snapshot, open_store
from cfsql.storage.snapshot_watcher import create_watcher
from cfsql.storage.write_lock import WriteLock, get_write_lock


class OpenFile:
    """One open database and its cursors. A DuckDB connection serves one thread at a time, so each takes a cursor."""

    def __init__(self, path: Path | None, options: ConnectOptions, read_only: bool) -> None:
        self._root = open_store(path, options, read_only=read_only)
        self.path = path
        self.read_only = read_only
        self.real_path = None if path is None else path.resolve()
        self.idle_connections: list[Connection] = []
        self.checkout_count = 0
        # Values that callers have computed from this file. They are dropped with it.
        self.cache_entries: dict[object, Any] = {}
        # For each key that was computed here or on an earlier snapshot, the function that starts that on a file.
        self.cache_loaders: dict[object, Callable[[OpenFile], object]] = {}
        self._background_threads: list[threading.Thread] = []
        fork_recovery.open_files.add(self)

    def create_connection(self) -> Connection:
        with translate_errors():
            connection = Connection(self._root.raw.cursor(), self._root.memory.reservations)
        connection.apply_defaults()
        return connection

    def run_in_background(self, task: Callable[[Connection], None]) -> None:
        """Run `task` in a new thread, on a new connection."""
        connection = self.create_connection()

        def run_task() -> None:
            with closing(connection):
                task(connection)

        thread = threading.Thread(target=run_task)
        self._background_threads.append(thread)
        thread.start()

    def wait(self) -> None:
        """Wait for the tasks that `in_background` started."""
        for thread in self._background_threads:
            thread.join()

    def close(self) -> None:
        fork_recovery.open_files.discard(self)
        self.wait()
        for connection in self.idle_connections:
            connection.close()
        self._root.close()


@dataclass
class UserTransaction:
    """A user's open transaction, which pins one connection to its thread.

    If SQL began it, closing `resources` releases the write lock and the connection. Otherwise a `with` block does.
    """

    connection: Connection
    file: OpenFile
    resources: ExitStack | None = None


class Pool:
    def __init__(self, path: Path | None, options: ConnectOptions, read_only: bool) -> None:
        forks.handle_fork()
        self.path = path
        self.options = options
        self.read_only = read_only
        self._follows_snapshots = read_only and path is not None and get_current_snapshot(path) is not None
        self._guard = threading.Lock()
        # If a thread ends with a transaction open, dropping its entry here rolls that back.
        self._thread_state = threading.local()
        self._write_lock = get_write_lock(path)
        self._file: OpenFile | None = self._open_newest_file()
        self._closed = threading.Event()
        self._watcher: threading.Thread | None = None
        fork_recovery.pools.add(self)

    @contextmanager
    def checkout(self) -> Iterator[tuple[Connection, OpenFile]]:
        """Yield a connection for this thread, and its file. It stays on one snapshot until the block ends."""
        transaction = self.user_transaction
        if transaction is not None:
            yield transaction.connection, transaction.file
            return
        with self._guard:
            file = self._get_current_file()
            if self._follows_snapshots and file.cache_loaders and self._watcher is None:
                self._watcher = create_watcher(self, self._closed)
                self._watcher.start()
            connection = file.idle_connections.pop() if file.idle_connections else file.create_connection()
            file.checkout_count += 1
        try:
            yield connection, file
        finally:
            if file in fork_recovery.open_files:  # false if it was inherited through a fork
                self._check_in(connection, file)

    @contextmanager
    def open_reader(self) -> Iterator[Connection]:
        with self.checkout() as (connection, _):
            yield connection

    @contextmanager
    def open_writer(self) -> Iterator[Connection]:
        """Yield a connection while this thread holds the write lock."""
        if self.read_only:
            raise ReadOnlyError(
                f"{self.path} is open read-only. To write, connect to the store itself, without read_only."
            )
        with self.acquire_write_lock(), self.open_reader() as connection:
            yield connection

    def acquire_write_lock(self) -> AbstractContextManager[None]:
        """Hold the write lock for a block, unless the pool is read-only or this thread's transaction holds it."""
        if self.read_only or self.user_transaction is not None:
            return nullcontext()
        return self._write_lock.acquire(self.options.timeout)

    @property
    def user_transaction(self) -> UserTransaction | None:
        """The transaction that this thread has open."""
        forks.handle_fork()  # every call reads this property before it takes a lock or a connection
        return getattr(self._thread_state, "transaction", None)

    def pin_transaction(self, transaction: UserTransaction | None) -> None:
        """Lend this thread only the connection of `transaction`. None ends that."""
        self._thread_state.transaction = transaction
        if not self.read_only:
            self._write_lock.in_user_transaction = transaction is not None

    def release_sql_transaction(self) -> None:
        """Release the connection and the write lock that this thread's BEGIN took, if any."""
        transaction = self.user_transaction
        if transaction is not None and transaction.resources is not None:
            self.pin_transaction(None)
            transaction.resources.close()

    def prefetch_snapshot(self) -> bool:
        """Open any new snapshot and start its `cache_loaders`. Return False on an error, left to the next call."""
        with self._guard:
            try:
                file = self._get_current_file()
                for start_task in list(file.cache_loaders.values()):
                    start_task(file)
            except (CfsqlError, OSError):
                self._watcher = None
            return self._watcher is not None

    def reset_after_fork(self) -> None:
        self._guard = threading.Lock()
        self._thread_state = threading.local()
        self._file = None
        self._watcher = None
        if not self._closed.is_set():
            self._closed = threading.Event()  # the parent's watcher may have held the old event's lock
        self._write_lock = WriteLock()  # not shared, because a writer cannot reopen its file in a child

    def close(self) -> None:
        self.release_sql_transaction()
        with self._guard:
            self._closed.set()
            file = self._file
            watcher = self._watcher
            self._file = None
            if file is not None and not file.checkout_count:
                file.close()
        if watcher is not None:
            watcher.join()

    def _check_in(self, connection: Connection, file: OpenFile) -> None:
        if connection.in_transaction:
            connection.roll_back()
        with self._guard:
            file.checkout_count -= 1
            file.idle_connections.append(connection)
            if file is not self._file and not file.checkout_count:
                file.close()

    def _get_current_file(self) -> OpenFile:
        """Return the file for a call that starts now. The caller holds `_guard`."""
        if self._closed.is_set():
            raise StoreError("This connection is closed. Open another with cfsql.connect().")
        if self._file is None:  # after a fork
            self._file = self._open_newest_file()
        if self._follows_snapshots and self._get_newest_path() != self._file.path:
            previous_file = self._file
            self._file = self._open_newest_file()
            self._file.cache_loaders = previous_file.cache_loaders
            if not previous_file.checkout_count:
                previous_file.close()
        return self._file

    def _get_newest_path(self) -> Path | None:
        if self.path is None or not self._follows_snapshots:
            return self.path
        snapshot_path = get_current_snapshot(self.path)
        if snapshot_path is None:
            raise StoreError(f"{self.path} is no longer a published snapshot. Publish it again.")
        return snapshot_path

    def _open_newest_file(self) -> OpenFile:
        if self.path is None and self in fork_recovery.pools:
            raise StoreError("A database in memory does not survive a fork. Open it in the new process, or use a file.")
        while True:
            path = self._get_newest_path()
            try:
                return OpenFile(path, self.options, self.read_only)
            except (CfsqlError, FileNotFoundError):
                if self._get_newest_path() == path:  # otherwise a publish has just removed that snapshot
                    raise
