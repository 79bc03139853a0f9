"""Installing a package in PostgreSQL, and removing it.

Each deployment fills new tables, whose names end in its number, and redefines the functions to read them in the same
transaction. So it takes no lock that a caller needs, and each call reads the formulas and tables of one deployment.
"""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sa
from sqlalchemy import func

from cfsql.dialects.duckdb import Command, DuckType, identifier
from cfsql.errors import ConfigError
from cfsql.external import databases, postgres
from cfsql.ids import IdType
from cfsql.schema import ModelTables, SchemaInfo
from cfsql.targets.postgres.functions import FUNCTION_SUFFIXES, Function, FunctionBuilder
from cfsql.targets.postgres.history import HISTORY_CTE, History
from cfsql.targets.postgres.history_source import HistorySource
from cfsql.targets.postgres.indexes import list_missing_indexes
from cfsql.targets.postgres.objects import (
    SchemaObject,
    list_model_objects,
    list_objects,
    list_open_transactions,
    run_statement,
)
from cfsql.targets.postgres.package import TABLE_SUFFIXES, Package
from cfsql.validation import format_value

MIN_SERVER_VERSION = 14
DRAIN_TIMEOUT_SECONDS = 2  # how long to wait for the transactions that may read the replaced tables
_DRAIN_POLL_SECONDS = 0.02
# In the comment of a replaced table, this precedes the ids of the transactions that may still read it.
_RETENTION_NOTE = "Replaced, and kept for the transactions: "


@dataclass
class DeployReport:
    """`history` has the column for each role, and `indexes` a statement for each index that the history lacks."""

    model: str
    target: str
    functions: list[str]
    history: dict[str, str]
    indexes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        columns = ", ".join(f"{role}={column}" for role, column in self.history.items())
        lines = [f"deployed {self.model} to {self.target} as {', '.join(self.functions)}, on the history's {columns}"]
        for statement in self.indexes:
            lines.append(f"each call reads a whole table of the history until you run: {statement};")
        return "\n".join([*lines, *self.notes])

    __repr__ = __str__


def install_package(url: str, package: Package, source: HistorySource) -> DeployReport:
    """Install `package` in one transaction, and drop the tables that it replaces in a second."""

    def create_objects(connection: sa.Connection) -> tuple[DeployReport, set[str]]:
        search_path = _lock_schema(connection, url)
        query = databases.get_source_sql(connection, source.table, source.query)
        options = replace(source.options, scale=source.options.scale or package.scale)
        history = History.from_query(connection, query, options)
        existing_objects = list_objects(connection)
        _check_function_names(existing_objects, package)
        tables = _create_tables(connection, package, existing_objects)
        _check_item_ids(connection, tables["items"], history, package.id_types["item"])
        functions = FunctionBuilder(package, history, tables).build_functions()
        old_objects = [existing for existing in existing_objects if existing.model_name == package.model_name]
        _swap_objects(connection, package.model_name, tables, functions, old_objects, search_path)
        report = DeployReport(
            model=package.model_name,
            target=url,
            functions=[f"{function.name}({function.parameter_name}, n)" for function in functions],
            history={role: column.name for role, column in history.columns.items()},
            indexes=list_missing_indexes(connection, history),
        )
        return report, {old_object.name for old_object in old_objects if old_object.kind == "TABLE"}

    report, old_table_names = databases.run_transaction(url, create_objects)
    if old_table_names:
        drop_tables = partial(_drop_replaced_tables, model_name=package.model_name, table_names=old_table_names)
        databases.run_transaction(url, drop_tables)
    return report


def is_installed(url: str, model_name: str) -> bool:
    """Return whether all functions of the model exist, and all tables of its latest deployment."""
    objects = databases.run_transaction(url, partial(list_model_objects, model_name=model_name))
    number = max((table.deployment_number for table in objects if table.kind == "TABLE"), default=0)
    tables = ModelTables.for_model(model_name, SchemaInfo())
    expected = {("FUNCTION", tables.get_name(suffix)) for suffix in FUNCTION_SUFFIXES}
    expected |= {("TABLE", f"{tables.get_name(suffix)}_{number}") for suffix in TABLE_SUFFIXES}
    return expected <= {(schema_object.kind, schema_object.name) for schema_object in objects}


