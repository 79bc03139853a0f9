"""The files of a published path.

Snapshots are closed files with unique names, in a directory beside the published path, where a pointer file names the
current one. DuckDB never mistakes a new name for a file that it already has open. The published path is a symbolic
link to the current snapshot, or a copy of it where links cannot be created.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cfsql.errors import CfsqlError, ConfigError
from cfsql.storage import metadata
from cfsql.storage.opening import (
    CURRENT,
    SNAPSHOTS_SUFFIX,
    ConnectOptions,
    get_current_snapshot,
    open_file,
    retry_on_permission_error,
)

log = logging.getLogger("cfsql")

# The key in cf_settings that marks a file as a snapshot.
SNAPSHOT_KEY = "snapshot"
_FILE_PATTERN = re.compile(r"snapshot_[0-9a-f]{32}\.(duckdb|duckdb\.wal|link|name)")
_MTIME_TOLERANCE_SECONDS = 1e-3


@dataclass(frozen=True)
class SnapshotFiles:
    """The published `path`, and the store that publishes to it. `store_path` is None for a store in memory."""

    path: Path
    store_path: Path | None

    @classmethod
    def for_path(cls, path: str | os.PathLike[str], store_path: Path | None) -> SnapshotFiles:
        """Resolve both paths, except the last component of `path`, which is the link."""
        link = Path(path)
        return cls(link.parent.resolve() / link.name, store_path.resolve() if store_path else None)

    @property
    def directory(self) -> Path:
        return self.path.with_name(self.path.name + SNAPSHOTS_SUFFIX)

    @property
    def _publisher_file(self) -> Path:
        return self.directory / "published_by"

    def get_current_name(self) -> str | None:
        """Return the file name of the snapshot that readers get now."""
        snapshot = get_current_snapshot(self.path)
        if snapshot is None or snapshot.parent != self.directory or not snapshot.exists():
            return None
        return snapshot.name

    def validate_path(self) -> None:
        """Raise ConfigError if publishing would fail, or would overwrite files that this store did not publish."""
        if not self.path.parent.is_dir():
            raise ConfigError(f"Cannot publish to {self.path}: its directory does not exist. Create it first.")
        foreign_path = self._find_foreign_path()
        if foreign_path is not None:
            raise ConfigError(
                f"{foreign_path} exists, and cfsql did not publish it. Move it, or publish to another path."
            )
        publisher = self._publisher_file.read_text(encoding="utf-8") if self._publisher_file.exists() else ""
        if publisher and publisher != str(self.store_path) and Path(publisher).exists():
            raise ConfigError(f"{self.path} is published from {publisher}. Publish this store to another path.")

    def _find_foreign_path(self) -> Path | None:
        is_unclaimed = self.directory.exists() and not self._publisher_file.exists()
        if is_unclaimed and (not self.directory.is_dir() or any(self.directory.iterdir())):
            return self.directory
        if os.path.lexists(self.path) and not self._is_path_a_snapshot():
            return self.path
        return None

    def _is_path_a_snapshot(self) -> bool:
        if self.path.is_symlink():
            return self.path.readlink().parent == Path(self.directory.name)
        if not (self.directory / CURRENT).exists():
            return False
        with (
            suppress(CfsqlError),
            closing(open_file(self.path, ConnectOptions(timeout=0), read_only=True)) as connection,
        ):
            return bool(metadata.get_setting(connection, SNAPSHOT_KEY))
        return False

    def allocate_snapshot(self, previous_name: str | None) -> Path:
        """Claim the directory, delete all snapshots but the current one and `previous_name`, and return a new path."""
        self.directory.mkdir(exist_ok=True)
        self._publisher_file.write_text(str(self.store_path or ""), encoding="utf-8")
        self.delete_snapshots_except(self.get_current_name(), previous_name)
        return self.directory / f"snapshot_{uuid.uuid4().hex}.duckdb"

    def activate_snapshot(self, snapshot: Path, *, keep_previous: bool) -> str | None:
        """Point readers at `snapshot`. With `keep_previous`, return the name of the snapshot that it replaces.

        That one stays until the next publish, for a client that has resolved the link but not yet opened the file.
        """
        # A client that opened it for writing would lock out every reader.
        snapshot.chmod(snapshot.stat().st_mode & 0o444)
        previous_name = self.get_current_name() if keep_previous else None
        pointer_file = snapshot.with_suffix(".name")
        pointer_file.write_text(snapshot.name, encoding="utf-8")
        retry_on_permission_error(partial(pointer_file.replace, self.directory / CURRENT))
        self._update_link(snapshot)
        self.delete_snapshots_except(snapshot.name, previous_name)
        return previous_name

    def _update_link(self, snapshot: Path) -> None:
        """Put a link or a copy at the published path, for clients that do not read the pointer file."""
        new_link = snapshot.with_suffix(".link")
        try:
            new_link.symlink_to(Path(self.directory.name, snapshot.name))
        except (OSError, NotImplementedError):  # as on Windows, without the privilege
            shutil.copy2(snapshot, new_link)
        try:
            _retry_as_writable(self.path, partial(new_link.replace, self.path))
        except PermissionError:
            log.warning("A client has %s open, so that copy stays unchanged until the next refresh.", self.path)

    def is_link_current(self) -> bool:
        """Return whether the published path is a link to the current snapshot, or a copy of it."""
        current_name = self.get_current_name()
        if current_name is None or not self.path.exists():
            return False
        if self.path.is_symlink():
            return True
        mtime_difference = self.path.stat().st_mtime - (self.directory / current_name).stat().st_mtime
        return abs(mtime_difference) < _MTIME_TOLERANCE_SECONDS

    def delete_snapshots_except(self, *names: str | None) -> bool:
        """Return whether all other snapshots were deleted. Windows cannot delete a file that a reader has open."""
        all_deleted = True
        for file in self.directory.iterdir():
            if _FILE_PATTERN.fullmatch(file.name) and file.name not in names:
                try:
                    _retry_as_writable(file, file.unlink)
                except PermissionError:
                    all_deleted = False
        return all_deleted


def _retry_as_writable(file: Path, operation: Callable[[], object]) -> None:
    """Run `operation`, which deletes or replaces `file`. Windows refuses both while the file is read-only."""
    try:
        operation()
    except PermissionError:
        mode = file.stat().st_mode
        file.chmod(mode | stat.S_IWUSR)
        try:
            operation()
        except PermissionError:
            file.chmod(mode)
            raise
