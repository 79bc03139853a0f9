"""The commands and queries in docs/postgres.md run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.data import make_order_lines
from tests.helpers.deployments import connect_as_application, copy_rows, list_deployed_names
from tests.helpers.paths import ROOT
from tests.helpers.servers import find_postgres_programs


@pytest.fixture
def app(server, postgres_url, monkeypatch):
    """The application's connection, with the tables that the guide names."""
    with connect_as_application(server, postgres_url, monkeypatch) as connection:
        connection.execute(
            "CREATE TABLE order_lines (customer_id int, item_id int, time timestamp, order_id int, quantity int)"
        )
        order_lines = make_order_lines().drop(columns="event").rename(columns={"user_id": "customer_id"})
        copy_rows(connection, order_lines, "order_lines")
        connection.execute("""
            CREATE TABLE orders AS SELECT order_id AS id, min(customer_id) AS customer_id, min(time) AS created_at
                FROM order_lines GROUP BY order_id;
            CREATE TABLE order_items AS SELECT order_id, item_id AS product_id, quantity FROM order_lines;
            CREATE TABLE products AS SELECT DISTINCT item_id AS id, 'mug' AS name, item_id % 2 = 0 AS in_stock
                FROM order_lines""")
        yield connection


def read_code_blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs" / "postgres.md").read_text())


def run_script(script, directory):
    search_path = [str(Path(sys.executable).parent), str(find_postgres_programs()), os.environ["PATH"]]
    environment = os.environ | {"PATH": os.pathsep.join(search_path), "SHOP_URL": os.environ["APP_URL"]}
    return subprocess.check_output(["bash", "-ec", script], cwd=directory, text=True, env=environment)


@pytest.mark.slow
def test_guide_runs(app, tmp_path):
    quick_start, *usage_blocks, removal_block = read_code_blocks("bash")
    url_assignment, *commands = quick_start.splitlines()
    assert url_assignment.startswith("export SHOP_URL=")
    assert len(commands) <= 4
    assert "(3 rows)" in run_script("\n".join(commands), tmp_path)
    run_script("".join(usage_blocks).replace("paid", "quantity > 0"), tmp_path)
    for block in read_code_blocks("pgsql"):
        app.execute(block.replace("'85123A', '22423'", "101, 102").replace("'22423'", "101"))
    run_script(removal_block, tmp_path)
    assert list_deployed_names(app) == []
