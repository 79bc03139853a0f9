"""Validating ratings in Spark, with the expressions and the messages of a load."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import DataError
from cfsql.expressions import Expr, Query, get_columns_except, inline_cte, select_labeled
from cfsql.ids import AXES, extract_cell_id, infer_id_type, is_invalid_id, parse_id_text, to_text
from cfsql.ingest import checking
from cfsql.ingest.checking import BAD_ID, BAD_TIME, NO_ITEM, NO_USER
from cfsql.ingest.options import HISTORY_ROLES, ID_ROLES, LoadOptions
from cfsql.ingest.report import LoadReport, Skip
from cfsql.ingest.roles import choose_roles, get_base_role
from cfsql.ingest.staging import get_field_problem, is_day_first, parse_fields
from cfsql.ingest.table import SourceTable, build_rows
from cfsql.queries import time_parsing
from cfsql.queries.event_rows import ORDER_COLUMN, select_event_rows, select_latest_ratings
from cfsql.schema import RATING_COLUMNS, SchemaInfo
from cfsql.spark.executor import SparkExecutor
from cfsql.spark.session import DataFrame
from cfsql.validation import format_value

# The Spark types that each role accepts, with the DuckDB type that each is parsed as.
_INTEGER_TYPES = dict.fromkeys(("tinyint", "smallint", "int", "bigint"), "BIGINT")
_TEXT_TYPES = dict.fromkeys(("string", "varchar", "char"), "VARCHAR")
_SCALAR_TYPES = _INTEGER_TYPES | _TEXT_TYPES | {"float": "FLOAT", "double": "DOUBLE", "decimal": "DECIMAL()"}
_TYPES_BY_ROLE = {
    "user": _SCALAR_TYPES,
    "item": _SCALAR_TYPES,
    "order": _SCALAR_TYPES,
    "session": _SCALAR_TYPES,
    "rating": _SCALAR_TYPES | {"boolean": "BOOLEAN"},
    "quantity": _SCALAR_TYPES,
    "event": _INTEGER_TYPES | _TEXT_TYPES,
    "status": _INTEGER_TYPES | _TEXT_TYPES | {"boolean": "BOOLEAN"},
    "time": _SCALAR_TYPES | dict.fromkeys(("timestamp", "timestamp_ntz", "date"), "TIMESTAMP"),
}


class _Column(NamedTuple):
    value: Expr
    duckdb_type: str

    @property
    def is_integer(self) -> bool:
        return self.duckdb_type == "BIGINT"


@dataclass(frozen=True, kw_only=True)
class ValidatedRatings:
    ratings: Query  # the columns of cf_ratings, with each pair once
    events: Query | None  # the columns of cf_events, or None if the pairs carry all the information
    schema: SchemaInfo
    user_row_count: int  # the valid rows that have a user, including repeats
    guest_row_count: int
    skipped_counts: dict[str, int]  # by reason


def validate_ratings(executor: SparkExecutor, source: DataFrame, label: str, options: LoadOptions) -> ValidatedRatings:
    """Parse and check the rows of `source`, which messages call `label`."""
    columns, column_names = _find_columns(executor, source, label, options)
    parsed = _parse_fields(columns, options)
    day_first = options.day_first
    if day_first is None and "time" in columns and columns["time"].duckdb_type == "VARCHAR":
        day_first = _detect_day_first(executor, parsed, label)
    rows = _parse_times(parsed, bool(day_first))

    summaries = _summarize_by_problem(executor, rows, columns)
    summary = summaries.pop(None, None)
    user_row_count = 0 if summary is None else summary.user_row_count
    skips = _build_skips(executor, rows, summaries, label, options)
    checking.require_rows(LoadReport(kind="ratings", columns=column_names, skips=skips), user_row_count)
    if not user_row_count:
        raise DataError(f"{label} has no rows with a user. Check that it is the right source.")

    valid_rows = _get_valid_rows(rows, columns, summary)
    has_history = any(role in columns for role in HISTORY_ROLES)
    ratings = select_latest_ratings(valid_rows)
    has_events = has_history
    if not has_history:
        if executor.count_rows(ratings.subquery("pairs")) == summary.row_count:
            # No pair repeats, so the rows are written without a second shuffle.
            ratings = sa.select(*valid_rows.c[RATING_COLUMNS])
        elif "rating" not in columns:
            has_events = True  # repeat purchases
    schema = SchemaInfo(
        text_users=summary.user_id_type != "integers",
        text_items=summary.item_id_type != "integers",
        sessions="session" in columns,
        names=tuple(axis for axis in AXES if summary[f"{axis}_id_type"] == "names"),
    )
    return ValidatedRatings(
        ratings=ratings,
        events=select_event_rows(valid_rows) if has_events else None,
        schema=schema,
        user_row_count=user_row_count,
        guest_row_count=summary.row_count - user_row_count,
        skipped_counts={skip.reason: skip.rows for skip in skips},
    )


def _find_columns(
    executor: SparkExecutor, source: DataFrame, label: str, options: LoadOptions
) -> tuple[dict[str, _Column], dict[str, str]]:
    """Return the column of each role, and its name in `source`."""
    names = source.columns
    # Without a precision or a collation, as in decimal(10,2) or "string collate UTF8_LCASE".
    spark_types = [full_type.split("(")[0].split()[0] for _, full_type in source.dtypes]
    view = executor.create_view("source", source.toDF(*(f"c{index}" for index in range(len(names)))))
    table = SourceTable(label=label, rows=build_rows(list(view.c)), names=names, types=spark_types)
    column_indices = choose_roles(table, "ratings", options)
    if "user" not in column_indices:
        raise DataError(f"{label} has no user column, which a build in Spark needs. Name the column with user=.")
    columns = {}
    for role, index in column_indices.items():
        spark_type = spark_types[index]
        accepted_types = _TYPES_BY_ROLE[get_base_role(role)]
        if spark_type not in accepted_types:
            raise DataError(
                f"The column {names[index]!r} of {label} has the type {spark_type}, which cannot be the {role}. "
                f"Convert it, or choose another with {role}=."
            )
        value: Expr = view.c[f"c{index}"]
        if spark_type in _TEXT_TYPES:
            # The cast to bytes removes any collation, under which 'a' and 'A' would be one id.
            value = to_text(sa.cast(value, sa.LargeBinary))
        columns[role] = _Column(value, accepted_types[spark_type])
    return columns, {role: names[index] for role, index in column_indices.items()}


def _list_id_roles(columns: Mapping[str, _Column]) -> list[str]:
    return [role for role in ID_ROLES if role in columns]


def _parse_fields(columns: Mapping[str, _Column], options: LoadOptions) -> sa.CTE:
    """Return the ids, the other fields, `time` or `unparsed_time`, any `problem`, and the row's text as `example`."""
    values = {role: column.value for role, column in columns.items()}
    ids: dict[str, Expr] = {}
    invalid_id_conditions = []
    for role in _list_id_roles(columns):
        column = columns[role]
        if column.is_integer:
            ids[f"{role}_id"] = sa.cast(column.value, sa.BigInteger)
        else:
            id_text = extract_cell_id(column.value, column.duckdb_type)
            ids[f"{role}_id"] = id_text
            invalid_id_conditions.append(is_invalid_id(id_text, column.value, column.duckdb_type))
    fields: dict[str, Expr] = {"rating": sa.cast(sa.null(), sa.Double), "rated_at": sa.cast(sa.null(), sa.DateTime)}
    fields |= parse_fields(columns, options)
    fields["problem"] = sa.case(
        (sa.and_(*(value.is_(None) for name, value in ids.items() if name != "item_id")), NO_USER),
        (ids["item_id"].is_(None), NO_ITEM),
        (sa.or_(sa.false(), *invalid_id_conditions), BAD_ID),
        else_=get_field_problem(fields, values, options),
    )
    fields["time"] = fields.pop("rated_at")
    if "time" in columns:
        fields["unparsed_time"] = time_parsing.get_unparsed_text(values["time"], fields["time"])
    else:
        fields["unparsed_time"] = to_text(sa.null())
    fields["example"] = func.concat_ws(", ", *(func.coalesce(to_text(value), "NULL") for value in values.values()))
    return inline_cte(select_labeled(ids | fields), "parsed_fields")


