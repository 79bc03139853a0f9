"""Columns are assigned to roles by name, position or values, and the report names what may be misread."""

import pandas as pd
import pytest

import cfsql
from cfsql.errors import DataError
from tests.helpers.data import make_csv
from tests.helpers.loading import stage_rows
from tests.helpers.stores import read_rows


@pytest.mark.parametrize(
    ("header", "roles"),
    [
        ("userID,placeID,rating,food_rating", "user item rating -"),
        ("User_Id,Place_Id,Place_Ratings", "user item rating"),
        ("Member_number,Date,itemDescription", "user time item"),
        ("user_id:token,item_id:token,rating:float,timestamp:float", "user item rating time"),
        ("SessionId,ItemId,Time", "user item time"),
        ("user_id,cheese_id,stars", "user item rating"),
        ("Name,Email,Created at,Lineitem quantity,Lineitem name,Lineitem sku", "order user time quantity - item"),
        ("timestamp,visitorid,event,itemid,transactionid", "time user event item order"),
        ("user,item,rating,Action,count", "user item rating - -"),
        ("user,artist,plays", "user item quantity"),
    ],
)
def test_common_headers_are_recognized(empty_db, header, roles):
    report = empty_db.load_ratings(make_csv(header, ",".join("1" * len(roles.split()))))
    expected = {role: name for role, name in zip(roles.split(), header.split(","), strict=True) if role != "-"}
    assert report.columns == expected


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("user,item,quantity,price,plays\n1,2,3,4,5\n", {}),
        ("1,2,1700000000\n", {}),
        ("1,2,2024-01-31\n", {}),
        ("user,item,rating\n1,2,3\n", {"rating": False}),
        ("who,what\n1,2\n", {"user": "WHO", "item": "2"}),
        ("user_id,user_name,item,avg_rating\n1,Ann,2,3\n", {}),
    ],
)
def test_other_numbers_are_not_taken_as_ratings(shared_connection, write_file, content, options):
    assert stage_rows(shared_connection, write_file(content), **options) == [(1, 2, None)]


def test_unnamed_columns_are_left_out(empty_db):
    empty_db.load_items(make_csv("id,name,,", "1,Mug,,1", "2,Cup"))
    assert read_rows(empty_db, "FROM cf_items ORDER BY ALL") == [(1, "Mug"), (2, "Cup")]
    with pytest.raises(DataError, match="line 3"):
        empty_db.load_ratings(make_csv("user,item,rating,", "1,1,4,", "1,2,4,5,"))


def test_report_quotes_the_ids_of_a_file_with_no_header(empty_db):
    assert "2 users, such as 'mug', and 3 items, such as 1" in str(
        empty_db.load_ratings(make_csv("mug,1,5", "mug,2,4", "tea,3,4"))
    )


def test_hints_name_only_plausible_columns(empty_db):
    report = empty_db.load_ratings(make_csv("user,item,country,view total,price,mark,year", "1,1,UK,3,2.5,4,2020"))
    assert "If one of ['mark'] is the rating" in str(report)
    names = [f"a_rather_long_column_{number}" for number in range(40)]
    with pytest.raises(DataError, match=r"among \['user', 'a_rather.*'thing'\]"):
        empty_db.load_ratings(make_csv(",".join(["user", *names, "thing"]), ",".join("1" * 42)))


@pytest.mark.parametrize("other", ["Listing ID", "product_id"])
def test_an_empty_column_is_no_candidate(empty_db, other):
    assert empty_db.load_ratings(make_csv(f"Buyer,SKU,{other}", "a,,7", "b,NULL,8")).columns["item"] == other


def test_a_column_that_starts_empty_is_a_candidate(empty_db):
    frame = pd.DataFrame({"order_id": range(3000), "customer": [None] * 2999 + ["a"], "session": "s", "sku": "x"})
    assert empty_db.load_ratings(frame).columns["user"] == "customer"


@pytest.mark.parametrize("column", ["basket_id", "quantity"])
def test_order_lines_get_no_hint_of_a_rating(empty_db, column):
    report = empty_db.load_ratings(make_csv(f"user,item,{column},sales_value,week", "1,2,3,0.5,1"))
    assert "is the rating" not in str(report)
    assert report.unused_columns == ["sales_value", "week"]


@pytest.mark.parametrize(("marker", "others"), [(-1, range(1, 11)), (0, range(1, 11)), (99, range(-10, 11))])
def test_a_rating_that_means_unrated_is_named(empty_db, marker, others):
    ratings = [(index, "x", rating) for index, rating in enumerate([*others, *[marker] * 12])]
    assert f"12 rows have the rating {marker}, which may mean" in str(empty_db.load_ratings(ratings))
    with cfsql.connect() as db:
        assert "unrated" not in str(db.load_ratings(ratings, unrated=marker, scale=(min(others), 10)))
        assert read_rows(db, "SELECT count(*), count(rating) FROM cf_ratings") == [(len(ratings), len(others))]


@pytest.mark.parametrize("values", [(-1, 0, 1), range(-2, 3), range(11)])
def test_the_end_of_a_scale_is_not_named(empty_db, values):
    assert "unrated" not in str(empty_db.load_ratings([(index, "x", value) for index, value in enumerate(values)]))


@pytest.mark.parametrize(("header", "yes", "no"), [("liked", "true", "FALSE"), ("clicked", "1", "0")])
def test_a_column_of_yes_and_no_is_the_rating(empty_db, header, yes, no):
    empty_db.load_ratings(make_csv(f"user,item,{header}", f"a,x,{yes}", f"a,y,{no}"))
    assert read_rows(empty_db, "SELECT item_id, rating FROM cf_ratings ORDER BY 1") == [("x", 1), ("y", 0)]
