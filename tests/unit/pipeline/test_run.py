"""A refresh, in the store and in a copy: what it builds, logs, publishes and exports."""

import json
from functools import partial

import duckdb
import pandas as pd
import pytest

import cfsql
from cfsql.storage.memory_budget import MemoryBudget
from cfsql.training import engine_selection
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_ratings
from tests.helpers.refreshing import (
    REFRESH_FUNCTIONS,
    UNTUNED_STARS,
    UNTUNED_TOP,
    USER_BASED_MODEL,
    copy_store,
    create_unbuilt_store,
    define_model,
    find_id_columns_with,
    list_snapshots,
    run_sql,
)
from tests.helpers.stores import get_rows, read_table

REVERSE_RATINGS_OF_ONE_USER = "UPDATE cf_ratings SET rating = 6 - rating WHERE user_id = 1"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return create_unbuilt_store(tmp_path_factory.mktemp("template"))


@pytest.fixture
def store(template, tmp_path):
    return copy_store(template, tmp_path)


@pytest.fixture
def published_path(tmp_path):
    return tmp_path / "live.duckdb"


@pytest.fixture(params=list(REFRESH_FUNCTIONS))
def refresh(request, store):
    return partial(REFRESH_FUNCTIONS[request.param], store)


def get_statuses(report):
    return {model.model: model.status for model in report.models}


@pytest.mark.slow
def test_only_changed_models_are_built(store, refresh):
    define_model(store, "stars", UNTUNED_STARS)
    assert get_statuses(refresh()) == {"stars": "built", "top": "built"}
    assert "nothing has changed" in str(refresh())

    define_model(store, "stars", UNTUNED_STARS.replace(k=5, store=3))
    assert get_statuses(refresh()) == {"stars": "rescored", "top": "unchanged"}
    define_model(store, "stars", UNTUNED_STARS.replace(k=5))
    assert get_statuses(refresh()) == {"stars": "rescored", "top": "unchanged"}
    define_model(store, "stars", UNTUNED_STARS.replace(keep=5))
    assert get_statuses(refresh()) == {"stars": "built", "top": "unchanged"}

    define_model(store, "top", UNTUNED_TOP.replace(where="stock > 0"))
    assert get_statuses(refresh()) == {"stars": "unchanged", "top": "rescored"}
    run_sql(store, "UPDATE cf_items SET stock = 0 WHERE item_id < 110")
    assert get_statuses(refresh()) == {"stars": "unchanged", "top": "rescored"}
    assert run_sql(store, "FROM cf_top_recommendations").item_id.min() == 110

    run_sql(store, REVERSE_RATINGS_OF_ONE_USER)
    assert get_statuses(refresh("stars")) == {"stars": "built"}
    assert get_statuses(refresh(force=True)) == {"stars": "built", "top": "built"}


@pytest.mark.slow
def test_failed_model_is_logged_and_keeps_its_last_build(store, refresh):
    define_model(store, "stars", UNTUNED_STARS)
    refresh()
    with cfsql.connect(store) as db:
        original_neighbors = read_table(db, "cf_top_neighbors")
        db.sql(REVERSE_RATINGS_OF_ONE_USER)
        db.define("top", UNTUNED_TOP.replace(where="stock > 0"))
        db.sql("ALTER TABLE cf_items RENAME stock TO other")
    with pytest.raises(cfsql.ConfigError, match="stock"):
        refresh()
    with cfsql.connect(store) as db:
        assert_frames_close(read_table(db, "cf_top_neighbors"), original_neighbors)
        log = db.sql("FROM cf_refreshes ORDER BY refresh_id, model")
        status = db.status()

    assert get_rows(log, "refresh_id", "status") == [(1, "built"), (1, "built"), (2, "built"), (2, "failed")]
    first_run, second_run = log[log.model == "top"].itertuples()
    assert (first_run.ratings, first_run.users, first_run.items) == (len(make_ratings()), 30, 25)
    assert first_run.coverage == 1
    assert json.loads(first_run.stages).keys() >= {"statistics", "neighbors", "recommendations"}
    assert "stock" in second_run.error

    assert status.failing
    assert "stock" in status.problems(3600)[0]
    pending_changes = {model.model: (model.pending, model.changed_users) for model in status.models}
    assert pending_changes == {"stars": (None, 0), "top": ("settings, ratings, catalog", 1)}


def test_rating_outside_the_scale_stops_the_refresh(store, refresh):
    run_sql(store, "INSERT INTO cf_ratings VALUES (77, 101, 50, NULL)")
    with pytest.raises(cfsql.DataError, match="User 77"):
        refresh()


@pytest.mark.slow
def test_sql_engine_is_chosen_if_the_matrices_exceed_the_memory_limit(store, monkeypatch):
    monkeypatch.setattr(engine_selection, "MIN_FLOPS_COLD_KERNEL", 0)
    monkeypatch.setattr(engine_selection, "MIN_FLOPS_WARM_KERNEL", 0)
    with cfsql.connect(store) as db:
        assert db.refresh()["top"].engine == "kernel"
        monkeypatch.setattr(MemoryBudget, "get_limit", lambda _: 1000)
        monkeypatch.setattr(MemoryBudget, "adjust_reservation", lambda *_: None)
        assert db.refresh(force=True)["top"].engine == "sql"
        with pytest.raises(cfsql.LimitError, match="memory_limit"):
            db.refresh(force=True, engine="kernel")


