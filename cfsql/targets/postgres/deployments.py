"""Deploying a model, the deployments that a store records, and `DeploymentTarget`, by which a refresh repeats one.

A store records a deployment that is saved, and also one that contains dismissals, to erase forgotten users from it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from cfsql.errors import CfsqlError, ConfigError, ReadOnlyError
from cfsql.external import databases
from cfsql.ingest.options import OptionalColumn, RoleOptions
from cfsql.storage import metadata, registry
from cfsql.storage.connection import Connection
from cfsql.storage.pool import Pool
from cfsql.storage.temp_directories import open_temp_directory
from cfsql.targets.target import ForgottenUsers, StageName, StoreVersion, TargetContext

if TYPE_CHECKING:
    from cfsql.targets.postgres.history_source import HistorySource
    from cfsql.targets.postgres.install import DeployReport
    from cfsql.targets.postgres.package import Package


class HistoryOptions(RoleOptions, total=False):
    """The keyword options of `deploy`, as in a load. A column is a name, a position from 1, or False for none."""

    clock: OptionalColumn


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The arguments of `deploy`. The last two fields describe its last delivery by a refresh."""

    url: str
    model_name: str
    history: str | None  # None for the saved source of ratings
    history_options: Mapping[str, Any]
    is_saved: bool
    store_digest: str | None = None
    location: str | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Deployment:
        return cls(
            url=stored["target"],
            model_name=stored["model"],
            history=stored["history"],
            history_options=stored["columns"],
            is_saved=stored["save"],
            store_digest=stored.get("state"),
            location=stored.get("location"),
        )

    def to_json(self) -> dict[str, Any]:
        stored = {
            "target": self.url,
            "model": self.model_name,
            "history": self.history,
            "columns": dict(self.history_options),
            "save": self.is_saved,
        }
        if self.store_digest is not None or self.location is not None:
            stored["state"] = self.store_digest
        if self.location is not None:
            stored["location"] = self.location
        return stored

    def __str__(self) -> str:
        return f"{self.model_name} to {self.url}"

    def matches_target(self, url: str, model_name: str | None) -> bool:
        """Return whether this deploys `model_name` to `url`. None matches any model."""
        return self.url == url and model_name in (None, self.model_name)


@dataclass(frozen=True)
class StagedDeployment:
    package: Package
    source: HistorySource


@dataclass(frozen=True)
class DeploymentTarget:
    """A recorded deployment as a `Target`. The modules that its methods import are slow to load."""

    deployment: Deployment
    stage_name: StageName = "deploy"

    def is_stale(self, version: StoreVersion) -> bool:
        from cfsql.targets.postgres import install

        deployment = self.deployment
        if deployment.store_digest != version.digest or deployment.location != databases.get_location(deployment.url):
            return True
        return not install.is_installed(deployment.url, deployment.model_name)

    def stage(self, store: Connection, context: TargetContext) -> StagedDeployment:
        return _stage_deployment(store, self.deployment, context.temp_directory)

    def send(self, staged: StagedDeployment, version: StoreVersion, context: TargetContext) -> DeployReport:
        return _install_deployment(self.deployment, staged)

    def format_result(self, result: DeployReport) -> str:
        return str(result)

    def record_delivery(self, store: Connection, version: StoreVersion, result: DeployReport) -> None:
        if self.deployment in list_deployments(store):  # otherwise it was changed or removed during `send`
            location = databases.get_location(self.deployment.url)
            _record_deployment(store, replace(self.deployment, store_digest=version.digest, location=location))

    def erase_users(self, users: ForgottenUsers, context: TargetContext) -> None:
        from cfsql.targets.postgres import install

        url = self.deployment.url
        try:
            install.delete_dismissals(url, self.deployment.model_name, users.hashes_without_dismissals)
        except CfsqlError as error:
            raise type(error)(
                f"A forgotten user's dismissals may still be at {url}, so each refresh tries again. {error} "
                f"If that deployment is gone, run `cfsql deploy DB {url} --remove --force`."
            ) from error


def list_deployments(connection: Connection) -> list[Deployment]:
    return [Deployment.from_json(stored) for stored in metadata.get_setting(connection, metadata.DEPLOYMENTS) or []]


def list_saved_deployments(connection: Connection) -> list[Deployment]:
    return [deployment for deployment in list_deployments(connection) if deployment.is_saved]


