"""After any sequence of writes, refreshes and reconnects, the API, macros, stored lists and a first build agree."""

import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import cfsql
from cfsql import Model
from tests.helpers.assertions import assert_frames_close
from tests.helpers.stores import read_rows, read_table

MODELS = {
    "top": Model.preset("top"),
    "stars": Model.preset("stars", store=4),
    "recent": Model.preset("walk", recency=0.5, store=4, because=True, where="stock > 0"),
    "people": Model.preset("user_pearson", k=3, store=4),
}
USERS = st.sampled_from([1, 2, 3, 4, 5, 1, 2, 3, "guest"])
ITEMS = st.sampled_from([*range(1, 9), *range(1, 9), "007"])
RATINGS = st.integers(1, 5)
LIST_COLUMNS = ["user_id", "rank", "item_id", "score", "source"]


def get_id_types(db):
    return db.sql("DESCRIBE cf_ratings").set_index("column_name").column_type


def copy_inputs(source_db, target_db):
    """Copy the ratings and the catalog, with the id types of `source_db`, which stay text once they were text."""
    id_types = get_id_types(source_db)
    for column, pair in (("user_id", ("text", 0)), ("item_id", (0, "text"))):
        if id_types[column] == "VARCHAR":
            target_db.rate(*pair)
            target_db.unrate(*pair)
    rows = read_rows(source_db, "SELECT user_id, item_id, rating::VARCHAR, rated_at::VARCHAR FROM cf_ratings")
    placeholders = ", ".join("(?, ?, ?, ?)" for _ in rows)
    target_db.sql(f"INSERT INTO cf_ratings VALUES {placeholders}", [value for row in rows for value in row])
    target_db.load_items(source_db.sql("FROM cf_items"))


