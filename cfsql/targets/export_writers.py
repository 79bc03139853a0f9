"""`Destination`, a file or a table of another database, and the functions that choose the writer for it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import sqlalchemy as sa

from cfsql.errors import ConfigError, StoreError
from cfsql.expressions import Query
from cfsql.external import databases
from cfsql.storage.connection import ROW_GROUP, Connection
from cfsql.storage.erasure import is_forgotten
from cfsql.targets import file_export

PathOrUrl: TypeAlias = str | os.PathLike[str] | sa.URL


@dataclass(frozen=True)
class Destination:
    """An absolute path, or a URL without a password and a `table` in that database."""

    target: str
    table: str | None = None

    @classmethod
    def parse(cls, target: PathOrUrl, table: str | None = None) -> Destination:
        """Validate the arguments of `export`, and make them independent of the working directory."""
        if isinstance(target, str | sa.URL) and databases.is_url(target):
            url = databases.validate_url(target)
            if not table:
                raise ConfigError(f"{url} is a database. Name the table to write with table=.")
            return cls(url, table)
        path = Path(str(target)).expanduser().absolute()
        if table is not None:
            raise ConfigError(f"table={table!r} needs a database URL, and {path} is a file. Leave it out.")
        file_export.validate_path(path)
        return cls(str(path))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Destination:
        return cls(stored["target"], stored["table"])

    def to_json(self) -> dict[str, Any]:
        return {"target": self.target, "table": self.table}

    def __str__(self) -> str:
        return self.target if self.table is None else f"{self.target} {self.table}"

    @property
    def is_file(self) -> bool:
        return self.table is None

    def get_location(self) -> str | None:
        """Return a digest of the database that the URL currently resolves to, or None for a file."""
        return None if self.is_file else databases.get_location(self.target)


def write(
    connection: Connection,
    query: Query,
    target: PathOrUrl,
    *,
    table: str | None = None,
    replace: bool = False,
    batch_size: int = ROW_GROUP,
) -> int:
    """Export the rows of `query`, and return their number. A failure leaves the previous export intact.

    `replace` allows replacing rows that no export wrote. `batch_size` limits the rows that are in memory at a time.
    """
    try:
        destination = Destination.parse(target, table)
        if table is None:
            path = Path(destination.target)
            return file_export.write_file(connection, query, path, replace=replace, batch_size=batch_size)
    except OSError as error:
        raise StoreError(f"Cannot write {target}: {error.strerror}. Check its directory and the disk.") from error
    from cfsql.targets import table_export  # slow to import

    with connection.stream_arrow(query, min(batch_size, databases.BATCH_ROWS)) as batches:
        return table_export.replace_rows(destination.target, table, batches, replace=replace)


def erase_users(connection: Connection, destination: Destination, user_columns: Sequence[str]) -> None:
    """Remove the users in the cf_forgotten of `connection` from the `user_columns` of an earlier export."""
    if destination.table is None:
        file_export.erase_users(connection, Path(destination.target), user_columns)
        return
    from cfsql.targets import table_export  # slow to import

    find_forgotten = partial(_find_forgotten_ids, connection)
    table_export.erase_users(destination.target, destination.table, user_columns, find_forgotten)


def _find_forgotten_ids(connection: Connection, user_ids: list[Any]) -> list[Any]:
    import pyarrow as pa

    id_texts = pa.table({"id": pa.array(map(str, user_ids), pa.string())})
    with connection.register_arrow(id_texts) as users:
        rows = connection.fetch_all(sa.select(users.c.id).where(is_forgotten(users.c.id)))
    forgotten_texts = {text for (text,) in rows}
    return [user_id for user_id in user_ids if str(user_id) in forgotten_texts]
