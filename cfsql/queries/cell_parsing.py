"""SQL expressions that parse a source's cells. Each returns NULL for a cell that it cannot parse."""

from __future__ import annotations

import re

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import PURCHASE
from cfsql.dialects.duckdb import DuckType
from cfsql.expressions import ONE, Expr, is_one_of
from cfsql.ids import cast_id, to_text, trim_text

INTEGER_TYPES = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER")
_MISSING_MARKERS = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n", "-")
_DECIMAL_POINT_NUMBER = r"[-+]?(\d+|[1-9]\d{0,2}([,'\pZ]\d{3})+)(\.\d+)?"
_DECIMAL_COMMA_NUMBER = r"[-+]?(\d+|[1-9]\d{0,2}([.'\pZ]\d{3})+)(,\d+)?"
# The separator in 3,125 may be a decimal or a thousands separator. `format` takes the separator characters.
_AMBIGUOUS_NUMBER = r"[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}"
_ISO_TIMESTAMP = r"\d{4}-\d\d?-\d\d?([ T]\d\d?:\d\d(:\d\d(\.\d+)?)?)?"
AMBIGUOUS_TYPE = "AMBIGUOUS"


def is_numeric_type(type_: str) -> bool:
    return bool(re.fullmatch(r"U?\w*INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)", type_))


def is_missing(cell: Expr) -> Expr:
    """Return whether `cell` is empty or a missing-value marker. Do not use it for ids, where NA is valid."""
    return is_one_of(func.lower(func.coalesce(trim_text(cell), "")), *_MISSING_MARKERS)


def get_present_text(cell: Expr) -> Expr:
    """Return the trimmed text of `cell`, or NULL if it is missing."""
    return sa.case((~is_missing(cell), trim_text(cell)))


def parse_integer_id(cell: Expr, type_: str) -> Expr:
    """Return the id in `cell` if it is a plain integer, which is the common case and needs no cleaning."""
    return sa.cast(cell, sa.BigInteger) if type_ in INTEGER_TYPES else cast_id(cell, False)


def parse_number(cell: Expr, type_: str, decimal: str | None) -> Expr:
    """Parse `cell` as a DOUBLE. `decimal` is the decimal separator; with None, a number like 3,125 gives NULL."""
    if is_numeric_type(type_) or type_ == "BOOLEAN":
        return sa.cast(cell, sa.Double)
    text = func.replace(trim_text(cell), "\u2212", "-")
    with_point = sa.try_cast(func.regexp_replace(text, r"[,'\pZ]", "", "g"), sa.Double)
    with_comma = sa.try_cast(func.replace(func.regexp_replace(text, r"[.'\pZ]", "", "g"), ",", "."), sa.Double)
    by_decimal = {",": with_comma, ".": with_point, None: sa.null()}
    localized = sa.case(
        (func.regexp_full_match(text, _AMBIGUOUS_NUMBER.format(",")), by_decimal[decimal]),
        (func.regexp_full_match(text, _DECIMAL_COMMA_NUMBER), with_comma),
        (func.regexp_full_match(text, _DECIMAL_POINT_NUMBER), with_point),
    )
    direct = sa.try_cast(to_text(cell), sa.Double)
    return func.coalesce(localized, direct) if decimal == "," else func.coalesce(direct, localized)


def infer_column_type(cell: Expr, decimal: str | None) -> Expr:
    """Return an aggregate: the name of the type that represents every text `cell` without loss, or AMBIGUOUS_TYPE."""
    value = trim_text(cell)

    def all_satisfy(condition: Expr) -> Expr:
        return func.bool_and(sa.case((~is_missing(cell), condition)))

    def matches_pattern(pattern: str) -> Expr:
        return func.regexp_full_match(value, pattern)

    # Leading zeros, a plus or many digits indicate a code or a phone number, and spaces a list.
    is_code = matches_pattern(r"-?0\d.*|\+.*|-?\d{16}.*|\d+[eE]\d+|.*[eE]\+[1-9]\d|.*_.*|\d+( \d+)+")
    is_ambiguous = matches_pattern(_AMBIGUOUS_NUMBER.format(".,"))
    is_number = (func.isfinite(parse_number(cell, "VARCHAR", decimal)) | is_ambiguous).is_(True) & ~is_code
    # One value such as 2.5 shows that the column's points are decimal.
    has_decimal_points = func.bool_or(matches_pattern(r"-?\d+\.\d+") & ~is_ambiguous)
    is_ambiguous_column = func.bool_or(is_ambiguous & func.contains(value, ",")) | (
        func.bool_or(is_ambiguous) & ~has_decimal_points
    )
    is_time = sa.try_cast(value, sa.DateTime).is_not(None)
    return sa.case(
        (all_satisfy(cast_id(value, False).is_not(None)), "BIGINT"),
        (
            all_satisfy(is_number),
            "DOUBLE" if decimal else sa.case((is_ambiguous_column, AMBIGUOUS_TYPE), else_="DOUBLE"),
        ),
        (all_satisfy(matches_pattern("t|f|(?i:true|false|yes|no)")), "BOOLEAN"),
        (all_satisfy(matches_pattern(r"\d{4}-\d\d-\d\d") & is_time), "DATE"),
        (all_satisfy(matches_pattern(_ISO_TIMESTAMP) & is_time), "TIMESTAMP"),
        (all_satisfy(matches_pattern(r"\[[^\]\[{}]*\]") & _parse_list(value).is_not(None)), "VARCHAR[]"),
        else_="VARCHAR",
    )


def _parse_list(value: Expr) -> Expr:
    """Parse a list as JSON writes it, or else as Python or DuckDB prints it."""
    from_json = func.from_json(sa.try_cast(value, DuckType("JSON")), '["VARCHAR"]')
    return func.coalesce(from_json, sa.try_cast(value, DuckType("VARCHAR[]")))


def cast_cell(cell: Expr, type_: str, decimal: str | None) -> Expr:
    """Cast a text `cell` to the `type_` that `infer_column_type` returned."""
    if type_ in ("VARCHAR", AMBIGUOUS_TYPE):
        return func.nullif(trim_text(cell), "")
    if type_ == "VARCHAR[]":
        return sa.case((~is_missing(cell), _parse_list(trim_text(cell))))
    value = parse_number(cell, "VARCHAR", decimal) if type_ == "DOUBLE" else trim_text(cell)
    return sa.case((~is_missing(cell), sa.try_cast(value, DuckType(type_))))


def parse_quantity(cell: Expr, type_: str, decimal: str | None) -> Expr:
    """Parse `cell` as a number. A missing quantity is 1."""
    return func.coalesce(parse_number(cell, type_, decimal), sa.case((is_missing(cell), ONE)))


def parse_event_name(cell: Expr) -> Expr:
    """Return the event name in lower case. An empty `cell` is a purchase."""
    return func.coalesce(func.nullif(func.lower(trim_text(cell)), ""), PURCHASE)


def detect_decimal_separator(cell: Expr) -> Expr:
    """Return "," if `cell` has a comma, or "." if it is like 1.200, where the point could separate thousands."""
    ambiguous_point = sa.case((func.regexp_full_match(trim_text(cell), _AMBIGUOUS_NUMBER.format(".")), "."))
    return sa.case((func.contains(cell, ","), ","), (func.contains(cell, "."), ambiguous_point))
