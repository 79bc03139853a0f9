"""Reading a saved source again applies its changes and preserves direct ones."""

import sqlite3
import traceback
from contextlib import closing

import pandas as pd
import pytest

from cfsql import Model
from cfsql.errors import CfsqlError, ConfigError, DataError, SourceShrankError
from cfsql.ingest import catalog, single, sources, syncing
from cfsql.storage import metadata, opening, registry
from tests.helpers.loading import read_ratings


@pytest.fixture
def connection(tmp_path):
    with closing(opening.open_store(tmp_path / "shop.duckdb", opening.ConnectOptions())) as connection:
        connection.execute("CREATE TABLE reviews (customer INTEGER, product VARCHAR, stars DOUBLE)")
        connection.execute("INSERT INTO reviews VALUES (1, 'a', 1), (1, 'b', 2), (2, 'a', 3), (3, 'a', 4)")
        yield connection


@pytest.fixture
def sync_source(connection, tmp_path):
    def fetch_and_apply(force=False):
        """Synchronize the only saved source, and return the numbers of rows added, updated and removed."""
        (source,) = sources.list_saved_sources(connection)
        with closing(opening.open_file(None, opening.ConnectOptions())) as temp_connection:
            fetched = syncing.fetch_source(connection if source.in_store else temp_connection, source, tmp_path)
        report = syncing.apply_source(connection, fetched, force=force)
        return report.added, report.updated, report.removed

    return fetch_and_apply


def test_source_is_stored_as_json(connection):
    source = sources.save_source(connection, "ratings", "reviews", scale=(1, 5))
    document = metadata.get_setting(connection, "source_ratings")
    roles = {"user": "customer", "item": "product", "rating": "stars"}
    assert document == {
        "kind": "ratings",
        "path": None,
        "url": None,
        "table": "reviews",
        "query": None,
        "options": {"scale": [1, 5]},
        "item_name": "",
        "columns": [{"roles": roles, "names": ["customer", "product", "stars"]}],
    }
    assert sources.Source.from_json(document) == source


@pytest.mark.parametrize("source", ["reviews", "main.Recent", "select * from reviews -- all\n;"])
def test_changes_of_a_local_table_are_applied(connection, sync_source, source):
    connection.execute("CREATE VIEW recent AS FROM reviews")
    assert sources.save_source(connection, "ratings", source).in_store
    assert [sync_source(), sync_source()] == [(4, 0, 0), (0, 0, 0)]
    connection.execute("DELETE FROM reviews WHERE customer = 3")
    connection.execute("UPDATE reviews SET stars = 5 WHERE customer = 2")
    connection.execute("INSERT INTO reviews VALUES (4, 'c', 1)")
    assert sync_source() == (1, 1, 1)
    assert read_ratings(connection) == [(1, "a", 1), (1, "b", 2), (2, "a", 5), (4, "c", 1)]


def test_direct_changes_are_preserved(connection, sync_source):
    sources.save_source(connection, "ratings", "reviews")
    sync_source()
    single.rate_item(connection, 9, "z", 5)
    single.rate_item(connection, 1, "a", 5)
    single.unrate_item(connection, 3, "a")
    connection.execute("UPDATE cf_ratings SET rating = 0 WHERE item_id = 'b'")
    connection.execute("DELETE FROM reviews WHERE product = 'b' OR customer = 2")
    assert sync_source() == (0, 0, 1)
    assert read_ratings(connection) == [(1, "a", 5), (1, "b", 0), (9, "z", 5)]


def test_saving_again_restores_deleted_rows(connection, sync_source):
    sources.save_source(connection, "ratings", "reviews")
    sync_source()
    connection.execute("DELETE FROM cf_ratings")
    sources.save_source(connection, "ratings", "reviews")
    assert sync_source() == (4, 0, 0)
    sources.save_source(connection, "ratings", None)
    assert (sources.list_saved_sources(connection), len(read_ratings(connection))) == ([], 4)


def test_erased_users_are_not_loaded_again(connection, sync_source):
    sources.save_source(connection, "ratings", "reviews")
    sync_source()
    single.forget_user(connection, 1)
    connection.execute("INSERT INTO reviews VALUES (1, 'c', 1)")
    assert sync_source() == (0, 0, 0)
    assert read_ratings(connection) == [(2, "a", 3), (3, "a", 4)]
    assert not connection.fetch_all("FROM cf_sourced WHERE user_id = '1'")


@pytest.mark.parametrize("remaining_count", [0, 1])
def test_a_shrunken_source_needs_force(connection, sync_source, remaining_count):
    sources.save_source(connection, "ratings", "reviews")
    sync_source()
    connection.execute("DELETE FROM reviews WHERE stars > ?", [remaining_count])
    with pytest.raises(SourceShrankError, match=f"{remaining_count} usable rows where it had 4"):
        sync_source()
    assert len(read_ratings(connection)) == 4
    assert sync_source(force=True) == (0, 0, 4 - remaining_count)


def test_a_bad_row_changes_nothing(connection, sync_source):
    sources.save_source(connection, "ratings", "reviews", scale=(1, 5))
    sync_source()
    connection.execute("UPDATE reviews SET stars = stars + 2")
    with pytest.raises(DataError, match="outside the scale"):
        sync_source()
    assert read_ratings(connection)[0] == (1, "a", 1)


