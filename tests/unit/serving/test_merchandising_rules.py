"""Hand-worked cases of `rerank` and `recommend_users` under rules, and of saved rules on catalogue values."""

import pandas as pd
import pytest

from cfsql import LimitError, Model
from tests.helpers.stores import build_database, get_rows

# For user 1, who has item 10, cosine ranks 11 (2 shared users), then 12 (1), and 13 is only popular.
PURCHASES = [(1, 10), (2, 10), (2, 11), (3, 10), (3, 11), (3, 12), (4, 13), (5, 11)]
ITEMS = pd.DataFrame({"item_id": [10, 11, 12, 13, 14, 15], "kind": [1, 1, 2, 2, 3, 1], "stock": [1, 1, 0, 1, 1, 1]})


@pytest.fixture(scope="module")
def db():
    with build_database(PURCHASES, Model.preset("also_bought", where="stock > 0"), items=ITEMS) as database:
        yield database


@pytest.mark.parametrize("user", [1, [1]], ids=["single", "batch"])
def test_rerank_returns_every_item_once(db, user):
    reranked = db.rerank(user, ["x", 12, 99, 14, 13, 10, 11, "11", "y"], "m")
    assert get_rows(reranked, "item_id", "source") == [
        (11, "neighbors"),
        (10, "popular"),
        (13, "popular"),
        (12, "excluded"),
        ("x", "unknown"),
        (99, "unknown"),
        (14, "new"),
        ("y", "unknown"),
    ]
    assert reranked["rank"].tolist() == list(range(1, 9))


@pytest.mark.parametrize("user", [1, [1]], ids=["single", "batch"])
def test_filters_of_a_call_remove_items_from_a_reranking(db, user):
    assert db.rerank(user, [13, 12, 11, 10], "m", where="stock > 0", exclude=[10]).item_id.tolist() == [11, 13]
    assert db.rerank(user, [], "m").empty


def test_new_item_over_a_cap_is_excluded_and_not_unknown(db):
    reranked = db.rerank(1, [99, 15, 11], "m", max_per={"kind": 1})
    assert get_rows(reranked, "item_id", "source") == [(11, "neighbors"), (15, "excluded"), (99, "unknown")]


def test_unknown_user_gets_items_by_popularity(db):
    assert get_rows(db.rerank("guest", [13, 99, 10], "m"), "user_id", "item_id") == [
        ("guest", 10),
        ("guest", 13),
        ("guest", 99),
    ]
    assert db.sql("SELECT item_id FROM cf_m_rerank('guest', [13, 99, 10])").item_id.tolist() == [10, 13, 99]


def test_macros_take_a_column_as_an_argument(db):
    users = "(VALUES (1), (5)) AS users (user_id)"
    query = f"SELECT item_id FROM {users}, cf_m_rerank(users.user_id, [10, 11]) WHERE rank = 1 ORDER BY users.user_id"
    assert db.sql(query).item_id.tolist() == [11, 10]
    query = "SELECT user_id FROM (VALUES (10), (11)) AS items (item_id), cf_m_recommend_users(item_id) ORDER BY 1"
    assert db.sql(query).user_id.tolist() == [1, 5]


def test_too_many_items_are_refused(db):
    with pytest.raises(LimitError, match="100,001 items"):
        db.rerank(1, range(100_001), "m")


def test_audience_obeys_the_rules(db):
    assert db.recommend_users(11, model="m").user_id.tolist() == [1]
    assert db.recommend_users(11, model="m", repeats=True).user_id.tolist() == [3, 1, 2]
    assert db.recommend_users(11, model="m", repeats=True, exclude={3: [11]}, skip=1).user_id.tolist() == [2]
    assert db.recommend_users(11, model="m", because=True).because.tolist() == [10]
    assert db.recommend_users(11, model="m", exclude_seen_by="kind").empty
    assert db.recommend_users([12, 99], model="m").empty  # out of stock, and unknown


def test_saved_value_rules_read_the_current_catalog():
    model = Model.preset("also_bought", exclude_seen_by="kind", match_on="kind", store=5)
    with build_database(PURCHASES, model, items=ITEMS) as db:
        assert db.recommend(1, 5, "m").item_id.tolist() == [12, 13]
        assert db.sql("FROM cf_m_recommend_for([10])").item_id.tolist() == [12, 13]
        assert db.sql("FROM cf_m_similar(10)").neighbor_id.tolist() == [11]
        db.sql("UPDATE cf_items SET kind = 3 - kind WHERE item_id IN (11, 12)")
        assert db.recommend(1, 5, "m").item_id.tolist() == [11, 13]
        assert db.recommend([1], 5, "m").item_id.tolist() == [11, 13]
        assert db.similar_items(10, model="m").neighbor_id.tolist() == [12]
