"""The examples in the docs of released versions still run, and print what those docs show.

The docs of 0.1.0 (format 0001) show no output, and check their results with `assert`.
"""

from dataclasses import dataclass

import pandas as pd
import pytest

from tests.helpers.pages import find_mismatches, run_sql_script
from tests.helpers.paths import ROOT
from tests.helpers.released_stores import RELEASED_DIRECTORY

pytestmark = pytest.mark.slow

EXAMPLES_0001 = RELEASED_DIRECTORY / "0001" / "examples"
EXAMPLES_0003 = RELEASED_DIRECTORY / "0003" / "examples"

# Each reason cites the section for 0.3.0 in CHANGELOG.md.
TOP_REFITTED = (
    "The weights and scores of `top` changed: the fit of a mix no longer stops short of its optimum, and events with "
    "one timestamp have no order among themselves."
)
RETURNS_RECOUNTED = (
    "Models and baselines on order lines changed: guests' returns and cancellations count as customers' do, and a "
    "return no longer makes its item recent."
)
MEASURES_ADDED = "An evaluation also has `ips_ndcg` and `concentration`."
COMPLEMENTS = "`together` gives complements, and is judged by `ips_ndcg`."
BASKETS_ADDED = "The hint about swapped columns also names the new load option `baskets`."


@dataclass(frozen=True)
class IntendedChange:
    """Lines of a released page whose output has changed on purpose. tests/docs/ checks their current output."""

    line_numbers: tuple[int, ...]
    description: str
    reason: str


INTENDED_CHANGES_0003 = {
    "README": [
        IntendedChange((12, 13, 14, 15, 16, 17), "user 196's scores and order, and the table's width", TOP_REFITTED),
        IntendedChange((27, 28), "Toy Story and The Godfather swap ranks", TOP_REFITTED),
        IntendedChange((42,), "the basket's third item is Fargo", TOP_REFITTED),
    ],
    "evaluation": [
        IntendedChange((22, 24, 27, 29, 30), "NDCG@10 of top goes from 0.2725 to 0.2707", TOP_REFITTED),
        IntendedChange((31, 32, 33, 34), "the table has two more rows", MEASURES_ADDED),
    ],
    "movielens": [
        IntendedChange((15,), "the load report's last sentence is longer", BASKETS_ADDED),
        IntendedChange((39, 40), "Toy Story and The Godfather swap ranks", TOP_REFITTED),
        IntendedChange((116, 118), "NDCG@10 of top goes from 0.3185 to 0.3197, which is significant", TOP_REFITTED),
        IntendedChange((129, 130, 131), "user 1000 gets the same three items in another order", TOP_REFITTED),
    ],
    "shop": [
        IntendedChange((43, 44, 45, 46), "customer 12347's order of items, and two `because` values", TOP_REFITTED),
        IntendedChange((56, 57, 58), "the same order of items under `recent`", TOP_REFITTED),
        IntendedChange((87, 91), "the key ring's third neighbour, with and without `max_per`", TOP_REFITTED),
        IntendedChange((102, 103, 104), "the cart's third to fifth items", COMPLEMENTS),
        IntendedChange((150,), "the same order of items under `new_items`", TOP_REFITTED),
        IntendedChange((176,), "NDCG@10 of top moves by under 0.001", RETURNS_RECOUNTED),
        IntendedChange((177,), "the verdict on together is by another measure", COMPLEMENTS),
        IntendedChange((178,), "NDCG@10 of again rises by 0.003", "`again` can fit the new setting `due`."),
        IntendedChange((179,), "trending's baseline uses 10% of the rows, not 2%, and now ties", RETURNS_RECOUNTED),
    ],
}


def assert_only_intended_changes(page, outputs):
    mismatches = {mismatch.line_number: mismatch for mismatch in find_mismatches(page, outputs)}
    for change in INTENDED_CHANGES_0003.get(page.stem, []):
        assert mismatches.keys() & set(change.line_numbers), f"{change} no longer applies. Remove it."
        for line_number in change.line_numbers:
            mismatch = mismatches.pop(line_number, None)
            assert mismatch is None or mismatch.actual is not None, f"line {line_number} is missing from the output"
    assert list(mismatches.values()) == []


@pytest.mark.parametrize(
    "name", ["README", "python", "sql", "cli", "scheduling", "evaluation", "loading", "sources", "models"]
)
def test_0001_examples_run(name, page_runner):
    page_runner.run_on_sample(EXAMPLES_0001 / f"{name}.txt")


def test_0001_shop_guide_runs(data, page_runner, tmp_path):
    orders = pd.read_csv(data / "online-retail" / "orders.csv.gz", dtype=str)
    # A tenth of the customers, including 17850, whom the guide names, and a tenth of the guests' orders.
    sampling_key = orders.CustomerID.fillna(orders.InvoiceNo).str.removesuffix(".0")
    orders[sampling_key.str.endswith("0")].to_csv(tmp_path / "orders.csv.gz", index=False)
    page_runner.run_shop_guide(EXAMPLES_0001 / "shop.txt", tmp_path / "orders.csv.gz")


@pytest.mark.parametrize("directory", [EXAMPLES_0001, EXAMPLES_0003], ids=["0001", "0003"])
def test_sql_examples_return_rows(directory, page_runner):
    assert run_sql_script(page_runner.get_demo_store(), (directory / "examples.sql").read_text()) > 0


@pytest.mark.parametrize(
    "name", ["python", "sql", "cli", "scheduling", "evaluation", "loading", "sources", "models", "history", "rules"]
)
def test_0003_output_on_the_generated_sample(name, page_runner):
    page = EXAMPLES_0003 / f"{name}.txt"
    assert_only_intended_changes(page, page_runner.run_on_sample(page))


@pytest.mark.parametrize("name", ["README", "movielens"])
def test_0003_output_on_movielens(name, data, page_runner):
    page = EXAMPLES_0003 / f"{name}.txt"
    assert_only_intended_changes(page, page_runner.run_on_movielens(page, data))


def test_0003_output_of_the_shop_guide(data, page_runner):
    page = EXAMPLES_0003 / "shop.txt"
    orders_path = data / "online-retail" / "orders.csv.gz"
    assert_only_intended_changes(page, page_runner.run_shop_guide_prefix(page, ROOT / "docs" / "shop.md", orders_path))
