"""What a refresh publishes when the data shrinks, a model fails, or events and the catalog change."""

import json

import duckdb
import pandas as pd
import pytest

import cfsql
from cfsql import CollapseError, Model
from tests.helpers.commands import run_cli
from tests.helpers.data import make_ratings, parse_ratings
from tests.helpers.event_logs import parse_events
from tests.helpers.stores import drop_models_except, read_table, rebuild_model

pytestmark = pytest.mark.slow

PURCHASES = "a: x; b: x p q r; c: x p q; d: x p"
UNTUNED_TOP = Model.preset("top", auto=False)


def refresh_open_store(path, name=None, **options):
    with cfsql.connect(path) as db:
        return db.refresh(name, **options)


def write_stock(directory, stock):
    pd.DataFrame({"item_id": range(101, 126), "stock": stock}).to_csv(directory / "items.csv", index=False)


def read_published_state(directory):
    return (directory / "live.duckdb").resolve(), (directory / "lists.csv").read_text()


@pytest.fixture
def store_path(tmp_path):
    """A store in `tmp_path` that reads ratings.csv and items.csv, publishes live.duckdb and exports lists.csv."""
    path = tmp_path / "store.duckdb"
    make_ratings(users=200).drop(columns="rated_at").to_csv(tmp_path / "ratings.csv", index=False)
    write_stock(tmp_path, 1)
    with cfsql.connect(path) as db:
        db.set_source("ratings", tmp_path / "ratings.csv")
        db.set_source("items", tmp_path / "items.csv")
        db.load_items(tmp_path / "items.csv")
        db.define("top", UNTUNED_TOP.replace(where="stock > 0"))
        db.define("stars", Model.preset("popular"))  # a second model that needs no tuning
        db.refresh(publish=tmp_path / "live.duckdb")
        db.export(tmp_path / "lists.csv", save=True)
    return path


@pytest.mark.parametrize("refresh", [cfsql.refresh, refresh_open_store])
def test_catalog_without_candidates_is_not_published(store_path, tmp_path, refresh, run):
    published_state = read_published_state(tmp_path)
    write_stock(tmp_path, 0)
    for name in (None, None, "stars"):
        with pytest.raises(CollapseError, match="0 candidate items in top, against a 14-day maximum of 25"):
            refresh(store_path, name)
    assert read_published_state(tmp_path) == published_state
    assert "0 candidate items" in run("status store.duckdb --max-age 1h", 12)
    assert refresh(store_path, force=True).published
    assert read_published_state(tmp_path) != published_state


@pytest.mark.parametrize("method", ["source", "sql"])
def test_gradual_data_loss_is_not_published(store_path, tmp_path, method):
    ratings = pd.read_csv(tmp_path / "ratings.csv")

    def shrink_and_refresh(fraction):
        if method == "source":
            ratings.head(int(len(ratings) * fraction)).to_csv(tmp_path / "ratings.csv", index=False)
        else:
            with cfsql.connect(store_path) as db:
                db.sql("DELETE FROM cf_ratings WHERE user_id > ?", [200 * fraction])
        return cfsql.refresh(store_path, "top")

    assert shrink_and_refresh(0.55).published
    published_state = read_published_state(tmp_path)
    for fraction in (0.3, 0.16):
        with pytest.raises(CollapseError, match=f"{len(ratings):,}"):
            shrink_and_refresh(fraction)
    assert read_published_state(tmp_path) == published_state
    assert cfsql.refresh(store_path, "top", force=True).published
    assert shrink_and_refresh(0.13).published


def test_regression_check_ignores_sizes_older_than_two_weeks(store_path):
    with cfsql.connect(store_path) as db:
        db.sql("DELETE FROM cf_ratings WHERE user_id > 50")
        db.sql(r"UPDATE cf_settings SET value = regexp_replace(value, '20\d\d-', '2001-', 'g') WHERE key = 'sizes'")
        assert db.refresh().published


