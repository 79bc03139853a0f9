"""The default models `top` and `stars` are defined when the data first supports them."""

import pytest

from cfsql import Model, NotReadyError
from tests.helpers.data import parse_ratings


def test_empty_store_has_nothing_to_refresh(empty_db):
    with pytest.raises(NotReadyError, match="Load ratings"):
        empty_db.refresh()


def test_purchases_define_only_top(empty_db):
    empty_db.load_ratings(parse_ratings("a: x y; b: x"))
    assert list(empty_db.models()) == ["top"]
    with pytest.raises(NotReadyError, match="refresh"):
        empty_db.recommend("a")
    with pytest.raises(NotReadyError, match="purchases"):
        empty_db.predict("b", "y")


@pytest.mark.slow
def test_first_rating_defines_stars_only_once(empty_db):
    empty_db.load_ratings(parse_ratings("a: x y; b: x"))
    empty_db.rate("c", "x", 4)
    empty_db.refresh()
    assert empty_db.models() == {"stars": Model.preset("stars"), "top": Model.preset("top")}
    assert empty_db.predict("c", "x") == 4
    empty_db.drop("stars")
    assert [report.model for report in empty_db.refresh().models] == ["top"]
