"""`BuildRecord`, the JSON in `cf_models.built`, and the table `Fingerprint` that it is made of."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cfsql.schema import CORE_MACRO_SUFFIXES, MACRO_SUFFIXES

_FINGERPRINT_PATTERN = re.compile(r"(\d+) (\S+) (.*)", re.DOTALL)

# Values of `BuildRecord.events` for a model whose SQL reads cf_events, but which was built without any.
EVENTS_EMPTY = "none"  # the model needs orders, and the table was empty
EVENTS_ADDED = "new"  # the first events arrived after the build

# The fields of `BuildRecord` that describe its inputs, in the order in which a status lists them.
INPUT_NAMES = ("ratings", "events", "dismissed", "catalog", "words", "scale")


@dataclass(frozen=True)
class Fingerprint:
    """Differs after any change to a table. `column_types` is `name:TYPE` for each column, joined by spaces."""

    row_count: int
    checksum: str
    column_types: str

    def to_json(self) -> str:
        return f"{self.row_count} {self.checksum} {self.column_types}"

    @classmethod
    def from_json(cls, text: str | None) -> Fingerprint | None:
        """Return the fingerprint in `text`, or None if it is not one."""
        match = _FINGERPRINT_PATTERN.fullmatch(text or "")
        if match is None:
            return None
        row_count, checksum, column_types = match.groups()
        return cls(int(row_count), checksum, column_types)


@dataclass(frozen=True, kw_only=True)
class BuildRecord:
    """The settings, inputs and SQL of a model's last build. A key that an older release did not store is None."""

    # The arguments of `Model`, as the release that built the model stored them.
    settings: Mapping[str, Any]
    # None if the model's tables match no state of cf_ratings, which makes the next refresh rebuild them.
    ratings: Fingerprint | None = None
    # EVENTS_EMPTY or EVENTS_ADDED without a fingerprint, and None if the model's SQL does not read cf_events.
    events: Fingerprint | str | None = None
    # The row count and the checksum of the active dismissals, without the types of their ids.
    dismissed: tuple[str, ...] | None = None
    # Only the `column_types`, unless a rule reads the catalogue's rows.
    catalog: Fingerprint | str | None = None
    # None unless the neighbours depend on the catalogue's text.
    words: Fingerprint | None = None
    scale: tuple[float, float] | None = None
    # The hashes from `queries.digests`.
    neighbors_sql_hash: str | None = None
    lists_sql_hash: str | None = None
    macro_suffixes: tuple[str, ...] = MACRO_SUFFIXES

    @property
    def reads_events(self) -> bool:
        return bool(self.events)

    def list_changed_inputs(self, other: BuildRecord) -> list[str]:
        """Return the `INPUT_NAMES` in which `other` differs."""
        return [name for name in INPUT_NAMES if getattr(self, name) != getattr(other, name)]

    def to_json(self) -> dict[str, Any]:
        return {
            "model": dict(self.settings),
            "ratings": _encode_value(self.ratings),
            "events": _encode_value(self.events),
            "dismissed": _encode_value(self.dismissed),
            "catalog": _encode_value(self.catalog),
            "words": _encode_value(self.words),
            "scale": _encode_value(self.scale),
            "neighbors_sql": self.neighbors_sql_hash,
            "sql": self.lists_sql_hash,
            "macros": list(self.macro_suffixes),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> BuildRecord:
        events = stored.get("events")
        dismissed = stored.get("dismissed")
        catalog = stored.get("catalog")
        scale = stored.get("scale")
        return cls(
            settings=stored["model"],
            ratings=Fingerprint.from_json(stored.get("ratings")),
            events=Fingerprint.from_json(events) or events,
            dismissed=None if dismissed is None else tuple(dismissed),
            catalog=Fingerprint.from_json(catalog) or catalog,
            words=Fingerprint.from_json(stored.get("words")),
            scale=None if scale is None else tuple(scale),
            neighbors_sql_hash=stored.get("neighbors_sql"),
            lists_sql_hash=stored.get("sql"),
            macro_suffixes=tuple(stored.get("macros", CORE_MACRO_SUFFIXES)),
        )


def _encode_value(value: object) -> object:
    if isinstance(value, Fingerprint):
        return value.to_json()
    if isinstance(value, tuple):
        return list(value)
    return value
