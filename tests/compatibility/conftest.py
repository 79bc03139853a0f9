import pytest

from tests.helpers.pages import PageRunner


@pytest.fixture(scope="session")
def page_runner(tmp_path_factory):
    return PageRunner(tmp_path_factory)
