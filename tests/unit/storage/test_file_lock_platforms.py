"""Waiting for a locked file on other operating systems, which are simulated."""

import os
import time

import duckdb
import pytest

import cfsql
from cfsql.storage import file_lock


def test_lock_error_is_recognized_in_any_language(tmp_path, monkeypatch):
    def connect_after_failures(path, **options):
        nonlocal remaining_failures
        if remaining_failures:
            remaining_failures -= 1
            raise duckdb.IOException(
                f'IO Error: Cannot open file "{path}": Der Prozess kann nicht auf die Datei zugreifen.'
            )
        return original_connect(path, **options)

    store_path = tmp_path / "store.duckdb"
    cfsql.connect(store_path).close()
    original_connect = duckdb.connect
    monkeypatch.setattr(duckdb, "connect", connect_after_failures)
    remaining_failures = 3
    cfsql.connect(store_path).close()
    assert remaining_failures == 0
    remaining_failures = 3
    with pytest.raises(cfsql.LockedError, match="another process"):
        cfsql.connect(store_path, timeout=0)


def test_wait_covers_a_coarse_modification_time(tmp_path):
    file = tmp_path / "file"
    file.touch()
    modified_at = int(time.time())
    os.utime(file, (modified_at, modified_at))
    file_lock._wait_for_mtime_tick(file)
    assert time.time() >= modified_at + 2
