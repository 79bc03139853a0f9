"""Escaping CSV text that a spreadsheet would evaluate as a formula."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet evaluates a cell that starts like this, unless it is a plain number. DuckDB and Python use both.
_FORMULA_PATTERN = r"^(?:[\t\r]|[ \t\r\n]*[=+@-])"
_NUMBER_PATTERN = r"[-+]?[0-9]+(?:\.[0-9]+)?"
# Where the separator is a semicolon or a tab, a cell also starts after one of those or a line end, even within quotes.
_INNER_FORMULA_PATTERN = r"([;\t\r\n])([ \"]*(?:[=@]|[-+][0-9.]*[^0-9.;\t\r\n]))"
_ESCAPE_PATTERN = r"(^|[;\t\r\n])'([-+=@ \t\r\n\"])"


def escape_formula(value: Any) -> Any:
    """Insert an apostrophe before each formula in a string. Return any other `value` unchanged."""
    if not isinstance(value, str):
        return value
    if re.match(_FORMULA_PATTERN, value) and not re.fullmatch(_NUMBER_PATTERN, value):
        value = f"'{value}"
    return re.sub(_INNER_FORMULA_PATTERN, r"\1'\2", value)


def escape_formula_column(column: Expr) -> Expr:
    """Return the SQL equivalent of `escape_formula`."""
    text = sa.cast(column, sa.String)
    is_formula = func.regexp_matches(text, _FORMULA_PATTERN) & ~func.regexp_full_match(text, _NUMBER_PATTERN)
    prefixed = sa.case((is_formula, func.concat("'", text)), else_=text)
    return func.regexp_replace(prefixed, _INNER_FORMULA_PATTERN, r"\1'\2", "g")


def unescape_formula_column(column: Expr) -> Expr:
    """Remove the apostrophes that `escape_formula_column` inserts."""
    return func.regexp_replace(column, _ESCAPE_PATTERN, r"\1\2", "g")


def csv_text(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV, in which text that a spreadsheet would run as a formula starts with an apostrophe."""
    escaped = frame.rename(columns=escape_formula)
    for index, (_, column) in enumerate(frame.items()):  # by index, because names may repeat
        if column.dtype.kind == "O":
            escaped.isetitem(index, column.astype(object).map(escape_formula).array)
    # A bare carriage return needs quotes too, and pandas quotes only the characters of its line terminator.
    segments = escaped.to_csv(index=False, lineterminator="\r\n").split('"')
    segments[::2] = [unquoted.replace("\r\n", "\n") for unquoted in segments[::2]]
    return '"'.join(segments)