def test_broken_filter_blocks_publishing_only_for_published_model(store_path, tmp_path):
    with cfsql.connect(store_path) as db:
        db.set_source("items", None)
        db.sql("ALTER TABLE cf_items ADD extra INT DEFAULT 1")
        rebuild_model(db, UNTUNED_TOP.replace(where="extra = 1"))
        db.sql("ALTER TABLE cf_items DROP extra")
        with pytest.raises(cfsql.ConfigError, match="'m'") as raised:
            db.refresh()
        assert raised.value.report.published

        published_state = read_published_state(tmp_path)
        db.sql("ALTER TABLE cf_items DROP stock")
        with pytest.raises(CollapseError, match="'top' can no longer answer"):
            db.refresh()
    assert read_published_state(tmp_path) == published_state


@pytest.mark.parametrize("refresh", [cfsql.refresh, refresh_open_store])
def test_failed_model_does_not_block_other_models(tmp_path, refresh, run):
    path = tmp_path / "store.duckdb"
    with cfsql.connect(path) as db:
        db.load_ratings(parse_ratings(PURCHASES))
        db.define("a_first", Model.preset("also_bought"))
        db.rate("a", "y", 4)
        drop_models_except(db, "top", "stars", "a_first")
        db.refresh(publish=tmp_path / "live.duckdb")
        db.unrate("a", "y")  # the only rating, which `stars` needs
        db.rate("e", "q")
    with pytest.raises(cfsql.NotReadyError, match=r"'stars'.*purchases") as raised:
        refresh(path)
    assert [model.status for model in raised.value.report.models] == ["built", "failed", "built"]
    with cfsql.connect(tmp_path / "live.duckdb", read_only=True) as reader:
        assert "e" in set(read_table(reader, "cf_top_recommendations").user_id)
        assert "e" in set(read_table(reader, "cf_a_first_users").user_id)

    report = json.loads(run_cli("refresh", path, "--format", "json", code=6).stdout)
    assert report["status"] == "failed"
    assert [model["error"] is not None for model in report["models"]] == [False, True, False]
    assert "stars could not be built" in run("status store.duckdb --max-age 1h", 12)
    run("drop store.duckdb stars")
    run("status store.duckdb --max-age 1h")


@pytest.mark.parametrize("engine", ["sql", "kernel"])
def test_item_removed_from_catalog_source_is_not_recommended(tmp_path, engine):
    path = tmp_path / "store.duckdb"
    catalog_path = tmp_path / "items.csv"
    catalog_path.write_text("id,title\nx,X\n")
    with cfsql.connect(path) as db:
        db.load_ratings(parse_ratings(PURCHASES))
        db.set_source("items", catalog_path)

    # Item r is never in the source, so it never counts as removed.
    for items, expected in [("xpq", "pqr"), ("xq", "qr"), ("xq", "qr"), ("xpq", "pqr")]:
        catalog_path.write_text("id,title\n" + "".join(f"{item},{item.upper()}\n" for item in items))
        cfsql.refresh(path, "top", engine=engine, publish=tmp_path / "live.duckdb")
        with cfsql.connect(tmp_path / "live.duckdb", read_only=True) as reader:
            assert "".join(reader.recommend("a").item_id) == expected
            assert "".join(reader.recommend_for(["x"]).item_id) == expected
            assert "".join(reader.sql("FROM cf_top_recommendations WHERE user_id = 'a'").item_id) == expected
            assert "".join(reader.similar_items("x").neighbor_id) == expected


def test_events_are_published_tracked_and_erased(tmp_path, run):
    path = tmp_path / "store.duckdb"
    events = parse_events("zebedee: x +2; b: x, p; c: x")
    with cfsql.connect(path) as db:
        db.load_ratings(events)
        drop_models_except(db, "top")
    cfsql.refresh(path, publish=tmp_path / "live.duckdb")
    run("record store.duckdb c x --event refund --at 2020-01-01 --quantity 0.5")
    assert cfsql.refresh(path).changed
    assert not cfsql.refresh(path).changed
    with duckdb.connect(tmp_path / "live.duckdb", read_only=True) as connection:
        assert connection.sql("SELECT count(*) FROM cf_events").fetchall() == [(5,)]

    with cfsql.connect(path) as db:
        db.forget_user("zebedee")
        assert not db.load_ratings(events).changed
    cfsql.refresh(path)
    assert not any(b"zebedee" in file.read_bytes() for file in tmp_path.rglob("*.duckdb"))
