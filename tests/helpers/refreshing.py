"""A small store for tests of the refresh, and functions that work on a store by its path."""

import shutil
from pathlib import Path

import duckdb
import pandas as pd

import cfsql
from cfsql import Model
from tests.helpers.data import make_ratings

UNTUNED_TOP = Model.preset("top", auto=False)
UNTUNED_STARS = Model.preset("stars", auto=False)
# Stores user ids in `neighbor_id` and `because` too.
USER_BASED_MODEL = Model.preset("user_pearson", store=3, because=True)


def create_unbuilt_store(directory):
    """Create a store with 30 users, 25 items, two tables of the user's, and only the model `top`. Return its path."""
    path = directory / "shop.duckdb"
    with cfsql.connect(path) as db:
        db.load_ratings(make_ratings(integer=True), scale=(1, 5))
        db.load_items(pd.DataFrame({"item_id": range(101, 126), "stock": 1}))
        db.drop("trending")
        db.drop("stars")
        db.define("top", UNTUNED_TOP)
        db.sql("CREATE TABLE customers AS SELECT 'private' AS name; CREATE TABLE cf_notes AS SELECT 1")
    return path


def copy_store(path, directory):
    return Path(shutil.copy(path, directory))


def run_sql(path, query):
    with cfsql.connect(path) as db:
        return db.sql(query)


def define_model(path, name, model):
    with cfsql.connect(path) as db:
        db.define(name, model)


def refresh_in_store(path, *name, **options):
    with cfsql.connect(path) as db:
        return db.refresh(*name, **options)


# The two ways to refresh a path. Both take the arguments of `Database.refresh`.
REFRESH_FUNCTIONS = {"in_store": refresh_in_store, "in_copy": cfsql.refresh}


def list_snapshots(published_path):
    return sorted(Path(f"{published_path}.snapshots").glob("*.duckdb"))


def find_id_columns_with(path, user):
    """Return each (table, column) of the database at `path` that has the id `user`."""
    with duckdb.connect(path.resolve(), read_only=True) as connection:
        id_columns = connection.execute(
            "SELECT table_name, column_name FROM duckdb_columns() SEMI JOIN duckdb_tables() USING (table_name) "
            "WHERE column_name IN ('user_id', 'neighbor_id', 'because')"
        ).fetchall()
        return [
            (table, column)
            for table, column in id_columns
            if connection.execute(f"FROM {table} WHERE {column}::VARCHAR = ?", [str(user)]).fetchall()
        ]
