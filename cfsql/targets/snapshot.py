"""Snapshots for readers: their contents, the store's record of them, and `SnapshotTarget`."""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from cfsql.dialects.duckdb import Command, create_table, identifier
from cfsql.errors import ConfigError, QueryError, StoreError
from cfsql.schema import (
    CATALOG,
    DISMISSED,
    EVENTS,
    FORGOTTEN,
    MODELS,
    NAMES,
    RATINGS,
    REFRESHES,
    SESSIONS,
    SETTINGS,
    VERSION_TABLE,
    WITHDRAWN,
)
from cfsql.storage import erasure, metadata, model_objects, registry
from cfsql.storage.connection import Connection
from cfsql.storage.copies import attach_database, copy_tables_out
from cfsql.storage.introspection import list_tables
from cfsql.storage.opening import ConnectOptions, open_file
from cfsql.targets.snapshot_files import SNAPSHOT_KEY, SnapshotFiles
from cfsql.targets.target import ForgottenUsers, StageName, StoreVersion, TargetContext

# The keys in cf_settings of the `Publication`, and of the paths that were published before it.
_PUBLISHED_KEY = "published"
_RETIRED_KEY = "retired"
# The settings that a snapshot includes. The others name the user's paths and servers.
_PUBLIC_SETTINGS = ("scale", WITHDRAWN, NAMES, SESSIONS, metadata.USERS_ARE_SESSIONS)


@dataclass(frozen=True, kw_only=True)
class Publication:
    """The published `path`. The other fields describe its current snapshot, and are None before the first."""

    path: str
    store_digest: str | None = None
    erasure_state: str | None = None
    file_name: str | None = None
    previous_file_name: str | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Publication:
        return cls(
            path=stored["path"],
            store_digest=stored.get("state"),
            erasure_state=stored.get("forgotten"),
            file_name=stored.get("file"),
            previous_file_name=stored.get("previous"),
        )

    def to_json(self) -> dict[str, Any]:
        if self.file_name is None:
            return {"path": self.path}
        return {
            "path": self.path,
            "state": self.store_digest,
            "forgotten": self.erasure_state,
            "file": self.file_name,
            "previous": self.previous_file_name,
        }


def get_publication(connection: Connection) -> Publication | None:
    stored = metadata.get_setting(connection, _PUBLISHED_KEY)
    return None if stored is None else Publication.from_json(stored)


def set_published_path(connection: Connection, path: str) -> Publication:
    """Make `path` the published path, retire any other, and return its record."""
    publication = get_publication(connection)
    if publication is not None and publication.path == path:
        return publication
    new_publication = Publication(path=path)
    _replace_publication(connection, publication, new_publication)
    return new_publication


def stop_publishing(connection: Connection) -> None:
    """Retire the published path. Its files stay, so forgotten users are still erased from them."""
    publication = get_publication(connection)
    if publication is not None:
        _replace_publication(connection, publication, None)


def _replace_publication(connection: Connection, old: Publication | None, new: Publication | None) -> None:
    with connection.transaction():
        retired_paths = set(metadata.get_setting(connection, _RETIRED_KEY) or [])
        if old is not None:
            retired_paths.add(old.path)
        if new is not None:
            retired_paths.discard(new.path)
        metadata.set_setting(connection, _RETIRED_KEY, sorted(retired_paths) or None)
        metadata.set_setting(connection, _PUBLISHED_KEY, None if new is None else new.to_json())


