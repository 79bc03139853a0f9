"""./run --bench python -m benchmarks [NAME...]"""

import argparse
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    accuracy,
    batches,
    calls,
    carts,
    faults,
    loading,
    memory,
    merchandising,
    postgres,
    predict,
    reader,
    refresh,
    released,
    rules,
    sessions,
    task_models,
    temporal,
)
from benchmarks.harness import THREAD_COUNT

# Each benchmark takes a temporary directory, and prints Markdown tables.
DEFAULT_BENCHMARKS = {
    "process": refresh.benchmark_process,
    "refresh": refresh.benchmark_refresh,
    "engines": refresh.benchmark_engines,
    "predict": predict.benchmark_predict,
    "reader": reader.benchmark_reader,
    "batches": batches.benchmark_batches,
    "calls": calls.benchmark_calls,
    "rules": rules.benchmark_rules,
    "merchandising": merchandising.benchmark_merchandising,
    "released": released.benchmark_released,
    "load": loading.benchmark_load,
    "orders": loading.benchmark_orders,
}
BENCHMARKS = DEFAULT_BENCHMARKS | {
    "future": temporal.benchmark_temporal_split,
    "last_item": temporal.benchmark_last_item,
    "diginetica": sessions.benchmark_diginetica,
    "yoochoose": sessions.benchmark_yoochoose,
    "replay": sessions.benchmark_replay,
    "shelves": task_models.benchmark_task_models,
    "carts": carts.benchmark_carts,
    "groceries": task_models.benchmark_groceries,
    "stars": accuracy.benchmark_stars,
    "published": accuracy.benchmark_published_protocols,
    "cap": accuracy.benchmark_max_interactions,
    "postgres": postgres.benchmark_postgres,
    "large": refresh.benchmark_large,
    "memory": memory.benchmark_memory,
    "faults": faults.benchmark_faults,
    "waits": faults.benchmark_waits,
}


def main():
    parser = argparse.ArgumentParser(description="Runs cfsql beside its peers, and prints Markdown tables.")
    names_help = f"from {', '.join(BENCHMARKS)}; by default, the first {len(DEFAULT_BENCHMARKS)}"
    parser.add_argument("names", nargs="*", help=names_help)
    names = parser.parse_args().names or list(DEFAULT_BENCHMARKS)
    unknown_names = [name for name in names if name not in BENCHMARKS]
    if unknown_names:
        parser.error(f"no benchmark is called {', '.join(unknown_names)}")
    print(f"{THREAD_COUNT} threads, Python {platform.python_version()}, DuckDB {version('duckdb')}")
    with tempfile.TemporaryDirectory(prefix="cfsql-benchmarks-") as directory:
        for name in names:
            BENCHMARKS[name](Path(directory))


if __name__ == "__main__":
    main()
