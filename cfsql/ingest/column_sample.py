"""Sample the first rows of a table to classify its columns: dates, times of day, event names or statuses."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import IGNORED_STATUS_PATTERN, NO_SALE_STATUSES, SALE_STATUSES, find_event_type
from cfsql.ids import NULL_MARKERS, to_text, trim_text
from cfsql.ingest.table import SourceTable
from cfsql.queries import cell_parsing
from cfsql.storage.connection import Connection

SAMPLE_ROWS = 2_000
SAMPLE_COLUMNS = 300
SAMPLE_CELL_LENGTH = 100  # characters
# The share of a column's values that must have a form for the column to have it.
MIN_MATCH_SHARE = 0.9
MIN_RECORD_ROWS = 3

_DAY = r"(0?[1-9]|[12]\d|3[01])"
_YEAR = r"(19|20)\d\d"
_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE_FORMS = (
    rf"{_YEAR}[-/.]{_DAY}[-/.]{_DAY}",
    rf"{_DAY}[-/.] ?{_DAY}[-/.] ?{_YEAR}",
    rf"{_DAY}/{_DAY}/\d\d",
    rf"{_DAY}[-/ ]{_MONTH_NAME}[-/ ]({_YEAR}|\d\d)",
    rf"{_MONTH_NAME} {_DAY},? {_YEAR}",
)
DATE = re.compile(rf"([a-z]{{3,9}},? )?({'|'.join(_DATE_FORMS)})([, T]+\d\d?:\d\d.*)?", re.IGNORECASE)
# A spreadsheet's day number from 1968 to 2064, digits such as 20240131, or a Unix time.
NUMERIC_DATE = re.compile(r"(2[5-9]|[345]\d)\d{3}([.,]\d+)?|(19|20)\d\d[01]\d[0-3]\d|1\d{9}(\d{3}|\.\d+)?")
TIME_OF_DAY = re.compile(r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?( ?[ap]m)?", re.IGNORECASE)


def matches_status(value: str, statuses: str) -> bool:
    return bool(re.fullmatch(statuses, re.sub(IGNORED_STATUS_PATTERN, "", value.lower())))


class ColumnSample:
    """The first rows of a table as text, read when they are first needed. A missing value is None."""

    def __init__(self, connection: Connection, table: SourceTable) -> None:
        self.connection = connection
        self.table = table

    @cached_property
    def _rows(self) -> list[tuple[str | None, ...]]:
        table = self.table
        indices = range(min(len(table.names), SAMPLE_COLUMNS))
        prefixes = [func.left(trim_text(table.get_cell(index)), SAMPLE_CELL_LENGTH) for index in indices]
        rows = self.connection.fetch_all(sa.select(*prefixes).where(table.rows.c.state.is_(None)).limit(SAMPLE_ROWS))
        missing = {"", *NULL_MARKERS}
        return [tuple(None if cell in missing else cell for cell in row) for row in rows]

    @property
    def is_truncated(self) -> bool:
        return len(self._rows) == SAMPLE_ROWS

    def get_cells(self, index: int) -> list[str | None]:
        if index >= SAMPLE_COLUMNS:
            return [None] * len(self._rows)
        return [row[index] for row in self._rows]

    def get_values(self, index: int) -> list[str]:
        return [cell for cell in self.get_cells(index) if cell is not None]

    def is_mostly_filled(self, index: int) -> bool:
        return 2 * len(self.get_values(index)) > len(self._rows)

    def is_empty(self, index: int) -> bool:
        """Return whether the column has no value in any row, including those after the sample."""
        if self.get_values(index):
            return False
        cell = to_text(self.table.get_cell(index))
        return not self.connection.has_rows(sa.select(cell).where(~cell_parsing.is_missing(cell)).subquery())

    def mostly_matches(self, index: int, predicate: Callable[[str], object]) -> bool:
        """Return whether the column has values, and nearly all of them satisfy `predicate`."""
        values = self.get_values(index)
        matching = {value for value in set(values) if predicate(value)}
        return bool(values) and sum(value in matching for value in values) >= MIN_MATCH_SHARE * len(values)

    def has_dates(self, index: int) -> bool:
        return self.mostly_matches(index, DATE.fullmatch)

    def has_times_of_day(self, index: int) -> bool:
        return self.mostly_matches(index, TIME_OF_DAY.fullmatch)

    def has_statuses(self, index: int) -> bool:
        """Return whether the values are order statuses, of which some are sales or are left blank for sales."""
        if not self.mostly_matches(index, lambda value: matches_status(value, f"{SALE_STATUSES}|{NO_SALE_STATUSES}")):
            return False
        has_sale = any(matches_status(value, SALE_STATUSES) for value in set(self.get_values(index)))
        return has_sale or not self.is_mostly_filled(index)

    def get_event_kinds(self, index: int) -> set[str]:
        """Return the kinds of event that the column names, or none if it is not a column of events."""
        values = set(self.get_values(index))
        if len(values) > 50 or not self.is_mostly_filled(index):
            return set()
        kinds = {value: find_event_type(value.lower()) for value in values}
        known_kinds = {kind for kind in kinds.values() if kind is not None}
        # A single known name beside unknown ones, such as "sale" beside "regular", is a coincidence.
        return known_kinds if len(known_kinds) >= 2 or None not in kinds.values() else set()

    def group_values(self, index: int, by: int) -> dict[str, list[str | None]]:
        """Return the cells of the column `index` for each value of the column `by`, in row order."""
        groups = defaultdict(list)
        for key, cell in zip(self.get_cells(by), self.get_cells(index), strict=True):
            if key is not None:
                groups[key].append(cell)
        return groups

    def is_constant_within(self, index: int, by: int) -> bool:
        return all(len(set(group) - {None}) <= 1 for group in self.group_values(index, by).values())

    def has_distinct_fields(self) -> bool:
        """Return whether the rows are records: all cells are filled, and no text is in more than one column.

        In a file of baskets, lines differ in length, or an item comes at several positions.
        """
        if len(self._rows) < MIN_RECORD_ROWS or len(self.table.names) < 2 or any(None in row for row in self._rows):
            return False
        value_sets = [set(column) for column in zip(*self._rows, strict=True)]
        texts = [value for values in value_sets for value in values if not (value or "").isdigit()]
        return bool(texts) and len(set(texts)) == len(texts)
