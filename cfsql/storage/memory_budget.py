"""One memory limit for DuckDB and for the arrays that are allocated outside it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field

import duckdb
import sqlalchemy as sa

from cfsql.dialects.duckdb import Command, to_sql
from cfsql.errors import CfsqlError
from cfsql.storage.driver_errors import translate_errors

HEADROOM_SHARE = 0.15  # of memory_limit
_LIMIT_SQL = to_sql(sa.select(sa.func.parse_formatted_bytes(sa.func.current_setting("memory_limit"))))


@dataclass
class Reservations:
    """The bytes that all connections to one database have subtracted from its `original_limit`."""

    reserved_bytes: int = 0
    original_limit: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class MemoryBudget:
    """Read DuckDB's `memory_limit`, and lower it while memory is allocated outside DuckDB."""

    def __init__(self, raw: duckdb.DuckDBPyConnection, reservations: Reservations) -> None:
        self._raw = raw
        self.reservations = reservations

    def get_limit(self) -> int:
        """Return DuckDB's current memory limit in bytes."""
        return _read_limit(self._raw)

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        """Lower the limit by `byte_count` until the block ends. Other threads may hold reservations too."""
        self.adjust_reservation(byte_count)
        try:
            yield
        finally:
            with suppress(CfsqlError):
                self.adjust_reservation(-byte_count)

    def reserve_headroom(self) -> AbstractContextManager[None]:
        """Reserve `HEADROOM_SHARE` of the limit, because a query that fills it uses more than DuckDB counts."""
        return self.reserve_bytes(int(HEADROOM_SHARE * self.get_limit()))

    def adjust_reservation(self, byte_count: int) -> None:
        """Add `byte_count`, which may be negative, to the reserved bytes. DuckDB keeps at least a quarter."""
        reservations = self.reservations
        # A new cursor, because an aborted transaction would refuse the SET.
        with reservations.lock, translate_errors(), closing(self._raw.cursor()) as cursor:
            if not reservations.reserved_bytes:
                limit = _read_limit(cursor)
                # DuckDB rounds the displayed limit down. Adding the next smaller unit prevents a cumulative drift.
                reservations.original_limit = limit + 1024 ** ((limit.bit_length() - 1) // 10 - 1)
            total = reservations.reserved_bytes + byte_count
            # A release is recorded even if the SET fails, and a reservation only if it succeeds.
            reservations.reserved_bytes = min(total, reservations.reserved_bytes)
            new_limit = max(reservations.original_limit - total, reservations.original_limit // 4)
            cursor.execute(to_sql(Command("SET memory_limit = {}", f"{new_limit}B")))
            reservations.reserved_bytes = total


def _read_limit(raw: duckdb.DuckDBPyConnection) -> int:
    with translate_errors(raw):
        ((limit,),) = raw.execute(_LIMIT_SQL).fetchall()
    return int(limit)
