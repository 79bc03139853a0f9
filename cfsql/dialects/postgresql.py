"""Compiling SQLAlchemy statements, which the builders write with DuckDB's functions, to PostgreSQL's SQL.

A timestamp is represented as microseconds since 1970, which is all that the formulas need.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.dialects.postgresql.base import PGCompiler, PGDialect, PGTypeCompiler
from sqlalchemy.sql.elements import ClauseElement

from cfsql.dialects.duckdb import DuckType, PlainArithmetic
from cfsql.expressions import Expr, is_materialized_cte

# A variable that each function declares, so that a call reads the clock once.
NOW_VARIABLE = "cf_now"


def to_microseconds(time: Expr) -> Expr:
    """Convert a native date or time to microseconds since 1970. A value without a time zone is in UTC."""
    return sa.cast(func.date_part("epoch", time) * 1e6, sa.BigInteger)


class _Compiler(PlainArithmetic, PGCompiler):
    def render_literal_value(self, value: Any, type_: Any) -> str:
        if isinstance(value, float):
            return f"CAST('{value!r}' AS float8)"  # a plain literal would be a NUMERIC
        literal = super().render_literal_value(value, type_)
        if isinstance(value, str) and "\\" in value:
            # In a plain string, the meaning of a backslash depends on the caller's standard_conforming_strings.
            return "E" + literal.replace("\\", "\\\\")
        return literal

    def visit_truediv_binary(self, binary: Any, operator: Any, **kw: Any) -> str:
        return f"{self.process(sa.cast(binary.left, sa.Double), **kw)} / {self.process(binary.right, **kw)}"

    def visit_is_not_distinct_from_binary(self, binary: Any, operator: Any, **kw: Any) -> str:
        # Array equality also treats NULLs as equal, and unlike IS NOT DISTINCT FROM it allows a hash join.
        return f"ARRAY[{self.process(binary.left, **kw)}] = ARRAY[{self.process(binary.right, **kw)}]"

    def _generate_prefixes(self, stmt: Any, prefixes: Any, **kw: Any) -> str:
        """Omit NOT MATERIALIZED: computing a CTE once when it is read twice suits one user's few rows."""
        return "MATERIALIZED " if isinstance(stmt, sa.CTE) and is_materialized_cte(stmt) else ""

    def visit_try_cast(self, cast: Any, **kw: Any) -> str:
        value = cast.clause
        if isinstance(cast.type, sa.DateTime):
            return self.process(to_microseconds(sa.cast(value, DuckType("timestamp"))), **kw)
        result: Expr = sa.cast(value, cast.type)
        if isinstance(value.type, sa.String):
            is_integer = func.regexp_full_match(value, "-?[0-9]{1,19}")
            is_in_range = sa.cast(value, sa.Numeric).between(-(2**63), 2**63 - 1)
            # Unlike AND, nested CASE fixes the order of evaluation, so that no cast can fail.
            result = sa.case((is_integer, sa.case((is_in_range, result))))
        return self.process(result, **kw)

    def visit_now_func(self, call: Any, **kw: Any) -> str:
        return NOW_VARIABLE

    def visit_epoch_us_func(self, call: Any, **kw: Any) -> str:
        return f"({self.process(*call.clauses, **kw)})"

    visit_make_timestamp_func = visit_epoch_us_func

    def visit_round_func(self, call: Any, **kw: Any) -> str:
        value, *decimals = call.clauses
        if not decimals:
            return f"round({self.process(value, **kw)})"
        scale = 10.0 ** decimals[0].value  # PostgreSQL's round(x, decimals) takes only a NUMERIC
        return f"({self.process(func.round(value * scale) / scale, **kw)})"

    def visit_regexp_full_match_func(self, call: Any, **kw: Any) -> str:
        value, pattern = call.clauses
        return f"({self.process(value.regexp_match(f'^(?:{pattern.value})$'), **kw)})"

    def visit_trim_func(self, call: Any, **kw: Any) -> str:
        return self.process(func.btrim(*call.clauses), **kw)

    def visit_sha256_func(self, call: Any, **kw: Any) -> str:
        return f"encode(sha256(convert_to({self.process(*call.clauses, **kw)}, 'UTF8')), 'hex')"

    def visit_hash_func(self, call: Any, **kw: Any) -> str:
        return self.process(*call.clauses, **kw)  # only groups are hashed, which DuckDB has already done

    def visit_len_func(self, call: Any, **kw: Any) -> str:
        return self.process(func.cardinality(*call.clauses), **kw)

    def visit_string_split_func(self, call: Any, **kw: Any) -> str:
        return self.process(func.string_to_array(*call.clauses), **kw)

    def visit_list_has_any_func(self, call: Any, **kw: Any) -> str:
        left, right = call.clauses
        return f"({self.process(left, **kw)} && {self.process(right, **kw)})"

    def visit_arg_min_func(self, call: Any, **kw: Any) -> str:
        value, key = call.clauses
        return f"({self.process(func.array_agg(value).aggregate_order_by(key), **kw)})[1]"


class _TypeCompiler(PGTypeCompiler):
    def visit_string(self, type_: Any, **kw: Any) -> str:
        return "TEXT"

    def visit_datetime(self, type_: Any, **kw: Any) -> str:
        return "BIGINT"


class _Dialect(PGDialect):
    statement_compiler = _Compiler
    type_compiler_cls = _TypeCompiler
    _backslash_escapes = False


POSTGRES = _Dialect(paramstyle="named")  # type: ignore[no-untyped-call]


def to_postgres(statement: ClauseElement) -> str:
    """Return `statement` as PostgreSQL's SQL, with its values rendered as literals."""
    return str(statement.compile(dialect=POSTGRES, compile_kwargs={"literal_binds": True}))
