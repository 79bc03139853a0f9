"""The strength of a (user, item) pair, from its events: purchases, returns, views and negative feedback."""

import math

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from tests.helpers.data import make_csv
from tests.helpers.event_logs import EVENT_HEADER, build_from_events, list_scored_items, parse_events
from tests.helpers.internals import read_item_strengths
from tests.helpers.stores import build_database, rebuild_model

# The events of one customer and item, as `order,event,quantity,time`, and the expected net quantity.
NET_QUANTITY_CASES = {
    "full line": (["1,purchase,3,2024-01-01 15:00", "1,cancelled,,2024-01-02 09:00"], 0),
    "two lines": (["1,purchase,3,2024-01-01", "1,purchase,2,2024-01-01", "1,refund,,2024-01-09"], 0),
    "date only": (["1,purchase,1,2024-01-01 15:00", "1,cancelled,1,2024-01-01"], 0),
    "date only, full line": (["1,purchase,3,2024-01-01 15:00", "1,cancelled,,2024-01-01"], 0),
    "no times": (["1,purchase,3,", "1,Refunded Order,,"], 0),
    "part of a line": (["1,purchase,3,2024-01-01", "1,refund,1,2024-01-02"], 2),
    "another order": (["1,Payment,4,2024-01-01", "2,purchase,3,2024-01-02", "2,cancel,,2024-01-03"], 4),
    "failed afterwards": (["1,purchase,3,2024-01-01 10:00", "1,payment_failed,3,2024-01-01 10:01"], 0),
    "paid after failing": (["1,payment failed,3,2024-01-01 10:00", "1,purchase,3,2024-01-01 10:05"], 3),
    "impression": (["1,impression,,2024-01-01"], 0),
    "disliked afterwards": (["1,like,,2024-01-01 09:00", "1,Thumbs Down,,2024-01-01 10:00"], 0),
    "viewed after a dislike": (["1,dislike,,2024-01-01 09:00", "1,view,,2024-01-01 10:00"], 0),
    "bought after a dislike": (["1,dislike,,2024-01-01 09:00", "1,buy,1,2024-01-01 10:00"], 1),
}
DEFAULT_STRENGTHS = {
    "x": 1,
    "x +4": 4 / 3,
    "x, x +4, x -1": 4 / 3,
    "x +0.25": 2 / 3,
    "x +0": 0,
    "x view +0": 0.2,
    "x Product_Viewed, x pv, x click, x view_item": 0.2 * 4 / 3,
    "x addToCart, x view": 0.6,
    "x add_to_cart, x remove, x view": 0.2,
    "x add-to-wishlist": 0.4,
    "x transaction": 1,
    "x shared": 0.2,
}


def saturate_quantity(quantity):
    return round(2 * math.sqrt(quantity) / (1 + math.sqrt(quantity)), 6)


@pytest.fixture(scope="module", params=["ann", ""], ids=["customer", "guest"])
def strengths_by_case(request):
    """The strength for each of NET_QUANTITY_CASES, from one load in which no two cases share an item or order."""
    lines = [EVENT_HEADER]
    for case, (rows, _) in NET_QUANTITY_CASES.items():
        for row in rows:
            order, fields = row.split(",", 1)
            lines.append(f'"{case} {order}",{request.param},"{case}",{fields}')
    with cfsql.connect() as db:
        db.load_ratings(make_csv(*lines))
        return read_item_strengths(db)


@pytest.mark.parametrize("case", NET_QUANTITY_CASES)
def test_net_quantity(strengths_by_case, case):
    _, expected_quantity = NET_QUANTITY_CASES[case]
    assert strengths_by_case.get(case, 0) == saturate_quantity(expected_quantity)


def test_refund_cancels_purchase_in_log_without_times(empty_db):
    rows = ["1,ann,x,purchase,3,", "1,ann,x,Refunded Order,,", "2,,x,purchase,3,", "2,,x,Refunded Order,,"]
    empty_db.load_ratings(make_csv(EVENT_HEADER, *rows))
    assert read_item_strengths(empty_db) == {}