def test_deleting_a_file_of_a_glob_restores_older_rows(connection, sync_source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("user,item,time\n1,1,100\n1,2,100\n")
    (tmp_path / "b.csv").write_text("user,item,time\n1,1,200\n2,2,100\n")
    assert not sources.save_source(connection, "ratings", "*.csv").in_store
    monkeypatch.chdir("/")
    assert sync_source() == (3, 0, 0)
    (tmp_path / "b.csv").unlink()
    assert sync_source() == (0, 1, 1)


def test_changes_of_an_items_source_are_applied(connection, sync_source, tmp_path):
    path = tmp_path / "items.csv"
    path.write_text("id,name,stock\n1,One,5\n2,Two,some\n3,Three,1\n")
    sources.save_source(connection, "items", path)
    assert [sync_source(), sync_source()] == [(3, 0, 0), (0, 0, 0)]
    catalog.load_items(connection, {9: "Nine"})
    path.write_text("id,name,stock\n1,One,5\n2,Two,0\n")
    assert sync_source() == (0, 1, 1)
    assert connection.fetch_all("FROM cf_items ORDER BY 1") == [(1, "One", 5), (2, "Two", 0), (9, "Nine", None)]
    path.write_text("id,name,stock\n")
    with pytest.raises(SourceShrankError):
        sync_source()
    assert sync_source(force=True) == (0, 0, 2)


def test_dropped_column_is_emptied_unless_a_model_reads_it(connection, sync_source, tmp_path):
    path = tmp_path / "items.csv"
    path.write_text("id,stock,price\n1,5,2\n")
    sources.save_source(connection, "items", path)
    sync_source()
    catalog.load_items(connection, [{"id": 1, "margin": 3}])
    registry.save_definition(connection, "m", Model(where="Stock > 0"))
    path.write_text("id,on_hand\n1,0\n")
    with pytest.raises(DataError, match="no longer has the column 'stock', which the model 'm' reads"):
        sync_source()
    path.write_text("id,stock\n1,4\n")
    sync_source()
    assert connection.fetch_all("SELECT stock, price, margin FROM cf_items") == [(4, None, 3)]


def test_an_unchanged_source_writes_nothing(connection, sync_source, tmp_path):
    sources.save_source(connection, "ratings", "reviews")
    sync_source()
    connection.execute("CHECKPOINT")
    size = (tmp_path / "shop.duckdb").stat().st_size
    fetched = syncing.fetch_source(connection, sources.list_saved_sources(connection)[0], tmp_path)
    assert not any(syncing.apply_source(connection, fetched).changed for _ in range(50))
    assert sum(path.stat().st_size for path in tmp_path.glob("shop.duckdb*")) == size


@pytest.mark.parametrize("options", [{"table": "order lines%"}, {"query": "SELECT *, ':x%' FROM [order lines%];"}])
def test_sqlite_table_or_query_is_read(connection, sync_source, tmp_path, options):
    with closing(sqlite3.connect(tmp_path / "shop.sqlite")) as sqlite_connection:
        frame = pd.DataFrame({"user": [1, 2, None], "sku": ["007", 'a,"b', "c"], "rating": [4.5, 1, 1]})
        frame.to_sql("order lines%", sqlite_connection, index=False)
    sources.save_source(connection, "ratings", f"sqlite:///{tmp_path}/shop.sqlite", **options)
    assert sync_source() == (2, 0, 0)
    assert read_ratings(connection) == [(1, "007", 4.5), (2, 'a,"b', 1)]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent", {}, "no table, view or file"),
        ("SELECT * FROM absent", {}, "absent"),
        ("SELECT 1; DROP TABLE reviews", {}, "single SELECT"),
        ("reviews", {"rating": "mark"}, "mark"),
        (pd.DataFrame(), {}, "DataFrame"),
        ("sqlite:///absent.sqlite", {}, "table= or query="),
        ("sqlite:///absent.sqlite", {"table": "t"}, "no database file"),
        ("env:CFSQL_UNSET", {"table": "t"}, "not set"),
    ],
)
def test_unreadable_sources_are_not_saved(connection, source, options, message):
    with pytest.raises((ConfigError, DataError), match=message):
        sources.save_source(connection, "ratings", source, **options)
    assert sources.list_saved_sources(connection) == []


@pytest.mark.parametrize("url", ["nodriver://ann:{}@/shop", "nodriver:///shop?password={}", "a://b:{}@:x", "{}"])
def test_errors_do_not_contain_passwords(connection, monkeypatch, url):
    secret = "-".join(["open", "sesame"])
    monkeypatch.setenv("SHOP_URL", url.format(secret))
    references = ["env:SHOP_URL"]
    if "://" in url:
        references.append(url.format(secret))
    for reference in references:
        with pytest.raises(CfsqlError) as exception_info:
            sources.save_source(connection, "ratings", reference, table="t")
        assert secret not in "".join(traceback.format_exception(exception_info.value))
        assert exception_info.value.__context__ is None
