"""Choosing the table or query that a deployment reads as its history, and the options for reading it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cfsql.errors import ConfigError
from cfsql.external import databases
from cfsql.ingest import roles, sources
from cfsql.ingest.options import ROLES, LoadOptions
from cfsql.storage.connection import Connection

# The keys of `deployments.HistoryOptions`.
HISTORY_OPTION_NAMES = (*ROLES["ratings"], "scale", "unrated")
_DUCKDB_ONLY_OPTIONS = ("where", "grid", "baskets")


@dataclass(frozen=True, kw_only=True)
class HistorySource:
    """A `table` or a `query` in PostgreSQL."""

    table: str | None
    query: str | None
    options: LoadOptions


def resolve_history_source(
    connection: Connection, url: str, history: object, options: Mapping[str, Any]
) -> HistorySource:
    """Return the table or query `history`, or if it is None, the saved source of ratings, which must be at `url`."""
    load_options = LoadOptions.parse("ratings", options, only=HISTORY_OPTION_NAMES)
    if history is None:
        return _resolve_saved_source(connection, url, options)
    if not (isinstance(history, str) and history.strip()):
        raise ConfigError(
            f"history={history!r} is not a table or a query. Name the one that contains the orders or ratings."
        )
    if re.match(sources.QUERY_PATTERN, history):
        return HistorySource(table=None, query=history.strip().rstrip(";"), options=load_options)
    return HistorySource(table=history, query=None, options=load_options)


def _resolve_saved_source(connection: Connection, url: str, overrides: Mapping[str, Any]) -> HistorySource:
    source = next((source for source in sources.list_saved_sources(connection) if source.kind == "ratings"), None)
    if source is None or source.url is None or not databases.is_same_database(source.url, url):
        raise ConfigError(
            f"No saved source of ratings is in the database at {url}. "
            "Check that URL, or give the table or query that contains the live orders or ratings, with history=."
        )
    for name in _DUCKDB_ONLY_OPTIONS:
        if source.options.get(name):
            raise ConfigError(
                f"The saved source has {name}={source.options[name]!r}, which only DuckDB can apply. "
                "Give a query that does the same in PostgreSQL, with history=."
            )
    saved_options: dict[str, Any] = {}
    if source.columns:
        # Only the columns that had a role when the source was saved have one here.
        saved_options |= dict.fromkeys(ROLES["ratings"], False)
        saved_columns, *_ = source.columns  # only a glob has several entries
        saved_options |= roles.to_options(saved_columns["roles"])
    saved_options |= {name: value for name, value in source.options.items() if name in HISTORY_OPTION_NAMES}
    # A column that `overrides` gives another role loses its saved role.
    reassigned_columns = list(overrides.values())
    options = {
        name: value for name, value in saved_options.items() if value is False or value not in reassigned_columns
    }
    options |= overrides
    return HistorySource(table=source.table, query=source.query, options=LoadOptions.parse("ratings", options))