def _describe_row(example: str, label: str) -> str:
    return f"the row {format_value(example)} of {label}"


def _detect_day_first(executor: SparkExecutor, parsed: sa.FromClause, label: str) -> bool:
    date_order = time_parsing.detect_date_order(parsed.c.unparsed_time).label("date_order")
    dates = sa.select(date_order, parsed.c.example).where(parsed.c.unparsed_time.is_not(None)).subquery("dates")
    query = sa.select(dates.c.date_order, func.min(dates.c.example)).group_by(dates.c.date_order)
    examples = {order: _describe_row(example, label) for order, example in executor.fetch_rows(query) if order}
    return is_day_first(examples)


def _parse_times(parsed: sa.FromClause, day_first: bool) -> sa.CTE:
    """Return the rows of `parsed` with their `rated_at`, and with an unreadable time as a `problem`."""
    time_parts = time_parsing.split_timestamp(parsed.c.unparsed_time, day_first)
    split = sa.select(parsed, time_parts.label("time_parts")).subquery("split_times")
    time = func.coalesce(split.c.time, time_parsing.assemble_timestamp(split.c.time_parts))
    rows = sa.select(split, time.label("rated_at")).subquery("assembled_times")
    is_unreadable = rows.c.rated_at.is_(None) & rows.c.unparsed_time.is_not(None)
    problem = func.coalesce(rows.c.problem, sa.case((is_unreadable, BAD_TIME)))
    other_columns = get_columns_except(rows, "time", "unparsed_time", "time_parts", "problem")
    return inline_cte(sa.select(*other_columns, problem.label("problem")), "parsed_rows")


