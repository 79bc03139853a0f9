"""One store for each model and engine, which every route reads."""

import pytest

from tests.contract.cases import CASES, build_store
from tests.helpers.spark import spark  # noqa: F401


@pytest.fixture(scope="session")
def get_store(tmp_path_factory):
    """Return a function that builds a case's store with an engine, once, and returns its path."""
    paths = {}

    def build_once(case_name, engine):
        if (case_name, engine) not in paths:
            path = tmp_path_factory.mktemp("contract") / "store.duckdb"
            build_store(path, CASES[case_name], engine)
            paths[case_name, engine] = path
        return paths[case_name, engine]

    return build_once
