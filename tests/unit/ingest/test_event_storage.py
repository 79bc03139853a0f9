"""How loads, sources and `record` store events: guests, retries, overlaps and corrections."""

import math
from datetime import UTC, datetime

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cfsql
from cfsql import ConfigError, DataError, Model
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_csv
from tests.helpers.stores import read_rows

FIELD_VALUES = {
    "user": ["1", "2", "ann", ""],
    "item": ["1", "2", "007"],
    "date": ["2024-01-01", "2024-01-02", "2024-01-03"],
    "order": ["1", "2", "C3"],
    "quantity": ["1", "2", "-1"],
    "event": ["purchase", "view", "refund"],
}
EVENT_ROWS = st.fixed_dictionaries({field: st.sampled_from(values) for field, values in FIELD_VALUES.items()})
OPTIONAL_FIELDS = st.sets(st.sampled_from(["date", "order", "quantity", "event"]))


def assert_same_interactions(actual_db, expected_db):
    for table in ("cf_ratings", "cf_events"):
        assert_frames_close(actual_db.sql(f"FROM {table} ORDER BY ALL"), expected_db.sql(f"FROM {table} ORDER BY ALL"))


def use_cheapest_model(db):
    """Make `top` the model with the cheapest build, for tests that refresh only to read a source."""
    db.define("top", Model.preset("popular"))


@pytest.mark.slow
def test_guest_orders_are_stored_and_count_toward_popularity(empty_db):
    lines = ("Order ID,customer,sku,qty", "1,a,x,1", "2,,g,1", "3,,g,2", "4,,h,-5", ",,x,1")
    report = empty_db.load_ratings(make_csv(*lines))
    assert (report.added, report.guests, report.skipped, report.events) == (1, 3, 1, 4)
    assert "3 in guests' orders" in str(report)
    assert "order = 'Order ID', quantity = 'qty'" in str(report)
    assert not empty_db.load_ratings(make_csv(*lines)).changed
    empty_db.refresh("top")
    assert list(empty_db.recommend("new").item_id) == ["g", "x"]
    assert empty_db.load_ratings(make_csv(*lines), order=False).skipped == 4


@pytest.mark.parametrize("content", ["user,item,rating\n1,1,5\n1,1,4\n2,1,3", "user,item,time\n1,1,5\n1,2,5"])
@pytest.mark.slow
def test_data_without_event_columns_stores_no_events(empty_db, content):
    empty_db.load_ratings(make_csv(content))
    empty_db.load_ratings(make_csv(content))
    empty_db.rate(7, 7)
    empty_db.refresh("top")
    assert empty_db.sql("FROM cf_events").empty
    assert empty_db.sql("FROM duckdb_functions() WHERE macro_definition LIKE '%cf_events%'").empty


def test_record_normalizes_event_name_and_time_zone(empty_db):
    empty_db.record("a", "w", "View", at="2024-01-31T10:30+01:00")
    empty_db.record("a", "x", quantity=-1, order="C1")
    for _ in range(2):
        empty_db.record(None, "q", order=7, at=datetime(2024, 1, 1, tzinfo=UTC))
    assert read_rows(empty_db, "FROM cf_events WHERE happened_at < '2025-01-01' ORDER BY happened_at") == [
        (None, "q", datetime(2024, 1, 1), "purchase", 1, "7"),
        ("a", "w", datetime(2024, 1, 31, 9, 30), "view", 1, None),
    ]


@pytest.mark.parametrize("user", ["ann", None])
def test_retried_record_stores_purchase_once(empty_db, user):
    for _ in range(2):
        empty_db.record(user, "x", order=2)
        empty_db.record(user, "y", "view", order=2)
    assert sorted(empty_db.sql("FROM cf_events").item_id) == ["x", "y", "y"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: db.record(None, 1), "guest"),
        (lambda db: db.record(1, 1, quantity=math.nan), "quantity nan"),
        (lambda db: db.record(1, 1, quantity=10**400), "quantity 1.000e"),
        (lambda db: db.rate(1, 1, -(10**5000)), "rating -1.000e"),
        (lambda db: db.record(1, 1, event=3), "event=3"),
        (lambda db: db.record(1, 1, at="soon"), "at='soon'"),
        (lambda db: db.load_ratings(make_csv("user,item,quantity", "1,1,1", "1,2,some")), "line 3 .*quantity=False"),
        (lambda db: db.load_ratings(make_csv("user,item,qty,quantity", "1,1,1,1")), "quantity="),
        (lambda db: db.load_ratings(make_csv("user;item;qty", "1;1;1,5", "1;2;1.200")), "line 3 .*decimal="),
        (lambda db: db.load_ratings(make_csv("order_id,kunde,sku", "1,k,a")), "kunde.*user=False"),
    ],
)
def test_invalid_input_stores_nothing(empty_db, call, message):
    with pytest.raises((DataError, ConfigError), match=message):
        call(empty_db)
    assert empty_db.sql("FROM cf_ratings").empty
    assert empty_db.sql("FROM cf_events").empty


