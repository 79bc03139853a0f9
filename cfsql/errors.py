"""Every error that cfsql raises on purpose. Each message gives the value, the cause and the next step."""

from typing import Any


class CfsqlError(Exception):
    """The base class. `exit_code` is what the command line exits with; 2 is kept for usage errors."""

    exit_code = 1
    # From a refresh that went on after this error, its `RefreshReport`.
    report: Any = None


class ConfigError(CfsqlError):
    """A setting, option or model name is not valid."""

    exit_code = 3


class DataError(CfsqlError):
    """Input cannot be read, or is ambiguous."""

    exit_code = 4


class LimitError(CfsqlError):
    """The job is past a stated limit, or past the memory it was given."""

    exit_code = 5


class NotReadyError(CfsqlError):
    """There are no ratings yet, or the model has not been refreshed."""

    exit_code = 6


class StoreError(CfsqlError):
    """The database file cannot be opened or written."""

    exit_code = 7


class VersionError(StoreError):
    """The file's format is older or newer than this cfsql's."""


class ReadOnlyError(StoreError):
    """A write was asked of a reader or of a published snapshot."""


class LockedError(StoreError):
    """Another process held the file for longer than the timeout."""

    exit_code = 8


class RefreshRunningError(CfsqlError):
    """Another refresh of the same file is under way."""

    exit_code = 9


class CollapseError(CfsqlError):
    """Most of the ratings, candidate items or recommendations are gone, so the refresh kept the last build."""

    exit_code = 10


class SourceShrankError(CollapseError):
    """A saved source lost most of its rows."""


class QueryError(CfsqlError):
    """The database refused a statement."""

    exit_code = 11
