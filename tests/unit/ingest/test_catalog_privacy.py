"""A catalogue that is made from order lines has only the columns that describe the item."""

import tarfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cfsql
from cfsql import Model
from tests.helpers.data import make_csv
from tests.helpers.paths import ROOT
from tests.helpers.stores import read_rows


def get_catalog_columns(db):
    return list(db.sql("FROM cf_items").columns)


def test_columns_filled_on_one_line_are_left_out(empty_db):
    lines = [
        "order_id,customer,sku,title,category,Phone,Notes",
        "1,ann,mug,Mug,cups,,",
        "1,ann,tea,Tea,drinks,,",
        "2,bob,mug,Mug,cups,,",
        "3,cy,vase,Vase,home,555-0100,12 Elm St",
    ]
    report = empty_db.load_items(make_csv(*lines))
    assert get_catalog_columns(empty_db) == ["item_id", "title", "category"]
    assert "['order_id', 'customer', 'Phone', 'Notes'] were left out" in str(report)
    empty_db.load_items(make_csv(*lines), keep_columns=["notes"])
    assert read_rows(empty_db, "SELECT Notes FROM cf_items WHERE Notes IS NOT NULL") == [("12 Elm St",)]


@pytest.mark.slow
@pytest.mark.parametrize("second_item", ["mug", "tea"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_columns_with_unknown_names_are_left_out(empty_db, tmp_path, second_item, is_saved):
    path = tmp_path / "lines.csv"
    path.write_text(
        f"kunde,sku,title,adresse\nann,mug,Mug,1 Elm St\nbob,{second_item},{second_item.title()},2 Oak St\n"
    )
    if is_saved:
        empty_db.set_source("ratings", path, user="kunde")
        empty_db.set_source("items", path)
        empty_db.define("m", Model.preset("popular"))
        empty_db.refresh("m")
    else:
        empty_db.load_ratings(path, user="kunde")
        empty_db.load_items(path)
    assert get_catalog_columns(empty_db) == ["item_id", "title"]


def test_one_customer_cannot_confirm_a_column(empty_db):
    lines = ["order_id,customer,sku,phone", "1,ann,mug,555-0100", "2,ann,mug,555-0100", "3,bob,tea,555-0199"]
    empty_db.load_items(make_csv(*lines))
    assert get_catalog_columns(empty_db) == ["item_id"]


def test_a_column_that_follows_the_customer_is_left_out(empty_db):
    lines = ["order_id,customer,sku,city", "1,ann,mug,Bonn", "1,ann,cup,Bonn", "2,bob,mug,Bonn", "3,cy,tea,Hove"]
    empty_db.load_items(make_csv(*lines))
    assert get_catalog_columns(empty_db) == ["item_id"]


@pytest.mark.parametrize("second_item", ["mug", "tea"])
def test_a_customers_name_is_not_the_title(empty_db, second_item):
    empty_db.load_items(make_csv("order_id,email,name,sku", "1,a@x.org,Ann Lee,mug", f"2,b@x.org,Bo Day,{second_item}"))
    assert get_catalog_columns(empty_db) == ["item_id"]


def test_a_catalogue_with_a_row_for_each_variant_keeps_its_first_rows(empty_db):
    lines = [line for n in range(6) for line in (f"p{n},Shirt {n},Acme{n % 2},S", f"p{n},,,M")]
    empty_db.load_items(make_csv("id,title,vendor,size", *lines))
    assert read_rows(empty_db, "FROM cf_items LIMIT 1") == [("p0", "Shirt 0", "Acme0")]


def test_order_lines_that_were_loaded_as_items_first_are_named(empty_db):
    lines = ["asiakas,sku", "ann,mug", "bob,tea"]
    empty_db.load_items(make_csv(*lines))
    assert "column 'asiakas' holds customers" in str(empty_db.load_ratings(make_csv(*lines), user="asiakas"))


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([0.01, 0.3, 1]), st.booleans())
def test_no_personal_column_enters_whatever_its_name(seed, filled_share, has_known_names):
    random = np.random.default_rng(seed)
    customers = random.integers(0, 40, 300)
    items = random.zipf(1.4, 300) % 60
    is_filled = random.random(300) < filled_share
    frame = pd.DataFrame(
        {
            "customer" if has_known_names else "c0": customers,
            "sku": items,
            "c1": [f"aisle {item % 7}" for item in items],
            "c2": np.where(is_filled, [f"555-{customer:04}" for customer in customers], None),
            "c3": np.where(is_filled, [f"note {index}" for index in range(300)], None),
            "c4": np.where(customers == 0, "Malta", "UK"),
        }
    )
    with cfsql.connect() as db:
        db.load_items(frame)
        assert get_catalog_columns(db) == ["item_id", "c1"]


@pytest.mark.slow
def test_the_upgrade_step_removes_a_leaked_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOP_URL", "sqlite:///text.sqlite")
    with tarfile.open(ROOT / "tests" / "released" / "0003" / "text.tar.xz") as archive:
        archive.extractall(filter="data")
    with cfsql.connect("text.duckdb") as db:
        assert "phone" in db.recommend("u3")
        lines = db.sql("SELECT *, CASE WHEN order_id = 1 THEN '555-0100' END AS phone FROM order_lines")
        assert "cf_items has ['phone'] from an earlier load" in str(db.load_items(lines))
        db.sql("ALTER TABLE cf_items DROP COLUMN phone")
    cfsql.refresh("text.duckdb", publish="live.duckdb")
    with cfsql.connect("live.duckdb", read_only=True) as db:
        assert "phone" not in db.recommend("u3")
    assert b"555-0100" not in (tmp_path / "live.duckdb").read_bytes()


def test_one_buyers_text_in_a_column_of_the_items_is_left_out(empty_db):
    lines = [f"{item}{buyer},{buyer},i{item},Item {item},Colour {item}" for item in range(20) for buyer in range(3)]
    lines += [f"9{buyer},{buyer},tag,Tag for Rex {buyer},Engrave 555-010{buyer}" for buyer in range(3)]
    lines += ["100,0,pen,Pen,Engrave 555-0199", "101,1,cup,Cup,Colour 3"]
    empty_db.load_items(make_csv("order_id,customer_id,sku,title,variation", *lines))
    query = "SELECT item_id, title, variation FROM cf_items WHERE item_id IN ('i1', 'tag', 'pen', 'cup') ORDER BY 1"
    assert empty_db.sql(query).fillna("").to_numpy().tolist() == [
        ["cup", "Cup", "Colour 3"],
        ["i1", "Item 1", "Colour 1"],
        ["pen", "Pen", ""],
        ["tag", "", ""],
    ]


@pytest.mark.parametrize(
    "header",
    [
        "increment_id,mail,telephone,sku,name,qty_ordered",
        "Nr,Kundennummer,Telefon,Artikelnummer,Name,Stück",
        "N° commande,Client,Téléphone,SKU,Name,Prix",
    ],
)
def test_order_lines_with_no_repeated_item_are_no_catalogue(empty_db, header):
    lines = [f"{number},c{number},555-010{number},i{number},Ann {number},1" for number in range(3)]
    report = empty_db.load_items(make_csv(header, *lines))
    assert list(empty_db.sql("FROM cf_items")) == ["item_id"]
    assert "title" not in report.columns
    assert "name it with title=" in str(report)
