"""The examples in README.md and docs/ run, and print the output that the pages document."""

import re

import pytest

import cfsql
from tests.helpers.commands import run_in_process
from tests.helpers.pages import find_mismatches
from tests.helpers.paths import ROOT

DOCS = ROOT / "docs"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "python",
        "scheduling",
        "loading",
        "sources",
        "models",
        "history",
        "rules",
        "sql",
        "cli",
        "evaluation",
        "sessions",
        "merchandising",
    ],
)
def test_output_on_the_generated_sample(name, page_runner):
    page = DOCS / f"{name}.md"
    assert find_mismatches(page, page_runner.run_on_sample(page)) == []


@pytest.mark.slow
@pytest.mark.parametrize("page", [ROOT / "README.md", DOCS / "movielens.md"], ids=lambda page: page.stem)
def test_output_on_movielens(page, data, page_runner):
    assert find_mismatches(page, page_runner.run_on_movielens(page, data)) == []


@pytest.mark.slow
def test_output_of_the_shop_guide(data, page_runner):
    page = DOCS / "shop.md"
    outputs = page_runner.run_shop_guide(page, data / "online-retail" / "orders.csv.gz")
    assert find_mismatches(page, outputs) == []


def test_scheduled_commands_run(tmp_path):
    with cfsql.connect(tmp_path / "shop.duckdb") as db:
        db.load_ratings([(1, 2), (1, 3)])
        db.rate(2, 2)  # has the current time, for --max-data-age
    command_lines = re.findall(r"/opt/shop/venv/bin/(cfsql [^>\n]*)", (DOCS / "scheduling.md").read_text())
    assert len(command_lines) == 3
    for command_line in command_lines:
        run_in_process(command_line.replace("/srv/shop", str(tmp_path)))
