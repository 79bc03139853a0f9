"""An id selects the same user or item in every call, whatever its Python type."""

import json
import shlex
import shutil
import uuid
from datetime import date
from decimal import Decimal

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cfsql
from cfsql import Model
from tests.helpers.data import make_csv, parse_ratings
from tests.helpers.loading import build_rating_model
from tests.helpers.stores import build_database, get_rows, read_table

PURCHASES = "a: x; b: x p q r; c: x p q; d: x p"


def test_an_id_of_another_type_finds_the_same_user():
    db = build_rating_model("1: 10=5 11=3; 2: 10=4 11=2 12=4.5")
    assert db.predict("1", "12", "m") == db.predict(1, 12, "m") == db.predict(1.0, 12, model="m") == pytest.approx(5)
    assert get_rows(db.sql("FROM cf_m_predict('1', '12')"), "user_id", "item_id", "source") == [(1, 12, "neighbors")]
    for unknown_user in ("01", "1.5", "guest"):
        assert list(db.sql("FROM cf_m_predict(?, 12)", [unknown_user]).source) == ["unknown_user"]
        assert set(get_rows(db.recommend(unknown_user, model="m"), "user_id", "source")) == {(unknown_user, "popular")}


def test_ids_are_not_altered():
    db = build_database("10: 007 7; 9007199254740993: 007", "also_bought")
    assert get_rows(db.recommend(9007199254740993, model="m"), "user_id", "item_id") == [(9007199254740993, "7")]
    assert get_rows(db.recommend(model="m"), "user_id", "item_id") == [(9007199254740993, "7")]


def test_text_ids_with_equal_numeric_values_stay_distinct(empty_db):
    empty_db.load_ratings(make_csv("user,item", "2,2", "2,a", "2.0,2.0", "2.0,b", "kit,kit", "kit,2.0"))
    empty_db.refresh("top")
    assert len(read_table(empty_db, "cf_top_users")) == 3
    for requested_id, expected in (("2", {"a"}), (2.0, {"a"}), ("2.0", {"b", "kit"})):
        assert set(empty_db.similar_items(requested_id).neighbor_id) == expected
        assert set(empty_db.sql("FROM cf_top_similar(?)", [requested_id]).neighbor_id) == expected
    assert "2.0" in set(empty_db.recommend("2").item_id) - set(empty_db.recommend(["2.0"]).item_id)


@pytest.fixture(scope="module", params=["4", "kit"], ids=["integer ids", "text ids"])
def store_path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("ids") / "store.duckdb"
    purchases = f"3: 3; 1: 3 5; 2: 3 5; {request.param}: {request.param}"
    build_database(purchases, Model.preset("also_bought", store=5), path=path).close()
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("requested_id", "is_known"),
    [(3, True), (3.0, True), ("3.0", True), ("3,00", True), (Decimal("3.000"), True), ("3.000", False), ("03", False)],
)
def test_id_matches_in_every_call_or_in_none(store_path, tmp_path, requested_id, is_known):
    expected_source = "neighbors" if is_known else "popular"
    expected_count = 1 if is_known else 0
    with cfsql.connect(shutil.copy(store_path, tmp_path)) as db:
        results = [
            db.recommend(requested_id, model="m"),
            db.recommend([requested_id], model="m"),
            db.recommend(requested_id, model="m", exclude=[]),
            db.recommend_for([requested_id], model="m"),
            db.sql("FROM cf_m_recommend(?)", [requested_id]),
            db.sql("FROM cf_m_recommend_for([?])", [requested_id]),
        ]
        assert [result.source[0] for result in results] == [expected_source] * len(results)
        assert len(db.similar_items(requested_id, model="m")) == expected_count
        assert len(db.sql("FROM cf_m_similar(?)", [requested_id])) == expected_count
        assert len(db.sql("FROM cf_m_recommend_among(99, [?])", [requested_id])) == expected_count
        assert len(db.recommend(99, model="m", allow=[requested_id])) == expected_count
        assert (db.predict([(requested_id, 5)], "m").source[0] == "neighbors") == is_known
        assert db.unrate(requested_id, 3) == is_known


IDS = (
    st.from_regex(r"-?[0-9]{1,20}([.,]0{1,4}|\.5)?", fullmatch=True)
    | st.text("ab, ='\"\\é", min_size=1, max_size=5).filter(str.strip)
    | st.integers(-(2**70), 2**70)
    | st.integers(-(2**52), 2**52).map(float)
    | st.decimals(-999, 999, places=3)
    | st.uuids()
    | st.binary(min_size=2, max_size=4).filter(bytes.strip)
    | st.dates(date(2000, 1, 1), date(2030, 1, 1))
)


@pytest.fixture(scope="module")
def shared_db():
    with cfsql.connect() as db:
        yield db


@pytest.mark.slow
@settings(max_examples=30)
@given(IDS)
def test_any_id_that_loads_can_be_requested(shared_db, id_value):
    shared_db.sql("DELETE FROM cf_ratings")
    frame = pd.DataFrame({"user": [id_value], "item": [id_value]})
    shared_db.load_ratings(frame)
    assert shared_db.unrate(id_value, id_value)
    shared_db.rate(id_value, id_value)
    assert shared_db.load_ratings(frame).added == 0


def test_uuids_work_in_every_call():
    ids = {name: uuid.UUID(int=number) for number, name in enumerate("abcdxpqr")}
    db = build_database(parse_ratings(PURCHASES).map(ids.get), Model.preset("also_bought", exclude=[ids["r"]]))
    db.load_items(pd.DataFrame({"item_id": [ids["p"]], "title": "P"}))
    expected = [str(ids["p"]), str(ids["q"])]
    for result in (
        db.recommend(ids["a"], model="m"),
        db.recommend([ids["a"]], model="m"),
        db.recommend_for([ids["x"]], model="m"),
        db.sql("FROM cf_m_recommend(?)", [ids["a"]]),
    ):
        assert get_rows(result, "item_id", "source") == [(item, "neighbors") for item in expected]
    assert list(db.recommend(ids["a"], model="m", where={"item_id": ids["p"]}).title) == ["P"]
    assert db.predict(ids["a"], ids["p"], "m") == db.explain(ids["a"], ids["p"], "m").attrs["score"] > 0


def test_command_line_accepts_ids_with_commas(run, tmp_path):
    ids = {"x": "Bread, sliced", "p": "size=5", "q": 'a "q", b'}
    build_database(parse_ratings(PURCHASES).replace(ids), "also_bought", path=tmp_path / "s.duckdb").close()

    def recommend_ids(*options):
        output = run(f"recommend s.duckdb -m m --format json {shlex.join(options)}")
        return [row["item_id"] for row in json.loads(output) if row["source"] == "neighbors"]

    assert recommend_ids("--basket", "Bread, sliced", "--exclude", ids["q"]) == ["size=5", "r"]
    assert recommend_ids("--basket", '"Bread, sliced",size=5') == [ids["q"], "r"]
    assert recommend_ids("--basket", "Bread, sliced=4", "--allow", "r,size=5") == ["size=5", "r"]
    assert "('Bread, sliced',)" in run("define s.duckdb m --set 'exclude=Bread, sliced'")
