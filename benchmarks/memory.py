"""The peak memory of a first refresh of every default model, under a memory limit, on several kinds of data."""

import cfsql
from benchmarks import data
from benchmarks.harness import measure_seconds, print_header, print_row, run_with_peak_memory

# The name of each data set, its kind, and the memory limit in MB.
WORKLOADS = (
    ("complete-journey", "Groceries", 2_000),
    ("online-retail", "Wholesale", 1_000),
    ("ml-1m", "Ratings", 1_000),
    ("beauty", "Reviews", 500),
    ("yoochoose", "Clicks", 500),
    ("10m", "Generated order lines", 2_000),
)


def _get_sources(name):
    """Return the ratings and the catalogue, or None."""
    if name == "10m":
        return data.generate_order_lines(10_000_000), None
    return data.get_public_path(name), data.get_catalog_path(name)


def _time_refresh(path, memory_limit):
    return measure_seconds(cfsql.refresh, path, memory_limit=memory_limit)


def benchmark_memory(directory):
    print_header("The first refresh under a memory limit", "Set", "Shape", "Limit, MB", "Peak, MB", "Seconds")
    for name, kind, limit_megabytes in WORKLOADS:
        path = directory / f"memory-{name}.duckdb"
        ratings, catalog = _get_sources(name)
        with cfsql.connect(path) as db:
            db.load_ratings(ratings)
            if catalog is not None:
                db.load_items(catalog)
        seconds, peak_mebibytes = run_with_peak_memory(_time_refresh, path, f"{limit_megabytes}MB")
        peak_megabytes = peak_mebibytes * 2**20 / 1e6
        print_row(name, kind, f"{limit_megabytes:,}", f"{peak_megabytes:,.0f}", f"{seconds:.0f}")
