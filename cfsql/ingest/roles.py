"""Assign columns to roles: by the options, then by name, then by position or by sampled values."""

from __future__ import annotations

import re
from collections.abc import Mapping

from cfsql.config.event_types import ORDER_CANCELLING_TYPES, PURCHASE, RETURNED_STATUSES
from cfsql.errors import DataError
from cfsql.ingest import columns
from cfsql.ingest.column_sample import NUMERIC_DATE, ColumnSample, matches_status
from cfsql.ingest.options import HISTORY_ROLES, ROLES, Kind, LoadOptions
from cfsql.ingest.table import SourceTable
from cfsql.validation import format_value

# Dates with these names belong to a person or a product, and are never taken for the time of a line.
_ATTRIBUTE_DATES = "birth|dob|release|publish|expir|signup|regist|join|since|due|launch"
# Numbers could be ids or amounts, so they are dates only under a name such as these.
_NUMERIC_DATE_NAMES = "^date|(?<!up)(?<!candi)date$|datum|fecha|timestamp|datetime|(?<!life)time$"
_TIME_OF_DAY_NAMES = "time|hour|clock|zeit|heure|hora"
_TIME = re.compile(r"\d{8,19}(\.\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}.*|.*[A-Za-z]{3}.*\b(19|20)\d\d\b.*")
# A column of 0 and 1 with such a name is explicit positive or negative feedback.
_LABEL_NAMES = "(is|has|was)?(liked?|clicked|purchased|bought|converted|recommended|(thumbs|voted)up)"
# Fewer repeats of an id do not show that a column is constant for it.
MIN_REPEATS = 20


def choose_roles(
    table: SourceTable, kind: Kind, options: LoadOptions, sample: ColumnSample | None = None, item_name: str = ""
) -> dict[str, int]:
    """Return the column index for each role that has one. Further status columns are `status2`, `status3` and so on.

    Without a `sample`, only names count. `item_name` is the name of the item column of the loaded ratings.
    """
    chooser = _RoleChooser(table, kind, options, sample)
    if table.has_header:
        chooser.choose_by_name(item_name)
    if sample is not None and not table.has_header:
        chooser.choose_by_position(sample)
    if sample is not None and kind == "ratings":
        chooser.choose_by_values(sample)
    if table.has_header:
        chooser.choose_session()
    chooser.require_ids()
    ordered_roles = sorted(chooser.roles, key=lambda role: ROLES[kind].index(get_base_role(role)))
    return {role: chooser.roles[role] for role in ordered_roles}


def get_base_role(role: str) -> str:
    """Return `role` without its number: "status" for "status2"."""
    return role.rstrip("0123456789")


def to_options(column_names: Mapping[str, str]) -> dict[str, str | list[str]]:
    """Return the load options that select these columns, which are keyed by role as in a report."""
    options: dict[str, str | list[str]] = {
        role: name for role, name in column_names.items() if role in ROLES["ratings"]
    }
    status_names = [name for role, name in column_names.items() if get_base_role(role) == "status"]
    if status_names:
        options["status"] = status_names
    return options


def has_events(sample: ColumnSample, index: int, is_order_data: bool) -> bool:
    """Return whether a column's values are event names. Among order lines, some must be purchases."""
    kinds = sample.get_event_kinds(index)
    if is_order_data:
        return PURCHASE in kinds and not sample.has_statuses(index)
    # "Bag" is also a category, and "returned" a status.
    return bool(kinds - {"cart", *ORDER_CANCELLING_TYPES}) and not sample.has_statuses(index)


