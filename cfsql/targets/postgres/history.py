"""The live orders or ratings in PostgreSQL: the role of each column, and the query for one user's rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import Command, identifier
from cfsql.dialects.postgresql import to_microseconds
from cfsql.errors import ConfigError
from cfsql.expressions import Expr, Query, row_number, select_labeled
from cfsql.external import postgres
from cfsql.ids import IdType, clean_id_text, parse_id_text, to_text, trim_text
from cfsql.ingest.options import HISTORY_ROLES, LoadOptions
from cfsql.ingest.remote import DUCKDB_TYPES
from cfsql.ingest.roles import choose_roles
from cfsql.ingest.staging import get_field_problem, parse_fields
from cfsql.ingest.table import SourceTable, build_rows
from cfsql.queries import cell_parsing, time_parsing
from cfsql.queries.event_rows import ORDER_COLUMN
from cfsql.queries.user_batch import SINGLE_USER_ID

# The name under which queries read the history.
HISTORY_CTE = "cf_history"
_BYTE_ORDER_COLLATION = "C"  # DuckDB's order of text, which breaks ties
_WIDENED_TYPES = {"int2": "bigint", "int4": "bigint", "varchar": "text"}


@dataclass(frozen=True)
class History:
    """The user's `query`, and its column for each role that has one."""

    query: str
    columns: Mapping[str, postgres.Column]
    options: LoadOptions

    @classmethod
    def from_query(cls, connection: sa.Connection, query: str, options: LoadOptions) -> History:
        """Assign roles to the columns of `query` as a load would, and check their types."""
        all_columns = postgres.describe_columns(connection, query)
        table = SourceTable(
            label="the history",
            rows=build_rows([sa.null() for _ in all_columns]),
            names=[column.name for column in all_columns],
            types=[_get_duckdb_type(column) for column in all_columns],
            from_database=True,
        )
        columns = {role: all_columns[index] for role, index in choose_roles(table, "ratings", options).items()}
        if options.item is None and columns["item"].name.lower() == "id":
            raise ConfigError(
                "The history has no item column, unless it is 'id', which more often numbers the rows. "
                "Add the product's id to the history, or name the column with item=."
            )
        for role, column in columns.items():
            if not _is_supported_type(role, column):
                raise ConfigError(
                    f"The history's {role} column {column.name!r} is {column.sql_type}, which a live call cannot read. "
                    f"Give a history query that casts it, or name another column with {role}=."
                )
        return cls(query, columns, options)

    @property
    def has_ratings(self) -> bool:
        return "rating" in self.columns

    @property
    def has_events(self) -> bool:
        """Whether the rows are events. As in a load, plain ratings are not."""
        return not self.has_ratings or any(role in self.columns for role in HISTORY_ROLES)

    @property
    def has_event_types(self) -> bool:
        """Whether a row can be anything but a purchase."""
        return "event" in self.columns or "status" in self.columns

    @property
    def raw_sql(self) -> Expr:
        return sa.literal_column(self.query)

    def get_sql_type(self, role: str) -> str:
        """Return the functions' id type for `role`. It matches the column, so that the column's index applies."""
        column = self.columns[role]
        return _WIDENED_TYPES.get(column.type, column.sql_type)

    def to_stored_id(self, value: Expr, role: str, id_type: IdType) -> Expr:
        """Convert `value`, which has the type of the column for `role`, to the id that a load would store."""
        column = self.columns[role]
        duckdb_type = _get_duckdb_type(column)
        is_uuid = column.type == "uuid"
        if duckdb_type == "BIGINT" and id_type == "integers":
            return sa.cast(value, sa.BigInteger)
        if duckdb_type == "DOUBLE":
            value = func.trim_scale(sa.cast(value, sa.Numeric))
        elif duckdb_type == "VARCHAR" and not is_uuid:
            value = clean_id_text(value)
        stored_id = to_text(value)
        if id_type == "integers":
            return parse_id_text(stored_id, id_type)
        if not is_uuid:
            stored_id = parse_id_text(stored_id, id_type)
        return to_text(stored_id).collate(_BYTE_ORDER_COLLATION)

    def select_user_rows(self, user: Expr, id_types: Mapping[str, IdType]) -> Query:
        """Select the rows of `user` as a load would parse them, except those that it would reject.

        The columns are `user_id, rating, rated_at`, the row order, the event fields, and an id for each of `id_types`.
        """
        table = sa.table(HISTORY_CTE, *(sa.column(column.name) for column in self.columns.values()))
        cells: dict[str, Expr] = {role: table.c[column.name] for role, column in self.columns.items()}
        types = {role: _get_duckdb_type(column) for role, column in self.columns.items()}
        if time_parsing.is_temporal_type(types.get("time", "")):
            cells["time"] = sa.case((func.isfinite(cells["time"]), to_microseconds(cells["time"])))
        time_of_day = cells.pop("clock", None)
        fields = parse_fields({role: (cell, types[role]) for role, cell in cells.items()}, self.options)
        if time_of_day is not None:
            fields["rated_at"] = time_parsing.add_time_of_day(fields["rated_at"], to_microseconds(time_of_day))
        columns: dict[str, Expr] = {
            "user_id": SINGLE_USER_ID,
            "rating": sa.cast(sa.null(), sa.Double),
            "rated_at": sa.cast(sa.null(), sa.DateTime),
            ORDER_COLUMN: row_number() if self.has_ratings else SINGLE_USER_ID,
            **fields,
        }
        for role, id_type in id_types.items():
            if role in cells:
                columns[f"{role}_id"] = self.to_stored_id(cells[role], role, id_type)
        is_user = cells["user"] == user
        if self.get_sql_type("user") == "text":
            is_user = cells["user"].in_([user, trim_text(user)])
        is_valid = sa.case((get_field_problem(fields, cells, self.options).is_(None), True))
        return select_labeled(columns).where(is_user, cells["item"].is_not(None), is_valid)

    def prepend_cte(self, query: Query) -> Command:
        """Return `query`, which reads HISTORY_CTE, preceded by the definition of that CTE."""
        # The line end terminates any comment at the end of the user's SQL.
        return Command("WITH {} AS NOT MATERIALIZED ({}\n) {}", identifier(HISTORY_CTE), self.raw_sql, query)


def _get_duckdb_type(column: postgres.Column) -> str:
    return DUCKDB_TYPES.get(column.type, "VARCHAR")


def _is_supported_type(role: str, column: postgres.Column) -> bool:
    if column.is_array:
        return False
    duckdb_type = _get_duckdb_type(column)
    match role:
        case "time":
            return cell_parsing.is_numeric_type(duckdb_type) or time_parsing.is_temporal_type(duckdb_type)
        case "rating" | "quantity":
            return cell_parsing.is_numeric_type(duckdb_type)
        case "clock":
            return column.type == "time"
    return True
