"""Changing a table in ways that DuckDB's ALTER TABLE cannot, such as the type of a key.

The new table starts from the old one's definition. So only the migrations define cfsql's tables, and whatever the
user added is preserved: columns, defaults, checks, indexes and comments.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa

from cfsql.dialects.duckdb import Command, identifier
from cfsql.schema import declare_table
from cfsql.storage.connection import Connection, make_temp_name
from cfsql.storage.introspection import query_catalog


@dataclass(frozen=True, kw_only=True)
class _TableDefinition:
    columns_sql: str  # the parenthesized part of CREATE TABLE
    column_types: dict[str, str]
    key_columns: list[str]
    comment: str | None
    column_comments: dict[str, str]
    index_statements: list[str]


@contextmanager
def rebuild_table(
    connection: Connection, table: str, types: Mapping[str, str], *, key_last: bool = False
) -> Iterator[sa.TableClause]:
    """Yield an empty table to fill, which then replaces `table`. Call this inside a transaction.

    `types` has the columns to change or add. With `key_last`, the primary key is added after the rows.
    """
    definition = _read_definition(connection, table)
    new_name = make_temp_name("rebuilt")
    _create_empty_table(connection, new_name, definition, types, key_last)
    yield declare_table(new_name, *(definition.column_types | dict(types)))

    target = identifier(table)
    connection.execute(Command("DROP TABLE {}", target))
    connection.execute(Command("ALTER TABLE {} RENAME TO {}", identifier(new_name), target))
    if key_last and definition.key_columns:
        key = sa.tuple_(*map(identifier, definition.key_columns))
        connection.execute(Command("ALTER TABLE {} ADD PRIMARY KEY {}", target, key))
    if definition.comment is not None:
        connection.execute(Command("COMMENT ON TABLE {} IS {}", target, definition.comment))
    for column, comment in definition.column_comments.items():
        connection.execute(Command("COMMENT ON COLUMN {}.{} IS {}", target, identifier(column), comment))
    for statement in definition.index_statements:
        connection.execute(statement)


def _read_definition(connection: Connection, table: str) -> _TableDefinition:
    ((create_sql, table_comment),) = query_catalog(connection, "duckdb_tables", "sql", "comment", table_name=table)
    primary_keys = query_catalog(
        connection, "duckdb_constraints", "constraint_column_names", table_name=table, constraint_type="PRIMARY KEY"
    )
    indexes = query_catalog(connection, "duckdb_indexes", "sql", table_name=table)
    comments = query_catalog(connection, "duckdb_columns", "column_name", "comment", table_name=table)
    return _TableDefinition(
        columns_sql=create_sql[create_sql.index("(") :].rstrip(";"),
        column_types=connection.get_column_types(sa.table(table)),
        key_columns=[column for (columns,) in primary_keys for column in columns],
        comment=table_comment,
        column_comments={column: comment for column, comment in comments if comment is not None},
        index_statements=[statement for (statement,) in indexes],
    )


def _create_empty_table(
    connection: Connection, name: str, definition: _TableDefinition, types: Mapping[str, str], key_last: bool
) -> None:
    # ALTER TABLE cannot change a key column, so those are changed in the text of the definition.
    columns_sql = definition.columns_sql
    for column in types.keys() & definition.key_columns:
        declaration = rf"(?<=[( ]){column} {definition.column_types[column]}\b"
        columns_sql = re.sub(declaration, f"{column} {types[column]}", columns_sql, count=1)
    if key_last:
        columns_sql = re.sub(r", PRIMARY KEY\(.*?\)", "", columns_sql, count=1)
    connection.execute(Command("CREATE TABLE {} {}", identifier(name), sa.literal_column(columns_sql)))

    for column, new_type in types.items():
        old_type = definition.column_types.get(column)
        if column in definition.key_columns or new_type == old_type:
            continue
        template = "ALTER TABLE {} ADD {} {}" if old_type is None else "ALTER TABLE {} ALTER {} TYPE {}"
        connection.execute(Command(template, identifier(name), identifier(column), sa.literal_column(new_type)))
