"""Parse the formats that are read into memory in full: workbooks and JSON."""

from __future__ import annotations

import functools
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from python_calamine import CalamineWorkbook, SheetVisibleEnum

from cfsql.errors import DataError, LimitError
from cfsql.ingest.options import MAX_CELLS, MAX_DOCUMENT_BYTES
from cfsql.validation import format_value

# A comment or a line with no separator, and then a JSON object. Read as delimited text, its keys would become ids.
_JSON_AFTER_A_TITLE = r'((//|#).*|[^\n,;\t|]*)\n\s*\[?\s*\{\s*"'


def validate_size(byte_count: int, label: str) -> None:
    if byte_count > MAX_DOCUMENT_BYTES:
        raise LimitError(
            f"{label} holds {byte_count:,} bytes, and the limit for JSON and workbooks is {MAX_DOCUMENT_BYTES:,}. "
            "Save it as CSV or Parquet."
        )


def parse_workbook(path: Path, label: str, sheet: str | int | None) -> list[list[Any]]:
    """Return the rows of `sheet`, a name or a position. With None, read the only visible sheet that has data."""
    validate_size(path.stat().st_size, label)
    if zipfile.is_zipfile(path):
        _validate_archive(path, label)
    with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
        names = workbook.sheet_names
        get_sheet = functools.cache(functools.partial(workbook.get_sheet_by_name, load_merged_cells=False))
        if sheet is None:
            visible = [entry.name for entry in workbook.sheets_metadata if entry.visible == SheetVisibleEnum.Visible]
            matches = [name for name in visible if get_sheet(name).height] or names[:1]
        elif sheet in names or (str(sheet) in names and int(sheet) > len(names)):
            matches = [str(sheet)]
        else:
            matches = [name for position, name in enumerate(names, 1) if str(position) == str(sheet)]
        if len(matches) != 1:
            raise DataError(f"{label} has the sheets {format_value(names)}. Choose one with sheet=.")
        return get_sheet(matches[0]).to_python(skip_empty_area=False)


def _validate_archive(path: Path, label: str) -> None:
    with zipfile.ZipFile(path) as archive:
        validate_size(sum(member.file_size for member in archive.infolist()), label)
        if not {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise DataError(f"{label} is a zip archive. Unpack it, and load the file inside.")
        for member_name in archive.namelist():
            with archive.open(member_name) as stream:
                _validate_dimension(stream.read(4096), label)


def _validate_dimension(xml_prefix: bytes, label: str) -> None:
    """Raise if a sheet spans over MAX_CELLS. It is read as a rectangle, so one distant cell could exhaust memory."""
    match = re.search(rb'dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', xml_prefix)
    if match is None:
        return
    column_letters, row_number = match.groups()
    width = 0
    for letter in column_letters:
        width = 26 * width + letter - ord("A") + 1
    if width * int(row_number) > MAX_CELLS:
        raise LimitError(
            f"A sheet of {label} reaches {(column_letters + row_number).decode()}, and the limit is "
            f"{MAX_CELLS:,} cells. Delete the cells outside the table, or save it as CSV."
        )


def is_json(prefix: str) -> bool:
    """Return whether a file that starts with `prefix` is JSON. A lone brace or bracket may open an id or a name."""
    opening = "".join(prefix.split())[:2]
    return opening in ('{"', "[{", "[[", "[]", "{}") or bool(re.match(_JSON_AFTER_A_TITLE, prefix))


def parse_json(text: str, label: str) -> tuple[Any, str]:
    """Return the JSON or JSON Lines document, and the unit that numbers its records. An invalid line stays text."""
    try:
        return json.loads(text), "record"
    except (ValueError, RecursionError) as error:
        records = [_parse_json_line(line) for line in text.split("\n")]
        first_record = next(record for record in records if record is not None)
        if not isinstance(first_record, dict | list):
            raise DataError(f"{label} is not valid JSON: {error}. Correct it there.") from error
        return records, "line"


def _parse_json_line(line: str) -> Any:
    try:
        return json.loads(line) if line.strip() else None
    except (ValueError, RecursionError):
        return line
