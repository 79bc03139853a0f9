"""After `forget_user` and one refresh, no file contains the user's id, and no load restores their rows."""

import shutil
import sqlite3
from contextlib import closing, nullcontext
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_ratings
from tests.helpers.refreshing import UNTUNED_TOP, USER_BASED_MODEL
from tests.helpers.stores import drop_models_except, read_table

# Short enough for DuckDB's statistics to store all of it, and unlike the other ids, so that it is not compressed.
USER = "ZQXJKV"
TRIGGER_COLLAPSE_SQL = "DELETE FROM cf_ratings WHERE user_id > '15'"


def create_store_with_targets(directory):
    """Put USER in a store, its error log, three published paths, a CSV export and a SQLite export."""
    ratings = make_ratings(integer=True).astype({"user_id": str}).replace({"user_id": {"7": USER}})
    ratings.to_csv(directory / "ratings.csv", index=False)
    with cfsql.connect(directory / "store.duckdb") as db:
        db.set_source("ratings", directory / "ratings.csv", scale=(1, 5))
        db.load_items({101: "One"})
        db.define("top", UNTUNED_TOP)
        db.define("people", USER_BASED_MODEL)
        db.refresh("top")  # reads the source, which defines the default models
        drop_models_except(db, "top", "people")
        for published_path in (directory / "first.duckdb", "", directory / "second.duckdb", directory / "live.duckdb"):
            db.refresh(publish=published_path)
        db.export(directory / "out.csv", save=True)
        db.export(f"sqlite:///{directory}/app.sqlite", table="neighbors", model="people", what="neighbors", save=True)
        db.sql("INSERT INTO cf_ratings VALUES (?, 999, 50, NULL)", [USER])
        with pytest.raises(cfsql.DataError, match=USER):
            db.refresh()
        db.unrate(USER, 999)
        db.refresh(force=True)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A directory, and a backup of it. The store records absolute paths, so every test must use that directory."""
    directory = tmp_path_factory.mktemp("erasure")
    create_store_with_targets(directory)
    backup = shutil.copytree(directory, tmp_path_factory.mktemp("backup") / "files", symlinks=True)
    return directory, backup


@pytest.fixture
def directory(template):
    directory, backup = template
    shutil.rmtree(directory)
    shutil.copytree(backup, directory, symlinks=True)
    return directory


@pytest.fixture
def store(directory):
    return directory / "store.duckdb"


def find_files_with_user(directory):
    """Return the files in `directory`, other than the source, whose bytes contain USER."""
    with closing(sqlite3.connect(directory / "app.sqlite")) as connection:
        connection.execute("VACUUM")  # cfsql does not clear another database's free pages
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != "ratings.csv"]
    return sorted(str(path.relative_to(directory)) for path in paths if USER.encode() in path.read_bytes())


def append_invalid_source_row(directory, db):
    with (directory / "ratings.csv").open("a") as source:
        source.write(f"{USER},101,awful,\n")


def delete_source(directory, db):
    (directory / "ratings.csv").unlink()


def trigger_collapse(directory, db):
    db.sql(TRIGGER_COLLAPSE_SQL)


def define_unbuildable_model(directory, db):
    db.define("unbuildable", Model.preset("ease", l2=1e-6, min_rating=9, likes_only=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inject_fault", "in_copy"),
    [
        (None, False),
        (None, True),
        (append_invalid_source_row, False),
        (append_invalid_source_row, True),
        (delete_source, True),
        (trigger_collapse, True),
        (define_unbuildable_model, True),
    ],
)
def test_one_refresh_erases_user_from_every_file_even_if_it_fails(directory, store, inject_fault, in_copy):
    assert len(find_files_with_user(directory)) >= 9
    with cfsql.connect(store) as db:
        assert db.forget_user(USER) > 0
        expected_outcome = nullcontext()
        if inject_fault is not None:
            inject_fault(directory, db)
            expected_outcome = pytest.raises(cfsql.CfsqlError)
        with expected_outcome:
            if in_copy:
                db.close()
                cfsql.refresh(store)
            else:
                db.refresh()

    assert find_files_with_user(directory) == []
    for name in ("first", "second", "live"):
        with cfsql.connect(directory / f"{name}.duckdb", read_only=True) as reader:
            assert read_table(reader, "cf_ratings").user_id.nunique() == 29
            assert reader.recommend("1").source[0] == "neighbors"
    assert pd.read_csv(directory / "out.csv").user_id.nunique() == 29


@pytest.mark.slow
def test_logged_error_loses_the_id_but_not_the_cause(store):
    with cfsql.connect(store) as db:
        db.forget_user(USER)
        last_error = db.status().last_error
    assert "outside the declared scale" in last_error
    assert USER not in last_error


@pytest.mark.slow
def test_loads_skip_rows_from_before_the_erasure(directory, store):
    with cfsql.connect(store) as db:
        rating_count = db.forget_user(USER)
        expected_note = f"Skipped {rating_count}: the user was forgotten"
        report = db.load_ratings(directory / "ratings.csv")
        assert (report.added, report.skipped) == (0, rating_count)
        assert expected_note in str(report)
        assert USER not in str(report)
        assert expected_note in str(db.refresh())
        db.rate(USER, 125, 5)
        assert db.load_ratings(directory / "ratings.csv").added == 0

        # A week after the erasure, rows since then load. Undated rows and future dates do not.
        now = datetime.now(UTC).replace(tzinfo=None)
        erased_at = now - timedelta(days=7)
        db.sql("UPDATE cf_settings SET value = to_json(?::VARCHAR) WHERE key LIKE 'forgot %'", [erased_at])
        times = [now - timedelta(days=8), now - timedelta(days=1), None, now + timedelta(days=999)]
        report = db.load_ratings(pd.DataFrame({"user": USER, "item": [101, 102, 103, 104], "time": times}))
        assert (report.added, report.skipped) == (1, 3)
        assert list(db.sql("FROM cf_ratings WHERE user_id = ? ORDER BY item_id", [USER]).item_id) == [102, 125]


@pytest.mark.slow
def test_erasure_from_an_unavailable_export_is_retried(directory, store):
    with cfsql.connect(store) as db:
        db.forget_user(USER)
    export_path = directory / "app.sqlite"
    moved_path = export_path.rename(directory / "moved")
    export_path.mkdir()
    with pytest.raises(cfsql.QueryError, match=r"app\.sqlite"):
        cfsql.refresh(store)
    export_path.rmdir()
    moved_path.rename(export_path)
    assert find_files_with_user(directory) == ["app.sqlite"]

    (directory / "ratings.csv").unlink()
    with pytest.raises(cfsql.DataError):
        cfsql.refresh(store)
    assert find_files_with_user(directory) == []


def read_live_exports(directory):
    with closing(sqlite3.connect(directory / "app.sqlite")) as connection:
        table = pd.read_sql("SELECT * FROM live", connection)
    return {
        "table": table,
        "csv": pd.read_csv(directory / "live.csv", dtype=str),
        "csv.gz": pd.read_csv(directory / "live.csv.gz", dtype=str),
        "parquet": pd.read_parquet(directory / "live.parquet"),
    }


@pytest.mark.slow
def test_failed_refresh_removes_only_the_user_from_each_export_format(directory, store):
    with cfsql.connect(store) as db:
        db.define("live", USER_BASED_MODEL.replace(store=0))
        db.refresh()
        db.export(f"sqlite:///{directory}/app.sqlite", table="live", model="live", save=True)
        for file_name in ("live.csv", "live.csv.gz", "live.parquet"):
            db.export(directory / file_name, model="live", save=True)
        original_exports = read_live_exports(directory)
        db.sql(TRIGGER_COLLAPSE_SQL)
        db.forget_user(USER)
        with pytest.raises(cfsql.CollapseError):
            db.refresh()

    for export_format, actual in read_live_exports(directory).items():
        original = original_exports[export_format]
        assert USER in set(original.user_id) & set(original.because)
        expected = original[original.user_id != USER]
        assert_frames_close(actual, expected.assign(because=expected.because.mask(expected.because == USER)))


def test_uuid_in_another_case_is_refused(empty_db):
    user = "037c4b89-b115-a70b-50f1-3db0d6b4da9d"
    empty_db.rate(user, 1)
    with pytest.raises(cfsql.ConfigError, match=f"stored as '{user}'"):
        empty_db.forget_user(user.upper())
    assert empty_db.forget_user(user) == 1
