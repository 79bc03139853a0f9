"""Compiling an expression for NumPy, as `duckdb.py` does for DuckDB, so that a reader needs no copy of a formula.

NULL is NaN. The arrays are one user's rows, so a window is all of them. Conditions are taken to be true or false.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import sqlalchemy as sa
from sqlalchemy.sql import elements, operators

# From each column's value, by "table.column", to the expression's.
Compiled: TypeAlias = Callable[[Mapping[str, Any]], Any]

_OPERATORS: dict[Any, Callable[..., Any]] = {
    **{function: function for function in (operator.add, operator.sub, operator.mul, operator.truediv)},
    operator.and_: np.logical_and,
    operators.is_not: lambda value, _null: ~np.isnan(value),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "power": np.power,
    "greatest": np.fmax,
    "least": np.fmin,
    "coalesce": lambda value, other: np.where(np.isnan(value), other, value),
    "nullif": lambda value, other: np.where(value == other, np.nan, value),
}


def to_numpy(expression: Any) -> Compiled:
    match expression:
        case elements.Label() | elements.Grouping():
            return to_numpy(expression.element)
        case elements.BindParameter() | elements.Null():
            value = np.float64(getattr(expression, "value", np.nan))
            return lambda _: value
        case elements.ColumnClause():
            return operator.itemgetter(f"{getattr(expression.table, 'name', '')}.{expression.name}")
        case elements.BinaryExpression():
            return _reduce_arguments(_OPERATORS[expression.operator], expression.left, expression.right)
        case elements.ExpressionClauseList():
            return _reduce_arguments(_OPERATORS[expression.operator], *expression.clauses)
        case elements.Over(element=sa.sql.functions.sum() as total):
            term = to_numpy(*total.clauses)
            return lambda columns: term(columns).sum()
        case sa.sql.functions.Function(name="sqrt"):
            argument = to_numpy(*expression.clauses)
            return lambda columns: np.sqrt(argument(columns))
        case elements.Case(whens=[(condition, value)]):
            test = to_numpy(condition)
            then = to_numpy(value)
            otherwise = to_numpy(expression.else_)
            return lambda columns: np.where(test(columns), then(columns), otherwise(columns))
    return _reduce_arguments(_FUNCTIONS[expression.name], *expression.clauses)


def _reduce_arguments(function: Callable[..., Any], *arguments: Any) -> Compiled:
    parts = list(map(to_numpy, arguments))
    return lambda columns: reduce(function, [part(columns) for part in parts])
