"""Read a table or a query of another database, preserving the type of each column."""

from __future__ import annotations

import dataclasses
import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import DuckType
from cfsql.expressions import Expr
from cfsql.external import databases, postgres
from cfsql.ingest.readers.objects import to_arrow_array
from cfsql.ingest.table import SourceTable, make_column_names, make_keyword_arguments, validate_width, wrap_relation
from cfsql.storage.connection import Connection

# DuckDB's type for each of PostgreSQL's. Any other type is read as text.
DUCKDB_TYPES = {
    **dict.fromkeys(("int2", "int4", "int8", "oid"), "BIGINT"),
    **dict.fromkeys(("float4", "float8", "money", "numeric"), "DOUBLE"),
    "bool": "BOOLEAN",
    "date": "DATE",
    "time": "TIME",
    "timestamp": "TIMESTAMP",
    "timestamptz": "TIMESTAMPTZ",
}
_LABEL = "the source"
_MYSQL_BIT_TYPE_CODE = 16
_MIN_LINE_SIZE = 2**21  # bytes
_MAX_DECIMAL_PRECISION = 38


def read_table(
    connection: Connection, url: str, table: str | None, query: str | None, temp_directory: Path
) -> SourceTable:
    """Download `table` or `query` from `url` into files in `temp_directory`, and return a table over them."""

    def download_rows(remote: sa.Connection) -> SourceTable:
        sql = databases.get_source_sql(remote, table, query)
        dialect = remote.dialect.name
        if dialect in ("postgresql", *databases.MYSQL_BACKENDS):
            databases.execute_statement(remote, "SET TRANSACTION READ ONLY")
        if postgres.can_copy(remote):
            names, rows = _copy_rows(connection, remote, sql, temp_directory)
        else:
            names, rows = _fetch_rows(remote, sql, temp_directory)
        remote.rollback()
        return dataclasses.replace(
            wrap_relation(connection, rows, _LABEL),
            names=names,
            is_editable=True,
            from_database=True,
            is_untyped=dialect == "sqlite",  # SQLite has no date type, so its text may represent anything
        )

    return databases.run_transaction(url, download_rows, must_exist=True)


def _copy_rows(
    connection: Connection, remote: sa.Connection, sql: str, temp_directory: Path
) -> tuple[list[str], sa.FromClause]:
    """Return the column names and the rows of `sql`, through PostgreSQL's COPY.

    A cell is cast only when it is read, so no value in an unused column can stop a load.
    """
    columns = postgres.describe_columns(remote, sql)
    validate_width(len(columns), _LABEL)
    path = temp_directory / "rows.csv"
    max_row_bytes = postgres.copy_out(remote, sql, columns, path)
    keys = make_column_names(len(columns))
    arguments = make_keyword_arguments(
        columns=func.struct_pack(*make_keyword_arguments(**dict.fromkeys(keys, "VARCHAR"))),
        max_line_size=max(2 * max_row_bytes, _MIN_LINE_SIZE),
        delim=",",
        quote='"',
        escape='"',
        new_line=r"\n",
        compression="none",
        header=False,
        auto_detect=False,
        allow_quoted_nulls=False,
    )
    file = func.read_csv(glob.escape(str(path)), *arguments).table_valued(*keys)
    cells = [_cast_cell(connection, file.c[key], column).label(key) for key, column in zip(keys, columns, strict=True)]
    return [column.name for column in columns], sa.select(*cells).subquery()


def _cast_cell(connection: Connection, cell: Expr, column: postgres.Column) -> Expr:
    type_ = DUCKDB_TYPES.get(column.type, "VARCHAR")
    if column.is_array:
        return sa.try_cast(sa.cast(cell, DuckType("JSON")), DuckType(f"{type_}[]"))
    if column.type == "numeric":
        scale = column.scale or 0
        if column.precision and 0 <= scale <= column.precision <= _MAX_DECIMAL_PRECISION:
            type_ = f"DECIMAL({column.precision}, {scale})"
        # An unconstrained numeric may contain ids as well as prices, and ids must stay exact.
        elif connection.fetch_scalar(sa.select(func.bool_and(func.regexp_full_match(cell, r"-?\d{1,38}(\.0+)?")))):
            type_ = f"DECIMAL({_MAX_DECIMAL_PRECISION}, 0)"
    return sa.try_cast(cell, DuckType(type_))


def _fetch_rows(remote: sa.Connection, sql: str, temp_directory: Path) -> tuple[list[str], sa.FromClause]:
    """Return the column names and the rows of `sql`, through a Parquet file for each batch.

    DuckDB finds the types that fit all batches.
    """
    result = databases.execute_statement(remote, sql, stream_results=True)
    names = list(result.keys())
    validate_width(len(names), _LABEL)
    keys = make_column_names(len(names))
    bit_keys = set()
    if remote.dialect.name in databases.MYSQL_BACKENDS:
        type_codes = [type_code for _, type_code, *_ in result.cursor.description or ()]
        bit_keys = {key for key, type_code in zip(keys, type_codes, strict=True) if type_code == _MYSQL_BIT_TYPE_CODE}

    # The column `row` and the empty first file keep the files readable when there are no values or no rows.
    pq.write_table(pa.table({"row": pa.array([], pa.bool_())}), temp_directory / f"{0:09}.parquet")
    filled_keys: set[str] = set()
    for batch_number, rows in enumerate(result.partitions(databases.BATCH_ROWS), 1):
        arrays = {"row": pa.repeat(True, len(rows))}
        for key, values in zip(keys, zip(*rows, strict=True), strict=True):
            array = _convert_values(values, is_bit=key in bit_keys)
            if array.null_count < len(array):  # a column with no value in a batch has no type there
                arrays[key] = array
                filled_keys.add(key)
        pq.write_table(pa.table(arrays), temp_directory / f"{batch_number:09}.parquet")

    pattern = f"{glob.escape(str(temp_directory))}/*.parquet"
    files = func.read_parquet(pattern, *make_keyword_arguments(union_by_name=True)).table_valued(*keys)
    cells = [files.c[key] if key in filled_keys else sa.cast(sa.null(), sa.String).label(key) for key in keys]
    return names, sa.select(*cells).select_from(files).subquery()


def _convert_values(values: Sequence[Any], *, is_bit: bool) -> pa.Array:
    """Return `values` as an Arrow array, with MySQL's BIT as integers and other binary data as hexadecimal text."""
    array = to_arrow_array(values)
    if not pa.types.is_binary(array.type):
        return array
    convert = int.from_bytes if is_bit else bytes.hex
    return to_arrow_array([None if value is None else convert(value) for value in array.to_pylist()])
