"""Size limits. A build or a call that could not finish is refused at once, from an estimate."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import LimitError
from cfsql.expressions import inline_cte
from cfsql.storage.connection import Connection
from cfsql.training.context import BuildContext
from cfsql.training.sql_engine import select_join_costs

MAX_STORED_ROWS = 1_000_000_000
MAX_RETURNED_ROWS = 100_000_000
MAX_EASE_ITEMS = 20_000
MAX_LIST_LENGTH = 100_000
# A smaller table is built without a check, because an estimate is unreliable for so few rows.
MIN_CHECKED_ROWS = 1_000_000


class _Capacity(NamedTuple):
    """The bytes that a model's tables may take, a `description` of what limits them, and one row's bytes there."""

    byte_count: int
    description: str
    bytes_per_row: int

    @property
    def row_count(self) -> int:
        return self.byte_count // self.bytes_per_row

    def check_rows(self, row_count: int, cause: str, remedy: str) -> None:
        if row_count > MAX_STORED_ROWS:
            raise LimitError(f"{cause}, and the limit is {MAX_STORED_ROWS:,}. {remedy}")
        if row_count > self.row_count:
            raise LimitError(
                f"{cause}, which takes about {row_count * self.bytes_per_row / 1e9:,.2f} GB, "
                f"and {self.description} {self.byte_count / 1e9:,.2f} GB. {remedy}"
            )


def _get_capacity(connection: Connection) -> _Capacity:
    databases = func.duckdb_databases().table_valued("database_name", "path")
    is_current = databases.c.database_name == func.current_database()
    path = connection.fetch_scalar(sa.select(databases.c.path).where(is_current))
    if not path:
        return _Capacity(connection.memory.get_limit(), "a database in memory has a memory_limit of", 28)
    directory = Path(path).parent
    # On disk, a row is compressed, but exists twice while a refresh swaps it in.
    return _Capacity(shutil.disk_usage(directory).free, f"the disk of {directory} has only", 24)


def check_neighbors(context: BuildContext) -> None:
    config = context.spec.neighbors
    id_count = context.count_ids(config.by)
    if config.similarity.is_solved and not can_fit_ease(context.connection, id_count):
        raise LimitError(
            f"ease inverts a dense matrix of {id_count:,} items, which takes {8 * id_count**2 / 1e9:.1f} GB. "
            f"The limits are {MAX_EASE_ITEMS:,} items and half of memory_limit. "
            "Use similarity='walk', or raise memory_limit."
        )
    list_length = min(config.keep or id_count, id_count)
    capacity = _get_capacity(context.connection)
    if id_count * list_length <= min(MAX_STORED_ROWS, max(MIN_CHECKED_ROWS, capacity.row_count)):
        return
    weights = inline_cte(context.select_weights(), "weights")
    draw_count = select_join_costs(weights, weights).subquery().c.cost
    # The expected number of distinct ids in that many uniform draws.
    distinct_count = id_count * (1 - func.exp(-draw_count / id_count))
    pair_count = int(context.connection.fetch_scalar(sa.select(func.sum(func.least(distinct_count, list_length)))) or 0)
    capacity.check_rows(
        pair_count,
        f"keep={config.keep} would store about {pair_count:,} pairs of {config.by}s",
        f"Set keep to the length of each list, such as keep={min(300, max(1, list_length // 10))}.",
    )


def can_fit_ease(connection: Connection, item_count: int) -> bool:
    return item_count <= MAX_EASE_ITEMS and 8 * item_count**2 <= connection.memory.get_limit() / 2


def check_stored_lists(context: BuildContext) -> None:
    store = context.spec.rules.store
    row_count = context.count_ids("user") * min(store, context.count_ids("item"))
    if row_count > MIN_CHECKED_ROWS:
        cause = f"store={store} would store {row_count:,} recommendations"
        _get_capacity(context.connection).check_rows(row_count, cause, "Lower store.")


def check_returned_rows(row_count: int, call: str, remedy: str) -> None:
    if row_count > MAX_RETURNED_ROWS:
        raise LimitError(
            f"{call} would return up to {row_count:,} rows, and the limit is {MAX_RETURNED_ROWS:,}. {remedy}"
        )
