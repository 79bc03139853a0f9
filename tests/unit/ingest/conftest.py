"""Fixtures for the tests of loading."""

from contextlib import closing

import pytest

from cfsql.storage import opening


@pytest.fixture
def connection():
    with closing(opening.open_store(None, opening.ConnectOptions())) as connection:
        yield connection


@pytest.fixture(scope="module")
def shared_connection():
    """A connection for tests that only stage rows, and so leave the store empty."""
    with closing(opening.open_store(None, opening.ConnectOptions())) as connection:
        yield connection


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="ratings.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content
