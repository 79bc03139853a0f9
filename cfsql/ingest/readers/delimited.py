"""Read delimited text: detect the separator, and give DuckDB a normalized copy with one record per line.

DuckDB's CSV sniffer drops rows and its reader cannot number lines, so it only splits the copy.
"""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.errors import DataError, LimitError
from cfsql.ingest.columns import HEAD_ROWS, count_known_names, find_header
from cfsql.ingest.options import MAX_LINE_LENGTH, Kind, LoadOptions
from cfsql.ingest.table import BLANK, MALFORMED, SourceTable, build_rows, make_keyword_arguments, validate_width

SEPARATORS = ("::", "\t", ";", ",", "|", " ")
_SEPARATOR_ALIASES = {"\\t": "\t", "tab": "\t", "space": " "}
# The control characters of the normalized copy.
_CELL_SEPARATOR = "\x1f"
_QUOTED_NEWLINE = "\x1e"
_UNCLOSED_QUOTE = "\x1d"
_BLOCK_SIZE = 2**18


class _SeparatorScore(NamedTuple):
    """How well a separator fits. Scores compare field by field."""

    has_header: bool
    regular_share: float  # of the rows that have the most common width
    width: int
    tie_break: float = -math.inf


def read_delimited(stream: TextIO, copy_path: Path, label: str, kind: Kind, options: LoadOptions) -> SourceTable:
    """Write a normalized copy of `stream` to `copy_path`, and return a table over the copy."""
    read_line = partial(_read_line, stream, label)
    lines = list(itertools.islice(iter(read_line, ""), HEAD_ROWS))
    separator = options.separator
    declaration = re.fullmatch(r'"?sep=(.+?)"?[,;]*\n', lines[0], re.IGNORECASE) if lines else None
    if declaration:
        lines[0] = "\n"
        separator = separator or declaration[1]
    separator = separator or _detect_separator(lines, label, kind, options)
    separator = _SEPARATOR_ALIASES.get(separator, separator)

    head_lines = _normalize_block("".join(lines), separator, read_line, label).split("\n")[:-1]
    head = _split_cells(head_lines)
    if not any(map(any, head)):
        raise DataError(f"{label} is empty. Check that it is the right file, and that it was written completely.")
    header_index, names = find_header(head, options)
    validate_width(len(names), label)
    first_data_index = 0 if header_index is None else header_index + 1

    has_quoted_newlines = any(_QUOTED_NEWLINE in line for line in head_lines)
    with copy_path.open("w", encoding="utf-8", newline="\n") as output:
        output.writelines(f"{line}\n" for line in head_lines[first_data_index:])
        while block := stream.read(_BLOCK_SIZE):
            block = _normalize_block(block + read_line(), separator, read_line, label)
            has_quoted_newlines = has_quoted_newlines or _QUOTED_NEWLINE in block
            output.write(block)

    notes = []
    if any(map(any, head[: header_index or 0])):
        notes.append(f"The header of {label} is on line {first_data_index}; the text above it was not read.")
    return SourceTable(
        label=label,
        rows=_select_rows(copy_path, names, has_quoted_newlines),
        names=names,
        types=["VARCHAR"] * len(names),
        has_header=header_index is not None,
        is_editable=True,
        is_untyped=True,
        row_unit="line",
        first_row_number=first_data_index + 1,
        notes=notes,
    )


def _read_line(stream: TextIO, label: str) -> str:
    line = stream.readline(MAX_LINE_LENGTH + 1)
    if len(line) > MAX_LINE_LENGTH:
        raise LimitError(f"{label} has a line of over {MAX_LINE_LENGTH:,} characters. Check that it is a table.")
    return line


def _split_cells(lines: list[str]) -> list[list[str]]:
    return [[cell.replace(_QUOTED_NEWLINE, " ").strip() for cell in line.split(_CELL_SEPARATOR)] for line in lines]


def _detect_separator(lines: list[str], label: str, kind: Kind, options: LoadOptions) -> str:
    text = "".join(lines)
    is_numeric = not re.search(r"[^\d\s.,]|, ", text)
    scores = {separator: _score_separator(text, separator, is_numeric, label, options) for separator in SEPARATORS}
    best = max(SEPARATORS, key=scores.__getitem__)
    is_poor_fit = (best == " " and not is_numeric) or not scores[best].regular_share
    if kind == "ratings" and lines and is_poor_fit:
        # Baskets have no common width, and their items' names contain spaces.
        line_counts = {
            separator: sum(separator in line for line in lines) for separator in SEPARATORS if separator != " "
        }
        commonest = max(line_counts, key=line_counts.__getitem__)
        min_line_count = 1 if options.baskets else len(lines) / 4
        if line_counts[commonest] >= min_line_count:
            return commonest
    if best == " " and len(lines[0].split()) == 1 and count_known_names(lines[:1], options):
        return ","  # a single column of names or titles, in which spaces separate nothing
    return best


def _score_separator(text: str, separator: str, is_numeric: bool, label: str, options: LoadOptions) -> _SeparatorScore:
    lines = _normalize_block(text, separator, lambda: "", label).split("\n")
    rows = [row for row in _split_cells(lines) if any(row)]
    width = 1
    regular_share = 0.0
    if rows:
        width, row_count = Counter(map(len, rows)).most_common(1)[0]
        regular_share = row_count / len(rows) if width > 1 else 0
    if separator == " ":
        # Titles and dates contain spaces too, so spaces have full weight only between plain numbers.
        weight = 1 if is_numeric else 0.4
        return _SeparatorScore(has_header=False, regular_share=weight * regular_share, width=width if width > 1 else -1)
    return _SeparatorScore(
        has_header=any(count_known_names(row, options) >= 2 for row in rows[:20] if len(row) > 1),
        regular_share=regular_share,
        width=width,
        tie_break=-len(rows[-1][0]) if rows else 0,
    )


