"""A collaborative-filtering recommender that lives in a DuckDB database."""

from cfsql.config.model import Model
from cfsql.config.presets import PRESETS
from cfsql.database import Database, connect, refresh
from cfsql.errors import (
    CfsqlError,
    CollapseError,
    ConfigError,
    DataError,
    LimitError,
    LockedError,
    NotReadyError,
    QueryError,
    ReadOnlyError,
    RefreshRunningError,
    SourceShrankError,
    StoreError,
    VersionError,
)
from cfsql.schema import FORMAT
from cfsql.targets.spreadsheets import csv_text

__version__ = "0.3.0"

__all__ = [
    "FORMAT",
    "PRESETS",
    "CfsqlError",
    "CollapseError",
    "ConfigError",
    "DataError",
    "Database",
    "LimitError",
    "LockedError",
    "Model",
    "NotReadyError",
    "QueryError",
    "ReadOnlyError",
    "RefreshRunningError",
    "SourceShrankError",
    "StoreError",
    "VersionError",
    "connect",
    "csv_text",
    "refresh",
]
