"""What an id is, wherever it comes from: a file, a frame, a call, a macro's argument or a Spark table.

An id is text, without the whitespace around it. A whole number is its digits, however it was typed:
196, 196.0, "196.0" and "196,00" are all "196".
A column of ids holds integers only if that alters none of them, as it would "007". Only a column that has both "2" and
"2.0" among ids that are not all numbers holds names, where text stays as it is.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Literal, TypeAlias
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import ConfigError
from cfsql.expressions import Expr, is_one_of
from cfsql.validation import is_scalar, to_list, to_python_scalar

Id: TypeAlias = int | str | UUID
Axis: TypeAlias = Literal["user", "item"]
AXES: tuple[Axis, ...] = ("user", "item")

# What a column of ids holds. Each type can represent the ones before it.
IdType: TypeAlias = Literal["integers", "text", "names"]
ID_TYPES: tuple[IdType, ...] = ("integers", "text", "names")

MAX_ID_LENGTH = 1_000  # characters
PADDING = " \t\r\n\xa0\u200b\ufeff"
# How databases and programming languages write a missing value. "NA" is not among them: it is a real code.
NULL_MARKERS = (
    "NULL",
    "null",
    "(null)",
    "[NULL]",
    "<null>",
    "\\N",
    "None",
    "NaN",
    "nan",
    "<NA>",
    "#N/A",
    "undefined",
    "(not set)",
)
_DIGITS = "0|-?[1-9][0-9]*"
# Text stops at two zeros, because "3.000" may be three thousand. A decimal number cannot be.
_INTEGER_TEXT = rf"^({_DIGITS})(?:[.,]00?)?$"
_INTEGER_DECIMAL = rf"^({_DIGITS})(?:[.]0+)?$"
# From these values on, a float cannot represent every integer.
_MIN_INEXACT_FLOAT = {"FLOAT": 2**24, "DOUBLE": 2**53}


def to_text(value: Expr) -> Expr:
    return sa.cast(value, sa.String)


def trim_text(value: Expr) -> Expr:
    return func.trim(to_text(value), PADDING)


def clean_id_text(cell: Expr) -> Expr:
    """Return a cell's text without padding, or NULL if it is blank or a null marker."""
    return sa.case((~is_one_of(trim_text(cell), "", *NULL_MARKERS), trim_text(cell)))


def cast_id(value: Expr, is_text: bool) -> Expr:
    """Cast an id to text or to an integer. The result is NULL where an integer would alter the id."""
    if is_text:
        return to_text(value)
    integer = sa.try_cast(to_text(value), sa.BigInteger)
    return sa.case((to_text(integer) == to_text(value), integer))


def parse_id_argument(value: Expr, id_type: IdType, source_list: Expr | None = None) -> Expr:
    """Convert a macro's argument of any SQL type to a stored id. If it is an element, `source_list` is its list."""
    sql_type = func.typeof(value if source_list is None else source_list)
    integer_pattern = sa.case((func.starts_with(sql_type, "DECIMAL"), _INTEGER_DECIMAL), else_=_INTEGER_TEXT)
    if id_type == "integers":
        return sa.try_cast(func.regexp_extract(trim_text(value), integer_pattern, 1), sa.BigInteger)
    normalized = func.regexp_replace(trim_text(value), integer_pattern, r"\1")
    if id_type == "names":
        return sa.case((func.starts_with(sql_type, "VARCHAR"), trim_text(value)), else_=normalized)
    return normalized


def parse_id_text(raw_text: Expr, id_type: IdType) -> Expr:
    """Convert a text column to stored ids."""
    if id_type == "names":
        return to_text(raw_text)
    normalized = to_text(_strip_decimal_zeros(raw_text))
    if id_type == "text":
        return normalized
    return func.coalesce(cast_id(raw_text, False), cast_id(normalized, False))


def _strip_decimal_zeros(raw_text: Expr) -> Expr:
    # LIKE is far cheaper than the regular expression, and rules out most values.
    return sa.case((raw_text.like("%0"), func.regexp_replace(raw_text, _INTEGER_TEXT, r"\1")), else_=raw_text)