def _normalize_block(block: str, separator: str, read_line: Callable[[], str], label: str) -> str:
    """Resolve the quotes and separators in `block`. Each record stays on the line where it begins.

    `read_line` supplies the rest of a record that continues after the block.
    """
    if any(character in block for character in ("\0", _CELL_SEPARATOR, _QUOTED_NEWLINE, _UNCLOSED_QUOTE)):
        raise DataError(
            f"{label} holds control characters, so it is not plain text. Give CSV, gzip, Parquet, JSON or "
            "xlsx; for UTF-16 with no byte-order mark, give encoding='utf-16-le'."
        )
    if block and not block.endswith("\n"):
        block += "\n"
    if '"' not in block or len(separator) > 1:
        return _normalize_unquoted(block, separator)
    return "".join(_normalize_quoted(deque(io.StringIO(block)), separator, read_line))


def _normalize_unquoted(text: str, separator: str) -> str:
    if separator == " " and re.search(r"  |\t|^ |\n ", text):
        text = re.sub(r"(?m)^[ \t]+", "", text)
        text = re.sub(r"[ \t]+", " ", text)
    text = text.replace(separator, _CELL_SEPARATOR)
    if separator == " " and ":" in text:  # a date and its time of day are one cell
        return re.sub(rf"([-/.]\d\d+){_CELL_SEPARATOR}(?=\d\d?:\d\d)", r"\1 ", text)
    return text


def _normalize_quoted(pending_lines: deque[str], separator: str, read_line: Callable[[], str]) -> Iterator[str]:
    record_lines: list[str] = []

    def consume_line() -> str:
        line = pending_lines.popleft() if pending_lines else read_line()
        record_lines.append(line)
        return line

    def create_reader() -> Iterator[list[str]]:
        return csv.reader(iter(consume_line, ""), delimiter=separator, skipinitialspace=True, strict=True)

    records = create_reader()
    while pending_lines:
        record_lines.clear()
        try:
            record = _CELL_SEPARATOR.join(next(records)).replace("\n", _QUOTED_NEWLINE)
            yield record + "\n" * len(record_lines)
        except csv.Error:
            first_line, *later_lines = record_lines
            pending_lines.extendleft(filter(None, reversed(later_lines)))
            records = create_reader()
            yield _normalize_leniently(first_line.rstrip("\n"), separator) + "\n"


def _normalize_leniently(line: str, separator: str) -> str:
    """Normalize a `line` that is not strict CSV: padding follows a closing quote, or a cell only starts with one."""
    if line.count('"') % 2:
        return _UNCLOSED_QUOTE + line.replace(separator, _CELL_SEPARATOR)
    escaped = re.escape(separator)
    cells = re.findall(f'(?: *"((?:[^"]|"")*)" *|([^{escaped}]*)){escaped}', line + separator)
    return _CELL_SEPARATOR.join(quoted.replace('""', '"') or unquoted for quoted, unquoted in cells)


def _select_rows(path: Path, names: list[str], has_quoted_newlines: bool) -> sa.Subquery:
    """Return the `rows` of a `SourceTable` over the normalized copy at `path`."""
    width = len(names)
    min_width = max(position for position, name in enumerate(names, 1) if name)
    arguments = make_keyword_arguments(
        columns=func.struct_pack(*make_keyword_arguments(line="VARCHAR")),
        delim=_UNCLOSED_QUOTE * 2,  # never present, so DuckDB does not split the line
        header=False,
        auto_detect=False,
        quote="",
        escape="",
        new_line="\\n",
        max_line_size=8 * MAX_LINE_LENGTH,
        buffer_size=16 * MAX_LINE_LENGTH,
    )
    lines = func.read_csv(str(path), *arguments).table_valued("line")
    line = func.coalesce(lines.c.line, "")
    text = func.replace(line, _QUOTED_NEWLINE, "\n") if has_quoted_newlines else line
    rows = sa.select(line.label("line"), func.string_split(text, _CELL_SEPARATOR).label("cells")).subquery()
    cell_count = func.len(rows.c.cells)
    # Trailing unnamed columns may contain anything, except a cell that an extra separator shifted into them.
    surplus = func.array_to_string(func.list_slice(rows.c.cells, min_width + 1, cell_count), "")
    state = sa.case(
        (sa.and_(cell_count == width, func.ascii(rows.c.line).between(33, 126)), sa.null()),
        (func.regexp_full_match(rows.c.line, f"[\\s\\pZ\x1a{_CELL_SEPARATOR}]*"), BLANK),
        (func.starts_with(rows.c.line, _UNCLOSED_QUOTE), MALFORMED),
        ((cell_count < min_width) | ((cell_count > width) & (func.trim(surplus) != "")), MALFORMED),
    )
    source_line = func.ltrim(func.replace(rows.c.line, _QUOTED_NEWLINE, "\n"), _UNCLOSED_QUOTE)
    cells = [func.list_extract(rows.c.cells, index + 1) for index in range(width)]
    return build_rows(cells, state, func.string_split(source_line, _CELL_SEPARATOR))
