"""Stores that are built once for the serving tests."""

import pytest

import cfsql
from tests.helpers.data import make_ratings
from tests.helpers.serving_models import CATALOG, MODELS
from tests.helpers.stores import build_database, connect_to_copy, drop_models_except


@pytest.fixture(scope="session")
def all_models_path(tmp_path_factory):
    """A closed store with `top` and every model of MODELS."""
    path = tmp_path_factory.mktemp("serving") / "all_models.duckdb"
    with cfsql.connect(path) as db:
        db.load_ratings(make_ratings(integer=True), scale=(1, 5))
        db.load_items(CATALOG)
        drop_models_except(db, "top")
        for name, model in MODELS.items():
            db.define(name, model)
        db.refresh()
    return path


@pytest.fixture(scope="module")
def reader(all_models_path):
    with cfsql.connect(all_models_path, read_only=True) as db:
        yield db


@pytest.fixture(scope="session")
def one_model_path(tmp_path_factory):
    """A closed store with MODELS["bought"] as model m."""
    path = tmp_path_factory.mktemp("serving") / "one_model.duckdb"
    build_database(make_ratings(integer=True), MODELS["bought"], items=CATALOG, path=path).close()
    return path


@pytest.fixture
def writer(one_model_path, tmp_path):
    """A copy of `one_model_path` in `tmp_path`."""
    with connect_to_copy(one_model_path, tmp_path) as db:
        yield db
