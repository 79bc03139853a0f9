"""Printing rows, messages and progress. Control characters in the data are escaped, and markup is not interpreted."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cfsql import csv_text

if TYPE_CHECKING:
    import pandas as pd

MAX_TABLE_ROWS = 1_000
REDIRECTED_TABLE_WIDTH = 160
COLUMN_GAP = 2
# Control characters, and bidirectional overrides, which reorder a line.
_UNSAFE_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class OutputFormat(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def _escape_text(text: str) -> str:
    return _UNSAFE_CHARACTER.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def _write_stdout(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:  # the consumer, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_message(message: object, *, to_stderr: bool = False) -> None:
    text = "".join(f"{_escape_text(line)}\n" for line in str(message).split("\n"))
    if to_stderr:
        sys.stderr.write(text)
    else:
        _write_stdout(text)


def print_summary(message: object, output_format: OutputFormat) -> None:
    """Print a message that follows rows. After CSV or JSON it goes to standard error, so that they stay parsable."""
    print_message(message, to_stderr=output_format != OutputFormat.table)


def print_json(value: object) -> None:
    _write_stdout(json.dumps(value, default=str) + "\n")


def print_report(report: Any, output_format: OutputFormat) -> None:
    """Print the dataclass `report` as JSON, or as its text in any other format."""
    if output_format == OutputFormat.json:
        print_json(dataclasses.asdict(report))
    else:
        print_message(report)


def print_frame(frame: pd.DataFrame, output_format: OutputFormat = OutputFormat.table) -> None:
    if output_format == OutputFormat.table:
        _print_table(frame)
    elif output_format == OutputFormat.json:
        text = frame.to_json(orient="records", date_format="iso", double_precision=15, default_handler=str)
        _write_stdout(text + "\n")
    elif sys.stdout.isatty():
        print_message(csv_text(frame).replace("\r\n", "\n").rstrip("\n"))
    else:
        _write_stdout(csv_text(frame))


def _print_table(frame: pd.DataFrame) -> None:
    """Print the first MAX_TABLE_ROWS rows and the columns that fit, and then the number of those omitted."""
    console = Console(width=None if sys.stdout.isatty() else REDIRECTED_TABLE_WIDTH)
    visible_rows = frame.head(MAX_TABLE_ROWS)
    table = _build_table(visible_rows, console.width)
    with console.capture() as capture:
        console.print(table)
    _write_stdout(capture.get())

    omitted = []
    if len(frame) > len(visible_rows):
        omitted.append(f"{len(frame) - len(visible_rows):,} more rows")
    if len(frame.columns) > len(table.columns):
        omitted.append(f"{len(frame.columns) - len(table.columns):,} more columns")
    if omitted:
        print_message(f"{' and '.join(omitted)}: use --format csv or json to see everything.")


def _build_table(frame: pd.DataFrame, width: int) -> Table:
    names = _order_columns(frame)
    # Titles identify the items for a person, so they wrap and are never omitted.
    min_column_count = max((names.index(name) + 1 for name in ("title", "because_title") if name in names), default=1)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    cells_by_column: list[list[str]] = []
    remaining_width = width + COLUMN_GAP
    for name in names:
        cells = _format_column(frame[name])
        remaining_width -= max(map(len, [name, *cells])) + COLUMN_GAP
        if remaining_width < 0 and len(cells_by_column) >= min_column_count:
            break
        is_numeric = frame[name].dtype.kind in "iuf"
        header = Text(_escape_text(name))
        table.add_column(header, justify="right" if is_numeric else "left", no_wrap=is_numeric, overflow="fold")
        cells_by_column.append(cells)
    for row in zip(*cells_by_column, strict=True):
        table.add_row(*map(Text, row))
    return table


def _order_columns(frame: pd.DataFrame) -> list[str]:
    """Return the column names with `because_title` after `title`, ahead of the other catalogue columns."""
    names = [str(name) for name in frame.columns]
    if "because_title" in names:
        names.remove("because_title")
        index = names.index("title") + 1 if "title" in names else len(names)
        names.insert(index, "because_title")
    return names


def _format_column(column: pd.Series[Any]) -> list[str]:
    return ["" if is_null else _format_cell(value) for value, is_null in zip(column, column.isna(), strict=True)]


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:.4f}"
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return _escape_text(str(value))


@contextmanager
def show_progress() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback `(stage, fraction)` that draws a progress bar on a terminal, and does nothing elsewhere."""
    if not (sys.stderr.isatty() and sys.stdout.isatty()):
        yield lambda stage, fraction: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    description_column = TextColumn("[progress.description]{task.description}")
    columns = (description_column, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task_id = progress.add_task("starting", total=1)
        yield lambda stage, fraction: progress.update(task_id, description=stage, completed=min(fraction, 0.999))