def _set_deployments(connection: Connection, deployments: list[Deployment]) -> None:
    metadata.set_setting(connection, metadata.DEPLOYMENTS, [deployment.to_json() for deployment in deployments] or None)


def _record_deployment(connection: Connection, deployment: Deployment) -> None:
    recorded = list_deployments(connection)
    others = [other for other in recorded if not other.matches_target(deployment.url, deployment.model_name)]
    _set_deployments(connection, [*others, deployment])


def _find_saved_deployment(connection: Connection, url: str, model_name: str) -> Deployment | None:
    for deployment in list_saved_deployments(connection):
        if deployment.matches_target(url, model_name):
            return deployment
    return None


def deploy_model(
    pool: Pool, target: object, model_name: str, *, history: str | None, options: HistoryOptions, save: bool
) -> DeployReport:
    """Install a model at `target` now. Without `history`, a saved deployment supplies it and the default `options`."""
    can_write = save or not pool.read_only
    open_connection = pool.open_writer if can_write else pool.open_reader
    with open_connection() as connection:
        url = _validate_url(target)
        _check_backend(url)
        if connection.in_transaction:
            raise ConfigError("This deployment could contain rows that are not committed. End the transaction first.")
        deployment = Deployment(url=url, model_name=model_name, history=history, history_options=options, is_saved=save)
        saved = _find_saved_deployment(connection, url, model_name)
        if saved is not None and history is None:
            merged_options = {**saved.history_options, **options}
            deployment = replace(deployment, history=saved.history, history_options=merged_options)
        with open_temp_directory() as directory:
            staged = _stage_deployment(connection, deployment, directory)
            if staged.package.has_dismissals and not can_write:
                raise ReadOnlyError(
                    "This deployment contains dismissals, so the store has to record it in order to erase forgotten "
                    "users from it. Open the store itself, without read_only."
                )
            report = _install_deployment(deployment, staged)
        if can_write and saved is not None and not save:
            _record_deployment(connection, replace(saved, store_digest=None))  # the next refresh restores it
        elif save or staged.package.has_dismissals:
            _record_deployment(connection, deployment)
        record = registry.get_record(connection, model_name)
    if record.effective != record.serving:
        report.notes.append(f"{model_name} has new settings, which are not in this deployment; refresh, then deploy")
    return report


def undeploy_models(connection: Connection, target: object, model_name: str | None, *, force: bool) -> list[str]:
    """Remove `model_name`, or all models, from `target` and from the store's records. Return the removed names.

    With `force`, a recorded deployment is deleted from the store even if the removal fails.
    """
    from cfsql.targets.postgres import install

    url = _validate_url(target)
    recorded = list_deployments(connection)
    others = [deployment for deployment in recorded if not deployment.matches_target(url, model_name)]
    is_recorded = others != recorded
    removed_names = []
    try:
        _check_backend(url)
        removed_names = install.uninstall_models(url, model_name)
    except CfsqlError:
        if not (force and is_recorded):
            raise
    if not (removed_names or is_recorded):
        problem = f"The model {model_name!r} is not deployed" if model_name else "No model is deployed"
        raise ConfigError(f"{problem} at {url}. Check the URL and the name.")
    _set_deployments(connection, others)
    return removed_names


def _validate_url(target: object) -> str:
    if not (isinstance(target, str | sa.URL) and databases.is_url(target)):
        # The value is omitted, because a malformed URL may contain a password.
        raise ConfigError("A deployment needs PostgreSQL's URL. Give postgresql://user@host/database, or env:NAME.")
    return databases.validate_url(target)


def _check_backend(url: str) -> None:
    backend = databases.get_backend(url)
    if backend != "postgresql":
        raise ConfigError(f"{url} is {backend}, and a model runs only in PostgreSQL. Export its lists there instead.")


def _stage_deployment(connection: Connection, deployment: Deployment, directory: Path) -> StagedDeployment:
    from cfsql.targets.postgres.history_source import resolve_history_source
    from cfsql.targets.postgres.package import build_package

    package = build_package(connection, deployment.model_name, directory)
    source = resolve_history_source(connection, deployment.url, deployment.history, deployment.history_options)
    return StagedDeployment(package, source)


def _install_deployment(deployment: Deployment, staged: StagedDeployment) -> DeployReport:
    from cfsql.targets.postgres import install

    return install.install_package(deployment.url, staged.package, staged.source)
