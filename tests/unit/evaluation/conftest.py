import pytest

from tests.helpers.evaluation import PURCHASES, RATINGS, load_database


@pytest.fixture(scope="package")
def ratings_db():
    """A store of RATINGS, which tests must not change."""
    with load_database(RATINGS) as db:
        yield db


@pytest.fixture(scope="package")
def purchases_db():
    """A store of PURCHASES, which tests must not change."""
    with load_database(PURCHASES) as db:
        yield db
