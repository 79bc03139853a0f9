"""Translation of DuckDB's exceptions into cfsql's."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from cfsql.errors import CfsqlError, LimitError, QueryError, ReadOnlyError, StoreError

INTERRUPTED = "Query interrupted"  # how DuckDB passes on what a signal handler raised
_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


@contextmanager
def translate_errors(connection: duckdb.DuckDBPyConnection | None = None) -> Iterator[None]:
    """Raise DuckDB's errors as cfsql's, keeping the original as the cause."""
    try:
        yield
    except duckdb.Error as error:
        raise _translate_error(error) from error
    except RuntimeError as error:
        if str(error) != INTERRUPTED:
            raise
        if connection is not None:
            connection.interrupt()  # DuckDB 1.5 stops waiting for the query, but lets it run on
        raise (error.__cause__ or KeyboardInterrupt()) from None


def _translate_error(error: duckdb.Error) -> CfsqlError:
    message = str(error).split("\n\nLINE ")[0].strip()
    if isinstance(error, duckdb.OutOfMemoryException):
        return LimitError(f"{message.splitlines()[0]}. Raise memory_limit, or lower threads.")
    if "read-only mode" in message:
        return ReadOnlyError("This connection only reads. Open the store itself, without read_only.")
    if re.search("Could not (write|truncate|fsync)|fsync failed", message) or any(
        os.strerror(code) in message for code in _FULL
    ):
        return StoreError(f"{message}. Free some disk space and try again.")
    return QueryError(message)
