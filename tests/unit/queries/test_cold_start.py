"""New items, which are in the catalog and have no interactions."""

import math

import numpy as np
import pandas as pd
import pytest

from cfsql import Model
from tests.helpers.data import make_csv, parse_ratings
from tests.helpers.stores import build_database, get_rows

PURCHASES = "a: x; b: x p q r; c: x p q; d: x p; e: q"
TITLES = {"x": "red mug", "p": "blue mug", "q": "green tin", "r": "red tin", "new": "red mug, tall", "odd": "kazoo"}
DOCUMENT_COUNTS = {"red": 3, "mug": 3, "tall": 1, "blue": 1, "tin": 2}


def compute_cosine_with_new_item(terms):
    def sum_squared_idf(term_set):
        return sum((math.log((1 + len(TITLES)) / DOCUMENT_COUNTS[term]) + 1) ** 2 for term in term_set)

    new_terms = {"red", "mug", "tall"}
    return sum_squared_idf(terms & new_terms) / math.sqrt(sum_squared_idf(terms) * sum_squared_idf(new_terms))


@pytest.mark.parametrize("preset", ["also_bought", "popular"])
@pytest.mark.slow
def test_new_item_gets_neighbors_from_text(preset):
    cosines = [compute_cosine_with_new_item(set(TITLES[item].split())) for item in "xrp"]
    squares = np.square(cosines)
    with build_database(PURCHASES, preset, items=TITLES) as db:
        maxima = db.sql("SELECT max(similarity) AS value FROM cf_m_neighbors WHERE item_id <> 'new' GROUP BY item_id")
        scale = 1 if preset == "popular" else maxima.value.median()
        neighbors = db.similar_items("new", model="m")
        assert list(neighbors.neighbor_id) == ["x", "r", "p"]
        assert not neighbors.overlap.any()
        assert list(neighbors.similarity) == pytest.approx(squares / squares.sum() ** 0.5 * scale)
        assert db.similar_items("odd", model="m").empty
        assert list(db.similar_items("x", model="m").neighbor_id) == ["p", "q", "r"]
        assert list(db.similar_items("x", model="m", allow=["new", "r"]).neighbor_id) == ["r", "new"]
        assert "new" not in set(db.recommend(model="m").item_id)


def test_new_item_contributes_from_basket_and_history():
    with build_database(PURCHASES, "also_bought", items=TITLES) as db:
        recommendations = db.recommend_for(["new", "nothing"], 2, "m", because=True)
        assert get_rows(recommendations, "item_id", "because") == [("x", "new"), ("r", "new")]
        assert recommendations.attrs["unknown_items"] == ["nothing"]
        db.rate("f", "new")
        assert list(db.recommend("f", 2, "m").item_id) == ["x", "r"]


@pytest.mark.slow
def test_new_items_have_reserved_ranks_until_first_purchase():
    with build_database(PURCHASES, Model.preset("also_bought", new_items=1, because=True, store=4), items=TITLES) as db:
        assert get_rows(db.recommend("a", 3, "m"), "item_id", "source", "because") == [
            ("p", "neighbors", "x"),
            ("new", "new", "x"),
            ("q", "neighbors", "x"),
        ]
        assert list(db.recommend("a", 1, "m").item_id) == ["new"]
        assert list(db.recommend("unknown", 2, "m", exclude=["new"]).item_id) == ["x", "odd"]
        assert get_rows(db.similar_items("x", 2, "m"), "neighbor_id", "source") == [("p", "neighbors"), ("new", "new")]
        db.rate("e", "new")
        db.refresh("m")
        assert get_rows(db.recommend("a", 2, "m"), "item_id", "source") == [("p", "neighbors"), ("odd", "new")]


@pytest.mark.slow
def test_item_with_only_impressions_is_new():
    events = make_csv("user,item,event", "a,x,purchase", "b,x,purchase", "b,y,purchase", "a,n,impression")
    titles = {"x": "red mug", "y": "tea", "n": "blue mug"}
    with build_database(events, Model.preset("also_bought", new_items=1), items=titles) as db:
        assert get_rows(db.recommend("a", model="m"), "item_id", "source") == [("y", "neighbors"), ("n", "new")]


@pytest.mark.slow
def test_allow_admits_new_item_before_refresh_but_no_negatively_rated_item(empty_db):
    empty_db.load_ratings(parse_ratings("a: x=5; b: x=5 r=4 bad=1; c: bad=1"))
    empty_db.refresh("top")
    empty_db.load_items(pd.DataFrame({"id": ["new", "bad"]}))
    recommendations = empty_db.recommend("a", allow=["new", "r", "bad", "nothing"])
    assert get_rows(recommendations, "item_id", "source") == [("r", "neighbors"), ("new", "new")]


def test_added_catalog_row_triggers_build_and_matches_numeric_category():
    catalog = pd.DataFrame({"id": list("xpqr"), "category_id": [1, 2, 2, 3], "brand_id": [2, 1, 1, 1], "stock": 7})
    with build_database(PURCHASES, "also_bought", items=catalog) as db:
        db.load_items(pd.DataFrame({"id": ["new"], "category_id": [2], "stock": 7}))
        assert db.refresh("m")["m"].status == "built"
        assert list(db.similar_items("new", model="m").neighbor_id) == ["p", "q"]
