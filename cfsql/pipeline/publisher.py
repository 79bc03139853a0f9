"""The last steps of a refresh: updating each `Target`, and erasing forgotten users from all of them."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cfsql.errors import CfsqlError, ConfigError
from cfsql.pipeline import regression_check
from cfsql.pipeline.planning import Inputs
from cfsql.pipeline.report import RefreshReport, StoreAcquirer, time_stage
from cfsql.storage import erasure, metadata, registry
from cfsql.storage.connection import Connection
from cfsql.storage.opening import ConnectOptions
from cfsql.targets import export_history, exports, snapshot, user_erasure
from cfsql.targets.postgres import deployments
from cfsql.targets.snapshot_files import SnapshotFiles
from cfsql.targets.target import Erasable, ForgottenUsers, StageName, StoreVersion, Target, TargetContext

# The key in cf_settings of the last erasure state for which every erasure step succeeded.
_ERASED_KEY = "wiped"


@dataclass
class TargetPublisher:
    """Updates the targets of one refresh.

    The store stays locked from `acquire_store` until `release_store`, which therefore precedes all slow work.
    """

    acquire_store: StoreAcquirer
    release_store: Callable[[], None]
    store_path: Path | None
    options: ConnectOptions
    force: bool
    report: RefreshReport
    temp_directory: Path
    _snapshot_files: SnapshotFiles | None = field(default=None, init=False)
    _has_targets: bool = field(default=False, init=False)

    @property
    def _context(self) -> TargetContext:
        return TargetContext(self.options, self.temp_directory)

    def prepare_targets(self, store: Connection, publish: str | os.PathLike[str] | None) -> bool:
        """Validate the published path, and return whether there is any target.

        `publish` replaces the saved path, and "" stops publishing.
        """
        if publish == "":
            snapshot.stop_publishing(store)
            publish = None
        elif publish is None and (publication := snapshot.get_publication(store)) is not None:
            publish = publication.path
        if publish is not None:
            self._snapshot_files = SnapshotFiles.for_path(publish, self.store_path)
            self._snapshot_files.validate_path()
        self._has_targets = bool(
            self._snapshot_files or exports.list_saved_exports(store) or deployments.list_saved_deployments(store)
        )
        if self._has_targets and store.in_transaction:
            raise ConfigError("This refresh would publish or export what is not committed. End the transaction first.")
        return self._has_targets

    def publish_targets(self) -> None:
        """Update each stale target. If publishing fails, nothing is exported or deployed."""
        if not self._has_targets:
            return
        self.release_store()  # for any writer that has been waiting during the swap
        with self.acquire_store() as store:
            regression_check.record_sizes(store, reset=self.force)
        if self._snapshot_files is not None:
            self._publish_snapshot(self._snapshot_files)
        self._update_saved_targets()

    def _publish_snapshot(self, files: SnapshotFiles) -> None:
        with self.acquire_store() as store:
            # The path is saved before any file is written, so that a killed process cannot lose it.
            publication = snapshot.set_published_path(store, str(files.path))
            version = _read_store_version(store)
        # The store is not released before staging, so the snapshot contains exactly this version.
        self._update_targets([snapshot.SnapshotTarget(publication, files)], version)

    def _update_saved_targets(self) -> None:
        with self.acquire_store() as store:
            targets: list[Target[Any, Any]] = list(exports.list_targets(store))
            targets += map(deployments.DeploymentTarget, deployments.list_saved_deployments(store))
            if not targets:
                return
            version = _read_store_version(store)
        self.release_store()  # `is_stale` may wait for a server
        self._update_targets(targets, version)

    def _update_targets(self, targets: Sequence[Target[Any, Any]], version: StoreVersion) -> None:
        """Try all `targets`, so that one failure does not block the others, and then raise the first error."""
        errors = []
        for target in targets:
            try:
                with time_stage(self.report.stages, target.stage_name):
                    if self.force or target.is_stale(version):
                        self._update_target(target, version)
            except CfsqlError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _update_target(self, target: Target[Any, Any], version: StoreVersion) -> None:
        with self.acquire_store() as store:
            staged = target.stage(store, self._context)
        self.release_store()
        result = target.send(staged, version, self._context)
        self._add_to_report(target.stage_name, target.format_result(result))
        with self.acquire_store() as store:
            target.record_delivery(store, version, result)

    def _add_to_report(self, stage_name: StageName, entry: str) -> None:
        match stage_name:
            case "publish":
                self.report.published = entry
            case "export":
                self.report.exported.append(entry)
            case "deploy":
                self.report.deployed.append(entry)

    def erase_forgotten_users(self) -> None:
        """Erase forgotten users from the targets and the store's file, whether or not the refresh succeeded.

        Each refresh repeats this until every step has succeeded.
        """
        with self.acquire_store() as store:
            state = erasure.get_erasure_state(store)
            if state is None or state == metadata.get_setting(store, _ERASED_KEY) or store.in_transaction:
                return
            users = user_erasure.read_forgotten_users(store, state)
            erasables = self._list_erasables(store)
            self.report.notes += user_erasure.collect_warnings(store)
        self.release_store()
        with time_stage(self.report.stages, "forgetting"), ExitStack() as steps:
            # Callbacks run in reverse order, and each runs even if another has failed.
            for erasable in erasables:
                steps.callback(erasable.erase_users, users, self._context)
        with self.acquire_store() as store:
            metadata.set_setting(store, _ERASED_KEY, state)
            if erasure.get_erasure_state(store) == state:  # otherwise another user was forgotten meanwhile
                export_history.set_pending_erasures(store, [])

    def _list_erasables(self, store: Connection) -> list[Erasable]:
        return [
            *user_erasure.list_exports_to_erase(store, _read_store_version(store)),
            *map(deployments.DeploymentTarget, deployments.list_deployments(store)),
            _FreeBlocks(self.acquire_store, self.release_store),
            *snapshot.list_targets(store, self.store_path),
        ]


@dataclass(frozen=True)
class _FreeBlocks:
    """The free blocks of the store's file as an `Erasable`. Deleted rows remain in them until they are overwritten."""

    acquire_store: StoreAcquirer
    release_store: Callable[[], None]

    def erase_users(self, users: ForgottenUsers, context: TargetContext) -> None:
        with self.acquire_store() as store:
            erasure.overwrite_free_blocks(store)
        self.release_store()


def _read_store_version(store: Connection) -> StoreVersion:
    builds = {
        name: (record.built and record.built.to_json(), str(record.refreshed_at))
        for name, record in registry.list_records(store).items()
    }
    erasure_state = erasure.get_erasure_state(store)
    contents = json.dumps([repr(Inputs.from_store(store)), builds, erasure_state])
    return StoreVersion(hashlib.sha256(contents.encode()).hexdigest(), erasure_state)
