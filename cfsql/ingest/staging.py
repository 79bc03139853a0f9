"""Stage ratings for storing or scoring: one validated row for each pair, and the event rows behind them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Unpack

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import PURCHASE
from cfsql.errors import DataError
from cfsql.expressions import ONE, ZERO, Expr, Query
from cfsql.ids import IdType, to_text, trim_text
from cfsql.ingest import checking, load_notes
from cfsql.ingest.checking import BAD_TIME, ROWS_PER_FILE, ValidatedPart
from cfsql.ingest.columns import is_named
from cfsql.ingest.options import HISTORY_ROLES, LoadOptions, PairOptions
from cfsql.ingest.parts import Part, list_saved_columns, read_parts
from cfsql.ingest.report import LoadReport, Skip
from cfsql.ingest.roles import get_base_role
from cfsql.ingest.saved_columns import SavedColumns
from cfsql.queries import cell_parsing, event_rows, time_parsing
from cfsql.queries.event_amounts import get_event_type, get_line_quantity, get_no_sale_event
from cfsql.queries.event_rows import EVENT_DEFAULTS
from cfsql.schema import RATINGS
from cfsql.storage.connection import Connection

# In a table with no header, a larger number is more likely a count than a rating.
_MAX_HEADERLESS_RATING = 100


@dataclass(frozen=True)
class StagedRatings:
    """Validated rows, which last until the `ExitStack` of the staging call closes."""

    rows: sa.FromClause  # with the columns of cf_ratings, or of cf_items for a catalogue
    count: int
    report: LoadReport  # on reading only
    lines: sa.FromClause | None = None  # with the columns of cf_events; None if every row is only a rating
    is_implicit: bool = False  # the lines are implicit purchases: they have only ids and a time
    id_types: Mapping[str, IdType] = field(default_factory=dict)  # for those of ID_ROLES that the rows have
    users_are_sessions: bool = False
    columns: Sequence[SavedColumns] = ()

    @property
    def line_count(self) -> int:
        return self.count + self.report.repeats + self.report.guests


def read_pairs(connection: Connection, source: Any, **options: Unpack[PairOptions]) -> pa.Table:
    """Return `user_id` and `item_id` as text for each row of `source`, in source order."""
    load_options = LoadOptions.parse("pairs", options)
    tables = []
    with ExitStack() as stack:
        for part in read_parts(connection, stack, source, "pairs", load_options):
            validated_part = checking.validate_part(connection, stack, part, load_options, {})
            validated_part.collect_skips(load_options, require_ids=True)
            query = sa.select(
                to_text(validated_part.get_id("user", "names")).label("user_id"),
                to_text(validated_part.get_id("item", "names")).label("item_id"),
            )
            tables.append(connection.fetch_arrow(query.where(validated_part.is_usable)))
    return pa.concat_tables(tables)


def stage_ratings(
    connection: Connection,
    stack: ExitStack,
    source: Any,
    options: LoadOptions,
    names: Collection[str],
    saved: Sequence[SavedColumns] = (),
) -> StagedRatings:
    """Read and validate `source`.

    `names` are the axes on which the store takes ids verbatim. `saved` has the roles that a saved source must keep.
    """
    validated_parts = [
        _validate_rating_part(connection, stack, part, options)
        for part in read_parts(connection, stack, source, "ratings", options, saved=saved)
    ]
    _parse_local_times(connection, validated_parts, options)
    skips: list[Skip] = []
    for validated_part in validated_parts:
        skips += validated_part.collect_skips(options)
        _refuse_counts_as_ratings(validated_part, options)
        _refuse_mixed_decimal_separators(validated_part)

    parts = [validated_part.part for validated_part in validated_parts]
    roles = {role for part in parts for role in part.roles}
    has_history = not roles.isdisjoint(HISTORY_ROLES)
    axes = ["user", "item", "order"] if "order" in roles else ["user", "item"]
    id_types = {axis: checking.find_common_id_type(validated_parts, axis, names) for axis in axes}
    if "session" in roles:
        id_types["session"] = "text"
    times = [_get_time(validated_part) for validated_part in validated_parts]
    usable = checking.concatenate_queries(connection, stack, _select_usable_rows(validated_parts, id_types, times))
    row_count, user_row_count = connection.fetch_one(sa.select(func.count(), func.count(usable.c.user_id)))

    pairs: sa.FromClause = sa.select(*usable.c[tuple(RATINGS.c.keys())]).subquery()
    if has_history or not _has_distinct_pairs(connection, usable, row_count):
        ordered = sa.select(usable, usable.c.row_index.label(event_rows.ORDER_COLUMN)).subquery()
        pairs = stack.enter_context(connection.create_temp_table(event_rows.select_latest_ratings(ordered), "latest"))
    pair_count = connection.count_rows(pairs)

    lines: sa.FromClause | None = None
    if has_history or any("rating" not in part.roles for part in parts):
        line_query = event_rows.select_event_rows(usable)
        if not has_history:
            line_query = line_query.where(usable.c.rating.is_(None))
        lines = line_query.subquery()
        if len(parts) > 1 and pair_count < row_count:
            line_query = line_query.add_columns((usable.c.row_index // ROWS_PER_FILE).label("file"))
            lines = _merge_files(connection, stack, line_query, has_orders="order" in roles)

    report = checking.create_report("ratings", parts, skips)
    no_sales = load_notes.count_no_sales(connection, usable) if "status" in roles else {}
    report = dataclasses.replace(
        report,
        repeats=user_row_count - pair_count,
        guests=row_count - user_row_count,
        no_sales=sum(no_sales.values()),
        unused_columns=load_notes.find_unused_columns(validated_parts),
        notes=report.notes + load_notes.collect_notes(validated_parts, times, usable, options, no_sales),
    )
    user_name = report.columns.get("user", "")
    return StagedRatings(
        rows=pairs,
        count=pair_count,
        report=report,
        lines=lines,
        is_implicit=not has_history,
        id_types=id_types,
        users_are_sessions="session" not in roles and bool(options.session or is_named(user_name, "session")),
        columns=list_saved_columns(parts),
    )


def _select_usable_rows(
    validated_parts: Sequence[ValidatedPart], id_types: Mapping[str, IdType], times: Sequence[Expr]
) -> list[Query]:
    """Select from each part its ids, `rating`, `rated_at`, `row_index`, and `event` and `quantity` if any has them."""
    event_fields = [
        name
        for name in ("event", "quantity")
        if any(name in validated_part.rows.c for validated_part in validated_parts)
    ]
    queries = []
    for file_index, validated_part in enumerate(validated_parts):
        columns = validated_part.rows.c
        query = sa.select(
            *(validated_part.get_id(axis, id_type).label(f"{axis}_id") for axis, id_type in id_types.items()),
            sa.cast(columns.get("rating"), sa.Double).label("rating"),
            times[file_index].label("rated_at"),
            *(columns.get(name, EVENT_DEFAULTS[name]).label(name) for name in event_fields),
            (validated_part.row_index + file_index * ROWS_PER_FILE).label("row_index"),
        )
        queries.append(query.where(validated_part.is_usable))
    return queries


def _merge_files(connection: Connection, stack: ExitStack, line_query: Query, *, has_orders: bool) -> sa.FromClause:
    """Return the lines of `line_query`, which have a `file` number, without those that files repeat or correct."""
    lines = line_query.subquery()
    if has_orders:
        all_lines = stack.enter_context(connection.create_temp_table(sa.select(lines)))
        lines = event_rows.select_uncorrected_rows(all_lines).subquery()
    merged = event_rows.merge_overlapping_files(lines, lines.c.file)
    return stack.enter_context(connection.create_temp_table(merged, "lines"))


def _has_distinct_pairs(connection: Connection, rows: sa.FromClause, row_count: int) -> bool:
    """Return whether no pair repeats. Strictly ascending pairs, as in many exports, are a cheap proof."""
    user = rows.c.user_id
    item = rows.c.item_id
    previous_user = func.lag(user).over()
    previous_item = func.lag(item).over()
    is_unsorted = (user < previous_user) | ((user == previous_user) & (item <= previous_item))
    flags = sa.select(is_unsorted.label("is_unsorted")).subquery()
    if not connection.fetch_all(sa.select(flags).where(flags.c.is_unsorted).limit(1)):
        return True
    return connection.count_rows(sa.select(user, item).distinct().subquery()) == row_count


def _validate_rating_part(connection: Connection, stack: ExitStack, part: Part, options: LoadOptions) -> ValidatedPart:
    table = part.table
    types = {role: table.types[index] for role, index in part.roles.items()}
    fields = parse_fields({role: (table.get_cell(index), types[role]) for role, index in part.roles.items()}, options)

    def get_cells(rows: sa.Subquery) -> dict[str, Expr]:
        return {role: rows.c[f"c{index}"] for role, index in part.roles.items()}

    def derive_fields(rows: sa.Subquery) -> dict[str, Expr]:
        cells = get_cells(rows)
        derived_fields = {}
        time_type = types.get("time")
        if time_type and not (time_parsing.is_temporal_type(time_type) or time_type in cell_parsing.INTEGER_TYPES):
            derived_fields["time_text"] = time_parsing.get_unparsed_text(cells["time"], rows.c.rated_at)
        if types.get("quantity") == "VARCHAR" and not options.decimal:
            derived_fields["decimal_separator"] = cell_parsing.detect_decimal_separator(cells["quantity"])
        return derived_fields

    def get_problem(rows: sa.Subquery) -> Expr:
        return get_field_problem(dict(rows.c), get_cells(rows), options)

    return checking.validate_part(connection, stack, part, options, fields, get_problem, derive_fields)


def parse_fields(typed_cells: Mapping[str, tuple[Expr, str]], options: LoadOptions) -> dict[str, Expr]:
    """Parse a row's fields other than ids from `typed_cells`, which has each role's cell and DuckDB type.

    The result has those of `rating`, `is_unrated`, `rated_at`, `time_of_day`, `quantity` and `event` that apply.
    """
    cells = {role: cell for role, (cell, _) in typed_cells.items()}
    types = {role: type_ for role, (_, type_) in typed_cells.items()}
    fields: dict[str, Expr] = {}
    if "rating" in cells:
        fields |= _parse_rating(cells["rating"], types["rating"], options)
    if "time" in cells:
        fields["rated_at"] = time_parsing.parse_simple_timestamp(cells["time"], types["time"])
    if "clock" in cells:
        fields["time_of_day"] = time_parsing.parse_time_of_day(cells["clock"])
    if "quantity" in cells:
        fields["quantity"] = cell_parsing.parse_quantity(cells["quantity"], types["quantity"], options.decimal)
    if "event" in cells:
        fields["event"] = cell_parsing.parse_event_name(cells["event"])

    quantity = fields.get("quantity", ONE)
    statuses = [cell for role, cell in cells.items() if get_base_role(role) == "status"]
    if statuses:
        # A line with a negative quantity is the return itself, so its status adds nothing.
        event = fields.get("event", EVENT_DEFAULTS["event"])
        is_sale = (get_event_type(event) == PURCHASE) & (quantity >= 0)
        no_sale_event = func.coalesce(*map(get_no_sale_event, statuses), event)
        fields["event"] = sa.case((is_sale, no_sale_event), else_=event)
    if "event" in fields and "order" in cells:
        has_quantity = ~cell_parsing.is_missing(cells["quantity"]) if "quantity" in cells else sa.false()
        has_order = ~cell_parsing.is_missing(cells["order"])
        fields["quantity"] = get_line_quantity(fields["event"], quantity, has_quantity, has_order)
    return fields


def _parse_rating(cell: Expr, type_: str, options: LoadOptions) -> dict[str, Expr]:
    rating = cell_parsing.parse_number(cell, type_, options.decimal)
    if type_ == "VARCHAR":
        boolean = sa.case({"true": ONE, "false": ZERO}, value=func.lower(trim_text(cell)))
        rating = func.coalesce(rating, boolean)
    if options.unrated is None:
        return {"rating": rating}
    return {"rating": func.nullif(rating, options.unrated), "is_unrated": rating == options.unrated}


def get_field_problem(fields: Mapping[str, Expr], cells: Mapping[str, Expr], options: LoadOptions) -> Expr:
    """Return the first problem code among the `fields` that `parse_fields` gave for each role's `cells`, or NULL."""
    problems: list[Expr] = []
    if "quantity" in cells:
        problems.append(checking.get_quantity_problem(fields["quantity"]))
    if "rating" in cells:
        problem = checking.get_rating_problem(fields["rating"], cells["rating"], options.scale)
        if options.unrated is not None:
            problem = sa.case((fields["is_unrated"].is_not(True), problem))
        if cells.keys() & set(HISTORY_ROLES):
            problem = func.nullif(problem, checking.NO_RATING)  # an order line or an event is usable without a rating
        problems.append(problem)
    if "clock" in cells:
        is_invalid = fields["time_of_day"].is_(None) & ~cell_parsing.is_missing(cells["clock"])
        problems.append(sa.case((is_invalid, BAD_TIME)))
    return func.coalesce(*problems, sa.cast(sa.null(), sa.Integer))