@dataclass(frozen=True)
class SnapshotTarget:
    """A published path as a `Target`. The result of `send` is its new record."""

    publication: Publication
    files: SnapshotFiles
    stage_name: StageName = "publish"

    def is_stale(self, version: StoreVersion) -> bool:
        publication = self.publication
        return (
            publication.store_digest != version.digest
            or publication.erasure_state != version.erasure_state
            or publication.file_name != self.files.get_current_name()
            or not self.files.is_link_current()
        )

    def stage(self, store: Connection, context: TargetContext) -> Path:
        return _copy_tables(store, self.files, self.publication.previous_file_name)

    def send(self, staged: Path, version: StoreVersion, context: TargetContext) -> Publication:
        _finalize_snapshot(staged, context.options)
        has_same_users = self.publication.erasure_state == version.erasure_state
        previous_file_name = self.files.activate_snapshot(staged, keep_previous=has_same_users)
        return Publication(
            path=self.publication.path,
            store_digest=version.digest,
            erasure_state=version.erasure_state,
            file_name=staged.name,
            previous_file_name=previous_file_name,
        )

    def format_result(self, result: Publication) -> str:
        return result.path

    def record_delivery(self, store: Connection, version: StoreVersion, result: Publication) -> None:
        metadata.set_setting(store, _PUBLISHED_KEY, result.to_json())

    def erase_users(self, users: ForgottenUsers, context: TargetContext) -> None:
        files = self.files
        try:
            files.validate_path()
        except ConfigError:
            return  # the path no longer belongs to this store
        current_name = files.get_current_name()
        if current_name is not None and self.publication.erasure_state != users.erasure_state:
            self._republish_without_users(files.directory / current_name, users, context)
        if not files.directory.is_dir():
            return
        all_deleted = files.delete_snapshots_except(files.get_current_name())
        has_outdated_copy = files.path.exists() and not files.is_link_current()
        if has_outdated_copy or not all_deleted:
            raise StoreError(
                f"A client still has an old snapshot of {files.path} open, which contains a forgotten user. "
                "Have it reconnect, and refresh again."
            )

    def _republish_without_users(self, snapshot: Path, users: ForgottenUsers, context: TargetContext) -> None:
        """Replace `snapshot` with a copy that differs only in lacking `users`."""
        writable_copy = context.temp_directory / f"{uuid.uuid4().hex}.duckdb"
        shutil.copyfile(snapshot, writable_copy)
        with (
            closing(open_file(writable_copy, context.options)) as connection,
            connection.register_arrow(users.hashes) as hashes,
        ):
            connection.execute(create_table(FORGOTTEN.name, sa.select(hashes)))
            for table in _list_user_tables(connection):
                connection.execute(sa.delete(table).where(erasure.is_forgotten(table.c.user_id)))
            erasure.delete_derived_rows(connection)
            new_snapshot = _copy_tables(connection, self.files, previous_name=None)
        _finalize_snapshot(new_snapshot, context.options)
        self.files.activate_snapshot(new_snapshot, keep_previous=False)


def list_targets(connection: Connection, store_path: Path | None) -> list[SnapshotTarget]:
    """Return each path that may have snapshots of this store: the retired paths, then the published one."""
    publications = [Publication(path=path) for path in metadata.get_setting(connection, _RETIRED_KEY) or []]
    if (current := get_publication(connection)) is not None:
        publications.append(current)
    return [
        SnapshotTarget(publication, SnapshotFiles.for_path(publication.path, store_path))
        for publication in publications
    ]


def _copy_tables(connection: Connection, files: SnapshotFiles, previous_name: str | None) -> Path:
    """Copy cfsql's tables, and none of the user's, to a new snapshot, and return its path."""
    snapshot = files.allocate_snapshot(previous_name)
    table_names = [VERSION_TABLE]
    table_names += [table.name for table in (*_list_user_tables(connection), CATALOG, MODELS, REFRESHES)]
    for model_name in registry.list_records(connection):
        table_names += model_objects.list_model_tables(connection, model_name)
    public_settings = sa.select(SETTINGS).where(SETTINGS.c.key.in_(_PUBLIC_SETTINGS))
    try:
        with attach_database(connection, snapshot) as alias:
            # The snapshot is no more readable than the store, from before it contains any row.
            read_permissions = files.store_path.stat().st_mode & 0o044 if files.store_path else 0
            snapshot.chmod(0o600 | read_permissions)
            copy_tables_out(connection, alias, table_names)
            connection.execute(
                Command("CREATE TABLE {}.{} AS {}", identifier(alias), identifier(SETTINGS.name), public_settings)
            )
    except BaseException:
        files.delete_snapshots_except(files.get_current_name())
        raise
    return snapshot


def _finalize_snapshot(snapshot: Path, options: ConnectOptions) -> None:
    """Mark the file as a snapshot, and install each model's views and macros. This does not need the store."""
    with closing(open_file(snapshot, options)) as connection:
        metadata.set_setting(connection, SNAPSHOT_KEY, True)
        connection.execute(sa.delete(REFRESHES).where(REFRESHES.c.status == "running"))
        for record, tables in model_objects.list_built_models(connection):
            with suppress(QueryError), connection.transaction():  # the refresh has already reported a broken model
                model_objects.install_objects(connection, record.serving, tables)
        connection.execute("CHECKPOINT")


def _list_user_tables(connection: Connection) -> list[sa.TableClause]:
    """Return the fixed tables that have a `user_id`. A snapshot of an earlier format lacks some."""
    table_names = list_tables(connection)
    return [table for table in (RATINGS, EVENTS, DISMISSED) if table.name in table_names]
