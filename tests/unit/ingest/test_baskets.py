"""Rows that each list a basket of items are detected, and load as orders with baskets=True."""

import pytest

from cfsql.errors import DataError
from tests.helpers.data import make_csv
from tests.helpers.loading import BASKETS_QUERY, PAIRS_QUERY
from tests.helpers.stores import read_rows


@pytest.mark.slow
@pytest.mark.parametrize(
    "lines",
    [
        ["oat milk,rye bread,tea", "tea,jam", "tea,jam", "oat milk"],
        ["oat milk;rye bread;tea", "tea;jam;", "tea;jam;", "oat milk;;"],
        ["Item 1,Item 2,Item 3", "oat milk,rye bread,tea", "tea,jam,", "tea,jam,", "oat milk,,"],
        ["order_id,items", '1,"oat milk, rye bread, tea"', '2,"tea,jam"', "3,tea|jam", "4,oat milk"],
    ],
)
def test_baskets_load_with_the_option_that_the_error_names(empty_db, lines):
    with pytest.raises(DataError, match="baskets=True"):
        empty_db.load_ratings(make_csv(*lines))
    assert empty_db.load_ratings(make_csv(*lines), baskets=True).skipped == 0
    assert not empty_db.load_ratings(make_csv(*lines), baskets=True).changed
    assert read_rows(empty_db, BASKETS_QUERY) == [
        ("jam+tea",),
        ("jam+tea",),
        ("oat milk",),
        ("oat milk+rye bread+tea",),
    ]


@pytest.mark.parametrize("lines", [["oat milk,rye bread,tea"], ["1 2 3 4", "2 3", "1 4 9", "5"]])
def test_other_files_of_baskets_are_refused(empty_db, lines):
    with pytest.raises(DataError, match="baskets=True"):
        empty_db.load_ratings(make_csv(*lines), skip_bad_rows=True)


def test_baskets_load_from_python_lists(empty_db):
    empty_db.load_ratings([["a, large", "b"], ["b"]], baskets=True)
    assert read_rows(empty_db, BASKETS_QUERY) == [("a, large+b",), ("b",)]


def test_records_are_refused_as_baskets(empty_db):
    lines = ["Nr;Wer;Telefon;Was", "1;Ann Lee;555-0100;A", "2;Bob Ray;555-0101;B", "3;Bob Ray;555-0101;C"]
    with pytest.raises(DataError) as refusal:
        empty_db.load_ratings(make_csv(*lines), header=True)
    assert "baskets" not in str(refusal.value)
    with pytest.raises(DataError, match="are not baskets"):
        empty_db.load_ratings(make_csv(*lines), baskets=True)


def test_first_cell_of_a_basket_may_be_its_user(empty_db):
    lines = ["ann@example.com,mug,tea", "bob@example.com,tea", "cy@example.com,jam,tea,mug"]
    with pytest.raises(DataError, match="Give user=1"):
        empty_db.load_ratings(make_csv(*lines), baskets=True)
    empty_db.load_ratings(make_csv(*lines), baskets=True, user=1)
    assert read_rows(empty_db, BASKETS_QUERY) == [("jam+mug+tea",), ("mug+tea",), ("tea",)]
    assert ("bob@example.com", "tea") in read_rows(empty_db, PAIRS_QUERY)


def test_baskets_with_only_a_user_are_refused(empty_db):
    with pytest.raises(DataError, match="no column left for the items"):
        empty_db.load_ratings(make_csv("ann@example.com", "bob@example.com"), baskets=True, user=1)


def test_quantity_prefix_is_parsed(empty_db):
    empty_db.load_ratings(make_csv("customer,items", 'a,"2 x Mug, 1 x Tea"', "b,3 x Mug"), baskets=True)
    query = "SELECT item_id, quantity FROM cf_events ORDER BY ALL"
    assert read_rows(empty_db, query) == [("Mug", 2), ("Mug", 3), ("Tea", 1)]
