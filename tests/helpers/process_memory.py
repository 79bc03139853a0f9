"""The memory use of this process."""

import re
from pathlib import Path


def get_peak_memory():
    """Return the peak resident set size in MiB. Linux only: getrusage would include the parent's peak."""
    match = re.search(r"VmHWM:\s*(?P<kibibytes>\d+)", Path("/proc/self/status").read_text())
    return int(match["kibibytes"]) / 1024
