"""A MariaDB server that the tests start on loopback."""

import os

import pytest
import sqlalchemy as sa

from tests.helpers import servers


@pytest.fixture(scope="package")
def mariadb_url():
    if servers.find_mariadb_program() is None:
        message = "Debian's mariadb-server package is not installed"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    with servers.start_mariadb() as url:
        yield url


@pytest.fixture
def execute_sql(mariadb_url, monkeypatch):
    """A function that executes a statement in the database at env:SHOP_URL, and returns any rows."""
    monkeypatch.setenv("SHOP_URL", mariadb_url)
    engine = sa.create_engine(mariadb_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:

        def execute_statement(statement):
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

        execute_statement("DROP TABLE IF EXISTS top, sales, products")
        yield execute_statement
