"""Compiling SQLAlchemy statements to Spark SQL. The query builders use DuckDB's function names."""

from __future__ import annotations

import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import GenericTypeCompiler, IdentifierPreparer, SQLCompiler
from sqlalchemy.sql.elements import ClauseElement

from cfsql.dialects.duckdb import PlainArithmetic
from cfsql.expressions import list_sum, top_k_values

_EPOCH = "TIMESTAMP_NTZ '1970-01-01'"


class _StatementCompiler(PlainArithmetic):
    def render_literal_value(self, value: Any, type_: Any) -> str:
        if isinstance(value, str) and re.search(r"['\\$\x00]", value):
            # Whether Spark interprets escapes and ${variables} in a string depends on the session's settings.
            return f"CAST(X'{value.encode().hex()}' AS STRING)"
        return super().render_literal_value(value, type_)

    def visit_try_cast(self, cast: Any, **kw: Any) -> str:
        return f"TRY_CAST({self.process(cast.clause, **kw)} AS {self.process(cast.typeclause, **kw)})"

    def visit_round_func(self, call: Any, **kw: Any) -> str:
        if len(call.clauses) == 1:
            return f"round({self.process(*call.clauses, **kw)})"
        # Spark's round creates a BigDecimal for every row. DuckDB's scales the value, like this.
        value, decimals = call.clauses
        scale = 10.0**decimals.value
        return f"({self.process(func.rint(value * scale) / scale, **kw)})"

    def visit_regexp_replace_func(self, call: Any, **kw: Any) -> str:
        # Spark replaces every match, so a pattern without DuckDB's flag "g" must match at most once.
        value, pattern, replacement, *_flags = call.clauses
        arguments = (value, pattern, sa.literal(replacement.value.replace("\\", "$")))
        return f"regexp_replace({', '.join(self.process(argument, **kw) for argument in arguments)})"

    def visit_regexp_full_match_func(self, call: Any, **kw: Any) -> str:
        value, pattern = call.clauses
        return self.process(func.regexp_like(value, rf"^(?:{pattern.value})\z"), **kw)

    def visit_regexp_matches_func(self, call: Any, **kw: Any) -> str:
        return self.process(func.regexp_like(*call.clauses), **kw)

    def visit_epoch_us_func(self, call: Any, **kw: Any) -> str:
        """Read a timestamp with no time zone as UTC, regardless of the session's time zone."""
        time = self.process(*call.clauses, **kw)
        naive_seconds = f"CAST(CAST({time} AS TIMESTAMP_NTZ) - {_EPOCH} AS DECIMAL(19, 6))"
        zoned_microseconds = f"unix_micros(CAST({time} AS TIMESTAMP))"
        return f"IF(typeof({time}) = 'timestamp', {zoned_microseconds}, CAST({naive_seconds} * 1000000 AS BIGINT))"

    def visit_make_timestamp_func(self, call: Any, **kw: Any) -> str:
        return f"({_EPOCH} + make_dt_interval(0, 0, 0, 1e-6) * ({self.process(*call.clauses, **kw)}))"

    def visit_trim_func(self, call: Any, **kw: Any) -> str:
        return self.process(func.btrim(*call.clauses), **kw)  # Spark's trim takes the characters first


class _TypeCompiler(GenericTypeCompiler):
    def visit_string(self, type_: Any, **kw: Any) -> str:
        return "STRING"

    def visit_datetime(self, type_: Any, **kw: Any) -> str:
        return "TIMESTAMP_NTZ"

    def visit_large_binary(self, type_: Any, **kw: Any) -> str:
        return "BINARY"


class _BacktickPreparer(IdentifierPreparer):
    def __init__(self, dialect: sa.Dialect) -> None:
        super().__init__(dialect, initial_quote="`", escape_quote="`")

    def _requires_quotes(self, value: str) -> bool:
        return True  # which words are reserved depends on the session's settings


class _SparkDialect(DefaultDialect):
    name = "spark"
    statement_compiler = _StatementCompiler
    type_compiler_cls = _TypeCompiler
    preparer = _BacktickPreparer  # type: ignore[assignment]
    supports_native_boolean = True


_DIALECT = _SparkDialect(paramstyle="named")


def to_spark(statement: ClauseElement) -> str:
    """Return `statement` as Spark SQL, with its parameters as literals."""
    return str(statement.compile(dialect=_DIALECT, compile_kwargs={"literal_binds": True}))


@compiles(top_k_values, "spark")
def _compile_top_k_values(element: top_k_values, compiler: SQLCompiler, **kw: Any) -> str:
    value, k, *keys = element.clauses
    # `min_by` takes a count only from Spark 4.2.
    rows = func.collect_list(func.named_struct("keys", func.struct(*keys), "value", value))
    return f"{compiler.process(func.slice(func.sort_array(rows), 1, k), **kw)}.value"


@compiles(list_sum, "spark")
def _compile_list_sum(element: list_sum, compiler: SQLCompiler, **kw: Any) -> str:
    return compiler.process(func.aggregate(*element.clauses, 0.0, sa.text("(total, term) -> total + term")), **kw)
