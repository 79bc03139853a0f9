"""Validating the user's rules on catalogue columns, such as `where` and `max_per`, before they are used or saved."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.model import Model
from cfsql.dialects.duckdb import to_sql
from cfsql.errors import ConfigError, QueryError
from cfsql.expressions import Expr, Query
from cfsql.queries.catalog import build_condition, embed_user_sql
from cfsql.schema import CATALOG, SchemaInfo
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import read_schema_info
from cfsql.validation import format_value, suggest_choice


def check_model(connection: Connection, model: Model) -> None:
    columns = [*(model.max_per or ()), *(model.exclude_seen_by or ()), *(model.match_on or ())]
    check_catalog_rules(connection, model.where, model.boost, columns, saved=True)


def check_catalog_rules(
    connection: Connection,
    where: str | Mapping[str, Sequence[object]] | None,
    boost: str | None,
    required_columns: Iterable[str],
    *,
    saved: bool = False,
) -> None:
    """Raise ConfigError unless `where` and `boost` run on the catalogue, and it has `required_columns`."""
    column_names = list(required_columns)
    if isinstance(where, Mapping):
        column_names.extend(where)
    if column_names:
        _check_columns_exist(connection, column_names)
    if where is not None:
        _check_where(connection, where, saved)
    if boost is not None:
        _check_boost(connection, boost, saved)


def _check_columns_exist(connection: Connection, column_names: list[str]) -> None:
    catalog_columns = connection.get_column_types(CATALOG)
    for name in column_names:
        if name not in catalog_columns:
            raise ConfigError(f"The catalogue has no column {name!r}. {suggest_choice(str(name), catalog_columns)}")


def _check_where(connection: Connection, where: str | Mapping[str, Sequence[object]], saved: bool) -> None:
    if isinstance(where, str):
        advice = "Write it like 'stock > 0', or use allow=."
        _check_single_expression(connection, "where", where, expected="one condition", advice=advice)
        schema = SchemaInfo()
    else:
        schema = read_schema_info(connection)
    match_count = sa.select(func.count()).where(build_condition(where, schema, saved=saved))
    _fetch_first_row(connection, "where", where, match_count)


def _check_boost(connection: Connection, boost: str, saved: bool) -> None:
    advice = "Write it like '1 + margin'."
    _check_single_expression(connection, "boost", boost, expected="one expression", advice=advice)
    factor: Expr = sa.cast(embed_user_sql(boost, saved=saved), sa.Double)
    invalid_rows = sa.select(CATALOG.c.item_id, factor).where(~(func.isfinite(factor) & (factor >= 0)))
    invalid_row = _fetch_first_row(connection, "boost", boost, invalid_rows)
    if invalid_row is not None:
        item, value = invalid_row
        raise ConfigError(
            f"boost={boost!r} is {value:g} for item {format_value(item)}, and a score can be multiplied only by a "
            "finite number of at least 0. Correct that row, or bound the expression with greatest() and least()."
        )


def _fetch_first_row(connection: Connection, option: str, value: object, query: Query) -> tuple[Any, ...] | None:
    """Run `query` on the catalogue. If it fails, raise a ConfigError that names `option` and its `value`."""
    try:
        rows = connection.fetch_all(query.select_from(CATALOG).limit(1))
    except QueryError as error:
        cause = re.sub(r"^.*?\w+ Error: ", "", str(error).splitlines()[0]).rstrip(".!")
        column_names = ", ".join(connection.get_column_types(CATALOG))
        raise ConfigError(
            f"{option}={value!r} does not work on the catalogue: {cause}. "
            f"Its columns are {column_names}. Correct the SQL, or load a catalogue with the columns that it reads."
        ) from error
    return rows[0] if rows else None


def _check_single_expression(connection: Connection, option: str, sql: str, *, expected: str, advice: str) -> None:
    """Require one expression on one catalogue row. A snapshot has no other table that a subquery could read."""
    statement = to_sql(sa.select(embed_user_sql(sql)))
    syntax_tree = json.loads(connection.fetch_scalar(sa.select(func.json_serialize_sql(statement))))
    if syntax_tree["error"] or not _is_single_expression(syntax_tree):
        cause = syntax_tree.get("error_message", "it holds a query")
        raise ConfigError(f"{option}={sql!r} is not {expected} on catalogue columns: {cause}. {advice}")


def _is_single_expression(syntax_tree: dict[str, Any]) -> bool:
    selects = [node for node in _walk_nodes(syntax_tree) if "select_list" in node]
    if len(selects) != 1:
        return False
    (select,) = selects
    return select["from_table"]["type"] == "EMPTY" and len(select["select_list"]) <= 1


def _walk_nodes(tree: object) -> Iterator[dict[str, Any]]:
    """Yield every JSON object in `tree`."""
    if isinstance(tree, dict):
        yield tree
        for child in tree.values():
            yield from _walk_nodes(child)
    elif isinstance(tree, list):
        for child in tree:
            yield from _walk_nodes(child)
