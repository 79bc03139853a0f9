"""What forms an order, and the models that read orders: `together` and `again`."""

import itertools
from collections import Counter

import pandas as pd
import pytest

from cfsql import Model
from tests.helpers import internals
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_csv, make_order_lines
from tests.helpers.event_logs import ORDER_LINES
from tests.helpers.stores import build_database, get_rows, read_similarities, read_table


@pytest.mark.parametrize("customer", ["", "c"])
def test_item_returned_within_order_is_not_in_order(empty_db, customer):
    rows = ["1,a,x,1", "1,a,p,1", "2,b,q,1"]
    rows += [f"3,{customer},x,1", f"3,{customer},q,1", f"3,{customer},q,-1", f"4,{customer},q,1"]
    empty_db.load_ratings(make_csv("order_id,customer,sku,quantity", *rows))
    assert internals.read_order_items(empty_db) == ["px", "q", "q", "x"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["x,1,2024-01-05", "q,1,2024-06-05"], ["q", "x"]),
        (["x,1,2024-01-05", "q,1,2024-01-06"], ["q", "x"]),
        (["x,1,2024-01-05 23:59:58", "q,1,2024-01-06 00:00:03"], ["qx"]),
        (["x,1,2024-01-05", "q,1,2024-01-05", "q,-1,2024-01-20", "q,1,2024-06-05", "p,1,2024-06-05"], ["pq", "x"]),
        (["q,1,2024-01-05", "q,1,2024-06-05 15:00", "p,1,2024-06-05 15:00", "q,-1,2024-06-05"], ["p", "q"]),
    ],
)
@pytest.mark.slow
def test_reused_guest_order_id_is_split_by_time(empty_db, rows, expected):
    empty_db.load_ratings(make_csv("order_id,sku,quantity,time", *(f"2,{row}" for row in rows)))
    assert internals.read_order_items(empty_db) == expected


@pytest.mark.slow
def test_oversized_order_is_skipped_and_reported(empty_db):
    rows = [(1, "a", 0), (1, "a", 1)]
    rows += [(77, None, item) for item in range(8 * internals.get_max_order_items())]
    empty_db.load_ratings(pd.DataFrame(rows, columns=["order_id", "customer", "sku"]))
    empty_db.define("m", Model.preset("together"))
    report = empty_db.refresh("m")["m"]
    assert report.neighbors == 2
    assert report.notes[0].startswith("order 77 has 8,000 items, and the limit is 1,000")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sql", "kernel"])
def test_together_matches_loop_over_orders(engine):
    events = make_order_lines(size=900).assign(event="purchase", quantity=1)
    rows = events.drop_duplicates(["order_id", "item_id"])
    ages = (rows.time.rank(ascending=False) - 1) / len(rows)
    order_counts = rows.item_id.value_counts()
    similarities = Counter()
    overlaps = Counter()
    for _, order in rows.groupby("order_id"):
        order_weight = 0.5 ** (ages[order.index[0]] / 0.5) * len(order) ** -0.7
        for x, z in itertools.permutations(order.item_id, 2):
            similarities[x, z] += order_weight * order_counts[x] ** -0.6 * order_counts[z] ** -0.3
            overlaps[x, z] += 1

    with build_database(events, Model.preset("together", c=0.3, order_life=0.5), engine=engine) as db:
        assert read_similarities(db) == pytest.approx(similarities)
        assert_frames_close(read_table(db, "cf_m_similarity").drop(columns="overlap"), read_table(db, "cf_m_neighbors"))
        neighbors = db.similar_items(101, model="m")
    assert len(neighbors) > 3
    assert list(neighbors.overlap) == [overlaps[101, z] for z in neighbors.neighbor_id]


@pytest.mark.slow
def test_together_ignores_purchases_in_separate_orders(empty_db):
    db = empty_db
    db.load_ratings(ORDER_LINES)
    db.refresh()
    assert list(db.similar_items("j", model="together").neighbor_id) == ["m"]
    assert set(db.similar_items("j").neighbor_id) == {"m", "t"}
    assert list(db.recommend_for(["m"], model="together").item_id) == ["t", "j", "p"]  # a guest order counts
    assert list(db.recommend("b", model="trending").item_id) == ["t", "j"]
    db.sql("DELETE FROM cf_events")
    db.refresh()  # no default model fails without orders
    assert set(db.recommend_for(["m"], model="together").source) == {"popular"}


@pytest.mark.slow
def test_again_ranks_frequent_purchase_first_and_follows_new_order(empty_db):
    db = empty_db
    rows = [("a", "milk", order) for order in range(20)]
    rows += [("b", "milk", 20), ("b", "pan", 20)]
    db.load_ratings(pd.DataFrame(rows, columns=["user", "item", "order"]))
    db.refresh("again")
    recommendations = db.recommend("a", model="again")
    assert get_rows(recommendations, "item_id", "source") == [("milk", "neighbors"), ("pan", "popular")]
    assert list(db.recommend("b", model="again").item_id) == ["milk", "pan"]
    db.record("b", "pan")
    assert list(db.recommend("b", model="again").item_id) == ["pan", "milk"]
    assert list(db.similar_items("pan", model="again").neighbor_id) == ["milk"]


@pytest.mark.parametrize("engine", ["sql", "kernel"])
@pytest.mark.slow
def test_again_scores_match_hand_calculation(engine):
    total = 1 + 1 / 4 + 1 / 9
    norm = total**0.7
    with build_database(ORDER_LINES, Model.preset("again", fading=(0, 0, 1)), engine=engine) as db:
        for actual in (db.recommend("a", 3, "m"), db.sql("FROM cf_m_recommend('a', n := 3)")):
            assert list(actual.item_id) == ["m", "j", "t"]
            assert list(actual.score) == pytest.approx([total / norm, 1 / norm, 1 / 9 / norm])
        assert get_rows(db.explain("a", "j", "m"), "neighbor_id", "contribution") == [("j", pytest.approx(1 / norm))]


@pytest.mark.slow
def test_purchases_on_one_day_form_one_order_and_returns_form_none():
    events = make_csv(
        "user,item,time,quantity",
        "a,x,2024-01-01 09:00,1",
        "a,y,2024-01-02 09:00,1",
        "a,z,2024-01-02 18:00,1",
        "a,w,2024-01-02 18:00,1",
        "a,w,2024-01-03 08:00,-1",
    )
    with build_database(events, Model.preset("again", fading=(0, 0, 1))) as db:
        scores = dict(get_rows(db.recommend("a", model="m"), "item_id", "score"))
    assert list(scores) == ["y", "z", "x"]
    assert scores["y"] == scores["z"] == pytest.approx(4 * scores["x"])
