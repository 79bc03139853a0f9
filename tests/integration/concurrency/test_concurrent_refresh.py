"""Writers, readers and other refreshes that run at the same time as a refresh."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cfsql
from cfsql.pipeline import building
from cfsql.pipeline.lock import refresh_lock
from tests.helpers.commands import run_cli
from tests.helpers.refreshing import (
    REFRESH_FUNCTIONS,
    UNTUNED_STARS,
    USER_BASED_MODEL,
    copy_store,
    create_unbuilt_store,
    define_model,
    find_id_columns_with,
    run_sql,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return create_unbuilt_store(tmp_path_factory.mktemp("template"))


@pytest.fixture
def store(template, tmp_path):
    return copy_store(template, tmp_path)


def call_before_next_build(monkeypatch, callback):
    """Run `callback` once, after the next refresh has copied its inputs."""
    original_build_model = building.build_model

    def build_model(*arguments):
        monkeypatch.setattr(building, "build_model", original_build_model)
        callback()
        return original_build_model(*arguments)

    monkeypatch.setattr(building, "build_model", build_model)


@pytest.mark.parametrize("refresh", REFRESH_FUNCTIONS.values(), ids=list(REFRESH_FUNCTIONS))
def test_second_refresh_is_refused_while_one_is_running(store, refresh):
    with refresh_lock(store), pytest.raises(cfsql.RefreshRunningError):
        refresh(store)
    assert refresh(store).changed


def test_another_process_can_load_text_ids_during_the_build(store, monkeypatch):
    ratings_file = store.with_name("guest.csv")
    ratings_file.write_text("user,item,rating\nguest,101,5\n")
    call_before_next_build(monkeypatch, lambda: run_cli("load", store, ratings_file, "--timeout", 0))
    cfsql.refresh(store)
    with cfsql.connect(store) as db:
        assert db.recommend("guest").source[0] == "neighbors"
        assert db.recommend(1).source[0] == "neighbors"
        assert db.status().models[0].pending == "ratings"
    assert cfsql.refresh(store)["top"].users == 31


def test_swap_restores_no_user_or_model_removed_during_the_build(store, monkeypatch):
    def forget_user_and_drop_model():
        with cfsql.connect(store) as db:
            db.forget_user(7)
            db.drop("stars")

    published_path = store.with_name("live.duckdb")
    define_model(store, "stars", UNTUNED_STARS)
    define_model(store, "people", USER_BASED_MODEL)
    call_before_next_build(monkeypatch, forget_user_and_drop_model)
    cfsql.refresh(store, publish=published_path)
    assert find_id_columns_with(store, 7) == []
    assert find_id_columns_with(published_path, 7) == []
    assert list(run_sql(store, "SELECT name FROM cf_models ORDER BY name").name) == ["people", "top"]


def test_each_call_of_a_shared_reader_sees_one_snapshot(store):
    published_path = store.with_name("live.duckdb")
    cfsql.refresh(store, publish=published_path)
    stop_event = threading.Event()
    observed_stocks = set()

    def read_until_stopped():
        while not stop_event.wait(0.01):
            users = [1, 2] if len(observed_stocks) % 2 else 1
            stocks = set(reader.recommend(users).stock)
            assert len(stocks) == 1
            observed_stocks.update(stocks)

    with cfsql.connect(published_path, read_only=True) as reader, ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(read_until_stopped) for _ in range(3)]
        try:
            for stock in (2, 3, 4):
                run_sql(store, f"UPDATE cf_items SET stock = {stock}")
                cfsql.refresh(store)
        finally:
            stop_event.set()
        for future in futures:
            future.result()
    assert len(observed_stocks) > 1
