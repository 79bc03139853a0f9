"""Write the notes of a load's report: what may have been misread, and which option would change the result."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import NO_SALE_PREFIX, NO_SALE_STATUSES, SALE_STATUSES
from cfsql.expressions import Expr
from cfsql.ingest import columns
from cfsql.ingest.checking import MAX_EXAMPLES, ValidatedPart
from cfsql.ingest.column_sample import SAMPLE_COLUMNS, matches_status
from cfsql.ingest.options import LoadOptions
from cfsql.ingest.parts import Part
from cfsql.ingest.roles import get_base_role
from cfsql.queries import timestamps
from cfsql.queries.event_amounts import get_event_type
from cfsql.schema import CATALOG, RATINGS
from cfsql.storage.connection import Connection
from cfsql.validation import format_value

_NEVER_RATINGS = "count|qty|quantity|price|amount|total|cost|year|plays|age$|id$|(no|number|code)$"
_SMALL_NUMBER = re.compile(r"-?(\d\d?|100)([.,]\d+)?")
_UNIX_TIME = re.compile(r"1\d{9}(\d{3}|\.\d+)?")
_REVERSAL_NAMES = "cancel|refund|return|void"


def find_unused_columns(validated_parts: Sequence[ValidatedPart]) -> list[str]:
    names = []
    for validated_part in validated_parts:
        part = validated_part.part
        names += [part.table.names[index] for index in _get_unused_indices(part)]
    return list(dict.fromkeys(names))


def _get_unused_indices(part: Part) -> list[int]:
    return [index for index, name in enumerate(part.table.names) if name and index not in part.roles.values()]


def count_no_sales(connection: Connection, rows: sa.FromClause) -> dict[str, int]:
    """Return the number of lines for each order status that rules out a sale, the most frequent first."""
    query = sa.select(rows.c.event, func.count()).where(func.starts_with(rows.c.event, NO_SALE_PREFIX))
    counts = connection.fetch_all(query.group_by(rows.c.event).order_by(func.count().desc(), rows.c.event))
    return {event.removeprefix(NO_SALE_PREFIX): count for event, count in counts}


def collect_notes(
    validated_parts: Sequence[ValidatedPart],
    line_times: Sequence[Expr],
    rows: sa.FromClause,
    options: LoadOptions,
    no_sales: Mapping[str, int],
) -> list[str]:
    """Return the notes for the usable `rows`. `line_times` has the time of a line for each part."""
    connection = validated_parts[0].connection
    part = validated_parts[0].part
    notes = []
    if not part.table.has_header:
        notes.append(_describe_positions(connection, rows))
    if not part.roles.keys() & {"user", "session"}:
        notes.append("There is no user column, so these are guests' orders, from which the model together learns.")
    elif not part.roles.keys() & {"rating", "event"} and options.rating is not False:
        notes.append(f"There is no rating column, so the rows are purchases or views.{_suggest_rating(part)}")
    if "rating" in part.roles and options.scale is None and options.unrated is None:
        notes += _describe_unrated_marker(connection, rows)
    if no_sales:
        notes.append(f"{sum(no_sales.values()):,} lines are no sales, by their status: {_format_counts(no_sales)}.")
    if "status" in part.roles and "order" not in part.roles and options.order is None:
        notes.append("With no order column, a later status cannot correct a stored line. Name the column with order=.")
    notes += _describe_unknown_statuses(part)
    notes += _describe_unused_columns(part, options)
    for validated_part, time in zip(validated_parts, line_times, strict=True):
        if example := validated_part.find_example(timestamps.is_future(time) & validated_part.is_usable):
            notes.append(f"The date at {example} is in the future. Such a row counts as older than any other.")
    if "event" in rows.c:
        notes += _describe_unknown_events(connection, rows)
    return notes


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{format_value(name)} ({count:,})" for name, count in list(counts.items())[:MAX_EXAMPLES])


def _describe_positions(connection: Connection, rows: sa.FromClause) -> str:
    query = sa.select(
        func.count(rows.c.user_id.distinct()),
        func.arg_min(rows.c.user_id, rows.c.row_index),
        func.count(rows.c.item_id.distinct()),
        func.arg_min(rows.c.item_id, rows.c.row_index),
    )
    user_count, user, item_count, item = connection.fetch_one(query)
    return (
        f"Took {user_count:,} users, such as {format_value(user)}, "
        f"and {item_count:,} items, such as {format_value(item)}. "
        "If those are swapped, start again with user=2 and item=1, or if both are items, with baskets=True."
    )


def _suggest_rating(part: Part) -> str:
    """Name the unused columns of small numbers, unless the rows are order lines, which have many such columns."""
    if part.roles.keys() & {"order", "quantity"}:
        return ""
    names = []
    for index in _get_unused_indices(part):
        name = part.table.names[index]
        values = part.sample.get_values(index)
        has_small_numbers = bool(values) and all(map(_SMALL_NUMBER.fullmatch, values))
        if has_small_numbers and not re.search(_NEVER_RATINGS, columns.normalize_name(name)):
            names.append(name)
    return f" If one of {columns.format_names(names)} is the rating, name it with rating=." if names else ""


def _describe_unrated_marker(connection: Connection, rows: sa.FromClause) -> list[str]:
    """Name a value at either end of the ratings that is set apart from the others, such as -1 beside 1 to 10."""
    query = sa.select(rows.c.rating, func.count()).where(rows.c.rating.is_not(None)).group_by(rows.c.rating)
    counts = dict(connection.fetch_all(query.order_by(rows.c.rating).limit(1_000)))
    values = list(counts)
    if len(values) < 3:
        return []
    lowest, next_lowest = values[:2]
    next_highest, highest = values[-2:]
    is_frequent_zero = lowest == 0 and highest in (5, 10) and counts[lowest] > 2 * max(counts[next_lowest], 5)
    if (lowest in (-1, -9, -99, -999) and next_lowest >= 0 and highest >= 3) or is_frequent_zero:
        marker = lowest
    elif highest in (99, 999) and next_highest <= 20:
        marker = highest
    else:
        return []
    return [
        f"{counts[marker]:,} rows have the rating {marker:g}, which may mean that the item was not rated. "
        f"If so, load them into a new file with unrated={marker:g}."
    ]


def _describe_unknown_statuses(part: Part) -> list[str]:
    notes = []
    for role, index in part.roles.items():
        if get_base_role(role) != "status":
            continue
        values = dict.fromkeys(part.sample.get_values(index))
        unknown = [value for value in values if not matches_status(value, f"{SALE_STATUSES}|{NO_SALE_STATUSES}")]
        if unknown:
            notes.append(
                f"These values of {part.table.names[index]!r} are not usual order statuses, and count as sales: "
                f"{format_value(unknown[:MAX_EXAMPLES])}. "
                "Leave out any that are not with where=, in a load into a new file."
            )
    return notes


def _describe_unused_columns(part: Part, options: LoadOptions) -> list[str]:
    names = part.table.names
    indices = [index for index in _get_unused_indices(part) if index < SAMPLE_COLUMNS]
    notes = []
    if "time" not in part.roles and options.time is None:
        sample = part.sample
        dated = [
            names[index]
            for index in indices
            if sample.has_dates(index) or sample.mostly_matches(index, _UNIX_TIME.fullmatch)
        ]
        if dated:
            notes.append(
                f"The rows have no times. If one of {columns.format_names(dated)} dates them, name it with time=."
            )
    reversals = [names[index] for index in indices if re.search(_REVERSAL_NAMES, names[index].lower())]
    if reversals and not options.where and "rating" not in part.roles:
        notes.append(
            f"If {columns.format_names(reversals)} can mark a line as no sale, leave such lines out with where=. "
            "A load removes no stored line, so load into a new file."
        )
    return notes


def _describe_unknown_events(connection: Connection, rows: sa.FromClause) -> list[str]:
    names = sa.select(rows.c.event, func.count().label("line_count")).group_by(rows.c.event).subquery()
    unknown = sa.select(names).where(get_event_type(names.c.event).is_(None))
    counts = dict(connection.fetch_all(unknown.order_by(names.c.line_count.desc(), names.c.event).limit(MAX_EXAMPLES)))
    if not counts:
        return []
    return [f"These events have no usual name, so by default they count as the weakest: {_format_counts(counts)}."]


def describe_case_variants(connection: Connection) -> list[str]:
    """Name the stored ids that differ only in case."""
    notes = []
    types = connection.get_column_types(RATINGS)
    for axis in ("user", "item"):
        column = RATINGS.c[f"{axis}_id"]
        if types[column.name] != "VARCHAR":
            continue
        ids = sa.select(column.label("id")).distinct().subquery().c.id
        groups = sa.select(func.min(ids), func.max(ids), func.count().over()).group_by(func.lower(ids))
        first_group = groups.having(func.count() > 1).order_by(func.min(ids)).limit(1)
        for first, second, count in connection.fetch_all(first_group):
            others = f", as do the ids of {count - 1:,} more such groups" if count > 1 else ""
            notes.append(
                f"The {axis}s {format_value(first)} and {format_value(second)} differ only in case{others}, "
                f"and count as separate {axis}s. If they are the same, write their ids in one case."
            )
    return notes


def describe_catalog_leak(connection: Connection, rating_columns: Mapping[str, str]) -> list[str]:
    """Name a catalogue column that is the ratings' user column, as when order lines were loaded as items first."""
    user_name = rating_columns.get("user", "").lower()
    name = next((name for name in connection.get_column_types(CATALOG) if name.lower() == user_name), None)
    if name is None:
        return []
    catalog = sa.table(CATALOG.name, sa.column("item_id"), sa.column(name))
    is_stored_pair = sa.exists().where(
        sa.cast(RATINGS.c.user_id, sa.String) == sa.cast(catalog.c[name], sa.String),
        sa.cast(RATINGS.c.item_id, sa.String) == sa.cast(catalog.c.item_id, sa.String),
    )
    if 2 * connection.count_rows(sa.select(catalog).where(is_stored_pair).subquery()) <= connection.count_rows(catalog):
        return []
    catalog_names = [column for column in connection.get_column_types(CATALOG) if column != "item_id"]
    return [
        f"The catalogue's column {name!r} holds customers, so it was made from order lines, and every list shows it. "
        f"Of its columns {columns.format_names(catalog_names)}, remove each that holds customers' data "
        "with ALTER TABLE cf_items DROP COLUMN."
    ]