def infer_id_type(raw_text: Expr) -> Expr:
    """Aggregate a column to its `IdType`. Beside "guest" alone, "2.0" is only the text of a float."""
    is_integer = func.regexp_matches(raw_text, _INTEGER_TEXT)
    suffix_length = sa.case((is_integer, func.length(raw_text) - func.length(_strip_decimal_zeros(raw_text))))
    return sa.case(
        (func.bool_or(~is_integer) & (func.min(suffix_length) < func.max(suffix_length)), "names"),
        (func.count(raw_text) > func.count(parse_id_text(raw_text, "integers")), "text"),
        else_="integers",
    )


def extract_cell_id(cell: Expr, type_: str) -> Expr:
    """Return the id text in a cell of the DuckDB type `type_`, or NULL if it is blank. See `parse_id_text`."""
    if type_ in _MIN_INEXACT_FLOAT or type_.startswith("DECIMAL"):
        integer = sa.try_cast(cell, sa.BigInteger)
        digits = func.regexp_replace(to_text(cell), _INTEGER_DECIMAL, r"\1")
        return sa.case((integer == cell, to_text(integer)), (~func.isnan(cell), digits))
    return clean_id_text(cell)


def is_invalid_id(raw_text: Expr, cell: Expr, type_: str) -> Expr:
    """Return whether an id is too long, spans lines, or has been rounded as in 9.78E+12."""
    if type_ in _MIN_INEXACT_FLOAT:
        return func.abs(cell) >= _MIN_INEXACT_FLOAT[type_]
    is_malformed = func.regexp_matches(raw_text, r"^-?\d(?:[.,]\d+)?[Ee]\+\d+$|[\n\x00]")
    return sa.or_(func.length(raw_text) > MAX_ID_LENGTH, is_malformed)


def hash_user_id(user: Expr) -> Expr:
    """Return what `cf_forgotten` stores instead of an id."""
    return func.sha256(to_text(user))


def format_id(value: object) -> str:
    """Return the text that `extract_cell_id` would give for a Python value."""
    value = to_python_scalar(value)
    if isinstance(value, bytes):  # escaped as DuckDB does
        return re.sub(r"""[^ -~]|['"\\]""", lambda match: f"\\x{ord(match[0]):02X}", value.decode("latin-1"))
    if isinstance(value, float) and value.is_integer() and abs(value) < _MIN_INEXACT_FLOAT["DOUBLE"]:
        value = int(value)
    if not _is_id(value):
        raise ConfigError(f"{value!r} is not an id. Use an integer or text.")
    if isinstance(value, Decimal) and (match := re.fullmatch(_INTEGER_DECIMAL, str(value))):
        return match[1]
    return str(value).strip(PADDING)


def _is_id(value: object) -> bool:
    """Return whether `value` is an integer, or a scalar whose class defines its own text, such as a UUID."""
    if isinstance(value, bool | float) or type(value).__name__ in ("NAType", "NaTType"):
        return False
    if isinstance(value, int | str):
        return True
    defines_str = any("__str__" in vars(base) for base in type(value).__mro__ if base is not object)
    return defines_str and is_scalar(value)


def format_ids(values: object) -> list[str]:
    return list(map(format_id, to_list(values)))


def format_item_ids(option: str, values: object) -> list[str]:
    """Return the ids of `allow` or `exclude`. A dict is refused, because it would be read as a list of its keys."""
    if isinstance(values, Mapping):
        raise ConfigError(f"{option} takes a list of items here, not a dict. Only a call has {option} for each user.")
    return format_ids(values)


def parse_ids(raw_texts: Iterable[str], id_type: IdType) -> list[Id]:
    """Apply `parse_id_text` in Python. Ids that an integer column cannot store are left out."""
    if id_type == "names":
        return list(raw_texts)
    texts = [re.sub(_INTEGER_TEXT, r"\1", raw_text) for raw_text in raw_texts]
    if id_type == "text":
        return list(texts)
    integers = [int(text) for text in texts if len(text) <= 20 and re.fullmatch(_DIGITS, text)]
    return [integer for integer in integers if -(2**63) <= integer < 2**63]