def uninstall_models(url: str, model_name: str | None) -> list[str]:
    """Drop the objects of `model_name`, or of all models, in one transaction. Return the names of those models."""

    def drop_objects(connection: sa.Connection) -> list[str]:
        _lock_schema(connection, url)
        removed_names = set()
        functions_first = sorted(list_objects(connection), key=lambda schema_object: schema_object.kind == "TABLE")
        for schema_object in functions_first:
            if schema_object.model_name is not None and model_name in (None, schema_object.model_name):
                schema_object.drop_object(connection)
                removed_names.add(schema_object.model_name)
        return sorted(removed_names)

    return databases.run_transaction(url, drop_objects)


def delete_dismissals(url: str, model_name: str, user_hashes: list[str]) -> None:
    """Delete the dismissals of these users from every deployment of the model that still has tables."""

    def delete_rows(connection: sa.Connection) -> None:
        _lock_schema(connection, url)
        for schema_object in list_model_objects(connection, model_name):
            if schema_object.base_name.endswith("_dismissed"):
                table = sa.table(schema_object.name, sa.column("user_hash"))
                run_statement(connection, sa.delete(table).where(table.c.user_hash.in_(user_hashes)))

    databases.run_transaction(url, delete_rows)


def _lock_schema(connection: sa.Connection, url: str) -> list[str]:
    """Check the server, and wait for any other deployment to the current schema. Return the search path."""
    major_version, *_ = connection.dialect.server_version_info or (0,)
    if int(major_version) < MIN_SERVER_VERSION:
        raise ConfigError(
            f"{url} is PostgreSQL {major_version}, and a deployment needs {MIN_SERVER_VERSION} or later. "
            "Upgrade it, or use export."
        )
    if not postgres.can_copy(connection):
        raise ConfigError(
            f"{url} uses the driver {connection.dialect.driver}, and a deployment needs psycopg. "
            "Start the URL with postgresql://."
        )
    search_path: list[str] = run_statement(connection, sa.select(func.current_schemas(False))).scalar_one()
    if not search_path:
        raise ConfigError(
            f"The role at {url} has no schema on its search_path. Create one that it owns, with its name."
        )
    run_statement(connection, sa.select(func.pg_advisory_xact_lock(func.hashtext(f"cfsql {search_path[0]}"))))
    return search_path


def _check_function_names(existing_objects: list[SchemaObject], package: Package) -> None:
    function_names = [package.tables.get_name(suffix) for suffix in FUNCTION_SUFFIXES]
    for existing in existing_objects:
        is_conflict = existing.kind == "FUNCTION" and existing.name in function_names
        if is_conflict and existing.model_name != package.model_name:
            raise ConfigError(
                f"The function {existing.name}({existing.arguments}) already exists, and cfsql did not create it. "
                "Rename it, or deploy a model of another name."
            )


def _create_tables(
    connection: sa.Connection, package: Package, existing_objects: list[SchemaObject]
) -> dict[str, sa.Table]:
    """Create and fill the package's tables under an unused deployment number, and return them by suffix."""
    prefix = package.tables.get_name("")
    used_numbers = [existing.deployment_number for existing in existing_objects if existing.name.startswith(prefix)]
    number = max(used_numbers, default=0) + 1
    tables = {}
    for suffix, path in package.files.items():
        with pq.ParquetFile(path) as file:
            schema: pa.Schema = file.schema_arrow
            columns = [sa.Column(column.name, _convert_type(column.type)) for column in schema]
            table = sa.Table(f"{package.tables.get_name(suffix)}_{number}", sa.MetaData(), *columns)
            table.create(connection)
            postgres.copy_in(connection, table, schema.names, file.iter_batches(databases.BATCH_ROWS), frozen=True)
        for key_column in package.index_columns[suffix]:
            _create_covering_index(connection, table, key_column)
        run_statement(connection, Command("ANALYZE {}", identifier(table.name)))
        tables[suffix] = table
    return tables


def _create_covering_index(connection: sa.Connection, table: sa.Table, key_column: str) -> None:
    """Index `key_column` and include all other columns, so that a call needs only an index scan."""
    included = Command.join_parts(", ", [identifier(column.name) for column in table.c if column.name != key_column])
    statement = Command(
        "CREATE INDEX ON {} ({}) INCLUDE ({})", identifier(table.name), identifier(key_column), included
    )
    run_statement(connection, statement)


