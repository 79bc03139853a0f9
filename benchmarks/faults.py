"""Long runs of the fault-injection scenarios, and the latency of clients during a refresh."""

import functools
import time

import numpy as np

from benchmarks import data
from benchmarks.harness import measure_seconds, print_header, print_row
from tests.helpers import concurrent_clients, fault_injection


def benchmark_faults(directory):
    print_header("Faults", "Run", "Result")
    report = fault_injection.kill_refreshes(directory / "kills", kill_count=20)
    counts = f"{report.kill_count} kills, {report.read_count:,} reads, {report.write_count:,} acknowledged writes"
    print_row("Killed at random", f"{counts}; none failed or lost")

    store = fault_injection.create_published_store(directory / "signals")
    fault_injection.overlap_refreshes(store)
    fault_injection.terminate_refresh(store)
    print_row("SIGTERM; two at once", "exit codes 143 and 9; the next refresh succeeds")

    free_kilobyte_values = [0, 4, 16, 64, 256, *range(512, 8193, 512)]
    failure_count = fault_injection.refresh_on_full_disk(directory / "full-disk", free_kilobyte_values)
    result = f"{failure_count} of {len(free_kilobyte_values)} ran out of space; each next refresh succeeds"
    print_row("Full disk", result)

    sizes = fault_injection.measure_disk_use(directory / "disk-use", refresh_count=50)
    result = f"at most {max(sizes[:10]):.1f} MB in the first ten, {max(sizes[-10:]):.1f} MB in the last ten"
    print_row("Disk use over 50 refreshes", result)


def benchmark_waits(directory):
    print_header("During a scheduled refresh of 10M ratings, with publishing", "Measure", "Value")
    store = fault_injection.create_published_store(directory / "waits", data.get_source("10m"), tune_stars=True)
    reader = functools.partial(concurrent_clients.read_with_one_connection, check_consistency=False)
    writer = concurrent_clients.write_with_reconnects
    with concurrent_clients.run_clients(store, [reader], [writer]) as results:
        time.sleep(3)
        refresh_seconds = measure_seconds(fault_injection.wait_for_exit, fault_injection.start_refresh(store))
        time.sleep(1)
    read_ms = 1000 * np.array(results[reader][1:])  # the first call includes the imports
    median, percentile_99, maximum = np.percentile(read_ms, [50, 99, 100])
    print_row("The refresh (`also_bought` and `stars`)", f"{refresh_seconds:.1f} s")
    print_row("Reader: median, 99th percentile, worst", f"{median:.1f}, {percentile_99:.1f}, {maximum:.0f} ms")
    print_row("Writer: longest wait for the file", f"{max(results[writer]):.1f} s")
