"""A reader's in-memory cache returns what SQL returns, and leaves to SQL what it cannot load."""

import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import cfsql
from cfsql import Model
from tests.helpers import internals
from tests.helpers.data import make_order_lines, make_ratings
from tests.helpers.rule_catalog import BOOSTS, CATALOG, CONDITIONS, ITEMS
from tests.helpers.stores import BLENDED_MODEL, build_database

MODELS = {
    "also_bought": (make_ratings, Model.preset("also_bought", where="recent", boost="1 + margin")),
    "max_history": (make_ratings, BLENDED_MODEL.replace(max_history=3)),
    "ease": (make_ratings, Model.preset("ease", l2=5, recency=0.5, because=True)),
    "blended": (make_order_lines, BLENDED_MODEL),
    "again": (make_order_lines, Model.preset("again", auto=False)),
    "together": (make_order_lines, Model.preset("together", auto=False)),
    "trending": (make_order_lines, Model.preset("trending", auto=False)),
}
PREDICTION_MODELS = [
    Model.preset("stars", k=4, min_k=2),
    Model.preset("knn_with_zscore", by="item", k=3),
    Model.preset("pearsonR", by="item", max_p=None, fallback="middle"),
    BLENDED_MODEL,
]


class Stores(NamedTuple):
    """A reader with a warm cache, and a writer on the same rows. A writer always uses SQL."""

    reader: cfsql.Database
    writer: cfsql.Database
    model: Model
    to_item_id: Callable


def format_text_id(item):
    return f"i{item}"


def has_neighbor_table(model):
    return model.similarity not in (None, "own")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("also_bought", int), id="also_bought"),
        pytest.param(("blended", format_text_id), id="text_ids", marks=pytest.mark.slow),
        *(pytest.param((name, int), id=name, marks=pytest.mark.slow) for name in MODELS if name != "also_bought"),
    ],
)
def stores(request, tmp_path_factory):
    name, to_item_id = request.param
    make_interactions, model = MODELS[name]
    interactions = make_interactions()
    interactions["item_id"] = interactions.item_id.map(to_item_id)
    catalog = CATALOG.assign(item_id=CATALOG.item_id.map(to_item_id))[CATALOG.item_id > 102]
    directory = tmp_path_factory.mktemp("cache")
    with build_database(interactions, model, items=catalog, path=directory / "store.duckdb") as writer:
        writer.dismiss({3: [to_item_id(104)], 999: [to_item_id(105)]}, until="1h")
        writer.rate(4, to_item_id(127))  # a new item that is bought after the build
        # Publishing through another model leaves m stale.
        writer.define("other", Model.preset("popular"))
        writer.refresh("other", publish=directory / "live.duckdb")
        with cfsql.connect(directory / "live.duckdb", read_only=True) as reader:
            assert internals.warm_cache(reader, "lists")
            assert internals.warm_cache(reader, "neighbors") == has_neighbor_table(model)
            yield Stores(reader, writer, model, to_item_id)


def assert_same_rows(actual, expected):
    expected = expected.astype(actual.dtypes)  # from SQL, a column's type depends on the NULLs in this list alone
    pd.testing.assert_frame_equal(actual, expected, check_exact=False, rtol=1e-9)


ITEM_LISTS = st.lists(st.sampled_from(ITEMS), max_size=3)
LIST_OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "where": st.sampled_from([*CONDITIONS, {"family": ["mug", "tin", None]}]),
        "boost": st.sampled_from(sorted(BOOSTS)),
        "allow": st.lists(st.sampled_from(ITEMS[:26]), min_size=5),
        "exclude": ITEM_LISTS,
        "recent": ITEM_LISTS,
        "skip": st.integers(0, 5),
        "columns": st.sampled_from([[], ["shade", "title"]]),
        "because": st.booleans(),
        "repeats": st.just(True),
    },
)