@pytest.mark.slow
def test_user_is_erased_from_store_immediately_and_from_snapshots_by_next_refresh(store, published_path, refresh):
    define_model(store, "people", USER_BASED_MODEL)
    refresh(publish=published_path)
    refresh(force=True)
    assert len(list_snapshots(published_path)) == 2
    assert find_id_columns_with(published_path, 7)
    with cfsql.connect(store) as db:
        db.forget_user(7)
    assert find_id_columns_with(store, 7) == []
    refresh()
    (snapshot,) = list_snapshots(published_path)
    assert find_id_columns_with(snapshot, 7) == []


@pytest.mark.slow
def test_snapshot_is_complete_private_and_read_only(store, published_path, refresh):
    define_model(store, "stars", UNTUNED_STARS)
    store.chmod(0o640)
    assert refresh(publish=published_path).published == str(published_path)
    with cfsql.connect(store) as db:
        expected_list = db.recommend(1)
    with duckdb.connect(published_path, read_only=True) as snapshot:
        table_names = {name for (name,) in snapshot.execute("SHOW TABLES").fetchall()}
        assert_frames_close(snapshot.sql("FROM cf_top_recommend(1)").df(), expected_list)
        assert len(snapshot.sql("FROM cf_stars_predictions WHERE user_id = 1").df()) > 0
    assert "cf_ratings" in table_names
    assert table_names.isdisjoint({"customers", "cf_notes", "cf_forgotten", "cf_sourced"})
    assert published_path.stat().st_mode & 0o777 == 0o440

    copied_path = published_path.with_name("copy.duckdb")
    copied_path.write_bytes(published_path.read_bytes())
    for path in (published_path, published_path.resolve(), copied_path):
        with pytest.raises(cfsql.ReadOnlyError, match="published snapshot"):
            cfsql.connect(path)


@pytest.mark.slow
def test_saved_path_is_published_again_only_if_stale(store, published_path, refresh):
    refresh(publish=published_path)
    assert refresh().published is None
    with cfsql.connect(published_path, read_only=True) as reader:
        for stock in (2, 3, 4):
            run_sql(store, f"UPDATE cf_items SET stock = {stock}")
            assert refresh().published == str(published_path)
            assert set(reader.recommend(1).stock) == {stock}
        assert not reader.status().problems(3600)
    assert len(list_snapshots(published_path)) == 2
    published_path.unlink()
    assert refresh().published == str(published_path)
    assert refresh(publish="", force=True).published is None
    assert refresh(force=True).published is None


@pytest.mark.slow
def test_publish_refuses_paths_that_belong_to_something_else(template, store, published_path, refresh, tmp_path):
    (tmp_path / "file").write_text("user data")
    (tmp_path / "link").symlink_to("file")
    (tmp_path / "album.snapshots").mkdir()
    (tmp_path / "album.snapshots" / "photo").write_text("user data")
    (tmp_path / "other").mkdir()
    cfsql.refresh(copy_store(template, tmp_path / "other"), publish=published_path)

    for name in (store.name, published_path.name, "file", "link", "album", "missing/live.duckdb"):
        with pytest.raises(cfsql.ConfigError):
            refresh(publish=tmp_path / name)
    assert (tmp_path / "link").read_text() == "user data"
    assert refresh().published is None


@pytest.mark.slow
def test_refresh_reads_saved_sources_and_writes_saved_exports(store, refresh, tmp_path):
    source_path = tmp_path / "ratings.csv"
    export_path = tmp_path / "out.csv"
    ratings = make_ratings(integer=True)
    ratings.to_csv(source_path, index=False)
    with cfsql.connect(store) as db:
        db.sql("DELETE FROM cf_ratings; CREATE VIEW products AS SELECT item_id, 'Film' AS title FROM cf_items")
        db.set_source("ratings", source_path)
        db.set_source("items", "products")
        db.refresh()
        db.export(export_path, save=True)
        db.forget_user(7)
        db.rate(99, 101, 5)
    assert len(refresh().exported) == 1
    exported_rows = pd.read_csv(export_path)
    assert set(exported_rows.user_id) == {*range(1, 31), 99} - {7}
    assert set(exported_rows.title) == {"Film"}
    assert refresh().exported == []

    ratings.head(20).to_csv(source_path, index=False)
    with pytest.raises(cfsql.SourceShrankError):
        refresh()
    assert refresh(force=True)["top"].ratings == 21
    with cfsql.connect(store) as db:
        db.stop_export(export_path)
    assert refresh(force=True).exported == []


@pytest.fixture
def db_with_source(store, tmp_path):
    """A built store whose saved source is the glob ratings*.csv, which matches ratings1.csv."""
    make_ratings().to_csv(tmp_path / "ratings1.csv", index=False)
    with cfsql.connect(store) as db:
        db.set_source("ratings", str(tmp_path / "ratings*.csv"))
        db.refresh()
        yield db


@pytest.mark.slow
def test_export_and_source_cannot_share_a_path(db_with_source, tmp_path):
    for name in ("ratings1.csv", "ratings2.csv"):
        with pytest.raises(cfsql.ConfigError, match="ratings source"):
            db_with_source.export(tmp_path / name)
    db_with_source.export(tmp_path / "out.csv", save=True)
    with pytest.raises(cfsql.ConfigError, match="ratings source"):
        db_with_source.set_source("ratings", tmp_path / "out.csv")


@pytest.mark.slow
def test_source_whose_users_were_all_replaced_is_refused(db_with_source, tmp_path):
    ratings = make_ratings()
    ratings.assign(user_id=ratings.user_id + 100).to_csv(tmp_path / "ratings1.csv", index=False)
    with pytest.raises(cfsql.SourceShrankError, match="are gone"):
        db_with_source.refresh()
