"""SQL expressions, for DuckDB and Spark, that parse cells as UTC timestamps. Each returns NULL for invalid input.

`parse_simple_timestamp` handles the cheap formats. What it leaves (`get_unparsed_text`) goes through `split_timestamp`
and `assemble_timestamp`, after `detect_date_order` has shown whether the day comes first. Last, `detect_time_unit`
finds the unit of a column of small numbers.
"""

from __future__ import annotations

from datetime import datetime, timedelta

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import ZERO, Expr
from cfsql.ids import to_text
from cfsql.queries.cell_parsing import get_present_text, is_numeric_type
from cfsql.queries.timestamps import DAY

_DAY_AND_MONTH = r"^(\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d{4}|\d\d)\b"
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "|".join([r"\d\d?", *_MONTHS, *(month[:3] for month in _MONTHS), "sept"])
_CLOCK = r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([ap])m)?"
_FIELDS = rf"^(\d{{4}}|\d\d) ({_MONTH}) (\d\d?)(?: +{_CLOCK})? *(?:z|utc|gmt|([-+]\d\d):?(\d\d)?)?$"
_FIELD_NAMES = ("year", "month", "day", "hour", "minute", "second", "meridiem", "offset_hours", "offset_minutes")
_EPOCH = datetime(1970, 1, 1)
_SPREADSHEET_EPOCH_DAY = 25_569  # a spreadsheet's day number for 1970-01-01


def is_temporal_type(type_: str) -> bool:
    return type_.startswith(("TIMESTAMP", "DATE"))


def _from_micros(count: Expr) -> Expr:
    return func.make_timestamp(sa.try_cast(func.round(count), sa.BigInteger))


def parse_simple_timestamp(cell: Expr, type_: str) -> Expr:
    """Parse a `cell` with a temporal type, a Unix time, digits such as 20240131, or plain ISO 8601."""
    if is_temporal_type(type_):
        return func.make_timestamp(func.epoch_us(cell))
    count = sa.try_cast(cell if is_numeric_type(type_) else to_text(cell), sa.Double)
    magnitude = func.abs(count)
    # Seconds stay below 1e11 until the year 5138, so the magnitude determines the unit.
    micros = count * sa.case((magnitude < 1e11, 1e6), (magnitude < 1e14, 1e3), (magnitude < 1e17, 1.0), else_=1e-3)
    unix_time = sa.case((magnitude < 1e19, _from_micros(micros)))
    digits = func.rpad(to_text(sa.try_cast(func.floor(count), sa.BigInteger)), 14, "0")
    compact_time = sa.try_cast(func.regexp_replace(digits, "(....)" + "(..)" * 5, r"\1-\2-\3 \4:\5:\6"), sa.DateTime)
    numeric_time = sa.case(
        (count.between(19000101, 21001231), func.coalesce(compact_time, unix_time)),
        (count.between(19000101e6, 21001232e6), compact_time),
        else_=unix_time,
    )
    if is_numeric_type(type_):
        return numeric_time
    # A cast would silently drop a trailing PM or CET, so it is applied only to these ISO formats.
    iso_formats = ("____-__-__ __:__:__", "____-__-__T__:__:__", "____-__-__T__:__:__Z", "____-__-__")
    is_iso = sa.or_(*map(to_text(cell).like, iso_formats))
    return sa.case((count.is_not(None), numeric_time), (is_iso, sa.try_cast(to_text(cell), sa.DateTime)))


def get_unparsed_text(cell: Expr, time: Expr) -> Expr:
    """Return the text of `cell` if it is not missing and its parsed `time` is NULL."""
    return sa.case((time.is_(None), get_present_text(cell)))


def detect_date_order(text: Expr) -> Expr:
    """Return what comes first in a date such as 01/02/2024: 'day', 'month' or 'either'. NULL means no evidence."""
    first_number = sa.try_cast(func.regexp_extract(text, _DAY_AND_MONTH, 1), sa.Integer)
    separator = func.regexp_extract(text, _DAY_AND_MONTH, 2)
    second_number = sa.try_cast(func.regexp_extract(text, _DAY_AND_MONTH, 3), sa.Integer)
    return sa.case(
        (second_number > 12, "month"),
        ((first_number > 12) | (separator == "."), "day"),  # no locale writes the month first with dots
        (first_number != second_number, "either"),
    )


