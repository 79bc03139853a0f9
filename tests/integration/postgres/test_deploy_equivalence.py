"""Deployed functions return the same rows as the store."""

import os
import random
import uuid
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import cfsql
from cfsql import Model
from tests.helpers.data import make_order_lines, make_ratings
from tests.helpers.deployments import (
    APP_URL,
    call_function,
    connect_as_application,
    copy_rows,
    deploy_model,
    fetch_basket_recommendations,
    fetch_recommendations,
)
from tests.helpers.stores import BLENDED_MODEL, build_database, read_rows

MODELS = {
    "top": BLENDED_MODEL,
    "also_bought": Model.preset("also_bought", keep=6),
    "trending": Model.preset("trending", auto=False),
    "together": Model.preset("together", auto=False, order_life=0.5),
    "again": Model.preset("again", auto=False, trend=(0.1, 0.2, 0.3, 0.1, 0.2), lift=2),
    "ease": Model.preset("ease", l2=3, keep=8, recency=0.5),
    "counts": Model.preset("tfidf", event_weights={"view": 0, "other": 2}, min_rating=2),
}
RULES = {
    "where": {"where": "'sale' IN tags OR margin > 0.3"},
    "boost": {"boost": "round(margin, 1) * 2"},
    "max_per": {"max_per": {"aisle": 2}},
    "two caps": {"max_per": {"aisle": 2, "tags": 3}},
    "new_items": {"new_items": 2},
    "because": {"because": True},
    "repeats": {"repeats": True},
    "max_history": {"max_history": 3},
    "allow": {"allow": range(104, 129)},
    "exclude": {"exclude": [103, 105]},
}
# For each SQL type, a function from an integer to an id of that type.
ID_CONVERTERS = {
    "integer": int,
    "numeric(20, 2)": int,
    "varchar(9)": lambda number: f"{'aB_'[number % 3]}'{number}",
    "uuid": lambda number: str(uuid.UUID(int=int(number) * 7919**9 % 2**128)),
}
# The columns of each kind of history, besides the ids.
HISTORY_COLUMNS = {
    "events": {"time": "timestamptz", "order_id": "bigint", "event": "text", "quantity": "numeric(6, 1)"},
    "orders": {"time": "date", "order_id": "text", "quantity": "integer"},
    "reviewed orders": {"time": "timestamp", "order_id": "bigint", "rating": "smallint"},
    "ratings": {"time": "bigint", "rating": "real"},
    "purchases": {},
}
ROWS_AFTER_DEPLOYMENT = 40


@pytest.fixture
def app(server, postgres_url, monkeypatch):
    with connect_as_application(server, postgres_url, monkeypatch) as connection:
        yield connection


def make_history(seed, column_types, to_id):
    frame = make_order_lines(seed, size=400)
    frame["rating"] = pd.array(np.random.default_rng(seed).choice([1, 3, 4, 5, None], len(frame)), "Int64")
    if "rating" in column_types:  # of two ratings at one time, the later row counts, and a table has no row order
        frame = frame.drop_duplicates(["user_id", "item_id", "time"])
    frame.loc[frame.index[::97], "time"] = pd.Timestamp("2099-01-01")
    if column_types.get("time") == "date":
        frame["time"] = frame.time.dt.normalize()
    frame["time"] = frame.time.dt.tz_localize("UTC").astype("datetime64[s, UTC]")
    if column_types.get("time") == "bigint":
        frame["time"] = frame.time.astype("int64")
    frame.loc[frame.index[-3:], ["user_id", "item_id"]] = [(99, 101), (99, 127), (1, 140)]  # unknown to the model
    for column in ("user_id", "item_id"):
        ids = [None if pd.isna(number) else to_id(number) for number in frame[column]]
        frame[column] = pd.Series(ids, frame.index, object)
    return frame[["user_id", "item_id", *column_types]]


def make_catalog(to_id):
    rows = [
        {
            "item_id": to_id(number),
            "title": f"kind{number % 4} sort{number % 5}",
            "margin": number % 7 / 10,
            "aisle": number % 5 or None,
            "tags": ["sale"] * (number % 3),
        }
        for number in range(101, 130)
    ]
    return pd.DataFrame(rows)


def make_model(model_name, rule_names, to_id):
    overrides = {}
    for rule_name in sorted(rule_names):
        overrides |= RULES[rule_name]
    for setting in overrides.keys() & {"allow", "exclude"}:
        overrides[setting] = [to_id(number) for number in overrides[setting]]
    return Model.with_overrides(vars(MODELS[model_name]) | overrides)


def format_cells(column):
    return [None if pd.isna(value) else str(value).removesuffix(".0") for value in column]


def assert_same_rows(actual, expected):
    """Compare the columns that both frames have, which must include the rank and the id."""
    assert {"rank", "item_id", "neighbor_id"} & set(actual) <= set(expected)
    for column in set(actual) & set(expected):
        if column in ("score", "similarity"):
            np.testing.assert_allclose(actual[column].astype(float), expected[column].astype(float), rtol=1e-9)
        else:
            assert format_cells(actual[column]) == format_cells(expected[column]), column


