"""Each list rule on a catalog small enough to check by hand."""

from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest

import cfsql
from cfsql import ConfigError, Model
from tests.helpers.data import parse_ratings
from tests.helpers.stores import build_database, connect_to_copy, get_rows, rebuild_model

PURCHASES = "a: x; b: x p q r; c: x p q; d: x p"
CATALOG = pd.DataFrame(
    {"id": ["x", "p", "q", "r", "new"], "family": ["a", "b", "b", None, None], "margin": [0, 0, 1, None, 0]}
)


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("list_rules") / "store.duckdb"
    build_database(PURCHASES, Model.preset("also_bought", store=5), items=CATALOG, path=path).close()
    return path


@pytest.fixture
def db(store_path, tmp_path):
    with connect_to_copy(store_path, tmp_path) as db:
        yield db


@pytest.fixture(scope="module")
def shared_db(store_path, tmp_path_factory):
    """One writable store for the tests that must not change it."""
    with connect_to_copy(store_path, tmp_path_factory.mktemp("shared")) as db:
        yield db


def recommend_ids(db, users="a", **options):
    """Return the recommended item ids as one string."""
    return "".join(db.recommend(users, model="m", **options).item_id)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "pqr"),
        ({"max_per": {"family": 1}}, "pr"),
        ({"skip": 1}, "qr"),
        ({"recent": ["p"]}, "qr"),
        ({"allow": ["new", "r"]}, "rnew"),
    ],
    ids=str,
)
def test_single_rule(shared_db, options, expected):
    assert recommend_ids(shared_db, **options) == expected


def test_boost_multiplies_scores(shared_db):
    actual = shared_db.recommend("a", model="m", boost="1 + margin")
    assert list(actual.item_id) == ["q", "p", "r"]
    assert list(actual.score) == pytest.approx([2 * 0.5**0.5, 0.75**0.5, 0.5])


@pytest.mark.parametrize("columns", [[], ["margin"]])
def test_columns_selects_catalog_columns(shared_db, columns):
    actual = shared_db.recommend("a", model="m", boost="1 + margin", columns=columns)
    assert list(actual.columns) == ["user_id", "rank", "item_id", "score", "source", *columns]


def test_item_rejected_by_one_cap_does_not_count_toward_another(db):
    db.load_items(pd.DataFrame({"id": ["p", "q", "r"], "family": ["a", "b", "b"], "shade": [1, 1, 2]}))
    assert recommend_ids(db, max_per={"family": 1, "shade": 1}) == "pr"