class _RoleChooser:
    def __init__(self, table: SourceTable, kind: Kind, options: LoadOptions, sample: ColumnSample | None) -> None:
        self.table = table
        self.kind = kind
        self.options = options
        self.sample = sample
        self.roles: dict[str, int] = {}
        for role in ROLES[kind]:
            self._assign_from_option(role)
        if "session" in self.roles and self.roles["session"] == self.roles.get("user"):
            del self.roles["session"]
        if len(set(self.roles.values())) < len(self.roles) and kind != "items":
            raise DataError(f"The options give one column of {table.label} two roles. Name a column for each.")

    def _assign_from_option(self, role: str) -> None:
        option = getattr(self.options, role)
        if option is None or option is False:
            return
        if role == "status":
            self._assign_statuses([columns.resolve_column(self.table, role, key) for key in option])
        else:
            self.roles[role] = columns.resolve_column(self.table, role, option)

    def _assign_statuses(self, indices: list[int]) -> None:
        for number, index in enumerate(indices, 1):
            self.roles["status" if number == 1 else f"status{number}"] = index

    def _needs_column(self, role: str) -> bool:
        return role in ROLES[self.kind] and role not in self.roles and getattr(self.options, role) is None

    def _get_unassigned_columns(self) -> list[int]:
        return [index for index, name in enumerate(self.table.names) if name and index not in self.roles.values()]

    def _is_plain_ratings(self) -> bool:
        return "rating" in self.roles and "order" not in self.roles

    def choose_by_name(self, item_name: str) -> None:
        empty_columns: dict[str, int] = {}
        for role in ROLES[self.kind]:
            if not self._needs_column(role) or role in ("clock", "status", "session"):
                continue
            patterns = columns.get_name_patterns(self.table, role, self.kind, item_name)
            if role in HISTORY_ROLES and "rating" in self.roles:
                patterns = patterns[:1]
            for pattern in patterns:
                named = columns.find_named(self.table, self._get_unassigned_columns(), pattern)
                candidates = [index for index in named if self._is_usable(role, index)]
                if candidates:
                    self.roles[role] = self._get_only_candidate(role, candidates)
                    break
                if named and self.sample is not None and self.sample.is_empty(named[0]):
                    empty_columns.setdefault(role, named[0])

        if self._needs_column("user") and not ("user" in empty_columns or self.options.has_stored_sessions):
            self._assign_session_as_user()
        remaining = [index for index in self._get_unassigned_columns() if index not in empty_columns.values()]
        is_id_left = len(remaining) == 1 and columns.normalize_name(self.table.names[remaining[0]]).endswith("id")
        if is_id_left and "user" in self.roles:
            self._assign_first("item", remaining)
        # With no other candidate, an empty column keeps its role: a saved source may fill it later.
        for role, index in empty_columns.items():
            if role != "time" and index not in self.roles.values():
                self.roles.setdefault(role, index)
        if self.sample is None:
            self._choose_statuses()

    def _find_session_columns(self) -> list[int]:
        """Return the unassigned columns that have a session's name, the likeliest first."""
        candidates = []
        for pattern in columns.get_name_patterns(self.table, "session", self.kind, ""):
            candidates += columns.find_named(self.table, self._get_unassigned_columns(), pattern)
        return [index for index in candidates if self._is_usable("session", index)]

    def _assign_session_as_user(self) -> None:
        if "session" in self.roles:
            self.roles["user"] = self.roles.pop("session")
        else:
            self._assign_first("user", self._find_session_columns())

    def choose_session(self) -> None:
        """Assign the session last, so that it cannot turn plain ratings into events."""
        if "rating" not in self.roles or self.roles.keys() & set(HISTORY_ROLES):
            self._assign_first("session", self._find_session_columns())

    def _is_usable(self, role: str, index: int) -> bool:
        if self.sample is None:
            return True
        if role == "time" and self.sample.has_times_of_day(index):
            return False
        return not self.sample.is_empty(index)

    def _get_only_candidate(self, role: str, candidates: list[int]) -> int:
        if len(candidates) == 1 or role == "order":  # an order's id and its number group the same lines
            return candidates[0]
        names = [self.table.names[index] for index in candidates]
        advice = f"Choose one with {role}="
        if role not in ("user", "item"):
            advice += f", or none with {role}=False"
        if role == "item" and self.kind == "ratings" and len(set(map(columns.normalize_name, names))) == 1:
            advice = "If each row is a basket, give baskets=True. Otherwise choose one with item="
        raise DataError(
            f"Any of {columns.format_names(names)} could be the {role} column of {self.table.label}. {advice}."
        )

    def choose_by_position(self, sample: ColumnSample) -> None:
        """Assign user, item, rating and time, or item and title, to the columns of a table with no header."""
        if "session" in self.roles and self._needs_column("user"):
            self._assign_session_as_user()
        for role in ("user", "item", "title"):
            if role in self.roles and role != "title" and self._has_times(sample, self.roles[role]):
                raise DataError(
                    f"{role}={getattr(self.options, role)!r} names a column of {self.table.label} that holds dates or "
                    "times of day, which are not ids. Name another column."
                )
            if self._needs_column(role):
                candidates = [index for index in self._get_unassigned_columns() if not self._has_times(sample, index)]
                self._assign_first(role, candidates)
        if self.kind != "ratings":
            return
        time_columns = [
            index for index in self._get_unassigned_columns() if _looks_like_times(sample.get_values(index))
        ]
        self._assign_first("time", sorted(time_columns, key=lambda index: not sample.has_dates(index)))
        candidates = [
            index
            for index in self._get_unassigned_columns()
            if sample.get_values(index)
            and index not in time_columns
            and not (sample.has_times_of_day(index) or sample.has_statuses(index) or sample.get_event_kinds(index))
        ]
        numeric = [index for index in candidates if any(map(columns.NUMBER.fullmatch, sample.get_values(index)))]
        if len(numeric) > 1 and self._needs_column("rating"):
            positions = [index + 1 for index in numeric]
            raise DataError(
                f"{self.table.label} has no header, and any of the columns {format_value(positions)} could "
                "be the rating. Choose one with rating=, or give rating=False for purchases or grid=True."
            )
        self._assign_first("rating", numeric or candidates)

    @staticmethod
    def _has_times(sample: ColumnSample, index: int) -> bool:
        return sample.has_dates(index) or sample.has_times_of_day(index)

    def _assign_first(self, role: str, candidates: list[int]) -> None:
        if candidates and self._needs_column(role):
            self.roles[role] = candidates[0]

    def choose_by_values(self, sample: ColumnSample) -> None:
        """Assign the time, the time of day, the event and the statuses to columns whose names did not show them."""
        if self._needs_column("time"):
            dated = [index for index in self._get_unassigned_columns() if self._is_line_date(sample, index)]
            self._assign_first("time", sorted(dated, key=lambda index: -len(sample.get_values(index))))
        if "time" in self.roles:
            clocks = [index for index in self._get_unassigned_columns() if self._is_time_of_day(sample, index)]
            self._assign_first("clock", clocks)
        if not self.roles.keys() & set(HISTORY_ROLES):
            self._assign_first(
                "rating", [index for index in self._get_unassigned_columns() if self._is_label(sample, index)]
            )
        if not self._is_plain_ratings():
            is_order_data = bool(self.roles.keys() & {"order", "quantity"})
            events = [index for index in self._get_unassigned_columns() if has_events(sample, index, is_order_data)]
            self._assign_first("event", events)
        self._choose_statuses()

    def _is_label(self, sample: ColumnSample, index: int) -> bool:
        is_named = re.fullmatch(_LABEL_NAMES, columns.normalize_name(self.table.names[index]))
        return bool(is_named) and sample.mostly_matches(
            index, lambda value: value.lower() in ("0", "1", "true", "false")
        )

    def _is_line_date(self, sample: ColumnSample, index: int) -> bool:
        name = columns.normalize_name(self.table.names[index])
        if re.search(_ATTRIBUTE_DATES, name) or not sample.is_mostly_filled(index):
            return False
        has_numeric_dates = re.search(_NUMERIC_DATE_NAMES, name) and sample.mostly_matches(
            index, NUMERIC_DATE.fullmatch
        )
        if not (sample.has_dates(index) or has_numeric_dates):
            return False
        item = self.roles.get("item")
        if item is None or len(set(sample.get_values(index))) == 1:
            return True
        repeat_count = len(sample.get_values(item)) - len(set(sample.get_values(item)))
        return repeat_count < MIN_REPEATS or not sample.is_constant_within(index, by=item)

    def _is_time_of_day(self, sample: ColumnSample, index: int) -> bool:
        """Return whether the column has times of day. The name check excludes durations, such as 03:45."""
        is_named = not self.table.has_header or re.search(_TIME_OF_DAY_NAMES, self.table.names[index].lower())
        return bool(is_named) and sample.has_times_of_day(index)

    def _choose_statuses(self) -> None:
        if not self._needs_column("status") or self._is_plain_ratings():
            return
        indices = []
        for index in self._get_unassigned_columns():
            has_status_name = columns.is_named(self.table.names[index], "status")
            if has_status_name or (self.sample is not None and self.sample.has_statuses(index)):
                self._refuse_rentals(index)
                indices.append(index)
        self._assign_statuses(indices)

    def _refuse_rentals(self, index: int) -> None:
        """Raise if the status is mostly "returned", which in a library or a rental shop is the normal outcome."""
        if self.sample is None:
            return
        returned_count = sum(matches_status(value, RETURNED_STATUSES) for value in self.sample.get_values(index))
        is_common = 2 * returned_count > len(self.sample.get_cells(index))
        if is_common and returned_count >= 5:
            name = self.table.names[index]
            raise DataError(
                f"Most values in the column {name!r} of {self.table.label} say that the item was returned. If these "
                f"are loans, give status=False. If those lines are no sales, give status={name!r}."
            )

    def require_ids(self) -> None:
        if "user" in ROLES[self.kind] and "user" not in self.roles:
            if self.sample is None or not self.roles.keys() & {"order", "session"}:
                raise self._make_missing_error("user")
            if self.options.user is None and "session" not in self.roles:
                self._refuse_possible_customers(self.sample)
        if "item" not in self.roles:
            raise self._make_missing_error("item")

    def _make_missing_error(self, role: str) -> DataError:
        table = self.table
        advice = "If the columns were misread, give header=False, separator= or grid=True."
        if table.from_database:
            advice = "If it is in another table, give a query that joins the two."
        elif self.kind == "ratings":
            if self.sample is None or not self.sample.has_distinct_fields():
                advice = f"For a basket on each line, give baskets=True. {advice}"
            advice = f"For orders with no customers, give order=. {advice}"
        return DataError(
            f"{table.label} has no {role} column among {columns.format_names(table.names)}. "
            f"Name it with {role}=. {advice}"
        )

    def _refuse_possible_customers(self, sample: ColumnSample) -> None:
        """Raise if an unused column could identify customers, before the orders are loaded as guests' orders."""
        order = self.roles["order"]
        order_count = len(set(sample.get_values(order)))
        candidates = []
        for index in self._get_unassigned_columns():
            values = set(sample.get_values(index))
            is_amount = any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", value) for value in values)
            is_varied = len(values) > 7 or 2 * len(values) >= order_count
            could_be_id = bool(values) and is_varied and not (is_amount or self._has_times(sample, index))
            if could_be_id and sample.is_constant_within(index, by=order):
                candidates.append(self.table.names[index])
        if candidates:
            raise DataError(
                f"{self.table.label} has no user column by name, but {columns.format_names(candidates)} could identify "
                "customers. Name the column with user=, or give user=False to load guests' orders."
            )


def _looks_like_times(values: list[str]) -> bool:
    return 2 * sum(bool(_TIME.fullmatch(value)) for value in values) > len(values)
