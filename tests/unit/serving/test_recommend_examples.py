"""Recommendations for small inputs, and the call forms of `predict`."""

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_ratings
from tests.helpers.stores import build_database, get_rows


def test_seen_items_do_not_pad_a_list():
    assert list(build_database("a: x y; b: x y z", "also_bought").recommend("a", 3, "m").item_id) == ["z"]


def test_filter_applies_before_the_limit():
    stock = pd.DataFrame({"item_id": list("xpqr"), "in_stock": [True, False, True, True]})
    db = build_database("a: x; b: x p q r; c: x p q; d: x p", "also_bought", items=stock)
    assert list(db.recommend("a", 1, "m").item_id) == ["p"]
    assert list(db.recommend("a", 1, "m", where="in_stock").item_id) == ["q"]


def test_popular_backfill_is_labelled():
    result = build_database("a: x; b: x y; c: z; d: z; e: w", "also_bought").recommend("a", 3, "m")
    assert get_rows(result, "item_id", "source") == [("y", "neighbors"), ("z", "popular"), ("w", "popular")]
    assert list(result.score.isna()) == [False, True, True]


def test_basket_of_an_anonymous_user_reports_unknown_items(tmp_path, caplog):
    build_database("a: x; b: x y; c: x y; d: x z; e: z", "also_bought", path=tmp_path / "s.duckdb").close()
    with cfsql.connect(tmp_path / "s.duckdb", read_only=True) as db:
        result = db.recommend_for(["x", "unknown"], model="m")
    assert get_rows(result.round(4), "item_id", "score") == [("y", 0.7071), ("z", 0.3536)]
    assert result.attrs["unknown_items"] == ["unknown"]
    assert "unknown" in caplog.text


@pytest.mark.slow
def test_a_purchase_that_is_undone_leaves_no_stale_list():
    db = build_database(make_ratings(integer=True), Model.preset("stars", store=10))
    top_item = int(db.recommend(1, model="m").item_id[0])
    db.rate(1, top_item)
    db.refresh("m")
    assert len(db.sql("FROM cf_m_stored(1)")) > 0
    assert db.status().models[0].changed_users == 0
    db.unrate(1, top_item)
    assert db.recommend(1, model="m").item_id[0] == db.recommend([1], model="m").item_id[0] == top_item
    assert_frames_close(db.recommend(1, model="m"), db.sql("FROM cf_m_recommend(1)"))


@pytest.mark.slow
def test_every_documented_form_of_predict_agrees(tmp_path):
    db = build_database(make_ratings(), "stars")
    db.refresh("stars")
    frame = pd.DataFrame({"who": [1], "what": [105]})
    frame.to_csv(tmp_path / "p.csv", index=False)
    singles = [db.predict(1, 105), db.predict(1, 105, "m"), db.predict(1, 105, model="m"), db.predict(user=1, item=105)]
    batches = [
        db.predict([(1, 105)], "m"),
        db.predict(pairs=[(1, 105)]),
        db.predict(frame, user="who", item="what"),
        db.predict(tmp_path / "p.csv", "m", user="who", item="what"),
        db.predict(str(tmp_path / "p.csv"), model="m", user="who", item="what"),
    ]
    assert singles + [batch.prediction[0] for batch in batches] == pytest.approx([singles[0]] * 9)