def _convert_type(arrow_type: pa.DataType) -> sa.types.TypeEngine[object]:
    if pa.types.is_string(arrow_type):
        return DuckType('text COLLATE "C"')
    if pa.types.is_integer(arrow_type):
        return DuckType("bigint")
    if pa.types.is_boolean(arrow_type):
        return DuckType("boolean")
    return DuckType("float8")


def _check_item_ids(connection: sa.Connection, items: sa.Table, history: History, id_type: IdType) -> None:
    """Refuse a model whose item ids differ from the history's: it would return only popular items, or fail later."""
    sql_type = history.get_sql_type("item")
    advice = "Check that this is the history that it was built from, or name its item column with item=."
    try:
        run_statement(connection, sa.select(func.count(sa.cast(items.c.item_id, DuckType(sql_type)))))
    except sa.exc.DBAPIError as error:
        cause = str(error.orig).splitlines()[0]
        raise ConfigError(f"The history's items are {sql_type}, and the model has others: {cause}. {advice}") from None
    column_name = history.columns["item"].name
    item = sa.table(HISTORY_CTE, sa.column(column_name)).c[column_name]
    is_known = history.to_stored_id(item, "item", id_type).in_(sa.select(items.c.item_id))
    has_known_item = sa.select(item).where(is_known).correlate(None).exists()
    example_query = sa.select(item).where(item.is_not(None), ~has_known_item).limit(1)
    example = run_statement(connection, history.prepend_cte(example_query)).scalar()
    if example is not None:
        raise ConfigError(
            f"The model knows none of the items in the history's column {column_name!r}, "
            f"such as {format_value(example)}. {advice}"
        )


def _swap_objects(
    connection: sa.Connection,
    model_name: str,
    tables: dict[str, sa.Table],
    functions: list[Function],
    old_objects: list[SchemaObject],
    search_path: list[str],
) -> None:
    """Define `functions`, and give them and `tables` the model's comment and the grants of their predecessors."""
    oldest_first = sorted(old_objects, key=lambda old_object: old_object.deployment_number)
    predecessors = {old_object.base_name: old_object for old_object in oldest_first}
    grants = {base_name: predecessor.get_grants(connection) for base_name, predecessor in predecessors.items()}
    for function in functions:
        predecessor = predecessors.get(function.name)
        if predecessor is not None and not function.has_same_signature(predecessor):
            predecessor.drop_object(connection)
        run_statement(connection, function.build_create_statement(search_path))
        # PostgreSQL plans a function's query only when it is called, so this finds errors before the commit.
        null_argument = sa.cast(sa.null(), DuckType(function.parameter_type))
        run_statement(connection, Command("SELECT * FROM {}({})", identifier(function.name), null_argument))
    new_keys = {("TABLE", table.name) for table in tables.values()}
    new_keys |= {("FUNCTION", function.name) for function in functions}
    for schema_object in list_objects(connection):
        if (schema_object.kind, schema_object.name) in new_keys:
            schema_object.mark_as_deployed(connection, model_name)
            if schema_object.base_name in grants:
                schema_object.set_grants(connection, grants[schema_object.base_name])


def _drop_replaced_tables(connection: sa.Connection, model_name: str, table_names: set[str]) -> None:
    """Drop each table, unless a transaction that was open when it was replaced may still call the old functions."""
    open_transactions = _drain_transactions(connection)
    run_statement(connection, Command("SET LOCAL lock_timeout = {}", "100ms"))
    for table in list_model_objects(connection, model_name):
        if table.name not in table_names:
            continue
        readers = open_transactions
        _, has_note, noted_transactions = (table.comment or "").partition(_RETENTION_NOTE)
        if has_note:
            readers = open_transactions & set(noted_transactions.split())
        with suppress(sa.exc.DBAPIError, ConfigError), connection.begin_nested():  # it is locked, or a view reads it
            if readers:
                table.mark_as_deployed(connection, model_name, _RETENTION_NOTE + " ".join(readers))
            else:
                table.drop_object(connection)


def _drain_transactions(connection: sa.Connection) -> set[str]:
    """Wait for the transactions that are open now, and return those that outlast DRAIN_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
    transactions = list_open_transactions(connection)
    while transactions and time.monotonic() < deadline:
        time.sleep(_DRAIN_POLL_SECONDS)
        transactions &= list_open_transactions(connection)
    return transactions
