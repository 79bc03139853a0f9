"""The options of a load, and the limits on input. Importing this module loads neither pandas nor pyarrow."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, TypedDict

from cfsql.errors import ConfigError
from cfsql.validation import suggest_choice, validate_number

MAX_LINE_LENGTH = 1_000_000  # characters
MAX_COLUMNS = 20_000
MAX_CELLS = 50_000_000  # in the rectangle that a sheet spans
MAX_DOCUMENT_BYTES = 2**30  # of JSON, or of an unpacked workbook: both are read into memory
MAX_GZIP_RATIO = 200  # applies once the output exceeds GZIP_ALLOWANCE_BYTES
GZIP_ALLOWANCE_BYTES = 2**28

Kind: TypeAlias = Literal["ratings", "items", "pairs"]
# A column's name, or its position counted from 1.
ColumnKey: TypeAlias = str | int
ColumnKeys: TypeAlias = ColumnKey | list[str] | list[int] | list[ColumnKey] | tuple[ColumnKey, ...]
# False means that no column has the role, and None that the column is detected.
OptionalColumn: TypeAlias = ColumnKey | Literal[False] | None

HISTORY_ROLES = ("order", "quantity", "event", "status", "session")
ID_ROLES = ("user", "item", "order", "session")
ROLES: dict[Kind, tuple[str, ...]] = {
    "ratings": ("user", "item", "rating", "time", "clock", *HISTORY_ROLES),
    "items": ("item", "title"),
    "pairs": ("user", "item"),
}


class _ReadOptions(TypedDict, total=False):
    """The options that every load accepts. `LoadOptions` describes each option."""

    item: ColumnKey | None
    where: str | None
    header: bool | None
    separator: str | None
    encoding: str | None
    decimal: Literal[".", ","] | None
    sheet: str | int | None
    skip_bad_rows: bool | None


class PairOptions(_ReadOptions, total=False):
    """The keyword options of `dismiss`, and of `predict` for many pairs."""

    user: ColumnKey | None


class ItemOptions(_ReadOptions, total=False):
    """The keyword options of `load_items`."""

    title: OptionalColumn
    keep_columns: ColumnKeys | None
    day_first: bool | None


class RoleOptions(TypedDict, total=False):
    """The options that say what a table's columns mean, in a load, a deployment and a Spark build."""

    user: OptionalColumn
    item: ColumnKey | None
    rating: OptionalColumn
    time: OptionalColumn
    order: OptionalColumn
    session: OptionalColumn
    quantity: OptionalColumn
    event: OptionalColumn
    status: ColumnKeys | Literal[False] | None
    scale: tuple[float, float] | None
    unrated: float | None


class RatingOptions(_ReadOptions, RoleOptions, total=False):
    """The keyword options of `load_ratings`."""

    clock: OptionalColumn
    guest: str | int | Literal[False] | None
    baskets: bool | None
    grid: bool | None
    day_first: bool | None


class SourceOptions(RatingOptions, ItemOptions, total=False):
    """The keyword options of `set_source`: those of a load of its kind, and what to read at a URL."""

    table: str | None
    query: str | None


_OPTION_NAMES: dict[Kind, frozenset[str]] = {
    "ratings": RatingOptions.__optional_keys__,
    "items": ItemOptions.__optional_keys__,
    "pairs": PairOptions.__optional_keys__,
}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Validated options. None means that the value is detected."""

    user: ColumnKey | None = None  # False: guests' orders
    item: ColumnKey | None = None
    rating: ColumnKey | None = None  # False: purchases, whatever the columns
    time: ColumnKey | None = None  # False: no times
    clock: ColumnKey | None = None  # the time of day, beside a date; this and the next five accept False too
    order: ColumnKey | None = None
    session: ColumnKey | None = None
    quantity: ColumnKey | None = None
    event: ColumnKey | None = None
    status: Any = None  # one column or several; a tuple after validation
    title: ColumnKey | None = None  # False: no title
    keep_columns: Any = None  # columns of order lines to store in the catalogue regardless; a tuple after validation
    unrated: float | None = None  # the rating value that means "not rated"
    guest: str | int | None = None  # the user id that all guests share; False: there is none
    baskets: bool | None = None  # a basket of items on each row
    scale: tuple[float, float] | None = None
    where: str | None = None  # a SQL condition on the source's columns
    grid: bool = False  # a row per user and a column per item
    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None  # with ",", 3,125 is 3.125 and not 3125
    day_first: bool | None = None
    sheet: str | int | None = None
    skip_bad_rows: bool = False
    has_stored_sessions: bool = False  # no keyword: the store keeps sessions apart, so a session is never the user

    @classmethod
    def parse(cls, kind: Kind, options: Mapping[str, Any], only: Sequence[str] = ()) -> LoadOptions:
        """Validate the keyword `options` of a load of `kind`. If `only` is not empty, accept no other names."""
        field_names = [field.name for field in fields(cls)]
        allowed_names = [name for name in only or field_names if name in _OPTION_NAMES[kind]]
        values = {}
        for name, value in options.items():
            if value is None and name in field_names:
                continue
            if name not in allowed_names:
                suggestion = suggest_choice(name, allowed_names)
                raise ConfigError(f"{name!r} is not an option for reading {kind}. {suggestion}")
            values[name] = value
        return cls(**values)

    def __post_init__(self) -> None:
        if self.status is not False:
            self._normalize_column_list("status")
        self._normalize_column_list("keep_columns")
        if self.unrated is not None:
            unrated = validate_number("unrated", self.unrated, -math.inf, integer=False, high=math.inf)
            object.__setattr__(self, "unrated", unrated)
        for name in (*ID_ROLES, "rating", "time", "clock", "quantity", "event", "title", "sheet"):
            value = getattr(self, name)
            is_disabled = value is False and name not in ("item", "sheet")
            self._require_valid(name, is_disabled or type(value) in (str, int), "a name, or a position counted from 1")
        for name in ("grid", "baskets", "header", "day_first", "skip_bad_rows"):
            self._require_valid(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("where", "separator", "encoding"):
            value = getattr(self, name)
            self._require_valid(name, isinstance(value, str) and value != "", "a non-empty string")
        self._require_valid("separator", not set(self.separator or "") & set('"\r\n'), "no quote or line end")
        self._require_valid("guest", self.guest is False or type(self.guest) in (str, int), "a user id, or False")
        self._require_valid("decimal", self.decimal in (".", ","), "'.' or ','")
        self._normalize_scale()

    def _normalize_scale(self) -> None:
        if self.scale is None:
            return
        try:
            low, high = map(float, self.scale)
            is_valid = -math.inf < low < high < math.inf and not isinstance(self.scale, str)
        except (TypeError, ValueError):
            is_valid = False
        self._require_valid("scale", is_valid, "the lowest and the highest rating, such as (1, 5)")
        object.__setattr__(self, "scale", (low, high))

    def _normalize_column_list(self, name: str) -> None:
        value = getattr(self, name)
        if value is None:
            return
        keys = tuple(value) if isinstance(value, list | tuple) else (value,)
        is_valid = all(type(key) in (str, int) for key in keys)
        self._require_valid(name, is_valid, "a column's name or position, or a list of them")
        object.__setattr__(self, name, keys)

    def _require_valid(self, name: str, is_valid: bool, expected: str) -> None:
        value = getattr(self, name)
        if value is not None and not is_valid:
            raise ConfigError(f"{name}={value!r} is not valid. Give {expected}.")
