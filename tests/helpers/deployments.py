"""Deploying a model to the schema `app` of the `server` fixture, and calling its functions."""

import pandas as pd
import psycopg
import pytest

from tests.helpers.servers import PASSWORD

APP_URL = "env:APP_URL"
_TYPES_BY_DTYPE_KIND = {"i": "bigint", "u": "bigint", "f": "double precision", "M": "timestamp"}


def connect_as_application(server, postgres_url, monkeypatch):
    """Connect as the role `app`, which may only create objects in its schema, and point APP_URL at that role.

    The role `web` exists too, with no privilege on any table.
    """
    if not server.execute("SELECT FROM pg_roles WHERE rolname = 'app'").rowcount:
        server.execute(f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'; CREATE ROLE web")
        server.execute("REVOKE TEMP ON DATABASE postgres FROM PUBLIC; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    server.execute("GRANT USAGE, CREATE ON SCHEMA app TO app; GRANT USAGE ON SCHEMA app TO web")
    url = postgres_url.replace("shop:", "app:")
    monkeypatch.setenv("APP_URL", url)
    return psycopg.connect(url, autocommit=True)


def list_deployed_names(connection):
    """Return the sorted names of all tables and functions that start with cf_."""
    query = "SELECT relname FROM pg_class WHERE relkind = 'r' UNION ALL SELECT proname FROM pg_proc"
    return sorted(name for (name,) in connection.execute(query) if name.startswith("cf_"))


def copy_rows(connection, frame, table):
    """Append the rows of `frame` to the columns of the same names in `table`."""
    with connection.cursor().copy(f"COPY {table} ({', '.join(frame.columns)}) FROM STDIN (FORMAT csv)") as copy:
        copy.write(frame.to_csv(index=False, header=False))


def deploy_model(server, db, model_name, history):
    """Replace the table app.history with the frame `history`, deploy the model on it, and return the report.

    `history` has ratings or order lines, with lower-case column names and times in UTC.
    """
    history = history.convert_dtypes()
    columns = [f"{name} {_TYPES_BY_DTYPE_KIND.get(dtype.kind, 'text')}" for name, dtype in history.dtypes.items()]
    server.execute(f"DROP TABLE IF EXISTS app.history; CREATE TABLE app.history ({', '.join(columns)})")
    copy_rows(server, history, "app.history")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PGOPTIONS", "-c search_path=app")
        return db.deploy("env:SHOP_URL", model_name, history="history")


def call_function(connection, function_name, argument, n):
    """Return the rows of a deployed function. A string `argument` takes the type of the function's parameter."""
    cursor = connection.execute(f"SELECT * FROM app.{function_name}(%s, %s)", [argument, n])
    return pd.DataFrame(cursor.fetchall(), columns=[column.name for column in cursor.description])


def fetch_recommendations(connection, model_name, user, n=10):
    """Return `rank, item_id, score, source, because` from cf_M_recommend(user, n)."""
    argument = None if user is None else str(user)
    return call_function(connection, f"cf_{model_name}_recommend", argument, n)


def fetch_basket_recommendations(connection, model_name, items, n=10):
    """Return `rank, item_id, score, source, because` from cf_M_recommend_for(items, n)."""
    return call_function(connection, f"cf_{model_name}_recommend_for", [str(item) for item in items], n)