def test_refund_with_separate_order_id_and_no_quantity_subtracts_one(empty_db):
    empty_db.load_ratings(make_csv(EVENT_HEADER, "1,ann,x,purchase,5,2024-01-01", "C1,ann,x,refund,,2024-01-05"))
    assert read_item_strengths(empty_db) == {"x": saturate_quantity(4)}


@pytest.mark.slow
def test_recorded_cancellation_without_quantity_cancels_full_line(empty_db):
    empty_db.record("ann", "x", quantity=3, order=1)
    empty_db.record("ann", "y", quantity=3, order=1)
    empty_db.record("ann", "x", "cancelled", order=1)
    empty_db.record("ann", "y", "cancelled", quantity=1, order=1)
    assert read_item_strengths(empty_db) == {"y": saturate_quantity(2)}


@pytest.mark.parametrize(
    ("weights", "strengths"),
    [
        (None, DEFAULT_STRENGTHS),
        ({"view": 1, "purchase": 2}, {"x pv": 0.5}),
        ({"view": 0.1, "buy": 1}, {"x cart": 0.6}),
        (
            {"shared": 4, "view": 0, "refund": 0, "remove": 1},
            {"x Shared": 0.8, "x view": 0, "x, x refund": 1, "x remove": 0.2},
        ),
    ],
)
@pytest.mark.slow
def test_score_is_strength_times_similarity(weights, strengths):
    users = {history: f"u{index}" for index, history in enumerate(strengths)}
    histories = "; ".join(f"{user}: {history}" for history, user in users.items())
    with build_from_events(f"b: x, p; {histories}", "also_bought", event_weights=weights) as db:
        (similarity,) = db.similar_items("x", model="m").similarity
        actual = {history: db.explain(user, "p", "m").attrs["score"] / similarity for history, user in users.items()}
    assert actual == pytest.approx(strengths)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["top", "also_bought", "ease"])
def test_return_cancels_purchase(preset):
    returns = {"by_quantity": "x -1", "by_name": "x Refund", "by_both": "x returned -1"}
    histories = "; ".join(f"{user}: x view, x, {event}, w" for user, event in returns.items())
    with build_from_events(f"{histories}; b: x, p; c: w, q", preset) as db:
        for user in returns:
            assert list_scored_items(db, user) == ["q"]
            assert "x" not in set(db.recommend(user, model="m").item_id)


@pytest.mark.slow
def test_purchase_survives_partial_return_and_weaker_events():
    histories = ["{0} +3, {0} -1", "{0} -1, {0}", "{0}, {0} view", "{0}, {0} cart, {0} remove"]
    cases = [f"a{i}: {history.format(f'x{i}')}; b{i}: x{i}, p{i}" for i, history in enumerate(histories)]
    with build_from_events("; ".join([*cases, "c: z"]), "also_bought") as db:
        for i in range(len(histories)):
            recommendations = db.recommend(f"a{i}", model="m")
            assert list_scored_items(db, f"a{i}") == [f"p{i}"]
            assert recommendations.score[0] >= 1 / math.sqrt(2) - 1e-9
            assert f"x{i}" not in set(recommendations.item_id)


def test_viewed_item_is_recommended_and_removed_item_is_not_popular():
    with build_from_events("a: x, y view; b: x, y; c: x, z remove_from_cart") as db:
        assert list_scored_items(db, "a") == ["y"]
        assert list(db.recommend("unknown", model="m").item_id) == ["x", "y"]


@pytest.mark.slow
def test_viewed_item_is_excluded_when_log_has_only_views():
    with build_from_events("a: x view, y click; b: x view, y view, z view") as db:
        assert list_scored_items(db, "a") == ["z"]


