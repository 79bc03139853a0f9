"""Stores and snapshots that 0.1.0 wrote (format 0001) keep their data and keep working."""

import json
import sqlite3
from contextlib import closing

import pytest

import cfsql
from tests.helpers import released_stores
from tests.helpers.released_stores import assert_frame_matches


@pytest.fixture(params=released_stores.ID_TYPES)
def store(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOP_URL", "sqlite:///shop.sqlite")
    return released_stores.extract_released_store("0001", request.param, tmp_path)


@pytest.mark.parametrize("mode", ["migrated", pytest.param("read_only", marks=pytest.mark.slow), "snapshot"])
def test_rows_settings_and_results_are_unchanged(store, mode):
    path = store.snapshot_path if mode == "snapshot" else store.path
    expected_format = cfsql.FORMAT if mode == "migrated" else store.file_format
    expected = released_stores.read_recorded_results(path)
    # 0.1.0 saved these two settings and never read them. They now have their defaults.
    expected["models"]["bought"]["power"] = 1
    expected["models"]["sellers"]["recency"] = 0
    user_id = store.format_user(3)
    with cfsql.connect(path, read_only=mode != "migrated") as db:
        released_stores.assert_tables_match(db, expected["tables"], expected_format)
        released_stores.assert_models_match(db, expected["models"])
        released_stores.assert_recommendations_match(db, user_id, expected["lists"])
        assert_frame_matches(db.recommend_for([store.format_item(1), store.format_item(2)]), expected["basket"])
        assert_frame_matches(db.similar_items(store.format_item(1), model="walker"), expected["similar"])
        assert db.predict(user_id, store.format_item(5)) == pytest.approx(expected["prediction"])
        assert db.predict([(user_id, store.format_item(5))]).prediction[0] == pytest.approx(expected["prediction"])
        tuning_summaries = {status.model: status.tuned for status in db.status().models}
        assert tuning_summaries["top"].startswith("chose")


@pytest.mark.slow
def test_source_export_and_erasure_continue(store):
    erased_user = store.format_user(7)
    new_user = store.format_user(500)
    with cfsql.connect(store.path) as db:
        for user_id in (erased_user, new_user):
            db.sql("INSERT INTO reviews VALUES (?, ?, 5, '2024-06-01')", [user_id, store.format_item(31)])
        rating_count = db.status().ratings
    report = cfsql.refresh(store.path, publish="live.duckdb")
    assert "selling now" in report["top"].tuned
    assert report["stars"].tuned is None  # it was tuned explicitly in 0.1.0
    with cfsql.connect("live.duckdb", read_only=True) as db:
        assert db.status().ratings == rating_count + 1
        assert db.recommend().stock.min() > 0
    with closing(sqlite3.connect("shop.sqlite")) as target:
        exported_users = {user_id for (user_id,) in target.execute("SELECT user_id FROM recommendations")}
    assert {new_user, store.format_user(999)} <= exported_users
    assert erased_user not in exported_users


def test_models_survive_a_change_to_text_ids(store):
    def get_titles_by_model(db):
        return {name: set(db.recommend(store.format_user(3), model=name).title) for name in ("top", "walker", "stars")}

    with cfsql.connect(store.path) as db:
        expected = get_titles_by_model(db)
        db.load_ratings([("guest", "85123A", 4)])
        assert get_titles_by_model(db) == expected
        assert len(db.similar_items(store.format_item(1))) > 0


@pytest.mark.slow
def test_models_use_events_and_the_source_backfills_them(store):
    user_id = store.format_user(3)
    with cfsql.connect(store.path) as db:
        assert db.sql("FROM cf_events").empty
        item_id = db.recommend(user_id).item_id[0]
        db.record(user_id, item_id, "view")
        assert item_id in set(db.recommend(user_id).item_id)
        db.record(user_id, item_id, order="A1")
        assert item_id not in set(db.sql("FROM cf_top_recommend(?)", [user_id]).item_id)

        db.sql("ALTER TABLE reviews ADD quantity INTEGER DEFAULT 2")
        rating_count = db.status().ratings
        db.refresh("walker")
        assert db.status().ratings == rating_count
        source_rows = db.sql('FROM reviews WHERE "user" <> ?', [store.format_user(7)])  # user 7 is erased
        assert len(db.sql("FROM cf_events")) == 2 + len(source_rows)


@pytest.mark.slow
def test_reader_switches_from_an_old_snapshot_to_a_new_one(store, tmp_path):
    user_id = store.format_user(3)
    snapshot_directory = tmp_path / "live.duckdb.snapshots"
    snapshot_directory.mkdir()
    (snapshot_directory / "published_by").touch()
    old_snapshot = store.snapshot_path.rename(snapshot_directory / f"snapshot_{'0' * 32}.duckdb")
    (tmp_path / "live.duckdb").symlink_to(old_snapshot.relative_to(tmp_path))
    with cfsql.connect("live.duckdb", read_only=True) as reader:
        item_id = reader.recommend(user_id, model="walker").item_id[0]
        assert len(reader.similar_users(user_id)) > 0
        assert reader.evaluate("walker").users > 0
        with cfsql.connect(store.path) as db:
            db.record(user_id, item_id)
            db.refresh("walker", publish="live.duckdb")
        assert item_id not in set(reader.recommend(user_id, model="walker").item_id)


@pytest.mark.slow
def test_stars_with_the_old_defaults_becomes_auto_tuned(store):
    old_defaults = {"similarity": "residual_cosine", "keep": 300, "k": 30, "normalize": "baseline", "damping": 0.15}
    with cfsql.connect(store.path) as db:
        db.sql("UPDATE cf_models SET settings = ?, tuning = NULL WHERE name = 'stars'", [json.dumps(old_defaults)])
        db.refresh("bought")
        assert db.models()["stars"].auto
        db.define("stars", cfsql.Model.preset("stars", auto=False))
        assert db.refresh("stars")["stars"].tuned is None
