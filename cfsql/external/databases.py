"""Connect to other databases. A URL with a password is never stored: it is referenced as env:NAME."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import sqlalchemy as sa

from cfsql.errors import CfsqlError, ConfigError, QueryError

T = TypeVar("T")

BATCH_ROWS = 50_000  # rows that are transferred at a time
MYSQL_BACKENDS = ("mysql", "mariadb")
_FILE_BACKENDS = ("sqlite", "duckdb")
_ENV_PREFIX = "env:"
_SECRET_KEY = re.compile(r"pass(word|wd)|pwd|secret|token|credential|odbc_connect|api_?key", re.IGNORECASE)
_POSTGRES_SETUP = (
    "SET LOCAL client_encoding = 'UTF8'",
    "SET LOCAL DateStyle = ISO",
    "SET LOCAL TimeZone = 'UTC'",
    "SET LOCAL standard_conforming_strings = on",
)
# Outside strict mode, MySQL truncates a value that does not fit.
_MYSQL_SETUP = ("SET time_zone = '+00:00', sql_mode = CONCAT(@@sql_mode, ',STRICT_ALL_TABLES')",)
_SETUP_STATEMENTS = {"postgresql": _POSTGRES_SETUP, **dict.fromkeys(MYSQL_BACKENDS, _MYSQL_SETUP)}


def is_url(value: object) -> bool:
    return isinstance(value, sa.URL) or (isinstance(value, str) and bool(re.match(r"env:|\s*[\w+]+://", value)))


def validate_url(url: str | sa.URL) -> str:
    """Return `url` in a form that is safe to save and that does not depend on the working directory."""
    if isinstance(url, str) and url.startswith(_ENV_PREFIX):
        if not re.fullmatch(r"env:[A-Za-z_]\w*", url):
            raise ConfigError("After env: comes the name of an environment variable, as in env:SHOP_URL.")
        return url
    parsed_url = _parse_url(url, "The URL")
    if parsed_url.password is not None or any(_SECRET_KEY.search(key) for key in parsed_url.query):
        raise ConfigError(
            "The URL holds a password, which cfsql never stores. Put the URL in an environment variable, "
            "such as SHOP_URL, and give env:SHOP_URL."
        )
    database = parsed_url.database
    if parsed_url.get_backend_name() in _FILE_BACKENDS and database and not database.startswith("file:"):
        parsed_url = parsed_url.set(database=str(Path(database).absolute()))
    return parsed_url.render_as_string()


def _parse_url(url: str | sa.URL, label: str) -> sa.URL:
    try:
        parsed_url = sa.make_url(url.strip() if isinstance(url, str) else url)
    except (sa.exc.ArgumentError, ValueError):
        pass  # the parser's message may quote the password, so it must not become the exception's context
    else:
        return parsed_url.set(drivername="postgresql") if parsed_url.drivername == "postgres" else parsed_url
    raise ConfigError(f"{label} is not a SQLAlchemy URL. Write it like postgresql://user@host/database.")


def _resolve_url(url: str) -> tuple[str, sa.URL]:
    """Return the text and the parsed form of `url`, or of the environment variable that it names."""
    variable = url.removeprefix(_ENV_PREFIX)
    url_text = os.environ.get(variable) if url.startswith(_ENV_PREFIX) else url
    if not url_text:
        raise ConfigError(f"The environment variable {variable} is not set. Set it to the database's URL.")
    return url_text, _parse_url(url_text, f"The value of {url}")


def get_backend(url: str) -> str:
    _, parsed_url = _resolve_url(url)
    return parsed_url.get_backend_name()


def is_same_database(url: str, other_url: str) -> bool:
    """Return whether both URLs name one database, whatever their roles and drivers."""
    return get_location(url) == get_location(other_url)


def get_location(url: str) -> str:
    """Return a digest that identifies the database at `url` without revealing the URL."""
    _, parsed = _resolve_url(url)
    identity = (parsed.get_backend_name(), parsed.host, parsed.port, parsed.database, parsed.query.get("host"))
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def run_transaction(url: str, work: Callable[[sa.Connection], T], *, must_exist: bool = False) -> T:
    """Call `work` in one transaction at `url`, with times in UTC. With `must_exist`, create no database file.

    A driver's error becomes a QueryError that has its text with secrets redacted, and no exception context.
    """
    url_text, parsed_url = _resolve_url(url)
    is_path = parsed_url.get_backend_name() in _FILE_BACKENDS and not parsed_url.query
    if must_exist and is_path and not Path(parsed_url.database or "").is_file():
        raise ConfigError(f"There is no database file at {url}. Check the path.")
    try:
        engine = sa.create_engine(parsed_url, poolclass=sa.NullPool, hide_parameters=True)
        with engine.begin() as connection:
            for statement in _SETUP_STATEMENTS.get(connection.dialect.name, ()):
                execute_statement(connection, statement)
            return work(connection)
    except CfsqlError:
        raise
    except ImportError as error:
        problem = f"{error}. Install the driver; for PostgreSQL, that is the extra cfsql[postgres]"
    except Exception as error:  # drivers share no exception class
        driver_message = str(getattr(error, "orig", None) or error)
        first_line, _, _ = driver_message.strip().partition("\n")
        cause = _redact_secrets(first_line, url_text, parsed_url)
        problem = f"{cause}. Check the URL, the table or query, and your rights there"
    raise QueryError(f"The database at {url} failed: {problem}.")


def execute_statement(
    connection: sa.Connection, sql: str, *, stream_results: bool = False
) -> sa.CursorResult[*tuple[Any, ...]]:
    """Execute `sql` verbatim: no % or : in it is a parameter placeholder."""
    return connection.exec_driver_sql(sql, execution_options={"no_parameters": True, "stream_results": stream_results})


def _redact_secrets(message: str, url_text: str, url: sa.URL) -> str:
    # The parser splits a password at an unescaped @ or /, and its fragments then appear as the host.
    _, _, after_scheme = url_text.partition("://")
    credentials, _, _ = after_scheme.rpartition("@")
    _, _, raw_password = credentials.partition(":")
    secrets = [url_text, raw_password, unquote(raw_password), *re.split("[@/:?]", raw_password), url.password]
    for key, values in url.normalized_query.items():
        if _SECRET_KEY.search(key):
            secrets += values
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        message = message.replace(secret, "***")
    return message


def as_json(value: object) -> str:
    """Serialize a list or a struct for a column that can store neither."""
    return json.dumps(value, ensure_ascii=False, default=str)


def parse_table_name(table: str) -> sa.TableClause:
    """Parse `table`, which is a name or schema.name."""
    schema, _, name = table.rpartition(".")
    return sa.table(name, schema=schema or None)


def get_source_sql(connection: sa.Connection, table: str | None, query: str | None) -> str:
    """Return `query`, or if it is None, the SQL that selects all of `table`."""
    if query is not None:
        return query
    select_all = sa.select(sa.text("*")).select_from(parse_table_name(table or ""))
    return str(select_all.compile(connection)).replace("%%", "%")