# The explicit examples use every option. The generated ones add other combinations.
@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@given(user=st.sampled_from([3, 4, 17, 999, "guest"]), basket=ITEM_LISTS, n=st.integers(1, 30), options=LIST_OPTIONS)
@example(user=4, basket=[104, 128], n=30, options={"boost": "shade", "because": True, "repeats": True, "columns": []})
@example(
    user=999,
    basket=[110, 101, 115],
    n=4,
    options={"where": "shade <> 2", "recent": [127, 110], "exclude": [103], "skip": 2, "columns": ["shade", "title"]},
)
@example(user="guest", basket=[127], n=9, options={"where": {"family": ["mug", "tin", None]}, "allow": ITEMS[3:25]})
def test_cache_matches_sql(stores, user, basket, n, options):
    reader, writer, _, to_item_id = stores
    basket = list(map(to_item_id, basket))
    options = dict(options)
    for key in options.keys() & {"allow", "exclude", "recent"}:
        options[key] = list(map(to_item_id, options[key]))

    def compare_calls(method, subject, call_options):
        actual = getattr(reader, method)(subject, n, "m", **call_options)
        assert_same_rows(actual, getattr(writer, method)(subject, n, "m", **call_options))

    compare_calls("recommend", user, options)
    compare_calls("recommend_for", basket, options)
    if options:
        compare_calls("recommend", user, {})
        compare_calls("recommend_for", basket, {})
    if basket:
        compare_calls("similar_items", basket[0], {key: options[key] for key in options.keys() & {"skip", "columns"}})


def test_common_calls_run_no_sql_and_return_copies(stores, caplog):
    reader, writer, model, to_item_id = stores
    seen_items = set(writer.sql("FROM cf_ratings WHERE user_id = 3").item_id)
    unseen_item = next(item for item in map(to_item_id, ITEMS) if item not in seen_items)
    recent = None if model.similarity == "own" else [unseen_item]
    expected = writer.sql("FROM cf_m_recommend(3, recent := ?)", [recent])
    reader.recommend(3, model="m", where="shade > 1")  # the first use of a condition evaluates it in SQL
    with internals.capture_sql(caplog) as statements:
        modified = reader.recommend(3, model="m", recent=recent)
        modified.loc[0, ["score", "title", "item_id"]] = [9.0, "modified", to_item_id(0)]
        assert_same_rows(reader.recommend(3, model="m", recent=recent), expected)
        reader.recommend(17, model="m", where="shade > 1")
        reader.recommend_for([to_item_id(104), to_item_id(110)], model="m")
        if has_neighbor_table(model):
            reader.similar_items(to_item_id(104), model="m")
    assert statements == []


@pytest.mark.slow
@pytest.mark.parametrize("model", PREDICTION_MODELS, ids=lambda model: model.similarity)
def test_cached_predictions_match_sql(model, tmp_path, caplog):
    path = tmp_path / "store.duckdb"
    build_database(make_ratings(integer=True), model, scale=(1, 5), path=path).close()
    with cfsql.connect(path, read_only=True) as db:
        items = db.sql("FROM cf_m_items").item_id
        pairs = [(user, item) for user in range(1, 9) for item in items]
        expected = db.predict(pairs, "m")
        assert "neighbors" in set(expected.source)
        assert internals.warm_cache(db, "ratings")
        with internals.capture_sql(caplog) as statements:
            actual = [db.predict(user, item, "m") for user, item in pairs]
        assert statements == []
        np.testing.assert_allclose(actual, expected.prediction, rtol=1e-9)
        assert db.predict(999, 101, "m") == db.predict([(999, 101)], "m").prediction[0]


@pytest.mark.slow
@pytest.mark.parametrize("make_interactions", [make_ratings, make_order_lines])
def test_cached_similar_users_match_sql(make_interactions, tmp_path, caplog):
    users = range(1, 9)
    with cfsql.connect(tmp_path / "store.duckdb") as db:
        db.load_ratings(make_interactions())
        expected = {user: db.similar_users(user, 7, skip=user % 2) for user in users}
    with cfsql.connect(tmp_path / "store.duckdb", read_only=True) as db:
        for user in users:
            db.similar_users(user)
        internals.wait_for_cache(db)
        with internals.capture_sql(caplog) as statements:
            for user in users:
                assert_same_rows(db.similar_users(user, 7, skip=user % 2), expected[user])
        assert statements == []
        assert db.similar_users(999).empty


