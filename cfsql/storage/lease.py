"""Write access to a store for a long task, which releases it whenever it does not need it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TypeAlias

from cfsql.storage.connection import Connection
from cfsql.storage.opening import ConnectOptions
from cfsql.storage.pool import Pool


class StoreLease(AbstractContextManager["StoreLease"]):
    """Opens the store on demand. Opening is slow, so it stays open between `acquire` blocks until `release`."""

    is_releasable = True

    def __init__(self, path: Path, options: ConnectOptions) -> None:
        self.path = path
        self.options = options
        self._pool: Pool | None = None

    @contextmanager
    def acquire(self) -> Iterator[Connection]:
        """Yield a connection that holds the write lock."""
        if self._pool is None:
            self._pool = Pool(self.path, self.options, read_only=False)
        try:
            with self._pool.open_writer() as connection:
                yield connection
        except BaseException:
            self.release()  # after some errors, DuckDB refuses every statement until the file is reopened
            raise

    def release(self) -> None:
        """Close the store, so that other processes can write to it."""
        pool = self._pool
        self._pool = None
        if pool is not None:
            pool.close()

    def __exit__(self, *_: object) -> None:
        self.release()


class ConnectionLease:
    """The same interface for a `connection` that the caller keeps open. `path` is None for a store in memory."""

    is_releasable = False

    def __init__(self, connection: Connection, path: Path | None, options: ConnectOptions) -> None:
        self._connection = connection
        self.path = path
        self.options = options

    def acquire(self) -> AbstractContextManager[Connection]:
        return nullcontext(self._connection)

    def release(self) -> None:
        """Do nothing."""


Lease: TypeAlias = StoreLease | ConnectionLease
