"""Live calls inside PostgreSQL, under pgbench. The server, pgbench and any deployment share the same cores."""

import gzip
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psycopg

import cfsql
from benchmarks import data, temporal
from benchmarks.harness import THREAD_COUNT, measure_seconds, print_header, print_row
from tests.helpers import servers
from tests.helpers.redeployment import redeploy_with_kills

DATASET = "online-retail"
TARGET = "env:SHOP_URL"
# None is last, so that the later tables measure the default model.
MAX_HISTORY_VALUES = (100, 30, 10, 5, 3, None)
REDEPLOYMENT_COUNT = 20
RANDOM_USER = "(SELECT customer_id FROM call_arguments WHERE n = :n)"
RANDOM_ITEM = "(SELECT stock_code FROM call_arguments WHERE n = :n)"
RANDOM_BASKET = "(SELECT array_agg(stock_code) FROM call_arguments WHERE n BETWEEN :n::int AND :n::int + 2)"
TOP_CALL = f"cf_top_recommend({RANDOM_USER})"


@dataclass(frozen=True)
class Pgbench:
    """Runs a function call repeatedly, with `:n` as a random row number of the table call_arguments."""

    url: str
    directory: Path
    argument_count: int

    @contextmanager
    def run_in_background(self, call, seconds):
        """Yield the pgbench process, wait for it after the block, and assert that no call failed."""
        for log_path in self.directory.glob("calls.*"):
            log_path.unlink()
        (self.directory / "call.sql").write_text(f"\\set n random(1, {self.argument_count})\nSELECT * FROM {call};\n")
        command = [
            servers.find_postgres_programs() / "pgbench",
            "--no-vacuum",
            "--protocol=prepared",
            f"--client={THREAD_COUNT}",
            f"--time={seconds}",
            "--log",
            "--log-prefix=calls",
            "--file=call.sql",
            self.url,
        ]
        with subprocess.Popen(command, cwd=self.directory, stdout=subprocess.DEVNULL) as process:
            yield process
        assert process.returncode == 0, f"pgbench exited with code {process.returncode} while calling {call}"

    def read_latencies(self):
        """Return the milliseconds of each call of the last run. The logs' third field has them in microseconds."""
        return np.concatenate([np.loadtxt(log_path, usecols=2) for log_path in self.directory.glob("calls.*")]) / 1000

    def measure_call(self, call, seconds):
        """Return table cells for the calls per second and the 90th percentile of latency."""
        with self.run_in_background(call, seconds):
            pass
        latencies = self.read_latencies()
        return f"{len(latencies) / seconds:,.0f}", f"{np.percentile(latencies, 90):.1f}"


def _create_tables(server):
    """Create order_lines, and call_arguments with one row for each customer. Return the number of customers."""
    server.execute("""
        CREATE TABLE order_lines (invoice_no text, stock_code text, description text, quantity integer,
            invoice_date timestamp, unit_price numeric(10, 3), customer_id integer, country text)
    """)
    with (
        gzip.open(data.get_public_path(DATASET)) as file,
        server.cursor().copy("COPY order_lines FROM STDIN (FORMAT csv, HEADER)") as copy,
    ):
        copy.write(file.read())
    server.execute("""
        CREATE INDEX ON order_lines (customer_id);
        CREATE TABLE call_arguments AS
        SELECT row_number() OVER (ORDER BY md5(customer_id::text))::int AS n, customer_id,
            (array_agg(stock_code ORDER BY md5(invoice_no || stock_code)))[1] AS stock_code
        FROM order_lines WHERE customer_id IS NOT NULL GROUP BY customer_id;
        CREATE UNIQUE INDEX ON call_arguments (n)
    """)
    server.execute("VACUUM ANALYZE")
    (customer_count,) = server.execute("SELECT count(*) FROM call_arguments").fetchone()
    return customer_count


def _print_max_history_table(db, pgbench, major_version):
    """Deploy and measure `top` with each of MAX_HISTORY_VALUES. Return the seconds of the last deployment."""
    print_header(f"PostgreSQL {major_version}: `top`", "`max_history`", "Calls a second", "90% within, ms", "NDCG@10")
    split = temporal.split_by_time(DATASET, 0.9)
    relevant_items = temporal.select_new_relevant_pairs(split, DATASET)
    for max_history in MAX_HISTORY_VALUES:
        model = cfsql.Model.preset("top", max_history=max_history)
        db.define("top", model)
        db.refresh("top")
        deploy_seconds = measure_seconds(db.deploy, TARGET)
        speed_cells = pgbench.measure_call(TOP_CALL, seconds=15)
        ndcg, _, _ = temporal.measure_top(DATASET, split.train_rows, relevant_items, model)
        print_row(max_history, *speed_cells, f"{ndcg:.4f}")
    return deploy_seconds


def _print_other_calls_table(pgbench, deploy_seconds):
    print_header(f"Other calls; `top` deploys in {deploy_seconds:.1f} s", "Call", "Calls a second", "90% within, ms")
    for function_name, argument in (
        ("cf_again_recommend", RANDOM_USER),
        ("cf_trending_recommend", RANDOM_USER),
        ("cf_top_recommend_for", RANDOM_BASKET),
        ("cf_together_recommend_for", RANDOM_BASKET),
        ("cf_top_similar", RANDOM_ITEM),
    ):
        print_row(f"`{function_name}`", *pgbench.measure_call(f"{function_name}({argument})", seconds=5))


def _print_redeployment_table(server, store_path, pgbench, deploy_seconds):
    title = "Twenty redeployments under load"
    print_header(title, "Killed", "Calls, none of which failed", "90% within, ms", "Slowest, ms")
    with pgbench.run_in_background(TOP_CALL, round(REDEPLOYMENT_COUNT * (deploy_seconds + 5))) as process:
        kill_count = redeploy_with_kills(server, store_path, REDEPLOYMENT_COUNT)
        assert process.poll() is None, "pgbench exited before the last deployment"
    latencies = pgbench.read_latencies()
    print_row(kill_count, f"{len(latencies):,}", f"{np.percentile(latencies, 90):.1f}", f"{latencies.max():.0f}")


def benchmark_postgres(directory):
    store_path = directory / "postgres.duckdb"
    with servers.start_postgres() as url, psycopg.connect(url, autocommit=True) as server:
        os.environ[TARGET.removeprefix("env:")] = url
        pgbench = Pgbench(url, directory, argument_count=_create_tables(server))
        with cfsql.connect(store_path) as db:
            db.set_source("ratings", TARGET, table="order_lines")
            db.set_source("items", TARGET, table="order_lines")
            db.refresh()
            deploy_seconds = _print_max_history_table(db, pgbench, server.info.server_version // 10_000)
            for model_name in ("again", "together", "trending"):
                db.deploy(TARGET, model_name)
        _print_other_calls_table(pgbench, deploy_seconds)
        _print_redeployment_table(server, store_path, pgbench, deploy_seconds)
