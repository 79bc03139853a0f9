"""An evaluation at a cutoff equals that of a store with only the earlier rows."""

import pandas as pd
import pytest

from cfsql.evaluation import evaluator
from cfsql.training import stages
from cfsql.training.sql_engine import SqlEngine
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_order_lines
from tests.helpers.evaluation import CATALOG, CUTOFF, PURCHASES, compute_ndcg, load_database, parse_rows


@pytest.fixture(scope="module")
def earlier_db():
    """A store of the purchases up to CUTOFF, in which `top` is built."""
    with load_database(PURCHASES[PURCHASES.time <= CUTOFF], CATALOG) as db:
        db.refresh("top")
        yield db


def test_later_rows_do_not_create_neighbors():
    earlier_rows = [f"u{number} x 2019; u{number} hit 2020" for number in range(20)]
    later_rows = [f"v{number} x 2024; v{number} hit 2024" for number in range(20)]
    with load_database(parse_rows(";".join([*earlier_rows, *later_rows, "w x 2019; w y 2019"]))) as db:
        assert db.evaluate(cutoff="2019-12-31", horizon="365d")["hit_rate"] == 0


@pytest.mark.slow
def test_metrics_equal_those_of_a_store_with_the_earlier_rows(earlier_db):
    with load_database(PURCHASES, CATALOG) as db:
        result = db.evaluate(cutoff=CUTOFF, horizon="5d")
    train = PURCHASES[PURCHASES.time <= CUTOFF]
    is_test = (PURCHASES.time > CUTOFF) & (PURCHASES.time <= "2024-02-08")
    test_pairs = PURCHASES.loc[is_test, ["user_id", "item_id"]].drop_duplicates()
    new_pairs = test_pairs.merge(train, how="left").query("time.isna()")
    assert len(new_pairs) < len(test_pairs)
    assert result.users == new_pairs.user_id.nunique()

    lists = earlier_db.recommend(new_pairs.user_id.unique())
    assert result["ndcg"] == pytest.approx(compute_ndcg(lists, new_pairs))
    is_known = new_pairs.user_id.isin(train.user_id)
    for name, pairs in (("known", new_pairs[is_known]), ("new", new_pairs[~is_known])):
        assert result.audiences[name].users == pairs.user_id.nunique()
        assert result.audiences[name].model == pytest.approx(compute_ndcg(lists, pairs))

    assert result.tuned == earlier_db.status().models[0].tuned
    assert "what came next" in result.tuned
    assert result.model.lift
    assert "beats best-sellers of the latest" in result.verdict
    assert "2024-02-03 to 2024-02-08" in result.split
    example = result.examples[0]
    assert [title for title, _ in example.recommendations] == list(earlier_db.recommend(example.user).title)


def assert_lists_ignore_later_rows(monkeypatch, rows, cutoff, expected_lists):
    """Assert that evaluation gives `expected_lists`, both for `rows` and with other rows after `cutoff`."""
    captured_lists = []

    def capture_lists(runner):
        context = runner.context
        stages.build_recommendations(context, SqlEngine(), 10)
        query = f"FROM {context.tables.recommendations.name} ORDER BY user_id, rank"
        captured_lists.append(context.connection.fetch_frame(query))
        return []

    monkeypatch.setattr(evaluator, "collect_examples", capture_lists)
    is_later = rows.time > cutoff
    reversed_users = rows.user_id[is_later][::-1].to_numpy()
    altered_rows = rows[is_later].assign(item_id=rows.item_id.iloc[0], user_id=reversed_users)
    with load_database(rows, CATALOG) as db:
        result = db.evaluate(cutoff=cutoff)
    with load_database(pd.concat([rows[~is_later], altered_rows]), CATALOG) as db:
        altered_result = db.evaluate(cutoff=cutoff)
    assert result["ndcg"] != altered_result["ndcg"]
    assert result.baseline == altered_result.baseline
    assert len(captured_lists) == 2
    for lists in captured_lists:
        assert_frames_close(lists, expected_lists[list(lists)])


@pytest.mark.slow
def test_purchases_after_the_cutoff_change_no_list(earlier_db, monkeypatch):
    assert_lists_ignore_later_rows(monkeypatch, PURCHASES, CUTOFF, earlier_db.recommend())


@pytest.mark.slow
def test_events_after_the_cutoff_change_no_list(monkeypatch):
    events = make_order_lines(size=900)
    cutoff = "2023-11-28"
    with load_database(events[events.time <= cutoff], CATALOG) as db:
        db.refresh("top")
        expected_lists = db.recommend()
    assert_lists_ignore_later_rows(monkeypatch, events, cutoff, expected_lists)