def assert_functions_match_store(app, model_name, history_kind, id_type, rule_names, seed):
    to_id = ID_CONVERTERS[id_type]
    column_types = {"user_id": id_type, "item_id": id_type} | HISTORY_COLUMNS[history_kind]
    definitions = ", ".join(f"{name} {sql_type}" for name, sql_type in column_types.items())
    app.execute(f"DROP TABLE IF EXISTS orders; CREATE TABLE orders ({definitions})")
    history = make_history(seed, HISTORY_COLUMNS[history_kind], to_id)
    copy_rows(app, history[:-ROWS_AFTER_DEPLOYMENT], "orders")
    with cfsql.connect() as db:
        db.set_source("ratings", APP_URL, table="orders")
        db.load_items(make_catalog(to_id))
        db.define("m", make_model(model_name, rule_names, to_id))
        db.refresh("m")
        db.dismiss({to_id(1): [to_id(101), to_id(102)], to_id(98): [to_id(101)]})
        db.dismiss({to_id(2): [to_id(101)]}, until=timedelta(days=1))
        db.deploy(APP_URL, "m")
        for number, n in ((101, 10), (107, 2), (128, 4), (150, 3)):
            item = to_id(number)
            assert_same_rows(call_function(app, "cf_m_similar", str(item), n), db.similar_items(item, n, "m"))
        copy_rows(app, history[-ROWS_AFTER_DEPLOYMENT:], "orders")
        db.load_ratings(history)
        for number, n in ((1, 10), (2, 30), (3, 1), (4, 2), (5, 5), (98, 10), (99, 10)):
            user = to_id(number)
            assert_same_rows(fetch_recommendations(app, "m", user, n), db.recommend(user, n, "m"))
        for numbers in ([], [101, 101, 150], [102, 104, 106, 110, 128]):
            items = [to_id(number) for number in numbers]
            assert_same_rows(fetch_basket_recommendations(app, "m", items, 8), db.recommend_for(items, 8, "m"))


@pytest.mark.parametrize(
    ("model_name", "history_kind", "id_type", "rule_names"),
    [
        ("top", "events", "varchar(9)", {"where", "boost", "two caps", "new_items", "because", "max_history"}),
        pytest.param("again", "orders", "uuid", set(), marks=pytest.mark.slow),
    ],
)
def test_functions_match_store(app, model_name, history_kind, id_type, rule_names):
    assert_functions_match_store(app, model_name, history_kind, id_type, rule_names, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_name", MODELS)
def test_functions_match_store_under_random_rules(app, model_name):
    history_kinds = [
        kind for kind, column_types in HISTORY_COLUMNS.items() if "order_id" in column_types or model_name != "together"
    ]

    generator = random.Random(model_name)
    for seed in range(int(os.environ.get("CFSQL_EXAMPLES", 2))):
        rule_names = {name for name in RULES if generator.random() < 0.4}
        history_kind = generator.choice(history_kinds)
        id_type = generator.choice(list(ID_CONVERTERS))
        print(history_kind, id_type, sorted(rule_names))  # shown if the example fails
        assert_functions_match_store(app, model_name, history_kind, id_type, rule_names, seed)


@pytest.mark.slow
@pytest.mark.parametrize("make_rows", [make_ratings, make_order_lines])
def test_functions_match_store_that_was_loaded_from_a_frame(server, make_rows):
    history = make_rows()
    with build_database(history, "also_bought") as db:
        deploy_model(server, db, "m", history)
        assert_same_rows(fetch_recommendations(server, "m", 1, 5), db.recommend(1, 5, "m"))
        assert_same_rows(fetch_basket_recommendations(server, "m", [101, 102], 5), db.recommend_for([101, 102], 5, "m"))


@pytest.mark.slow
def test_statuses_and_cancellations_apply(app, empty_db):
    app.execute("""CREATE TABLE lines AS SELECT * FROM (VALUES
        (1, 'a', 'x', 'purchase', 3, 'paid', DATE '2024-01-01', TIME '10:00'),
        (1, 'a', 'w', 'purchase', 1, 'paid', '2024-01-01', '09:00'),
        (1, 'a', 'x', 'cancelled', NULL, 'paid', '2024-01-02', NULL),
        (2, 'a', 'y', 'purchase', 1, 'failed', '2024-01-03', '10:00'),
        (5, 'a', 'v', 'purchase', 1, 'paid', '2024-01-01', '11:00'),
        (3, 'b', 'x', 'purchase', 1, 'paid', '2024-01-01', '10:00'),
        (3, 'b', 'y', 'purchase', 1, 'paid', '2024-01-01', '10:00'),
        (3, 'b', 'v', 'purchase', 1, 'paid', '2024-01-01', '10:00'),
        (4, 'c', 'w', 'purchase', 1, 'paid', '2024-01-01', '10:00'),
        (4, 'c', 'q', 'purchase', 1, 'paid', '2024-01-01', '10:00')
    ) t(order_id, customer, sku, type, quantity, state, date, time)""")
    empty_db.set_source("ratings", APP_URL, table="lines")
    empty_db.define("top", Model.preset("also_bought", recency=1))
    empty_db.refresh("top")
    empty_db.deploy(APP_URL)
    query = "SELECT item_id, score FROM cf_top_recommend('a')"
    expected = [("y", pytest.approx(0.5**0.5)), ("q", pytest.approx(0.5**1.5))]
    assert read_rows(empty_db, query) == expected
    assert app.execute(query).fetchall() == expected