class StoreMachine(RuleBasedStateMachine):
    """`expected_ratings` has each (user, item) pair's rating according to the docs, or None for a purchase."""

    def __init__(self):
        super().__init__()
        self.model_name = None
        self.expected_ratings = {}
        self.directory = tempfile.TemporaryDirectory()
        self.path = Path(self.directory.name) / "store.duckdb"
        self.db = cfsql.connect(self.path)

    def teardown(self):
        self.db.close()
        self.directory.cleanup()

    @initialize(model_name=st.sampled_from(list(MODELS)), seed=st.integers(0, 9))
    def build_store(self, model_name, seed):
        self.model_name = model_name
        pairs = [(user, item) for user in range(1, 6) for item in range(1, 9) if (user * item + seed) % 3]
        ratings = {(user, item): 1 + (user * 3 + item * item + seed) % 5 for user, item in pairs}
        self.load_ratings(ratings, has_ratings=True)
        self.db.load_items(pd.DataFrame({"item_id": range(1, 9), "stock": 1}))
        self.db.define(self.model_name, MODELS[self.model_name])
        self.refresh_model(in_copy=False, engine="sql", user=1)

    @rule(ratings=st.dictionaries(st.tuples(USERS, ITEMS), RATINGS, min_size=1, max_size=4), has_ratings=st.booleans())
    def load_ratings(self, ratings, has_ratings):
        if has_ratings:
            self.db.load_ratings([(user, item, rating) for (user, item), rating in ratings.items()])
        else:
            self.db.load_ratings(list(ratings))
        for (user, item), rating in ratings.items():
            self.expect_rating(user, item, rating if has_ratings else None)

    @rule(user=USERS, item=ITEMS, rating=st.none() | RATINGS)
    def rate_item(self, user, item, rating):
        id_types = get_id_types(self.db)
        is_text_user_refused = user == "guest" and id_types.user_id == "BIGINT"
        is_text_item_refused = item == "007" and id_types.item_id == "BIGINT"
        if is_text_user_refused or is_text_item_refused:
            with pytest.raises(cfsql.DataError, match="not an integer"):
                self.db.rate(user, item, rating)
        else:
            self.db.rate(user, item, rating)
            self.expect_rating(user, item, rating)
        self.check_user(user)

    @rule(user=USERS, refreshes_between=st.booleans())
    def purchase_and_unrate_top_item(self, user, refreshes_between):
        for item in self.db.recommend(user, 1, self.model_name).item_id:
            self.rate_item(user, item, None)
            if refreshes_between:
                self.refresh_model(in_copy=False, engine="sql", user=user)
            self.unrate_item(user, item)

    @precondition(lambda self: sum(rating is not None for rating in self.expected_ratings.values()) > 1)
    @rule(user=USERS, item=ITEMS)
    def unrate_item(self, user, item):
        pair = (str(user), str(item))
        assert self.db.unrate(user, item) == (pair in self.expected_ratings)
        self.expected_ratings.pop(pair, None)
        self.check_user(user)

    @rule(user=USERS, item=ITEMS, stock=st.integers(0, 1))
    def update_with_plain_sql(self, user, item, stock):
        self.db.sql("UPDATE cf_ratings SET rating = 6 - rating WHERE user_id::VARCHAR = ?", [str(user)])
        self.db.sql("UPDATE cf_items SET stock = ? WHERE item_id::VARCHAR = ?", [stock, str(item)])
        for (user_id, item_id), rating in self.expected_ratings.items():
            if rating is not None and user_id == str(user):
                self.expected_ratings[user_id, item_id] = 6 - rating
        self.check_user(user)

    @rule(user=USERS)
    def reopen_store(self, user):
        self.db.close()
        self.db = cfsql.connect(self.path)
        self.check_user(user)

    @rule(in_copy=st.booleans(), engine=st.sampled_from(["sql", "kernel"]), user=USERS)
    def refresh_model(self, in_copy, engine, user):
        name = self.model_name
        if in_copy:
            cfsql.refresh(self.path, name, engine=engine)
        else:
            self.db.refresh(name, engine=engine)
        assert {status.model: status.pending for status in self.db.status().models}[name] is None
        stored_lists = read_table(self.db, f"cf_{name}_recommendations")
        live_lists = self.db.recommend(n=MODELS[name].store, model=name, exclude=[])
        assert_frames_close(stored_lists[LIST_COLUMNS], live_lists[LIST_COLUMNS])
        self.check_against_first_build()
        self.check_user(user)

    def expect_rating(self, user, item, rating):
        """Update `expected_ratings`. A purchase does not replace a rating."""
        pair = (str(user), str(item))
        if rating is not None or pair not in self.expected_ratings:
            self.expected_ratings[pair] = rating

    def check_against_first_build(self):
        name = self.model_name
        with cfsql.connect() as expected_db:
            copy_inputs(self.db, expected_db)
            expected_db.define(name, MODELS[name])
            expected_db.refresh(name, engine="sql")
            for table in (f"cf_{name}_recommendations", f"cf_{name}_neighbors"):
                assert_frames_close(read_table(self.db, table), read_table(expected_db, table))

    def check_user(self, user):
        db = self.db
        name = self.model_name
        rows = read_rows(db, "SELECT user_id::VARCHAR, item_id::VARCHAR, rating FROM cf_ratings")
        assert {(user_id, item_id): rating for user_id, item_id, rating in rows} == self.expected_ratings

        live_list = db.sql(f"FROM cf_{name}_recommend(?, n := 4)", [user]).drop(columns="user_id")
        for result in (db.recommend(user, 4, name), db.recommend([user], 4, name)):
            assert_frames_close(result.drop(columns="user_id"), live_list)
        stored_list = db.sql(f"FROM cf_{name}_stored(?, n := 4)", [user])
        if len(stored_list):
            assert_frames_close(stored_list.drop(columns="user_id"), live_list)
        assert not any((str(user), str(item)) in self.expected_ratings for item in live_list.item_id)
        assert abs(db.predict(user, 3, name) - db.predict([(user, 3)], name).prediction[0]) < 1e-9


TestStoreMachine = pytest.mark.slow(StoreMachine.TestCase)
TestStoreMachine.settings = settings(max_examples=8, stateful_step_count=10)
