"""Parsers for option values: item lists, group limits, model settings and ages."""

from __future__ import annotations

import csv
import json
import re
from contextlib import suppress
from typing import Any

import cfsql
from cfsql import ConfigError

_RATED_ITEM = re.compile(r"(?P<item_id>.+)=(?P<rating>-?\d+(?:\.\d+)?)")
_FIND_TEXT_ITEM = """
SELECT item_id FROM (SELECT item_id FROM cf_ratings UNION ALL SELECT item_id FROM cf_items)
WHERE typeof(item_id) = 'VARCHAR' AND item_id::VARCHAR = ? LIMIT 1
"""
_SETTING_LITERALS = {"none": None, "null": None, "true": True, "false": False}
# Unlike a duration in the Python API, an age may be 0, may omit its unit, and may use "m" for minutes.
_AGE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?P<unit>[smhdw]?|(?:second|min|minute|hour|day|week)s?)")
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def split_commas(entries: list[str]) -> list[str]:
    """Split each entry at commas outside double quotes. Strip whitespace, and omit empty values."""
    values: list[str] = []
    for entry in entries:
        for row in csv.reader(entry.splitlines(), skipinitialspace=True):
            values += [cell.strip() for cell in row if cell.strip()]
    return values


def _is_literal_item_id(text: str, database: cfsql.Database | None) -> bool:
    """Return True if `text` contains list syntax, and is nevertheless the id of an item in `database`."""
    has_syntax = text != text.strip() or any(character in text for character in ',="')
    if not has_syntax or database is None:
        return False
    return len(database.sql(_FIND_TEXT_ITEM, [text])) > 0


def parse_item_ids(entries: list[str], database: cfsql.Database | None) -> list[str]:
    """Split entries such as `50,181` into ids. Do not split an entry that is one item of `database`."""
    item_ids = []
    for entry in entries:
        match = _RATED_ITEM.fullmatch(entry)
        if _is_literal_item_id(entry, database) or (match and _is_literal_item_id(match["item_id"], database)):
            item_ids.append(entry)
        else:
            item_ids += split_commas([entry])
    return item_ids


def parse_basket(entries: list[str], database: cfsql.Database) -> dict[str, Any]:
    """Parse entries such as `50=5,181` into a rating, or None, for each item id."""
    ratings: dict[str, float | None] = {}
    for entry in parse_item_ids(entries, database):
        match = _RATED_ITEM.fullmatch(entry)
        if match is None or _is_literal_item_id(entry, database):
            ratings[entry] = None
        else:
            ratings[match["item_id"]] = float(match["rating"])
    return ratings


def parse_group_limits(entries: list[str]) -> dict[str, int]:
    """Parse entries such as `family=1,brand=2` into the value of `max_per`."""
    limits = {}
    for entry in split_commas(entries):
        column, _, limit = entry.rpartition("=")
        column = column.strip()
        if not column or not limit.strip().isdecimal():
            raise ConfigError(f"{entry!r} is not a column with its cap. Write it like family=1.")
        limits[column] = int(limit)
    return limits


def parse_settings(assignments: list[str] | None, database: cfsql.Database | None = None) -> dict[str, Any]:
    """Parse the values of --set, such as `k=30`, into keyword arguments of `Model`."""
    settings = {}
    for assignment in assignments or []:
        name, separator, text = assignment.partition("=")
        if not separator:
            raise ConfigError(f"--set {assignment!r} has no value. Write it like k=30.")
        name = name.strip()
        settings[name] = _parse_setting_value(name, text.strip(), database)
    return settings


def _parse_setting_value(name: str, text: str, database: cfsql.Database | None) -> object:
    if text.lower() in _SETTING_LITERALS:
        return _SETTING_LITERALS[text.lower()]
    if name in ("allow", "exclude") and not text.startswith("["):
        return parse_item_ids([text], database)
    if name in ("exclude_seen_by", "match_on") and not text.startswith("["):
        return split_commas([text])
    if name == "max_per" and not text.startswith("{"):
        return parse_group_limits([text])
    if name in ("where", "boost"):  # SQL, even if it is also a number
        return text
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError):
        return float(text)
    return text


def parse_age(flag: str, text: str) -> float:
    """Return an age such as 26h in seconds. `flag` names the option in an error."""
    match = _AGE.fullmatch(text.strip().lower())
    if match is None:
        raise ConfigError(f"{flag} {text!r} is not an age. Write it like 90s, 30m, 26h, 7d or 2w.")
    unit_initial = match["unit"][:1]
    return float(match["number"]) * _SECONDS_PER_UNIT[unit_initial]