@pytest.mark.slow
def test_pairs_loaded_before_first_event_are_counted_once(empty_db):
    pairs = ("user,item,date", "a,x,2024-01-02", "a,y,2024-01-02")
    empty_db.load_ratings(make_csv(*pairs))
    empty_db.load_ratings(make_csv("user,item,date,invoice,qty", "a,x,2024-01-01,1,2", "a,x,2024-01-02,2,3"))
    empty_db.load_ratings(make_csv("user,item,date,event", "a,y,2024-01-02,view"))
    assert not empty_db.load_ratings(make_csv(*pairs)).changed
    events = read_rows(empty_db, "SELECT item_id, event, quantity FROM cf_events ORDER BY ALL")
    assert events == [("x", "purchase", 2), ("x", "purchase", 3), ("y", "purchase", 1), ("y", "view", 1)]


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(EVENT_ROWS, min_size=3, max_size=8), OPTIONAL_FIELDS, st.data())
def test_any_split_into_loads_stores_same_rows(rows, optional_fields, data):
    fields = ["user", "item", *sorted(optional_fields)]
    rows = [row for row in rows if row["user"] or "order" in fields]
    header = ",".join(fields)
    lines = [",".join(row[field] for field in fields) for row in rows]
    # Duplicates of a line go to the same files, because they belong to one order at one time.
    file_indices = {line: data.draw(st.sets(st.integers(0, 2), min_size=1)) for line in sorted(set(lines))}
    with cfsql.connect() as single_load, cfsql.connect() as split_loads:
        single_load.load_ratings(make_csv(header, *lines))
        for index in data.draw(st.permutations([0, 1, 2, 0])):
            split_loads.load_ratings(make_csv(header, *(line for line in lines if index in file_indices[line])))
        assert_same_interactions(split_loads, single_load)

        has_repeats = len({(row["user"], row["item"]) for row in rows}) < len(rows)
        has_events = has_repeats or optional_fields - {"date"}
        assert len(single_load.sql("FROM cf_events")) == (len(rows) if has_events else 0)


