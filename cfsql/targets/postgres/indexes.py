"""Finding the indexes that a history lacks, without which a call reads more than one user's rows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import Command, DuckType, identifier
from cfsql.dialects.postgresql import to_postgres
from cfsql.external.postgres import get_catalog_table
from cfsql.targets.postgres.history import HISTORY_CTE, History
from cfsql.targets.postgres.objects import run_statement

_NAME_PATTERN = r'"(?:[^"]|"")+"|\w+'
# `alias.column` as a plan prints it, with the cast that a comparison of a VARCHAR adds.
_COLUMN_PATTERN = rf"\(*({_NAME_PATTERN})\.({_NAME_PATTERN})(?:\)::\w+)?"
_PARAMETER_PATTERN = r"\(*(?:\$\d|InitPlan)"
_CONDITION_KEYS = ("Filter", "Index Cond", "Join Filter", "Hash Cond", "Merge Cond")


def list_missing_indexes(connection: sa.Connection, history: History) -> list[str]:
    """Return CREATE INDEX statements for the user column, and for each column that is joined to its table."""
    nodes = list(_walk_plan(_explain_user_lookup(connection, history)))
    tables_by_alias = {}
    for node in nodes:
        if "Relation Name" in node:
            table = f"{_quote_name(node['Schema'])}.{_quote_name(node['Relation Name'])}"
            tables_by_alias[_quote_name(node["Alias"])] = table
    conditions = " AND ".join(node.get(key, "") for node in nodes for key in _CONDITION_KEYS)
    statements = []
    for alias, column in _find_lookup_columns(conditions).items():
        if alias in tables_by_alias and column not in _list_leading_columns(connection, tables_by_alias[alias]):
            statements.append(f"CREATE INDEX CONCURRENTLY ON {tables_by_alias[alias]} ({column})")
    return list(dict.fromkeys(statements))


def _find_lookup_columns(conditions: str) -> dict[str, str]:
    """Return the column by which each alias is searched, following the joins outwards from the user column."""
    columns_by_alias = dict(re.findall(rf"{_COLUMN_PATTERN} = {_PARAMETER_PATTERN}", conditions))
    joins = re.findall(rf"{_COLUMN_PATTERN} = {_COLUMN_PATTERN}", conditions)
    edges = [(left, right, right_column) for left, _, right, right_column in joins]
    edges += [(right, left, left_column) for left, left_column, right, _ in joins]
    while True:
        next_columns = {
            alias: column
            for source_alias, alias, column in edges
            if source_alias in columns_by_alias and alias not in columns_by_alias
        }
        if not next_columns:
            return columns_by_alias
        columns_by_alias |= next_columns


def _explain_user_lookup(connection: sa.Connection, history: History) -> dict[str, Any]:
    """Return the plan for reading one user's rows, which names the tables behind any view."""
    # The subquery prevents constant folding of the condition.
    user = sa.select(sa.cast(sa.null(), DuckType(history.get_sql_type("user")))).scalar_subquery()
    all_rows = sa.select(sa.text("*")).select_from(sa.table(HISTORY_CTE))
    user_rows = all_rows.where(identifier(history.columns["user"].name) == user)
    explain = Command("EXPLAIN (VERBOSE, FORMAT json) {}", history.prepend_cte(user_rows))
    (explanation,) = run_statement(connection, explain).scalar_one()
    return dict(explanation["Plan"])


def _walk_plan(plan: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield plan
    for child in plan.get("Plans", ()):
        yield from _walk_plan(child)


def _quote_name(name: str) -> str:
    return to_postgres(identifier(name))


def _list_leading_columns(connection: sa.Connection, table: str) -> set[str]:
    """Return the first column of each valid index on `table`, which is a quoted and qualified name."""
    indexes = get_catalog_table("pg_index", "indexrelid", "indrelid", "indisvalid")
    query = sa.select(func.pg_get_indexdef(indexes.c.indexrelid, 1, True))
    query = query.where(indexes.c.indrelid == func.to_regclass(table), indexes.c.indisvalid)
    return set(run_statement(connection, query).scalars())
