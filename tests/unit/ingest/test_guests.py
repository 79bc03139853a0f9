"""Lines with no user, or with an id that all guests share, are guests' orders."""

import pytest

import cfsql
from cfsql.ingest import sources
from cfsql.storage import metadata
from tests.helpers.data import make_csv
from tests.helpers.loading import PAIRS_QUERY, sync_sources
from tests.helpers.stores import read_rows


@pytest.mark.parametrize("marker", ["NULL", "null", r"\N", " NULL ", "None", "nan"])
def test_a_null_marker_is_a_missing_id(empty_db, marker):
    lines = [f"1,{marker},x", f"2,{marker},y", "3,NA,x", f"{marker},NA,y", f"4,NA,{marker}"]
    report = empty_db.load_ratings(make_csv("order_id,customer,sku", *lines))
    assert (report.guests, report.skipped) == (2, 1)
    assert read_rows(empty_db, PAIRS_QUERY) == [("NA", "x"), ("NA", "y")]
    assert empty_db.sql("FROM cf_events").order_id.dtype.kind == "i"


@pytest.mark.parametrize(
    ("guest_id", "order_count", "options", "guest_count"),
    [("0", 3, {}, 3), ("Guest", 3, {}, 3), ("0", 2, {}, 0), ("0", 3, {"guest": False}, 0), ("99", 1, {"guest": 99}, 1)],
)
def test_shared_guest_id_is_detected_or_named(empty_db, guest_id, order_count, options, guest_count):
    lines = [f"{order},{guest_id},i{order}" for order in range(order_count)]
    report = empty_db.load_ratings(make_csv("order_id,customer_id,sku", *lines, "9,5,i0"), **options)
    assert report.guests == guest_count
    assert ("guest=False" in str(report)) == (guest_count == 3)


@pytest.mark.slow
@pytest.mark.parametrize("order_count", [3, 1200])
def test_orders_with_no_customers_train_the_item_models(tmp_path, order_count):
    baskets = [("x", "p"), ("x", "p"), ("q", "r")]
    lines = [f"{n},{item},2024-01-{n % 28 + 1:02}" for n in range(order_count) for item in baskets[n % 3]]
    with cfsql.connect(tmp_path / "s.duckdb") as db:
        assert db.load_ratings(make_csv("order_id,item,date", *lines)).guests == 2 * order_count
    cfsql.refresh(tmp_path / "s.duckdb", publish=tmp_path / "live.duckdb")
    with cfsql.connect(tmp_path / "live.duckdb", read_only=True) as db:
        assert set(db.models()) == {"top", "together", "trending"}
        for model in ("together", "top"):
            assert db.recommend_for(["q"], model=model).item_id[0] == "r"
            assert list(db.similar_items("x", model=model).neighbor_id) == ["p"]
        assert db.recommend().empty
        assert db.status().problems(60) == []


def write_orders(path, order_counts):
    """Write `order_counts[user]` orders of one distinct item each for every user."""
    lines = [f"{user}x{index},{user},i{index}" for user, count in order_counts.items() for index in range(count)]
    path.write_text("\n".join(["order_id,customer_id,sku", *lines]))
    return path


def test_detected_guest_id_is_saved_with_the_source(connection, tmp_path):
    path = write_orders(tmp_path / "orders.csv", {0: 3, 5: 1})
    sources.save_source(connection, "ratings", path)
    sync_sources(connection, tmp_path)
    write_orders(path, {0: 3, 5: 2})  # too few orders for 0 to be detected again
    (report,) = sync_sources(connection, tmp_path)
    assert report.guests == 3
    assert "guest=False" in str(report)
    assert connection.fetch_all("SELECT DISTINCT user_id FROM cf_ratings") == [(5,)]


def test_customer_of_a_saved_source_does_not_become_a_guest(connection, tmp_path):
    path = write_orders(tmp_path / "orders.csv", {0: 2, 5: 1})
    sources.save_source(connection, "ratings", path)
    sync_sources(connection, tmp_path)
    write_orders(path, {0: 3, 5: 1})
    (report,) = sync_sources(connection, tmp_path)
    assert (report.guests, report.removed) == (0, 0)
    assert "save the source with guest='0'" in str(report)


def test_guest_id_of_one_file_applies_to_the_whole_glob(connection, tmp_path):
    write_orders(tmp_path / "a.csv", {0: 1, 5: 1})
    write_orders(tmp_path / "b.csv", {0: 3, 6: 1})
    sources.save_source(connection, "ratings", tmp_path / "*.csv")
    sync_sources(connection, tmp_path)
    assert connection.fetch_all("SELECT DISTINCT user_id FROM cf_ratings ORDER BY 1") == [(5,), (6,)]


def test_source_saved_without_a_guest_id_still_detects_it(connection, tmp_path):
    path = write_orders(tmp_path / "orders.csv", {0: 3, 5: 1})
    document = sources.save_source(connection, "ratings", path).to_json()
    (saved_columns,) = document["columns"]
    del saved_columns["guest"]
    metadata.set_setting(connection, "source_ratings", document)
    (report,) = sync_sources(connection, tmp_path)
    assert (report.guests, report.added) == (3, 1)
