"""Read paths, globs and streams: decompress each file, detect its format and encoding, and call its reader."""

from __future__ import annotations

import glob
import gzip
import math
import os
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, TextIO

import charset_normalizer
import sqlalchemy as sa
from python_calamine import CalamineError

from cfsql.errors import ConfigError, DataError, LimitError, QueryError
from cfsql.ingest.options import GZIP_ALLOWANCE_BYTES, MAX_GZIP_RATIO, Kind, LoadOptions
from cfsql.ingest.readers import documents, objects
from cfsql.ingest.readers.delimited import read_delimited
from cfsql.ingest.table import SourceTable, wrap_relation
from cfsql.storage.connection import Connection, make_temp_name
from cfsql.storage.opening import is_database
from cfsql.storage.temp_directories import open_temp_directory
from cfsql.validation import format_value

_BLOCK_SIZE = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BYTE_ORDER_MARK = "\ufeff"
_DETECTED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference


def read_files(
    connection: Connection, stack: ExitStack, source: Any, kind: Kind, options: LoadOptions
) -> Iterator[SourceTable]:
    """Yield a table for each file of `source`: a path, a glob, an open file, or "-" for standard input."""
    temp_directory = stack.enter_context(open_temp_directory())
    if source == "-":
        source = sys.stdin.buffer
    for path, label in _iterate_files(source, temp_directory):
        try:
            yield _read_file(connection, stack, path, temp_directory, label, kind, options)
        except (OSError, EOFError, zlib.error, zipfile.BadZipFile, CalamineError, QueryError) as error:
            raise DataError(
                f"Cannot read {label}: {error}. Check that the file is complete and readable, or save it again."
            ) from error
        except UnicodeError as error:
            raise _make_encoding_error(label) from error


def _iterate_files(source: Any, temp_directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield the path and the label of each file. A stream is first copied to `temp_directory`."""
    if hasattr(source, "read"):
        yield _spool_stream(source, temp_directory), "the input"
        return
    for path in _expand_pattern(source):
        label = path.name if path.name.isprintable() else repr(path.name)
        if path.is_fifo() or path.is_char_device():
            with path.open("rb") as pipe:
                yield _spool_stream(pipe, temp_directory), label
        else:
            yield path, label


def _expand_pattern(pattern: str | os.PathLike[str]) -> list[Path]:
    # Unlike the methods of Path, the functions of os.path accept a name of any length.
    path = Path(pattern).expanduser()
    if os.path.isdir(path):  # noqa: PTH112
        raise DataError(f"{path} is a directory. Name a file, or a pattern such as {path / '*.csv'}.")
    if os.path.exists(path):  # noqa: PTH110
        if is_database(path):
            raise DataError(
                f"{path} is a DuckDB database, not a file of rows. Name a file, or save a table as the source."
            )
        return [path]
    paths = []
    for match in sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        if os.path.exists(match) and not os.path.isdir(match) and not is_database(Path(match)):  # noqa: PTH110, PTH112
            paths.append(Path(match))
    if not paths:
        raise DataError(f"There is no file {format_value(str(pattern))}. Check the path.")
    return paths


def _spool_stream(stream: IO[Any], temp_directory: Path) -> Path:
    path = temp_directory / make_temp_name("input")
    with path.open("wb") as output:
        while block := stream.read(_BLOCK_SIZE):
            output.write(block.encode() if isinstance(block, str) else block)
    return path


def _read_file(
    connection: Connection,
    stack: ExitStack,
    path: Path,
    temp_directory: Path,
    label: str,
    kind: Kind,
    options: LoadOptions,
) -> SourceTable:
    magic = _read_magic(path)
    if magic.startswith(_GZIP_MAGIC):
        path = _decompress_file(path, temp_directory, label)
        magic = _read_magic(path)
    if magic == _PARQUET_MAGIC:
        return wrap_relation(connection, scan_parquet(path), label)
    if magic in _WORKBOOK_MAGICS:
        rows = documents.parse_workbook(path, label, options.sheet)
        return objects.read_sheet(connection, stack, rows, label, options)
    with _open_text(path, label, options.encoding) as stream:
        prefix = stream.read(1000).lstrip(f"{_BYTE_ORDER_MARK} \t\n")
        stream.seek(0)
        if stream.read(1) != _BYTE_ORDER_MARK:
            stream.seek(0)
        if options.separator is None and documents.is_json(prefix):
            documents.validate_size(path.stat().st_size, label)
            document, row_unit = documents.parse_json(stream.read(), label)
            return objects.read_document(connection, stack, document, row_unit, label, kind, options)
        return read_delimited(stream, temp_directory / make_temp_name("lines"), label, kind, options)


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(4)


def scan_parquet(path: Path) -> sa.TableValuedAlias:
    # DuckDB would interpret brackets in the file name as a pattern.
    return sa.func.read_parquet(glob.escape(str(path.absolute()))).table_valued()


def _decompress_file(path: Path, temp_directory: Path, label: str) -> Path:
    max_bytes = max(GZIP_ALLOWANCE_BYTES, MAX_GZIP_RATIO * path.stat().st_size)
    output_path = temp_directory / make_temp_name("expanded")
    with gzip.open(path) as stream, output_path.open("wb") as output:
        while block := stream.read(_BLOCK_SIZE):
            output.write(block)
            if output.tell() > max_bytes:
                raise LimitError(
                    f"{label} expands to over {MAX_GZIP_RATIO} times its size. To load it, unpack it first."
                )
    return output_path


def _open_text(path: Path, label: str, encoding: str | None) -> TextIO:
    encoding = encoding or _detect_encoding(path, label)
    try:
        return path.open(encoding=encoding)
    except LookupError as error:
        raise ConfigError(f"encoding={encoding!r} is not known. Use a name such as 'cp1251'.") from error


def _detect_encoding(path: Path, label: str) -> str:
    sample = _read_non_ascii_block(path)
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_DETECTED_ENCODINGS, threshold=math.inf)
    # Bytes are rarely valid Unicode by chance. Windows-1252 decodes almost any bytes, so its text must be plausible.
    encodings = [match.encoding for match in matches if match.encoding != "cp1252" or match.chaos < 0.2]
    if not encodings:
        raise _make_encoding_error(label)
    return min(encodings, key=_DETECTED_ENCODINGS.index)


def _read_non_ascii_block(path: Path) -> bytes:
    """Return the first block that is not ASCII, because a large file may not fit in memory."""
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK_SIZE):
            # A line ends on a character boundary, except in UTF-16, where a block does.
            if b"\0" not in block:
                block += stream.readline(_BLOCK_SIZE)
            if not block.isascii():
                return block
    return b""


def _make_encoding_error(label: str) -> DataError:
    return DataError(f"Cannot decode {label} as text. Name its encoding, such as encoding='cp1252' or 'cp1251'.")
