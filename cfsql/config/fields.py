"""Dataclass fields for `Model`, each with its validator, its group and its preconditions."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeAlias, TypedDict, Unpack

from cfsql.errors import ConfigError
from cfsql.validation import is_scalar, to_python_scalar, validate_boolean, validate_choice, validate_number

# Takes a setting's name and value, and returns the normalized value or raises ConfigError.
Validator: TypeAlias = Callable[[str, Any], Any]
METADATA_KEY = "setting"


class Group(Enum):
    TUNABLE = "tunable"  # `auto=True` lets tuning choose it
    DATA = "data"  # selects or weighs the input rows, and is never tuned
    RULE = "rule"  # selects what a list contains, and is never tuned


@dataclass(frozen=True)
class Precondition:
    """A condition on the other settings, without which a setting has no effect."""

    description: str
    is_met: Callable[[Mapping[str, Any]], bool]


@dataclass(frozen=True)
class Setting:
    """A field's metadata. An error reports the first precondition in `requires` that is not met."""

    validate: Validator
    group: Group = Group.TUNABLE
    requires: tuple[Precondition, ...] = ()


class SettingOptions(TypedDict, total=False):
    group: Group
    requires: tuple[Precondition, ...]


def custom_field(validate: Validator, default: Any = None, **options: Unpack[SettingOptions]) -> Any:
    return field(default=default, metadata={METADATA_KEY: Setting(validate, **options)})


def boolean_field(default: bool = False, **options: Unpack[SettingOptions]) -> Any:
    return custom_field(validate_boolean, default, **options)


def enum_field(default: str, choices: Collection[str], **options: Unpack[SettingOptions]) -> Any:
    def validate_member(name: str, value: Any) -> Any:
        return validate_choice(name, to_python_scalar(value), choices)

    return custom_field(validate_member, default, **options)


def number_field(
    default: float | None,
    low: float,
    high: float = math.inf,
    *,
    integer: bool = False,
    keyword: str | None = None,
    **options: Unpack[SettingOptions],
) -> Any:
    """Declare a number from `low` to `high`. It also accepts `keyword`, and None if that is the default."""

    def validate_range(name: str, value: Any) -> Any:
        if value is None and default is None:
            return None
        if isinstance(value, str) and value == keyword:
            return value
        return validate_number(name, value, low, high, integer=integer)

    return custom_field(validate_range, default, **options)


def tuple_field(lengths: tuple[int, ...], low: float, high: float, **options: Unpack[SettingOptions]) -> Any:
    """Declare an optional tuple of numbers from `low` to `high`. The first of `lengths` is the usual one."""

    def validate_elements(name: str, value: Any) -> tuple[float, ...] | None:
        if value is None:
            return None
        if not is_scalar(value):
            value = tuple(value)
        if is_scalar(value) or len(value) not in lengths:
            raise ConfigError(f"{name}={value!r} is not allowed. Give {lengths[0]} numbers.")
        return tuple(validate_number(name, element, low, high, integer=False) for element in value)

    return custom_field(validate_elements, None, **options)
