"""The record of past exports, by which a forgotten user's rows are erased or their location is reported."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from cfsql.dialects.duckdb import create_table
from cfsql.errors import CfsqlError
from cfsql.schema import FORGOTTEN
from cfsql.storage import metadata
from cfsql.storage.connection import Connection
from cfsql.storage.opening import open_file
from cfsql.targets import export_writers
from cfsql.targets.export_writers import Destination
from cfsql.targets.target import ForgottenUsers, TargetContext

# The keys in cf_settings of every export that was written, and of those that may still contain a forgotten user.
_PAST_EXPORTS_KEY = "past_exports"
_PENDING_ERASURES_KEY = "pending_erasures"


@dataclass(frozen=True)
class PastExport:
    """`location` identifies the database that the URL resolved to. `user_columns` may contain user ids."""

    destination: Destination
    location: str | None
    user_columns: tuple[str, ...]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> PastExport:
        return cls(Destination.from_json(stored["to"]), stored["location"], tuple(stored["user_columns"]))

    def to_json(self) -> dict[str, Any]:
        return {"to": self.destination.to_json(), "location": self.location, "user_columns": list(self.user_columns)}

    def erase_users(self, users: ForgottenUsers, context: TargetContext) -> None:
        with closing(open_file(None, context.options)) as connection, connection.register_arrow(users.hashes) as hashes:
            connection.execute(create_table(FORGOTTEN.name, sa.select(hashes)))
            try:
                export_writers.erase_users(connection, self.destination, self.user_columns)
            except CfsqlError as error:
                raise type(error)(
                    f"A forgotten user may still be in {self.destination}, so each refresh tries again. {error} "
                    "If that target is gone, call stop_export for it, or `cfsql export --remove`."
                ) from error


def _read_entries(connection: Connection, key: str) -> list[PastExport]:
    return [PastExport.from_json(stored) for stored in metadata.get_setting(connection, key) or []]


def _write_entries(connection: Connection, key: str, entries: list[PastExport]) -> None:
    metadata.set_setting(connection, key, [entry.to_json() for entry in entries] or None)


def list_past_exports(connection: Connection) -> list[PastExport]:
    """Return the recorded exports, except files that no longer exist."""
    entries = _read_entries(connection, _PAST_EXPORTS_KEY)
    return [entry for entry in entries if not entry.destination.is_file or Path(entry.destination.target).exists()]


def list_locations(connection: Connection, destination: Destination) -> list[str | None]:
    """Return the location of each recorded export to `destination`."""
    return [entry.location for entry in list_past_exports(connection) if entry.destination == destination]


def record_export(connection: Connection, new_entry: PastExport) -> None:
    entries = list_past_exports(connection)
    if new_entry in entries:
        return
    new_key = (new_entry.destination, new_entry.location)
    other_entries = [entry for entry in entries if (entry.destination, entry.location) != new_key]
    _write_entries(connection, _PAST_EXPORTS_KEY, [*other_entries, new_entry])


def list_pending_erasures(connection: Connection) -> list[PastExport]:
    return _read_entries(connection, _PENDING_ERASURES_KEY)


def set_pending_erasures(connection: Connection, entries: list[PastExport]) -> None:
    _write_entries(connection, _PENDING_ERASURES_KEY, entries)


def collect_warnings(connection: Connection, erased_destinations: Collection[Destination]) -> list[str]:
    """Return a warning that names the past exports with user ids, other than `erased_destinations`, if any exist."""
    names = []
    for entry in list_past_exports(connection):
        name = str(entry.destination)
        if entry.user_columns and entry.destination not in erased_destinations and name not in names:
            names.append(name)
    if not names:
        return []
    return [
        f"These exports are not saved, so they may still hold a forgotten user: {names}. Export again, or delete them."
    ]
