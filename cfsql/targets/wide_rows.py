"""Exporting rows with long catalogue text within the memory limit: sort them first, then join a block at a time."""

from __future__ import annotations

import glob
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import copy_to_parquet
from cfsql.expressions import Expr, Query
from cfsql.storage.connection import ROW_GROUP, Connection
from cfsql.training.blocks import split_into_ranges

# The fraction of memory_limit that the text of one block may use. DuckDB makes several copies, in each thread.
BLOCK_MEMORY_FRACTION = 1 / 50
MIN_BATCH_ROWS = 2_048


@dataclass(frozen=True)
class ExportRows:
    """A sorted query, and the number of its rows that may be in memory at a time."""

    query: Query
    batch_size: int = ROW_GROUP
    is_staged: bool = False  # whether `query` reads only files, so that any connection can run it


def get_batch_size(connection: Connection, bytes_per_row: float) -> int:
    row_count = int(BLOCK_MEMORY_FRACTION * connection.memory.get_limit() / max(bytes_per_row, 1))
    return min(max(row_count, MIN_BATCH_ROWS), ROW_GROUP)


def join_catalog(
    connection: Connection,
    rows: Query,
    join: Callable[[Query], Query],
    *,
    sort_column: str,
    bytes_per_row: float,
    directory: Path,
) -> ExportRows:
    """Return `join(rows)`, which adds about `bytes_per_row` of text to each row and sorts by `sort_column`.

    A result that would exceed the memory limit is staged in `directory`.
    """
    batch_size = get_batch_size(connection, bytes_per_row)
    if batch_size == ROW_GROUP:
        return ExportRows(join(rows))
    unsorted = rows.subquery("unsorted")
    with connection.create_temp_table(sa.select(unsorted).order_by(unsorted.c[sort_column]), "sorted") as table:
        key = table.c[sort_column]
        key_ranges = split_into_ranges(connection, key, batch_size)
        conditions: list[Expr] = [key.between(first, last) for first, last in key_ranges]
        blocks = [join(sa.select(table).where(condition)) for condition in conditions or [sa.false()]]
        return ExportRows(stage_blocks(connection, blocks, directory), batch_size, is_staged=True)


def stage_blocks(connection: Connection, blocks: list[Query], directory: Path) -> Query:
    """Write each of `blocks` to a Parquet file under `directory`, and return a query that reads them in order."""
    block_directory = Path(tempfile.mkdtemp(dir=directory))
    for index, block in enumerate(blocks):
        connection.execute(copy_to_parquet(block, block_directory / f"{index:09}.parquet"))
    files = func.read_parquet(f"{glob.escape(str(block_directory))}/*.parquet")
    return sa.select(sa.text("*")).select_from(files)
