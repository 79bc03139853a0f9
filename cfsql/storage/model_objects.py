"""A model's tables, views and macros in the store: installing, dropping and adapting them between refreshes."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from dataclasses import replace

import sqlalchemy as sa

from cfsql.config.model import Model
from cfsql.config.spec import resolve_model
from cfsql.dialects.duckdb import Command, create_table, identifier
from cfsql.errors import ConfigError, DataError, QueryError
from cfsql.expressions import Expr
from cfsql.ids import Axis, cast_id
from cfsql.queries.macros import INSTALLATION_MARKER, compile_definitions
from cfsql.schema import (
    MACRO_SUFFIXES,
    TABLE_SUFFIXES,
    VIEW_SUFFIXES,
    ModelTables,
    SchemaInfo,
    declare_table,
    get_id_axes,
)
from cfsql.storage import conditions, metadata, registry
from cfsql.storage.build_record import EVENTS_ADDED
from cfsql.storage.connection import Connection
from cfsql.storage.introspection import list_tables, query_catalog, read_schema_info
from cfsql.storage.registry import ModelRecord
from cfsql.validation import format_settings


def get_object_name(model_name: str, suffix: str) -> str:
    return ModelTables.for_model(model_name, SchemaInfo()).get_name(suffix)


def _get_object_names(model_name: str, suffixes: Iterable[str]) -> set[str]:
    return {get_object_name(model_name, suffix) for suffix in suffixes}


def _list_relations(connection: Connection) -> set[str]:
    views = {view for (view,) in query_catalog(connection, "duckdb_views", "view_name")}
    return list_tables(connection) | views


def list_model_tables(connection: Connection, model_name: str) -> list[str]:
    return sorted(list_tables(connection) & _get_object_names(model_name, TABLE_SUFFIXES))


def list_built_models(connection: Connection) -> list[tuple[ModelRecord, ModelTables]]:
    schema = read_schema_info(connection)
    records = registry.list_records(connection).values()
    return [(record, record.get_tables(schema)) for record in records if record.built is not None]


def list_id_columns(connection: Connection, record: ModelRecord) -> list[tuple[sa.TableClause, dict[str, Axis]]]:
    """Return each stored table of a built model, with the axis of each of its id columns."""
    axes = get_id_axes(record.serving.by)
    id_columns = []
    for table_name in list_model_tables(connection, record.name):
        table = declare_table(table_name, *connection.get_column_types(sa.table(table_name)))
        id_columns.append((table, {column: axis for column, axis in axes.items() if column in table.c}))
    return id_columns


def _find_missing_tables(connection: Connection, record: ModelRecord) -> set[str]:
    model = record.serving
    optional_tables = {"quantiles": model.max_p, "new": model.new_items, "recommendations": model.store}
    required_suffixes = [suffix for suffix in TABLE_SUFFIXES if optional_tables.get(suffix, True)]
    return _get_object_names(record.name, required_suffixes) - list_tables(connection)


def find_missing_objects(connection: Connection, record: ModelRecord) -> list[str]:
    """Return the tables, views and macros of a built model that have been dropped."""
    macros = {macro for (macro,) in query_catalog(connection, "duckdb_functions", "function_name")}
    required_names = _get_object_names(record.name, (*VIEW_SUFFIXES, *record.require_build().macro_suffixes))
    missing_names = required_names - _list_relations(connection) - macros
    return sorted(missing_names | _find_missing_tables(connection, record))


def find_name_conflicts(connection: Connection, model_name: str) -> set[str]:
    """Return the existing tables and views that a build of `model_name` would replace."""
    return _list_relations(connection) & _get_object_names(model_name, (*TABLE_SUFFIXES, *VIEW_SUFFIXES))


def check_names_are_free(connection: Connection, model_name: str) -> None:
    """Raise ConfigError if a build of `model_name` would replace one of the user's tables."""
    record = registry.list_records(connection).get(model_name)
    conflicts = find_name_conflicts(connection, model_name)
    if conflicts and (record is None or record.built is None):
        raise ConfigError(
            f"The model {model_name!r} would replace the table {min(conflicts)}, which cfsql did not make. "
            "Rename that table, or choose another name."
        )


def define_model(connection: Connection, model_name: str, model: Model) -> None:
    """Save `model`, after checking that it could be installed."""
    if not isinstance(model, Model):
        raise ConfigError(f"{model!r} is not a Model. Pass one, such as cfsql.Model.preset('also_bought').")
    conditions.check_model(connection, model)
    check_names_are_free(connection, model_name)
    registry.save_definition(connection, model_name, model)


