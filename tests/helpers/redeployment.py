"""Repeating `cfsql deploy` against a PostgreSQL server, and killing some of the runs."""

import random
import signal
import subprocess
import time

from tests.helpers.commands import make_command

POLL_INTERVAL_SECONDS = 0.005


def redeploy_with_kills(server, store_path, deployment_count, seed=0):
    """Deploy `store_path` to env:SHOP_URL repeatedly, and return the number of runs that were killed.

    Every third run gets SIGKILL at a random time in its transaction. `server` is a connection to that database.
    """
    generator = random.Random(seed)
    kill_count = 0
    transaction_seconds = 0
    for index in range(deployment_count):
        should_kill = index % 3 == 1
        with subprocess.Popen(make_command("deploy", store_path, "env:SHOP_URL"), stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not _is_deploying(server):
                time.sleep(POLL_INTERVAL_SECONDS)
            start = time.perf_counter()
            if should_kill:
                time.sleep(generator.uniform(0, transaction_seconds))
                process.kill()
            while _is_deploying(server):
                time.sleep(POLL_INTERVAL_SECONDS)
            if index % 3 == 0:
                transaction_seconds = time.perf_counter() - start
        if should_kill and process.returncode == -signal.SIGKILL:
            kill_count += 1
        else:
            assert process.returncode == 0
    return kill_count


def _is_deploying(server):
    return server.execute("SELECT FROM pg_locks WHERE locktype = 'advisory'").rowcount > 0
