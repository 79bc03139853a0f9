"""What all routes share: the ids that a call requests, and running a statement or a stored macro."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

import sqlalchemy as sa

from cfsql.dialects.duckdb import Command, identifier, to_sql
from cfsql.errors import NotReadyError, QueryError
from cfsql.expressions import Expr
from cfsql.ids import Axis, IdType, format_ids, parse_id_text
from cfsql.queries.ranking import INPUT_INDEX
from cfsql.queries.user_batch import unnest_item_list
from cfsql.schema import ModelTables, SchemaInfo, validate_model_name
from cfsql.storage import model_objects, registry
from cfsql.storage.connection import Connection
from cfsql.training.limits import MAX_LIST_LENGTH
from cfsql.validation import validate_number

if TYPE_CHECKING:
    import pandas as pd


@contextmanager
def register_ids(connection: Connection, ids: object) -> Iterator[sa.TableClause]:
    """Yield `raw_id` and INPUT_INDEX: each distinct id as text, in the order given."""
    import pyarrow as pa

    raw_ids = list(dict.fromkeys(format_ids(ids)))
    columns = {"raw_id": pa.array(raw_ids, pa.string()), INPUT_INDEX: pa.array(range(len(raw_ids)), pa.int64())}
    with connection.register_arrow(pa.table(columns)) as table:
        yield table


def get_distinct_ids(raw_ids: sa.FromClause, axis: Axis, schema: SchemaInfo) -> sa.FromClause:
    """Return the stored ids for the table of `register_ids`."""
    stored_id = parse_id_text(raw_ids.c.raw_id, schema.get_id_type(axis))
    return sa.select(stored_id.label(f"{axis}_id")).distinct().subquery()


def get_output_id(connection: Connection, raw_id: Expr, id_type: IdType) -> Expr:
    """Return the text column `raw_id` as stored ids, or unchanged if the stored type cannot represent one of them."""
    stored_id = parse_id_text(raw_id, id_type)
    if connection.fetch_all(sa.select(raw_id).where(stored_id.is_(None)).limit(1)):
        return raw_id
    return stored_id


def make_parameter(name: str | int) -> Expr:
    return sa.literal_column(f"${name}")


def unnest_parameter(schema: SchemaInfo, name: str) -> sa.FromClause:
    """Return the `item_id` of the list in the parameter `name`, with its text."""
    return unnest_item_list(
        sa.cast(make_parameter(name), sa.ARRAY(sa.String)), schema, f"{name}_items", keeps_text=True
    )


def run_statement(connection: Connection, statement: str, parameters: Mapping[str, object]) -> pd.DataFrame:
    """Pass only the `parameters` that `statement` uses, as DuckDB refuses others. A model may ignore a basket."""
    used_parameters = {name: value for name, value in parameters.items() if f"CAST(${name} AS" in statement}
    return connection.fetch_frame(statement, used_parameters)


def validate_list_length(n: object) -> int:
    return int(validate_number("n", n, 1, MAX_LIST_LENGTH, integer=True))


@lru_cache(maxsize=256)
def compile_macro_call(model_name: str, suffix: str, positional_count: int, keywords: tuple[str, ...] = ()) -> str:
    """Return a call of the macro cf_M_`suffix`, with a numbered parameter for each argument."""
    arguments: list[object] = [make_parameter(number) for number in range(1, positional_count + 1)]
    for number, keyword in enumerate(keywords, positional_count + 1):
        arguments.append(Command("{} := {}", identifier(keyword), make_parameter(number)))
    macro = identifier(ModelTables.for_model(model_name, SchemaInfo()).get_name(suffix))
    return to_sql(Command("SELECT * FROM {}({})", macro, Command.join_parts(", ", arguments)))


def call_macro(
    connection: Connection, model_name: str, suffix: str, *arguments: object, **keywords: object
) -> pd.DataFrame:
    statement = compile_macro_call(validate_model_name(model_name), suffix, len(arguments), tuple(keywords))
    with diagnose_model_errors(connection, model_name):
        return connection.fetch_frame(statement, [*arguments, *keywords.values()])


@contextmanager
def diagnose_model_errors(connection: Connection, model_name: str) -> Iterator[None]:
    """If a query fails, check whether the model is unknown, not built or incomplete, and raise that instead."""
    try:
        yield
    except QueryError as error:
        record = registry.get_record(connection, model_name)
        if missing_objects := model_objects.find_missing_objects(connection, record):
            raise NotReadyError(
                f"The model {model_name!r} has lost {', '.join(missing_objects)}. Run db.refresh() or `cfsql refresh`."
            ) from error
        raise
