"""The column roles that are saved with a source, so that every refresh reads it in the same way."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from cfsql.config.event_types import NO_SALE_STATUSES, PURCHASE, find_event_type
from cfsql.errors import DataError
from cfsql.ingest import columns, roles
from cfsql.ingest.column_sample import ColumnSample, matches_status
from cfsql.ingest.options import ROLES, Kind, LoadOptions

_ADVICE = "If the change is intended, save the source again."


class SavedColumns(TypedDict):
    """The column name for each role, and every column name, of one table. The files of a glob may have several.

    `guest` is the detected id that all guests share, or None if there was none. It is absent if detection did not
    apply, and in a source that an earlier version saved.
    """

    roles: dict[str, str]
    names: list[str]
    guest: NotRequired[str | None]


def get_saved_guest_ids(saved: Sequence[SavedColumns], user_name: str) -> list[str] | None:
    """Return the guest ids that are saved for the user column `user_name`, or None if no detection result is saved."""
    guest_ids = [
        entry["guest"]
        for entry in saved
        if "guest" in entry and entry["roles"].get("user", "").lower() == user_name.lower()
    ]
    if not guest_ids:
        return None
    return sorted({guest_id for guest_id in guest_ids if guest_id is not None})


def pin_roles(sample: ColumnSample, kind: Kind, options: LoadOptions, saved: Sequence[SavedColumns]) -> LoadOptions:
    """Return `options` with the saved column for each role, or raise if the table no longer fits them."""
    table = sample.table
    names = {name.lower() for name in table.names}

    def get_missing_roles(candidate: SavedColumns) -> dict[str, str]:
        # A catalogue may lose its title like any other column.
        required = {role: name for role, name in candidate["roles"].items() if role != "title"}
        return {role: name for role, name in required.items() if name.lower() not in names}

    best = min(saved, key=lambda candidate: (len(get_missing_roles(candidate)), -len(candidate["roles"])))
    if missing := get_missing_roles(best):
        role, name = next(iter(missing.items()))
        raise DataError(
            f"{table.label} no longer has the column {name!r}, which was saved as its {roles.get_base_role(role)} "
            f"column, so nothing was changed. Its columns are {columns.format_names(table.names)}. {_ADVICE}"
        )
    pinned: dict[str, Any] = dict(roles.to_options(best["roles"]))
    if kind == "ratings":
        _refuse_new_event_columns(sample, options, best)
        pinned = dict.fromkeys(ROLES[kind], False) | pinned
    # An explicit option has priority: it may be a position, which distinguishes columns with the same name.
    defaults = {role: name for role, name in pinned.items() if getattr(options, role) is None}
    return dataclasses.replace(options, **defaults)


def _refuse_new_event_columns(sample: ColumnSample, options: LoadOptions, saved: SavedColumns) -> None:
    """Raise for a new column that marks lines as views, refunds or failed orders, which would count as purchases."""
    known_names = {name.lower() for name in saved["names"]}
    is_order_data = bool(saved["roles"].keys() & {"order", "quantity"})
    if "rating" in saved["roles"] and "order" not in saved["roles"]:
        return
    for index, name in enumerate(sample.table.names):
        if name.lower() in known_names:
            continue
        values = set(sample.get_values(index))
        is_event = columns.is_named(name, "event") or roles.has_events(sample, index, is_order_data)
        is_status = columns.is_named(name, "status") or sample.has_statuses(index)
        if is_event and options.event is None and "event" not in saved["roles"]:
            has_other_lines = any(find_event_type(value.lower()) != PURCHASE for value in values)
        elif is_status and options.status is None:
            has_other_lines = any(matches_status(value, NO_SALE_STATUSES) for value in values)
        else:
            continue
        if has_other_lines or sample.is_truncated:
            raise DataError(
                f"{sample.table.label} has a new column {name!r}, which may mark lines that are not purchases, so "
                f"nothing was changed. {_ADVICE}"
            )
