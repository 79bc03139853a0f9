"""Timing, running each implementation in a separate process with the same thread count, and printing tables."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from tests.helpers.process_memory import get_peak_memory

THREAD_COUNT = os.cpu_count()


def start_worker():
    """Return an executor with one new process, which keeps its imports and compiled code between calls."""
    for variable in ("OMP_NUM_THREADS", "LK_NUM_THREADS", "LK_NUM_BACKEND_THREADS"):
        os.environ[variable] = str(THREAD_COUNT)
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def run_in_new_process(function, *arguments):
    with start_worker() as worker:
        return worker.submit(function, *arguments).result()


def _call_and_get_peak_memory(function, arguments):
    return function(*arguments), get_peak_memory()


def run_with_peak_memory(function, *arguments):
    """Call `function` in a new process. Return its result and the peak memory of that process in MiB."""
    return run_in_new_process(_call_and_get_peak_memory, function, arguments)


def time_call(function, *arguments, **options):
    """Return the seconds that the call took, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def measure_seconds(function, *arguments, **options):
    seconds, _ = time_call(function, *arguments, **options)
    return seconds


def measure_ms(function, *arguments, **options):
    return 1000 * measure_seconds(function, *arguments, **options)


def measure_median_ms(function, inputs):
    """Return the median milliseconds of `function` over `inputs`. The last input is used only to warm up."""
    *timed_inputs, warm_up_input = inputs
    function(warm_up_input)
    return statistics.median(measure_ms(function, value) for value in timed_inputs)


def format_ms(milliseconds):
    return f"{milliseconds:,.1f}" if milliseconds < 30 else f"{milliseconds:,.0f}"


def print_header(title, *column_names):
    print(f"\n## {title}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_columns(columns, format_cell):
    """Print a row for each label. `columns` has one `{label: value}` dict for each column of the table."""
    for label in next(iter(columns)):
        print_row(label, *(format_cell(column[label]) for column in columns))
