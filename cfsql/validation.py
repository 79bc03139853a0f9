"""Validation and conversion of arguments, and formatting of values for error messages."""

from __future__ import annotations

import difflib
import math
import numbers
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

from cfsql.errors import ConfigError

MAX_FORMATTED_LENGTH = 200  # characters of a value in a message
MAX_CAP = 10**9
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
# A bare "m" is refused, because it could mean minutes or months.
_DURATION_PATTERN = r"(?P<amount>\d{1,9}(?:\.\d+)?) ?(?P<unit>[shdw]|(?:second|min|minute|hour|day|week)s?)"
_MAX_DURATION = timedelta(days=100 * 366)


class FrozenDict(dict[str, Any]):
    """A hashable dict, for fields of frozen dataclasses."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def validate_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    """Return `value` if it is one of `choices`."""
    if value not in list(choices):
        raise ConfigError(f"{name}={value!r} is not allowed. {suggest_choice(str(value), map(str, choices))}")
    return value


def validate_boolean(name: str, value: object) -> bool:
    value = to_python_scalar(value)
    if not isinstance(value, bool):
        raise ConfigError(f"{name}={value!r} is not a boolean. Use True or False.")
    return value


def validate_number(name: str, value: Any, low: float, high: float, *, integer: bool) -> Any:
    """Return `value` as a Python int or float, if it is finite and from `low` to `high`."""
    number_type = numbers.Integral if integer else numbers.Real
    number: Any = value if isinstance(value, number_type) and not isinstance(value, bool) else math.nan
    if abs(number) <= sys.float_info.max and low <= number <= high:
        return int(number) if integer else float(number)
    expected = "a whole number" if integer else "a number"
    if high < math.inf:
        expected += f" from {low:,} to {high:,}"
    elif low > -math.inf:
        expected += f" of at least {low}"
    raise ConfigError(f"{name}={format_value(value)} is not allowed. Use {expected}.")


def validate_caps(name: str, value: Any) -> FrozenDict | None:
    """Return a mapping of catalogue columns to positive integers in sorted order, or None if it is empty."""
    if value is None:
        return None
    if not (isinstance(value, Mapping) and all(isinstance(column, str) for column in value)):
        raise ConfigError(
            f"{name}={format_value(value)} does not name catalogue columns. Write it like {{'family': 1}}."
        )
    caps = {
        column: validate_number(f"{name}[{column!r}]", cap, 1, MAX_CAP, integer=True) for column, cap in value.items()
    }
    return FrozenDict(sorted(caps.items())) or None


def validate_column_names(name: str, value: Any) -> tuple[str, ...] | None:
    """Return the distinct names in one name or a collection of them, or None if there are none."""
    if value is None:
        return None
    columns = to_list(value)
    if isinstance(value, Mapping) or not all(isinstance(column, str) for column in columns):
        raise ConfigError(f"{name}={format_value(value)} does not name catalogue columns. Write it like ['title'].")
    return tuple(dict.fromkeys(columns)) or None


def validate_boost(name: str, value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ConfigError(f"{name}={format_value(value)} is not an expression. Give SQL such as '1 + margin'.")
    return value


def to_python_scalar(value: Any) -> Any:
    """Convert a NumPy or pandas scalar to the Python type. Return any other value unchanged."""
    if hasattr(value, "to_pydatetime") and not isinstance(value, Iterable):
        return value.to_pydatetime()
    if getattr(value, "ndim", None) == 0:
        return value.item()
    return value


def to_list(values: Any) -> list[Any]:
    """Convert a scalar, or any collection of scalars, to a list of Python values."""
    if hasattr(values, "columns"):  # a table iterates over its column names
        raise ConfigError(
            "A table was given where ids are needed. Pass one column, such as frame['item_id'], "
            "or for the items of each user, name the columns user_id and item_id."
        )
    if is_scalar(values):
        return [to_python_scalar(values)]
    return list(map(to_python_scalar, values))


def is_scalar(value: object) -> bool:
    return isinstance(value, str | bytes) or not isinstance(to_python_scalar(value), Iterable)


def format_settings(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def suggest_choice(text: str, choices: Iterable[str]) -> str:
    """Return the end of an error message: the choice that is closest to `text`, and then all choices."""
    choices = list(choices)
    if text.lower() in choices:
        text = text.lower()
    all_choices = f"Choose from: {', '.join(choices)}."
    matches = difflib.get_close_matches(text, choices, n=1)
    if matches:
        return f"Did you mean {matches[0]!r}? {all_choices}"
    return all_choices


def format_value(value: object) -> str:
    """Return a truncated repr of `value`, in which control characters are escaped."""
    if isinstance(value, int) and value.bit_length() > 600:  # repr refuses very long integers
        return f"{Decimal(value):.3e}"
    text = repr(value)
    if len(text) > MAX_FORMATTED_LENGTH:
        return f"{text[:MAX_FORMATTED_LENGTH]}..."
    return text


def parse_timestamp(name: str, value: object) -> datetime:
    """Convert a date, a datetime or its ISO text to a naive datetime in UTC. A value with no offset is UTC."""
    with suppress(ValueError):
        if isinstance(value, str | date) or type(value).__name__ == "datetime64":
            timestamp = datetime.fromisoformat(str(value).strip())
            if timestamp.tzinfo:
                return timestamp.astimezone(UTC).replace(tzinfo=None)
            return timestamp
    raise ConfigError(
        f"{name}={format_value(value)} is not a time. Give a datetime, or write it like '2024-01-31 09:30'."
    )


def parse_duration(name: str, value: object) -> timedelta:
    """Convert a timedelta, or text such as '30d', to a positive timedelta."""
    seconds = 0.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str) and (match := re.fullmatch(_DURATION_PATTERN, value.strip().lower())):
        seconds = float(match["amount"]) * _SECONDS_PER_UNIT[match["unit"][0]]
    if not 0 < seconds <= _MAX_DURATION.total_seconds():
        raise ConfigError(
            f"{name}={format_value(value)} is not a length of time up to 100 years. Write it like '12h', '30d' or '2w'."
        )
    return timedelta(seconds=seconds)
