"""Stores and snapshots that 0.2.0 wrote (format 0003) keep their data and keep working."""

import sqlite3
from contextlib import closing

import pytest

import cfsql
from tests.helpers import released_stores
from tests.helpers.released_stores import assert_frame_matches


@pytest.fixture(params=released_stores.ID_TYPES)
def store(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOP_URL", f"sqlite:///{request.param}.sqlite")
    return released_stores.extract_released_store("0003", request.param, tmp_path)


@pytest.mark.parametrize("mode", ["migrated", pytest.param("read_only", marks=pytest.mark.slow), "snapshot"])
def test_rows_settings_and_results_are_unchanged(store, mode):
    path = store.snapshot_path if mode == "snapshot" else store.path
    expected_format = cfsql.FORMAT if mode == "migrated" else store.file_format
    expected = released_stores.read_recorded_results(path)
    user_id = store.format_user(3)
    basket = [store.format_item(1), store.format_item(2)]
    with cfsql.connect(path, read_only=mode != "migrated") as db:
        released_stores.assert_tables_match(db, expected["tables"], expected_format)
        released_stores.assert_models_match(db, expected["models"])
        released_stores.assert_recommendations_match(db, user_id, expected["lists"])
        assert_frame_matches(db.recommend_for(basket, model="together"), expected["basket"])
        assert_frame_matches(db.similar_items(store.format_item(1)), expected["similar"])
        assert db.predict(user_id, store.format_item(5)) == pytest.approx(expected["prediction"])


@pytest.mark.slow
def test_source_export_dismissals_and_erasure_continue(store):
    erased_user = store.format_user(7)
    new_user = store.format_user(500)
    with cfsql.connect(store.path) as db:
        for user_id in (erased_user, new_user):
            pair = [user_id, store.format_item(31)]
            db.sql("INSERT INTO order_lines VALUES (9100, ?, ?, 'purchase', 1, '2024-06-01')", pair)
        rating_count = db.status().ratings
        dismissed_pairs = set(db.sql("SELECT user_id, item_id FROM cf_dismissed").itertuples(index=False, name=None))
    cfsql.refresh(store.path, publish="live.duckdb")
    with cfsql.connect("live.duckdb", read_only=True) as db:
        assert db.status().ratings == rating_count + 1
        assert db.recommend().stock.min() > 0
    with closing(sqlite3.connect(f"{store.id_type}.sqlite")) as target:
        exported_pairs = set(target.execute("SELECT user_id, item_id FROM recommendations"))
    exported_users = {user_id for user_id, _ in exported_pairs}
    assert {new_user, store.format_user(999)} <= exported_users
    assert erased_user not in exported_users
    assert len(dismissed_pairs) == 2
    assert not dismissed_pairs & exported_pairs
