import io
import shutil
from contextlib import chdir, redirect_stdout

import pandas as pd
import pytest

from tests.helpers.commands import run_in_process
from tests.helpers.data import make_ratings


@pytest.fixture(scope="session")
def hostile_title():
    """A spreadsheet formula, a terminal escape sequence, Rich markup and SQL."""
    return "=cmd()\x1b[31m [bold]x[/bold] '; DROP TABLE cf_ratings; --"


@pytest.fixture(scope="session")
def shop_template(tmp_path_factory, hostile_title):
    """A directory with r.csv, i.csv and the store s.duckdb, which has the models top, stars and mine."""
    directory = tmp_path_factory.mktemp("shop")
    make_ratings(integer=True).to_csv(directory / "r.csv", index=False)
    catalog = pd.DataFrame({"item_id": range(101, 126), "title": hostile_title, "stock": [0, 1, 1, 1, 1] * 5})
    catalog.to_csv(directory / "i.csv", index=False)
    with chdir(directory), redirect_stdout(io.StringIO()):
        run_in_process("cfsql load s.duckdb r.csv --items i.csv --scale 1 5")
        run_in_process("cfsql define s.duckdb mine --preset user_pearson --set k=30 --set exclude=101,102")
        run_in_process("cfsql drop s.duckdb trending")
        run_in_process("cfsql refresh s.duckdb")
    return directory


@pytest.fixture
def run_in_shop(run, shop_template, tmp_path):
    """The fixture `run`, in a copy of `shop_template`."""
    shutil.copytree(shop_template, tmp_path, dirs_exist_ok=True)
    return run
