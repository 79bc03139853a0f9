"""SQL expressions that formulas and query builders share."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

Expr: TypeAlias = sa.ColumnElement[Any]
Query: TypeAlias = "sa.Select[*tuple[Any, ...]]"

# Given an id column, the condition that selects some ids. Builders apply it to each table they scan,
# because DuckDB pushes only `id = constant` down through a window by itself.
IdPredicate: TypeAlias = Callable[[Expr], Expr]

# Sort keys are rounded, because parallel sums differ in their last bits.
DECIMALS = 9
# A difference this small, relative to the numbers it came from, is rounding error.
RELATIVE_EPSILON = 1e-12

# The smallest value that does not round to 0.
MIN_NONZERO = 0.5 * 10**-DECIMALS

ZERO = sa.literal(0.0)
ONE = sa.literal(1.0)


def inline_cte(query: sa.SelectBase, name: str) -> sa.CTE:
    """Return a CTE that DuckDB must inline, so that a filter on a view reaches the tables below it."""
    return query.cte(name).prefix_with("NOT MATERIALIZED", dialect="duckdb")


def materialized_cte(query: sa.SelectBase, name: str) -> sa.CTE:
    """Return a CTE that DuckDB computes once, however often it is read."""
    return query.cte(name).prefix_with("MATERIALIZED", dialect="duckdb")


def is_inline_cte(cte: sa.CTE) -> bool:
    return any(str(prefix) == "NOT MATERIALIZED" for prefix, _ in cte._prefixes)


def is_materialized_cte(cte: sa.CTE) -> bool:
    return bool(cte._prefixes) and not is_inline_cte(cte)


def in_subquery(relation: sa.FromClause, column: str) -> IdPredicate:
    """Return a predicate for the ids in `column` of `relation`."""
    return lambda id_column: id_column.in_(sa.select(relation.c[column]))


def filter_by_id(query: Query, column: str, predicate: IdPredicate | None) -> Query:
    """Select the rows whose `column` satisfies `predicate`, in a scope where all columns are renamed.

    DuckDB substitutes a macro's argument into its body. So in `cf_top_similar(item_id)`, any column item_id in scope
    would shadow the caller's.
    """
    if predicate is None:
        return query
    columns = query.selected_columns.items()
    renamed = query.with_only_columns(*(value.label(f"cf_{name}") for name, value in columns)).subquery("renamed")
    filtered = sa.select(renamed).where(predicate(renamed.c[f"cf_{column}"])).subquery("filtered")
    return sa.select(*(filtered.c[f"cf_{name}"].label(name) for name, _ in columns))


def select_constant(value: Expr, name: str) -> Query:
    """Select `value` as the column `name`, in a scope where that name cannot shadow a macro's argument."""
    argument = sa.select(value.label("cf_value")).subquery("argument")
    return sa.select(argument.c.cf_value.label(name))


def select_labeled(columns: Mapping[str, Expr]) -> Query:
    return sa.select(*(value.label(name) for name, value in columns.items()))


def get_columns_except(relation: sa.FromClause, *names: str) -> list[Expr]:
    return [column for name, column in relation.c.items() if name not in names]


def order_by_names(query: Query, *names: str) -> Query:
    return query.order_by(*(query.selected_columns[name] for name in names))


def join_referenced(value: Expr, source: sa.FromClause, joins: Mapping[sa.FromClause, Expr]) -> sa.FromClause:
    """Join `source` to those relations in `joins` that `value` references, each on its condition."""
    referenced = sa.select(value).columns_clause_froms
    for relation, condition in joins.items():
        if relation in referenced:
            source = source.join(relation, condition)
    return source


def is_same_pair(left: sa.FromClause, right: sa.FromClause) -> Expr:
    return (left.c.user_id == right.c.user_id) & (left.c.item_id == right.c.item_id)


def round_sort_key(value: Expr) -> Expr:
    return sa.func.round(value, DECIMALS)


def safe_divide(numerator: Expr, denominator: Expr) -> Expr:
    """Return NULL where `denominator` is zero. DuckDB would give NaN there, and Spark an error."""
    return numerator / sa.func.nullif(denominator, 0)


def zero_if_negligible(difference: Expr, magnitude: Expr) -> Expr:
    """Return `difference`, or exactly 0 where it is the rounding error of operands of that `magnitude`."""
    return sa.case((sa.func.abs(difference) > RELATIVE_EPSILON * magnitude, difference), else_=ZERO)


def row_number(*order_by: Any, partition_by: list[Expr] | None = None) -> Expr:
    return sa.func.row_number().over(partition_by=partition_by, order_by=order_by)


def select_id_indices(name: str, *columns: Expr) -> Query:
    """Select the distinct ids in `columns` as `name`, each with its zero-based `position` in sorted order."""
    all_ids = sa.union_all(*(sa.select(column.label("id")) for column in columns)).subquery()
    position = sa.cast(row_number(all_ids.c.id) - 1, sa.Integer).label("position")
    return sa.select(all_ids.c.id.label(name), position).where(all_ids.c.id.is_not(None)).group_by(all_ids.c.id)


class top_k_values(FunctionElement[Any]):
    """Aggregate `top_k_values(value, k, *keys)`: a list of the values in the k rows that sort first."""

    inherit_cache = True


class list_sum(FunctionElement[Any]):
    """The sum of a list of numbers."""

    inherit_cache = True


class is_one_of(FunctionElement[bool]):
    """`is_one_of(value, *texts)`: whether `value` is among these constant texts."""

    type = sa.Boolean()
    inherit_cache = False  # the texts become part of a pattern


@compiles(is_one_of)
def _compile_as_in_list(element: is_one_of, compiler: SQLCompiler, **kw: Any) -> str:
    value, *texts = element.clauses
    return f"({compiler.process(value.in_(texts), **kw)})"


@compiles(is_one_of, "duckdb")
def _compile_as_pattern(element: is_one_of, compiler: SQLCompiler, **kw: Any) -> str:
    """DuckDB 1.5 runs a long IN list as a join, which loses the order of a file's rows."""
    value, *texts = element.clauses
    pattern = "|".join(re.escape(text.value) for text in texts)
    return compiler.process(sa.func.regexp_full_match(value, pattern), **kw)


@compiles(top_k_values)
def _compile_top_k_values(element: top_k_values, compiler: SQLCompiler, **kw: Any) -> str:
    value, k, *keys = element.clauses
    sort_key = sa.func.row(*keys) if len(keys) > 1 else keys[0]
    return compiler.process(sa.func.min_by(value, sort_key, k), **kw)


@compiles(list_sum)
def _compile_list_sum(element: list_sum, compiler: SQLCompiler, **kw: Any) -> str:
    return compiler.process(sa.func.list_sum(*element.clauses), **kw)


def references_table(expression: Expr, table_name: str) -> bool:
    """Return whether `expression` reads a column of the table `table_name`, even in a subquery."""
    for element in sa.sql.visitors.iterate(expression):
        if isinstance(element, sa.ColumnClause) and getattr(element.table, "name", None) == table_name:
            return True
    return False