def test_overlapping_files_of_one_glob_are_deduplicated(empty_db, tmp_path):
    (tmp_path / "a.csv").write_text("user,item,order\n1,1,1\n1,1,1\n1,2,2\n")
    (tmp_path / "b.csv").write_text("order,user,item\n2,1,2\n3,1,2\n")
    empty_db.load_ratings(tmp_path / "*.csv")
    assert list(empty_db.sql("FROM cf_events ORDER BY ALL").order_id) == [1, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("customer", ["ann", ""])
@pytest.mark.parametrize(
    ("first_rows", "second_rows", "expected_quantities", "corrected_count"),
    [
        (["2,2024-01-01"], ["1,2024-01-01"], [1], 1),
        (["2,2024-01-01 15:00"], ["2,2024-01-01"], [2], 1),
        (["2,2024-01-01", "3,2024-01-01"], ["2,2024-01-01", "1,2024-01-01"], [1, 2], 1),
        (["2,2024-01-01"], ["-1,2024-01-01"], [-1, 2], 0),
        (["-1,2024-01-03"], ["-1,2024-01-04"], [-1, -1], 0),
        (["2,2024-01-01"], ["1,2024-06-01"], [1, 2], 0),
    ],
)
def test_reloaded_order_line_is_correction(
    tmp_path, customer, first_rows, second_rows, expected_quantities, corrected_count
):
    for name, rows in (("a.csv", first_rows), ("b.csv", second_rows)):
        lines = ["order_id,customer,sku,quantity,time", *(f"7,{customer},x,{row}" for row in rows)]
        (tmp_path / name).write_text("\n".join(lines))
    with cfsql.connect() as db:
        db.load_ratings(tmp_path / "a.csv")
        assert db.load_ratings(tmp_path / "b.csv").corrected == corrected_count
        assert not db.load_ratings(tmp_path / "b.csv").changed
        assert sorted(db.sql("FROM cf_events").quantity) == expected_quantities
    with cfsql.connect() as db:
        db.load_ratings(tmp_path / "*.csv")
        assert sorted(db.sql("FROM cf_events").quantity) == expected_quantities


@pytest.mark.slow
@settings(max_examples=6)
@given(st.lists(st.lists(EVENT_ROWS, max_size=6), min_size=2, max_size=3), OPTIONAL_FIELDS)
def test_source_stores_same_rows_as_load_of_its_last_state(states, optional_fields):
    fields = ["user", "item", *sorted(optional_fields)]
    fixed_row = {"user": "9", "item": "9", "date": "2024-01-01", "order": "9", "quantity": "1", "event": "purchase"}
    constant_rows = [fixed_row, fixed_row, *states[0][:2]]
    definitions = ", ".join(f'"{field}" VARCHAR' for field in fields)
    placeholders = ", ".join("?" for _ in fields)
    with cfsql.connect() as synced, cfsql.connect() as loaded:
        for db in (synced, loaded):
            db.record("recorded", "recorded", order="recorded", at="2024-01-01")
        use_cheapest_model(synced)
        synced.sql(f"CREATE TABLE sales ({definitions})")
        for index, state in enumerate(states):
            synced.sql("DELETE FROM sales")
            for row in constant_rows + state:
                synced.sql(f"INSERT INTO sales VALUES ({placeholders})", [row[field] for field in fields])
            if index == 0:
                synced.set_source("ratings", "sales")
            synced.refresh("top", force=True)
        loaded.load_ratings(synced.sql("FROM sales"))
        assert_same_interactions(synced, loaded)


@pytest.mark.slow
def test_source_preserves_recorded_events(empty_db, tmp_path):
    path = tmp_path / "orders.csv"
    path.write_text("user,item,order\na,x,1\na,y,1\nb,x,2\nb,y,3\nc,x,4\n")
    use_cheapest_model(empty_db)
    empty_db.set_source("ratings", path)
    empty_db.refresh("top")
    empty_db.record("a", "x", "view", at="2020-01-01")
    empty_db.forget_user("c")
    path.write_text("user,item,order\na,y,1\nb,x,2\nb,y,3\nc,x,4\nb,y,5\n")
    assert "Events: 1 added, 1 removed" in str(empty_db.refresh("top"))
    events = read_rows(empty_db, "SELECT user_id, item_id, order_id FROM cf_events ORDER BY ALL")
    assert events == [("a", "x", None), ("a", "y", 1), ("b", "x", 2), ("b", "y", 3), ("b", "y", 5)]
    assert len(empty_db.sql("FROM cf_ratings")) == 4


def read_online_retail(path):
    rows = pd.read_csv(path, dtype=str)
    columns = {"user_id": rows.CustomerID, "item_id": rows.StockCode, "order_id": rows.InvoiceNo}
    return pd.DataFrame(columns).assign(time=pd.to_datetime(rows.InvoiceDate), quantity=rows.Quantity.astype(float))


def read_ta_feng(path):
    rows = pd.read_csv(path, dtype=str)
    columns = {"user_id": rows.customer_id, "item_id": rows.product_id, "order_id": rows.order_id}
    return pd.DataFrame(columns).assign(time=None, quantity=1.0)


def read_yoochoose(path):
    rows = pd.read_csv(path, sep="\t", dtype=str)
    time = pd.to_datetime(rows.Time.astype(float), unit="s").dt.round("ms")
    return pd.DataFrame({"user_id": rows.SessionId, "item_id": rows.ItemId}).assign(
        order_id=None, time=time, quantity=1.0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_name", "read_events"),
    [
        ("online-retail/orders.csv.gz", read_online_retail),
        ("ta-feng/orders.csv.gz", read_ta_feng),
        ("yoochoose/clicks.tsv.gz", read_yoochoose),
    ],
)
def test_public_event_logs_are_stored_completely(empty_db, data, file_name, read_events):
    events = read_events(data / file_name).fillna({"user_id": ""}).astype({"time": "datetime64[us]"})
    expected = events.groupby(["user_id", "item_id"], as_index=False).agg(
        order_count=("order_id", "nunique"),
        net_quantity=("quantity", "sum"),
        first_time=("time", "min"),
        last_time=("time", "max"),
    )
    report = empty_db.load_ratings(data / file_name)
    assert report.added + report.repeats + report.guests == report.events == len(events)
    assert not empty_db.load_ratings(data / file_name).changed
    actual = empty_db.sql("""
        SELECT coalesce(user_id::VARCHAR, '') AS user_id, item_id::VARCHAR AS item_id,
            count(DISTINCT order_id) AS order_count, sum(quantity) AS net_quantity,
            min(happened_at) AS first_time, max(happened_at) AS last_time
        FROM cf_events GROUP BY ALL ORDER BY ALL
    """)
    assert_frames_close(actual, expected)
