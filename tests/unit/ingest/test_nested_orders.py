"""Orders with nested lines or with order-level fields give one row for each item."""

import io
import json

import pandas as pd
import pytest

from tests.helpers.data import make_csv
from tests.helpers.loading import BASKETS_QUERY, PAIRS_QUERY
from tests.helpers.stores import read_rows

ORDERS = [
    {
        "id": 1,
        "customer": {"id": "a", "phone": "555"},
        "tags": ["gift"],
        "items": [{"sku": "x", "quantity": 2}, {"sku": "y"}],
    },
    {"id": 2, "customer": {"id": "b"}, "tags": [], "items": [{"sku": "x", "quantity": 1}]},
    {"id": 3, "customer": {"id": "b"}, "tags": [], "items": []},
]


def make_nested_source(form, output_directory):
    frame = pd.DataFrame(ORDERS)
    if form == "list":
        return ORDERS
    if form == "frame":
        return frame
    if form == "parquet":
        frame.to_parquet(output_directory / "orders.parquet")
        return output_directory / "orders.parquet"
    texts = {
        "csv": frame.map(json.dumps).to_csv(index=False),
        "json": json.dumps(ORDERS),
        "wrapped": json.dumps({"orders": ORDERS}),
        "lines": "\n".join(map(json.dumps, ORDERS)),
    }
    return io.StringIO(texts[form])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["json", "wrapped", "lines", "csv", "parquet", "frame", "list"])
def test_nested_orders_give_a_line_for_each_element(empty_db, tmp_path, form):
    report = empty_db.load_ratings(make_nested_source(form, tmp_path))
    lines = read_rows(empty_db, "SELECT order_id, user_id, item_id, quantity FROM cf_events ORDER BY ALL")
    assert lines == [(1, "a", "x", 2), (1, "a", "y", 1), (2, "b", "x", 1)]
    assert [(skip.reason, skip.rows) for skip in report.skips] == [("no item", 1)]
    assert ("4 of" if form == "csv" else "3 of") in report.skips[0].examples[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "document",
    [
        {"customer": "a", "items": ["x", "y"]},
        [{"user": "a", "item": ["x", "y"]}],
        [{"user": "a", "positionen": [{"product": {"id": "x"}}, {"product": {"id": "y"}}]}],
        [{"user": "a", "line_items": [{"id": "x", "name": "Mug"}, {"id": "y", "name": "Tea"}]}],
    ],
)
def test_nested_order_is_stored_once_when_loaded_twice(empty_db, document):
    for _ in range(2):
        empty_db.load_ratings(io.StringIO(json.dumps(document)))
    assert read_rows(empty_db, PAIRS_QUERY) == [("a", "x"), ("a", "y")]
    assert read_rows(empty_db, BASKETS_QUERY) == [("x+y",)]


def test_a_title_in_brackets_is_no_list(empty_db):
    empty_db.load_ratings(make_csv("user,film", "a,[REC]", "b,[REC] 2"))
    assert read_rows(empty_db, PAIRS_QUERY) == [("a", "[REC]"), ("b", "[REC] 2")]


def test_nested_orders_load_as_a_catalogue(empty_db):
    orders = [{"id": n, "email": f"{n}@x.org", "items": [{"sku": "x", "name": "Mug"}]} for n in (1, 2)]
    empty_db.load_items(io.StringIO(json.dumps(orders)))
    assert read_rows(empty_db, "FROM cf_items") == [("x", "Mug")]


def test_order_id_is_read_from_a_nested_object(empty_db):
    common = {"user_id": None, "ecommerce": {"transaction_id": "T2"}, "items": [{"item_id": "z"}]}
    empty_db.load_ratings([common | {"event_name": "purchase"}, common | {"event_name": "refund"}])
    query = "SELECT event, order_id FROM cf_events ORDER BY 1"
    assert read_rows(empty_db, query) == [("purchase", "T2"), ("refund", "T2")]


def test_a_condition_on_a_first_line_covers_its_order(empty_db):
    lines = ["1,a,2024-01-02,x", "1,,,y", "2,b,,z", "2,,,x"]
    source = make_csv("order_id,customer,cancelled_at,sku", *lines)
    empty_db.load_ratings(source, where="cancelled_at IS NULL AND sku <> 'z'")
    assert read_rows(empty_db, PAIRS_QUERY) == [("b", "x")]