@pytest.mark.slow
def test_view_gives_lower_similarity_than_purchase():
    with build_from_events("a: x, p view; b: x, q; c: p, q", "also_bought") as db:
        neighbors = db.similar_items("x", model="m")
    assert list(neighbors.neighbor_id) == ["q", "p"]
    assert list(neighbors.similarity) == pytest.approx([0.5, math.sqrt(0.2 / (2 * 1.2))])


@pytest.mark.slow
def test_repeat_purchases_by_one_user_rank_below_two_users():
    events = parse_events("a: x; c: x, q; d: x, q; e: once")
    repeats = parse_events("b: x, p").loc[[0, 1] * 5000]
    with build_database(pd.concat([events, repeats]).drop(columns="time"), "top") as db:
        assert list_scored_items(db, "a") == ["q", "p"]
        assert list(db.recommend_for([], model="m").item_id) == ["x", "q", "p", "once"]


@pytest.mark.slow
def test_cf_ratings_determines_which_pairs_exist():
    with build_from_events("a: x +9, w; b: x, p; c: w, q", "also_bought") as db:
        assert list_scored_items(db, "a") == ["p", "q"]
        db.sql("DELETE FROM cf_ratings WHERE user_id = 'a' AND item_id = 'x'")
        assert "p" not in list_scored_items(db, "a")
        db.sql("INSERT INTO cf_ratings VALUES ('n', 'x', NULL, NULL)")
        assert db.recommend("n", model="m").score[0] == pytest.approx(1 / math.sqrt(2))
        assert db.unrate("a", "w")
        assert list(db.sql("FROM cf_events WHERE user_id = 'a'").item_id) == ["x"]


@pytest.mark.slow
def test_return_does_not_update_purchase_time():
    rows = [f"{day},u{day},old,purchase,2,2024-01-0{day}" for day in range(1, 7)]
    rows += [f"1{day},u{day},old,purchase,-1,2024-12-2{day}" for day in range(1, 7)]
    rows += [f"2{day},v{day},new,purchase,1,2024-12-0{day}" for day in range(1, 4)]
    rows += [f",u{day},old,impression,,2024-12-28" for day in range(1, 7)]
    with build_database(make_csv(EVENT_HEADER, *rows), "trending") as db:
        assert list(db.recommend_for([], model="m").item_id) == ["new", "old"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sql", "kernel"])
@pytest.mark.parametrize("preset", ["again", "also_bought"])
def test_refunded_or_disliked_item_is_excluded_despite_repeats(preset, engine):
    rejections = ["refund", "dislike"]
    rows = ["9,b,mug,purchase,1,2024-01-01", "9,b,tea,purchase,1,2024-01-01"]
    for order, event in enumerate(rejections):
        rows.append(f"{order},{event}_user,mug,purchase,1,2024-01-01")
        rows.append(f"{order},{event}_user,mug,{event},1,2024-01-02")
        rows.append(f"{order},{event}_user,tea,purchase,1,2024-01-01")
    with cfsql.connect() as db:
        db.load_ratings(make_csv(EVENT_HEADER, *rows))
        rebuild_model(db, Model.preset(preset, repeats=True, store=5), engine)
        for event in rejections:
            assert list(db.recommend(f"{event}_user", model="m").item_id) == ["tea"]
            assert list(db.sql(f"FROM cf_m_recommend('{event}_user')").item_id) == ["tea"]
        assert set(db.recommend("b", model="m").item_id) == {"mug", "tea"}


@pytest.mark.slow
def test_dislikes_and_impressions_add_no_popularity():
    rows = [f"u{index},bad,dislike" for index in range(4)]
    rows += [f"u{index},seen,impression" for index in range(4)]
    rows += ["v,good,like", "w,bad,click", "w,seen,click"]
    with build_database(make_csv("user,item,event", *rows), "top") as db:
        assert list(db.recommend("unknown", model="m").item_id) == ["good", "bad", "seen"]
        assert list(db.recommend("u0", model="m").item_id) == ["good", "seen"]
