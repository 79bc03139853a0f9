"""The connection options, and opening a store with them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import cfsql
from cfsql.cli.options import make_option
from cfsql.cli.parsing import Options, define_option_group


@define_option_group("connection_options")
def add_connection_options(
    threads: Annotated[int | None, make_option("Connection", "Threads to use; all cores by default.")] = None,
    memory_limit: Annotated[str | None, make_option("Connection", "Such as 8GB.")] = None,
    timeout: Annotated[float, make_option("Connection", "Seconds to wait for a locked file; 30 by default.")] = 30,
) -> Options:
    return {"threads": threads, "memory_limit": memory_limit, "timeout": timeout}


def open_store(path: Path, connection_options: Options, *, read_only: bool = False) -> cfsql.Database:
    """Open an existing store. A mistyped `path` must not create an empty database."""
    return cfsql.connect(path, create=False, read_only=read_only, **connection_options)


@contextmanager
def open_or_create_store(path: Path, connection_options: Options) -> Iterator[cfsql.Database]:
    """Open a store for writing. If this call creates the file and the block fails, delete the file."""
    existed = path.exists() or path.is_symlink()
    try:
        with cfsql.connect(path, **connection_options) as database:
            yield database
    except BaseException as error:
        # A locked file was created by another process.
        if not existed and not isinstance(error, cfsql.LockedError):
            path.unlink(missing_ok=True)
        raise
