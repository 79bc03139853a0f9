"""A catalogue load infers column types and merges rows by id."""

import io
from datetime import date, datetime

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from cfsql.errors import QueryError
from cfsql.ingest import catalog
from cfsql.schema import CATALOG
from tests.helpers.data import make_csv
from tests.helpers.loading import count_outcomes, load_item_text, load_rating_text, read_items
from tests.helpers.stores import build_database, read_rows, rebuild_model


def test_column_types_are_inferred(connection):
    load_rating_text(connection, "1,7\n1,8\n")
    report = load_item_text(
        connection,
        "SKU;Name;stock;price;in_stock;code;added;views\n"
        "7;1984;3;1.250,50;yes;007;2024-01-31;1.200\n"
        "B1;2001;n/a;9,99;no;12;;5\n",
    )
    assert read_items(connection) == [
        ("7", "1984", 3, 1250.5, True, "007", date(2024, 1, 31), "1.200"),
        ("B1", "2001", None, 9.99, False, "12", None, "5"),
    ]
    assert list(connection.get_column_types(CATALOG))[:3] == ["item_id", "title", "stock"]
    assert (report.matched_items, report.rated_items) == (1, 2)
    assert "'views' stays text" in str(report)
    load_item_text(connection, "sku;views\n7;1.200\nB1;5\n", decimal=",")
    assert connection.fetch_all("SELECT views FROM cf_items ORDER BY item_id") == [(1200,), (5,)]


def test_later_load_updates_rows_and_widens_columns(connection):
    load_item_text(connection, "1|One|3\n2|Two|4\n")
    assert count_outcomes(load_item_text(connection, "1|One|3\n2|Two|4\n")) == (0, 0, 2, 0, 0)
    report = catalog.load_items(connection, pd.DataFrame({"id": ["2", "x"], "COLUMN3": [0.5, 1], "tags": [["a"], []]}))
    assert count_outcomes(report) == (1, 1, 0, 0, 0)
    assert read_items(connection) == [("1", "One", 3, None), ("2", "Two", 0.5, ["a"]), ("x", None, 1, [])]
    with pytest.raises(QueryError, match="Constraint"):
        connection.execute("INSERT INTO cf_items (item_id) VALUES ('x')")


def test_order_lines_give_the_most_frequent_title(connection):
    report = load_item_text(
        connection, "StockCode,Description,price\n1,Mug,2\n1,Mug,3\n1,damaged,\n1,,\n1,,\n1,,\n", keep_columns="price"
    )
    assert (read_items(connection), report.repeats) == ([(1, "Mug", 3)], 5)


def test_special_and_colliding_column_names_are_stored(connection):
    load_item_text(connection, 'id,"a""; DROP TABLE cf_ratings; --",%s {} :x,Size,size,,rowid\n1,a,b,c,d,e,g\n')
    names = ["item_id", 'a"; DROP TABLE cf_ratings; --', "%s {} :x", "Size", "size_5", "rowid_7"]
    assert list(connection.get_column_types(CATALOG)) == names
    assert read_items(connection) == [(1, *"abcdg")]


def test_shopify_export_loads_as_ratings_and_as_items(empty_db):
    content = (
        "Name,Email,Created at,Lineitem quantity,Lineitem name,Lineitem sku",
        "#1001,a@example.com,2024-01-31 09:30:00 -0500,2,Mug,M1",
        "#1002,b@example.com,2024-02-01 09:30:00 -0500,1,Tea,T1",
    )
    empty_db.load_ratings(make_csv(*content))
    empty_db.load_items(make_csv(*content))
    assert read_rows(empty_db, "FROM cf_items ORDER BY ALL") == [("M1", "Mug"), ("T1", "Tea")]


def test_item_column_of_the_ratings_is_the_catalogue_id(run, tmp_path):
    (tmp_path / "r.csv").write_text("userID,spot,rating,visits\n1,7,2,1\n")
    (tmp_path / "p.csv").write_text("isbn,spot,name\n123,7,Cafe\n")
    assert "1 of 1 rated items" in run("load s.duckdb r.csv --items p.csv --item spot")
    with cfsql.connect(tmp_path / "s.duckdb") as db:
        db.set_source("items", tmp_path / "p.csv")
        db.define("m", Model.preset("popular"))
        db.refresh("m")
        assert read_rows(db, "FROM cf_items") == [(7, "Cafe", 123)]


