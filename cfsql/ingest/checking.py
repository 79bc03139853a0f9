"""Validate the rows of a part, so that each one is either usable or skipped for a named reason."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import DataError, QueryError
from cfsql.expressions import Expr, Query
from cfsql.ids import (
    ID_TYPES,
    MAX_ID_LENGTH,
    IdType,
    cast_id,
    extract_cell_id,
    infer_id_type,
    is_invalid_id,
    parse_id_text,
)
from cfsql.ingest.options import ID_ROLES, LoadOptions
from cfsql.ingest.parts import Part
from cfsql.ingest.report import LoadReport, Skip
from cfsql.ingest.table import BLANK, FILTERED, MALFORMED, SourceTable
from cfsql.queries import cell_parsing
from cfsql.storage.connection import Connection

MAX_MAGNITUDE = 1e100  # of a rating or a quantity, so that sums of squares stay finite
MAX_EXAMPLES = 20  # invalid rows that a report lists for each reason
_MAX_BENIGN_EXAMPLES = 5  # for a reason that does not stop a load
# A row's index in a source is its index in its file, plus this for each earlier file.
ROWS_PER_FILE = 2**40

# Problem codes. They continue the values of a table's `state` column.
REPEATED_HEADER = 3
NO_USER = 4
NO_ITEM = 5
NO_RATING = 6
BAD_ID = 7
BAD_RATING = 8
OFF_SCALE = 9
BAD_TIME = 10
BAD_QUANTITY = 11
TOTALS_ROW = 12


class _Problem(NamedTuple):
    reason: str
    remedy: str | None = None  # a problem that has one stops the load, unless skip_bad_rows is set


_PROBLEMS = {
    MALFORMED: _Problem("the cells do not match the columns", "Check its separators and quotes"),
    FILTERED: _Problem("left out by the condition"),
    REPEATED_HEADER: _Problem("the header again"),
    TOTALS_ROW: _Problem("a totals row"),
    NO_USER: _Problem("no user"),
    NO_ITEM: _Problem("no item"),
    NO_RATING: _Problem("no rating"),
    BAD_ID: _Problem(
        f"an id has lost digits to rounding, spans lines or is over {MAX_ID_LENGTH:,} characters long",
        "Export ids as text",
    ),
    BAD_RATING: _Problem(
        "the rating is not clearly a finite number",
        "Correct it, choose another column with rating=, or give decimal=',' for the likes of 3,125",
    ),
    OFF_SCALE: _Problem(
        "the rating is outside the scale",
        "Correct it, declare a wider scale=, or give the value that means no rating as unrated=",
    ),
    BAD_TIME: _Problem("the time cannot be read", "Write it like 2024-01-31 09:30, or give time=False"),
    BAD_QUANTITY: _Problem(
        "the quantity is not clearly a finite number", "Correct it, or give decimal= or quantity=False"
    ),
}


def build_skip(
    code: int, count: int, examples: Callable[[int], list[str]], options: LoadOptions, *, require_ids: bool = False
) -> Skip:
    """Describe the `count` rows with the problem `code`, or raise if that problem stops the load.

    `examples(n)` describes up to n of them. With `require_ids`, a missing id stops the load too.
    """
    reason, remedy = _PROBLEMS[code]
    if code == OFF_SCALE and options.scale:
        low, high = options.scale
        reason += f" of {low:g} to {high:g}"
    if require_ids and code in (NO_USER, NO_ITEM):
        remedy = "Fill it in"
    if remedy and not options.skip_bad_rows:
        count_text = f" ({count:,} rows are like this)" if count > 1 else ""
        raise DataError(
            f"At {examples(1)[0]}, {reason}{count_text}. {remedy}; skip_bad_rows=True leaves such rows out."
        )
    return Skip(reason, count, examples(MAX_EXAMPLES if remedy else _MAX_BENIGN_EXAMPLES))


@dataclass(frozen=True, kw_only=True)
class ValidatedPart:
    """A part in the temporary table `rows`, with a `problem` code on each unusable row.

    An id is in `<axis>_number` if it is a plain integer, and otherwise in `<axis>_text`, which a column of an
    integer type lacks. The rows are in source order, which lets messages find their line numbers.
    """

    connection: Connection
    part: Part
    rows: sa.TableClause
    first_rowid: int  # not 0 inside a transaction

    @property
    def row_index(self) -> Expr:
        return sa.column("rowid") - self.first_rowid

    @property
    def is_usable(self) -> Expr:
        return self.rows.c.problem.is_(None)

    def describe_rows(self, condition: Expr, limit: int) -> list[str]:
        """Return the location and the cells of the first `limit` rows that satisfy `condition`."""
        query = sa.select(self.row_index).select_from(self.rows).where(condition).order_by(self.row_index).limit(limit)
        return [self.part.table.describe_row(self.connection, index) for (index,) in self.connection.fetch_all(query)]

    def find_example(self, condition: Expr) -> str | None:
        """Describe the first row that satisfies `condition`, if there is one."""
        return next(iter(self.describe_rows(condition, 1)), None)

    def collect_skips(self, options: LoadOptions, *, require_ids: bool = False) -> list[Skip]:
        """Call `build_skip` for each problem, in order of first occurrence."""
        problem = self.rows.c.problem
        counts = sa.select(problem, func.count()).where(problem > BLANK).group_by(problem)
        skips = []
        for code, count in self.connection.fetch_all(counts.order_by(func.min(self.row_index))):
            examples = partial(self.describe_rows, problem == code)
            skips.append(build_skip(code, count, examples, options, require_ids=require_ids))
        return skips

    def detect_id_type(self, axis: str) -> IdType:
        text = self.rows.c.get(f"{axis}_text")
        if text is None:
            return "integers"
        any_integer = sa.case((self.rows.c[f"{axis}_number"].is_not(None), "1"))  # represents all plain integers
        ids = sa.select(func.coalesce(text, any_integer).label("id")).where(self.is_usable).distinct().subquery()
        id_type: IdType = self.connection.fetch_scalar(sa.select(infer_id_type(ids.c.id)))
        return id_type

    def get_id(self, axis: str, id_type: IdType) -> Expr:
        """Return the id on `axis` as `id_type`. It is NULL if the part has no such column."""
        number: Expr = self.rows.c.get(f"{axis}_number", sa.cast(sa.null(), sa.BigInteger))
        if id_type != "integers":
            number = cast_id(number, True)
        text = self.rows.c.get(f"{axis}_text")
        return number if text is None else func.coalesce(number, parse_id_text(text, id_type))


def validate_part(
    connection: Connection,
    stack: ExitStack,
    part: Part,
    options: LoadOptions,
    fields: Mapping[str, Expr],
    get_problem: Callable[[sa.Subquery], Expr] | None = None,
    derive_fields: Callable[[sa.Subquery], dict[str, Expr]] | None = None,
) -> ValidatedPart:
    """Read `part` once into a temporary table of its ids, `fields` and problem codes.

    The callables receive the part's columns and `fields`, and return a further problem code and further fields.
    """
    table = part.table
    id_indices = {role: index for role, index in part.roles.items() if role in ID_ROLES}
    numbers = {
        f"{axis}_number": cell_parsing.parse_integer_id(table.get_cell(index), table.types[index])
        for axis, index in id_indices.items()
    }
    parsed = _add_columns(table.rows, {**numbers, **fields})
    derived_fields: dict[str, Expr] = {}
    for axis, index in id_indices.items():
        if table.types[index] not in cell_parsing.INTEGER_TYPES:
            text = extract_cell_id(parsed.c[f"c{index}"], table.types[index])
            derived_fields[f"{axis}_text"] = sa.case((parsed.c[f"{axis}_number"].is_(None), text))
    if derive_fields is not None:
        derived_fields |= derive_fields(parsed)
    rows = _add_columns(parsed, derived_fields)

    field_problem = None if get_problem is None else get_problem(rows)
    problem = func.coalesce(rows.c.state, _get_id_problem(rows, table, id_indices), field_problem)
    query = sa.select(*rows.c[(*numbers, *derived_fields, *fields)], sa.cast(problem, sa.SmallInteger).label("problem"))
    try:
        temp_table = stack.enter_context(connection.create_temp_table(query, "validated"))
    except QueryError as error:
        advice = f"Check where={options.where!r}" if options.where else "Check that it is complete"
        raise DataError(f"Cannot read {table.label}: {error}. {advice}.") from error
    first_rowid = connection.fetch_scalar(sa.select(sa.column("rowid")).select_from(temp_table).limit(1))
    return ValidatedPart(connection=connection, part=part, rows=temp_table, first_rowid=first_rowid or 0)


def _add_columns(rows: sa.FromClause, new_columns: Mapping[str, Expr]) -> sa.Subquery:
    return sa.select(rows, *(value.label(name) for name, value in new_columns.items())).subquery()


def _get_id_problem(rows: sa.Subquery, table: SourceTable, id_indices: Mapping[str, int]) -> Expr:
    texts = {axis: rows.c[f"{axis}_text"] for axis in id_indices if f"{axis}_text" in rows.c}
    cases: list[tuple[Expr, int]] = []
    if table.has_header and table.is_editable and len(texts) == len(id_indices):
        is_header = sa.and_(*(texts[axis] == table.names[index] for axis, index in id_indices.items()))
        cases.append((is_header, REPEATED_HEADER))
    is_missing = {
        axis: rows.c[f"{axis}_number"].is_(None) & texts.get(axis, sa.null()).is_(None) for axis in id_indices
    }
    # A guest's line has only an order, and an anonymous visitor's only a session.
    if missing_owners := [condition for axis, condition in is_missing.items() if axis != "item"]:
        cases.append((sa.and_(*missing_owners), NO_USER))
    cases.append((is_missing["item"], NO_ITEM))
    for axis, text in texts.items():
        index = id_indices[axis]
        cases.append((is_invalid_id(text, rows.c[f"c{index}"], table.types[index]), BAD_ID))
    return sa.case(*cases)


def get_rating_problem(rating: Expr, cell: Expr, scale: tuple[float, float] | None) -> Expr:
    """Return the problem code of the `rating` that was parsed from `cell`, or NULL."""
    low, high = scale or (-MAX_MAGNITUDE, MAX_MAGNITUDE)
    return sa.case(
        (rating.between(low, high), sa.null()),
        (cell_parsing.is_missing(cell), NO_RATING),
        (func.abs(rating) <= MAX_MAGNITUDE, OFF_SCALE),
        else_=BAD_RATING,
    )


def get_quantity_problem(quantity: Expr) -> Expr:
    return sa.case(((func.abs(quantity) <= MAX_MAGNITUDE).is_not(True), BAD_QUANTITY))


def find_common_id_type(validated_parts: Sequence[ValidatedPart], axis: str, name_axes: Collection[str]) -> IdType:
    """Return the type that fits the ids of every part. On the store's `name_axes`, ids are verbatim text."""
    if axis in name_axes:
        return "names"
    return max((validated_part.detect_id_type(axis) for validated_part in validated_parts), key=ID_TYPES.index)


