"""Temporary tables that several stages or models share while the data does not change."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

import sqlalchemy as sa

from cfsql.dialects.duckdb import to_sql

# A context manager that creates a table on entry and drops it on exit.
TempTable: TypeAlias = AbstractContextManager[sa.TableClause]


@dataclass
class _Scope:
    stack: ExitStack
    tables: dict[str, sa.TableClause] = field(default_factory=dict)


class TableCache:
    """Create each temporary table once per outermost `open_scope` block."""

    def __init__(self, create_temp_table: Callable[[sa.SelectBase, str], TempTable]) -> None:
        self._create_temp_table = create_temp_table
        self._scope: _Scope | None = None

    @contextmanager
    def open_scope(self) -> Iterator[_Scope]:
        """Keep the cached tables until the block ends. The caller must not change the data in it."""
        if self._scope is not None:
            yield self._scope
            return
        with ExitStack() as stack:
            self._scope = _Scope(stack)
            try:
                yield self._scope
            finally:
                self._scope = None

    def cache_query(self, query: sa.SelectBase, label: str) -> TempTable:
        """Return the cached table of `query`, which must not read any model's tables."""
        return self.cache_table(to_sql(query), self._create_temp_table(query, label))

    @contextmanager
    def cache_table(self, key: str, temp_table: TempTable) -> Iterator[sa.TableClause]:
        """Yield the table that is cached under `key`. If there is none, enter `temp_table` and cache it."""
        with self.open_scope() as scope:
            if key not in scope.tables:
                scope.tables[key] = scope.stack.enter_context(temp_table)
            yield scope.tables[key]
