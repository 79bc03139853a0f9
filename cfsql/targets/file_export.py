"""Writing an export to a CSV or Parquet file, which replaces the previous file atomically."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import Command, identifier
from cfsql.errors import ConfigError, QueryError
from cfsql.expressions import Expr, Query, select_labeled
from cfsql.ids import hash_user_id, to_text
from cfsql.schema import FORGOTTEN, LIST_COLUMNS
from cfsql.storage.connection import Connection
from cfsql.storage.opening import is_database, retry_on_permission_error
from cfsql.storage.temp_directories import open_temp_directory
from cfsql.targets.spreadsheets import escape_formula, escape_formula_column, unescape_formula_column
from cfsql.targets.wide_rows import MIN_BATCH_ROWS, get_batch_size

# Every export starts with this many key columns: `user_id, rank, item_id`, or `id, neighbor_id, similarity`.
KEY_COLUMN_COUNT = 3

_COPY_TEMPLATES = {
    ".csv": "COPY ({}) TO {} (FORMAT csv, HEADER, COMPRESSION none)",
    ".csv.gz": "COPY ({}) TO {} (FORMAT csv, HEADER, COMPRESSION gzip)",
    ".parquet": "COPY ({}) TO {} (FORMAT parquet, ROW_GROUP_SIZE {})",
}
# These read each cell as the text that was written.
_READ_CSV_OPTIONS = (
    "header = true, all_varchar = true, delim = ',', quote = '\"', escape = '\"', allow_quoted_nulls = false"
)


def validate_path(path: Path) -> None:
    """Raise ConfigError unless an export can be written to `path`."""
    if path.is_file() and _is_duckdb_file(path):
        raise ConfigError(f"{path} is a DuckDB database, which an export would destroy. Name another file.")
    if _get_extension(path.resolve()) is None or (path.exists() and not path.is_file()):
        raise ConfigError(f"Cannot export to {path}. Give a file ending in {', '.join(_COPY_TEMPLATES)}, or a URL.")
    if not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}: the directory {path.parent} does not exist. Create it first.")


def _get_extension(path: Path) -> str | None:
    for extension in _COPY_TEMPLATES:
        if path.name.lower().endswith(extension):
            return extension
    return None


def _is_duckdb_file(path: Path) -> bool:
    if is_database(path):
        return True
    if _get_extension(path.resolve()) is None:
        return False
    with path.open("rb") as stream:
        return stream.read(12)[8:] == b"DUCK"


def write_file(connection: Connection, query: Query, path: Path, *, replace: bool, batch_size: int) -> int:
    """Replace `path` with the rows of `query`, and return their number."""
    path = path.resolve()  # write through a symbolic link, not over it
    rows = query.subquery()
    column_types = connection.get_column_types(rows)
    _check_previous_file(connection, path, _list_required_columns(list(column_types), replace))
    if _get_extension(path) != ".parquet":
        query = _select_escaped_text(rows, column_types)
    return _replace_file(connection, query, path, batch_size)


def _list_required_columns(column_names: list[str], replace: bool) -> list[str]:
    """Return the columns by which an existing file is recognized as an earlier export."""
    required_names = column_names[:KEY_COLUMN_COUNT]
    if not replace:
        required_names += [name for name in ("score", "source") if name in column_names[: len(LIST_COLUMNS)]]
    return list(dict.fromkeys(required_names))


def _check_previous_file(connection: Connection, path: Path, required_names: list[str]) -> None:
    """Refuse to replace a file that is not an export, because it could be the only copy of the user's data."""
    if not path.exists() or not path.stat().st_size:
        return
    with suppress(QueryError):
        if connection.get_column_types(_build_reader(path).table_valued()).keys() >= set(required_names):
            return
    raise ConfigError(
        f"{path} lacks some of the columns {', '.join(required_names)}, so it is not an earlier export and was not "
        "replaced. Name another file, or delete that one."
    )


def _select_escaped_text(rows: sa.FromClause, column_types: dict[str, str]) -> Query:
    columns = []
    for name, column_type in column_types.items():
        column: Expr = identifier(name)
        if column_type.startswith(("VARCHAR", "ENUM")):
            column = escape_formula_column(column)
        columns.append(column.label(escape_formula(name)))
    return sa.select(*columns).select_from(rows)


def _build_reader(path: Path) -> sa.Function[Any]:
    pattern = glob.escape(str(path))
    if _get_extension(path) == ".parquet":
        return func.read_parquet(pattern)
    return func.read_csv(pattern, sa.text(_READ_CSV_OPTIONS))


def _replace_file(connection: Connection, query: Query, path: Path, batch_size: int) -> int:
    template = _COPY_TEMPLATES[str(_get_extension(path))]
    with open_temp_directory(path.parent) as directory:
        temp_path = directory / "export"
        row_count: int = connection.fetch_scalar(Command(template, query, str(temp_path), batch_size))
        with temp_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, temp_path)
        retry_on_permission_error(partial(temp_path.replace, path))
    return row_count


def erase_users(connection: Connection, path: Path, user_columns: Sequence[str]) -> None:
    """Rewrite `path`, if it exists, without the rows that have a user of cf_forgotten in `user_columns`.

    A match in `because` only sets that cell to NULL.
    """
    path = path.resolve()
    if not path.is_file():
        return
    reader = _build_reader(path)
    column_names = list(connection.get_column_types(reader.table_valued()))
    rows = sa.select(*map(sa.column, column_names)).select_from(reader).cte("exported")
    columns: dict[str, Expr] = dict(rows.c.items())
    conditions = []
    for name in user_columns:
        if name not in column_names:
            continue
        user_hash = hash_user_id(unescape_formula_column(to_text(rows.c[name])))
        is_forgotten = user_hash.in_(sa.select(FORGOTTEN.c.user_hash)).is_(True)
        if name == "because":
            columns[name] = sa.case((~is_forgotten, rows.c[name]))
        else:
            conditions.append(~is_forgotten)
    batch_size = get_batch_size(connection, _estimate_row_bytes(connection, rows))
    _replace_file(connection, select_labeled(columns).where(*conditions), path, batch_size)


def _estimate_row_bytes(connection: Connection, rows: sa.FromClause) -> float:
    sample = sa.select(rows).limit(MIN_BATCH_ROWS).subquery()
    row_text = func.concat(*map(to_text, sample.c))
    return connection.fetch_scalar(sa.select(func.avg(func.strlen(row_text)))) or 0