def _parse_local_times(connection: Connection, validated_parts: Sequence[ValidatedPart], options: LoadOptions) -> None:
    """Parse each `time_text` into `rated_at`. It is a second pass, as all rows decide whether the day comes first."""
    pending_parts = []
    for validated_part in validated_parts:
        time_text = validated_part.rows.c.get("time_text")
        if time_text is not None and connection.fetch_scalar(sa.select(func.count(time_text))):
            pending_parts.append(validated_part)
    day_first = options.day_first
    if day_first is None:
        day_first = is_day_first(_find_date_order_examples(connection, pending_parts))
    for validated_part in pending_parts:
        columns = validated_part.rows.c
        update = sa.update(validated_part.rows).where(columns.time_text.is_not(None), validated_part.is_usable)
        connection.execute(update.values(time_text=time_parsing.split_timestamp(columns.time_text, day_first)))
        connection.execute(update.values(rated_at=time_parsing.assemble_timestamp(columns.time_text)))
        connection.execute(update.where(columns.rated_at.is_(None)).values(problem=BAD_TIME))


def _find_date_order_examples(connection: Connection, validated_parts: Sequence[ValidatedPart]) -> dict[str, str]:
    examples: dict[str, str] = {}
    for validated_part in validated_parts:
        order_column = time_parsing.detect_date_order(validated_part.rows.c.time_text)
        query = sa.select(order_column, func.min(validated_part.row_index)).group_by(order_column)
        for date_order, row_index in connection.fetch_all(query):
            if date_order and date_order not in examples:
                examples[date_order] = validated_part.part.table.describe_row(connection, row_index)
    return examples