def install_objects(connection: Connection, model: Model, tables: ModelTables) -> None:
    """Create or replace the views and macros of `model`."""
    unique_marker = INSTALLATION_MARKER.replace("?", uuid.uuid4().hex)
    for statement in compile_definitions(resolve_model(model), tables).values():
        connection.execute(statement.replace(INSTALLATION_MARKER, unique_marker))


def drop_relation(connection: Connection, relation: str) -> None:
    """Drop the table or the view named `relation`, if there is one."""
    template = "DROP TABLE {}" if relation in list_tables(connection) else "DROP VIEW IF EXISTS {}"
    connection.execute(Command(template, identifier(relation)))


def drop_list_relations(connection: Connection, model_name: str) -> None:
    """Drop the cold-start candidates and the lists, which the next build may omit or define as a view."""
    for suffix in ("new", "recommendations"):
        drop_relation(connection, get_object_name(model_name, suffix))


def drop_model(connection: Connection, model_name: str) -> None:
    """Remove a model, with its objects and its saved exports."""
    with connection.transaction():
        if registry.get_record(connection, model_name).built is not None:
            for suffix in MACRO_SUFFIXES:
                macro = identifier(get_object_name(model_name, suffix))
                connection.execute(Command("DROP MACRO TABLE IF EXISTS {}", macro))
            for suffix in dict.fromkeys((*VIEW_SUFFIXES, *TABLE_SUFFIXES)):
                drop_relation(connection, get_object_name(model_name, suffix))
        registry.delete_record(connection, model_name)
        _stop_saved_targets(connection, model_name)


def _stop_saved_targets(connection: Connection, model_name: str) -> None:
    exports = metadata.get_setting(connection, metadata.EXPORTS) or []
    other_exports = [export for export in exports if export["model"] != model_name]
    metadata.set_setting(connection, metadata.EXPORTS, other_exports or None)
    # A deployment stays on record, because a forgotten user must still be erased from it.
    deployments = metadata.get_setting(connection, metadata.DEPLOYMENTS) or []
    for deployment in deployments:
        if deployment["model"] == model_name:
            deployment["save"] = False
    metadata.set_setting(connection, metadata.DEPLOYMENTS, deployments or None)


def convert_id_types(connection: Connection, record: ModelRecord, schema: SchemaInfo) -> None:
    """Cast the id columns of a built model's tables to the types in `schema`."""
    for table, axes in list_id_columns(connection, record):
        column_types = connection.get_column_types(table)
        if all((column_types[name] == "VARCHAR") == schema.is_text(axis) for name, axis in axes.items()):
            continue
        columns: list[Expr] = []
        for column in table.c:
            if column.name in axes:
                columns.append(cast_id(column, schema.is_text(axes[column.name])).label(column.name))
            else:
                columns.append(column)
        connection.execute(create_table(table.name, sa.select(*columns)))


def reinstall_objects(connection: Connection) -> None:
    """Adapt the built models to ids that changed type, or to a catalogue that changed columns."""
    for record, tables in list_built_models(connection):
        convert_id_types(connection, record, tables.schema)
        if _find_missing_tables(connection, record):
            continue  # the next refresh rebuilds it
        model = record.serving
        try:
            install_objects(connection, model, tables)
        except QueryError as error:
            rules = {name: sql for name, sql in (("where", model.where), ("boost", model.boost)) if sql}
            if not rules:
                raise
            raise DataError(
                f"The model {record.name!r} has {format_settings(rules)}, which would stop working: "
                f"{str(error).splitlines()[0]}. Correct the cells that change that column's type, or the model."
            ) from error


def enable_events(connection: Connection) -> None:
    """Make the models that were built before there were any events read cf_events."""
    has_changed_model = False
    for record in registry.list_records(connection).values():
        if record.built is None or record.built.reads_events:
            continue
        _add_event_columns(connection, ModelTables.for_model(record.name, SchemaInfo()))
        registry.update_record(connection, record.name, built=replace(record.built, events=EVENTS_ADDED))
        has_changed_model = True
    if has_changed_model:
        reinstall_objects(connection)


def _add_event_columns(connection: Connection, tables: ModelTables) -> None:
    """Add `strongest` and `demand` to the statistics. Each pair that they were built from counts as one purchase."""
    global_stats = identifier(tables.global_stats.name)
    connection.execute(Command("ALTER TABLE IF EXISTS {} ADD IF NOT EXISTS strongest DOUBLE DEFAULT 1", global_stats))
    items = tables.get_statistics("item")
    if items.name in list_tables(connection) and "demand" not in connection.get_column_types(items):
        connection.execute(create_table(items.name, sa.select(sa.text("*"), items.c.n_ratings.label("demand"))))


def enable_dismissals(connection: Connection) -> None:
    """Make the models that were built in a format without dismissals read cf_dismissed."""
    if any(record.require_build().dismissed is None for record, _ in list_built_models(connection)):
        reinstall_objects(connection)
