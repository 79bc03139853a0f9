"""Reading a store's tables and column types from DuckDB's system catalog."""

from __future__ import annotations

import re
from typing import Any

import sqlalchemy as sa

from cfsql.dialects.duckdb import to_sql
from cfsql.expressions import Query
from cfsql.schema import (
    CATALOG,
    DISMISSED_SINCE,
    NAMES,
    RATINGS,
    SESSIONS,
    SETTINGS,
    VERSION_TABLE,
    WITHDRAWN,
    SchemaInfo,
)
from cfsql.storage.connection import Connection

# An integer column describes an item only if its name says that the integers are category codes.
_CODE_COLUMN_NAME = re.compile(
    r"categor|group|brand|depart|aisle|genre|famil|collection|vendor|manufact|author|artist|(?:^|_)type|class",
    re.IGNORECASE,
)
_INTEGER_TYPE = re.compile(r"U?[A-Z]*INT(EGER)?")
# A flag is WITHDRAWN, SESSIONS, or an axis whose ids have the type "names".
_FLAG = sa.case((SETTINGS.c.key == NAMES, SETTINGS.c.value), else_=SETTINGS.c.key)
_FLAGS_SQL = to_sql(sa.select(_FLAG).where(SETTINGS.c.key.in_([WITHDRAWN, SESSIONS, NAMES])).distinct())
_FORMAT_SQL = to_sql(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))


def query_catalog(connection: Connection, function: str, *columns: str, **filters: object) -> list[tuple[Any, ...]]:
    """Return `columns` of a catalog `function` such as duckdb_tables, without temporary or attached objects."""
    filters = {"database_name": sa.func.current_database(), "schema_name": "main"} | filters
    query: Query = sa.select(*map(sa.column, columns)).select_from(getattr(sa.func, function)())
    conditions = [sa.column(column) == value for column, value in filters.items()]
    return connection.fetch_all(query.where(*conditions))


def list_tables(connection: Connection) -> set[str]:
    return {table for (table,) in query_catalog(connection, "duckdb_tables", "table_name")}


def read_schema_info(connection: Connection) -> SchemaInfo:
    """Return the id types and catalogue columns that generated SQL depends on."""
    rating_types = connection.get_column_types(RATINGS)
    catalog_types = connection.get_column_types(CATALOG)
    flags = {flag for (flag,) in connection.fetch_all(_FLAGS_SQL)}
    code_columns = []
    text_columns = []
    for column, column_type in catalog_types.items():
        if _INTEGER_TYPE.fullmatch(column_type) and _CODE_COLUMN_NAME.search(column):
            code_columns.append(column)
            text_columns.append(column)
        elif column_type in ("VARCHAR", "VARCHAR[]") and column != "item_id":
            text_columns.append(column)
    return SchemaInfo(
        text_users=rating_types["user_id"] == "VARCHAR",
        text_items=rating_types["item_id"] == "VARCHAR",
        text_catalog=catalog_types["item_id"] == "VARCHAR",
        text_columns=tuple(text_columns),
        code_columns=tuple(code_columns),
        list_columns=tuple(column for column, column_type in catalog_types.items() if column_type.endswith("]")),
        dismissals=connection.fetch_scalar(_FORMAT_SQL) >= DISMISSED_SINCE,
        titles="title" in catalog_types,
        withdrawn=WITHDRAWN in flags,
        sessions=SESSIONS in flags,
        names=tuple(sorted(flags - {WITHDRAWN, SESSIONS})),
    )
