"""Lists reflect writes that were made after the last refresh."""

import time

import duckdb
import pytest

import cfsql
from tests.helpers.assertions import assert_frames_close
from tests.helpers.event_logs import list_scored_items
from tests.helpers.serving_models import MODELS
from tests.helpers.stores import build_database, read_table, rebuild_model


def get_first_item(db):
    return int(db.recommend(1, model="m").item_id[0])


def test_stale_stored_list_is_never_served(writer):
    def get_first_item_on_all_routes():
        single = writer.recommend(1, model="m")
        all_users = writer.recommend(model="m")
        assert_frames_close(single, writer.sql("FROM cf_m_recommend(1)"))
        assert_frames_close(single, all_users[all_users.user_id == 1])
        return int(single.item_id[0])

    assert len(writer.sql("FROM cf_m_stored(1)")) == 10
    first_item = get_first_item_on_all_routes()
    writer.rate(1, first_item, 5)
    assert get_first_item_on_all_routes() != first_item
    writer.unrate(1, first_item)
    assert get_first_item_on_all_routes() == first_item
    writer.sql("UPDATE cf_ratings SET rating = 6 - rating WHERE user_id = 1")
    assert writer.sql("FROM cf_m_stored(1)").empty

    rebuild_model(writer, MODELS["bought"].replace(where="stock >= 0"))
    first_item = get_first_item_on_all_routes()
    writer.sql("UPDATE cf_items SET stock = -1 WHERE item_id = ?", [first_item])
    assert get_first_item_on_all_routes() != first_item


def test_lists_reflect_commits_of_another_connection(writer, one_model_path, tmp_path):
    with duckdb.connect(tmp_path / one_model_path.name) as connection:
        connection.execute("UPDATE cf_items SET title = 'renamed'")
        assert set(writer.recommend(1, model="m").title) == {"renamed"}

        first_item = get_first_item(writer)
        connection.execute("BEGIN; INSERT INTO cf_ratings VALUES (1, ?, 5, NULL)", [first_item])
        assert {get_first_item(writer) for _ in range(40)} == {first_item}
        connection.execute("COMMIT")
        assert get_first_item(writer) != first_item


def test_calls_join_open_transaction(writer):
    first_item = get_first_item(writer)
    writer.sql("BEGIN")
    writer.rate(1, first_item, 5)
    assert first_item not in set(writer.recommend([1], model="m").item_id)
    writer.sql("ROLLBACK")
    assert get_first_item(writer) == first_item


@pytest.mark.slow
def test_condition_on_current_time_is_reevaluated(writer):
    writer.sql("ALTER TABLE cf_items ADD until TIMESTAMPTZ DEFAULT '2999-01-01'")
    first_item = get_first_item(writer)
    writer.sql("UPDATE cf_items SET until = now() + INTERVAL 2 SECOND WHERE item_id = ?", [first_item])
    rebuild_model(writer, MODELS["bought"].replace(where="until > now()"))
    for _ in range(20):
        writer.recommend(1, model="m")
    time.sleep(2)
    assert first_item not in set(writer.recommend(1, model="m").item_id)
    assert writer.refresh("m").changed
    assert first_item not in set(read_table(writer, "cf_m_recommendations").item_id)


@pytest.mark.slow
def test_first_recorded_event_affects_lists_immediately():
    with build_database("a: x; b: x p; c: w q", "top") as db:
        db.record("a", "x", "view")
        db.record("a", "w", "View", at="2024-01-31T10:30+01:00")
        assert list_scored_items(db, "a") == ["p", "q"]
        assert "w" in set(db.recommend("a", model="m").item_id)
        db.record("a", "x", quantity=-1, order="C1")
        db.rate("a", "w")
        assert list_scored_items(db, "a") == ["q"]
        assert "w" not in set(db.recommend("a", model="m").item_id)
        assert "events" in db.status().models[0].pending


@pytest.mark.slow
def test_dismissals_are_published_and_erased_with_user(tmp_path):
    store_path = tmp_path / "store.duckdb"
    snapshot_path = tmp_path / "live.duckdb"
    with build_database("1: 7; 2: 7 8 9", "also_bought", path=store_path) as db:
        db.dismiss({1: [8], 99: [7]})
    cfsql.refresh(store_path, "m", publish=snapshot_path)
    with cfsql.connect(snapshot_path, read_only=True) as snapshot, cfsql.connect(store_path) as db:
        assert list(snapshot.recommend(1, model="m").item_id) == [9]
        assert list(snapshot.recommend(99, model="m").item_id) == [8, 9]
        db.forget_user(99)
        assert db.dismiss({99: [8]}) == 0
        db.refresh("m")
        assert list(snapshot.sql("FROM cf_dismissed").user_id) == [1]
