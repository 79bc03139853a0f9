"""The names and types of an exported table's columns in another database, and the conversion of values to them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from cfsql.errors import ConfigError
from cfsql.external.databases import MYSQL_BACKENDS, as_json
from cfsql.validation import format_value

ColumnType: TypeAlias = sa.types.TypeEngine[Any]

_MAX_POSTGRES_NAME_BYTES = 63
_MAX_MYSQL_NAME_LENGTH = 64
# In each sequence, a type can represent the values of those before it. Text can represent all values.
_NUMBER_TYPES = (sa.Integer, sa.Numeric, sa.Float)
_DATE_TYPES = (sa.Date, sa.DateTime)


def get_column_types(schema: pa.Schema, dialect: sa.Dialect) -> dict[str, ColumnType]:
    """Return a type for each field of `schema`, in order, under its name as the database would truncate it.

    A name that then collides with an earlier one gets its position as a suffix.
    """
    column_types: dict[str, ColumnType] = {}
    for position, field in enumerate(schema, 1):
        name = _truncate_name(field.name, "", dialect)
        if name.lower() in map(str.lower, column_types):
            name = _truncate_name(field.name, f"_{position}", dialect)
        column_types[name] = _convert_type(field.type, dialect)
    return column_types


def _truncate_name(name: str, suffix: str, dialect: sa.Dialect) -> str:
    if dialect.name == "postgresql":
        name = name.encode()[: _MAX_POSTGRES_NAME_BYTES - len(suffix)].decode(errors="ignore")
    elif dialect.name in MYSQL_BACKENDS:
        name = name[: _MAX_MYSQL_NAME_LENGTH - len(suffix)].rstrip()
    return name + suffix


def _convert_type(arrow_type: pa.DataType, dialect: sa.Dialect) -> ColumnType:
    is_mysql = dialect.name in MYSQL_BACKENDS
    if pa.types.is_dictionary(arrow_type):
        return _convert_type(arrow_type.value_type, dialect)
    if pa.types.is_list(arrow_type) and not pa.types.is_nested(arrow_type.value_type) and dialect.name == "postgresql":
        return sa.ARRAY(_convert_type(arrow_type.value_type, dialect))
    if pa.types.is_decimal(arrow_type) or arrow_type == pa.uint64():
        return sa.Numeric(65, getattr(arrow_type, "scale", 0)) if is_mysql else sa.Numeric()
    if pa.types.is_timestamp(arrow_type):
        return mysql.DATETIME(fsp=6) if is_mysql else sa.DateTime(timezone=arrow_type.tz is not None)
    types_by_predicate: dict[Callable[[pa.DataType], bool], ColumnType] = {
        pa.types.is_integer: sa.BigInteger(),
        pa.types.is_floating: sa.Double(),
        pa.types.is_boolean: sa.Boolean(),
        pa.types.is_date: sa.Date(),
        pa.types.is_time: sa.Time(),
        pa.types.is_binary: sa.LargeBinary(),
        pa.types.is_nested: sa.JSON(none_as_null=True),
    }
    for matches, column_type in types_by_predicate.items():
        if matches(arrow_type):
            return column_type
    return _get_text_type(dialect)


def _get_text_type(dialect: sa.Dialect) -> ColumnType:
    return mysql.LONGTEXT() if dialect.name in MYSQL_BACKENDS else sa.Text()


def get_common_type(current: ColumnType, required: ColumnType, dialect: sa.Dialect) -> ColumnType:
    """Return a type that can represent the values of both. It is the object `current` if that suffices."""
    if isinstance(current, sa.String):
        return current
    if isinstance(required, sa.Boolean) and isinstance(current, mysql.TINYINT):
        return current
    for hierarchy in (_NUMBER_TYPES, _DATE_TYPES):
        if isinstance(current, hierarchy) and isinstance(required, hierarchy):
            return required if _get_width(required, hierarchy) > _get_width(current, hierarchy) else current
    if isinstance(current, sa.ARRAY) and isinstance(required, sa.ARRAY):
        item_type = get_common_type(current.item_type, required.item_type, dialect)
        return current if item_type is current.item_type else sa.ARRAY(item_type)
    return current if current.python_type is required.python_type else _get_text_type(dialect)


def _get_width(column_type: ColumnType, hierarchy: tuple[type, ...]) -> tuple[int, int]:
    """Return the last index in `hierarchy` that matches `column_type`, and its number of decimals."""
    level = max(index for index, base in enumerate(hierarchy) if isinstance(column_type, base))
    return level, getattr(column_type, "scale", 0) or 0


def convert_values(values: pa.Array, column: sa.Column[Any], dialect: sa.Dialect) -> pa.Array:
    """Prepare `values` for `column`. Refuse those that a numeric column would silently alter, such as 5.99 or 007."""
    if pa.types.is_dictionary(values.type):
        return convert_values(values.dictionary_decode(), column, dialect)
    if pa.types.is_timestamp(values.type):
        time_zone = "UTC" if values.type.tz else None
        return values.cast(pa.timestamp("us", time_zone), safe=False)
    would_parse = pa.types.is_string(values.type) and isinstance(column.type, _NUMBER_TYPES)
    is_fractional = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
    would_round = is_fractional and isinstance(column.type, sa.Integer) and dialect.name != "sqlite"
    if not (would_parse or would_round):
        return values
    integers = _cast_to_exact_integers(values)
    if integers is not None:
        return integers
    index = next(index for index in range(len(values)) if _cast_to_exact_integers(values.slice(index, 1)) is None)
    raise ConfigError(
        f"The column {column.name!r} of the table {column.table.name!r} is {column.type}, which cannot hold "
        f"{format_value(values[index].as_py())}. cfsql alters only a table that it created, so give that column a "
        "wider type, or name a new table."
    )


def _cast_to_exact_integers(values: pa.Array) -> pa.Array | None:
    """Return `values` as int64, or None if that would change any of them."""
    with suppress(pa.ArrowInvalid):
        integers = values.cast(pa.int64())
        if not pa.types.is_string(values.type) or integers.cast(values.type).equals(values):
            return integers
    return None


class ValueTypedParameter(sa.TypeDecorator[Any]):
    """Binds each value according to its Python type, and a list or a dict as JSON."""

    impl = sa.types.NullType
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> Any:
        if isinstance(value, list | dict):
            return as_json(value)
        if value is None or isinstance(value, str | int | float):
            return value
        process = sa.literal(value).type.dialect_impl(dialect).bind_processor(dialect)
        return process(value) if process else value