@pytest.mark.slow
def test_dates_are_parsed_as_in_ratings(empty_db):
    lines = (
        "id,added,seen,either,version",
        "1,31/01/2024,Jan 5 2024 2:30 PM,01/02/2024,1.2.10",
        "2,1/2/2024,,,1.3.12",
    )
    assert "'either' stays text" in str(empty_db.load_items(make_csv(*lines)))
    assert read_rows(empty_db, "SELECT item_id, version FROM cf_items WHERE added > DATE '2024-01-31'") == [
        (2, "1.3.12")
    ]
    query = "SELECT seen, either FROM cf_items WHERE item_id = 1"
    assert read_rows(empty_db, query) == [(datetime(2024, 1, 5, 14, 30), "01/02/2024")]
    empty_db.load_items(make_csv(*lines), day_first=True)
    assert read_rows(empty_db, query) == [(datetime(2024, 1, 5, 14, 30), datetime(2024, 2, 1))]


@pytest.mark.parametrize("padding", [0, 50])
def test_conflicting_catalogue_rows_are_named(empty_db, padding):
    others = [f"1,item{index},true" for index in range(padding)]
    notes = " ".join(empty_db.load_items(make_csv("store,sku,in_stock", *others, "1,b,true", "2,b,false")).notes)
    assert "'in_stock'" in notes
    assert "conflict" in notes
    assert ("in_stock" in empty_db.sql("FROM cf_items")) == bool(padding)


def test_the_last_file_of_a_catalogue_glob_wins(empty_db, tmp_path):
    for day, stock in enumerate([5, 0]):
        (tmp_path / f"{day}.csv").write_text(f"sku,stock\na,{stock}\nb,1\n")
    assert empty_db.load_items(tmp_path / "*.csv").notes == []
    assert read_rows(empty_db, "FROM cf_items") == [("a", 0), ("b", 1)]


@pytest.mark.parametrize("word", ["Total", "Grand total:", "SUM"])
def test_a_totals_row_is_no_item(empty_db, word):
    report = empty_db.load_items(make_csv("id,stock", "1,2", "2,3", f"{word},5", ","))
    assert read_rows(empty_db, "FROM cf_items") == [(1, 2), (2, 3)]
    assert "Skipped 1: a totals row.\n  line 4" in str(report)


CATEGORIES = {"x": [], "p": ["toy", "gift"], "q": ["gift"], "r": ["book"], "s": ["book", "toy"], "t": None}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["frame", "json", "csv"])
def test_list_columns_work_in_filters_and_caps(form):
    frame = pd.DataFrame({"item_id": list(CATEGORIES), "categories": list(CATEGORIES.values())})
    items = {
        "frame": frame,
        "json": io.StringIO(frame.to_json(orient="records")),
        "csv": io.StringIO(frame.to_csv(index=False)),
    }
    db = build_database(
        "a: x; b: x p q r s t; c: x p q r s; d: x p q r; e: x p q; f: x p", "also_bought", items=items[form]
    )

    def recommend_ids(**options):
        single_result = db.recommend("a", model="m", **options)
        assert list(single_result.item_id) == list(db.recommend(["a"], model="m", **options).item_id)
        return "".join(single_result.item_id)

    assert recommend_ids() == "pqrst"
    assert recommend_ids(where={"categories": "toy"}) == "ps"
    assert recommend_ids(where={"categories": ["book", None]}) == "rst"
    assert recommend_ids(max_per={"categories": 1}) == "prt"
    assert recommend_ids(max_per={"categories": 1}, exclude=["p"]) == "qrt"
    assert recommend_ids(max_per={"categories": 2}) == "pqrst"
    rebuild_model(db, Model.preset("also_bought", max_per={"categories": 1}, store=5), "kernel")
    assert recommend_ids() == "".join(db.sql("FROM cf_m_recommend('a')").item_id) == "prt"
