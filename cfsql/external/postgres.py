"""PostgreSQL features that need psycopg directly: COPY, table locks, and the column types of a query."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import sqlalchemy as sa

from cfsql.external.databases import as_json, execute_statement

if TYPE_CHECKING:
    import pyarrow as pa
    from psycopg.sql import Composable


def get_catalog_table(table: str, *columns: str) -> sa.TableClause:
    return sa.table(table, *map(sa.column, columns), schema="pg_catalog")


_TYPES = get_catalog_table("pg_type", "oid", "typname", "typelem", "typcategory")
# Casts that remove padding and currency symbols.
_COPY_CASTS = {"bpchar": "{}::text", "money": "{}::numeric"}


class Column(NamedTuple):
    name: str
    type: str  # the name in pg_type, or for an array, that of its elements
    sql_type: str  # the full type in SQL, without a size
    is_array: bool
    precision: int | None
    scale: int | None


def can_copy(connection: sa.Connection) -> bool:
    return connection.dialect.driver == "psycopg"


def _render_sql(connection: sa.Connection, template: str, query: str = "", **parts: Composable) -> str:
    """Substitute `parts` and the parenthesized `query` into `template`."""
    from psycopg.sql import SQL

    subquery = SQL(f"({query}\n)")  # the newline ends any trailing comment in `query`
    return SQL(template).format(query=subquery, **parts).as_string(connection.connection.driver_connection)


def _render_table_sql(connection: sa.Connection, template: str, table: sa.Table, names: Iterable[str] = ()) -> str:
    """Substitute the quoted `table` and column `names` into `template`."""
    from psycopg.sql import SQL, Identifier

    qualified_name = Identifier(*filter(None, (table.schema, table.name)))
    return _render_sql(connection, template, table=qualified_name, names=SQL(", ").join(map(Identifier, names)))


def describe_columns(connection: sa.Connection, query: str) -> list[Column]:
    """Return the result columns of `query`, without reading a row."""
    sql = _render_sql(connection, "WITH source_rows AS {query} SELECT * FROM source_rows LIMIT 0", query)
    descriptions: Any = execute_statement(connection, sql).cursor.description
    column_type = _TYPES.alias("column_type")
    element_type = _TYPES.alias("element_type")
    is_array = column_type.c.typcategory == sa.literal_column("'A'")
    type_query = (
        sa.select(
            column_type.c.oid,
            sa.func.coalesce(element_type.c.typname, column_type.c.typname).label("type_name"),
            sa.func.format_type(column_type.c.oid, -1).label("sql_type"),
            is_array.label("is_array"),
        )
        .outerjoin_from(column_type, element_type, is_array & (element_type.c.oid == column_type.c.typelem))
        .where(sa.cast(column_type.c.oid, sa.BigInteger).in_([description.type_code for description in descriptions]))
    )
    types_by_oid = {row.oid: row for row in connection.execute(type_query)}
    columns = []
    for description in descriptions:
        type_row = types_by_oid[description.type_code]
        column = Column(
            name=description.name,
            type=type_row.type_name,
            sql_type=type_row.sql_type,
            is_array=type_row.is_array,
            precision=description.precision,
            scale=description.scale,
        )
        columns.append(column)
    return columns


def copy_out(connection: sa.Connection, query: str, columns: list[Column], path: Path) -> int:
    """Write `query` to `path` as CSV with no header and with arrays as JSON. Return the longest row's byte count."""
    from psycopg.sql import SQL, Identifier

    names = [Identifier(f"c{index}") for index in range(len(columns))]
    cells = []
    for name, column in zip(names, columns, strict=True):
        cell_template = "to_json({})" if column.is_array else _COPY_CASTS.get(column.type, "{}")
        cells.append(SQL(cell_template).format(name))
    template = "COPY (WITH source_rows ({names}) AS {query} SELECT {cells} FROM source_rows) TO STDOUT (FORMAT csv)"
    statement = _render_sql(connection, template, query, names=SQL(", ").join(names), cells=SQL(", ").join(cells))
    cursor: Any = connection.connection.cursor()
    with cursor, cursor.copy(statement) as copy, path.open("wb") as output:
        return max(map(output.write, copy), default=0)


def lock_out_writers(connection: sa.Connection, table: sa.Table) -> None:
    """Lock `table` against writers but not readers, so that a concurrent export waits instead of adding its rows."""
    execute_statement(connection, _render_table_sql(connection, "LOCK TABLE {table} IN EXCLUSIVE MODE", table))


def copy_in(
    connection: sa.Connection,
    table: sa.Table,
    names: list[str],
    batches: Iterable[pa.RecordBatch],
    frozen: bool = False,
) -> None:
    """Copy `batches` into the columns `names` of `table`.

    `frozen` is for a table that this transaction created. Its rows are then visible even to older transactions.
    """
    import pyarrow as pa
    import pyarrow.csv

    copy_options = "FORMAT csv, FREEZE" if frozen else "FORMAT csv"
    statement = _render_table_sql(connection, f"COPY {{table}} ({{names}}) FROM STDIN ({copy_options})", table, names)
    cursor: Any = connection.connection.cursor()
    with cursor, cursor.copy(statement) as copy:
        for batch in batches:
            arrays = [_format_column(batch[index], table.c[name].type) for index, name in enumerate(names)]
            buffer = pa.BufferOutputStream()
            pyarrow.csv.write_csv(pa.table(arrays, names=names), buffer, pyarrow.csv.WriteOptions(include_header=False))
            copy.write(buffer.getvalue().to_pybytes())


def _format_column(values: pa.Array, column_type: object) -> pa.Array:
    """Convert nested or binary `values`, which CSV cannot represent, to PostgreSQL's text format."""
    import pyarrow as pa

    if not (pa.types.is_nested(values.type) or pa.types.is_binary(values.type)):
        return values
    format_value = _format_array if isinstance(column_type, sa.ARRAY) else _format_scalar
    return pa.array((None if value is None else format_value(value) for value in values.to_pylist()), pa.string())


def _format_scalar(value: object) -> str:
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    return as_json(value) if isinstance(value, list | dict) else str(value)


def _format_array(values: list[object]) -> str:
    elements = []
    for value in values:
        if value is None:
            elements.append("NULL")
        else:
            escaped = _format_scalar(value).replace("\\", "\\\\").replace('"', '\\"')
            elements.append(f'"{escaped}"')
    return "{" + ",".join(elements) + "}"