def create_report(kind: str, parts: Sequence[Part], skips: Sequence[Skip]) -> LoadReport:
    """Return the report on what was read, before anything is stored."""
    skips_by_reason: dict[str, Skip] = {}
    for skip in skips:
        earlier = skips_by_reason.get(skip.reason, Skip(skip.reason, 0, []))
        examples = (earlier.examples + skip.examples)[:MAX_EXAMPLES]
        skips_by_reason[skip.reason] = Skip(skip.reason, earlier.rows + skip.rows, examples)
    first_part = parts[0]
    notes = [note for part in parts for note in part.table.notes]
    if first_part.table.is_editable and not first_part.table.has_header:
        notes.append("No header was found, so the first row was read as data.")
    return LoadReport(
        kind=kind,
        skipped=sum(skip.rows for skip in skips),
        columns=first_part.column_names,
        skips=list(skips_by_reason.values()),
        notes=notes,
    )


def require_rows(report: LoadReport, row_count: int) -> None:
    """Raise if `row_count` is 0 for a reason other than `where`, because the source was probably misread."""
    if row_count:
        return
    skip = next((skip for skip in report.skips if skip.reason != _PROBLEMS[FILTERED].reason), None)
    if skip is None:
        return
    hint = " For purchases, give rating=False." if skip.reason == _PROBLEMS[NO_RATING].reason else ""
    raise DataError(
        f"No row is usable; {skip.rows:,} were skipped, as at {skip.examples[0]}: {skip.reason}. "
        f"Check the columns, which were {report.columns}.{hint}"
    )


def concatenate_queries(connection: Connection, stack: ExitStack, queries: Sequence[Query]) -> sa.FromClause:
    """Return the rows of all `queries`. Unlike a UNION, appending to a table works for thousands of files."""
    first_query, *other_queries = queries
    if not other_queries:
        return first_query.subquery()
    rows = stack.enter_context(connection.create_temp_table(first_query, "parts"))
    for query in other_queries:
        connection.execute(sa.insert(rows).from_select(list(rows.c), query))
    return rows
