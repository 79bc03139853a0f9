"""Tables and functions in PostgreSQL's system catalogs. A comment marks those that a deployment created."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.sql.elements import ClauseElement

from cfsql.dialects.duckdb import Command, DuckType, identifier
from cfsql.dialects.postgresql import to_postgres
from cfsql.errors import ConfigError
from cfsql.external import databases
from cfsql.external.postgres import get_catalog_table

_DEPENDENT_OBJECTS_SQLSTATE = "2BP01"
_COMMENT_PREFIX = "Deployed by cfsql for the model "

_RELATIONS = get_catalog_table("pg_class", "oid", "relname", "relnamespace", "relacl", "relowner")
_FUNCTIONS = get_catalog_table("pg_proc", "oid", "proname", "pronamespace", "proacl", "proowner")
_SCHEMAS = get_catalog_table("pg_namespace", "oid", "nspname")
_LOCKS = get_catalog_table("pg_locks", "locktype", "virtualxid", "pid")
_SESSIONS = get_catalog_table("pg_stat_activity", "pid", "datname", "usesysid")


def run_statement(connection: sa.Connection, statement: ClauseElement) -> sa.CursorResult[*tuple[Any, ...]]:
    return databases.execute_statement(connection, to_postgres(statement))


class Grant(NamedTuple):
    role: str
    privilege: str
    is_grantable: bool


@dataclass(frozen=True, kw_only=True)
class SchemaObject:
    """A relation of any type, whose `kind` is TABLE, or a function, which has `arguments` and a `result`."""

    kind: Literal["TABLE", "FUNCTION"]
    oid: int
    name: str
    comment: str | None
    arguments: str | None = None
    result: str | None = None

    @property
    def model_name(self) -> str | None:
        """The model that it was deployed for, or None if cfsql did not create it."""
        match = re.match(rf"{_COMMENT_PREFIX}(\w+)\.", self.comment or "")
        return match[1] if match else None

    @property
    def base_name(self) -> str:
        """The name without a deployment's number."""
        return re.sub(r"_\d+$", "", self.name)

    @property
    def deployment_number(self) -> int:
        """The number at the end of the name, or 0."""
        match = re.search(r"_(\d{1,9})$", self.name)
        return int(match[1]) if match else 0

    @property
    def _reference(self) -> Command:
        """The object as DROP, GRANT and COMMENT name it."""
        arguments = "" if self.arguments is None else f"({self.arguments})"
        return Command("{} {}{}", sa.literal_column(self.kind), identifier(self.name), sa.literal_column(arguments))

    def mark_as_deployed(self, connection: sa.Connection, model_name: str, note: str = "") -> None:
        comment = f"{_COMMENT_PREFIX}{model_name}. {note}".strip()
        run_statement(connection, Command("COMMENT ON {} IS {}", self._reference, comment))

    def drop_object(self, connection: sa.Connection) -> None:
        """Drop the object without CASCADE. Raise ConfigError if another depends on it."""
        try:
            run_statement(connection, Command("DROP {}", self._reference))
        except sa.exc.DBAPIError as error:
            cause: Any = error.orig
            if cause.sqlstate != _DEPENDENT_OBJECTS_SQLSTATE:
                raise
            raise ConfigError(
                f"{self.name} has to be dropped, but {cause.diag.message_detail}. Drop that first."
            ) from None

    def get_grants(self, connection: sa.Connection) -> set[Grant]:
        """Return the privileges of every role except the one that owns the object."""
        if self.kind == "TABLE":
            catalog = _RELATIONS
            owning_role = catalog.c.relowner
            acl = func.coalesce(catalog.c.relacl, func.acldefault("r", owning_role))
        else:
            catalog = _FUNCTIONS
            owning_role = catalog.c.proowner
            acl = func.coalesce(catalog.c.proacl, func.acldefault("f", owning_role))
        entries = func.aclexplode(acl).table_valued("grantee", "privilege_type", "is_grantable")
        role_name = sa.cast(sa.cast(entries.c.grantee, DuckType("regrole")), sa.String)
        role = sa.case((entries.c.grantee == 0, "PUBLIC"), else_=role_name)
        query = (
            sa.select(role, entries.c.privilege_type, entries.c.is_grantable)
            .join_from(catalog, entries, sa.true())
            .where(catalog.c.oid == self.oid, entries.c.grantee != owning_role)
        )
        return {Grant(*row) for row in run_statement(connection, query)}

    def set_grants(self, connection: sa.Connection, grants: set[Grant]) -> None:
        current_grants = self.get_grants(connection)
        for grant in current_grants - grants:
            self._change_privilege(connection, "REVOKE {} ON {} FROM {}", grant)
        for grant in grants - current_grants:
            template = "GRANT {} ON {} TO {} WITH GRANT OPTION" if grant.is_grantable else "GRANT {} ON {} TO {}"
            self._change_privilege(connection, template, grant)

    def _change_privilege(self, connection: sa.Connection, template: str, grant: Grant) -> None:
        statement = Command(
            template, sa.literal_column(grant.privilege), self._reference, sa.literal_column(grant.role)
        )
        run_statement(connection, statement)


def list_objects(connection: sa.Connection) -> list[SchemaObject]:
    """Return the relations and functions in the current schema whose names start with cf_."""
    schema = sa.select(_SCHEMAS.c.oid).where(_SCHEMAS.c.nspname == func.current_schema()).scalar_subquery()
    relations = sa.select(
        _RELATIONS.c.oid,
        _RELATIONS.c.relname.label("name"),
        func.obj_description(_RELATIONS.c.oid, _RELATIONS.name).label("comment"),
    ).where(_RELATIONS.c.relnamespace == schema, func.starts_with(_RELATIONS.c.relname, "cf_"))
    functions = sa.select(
        _FUNCTIONS.c.oid,
        _FUNCTIONS.c.proname.label("name"),
        func.obj_description(_FUNCTIONS.c.oid, _FUNCTIONS.name).label("comment"),
        func.pg_get_function_identity_arguments(_FUNCTIONS.c.oid).label("arguments"),
        func.pg_get_function_result(_FUNCTIONS.c.oid).label("result"),
    ).where(_FUNCTIONS.c.pronamespace == schema, func.starts_with(_FUNCTIONS.c.proname, "cf_"))
    objects = [SchemaObject(kind="TABLE", **row._asdict()) for row in run_statement(connection, relations)]
    objects += [SchemaObject(kind="FUNCTION", **row._asdict()) for row in run_statement(connection, functions)]
    return objects


def list_model_objects(connection: sa.Connection, model_name: str) -> list[SchemaObject]:
    """Return the objects in the current schema that were deployed for `model_name`."""
    return [schema_object for schema_object in list_objects(connection) if schema_object.model_name == model_name]


def list_open_transactions(connection: sa.Connection) -> set[str]:
    """Return the virtual transaction ids of this database's other clients, of any role."""
    clients = sa.select(_SESSIONS.c.pid).where(
        _SESSIONS.c.datname == func.current_database(), _SESSIONS.c.usesysid.is_not(None)
    )
    query = sa.select(_LOCKS.c.virtualxid).where(
        _LOCKS.c.locktype == "virtualxid", _LOCKS.c.pid != func.pg_backend_pid(), _LOCKS.c.pid.in_(clients)
    )
    return set(run_statement(connection, query).scalars())
