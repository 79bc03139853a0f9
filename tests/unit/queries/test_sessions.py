"""Models learn from sessions, and `next` scores a list of clicks as it scores a user who made them."""

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from cfsql.serving.planner import Route
from tests.contract.cases import record_routes
from tests.helpers import internals
from tests.helpers.assertions import assert_frames_close
from tests.helpers.clicks import START, make_clicks
from tests.helpers.deployments import deploy_model, fetch_basket_recommendations, fetch_recommendations
from tests.helpers.stores import build_database, connect_to_copy, read_rows, read_similarities

CLICKS = make_clicks(item_count=45)
NEXT_MODEL = Model.preset("next", auto=False)
VISITOR_ID = 99
VISIT = [3, 4, 3, 3, 20, 5]
VISIT_ROWS = pd.DataFrame(
    {"user_id": VISITOR_ID, "item_id": VISIT, "time": pd.date_range(START, periods=len(VISIT)), "event": "view"}
)


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("sessions") / "site.duckdb"
    with build_database(CLICKS, NEXT_MODEL, path=path) as db:
        db.load_ratings(VISIT_ROWS)
    return path


@pytest.fixture
def reader(store_path):
    with cfsql.connect(store_path, read_only=True) as db:
        yield db


def assert_same_list(actual, expected):
    assert_frames_close(actual[["item_id", "score"]], expected[["item_id", "score"]])


@pytest.mark.slow
def test_logged_in_click_counts_for_the_session_and_the_user():
    rows = [(None, "a", "x"), (7, "a", "y"), (7, "b", "z"), (8, "1", "x"), (9, "1", "z")]
    clicks = pd.DataFrame(rows, columns=["user", "session", "item"])
    with build_database(clicks, "also_bought") as db:
        # x is in a, 8 and 8's session 1. y is in a and 7. z is in 7, b, 9 and 9's session 1.
        expected = {("x", "y"): 6**-0.5, ("y", "x"): 6**-0.5, ("y", "z"): 8**-0.5, ("z", "y"): 8**-0.5}
        assert read_similarities(db) == pytest.approx(expected)
        assert read_rows(db, "SELECT item_id, demand FROM cf_m_items ORDER BY 1") == [("x", 2), ("y", 1), ("z", 2)]
        assert db.similar_items("x", model="m").overlap.tolist() == [1]


@pytest.mark.slow
def test_sessions_give_the_neighbors_of_that_many_more_users(reader, monkeypatch):
    users = CLICKS.dropna().astype({"user_id": str})
    visitors = pd.concat([users, CLICKS.assign(user_id=CLICKS.session_id)]).drop(columns="session_id")
    internals.force_kernel_for_new_items(monkeypatch)  # two hops are the same kind of product
    with build_database(visitors, NEXT_MODEL, engine="kernel") as db:
        assert read_similarities(reader) == pytest.approx(read_similarities(db))


@pytest.mark.slow
def test_diagonal_follows_the_repeat_rate():
    clicks = pd.DataFrame({"user": list("aabb"), "item": list("xxxy"), "time": [1, 2, 1, 2]})
    with build_database(clicks, Model.preset("also_bought", self_weight=1)) as db:
        similarities = read_similarities(db)
    assert similarities["x", "x"] == pytest.approx((4 / 22 / 2) ** 0.5)
    assert similarities["y", "y"] == pytest.approx((3 / 21) ** 0.5)


@pytest.mark.slow
def test_view_has_the_stored_neighbors():
    with build_database(CLICKS, NEXT_MODEL) as db:
        rows = read_rows(db, "SELECT item_id, neighbor_id, similarity FROM cf_m_similarity")
        assert {(item, neighbor): value for item, neighbor, value in rows} == pytest.approx(read_similarities(db))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"repeats": False}])
def test_clicks_give_the_list_of_a_user_who_made_them(reader, options, caplog):
    expected = reader.recommend(VISITOR_ID, 12, "m", **options)
    assert bool(set(expected.item_id) & set(VISIT)) == options.get("repeats", True)
    assert_same_list(reader.recommend_for(VISIT, 12, "m", **options), expected)
    assert_same_list(reader.recommend_for(VISIT[:4], 12, "m", recent=VISIT[4:], **options), expected)
    assert internals.warm_cache(reader, "lists")
    with record_routes(caplog) as routes:
        assert_same_list(reader.recommend_for(VISIT, 12, "m", **options), expected)
        assert_same_list(reader.recommend_for(VISIT[:4], 12, "m", recent=VISIT[4:], **options), expected)
        assert reader.recommend_for(VISIT[::-1], 12, "m", **options).item_id.tolist() != expected.item_id.tolist()
    assert set(routes) == {Route.CACHE}


@pytest.mark.slow
def test_view_of_an_earlier_purchase_is_the_latest_click(store_path, tmp_path):
    with connect_to_copy(store_path, tmp_path) as db:
        db.record(100, 3, at="2024-01-01")
        db.record(100, 20, "view", at="2024-01-02")
        db.record(100, 3, "view", at="2024-01-03")
        assert_same_list(db.recommend(100, 12, "m"), db.recommend_for([20, 3], 12, "m"))


@pytest.mark.slow
def test_explanation_of_a_repeat_adds_up(reader):
    lists = reader.recommend(VISITOR_ID, 45, "m").set_index("item_id")
    contributions = reader.sql(f"FROM cf_m_explain({VISITOR_ID}, 3)")
    ((prior,),) = read_rows(reader, "SELECT prior FROM cf_m_items WHERE item_id = 3")
    assert 3 in contributions.neighbor_id.tolist()
    assert prior + contributions.contribution.sum() == pytest.approx(lists.score[3])
    assert 3 not in reader.similar_items(3, 45, "m").neighbor_id.tolist()


@pytest.mark.slow
def test_deployment_gives_the_same_lists(store_path, server, tmp_path):
    with connect_to_copy(store_path, tmp_path) as db:
        deploy_model(server, db, "m", pd.concat([CLICKS, VISIT_ROWS]))
        expected = db.recommend(VISITOR_ID, 12, "m")
    assert_same_list(fetch_recommendations(server, "m", VISITOR_ID, 12), expected)
    assert_same_list(fetch_basket_recommendations(server, "m", [999, *VISIT], 12), expected)