@pytest.mark.slow
def test_cached_column_types_and_tiny_boosts_match_sql(tmp_path):
    values = {"stock": "range", "is_new": "true", "title": "'x'", "tags": "['a']", "size": "{'width': 1}"}
    columns = ", ".join(f"CASE WHEN range % 2 = 0 THEN {value} END AS {name}" for name, value in values.items())
    option_sets = [{"where": where} for where in ("stock IS NULL", "stock IS NOT NULL", "true", "false")]
    option_sets += [{"boost": "1e-12"}, {"boost": "1e-9"}]
    with build_database(make_ratings(), BLENDED_MODEL, path=tmp_path / "store.duckdb") as db:
        db.sql(f"CREATE OR REPLACE TABLE cf_items AS SELECT range AS item_id, {columns} FROM range(101, 126)")
        db.refresh("m", publish=tmp_path / "live.duckdb")
        with cfsql.connect(tmp_path / "live.duckdb", read_only=True) as reader:
            assert internals.warm_cache(reader, "lists")
            assert internals.warm_cache(reader, "neighbors")
            # Modifying the nested values of a result must not modify the cache.
            for result in (reader.recommend(3, 25, "m"), reader.similar_items(102, 25, "m")):
                result.tags.dropna().iloc[0][0] = "changed"
                result["size"].dropna().iloc[0]["width"] = 2
            for options in option_sets:
                expected = db.recommend(3, 6, "m", because=True, **options)
                pd.testing.assert_frame_equal(reader.recommend(3, 6, "m", because=True, **options), expected)
            pd.testing.assert_frame_equal(reader.similar_items(102, 25, "m"), db.similar_items(102, 25, "m"))


@pytest.mark.slow
def test_next_snapshot_is_prefetched_and_cached_dismissal_expires(tmp_path, monkeypatch, caplog):
    snapshot_path = tmp_path / "live.duckdb"
    with build_database("a: x; b: x p q; c: x p", "also_bought", path=tmp_path / "store.duckdb") as db:
        db.dismiss([("a", "p")], until="1h")
        db.refresh("m", publish=snapshot_path)
        with cfsql.connect(snapshot_path, read_only=True) as reader:
            assert internals.warm_cache(reader, "lists")
            assert list(reader.recommend("a", model="m").item_id) == ["q"]
            db.rate("b", "r")
            db.refresh("m")
            internals.wait_for_prefetch(reader, snapshot_path)
            with internals.capture_sql(caplog) as statements:
                assert list(reader.recommend("a", model="m").item_id) == ["q", "r"]
            assert not any("cf_" in statement for statement in statements)
            internals.advance_cache_clock(monkeypatch, 7200)
            assert list(reader.recommend("a", model="m").item_id) == ["p", "q", "r"]


@pytest.mark.slow
def test_model_over_memory_limit_is_served_by_sql(tmp_path, caplog):
    path = tmp_path / "store.duckdb"
    with build_database("a: x; b: x p", "also_bought", path=path) as db:
        db.load_items(pd.DataFrame({"id": ["x", "p"], "text": "long " * 3_000_000}))
    for memory_limit, is_cached in (("100MB", False), ("1GB", True)):
        with cfsql.connect(path, read_only=True, memory_limit=memory_limit) as db:
            assert internals.warm_cache(db, "lists") == is_cached
            with internals.capture_sql(caplog) as statements:
                assert list(db.recommend("a", model="m", columns=[]).item_id) == ["p"]
            assert bool(statements) != is_cached


LAZY_IMPORT_SCRIPT = """
import sys
import cfsql

_, path, *cache_modules = sys.argv
db = cfsql.connect(path, read_only=True)
db.recommend(1, model="m")
assert not any(module in sys.modules for module in cache_modules)
for _ in range(20):
    db.recommend(1, model="m")
    db.similar_items(101, model="m")
    db.predict(1, 101, "m")
db.close()
assert all(module in sys.modules for module in cache_modules)
assert "numba" not in sys.modules
"""


@pytest.mark.slow
def test_cache_is_imported_lazily_and_imports_no_numba(one_model_path):
    command = [sys.executable, "-c", LAZY_IMPORT_SCRIPT, one_model_path, *internals.CACHE_MODULES]
    subprocess.run(command, check=True, timeout=120)
