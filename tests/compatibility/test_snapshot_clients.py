"""Other DuckDB clients can run every view and macro of a snapshot."""

import json
import os
import re
import shutil
import subprocess
import sys

import duckdb
import pytest

import cfsql
from cfsql import Model
from cfsql.cli import demo
from tests.helpers.paths import ROOT
from tests.helpers.stores import drop_models_except

pytestmark = pytest.mark.slow

MIN_CLIENT_VERSION = "1.1.0"
MODEL_NAMES = ("top", "stars", "people", "walker")
RELATIONS = (
    "similarity",
    "predictions",
    "recommendations",
    "recommend(1)",
    "recommend_among(1, [1, 2, 30])",
    "recommend_for([1, 2], ratings := [5, 2])",
    "stored(1, n := 99)",
    "predict(1, 2)",
    "similar(1)",
    "explain(1, 2)",
)
TOP_ITEM_QUERIES = {name: f"SELECT item_id::INT FROM cf_{name}_recommend(1, n := 1)" for name in MODEL_NAMES}
COUNT_QUERIES = [f"SELECT count(*)::INT FROM cf_{name}_{relation}" for name in MODEL_NAMES for relation in RELATIONS]
QUERIES = [*COUNT_QUERIES, *TOP_ITEM_QUERIES.values()]

PYTHON_CLIENT = """
import json, sys, duckdb
path, *queries = sys.argv[1:]
connection = duckdb.connect(path, read_only=True)
results = {query: connection.execute(query).fetchone()[0] for query in queries}
print(json.dumps({"version": duckdb.__version__, "results": results}))
"""
NODE_CLIENT = """
import { execFileSync } from "node:child_process";
import { DuckDBInstance } from "@duckdb/node-api";
import { recommend } from "./recommend.mjs";
const [python, ...queries] = process.argv.slice(2);
const instance = await DuckDBInstance.create("live.duckdb", { access_mode: "READ_ONLY" });
const connection = await instance.connect();
const results = {};
for (const query of queries) results[query] = (await connection.runAndReadAll(query)).getRows()[0][0];
const [topRow] = await recommend(1);
execFileSync(python, ["-m", "cfsql", "rate", "shop.duckdb", "1", topRow.item_id, "3"]);
execFileSync(python, ["-m", "cfsql", "refresh", "shop.duckdb"]);
console.log(JSON.stringify({ results, top_item: topRow.item_id, refreshed_rows: await recommend(1) }));
"""


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    """A directory with shop.duckdb, which has a model of each kind, and its snapshot live.duckdb."""
    directory = tmp_path_factory.mktemp("clients")
    ratings, catalog = demo.make_sample(users=90)
    with cfsql.connect(directory / "shop.duckdb") as db:
        db.load_ratings(ratings)
        db.load_items(catalog)
        db.define("people", Model.preset("pearsonR", max_p=0.5))
        db.define("walker", Model.preset("walk", recency=1, because=True, where="genre <> 'crime'", store=10))
        db.refresh("people")  # which defines the remaining default models
        drop_models_except(db, *MODEL_NAMES)
        db.refresh(publish=directory / "live.duckdb")
    return directory


@pytest.fixture(scope="module")
def expected_results(store_directory):
    results = {}
    with duckdb.connect(store_directory / "live.duckdb", read_only=True) as connection:
        for query in QUERIES:
            (results[query],) = connection.execute(query).fetchone()
    return results


def test_oldest_supported_client_runs_every_view_and_macro(store_directory, expected_results, tmp_path):
    requirement = f"duckdb=={MIN_CLIENT_VERSION}"
    subprocess.run(["uv", "pip", "install", "--quiet", "--target", tmp_path, requirement], check=True)
    for file_name in ("live.duckdb", "shop.duckdb"):
        command = [sys.executable, "-c", PYTHON_CLIENT, store_directory / file_name, *QUERIES]
        output = subprocess.check_output(command, env={"PYTHONPATH": str(tmp_path)})
        assert json.loads(output) == {"version": MIN_CLIENT_VERSION, "results": expected_results}
    assert f"version {MIN_CLIENT_VERSION.removesuffix('.0')} or later" in (ROOT / "docs" / "sql.md").read_text()


def test_node_example_reads_a_new_snapshot(store_directory, expected_results):
    if not shutil.which("npm"):
        if os.environ.get("CI"):
            pytest.fail("Node.js is not installed")
        pytest.skip("Node.js is not installed")
    subprocess.run(
        ["npm", "install", "--silent", "--prefix", store_directory, "@duckdb/node-api@1.4.4-r.1"], check=True
    )
    (example,) = re.findall(r"```js\n(.*?)```", (ROOT / "docs" / "scheduling.md").read_text(), re.DOTALL)
    (store_directory / "recommend.mjs").write_text(example)
    (store_directory / "main.mjs").write_text(NODE_CLIENT)
    command = ["node", "main.mjs", sys.executable, *QUERIES]
    output = json.loads(subprocess.check_output(command, cwd=store_directory, timeout=600))
    assert output["results"] == expected_results
    assert int(output["top_item"]) == expected_results[TOP_ITEM_QUERIES["top"]]
    refreshed_items = [row["item_id"] for row in output["refreshed_rows"]]
    assert len(refreshed_items) == 10
    assert output["top_item"] not in refreshed_items
