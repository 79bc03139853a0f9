"""The `Target` protocol, which snapshots, exports and deployments implement."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypeVar

from cfsql.storage.connection import Connection
from cfsql.storage.opening import ConnectOptions

if TYPE_CHECKING:
    import pyarrow as pa

Staged = TypeVar("Staged")
Result = TypeVar("Result")
# The key in `RefreshReport.stages` under which a target's time is added up.
StageName: TypeAlias = Literal["publish", "export", "deploy"]


@dataclass(frozen=True)
class StoreVersion:
    """`digest` changes whenever a target's contents would, and `erasure_state` whenever a user is forgotten."""

    digest: str
    erasure_state: str | None


@dataclass(frozen=True)
class TargetContext:
    """The options for any DuckDB file that a target opens, and a directory that is deleted after the refresh."""

    options: ConnectOptions
    temp_directory: Path


@dataclass(frozen=True)
class ForgottenUsers:
    """The users to erase, as of `erasure_state`."""

    erasure_state: str
    hashes: pa.Table  # the rows of cf_forgotten
    # The same hashes, except those of users who have returned and dismissed an item since.
    hashes_without_dismissals: list[str]


class Erasable(Protocol):
    """A copy of user data. It may outlive the target that wrote it."""

    def erase_users(self, users: ForgottenUsers, context: TargetContext) -> None:
        """Remove the rows of `users`, and leave all other rows unchanged."""


class Target(Erasable, Protocol[Staged, Result]):
    """A destination that each refresh brings up to date, by calling these methods in order.

    Only the methods that take `store` run while it is locked, so they never wait for a server.
    """

    @property
    def stage_name(self) -> StageName: ...

    def is_stale(self, version: StoreVersion) -> bool:
        """Return whether the destination lacks this `version` of the store. This may connect to its server."""

    def stage(self, store: Connection, context: TargetContext) -> Staged:
        """Copy everything that `send` needs out of the store."""

    def send(self, staged: Staged, version: StoreVersion, context: TargetContext) -> Result:
        """Replace the contents of the destination atomically."""

    def format_result(self, result: Result) -> str:
        """Return the entry for the refresh's report."""

    def record_delivery(self, store: Connection, version: StoreVersion, result: Result) -> None:
        """Save what `is_stale` compares in the next refresh."""