def _summarize_by_problem(
    executor: SparkExecutor, rows: sa.FromClause, columns: Mapping[str, _Column]
) -> dict[int | None, Any]:
    """Return `row_count, user_row_count, time_unit` and each `<role>_id_type`, by problem. None is the valid rows."""
    aggregates: dict[str, Expr] = {
        "problem": rows.c.problem,
        "row_count": func.count(),
        "user_row_count": func.count(rows.c.user_id),
        "time_unit": time_parsing.detect_time_unit(rows.c.rated_at),
    }
    for role in _list_id_roles(columns):
        # An integer column needs no inference, whose pattern matching would take most of the time.
        id_type = sa.literal("integers") if columns[role].is_integer else infer_id_type(rows.c[f"{role}_id"])
        aggregates[f"{role}_id_type"] = id_type
    summaries = executor.fetch_rows(select_labeled(aggregates).group_by(rows.c.problem))
    return {summary.problem: summary for summary in summaries}


def _build_skips(
    executor: SparkExecutor, rows: sa.FromClause, summaries: Mapping[int | None, Any], label: str, options: LoadOptions
) -> list[Skip]:
    """Return a `Skip` for each problem in `summaries`, or raise for one that `options` do not allow."""
    if not summaries:
        return []

    def list_examples(example: str, _limit: int) -> list[str]:
        return [_describe_row(example, label)]

    # A separate query from the counts, because an aggregate of text makes Spark sort every row.
    problem = rows.c.problem
    query = sa.select(problem, func.min(rows.c.example)).where(problem.is_not(None)).group_by(problem)
    return [
        checking.build_skip(code, summaries[code].row_count, partial(list_examples, example), options)
        for code, example in sorted(executor.fetch_rows(query))
    ]


def _get_valid_rows(rows: sa.FromClause, columns: Mapping[str, _Column], summary: Any) -> sa.Subquery:
    """Return the rows with no problem, converted to the id types and by the time unit in `summary`."""
    values: dict[str, Expr] = {}
    for role in _list_id_roles(columns):
        name = f"{role}_id"
        if role == "session":
            values[name] = parse_id_text(to_text(rows.c[name]), "text")
        elif columns[role].is_integer:
            values[name] = rows.c[name]
        else:
            values[name] = parse_id_text(rows.c[name], summary[f"{name}_type"])
    values |= {name: column for name, column in rows.c.items() if name in ("rating", "quantity", "event")}
    values["rated_at"] = time_parsing.convert_time_unit(rows.c.rated_at, summary.time_unit)
    # `select_latest_ratings` breaks a tie in time by this column, which in a load is the row index. Rows have no
    # order here, so the higher rating wins.
    values[ORDER_COLUMN] = rows.c.rating
    return select_labeled(values).where(rows.c.problem.is_(None)).subquery("valid_rows")
