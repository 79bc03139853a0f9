"""Turning SQLAlchemy statements into DuckDB's SQL, and the few statements that SQLAlchemy lacks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from duckdb_sqlalchemy import Dialect, DuckDBCompiler
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.elements import ClauseElement
from sqlalchemy.types import UserDefinedType

from cfsql.errors import ConfigError
from cfsql.expressions import is_inline_cte

# Shared instances, as SQLAlchemy builds a literal processor for each type object, which is most of a literal's cost.
_LITERAL_TYPES: dict[type, sa.types.TypeEngine[Any]] = {str: sa.String(), int: sa.Integer(), bool: sa.Boolean()}


class PlainArithmetic(SQLCompiler):
    """Arithmetic in DOUBLE with no casts, as both DuckDB and Spark read it."""

    def visit_truediv_binary(self, binary: Any, operator: Any, **kw: Any) -> str:
        return f"{self.process(binary.left, **kw)} / {self.process(binary.right, **kw)}"

    def render_literal_value(self, value: Any, type_: Any) -> str:
        if isinstance(value, float):
            # Without an exponent, both engines would take 0.15 for a DECIMAL.
            text = repr(float(value))
            return text if "e" in text else f"{text}e0"
        if isinstance(value, str) and "\0" in value:
            raise ConfigError(f"{value!r} holds a NUL character, which SQL text cannot. Remove it.")
        # Columns here are untyped, so the value itself says how it is written.
        if type(value) in _LITERAL_TYPES:
            type_ = _LITERAL_TYPES[type(value)]
        elif value is not None:
            type_ = sa.literal(value).type
        return super().render_literal_value(value, type_)


class _Compiler(PlainArithmetic, DuckDBCompiler):
    @cached_property
    def _expanded_ctes(self) -> dict[ClauseElement, str]:
        """The text of each inline CTE. A view may expand one dozens of times."""
        return {}

    def visit_cte(self, cte: sa.CTE, asfrom: bool = False, *more: Any, **kw: Any) -> str | None:
        if not (asfrom and isinstance(self.statement, _Inlined) and is_inline_cte(cte)):
            return super().visit_cte(cte, asfrom, *more, **kw)
        if cte.element not in self._expanded_ctes:
            self._expanded_ctes[cte.element] = self.process(cte.element, asfrom=True, literal_binds=True)
        return f"({self._expanded_ctes[cte.element]}) AS {self.preparer.quote(cte.name)}"


class _Inlined(ClauseElement):
    """A query whose inline CTEs are expanded wherever they are read."""

    inherit_cache = False

    def __init__(self, query: ClauseElement) -> None:
        self.query = query


@compiles(_Inlined)
def _compile_inlined(element: _Inlined, compiler: SQLCompiler, **kw: Any) -> str:
    return compiler.process(element.query, **kw)


class _Dialect(Dialect):
    statement_compiler = _Compiler
    # What the dialect would learn from a live connection.
    _backslash_escapes = False
    max_identifier_length = 255


DUCKDB = _Dialect(paramstyle="named")


def to_sql(statement: ClauseElement) -> str:
    """Return the statement as DuckDB's SQL, with its values written in as literals."""
    return str(statement.compile(dialect=DUCKDB, compile_kwargs={"literal_binds": True}))


class Command(ClauseElement):
    """A statement that SQLAlchemy has no class for, such as ATTACH or COPY.

    Each `{}` of the fixed template takes a part: an expression or query, an `identifier()`, or a value,
    which becomes a literal. So nothing that a user typed is ever read as SQL.
    """

    inherit_cache = False

    def __init__(self, template: str, *parts: object) -> None:
        self.template = template
        self.parts = [part if isinstance(part, ClauseElement) else sa.literal(part) for part in parts]

    @classmethod
    def join_parts(cls, separator: str, parts: Iterable[object]) -> Command:
        parts = list(parts)
        return cls(separator.join(["{}"] * len(parts)), *parts)


@compiles(Command)
def _compile_command(element: Command, compiler: SQLCompiler, **kw: Any) -> str:
    # A compiler of its own for each part keeps a query's WITH clause with that query.
    options = {"dialect": compiler.dialect, "compile_kwargs": {"literal_binds": True}}
    return element.template.format(*(part.compile(**options) for part in element.parts))  # type: ignore[arg-type]


def identifier(name: str) -> sa.ColumnClause[Any]:
    """Return `name` as an identifier, which is quoted if necessary."""
    return sa.column(name)


def create_table(table: str, query: ClauseElement, *, temporary: bool = False) -> Command:
    template = "CREATE OR REPLACE TEMP TABLE {} AS {}" if temporary else "CREATE OR REPLACE TABLE {} AS {}"
    return Command(template, identifier(table), query)


def create_view(view: str, query: ClauseElement) -> Command:
    """Expand the inline CTEs: the 1.0 storage format drops NOT MATERIALIZED, and a filter would stop at a CTE."""
    return Command("CREATE OR REPLACE VIEW {} AS {}", identifier(view), _Inlined(query))


def create_macro(macro: str, parameters: Mapping[str, object], query: ClauseElement) -> Command:
    """Create a table macro. A parameter whose default is `...` is required."""
    declarations = [
        identifier(key) if value is ... else Command("{} := {}", identifier(key), value)
        for key, value in parameters.items()
    ]
    return Command(
        "CREATE OR REPLACE MACRO {}({}) AS TABLE {}", identifier(macro), Command.join_parts(", ", declarations), query
    )


class DuckType(UserDefinedType[Any]):
    """A type, by the name that DuckDB reports."""

    cache_ok = True

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name

    def get_col_spec(self, **_: Any) -> str:
        return self.type_name


def copy_to_parquet(query: ClauseElement, path: Path) -> Command:
    return Command("COPY ({}) TO {} (FORMAT parquet)", query, str(path))


def insert_by_name(table: str, query: ClauseElement) -> Command:
    """Match columns by name. Those that `query` lacks get their defaults."""
    return Command("INSERT INTO {} BY NAME ({})", identifier(table), query)
