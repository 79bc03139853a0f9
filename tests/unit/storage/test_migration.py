"""The store's format: the migrations, their constraints, and files of other releases."""

import subprocess
import sys

import pytest
from alembic.config import Config
from alembic.script import ScriptDirectory

import cfsql
from cfsql import schema
from tests.helpers.commands import run_cli
from tests.helpers.paths import ROOT
from tests.helpers.stores import read_table


def run_alembic(path, *arguments):
    subprocess.run([sys.executable, "-m", "alembic", "-x", f"db={path}", *arguments], cwd=ROOT, check=True)


def test_format_is_the_head_revision():
    assert ScriptDirectory.from_config(Config(ROOT / "alembic.ini")).get_current_head() == schema.FORMAT


def test_declared_columns_match_the_migrations(empty_db):
    for table in (schema.RATINGS, schema.MODELS, schema.REFRESHES, schema.SETTINGS, schema.FORGOTTEN, schema.SOURCED):
        assert list(empty_db.sql(f"FROM {table.name}").columns) == table.c.keys()


@pytest.mark.slow
def test_alembic_command_upgrades_and_downgrades(tmp_path):
    path = tmp_path / "store.duckdb"
    run_alembic(path, "upgrade", "head")
    cfsql.connect(path, read_only=True).close()
    run_alembic(path, "downgrade", "base")
    with pytest.raises(cfsql.VersionError, match="cfsql upgrade"):
        cfsql.connect(path, read_only=True)
    run_cli("upgrade", path)
    with cfsql.connect(path, read_only=True) as db:
        assert read_table(db, "cf_ratings").empty


@pytest.mark.parametrize("read_only", [False, True])
def test_newer_format_is_refused(tmp_path, read_only):
    path = tmp_path / "store.duckdb"
    with cfsql.connect(path) as db:
        db.sql("UPDATE cf_version SET version_num = '9999'")
    with pytest.raises(cfsql.VersionError, match="Upgrade the cfsql package"):
        cfsql.connect(path, read_only=read_only)


@pytest.mark.parametrize(
    "values", ["(1, 1, 'nan', NULL)", "(1, 1, 'inf', NULL)", "(NULL, 1, 3, NULL)", "(1, 1, 3, NULL), (1, 1, 4, NULL)"]
)
def test_constraints_refuse_invalid_ratings(empty_db, values):
    with pytest.raises(cfsql.QueryError, match="Constraint"):
        empty_db.sql(f"INSERT INTO cf_ratings VALUES {values}")