def test_text_user_id_can_have_recent_items_when_stored_ids_are_integers():
    with build_database("1: x p; 2: x p; 3: q; 4: q; 5: q", "also_bought") as db:
        assert get_rows(db.recommend("guest", 1, "m", recent=["x"]), "user_id", "item_id") == [("guest", "p")]
        from_macro = db.sql("FROM cf_m_recommend('guest', n := 1, recent := ['x'])")
        assert from_macro.user_id.isna().all()
        assert list(from_macro.item_id) == ["p"]
        with pytest.raises(ConfigError, match="call of its own"):
            db.recommend(["guest", 1], model="m", recent={"guest": ["x"]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: recommend_ids(db, max_per={"famly": 1}), "Did you mean 'family'"),
        (lambda db: recommend_ids(db, max_per={"family": 0}), "whole number"),
        (lambda db: recommend_ids(db, max_per="family"), "Write it like"),
        (lambda db: recommend_ids(db, boost="margin - 1"), "is -1 for item"),
        (lambda db: recommend_ids(db, boost="family"), "does not work on the catalogue"),
        (lambda db: recommend_ids(db, boost="(SELECT 1)"), "holds a query"),
        (lambda db: recommend_ids(db, boost="sum(margin)"), "does not work on the catalogue"),
        (lambda db: recommend_ids(db, boost=2), "not an expression"),
        (lambda db: recommend_ids(db, skip=-1), "skip=-1"),
        (lambda db: recommend_ids(db, columns=["price"]), "no column 'price'"),
        (lambda db: recommend_ids(db, recent={"p", "q"}), "Give a list"),
        (lambda db: recommend_ids(db, new_items=1), "It is a setting"),
        (lambda db: recommend_ids(db, ["a", "b"], recent=["p"]), "for many"),
        (lambda db: db.recommend_for(["x"], model="m", allow={"a": ["p"]}), "no meaning for a basket"),
        (lambda db: recommend_ids(db, match_on="title"), "similar_items"),
        (lambda db: recommend_ids(db, exclude_seen_by="price"), "no column 'price'"),
        (lambda db: db.similar_items("x", model="m", match_on=[1]), "does not name catalogue columns"),
        (lambda db: db.rerank("a", ["p"], "m", skip=1), "returns every item"),
        (lambda db: db.recommend_users("p", model="m", recent=["p"]), "for many"),
        (lambda db: db.recommend_for(["x"], model="m", recent={"a": ["p"]}), "no meaning for a basket"),
        (lambda db: db.recommend_for(["x"], model="m", exclude={"a": ["p"]}), "no meaning for a basket"),
        (lambda db: db.similar_items("x", model="m", recent=["p"]), "no meaning for neighbours"),
        (lambda db: db.similar_users("a", where="margin > 0"), "no meaning for users"),
        (lambda db: db.define("m", Model.preset("top", max_per={"brand": 1})), "no column 'brand'"),
        (lambda db: db.export("out.csv", model="m", exclude={"a": ["p"]}, save=True), "cannot name users"),
        (lambda db: db.dismiss(("a", "p")), "one list"),
        (lambda db: db.dismiss([("a", "p")], until="soon"), "not a time"),
    ],
)
def test_invalid_rule_is_rejected_without_side_effects(shared_db, call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        call(shared_db)
    assert recommend_ids(shared_db) == "pqr"
    assert not list(tmp_path.iterdir())


def test_missing_default_model_names_required_data(shared_db):
    with pytest.raises(cfsql.NotReadyError, match="a repeat purchase"):
        shared_db.recommend("a", model="again")


def test_macro_rejects_negative_skip(shared_db):
    with pytest.raises(cfsql.QueryError, match="Give 0 or more"):
        shared_db.sql("FROM cf_m_recommend('a', skip := -1)")


def test_basket_macro_accepts_subquery_for_allow(shared_db):
    allowed = "(SELECT list(item_id) FROM cf_items WHERE family = 'b')"
    assert list(shared_db.sql(f"FROM cf_m_recommend_for(['x'], allow := {allowed})").item_id) == ["p", "q"]


@pytest.mark.slow
def test_exclusions_can_differ_by_user(db):
    rebuild_model(db, "top")
    for exclude in ({"a": ["p"], "d": "q", "guest": ["x"]}, parse_ratings("a: p; d: q; guest: x")):
        assert recommend_ids(db, n=2, exclude=exclude) == "qr"
        assert recommend_ids(db, ["a", "d", "guest"], n=1, exclude=exclude) == "qrp"
        all_users = db.recommend(n=1, model="m", exclude=exclude, repeats=True)
        assert list(all_users[all_users.user_id == "a"].item_id) == ["q"]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["top", "popular"])
@pytest.mark.parametrize("rule", [{"where": "stock > 0"}, {"exclude": ["p"]}, {"allow": ["q", "r"]}], ids=str)
def test_model_filters_apply_to_similar_items(preset, rule, tmp_path):
    catalog = pd.DataFrame({"item_id": list("xpqr"), "stock": [1, 0, 1, 1]})
    with build_database(PURCHASES, Model.preset(preset, **rule), items=catalog) as db:
        for actual in (db.similar_items("x", 2, "m"), db.sql("FROM cf_m_similar('x', n := 2)")):
            assert get_rows(actual, "rank", "neighbor_id") == [(1, "q"), (2, "r")]
        db.export(tmp_path / "neighbors.csv", model="m", what="neighbors")
    assert "p" not in set(pd.read_csv(tmp_path / "neighbors.csv").neighbor_id)


def test_dismissal_applies_immediately_and_expires(db, tmp_path):
    def assert_dismissals_apply():
        db.export(tmp_path / "lists.csv", model="m")
        for lists in (pd.read_csv(tmp_path / "lists.csv"), db.recommend(model="m")):
            assert get_rows(lists, "user_id", "item_id") == [("a", "q"), ("a", "r"), ("c", "r"), ("d", "r")]
        assert recommend_ids(db, "a") == "qr"
        assert recommend_ids(db, "d") == "r"

    assert db.dismiss([("a", "p"), ("a", "p")]) == 1
    expiry = datetime.now(UTC).replace(tzinfo=None) + timedelta(hours=1)
    db.sql("INSERT INTO cf_dismissed VALUES ('d', 'q', ?)", [expiry])
    assert_dismissals_apply()
    db.refresh("m")
    assert_dismissals_apply()
    db.refresh("m")
    assert list(db.sql("FROM cf_m_stored('a', n := 5)").item_id) == ["q", "r"]

    db.sql("UPDATE cf_dismissed SET until = until - INTERVAL 2 HOUR")
    db.dismiss({"a": "p"}, until="2020-01-01")
    assert recommend_ids(db, "a", n=5) == "pqr"
    assert recommend_ids(db, "d", n=5) == "qr"
    assert db.refresh("m")["m"].status == "rescored"
