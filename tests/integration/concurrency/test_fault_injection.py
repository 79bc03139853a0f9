"""Short runs of the fault-injection scenarios, each of which also asserts its invariants while it runs."""

import pytest

from tests.helpers import fault_injection

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return fault_injection.create_published_store(tmp_path_factory.mktemp("store"))


def test_killed_refreshes_fail_no_read_and_lose_no_write(tmp_path):
    report = fault_injection.kill_refreshes(tmp_path, kill_count=3, idle_factor=3)
    assert report.kill_count == 3
    assert report.read_count > 50
    assert report.write_count > 10


def test_second_concurrent_refresh_is_refused(store):
    fault_injection.overlap_refreshes(store)
    assert not store.work_directory.exists()


def test_refresh_recovers_from_sigterm(store):
    fault_injection.terminate_refresh(store)
    assert not store.work_directory.exists()


def test_refresh_recovers_from_a_full_disk(tmp_path):
    assert fault_injection.refresh_on_full_disk(tmp_path / "disk", [0, 64, 1024, 3072]) >= 2


def test_disk_use_does_not_grow(tmp_path):
    assert max(fault_injection.measure_disk_use(tmp_path, refresh_count=14)) < 30