def split_timestamp(text: Expr, day_first: bool) -> Expr:
    """Rewrite `text` as year|month|day|hour|minute|second|a or p|offset hours|offset minutes."""
    value = func.regexp_replace(func.lower(text), r"[,|\pZ]+", " ", "g")
    for pattern, replacement in (
        (r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]* ", ""),
        (_DAY_AND_MONTH, r"\4 \3 \1" if day_first else r"\4 \1 \3"),
        (r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)t?", r"\1 \2 \3 "),
        (r"^(\d\d?)[-/ ]([a-z]+)[-/ ](\d{4}|\d\d)\b", r"\3 \2 \1"),
        (r"^([a-z]+) (\d\d?) (\d{4})\b", r"\3 \1 \2"),
        (_FIELDS, "|".join(f"\\{group}" for group in range(1, len(_FIELD_NAMES) + 1))),
    ):
        value = func.regexp_replace(value, pattern, replacement)
    return value


def assemble_timestamp(joined_fields: Expr) -> Expr:
    """Build a timestamp from the result of `split_timestamp`. A time with no offset is taken as UTC."""
    fields = {name: func.split_part(joined_fields, "|", position) for position, name in enumerate(_FIELD_NAMES, 1)}

    def get_number(name: str) -> Expr:
        return func.coalesce(sa.try_cast(fields[name], sa.Double), ZERO)

    year = fields["year"]
    century = sa.case((func.length(year) == 4, ""), (year >= "69", "19"), else_="20")
    month_numbers = {name[:3]: str(number) for number, name in enumerate(_MONTHS, 1)}
    month = sa.case(month_numbers, value=func.substr(fields["month"], 1, 3), else_=fields["month"])
    midnight = sa.try_cast(func.concat(century, year, "-", month, "-", fields["day"]), sa.DateTime)
    hours = get_number("hour") + sa.case(
        ((fields["meridiem"] == "p") & (get_number("hour") < 12), 12),
        ((fields["meridiem"] == "a") & (fields["hour"] == "12"), -12),
        else_=0,
    )
    offset_sign = sa.case((func.substr(fields["offset_hours"], 1, 1) == "-", -1), else_=1)
    offset_minutes = get_number("offset_hours") * 60 + get_number("offset_minutes") * offset_sign
    seconds = (hours * 60 + get_number("minute") - offset_minutes) * 60 + get_number("second")
    micros = func.epoch_us(midnight) + sa.cast(func.round(seconds * 1e6), sa.BigInteger)
    return sa.case((fields["day"] != "", func.make_timestamp(micros)))


def parse_local_timestamp(text: Expr, day_first: bool) -> Expr:
    """Parse `text` in one expression. For many rows, storing the result of `split_timestamp` first is faster."""
    return assemble_timestamp(split_timestamp(text, day_first))


def detect_time_unit(time: Expr) -> Expr:
    """Return an aggregate: 'years' or a spreadsheet's 'days' if, as Unix times, all values are within hours of 1970."""

    def all_between(low: int, high: int) -> Expr:
        return func.bool_and(time.between(_EPOCH + timedelta(seconds=low), _EPOCH + timedelta(seconds=high)))

    return sa.case((all_between(1900, 2100), "years"), (all_between(25_000, 60_000), "days"))


def convert_time_unit(time: Expr, unit: str | None) -> Expr:
    """Reinterpret `time`, which was parsed as Unix seconds, in the `unit` that `detect_time_unit` returned."""
    if not unit:
        return time
    number = func.epoch_us(time) / 1e6
    if unit == "years":
        return sa.try_cast(to_text(sa.cast(number, sa.BigInteger)).concat("-01-01"), sa.DateTime)
    return _from_micros(func.round((number - _SPREADSHEET_EPOCH_DAY) * 86_400) * 1e6)


def is_date_text(text: Expr) -> Expr:
    """Return whether `text` may be a date with a four-digit year, as opposed to a version or a size."""
    has_three_fields = func.regexp_matches(text, r"^(\w+,? )?\w+[-/., ]+\w+[-/., ]+\w+")
    has_year = func.regexp_matches(text, r"\b(1[89]|20)\d\d\b")
    return has_three_fields & has_year


def parse_time_of_day(cell: Expr) -> Expr:
    """Return the microseconds since midnight of a cell such as 09:58:11 or 2:30 PM, or NULL."""
    on_first_day = sa.literal("1970-01-01 ").concat(get_present_text(cell))
    return func.epoch_us(parse_local_timestamp(on_first_day, day_first=False))


def add_time_of_day(date: Expr, micros: Expr) -> Expr:
    """Return `date` at that time of day. A date that has a time of day already is unchanged."""
    is_midnight = func.epoch_us(date) % DAY == 0
    return sa.case((is_midnight, func.make_timestamp(func.epoch_us(date) + func.coalesce(micros, 0))), else_=date)
