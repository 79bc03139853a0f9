"""The session column: how it is found, stored, reloaded and erased."""

import pytest

import cfsql
from cfsql import DataError
from cfsql.ingest import ratings
from tests.helpers.data import make_csv
from tests.helpers.stores import drop_models_except, read_rows

HEADER = "user_id,session_id,item_id,time"
LINES = [
    ",a,1,2024-01-01 10:00",
    "7,a,2,2024-01-01 10:01",
    "7,a,2,2024-01-01 10:02",
    ",b,1,2024-01-01 10:00",
    "8,a,3,2024-01-01 10:03",
]
ALL_EVENTS = [(None, "a", 1, 0), (None, "b", 1, 0), (7, "a", 2, 1), (7, "a", 2, 2), (8, "a", 3, 3)]


def read_events(db):
    return read_rows(db, "SELECT user_id, session_id, item_id, minute(happened_at) FROM cf_events ORDER BY 4, 2")


def test_anonymous_rows_and_repeated_views_are_stored(empty_db):
    report = empty_db.load_ratings(make_csv(HEADER, *LINES, ",,4,2024-01-01 10:04"))
    assert str(report).startswith("Ratings: 2 added, 0 updated, 1 repeated, 2 anonymous, 1 skipped.")
    assert read_events(empty_db) == ALL_EVENTS
    assert "next" in empty_db.models()
    assert "2 events of anonymous visitors" in str(empty_db.status())
    assert not empty_db.load_ratings(make_csv(HEADER, *LINES)).changed


@pytest.mark.parametrize(
    ("header", "line", "options", "expected_roles"),
    [
        ("SessionId,ItemId", "a,1", {}, {"user": "SessionId"}),
        ("trip,item", "a,1", {"session": "trip"}, {"user": "trip"}),
        ("session,item", "a,1", {"user": False}, {"session": "session"}),
        ("user,session,item", ",a,1", {}, {"user": "user", "session": "session"}),
        ("email,user_session,item", "x@y.z,a,1", {}, {"user": "email", "session": "user_session"}),
        ("user,session,item", "7,a,1", {"session": False}, {"user": "user"}),
        ("user,session,item,rating", "7,a,1,5", {}, {"user": "user"}),
        ("user,session,item,clicked", "7,a,1,0", {}, {"user": "user"}),
    ],
)
def test_session_role(empty_db, header, line, options, expected_roles):
    columns = empty_db.load_ratings(make_csv(header, line), **options).columns
    assert {role: name for role, name in columns.items() if role in ("user", "session")} == expected_roles
    assert ("next" in empty_db.models()) == (expected_roles != {"user": "user"})


def test_store_without_sessions_keeps_six_event_columns(empty_db):
    empty_db.record(7, 1, "view")
    assert len(empty_db.sql("FROM cf_events").columns) == 6


def test_same_line_in_another_session_is_another_event(empty_db):
    empty_db.load_ratings(make_csv(HEADER, LINES[0]))
    empty_db.load_ratings(make_csv(HEADER, LINES[3]))
    assert read_events(empty_db) == ALL_EVENTS[:2]


@pytest.mark.parametrize("session_options", [(False, None), (None, False)])
def test_loads_with_and_without_sessions_store_each_event_once(empty_db, session_options):
    for session in session_options:
        empty_db.load_ratings(make_csv(HEADER, *LINES), session=session)
    assert read_events(empty_db) == ALL_EVENTS


@pytest.mark.parametrize("users", [("", "7"), ("7", "")])
def test_event_whose_user_was_filled_in_is_stored_once(empty_db, users):
    for user in users:
        empty_db.load_ratings(make_csv(HEADER, f"{user},a,1,2024-01-01 10:00"))
    assert read_events(empty_db) == [(7, "a", 1, 0)]


def test_file_without_users_is_anonymous_in_a_store_with_sessions(empty_db):
    empty_db.load_ratings(make_csv(HEADER, LINES[0]))
    empty_db.load_ratings(make_csv("session_id,item_id,time", "b,1,2024-01-01 10:00"))
    assert read_events(empty_db) == ALL_EVENTS[:2]


def test_record_stores_a_session(empty_db):
    empty_db.record(None, 1, "view", at="2024-01-01 10:00", session="a")
    empty_db.record(7, 2, "view", at="2024-01-01 10:01", session=5)
    empty_db.record(7, 2, "view", at="2024-01-01 10:02")
    assert read_events(empty_db) == [(None, "a", 1, 0), (7, "5", 2, 1), (7, None, 2, 2)]
    with pytest.raises(cfsql.DataError, match="needs a user, a session"):
        empty_db.record(None, 1, "view")


def test_recorded_session_joins_sessions_that_were_loaded_as_users(empty_db):
    empty_db.load_ratings(make_csv("session,item", "a,1"))
    empty_db.record(None, 2, session="a")
    assert read_rows(empty_db, "SELECT user_id, item_id FROM cf_ratings ORDER BY 2") == [("a", 1), ("a", 2)]


def refuse_ratings(*_):
    raise ratings.make_scale_error(8, 1, 9, (1, 5))


def test_forgotten_users_sessions_do_not_return(empty_db, monkeypatch):
    expected = [(None, "b", 1, 0), (8, "a", 3, 3)]
    empty_db.load_ratings(make_csv(HEADER, *LINES))
    empty_db.forget_user(7)
    assert read_events(empty_db) == expected
    # No row of this file has the user, and only the next one shows that the session c is theirs.
    report = empty_db.load_ratings(make_csv(HEADER, LINES[0], ",c,1,2024-01-01 11:00"))
    assert (report.guests, report.skipped) == (1, 1)
    with pytest.raises(DataError, match="outside the scale"), monkeypatch.context() as patch:
        patch.setattr(ratings, "store_ratings", refuse_ratings)
        empty_db.load_ratings(make_csv(HEADER, "7,c,2,2024-01-01 11:01"))
    assert len(read_events(empty_db)) == len(expected) + 1
    empty_db.load_ratings(make_csv(HEADER, "7,c,2,2024-01-01 11:01"))
    assert read_events(empty_db) == expected


@pytest.mark.slow
def test_saved_source_follows_sessions_into_a_snapshot(tmp_path):
    log_path = tmp_path / "log.csv"
    log_path.write_text("\n".join([HEADER, *LINES]))
    with cfsql.connect(tmp_path / "site.duckdb") as db:
        db.set_source("ratings", log_path)
        db.refresh("top")
        drop_models_except(db, "top", "next")
        log_path.write_text("\n".join([HEADER, *LINES]).replace(",b,", ",c,"))
        db.refresh(publish=tmp_path / "live.duckdb")
    with cfsql.connect(tmp_path / "live.duckdb", read_only=True) as reader:
        assert read_events(reader) == [ALL_EVENTS[0], (None, "c", 1, 0), *ALL_EVENTS[2:]]
        assert reader.similar_items(1, model="next").neighbor_id.tolist() == []  # two users had the session id a
