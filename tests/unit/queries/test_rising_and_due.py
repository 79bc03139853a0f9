"""Hand-worked values of the preset `rising`, and of the setting `due`."""

import pandas as pd
import pytest

from cfsql import Model
from tests.helpers.deployments import deploy_model, fetch_recommendations
from tests.helpers.stores import build_database, read_rows

START = pd.Timestamp("2024-01-01")
DUE_MODEL = Model.preset("again", auto=False, fading=None, due=(1, 0.5))


def make_sales(*periods):
    """Return order lines from a list of (user, item) for each day."""
    rows = [(user, item, START + pd.Timedelta(days=day)) for day, pairs in enumerate(periods) for user, item in pairs]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "time"]).assign(order_id=range(len(rows)))


def test_rise_is_the_z_score_of_distinct_buyers():
    staple = [(user, "milk") for user in range(20)]
    before = [*staple, (1, "pumpkin"), *((user, "salad") for user in range(19))]
    after = [*staple, *((user, "pumpkin") for user in range(15)), *[(7, "bulk")] * 5]
    with build_database(make_sales(before, after), Model.preset("rising", window=0.5)) as db:
        rises = dict(read_rows(db, "SELECT item_id, demand FROM cf_m_items"))
        assert db.recommend_for([], model="m").item_id.tolist() == ["pumpkin"]
        assert db.recommend([19, 3], model="m").user_id.tolist() == [19]  # user 3 has it
    recent_share = 36 / 76
    deviation = (recent_share * (1 - recent_share)) ** 0.5
    assert rises["pumpkin"] == pytest.approx((15 - 16 * recent_share) / (4 * deviation))
    assert rises["bulk"] == pytest.approx((1 - recent_share) / deviation)


def test_nothing_rises_without_times():
    with build_database([(1, 1), (2, 1), (2, 2)], "rising") as db:
        assert db.recommend_for([], model="m").empty
        assert "no item is rising" in str(db.status())


def make_cycles():
    """User 1 buys items 1 and 2 every six weeks, last in weeks 18 and 13, item 3 in weeks 0 and 2, and item 4 once."""
    weeks_by_item = {1: (6, 12, 18), 2: (1, 7, 13), 3: (0, 2), 4: (5,)}
    rows = [(1, item, START + pd.Timedelta(weeks=week), week) for item in weeks_by_item for week in weeks_by_item[item]]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "time", "order_id"])


def test_item_bought_today_ranks_below_one_that_is_due():
    with build_database(make_cycles(), DUE_MODEL) as db:
        results = [db.recommend(1, model="m"), db.sql("FROM cf_m_recommend(1)")]
        assert db.recommend(1, model="m", recent=[2]).item_id.tolist()[0] == 4
    for result in results:
        assert result.item_id.tolist() == [2, 4, 3, 1]
        assert result.score.tolist() == pytest.approx([3 * (0.1 + 0.9 * 5 / 6), 1, 2 / 8**0.5, 3 * 0.1])


@pytest.mark.slow
def test_deployed_function_knows_what_is_due(server):
    with build_database(make_cycles(), DUE_MODEL) as db:
        deploy_model(server, db, "m", make_cycles())
        expected = db.recommend(1, model="m")
    assert fetch_recommendations(server, "m", 1).score.tolist() == pytest.approx(expected.score.tolist())
