"""Similarities of small inputs, calculated by hand."""

import pytest
from sqlalchemy import func

import cfsql
from cfsql import Model
from cfsql.config import similarities
from tests.helpers.loading import build_rating_model
from tests.helpers.stores import build_database, get_rows, read_table


def read_similarities(db):
    return get_rows(read_table(db, "cf_m_similarity").round(4), "user_id", "neighbor_id", "similarity", "overlap")


@pytest.mark.parametrize("constant", [4, 3.3])
@pytest.mark.parametrize("similarity", ["pearson", "centered_cosine"])
def test_constant_ratings_give_no_neighbors(constant, similarity):
    db = build_rating_model("a: x=C y=C w=C; b: x=C y=C w=C z=1".replace("C", str(constant)), similarity=similarity)
    assert read_table(db, "cf_m_neighbors").empty
    assert get_rows(db.predict([("a", "z")], "m"), "prediction", "source") == [(pytest.approx(constant), "fallback")]


def test_cosine_of_one_shared_item_uses_full_norms():
    assert read_similarities(build_rating_model("a: x=1 y=5; b: x=5 z=2", similarity="cosine"))[0] == (
        "a",
        "b",
        0.1821,
        1,
    )


def test_min_support_drops_pairs_with_less_overlap():
    ratings = "a: x=5 y=3; b: x=4 y=2 z=4.5"
    assert read_similarities(build_rating_model(ratings, min_support=2)) == [("a", "b", 1, 2), ("b", "a", 1, 2)]
    assert read_similarities(build_rating_model(ratings, min_support=3)) == []


@pytest.mark.parametrize(("similarity", "expected"), [("pearson", 1), ("centered_cosine", -0.2564)])
def test_pearson_and_centered_cosine_use_different_means(similarity, expected):
    db = build_rating_model("a: x=1 y=2 p=5; b: x=4 y=5 q=1", similarity=similarity, negatives="signed")
    assert read_similarities(db)[0] == ("a", "b", expected, 2)


def test_purchase_scores_are_cosines():
    db = build_database("a: x; b: x y; c: x y; d: x z; e: z", "also_bought")
    assert get_rows(db.recommend("a", model="m").round(4), "item_id", "score") == [("y", 0.7071), ("z", 0.3536)]


@pytest.mark.parametrize("engine", ["sql", "kernel"])
def test_one_record_adds_a_similarity(monkeypatch, engine):
    with pytest.raises(cfsql.ConfigError, match="similarity='dice'"):
        Model(similarity="dice")
    dice = similarities.Similarity(
        weight=similarities.get_unit_weight,
        sums=("overlap",),
        formula=lambda sums, x, z, _: 2 * sums.overlap / func.abs(x.n_ratings + z.n_ratings),
    )
    monkeypatch.setitem(similarities.SIMILARITIES, "dice", dice)
    db = build_database(
        "a: x; b: x p q r; c: x p q; d: x p", Model.preset("also_bought", similarity="dice", store=3), engine=engine
    )
    assert list(db.recommend("a", model="m").score) == pytest.approx([6 / 7, 4 / 6, 2 / 5])
