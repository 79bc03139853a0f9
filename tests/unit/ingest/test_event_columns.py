"""Detection and meaning of event and status columns."""

import pytest

from cfsql import DataError
from tests.helpers.data import make_csv
from tests.helpers.event_logs import parse_events
from tests.helpers.internals import read_item_strengths, read_order_items


@pytest.mark.parametrize("header", ["feedback_type", "type", "was"])
def test_event_column_is_detected_by_name_or_values(empty_db, header):
    report = empty_db.load_ratings(make_csv(f"user,item,{header}", "a,x,like", "b,y,dislike"))
    assert report.columns["event"] == header


@pytest.mark.parametrize("values", [("sale", "regular"), ("click", "view")])
def test_attribute_of_order_lines_is_not_event_column(empty_db, values):
    report = empty_db.load_ratings(make_csv("order_id,user,item,via", *(f"1,a,{value},{value}" for value in values)))
    assert report.unused_columns == ["via"]


def test_unknown_event_names_are_reported(empty_db):
    report = empty_db.load_ratings(parse_events("a: x Share, y share, z scan, x view"))
    assert "weakest: 'share' (2), 'scan' (1)." in str(report)


@pytest.mark.parametrize("header", ["status", "Order Status", "state", "zustand"])
@pytest.mark.parametrize("customer", ["b", ""], ids=["customer", "guest"])
@pytest.mark.slow
def test_cancelled_and_failed_orders_are_not_sales(empty_db, header, customer):
    rows = []
    for order, item, status in [(1, "p", "completed"), (2, "q", "Cancelled"), (3, "q", "wc-failed")]:
        rows += [f"{order},{customer},x,{status}", f"{order},{customer},{item},{status}"]
    report = empty_db.load_ratings(make_csv(f"order_id,customer,sku,{header}", *rows))
    assert report.columns["status"] == header
    assert report.no_sales == 4
    assert "4 lines are no sales, by their status: 'cancelled' (2), 'wc-failed' (2)." in str(report)
    assert read_order_items(empty_db) == ["px"]
    assert read_item_strengths(empty_db) == {"x": 1, "p": 1}


def test_every_status_column_applies_and_unknown_statuses_are_reported(empty_db):
    rows = ["1,a,x,shipped,paid,TX", "2,a,y,shipped,refunded,TX", "3,a,z,cancelled,paid,TX", "4,a,w,lost,paid,TX"]
    report = empty_db.load_ratings(make_csv("order_id,customer,sku,order_status,payment_status,state", *rows))
    assert read_item_strengths(empty_db) == {"x": 1, "w": 1}
    assert report.unused_columns == ["state"]
    assert "count as sales: ['lost']" in str(report)


@pytest.mark.slow
def test_status_on_first_line_of_each_order_applies_to_all_lines(empty_db):
    header = "Name,Email,Financial Status,Lineitem quantity,Lineitem sku"
    rows = ["#1,a@x.org,paid,1,x", "#1,,,1,p", "#2,b@x.org,voided,1,x", "#2,,,1,q"]
    report = empty_db.load_ratings(make_csv(header, *rows))
    assert report.guests == 0
    assert report.no_sales == 2
    assert read_order_items(empty_db) == ["px"]


@pytest.mark.slow
def test_status_on_single_line_applies_to_that_line(empty_db):
    rows = ["1,a,x,cancelled", "1,a,p,", "2,b,x,", "2,b,q,", "3,c,q,"]
    empty_db.load_ratings(make_csv("order_id,customer,sku,status", *rows))
    assert read_order_items(empty_db) == ["p", "q", "qx"]


def test_returned_loans_are_rejected_as_ambiguous(empty_db):
    lines = ["member,book,status", *(f"{index},b{index},Returned" for index in range(6))]
    with pytest.raises(DataError, match="loans, give status=False"):
        empty_db.load_ratings(make_csv(*lines))
    assert empty_db.load_ratings(make_csv(*lines), status=False).no_sales == 0


@pytest.mark.slow
def test_changed_status_is_correction(empty_db):
    header = "order_id,customer,sku,status"
    empty_db.load_ratings(make_csv(header, "1,a,x,pending", "2,a,y,failed"))
    report = empty_db.load_ratings(make_csv(header, "1,a,x,cancelled", "2,a,y,paid"))
    assert "Events: 2 added, 2 corrected." in str(report)
    assert read_item_strengths(empty_db) == {"y": 1}


@pytest.mark.slow
def test_german_headers_and_statuses_are_recognized(empty_db):
    rows = ["1;7;x;1;Versendet", "2;7;y;1;Erstattet", "3;7;z;1;Fehlgeschlagen", "4;7;w;1;", "5;7;w;-1;"]
    empty_db.load_ratings(make_csv("Bestellnummer;Kundennummer;Artikelnummer;Menge;Status", *rows))
    assert read_item_strengths(empty_db) == {"x": 1}
