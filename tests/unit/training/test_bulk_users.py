"""`skip_bulk_users`: users with far more items than the rest."""

import pytest

from tests.helpers.stores import get_rows


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sql", "kernel"])
@pytest.mark.parametrize("bulk_user_count", [1, 3])
def test_user_with_every_item_adds_no_similarity(empty_db, engine, bulk_user_count):
    pairs = [(-index, item) for index in range(bulk_user_count) for item in range(1, 201)]
    pairs += [(user, item) for user in range(1, 200) for item in (user, user + 1)]
    empty_db.load_ratings(pairs)
    assert "user 0 holds 200 items" in str(empty_db.refresh("top", engine=engine))
    assert "user 0 holds" in str(empty_db.status())
    recommendations = empty_db.recommend_for([5], 3)
    assert get_rows(recommendations.head(2), "item_id", "source") == [(4, "neighbors"), (6, "neighbors")]
    assert recommendations.source[2] == "popular"
    assert empty_db.sql("FROM cf_top_recommendations WHERE user_id = 0").empty  # user 0 has seen every item
