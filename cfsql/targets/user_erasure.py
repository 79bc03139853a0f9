"""Which users have to be erased from the targets, and which exports contain them."""

from __future__ import annotations

import logging

import sqlalchemy as sa

from cfsql.ids import Id, hash_user_id
from cfsql.schema import DISMISSED, FORGOTTEN
from cfsql.storage.connection import Connection
from cfsql.targets import export_history, exports
from cfsql.targets.target import Erasable, ForgottenUsers, StoreVersion

log = logging.getLogger("cfsql")


def forget_user(connection: Connection, user: Id) -> int:
    """Erase `user` from the store, and return the number of their ratings.

    The saved exports are queued for the next refresh, and a warning names the exports that it will not change.
    """
    from cfsql.ingest import single  # slow to import

    rating_count = single.forget_user(connection, user)
    entries = export_history.list_pending_erasures(connection)
    for target in exports.list_targets(connection):
        if target.history_entry not in entries:
            entries.append(target.history_entry)
    export_history.set_pending_erasures(connection, entries)
    for warning in export_history.collect_warnings(connection, [entry.destination for entry in entries]):
        log.warning("%s", warning)
    return rating_count


def read_forgotten_users(connection: Connection, erasure_state: str) -> ForgottenUsers:
    without_dismissals = sa.except_(sa.select(FORGOTTEN), sa.select(hash_user_id(DISMISSED.c.user_id)))
    return ForgottenUsers(
        erasure_state=erasure_state,
        hashes=connection.fetch_arrow(sa.select(FORGOTTEN)),
        hashes_without_dismissals=[user_hash for (user_hash,) in connection.fetch_all(without_dismissals)],
    )


def list_exports_to_erase(connection: Connection, version: StoreVersion) -> list[Erasable]:
    """Return the exports with user ids that lack `version`, and are saved or were when a user was forgotten."""
    pending_entries = export_history.list_pending_erasures(connection)
    erasables_by_entry: dict[export_history.PastExport, Erasable] = {entry: entry for entry in pending_entries}
    current_destinations = set()
    for target in exports.list_targets(connection):
        erasables_by_entry[target.history_entry] = target
        if target.export.store_digest == version.digest:
            current_destinations.add(target.export.destination)
    return [
        erasable
        for entry, erasable in erasables_by_entry.items()
        if entry.user_columns and entry.destination not in current_destinations
    ]


def collect_warnings(connection: Connection) -> list[str]:
    """Return a warning for the exports with user ids that a refresh neither rewrites nor erases users from."""
    destinations = [export.destination for export in exports.list_saved_exports(connection)]
    for entry in export_history.list_pending_erasures(connection):
        if entry.user_columns:
            destinations.append(entry.destination)
    return export_history.collect_warnings(connection, destinations)
