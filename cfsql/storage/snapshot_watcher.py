"""The thread that opens each new snapshot in advance, so that the first call after a publish does not wait."""

from __future__ import annotations

import threading
import weakref
from typing import Protocol

from cfsql.storage.fork_recovery import get_fork_lock

POLL_INTERVAL_SECONDS = 0.05


class SnapshotReader(Protocol):
    def prefetch_snapshot(self) -> bool:
        """Open any new snapshot. Return False to stop the watcher."""


def create_watcher(reader: SnapshotReader, closed: threading.Event) -> threading.Thread:
    """Return a thread that polls until `closed` is set. It keeps neither `reader` nor the process alive."""
    return threading.Thread(target=_poll_snapshots, args=(weakref.ref(reader), closed))


def _poll_snapshots(reader_reference: weakref.ref[SnapshotReader], closed: threading.Event) -> None:
    while not closed.wait(POLL_INTERVAL_SECONDS) and threading.main_thread().is_alive():
        with get_fork_lock():
            reader = reader_reference()
            if reader is None or not reader.prefetch_snapshot():
                return
            del reader
