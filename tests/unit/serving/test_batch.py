"""Calls for many users or pairs."""

import pytest

from cfsql import Model
from tests.helpers import internals
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_order_lines, make_ratings
from tests.helpers.rule_catalog import CATALOG
from tests.helpers.stores import BLENDED_MODEL, build_database, get_rows

EXCLUDED = {3: [104, 105], 999: [101]}


@pytest.mark.slow
def test_predict_preserves_pair_order_with_unknown_ids(reader):
    pairs = [(2, 101), ("guest", 101), (1, 999), (2, 101), (1, "0101")]
    actual = reader.predict(pairs)
    assert get_rows(actual, "user_id", "item_id") == [(str(user), str(item)) for user, item in pairs]
    assert list(actual.source[[1, 2, 4]]) == ["unknown_user", "unknown_item", "unknown_item"]
    assert actual.prediction.between(1, 5).all()


def test_recommend_preserves_user_order_with_unknown_ids(reader):
    actual = reader.recommend([9, "guest", 999, "other", 2, 9], 1, "bought")
    assert get_rows(actual, "user_id", "source") == [
        ("9", "neighbors"),
        ("guest", "popular"),
        ("999", "popular"),
        ("other", "popular"),
        ("2", "neighbors"),
    ]


def test_complete_preserves_order_with_unknown_ids(reader):
    assert get_rows(reader.complete([999, 1], [998, 999]), "user_id", "item_id", "source") == [
        (999, 998, "unknown_user"),
        (999, 999, "unknown_user"),
        (1, 998, "unknown_item"),
        (1, 999, "unknown_item"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "option_sets"),
    [
        pytest.param(
            BLENDED_MODEL,
            [
                {"max_per": {"family": 1}, "because": True, "skip": 2},
                {"boost": "1 + margin", "recent": {3: [127, 110], 999: [104]}, "exclude": EXCLUDED},
            ],
            id="blended",
        ),
        pytest.param(
            BLENDED_MODEL.replace(new_items=1),
            [{"where": "recent", "because": True}, {"max_per": {"family": 1}, "boost": "1 + margin"}],
            id="new_items",
        ),
        pytest.param(
            Model.preset("also_bought"), [{"max_per": {"family": 1, "shade": 2}, "repeats": True}], id="also_bought"
        ),
        pytest.param(
            Model.preset("popular"), [{"boost": "shade", "max_per": {"shade": 2}, "exclude": EXCLUDED}], id="popular"
        ),
    ],
)
def test_kernel_batch_matches_sql_batch(model, option_sets, monkeypatch):
    users = [*range(1, 31), 999]
    with build_database(make_order_lines(), model, items=CATALOG) as db:
        internals.shrink_kernel_overfetch(monkeypatch)
        for options in option_sets:
            internals.force_engine(monkeypatch, "sql")
            expected = db.recommend(users, 3, "m", **options)
            assert len(expected) == 3 * len(users)
            internals.force_engine(monkeypatch, "kernel")
            assert_frames_close(db.recommend(users, 3, "m", **options), expected)


@pytest.mark.slow
def test_large_result_shares_catalog_strings(monkeypatch):
    catalog = CATALOG[CATALOG.item_id > 102].rename(columns={"recent": "score"})
    with build_database(make_ratings(), Model.preset("also_bought", because=True), items=catalog) as db:
        expected = db.recommend([3, 999, 1], 30, "m")
        internals.force_shared_catalog_text(monkeypatch)
        actual = db.recommend([3, 999, 1], 30, "m")
    assert_frames_close(actual.astype(expected.dtypes), expected)
    first_title, second_title = actual.title[actual.item_id == actual.item_id[0]].head(2)
    assert first_title is second_title
