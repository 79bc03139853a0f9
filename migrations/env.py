"""Run the migrations on the connection that cfsql passes in, or on the file named by `-x db=FILE`."""

from pathlib import Path

import sqlalchemy as sa
from alembic import context
from alembic.util import CommandError

from cfsql.errors import CfsqlError
from cfsql.schema import VERSION_TABLE
from cfsql.storage.migration import open_sqlalchemy_connection
from cfsql.storage.opening import ConnectOptions, open_file


def run_migrations(connection: sa.Connection) -> None:
    context.configure(connection=connection, version_table=VERSION_TABLE)
    with context.begin_transaction():
        context.run_migrations()


def migrate_named_file() -> None:
    url = context.config.get_main_option("sqlalchemy.url")
    path = context.get_x_argument(as_dictionary=True).get("db")
    if not path and url:
        path = sa.make_url(url).database
    if not path:
        raise CommandError("Name the database: alembic -x db=shop.duckdb upgrade head")
    try:
        connection = open_file(Path(path), ConnectOptions())
    except CfsqlError as error:
        raise CommandError(str(error)) from error
    try:
        with open_sqlalchemy_connection(connection) as alembic_connection:
            run_migrations(alembic_connection)
    finally:
        connection.close()


if "connection" in context.config.attributes:
    run_migrations(context.config.attributes["connection"])
else:
    migrate_named_file()