def is_day_first(examples: Mapping[str, str]) -> bool:
    """Return whether the day comes first. `examples` has a row for each result of `detect_date_order` that occurs."""
    if "day" in examples and "month" in examples:
        raise DataError(
            f"The day comes first at {examples['day']}, and the month at {examples['month']}. "
            "Write the dates one way, or give time=False."
        )
    if set(examples) == {"either"}:
        raise DataError(
            f"The date at {examples['either']} could have the day or the month first. "
            "Give day_first=True or day_first=False."
        )
    return "day" in examples


def _get_time(validated_part: ValidatedPart) -> Expr:
    """Return a row's final timestamp, after unit conversion and with any separate time of day."""
    roles = validated_part.part.roles
    columns = validated_part.rows.c
    if "time" not in roles:
        return sa.cast(sa.null(), sa.DateTime)
    unit = validated_part.connection.fetch_scalar(sa.select(time_parsing.detect_time_unit(columns.rated_at)))
    time = time_parsing.convert_time_unit(columns.rated_at, unit)
    return time_parsing.add_time_of_day(time, columns.time_of_day) if "clock" in roles else time


def _refuse_counts_as_ratings(validated_part: ValidatedPart, options: LoadOptions) -> None:
    part = validated_part.part
    if "rating" not in part.roles or part.table.has_header or options.rating or options.scale:
        return
    is_large = func.abs(validated_part.rows.c.rating) > _MAX_HEADERLESS_RATING
    if example := validated_part.find_example(is_large & validated_part.is_usable):
        raise DataError(
            f"There is no header, and the number at {example} looks like a count, not a rating. Load "
            f"purchases with rating=False, or confirm it with rating={part.roles['rating'] + 1}."
        )


def _refuse_mixed_decimal_separators(validated_part: ValidatedPart) -> None:
    separator = validated_part.rows.c.get("decimal_separator")
    if separator is None or not validated_part.find_example(separator == ","):
        return
    if example := validated_part.find_example(separator == "."):
        raise DataError(f"The quantity at {example} may be in thousands, as others have commas. Give decimal=.")
