"""The models of the contract suite, the routes that each must use, and the comparison with the oracle."""

import copy
import logging
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from cfsql.serving.planner import Route
from tests.helpers.data import make_ratings
from tests.helpers.oracle import BlendedOracle, Oracle
from tests.helpers.rule_catalog import CATALOG
from tests.helpers.stores import BLENDED_MODEL, get_rows

RATINGS = make_ratings()
SCALE = (1, 5)
# `title` is the only text, and so the only source of words.
ITEMS = CATALOG[["item_id", "title", "shade"]].assign(labels=[[item % 11, 20 + item % 13] for item in CATALOG.item_id])
USERS = sorted(RATINGS.user_id.unique().tolist())
SAMPLE_USERS = USERS[:3]
STORED_LENGTH = 8
LIVE_LENGTH = 14  # longer than the stored lists, and than most users' supported items
ARRAY_ROUTES = {Route.CACHE, Route.KERNEL_BATCH}
STORED_ROUTES = {Route.STORED_MACRO, Route.STORED_BATCH}


@dataclass(frozen=True)
class Case:
    model: Model
    routes: set  # those that must answer. A call that suits another falls back to SQL.

    @cached_property
    def oracle(self):
        if self.model.lift:
            return BlendedOracle(RATINGS, self.model, SCALE, dict(get_rows(ITEMS, "item_id", "title")))
        return Oracle(RATINGS, self.model, SCALE)

    def list_items(self, user, n=None, **settings):
        """Return the user's top `n` or all (item, score), under `exclude_seen_by` and with changed `settings`."""
        model = self.model.replace(**settings)
        oracle = copy.copy(self.oracle)
        oracle.model = model
        seen_items = set(RATINGS.item_id[RATINGS.user_id == user])
        rows = oracle.recommend(user, len(ITEMS))
        for column in model.exclude_seen_by or ():
            seen_values = set().union(*(get_values(item, column) for item in seen_items))
            rows = [
                (item, score)
                for item, score in rows
                if item in seen_items or not get_values(item, column) & seen_values
            ]
        return rows[:n]


def get_values(item, column):
    cell = ITEMS.set_index("item_id")[column][item]
    if isinstance(cell, list):
        return set(cell)
    return set() if pd.isna(cell) else {cell}


CASES = {
    "also_bought": Case(Model.preset("also_bought", keep=2, store=STORED_LENGTH), set(Route)),
    "blended": Case(BLENDED_MODEL.replace(store=STORED_LENGTH), set(Route)),
    "next": Case(BLENDED_MODEL.replace(self_weight=1.2, two_hop_weight=1.5, repeats=True), set(Route)),
    "penalized": Case(Model.preset("also_bought", keep=4, popularity_penalty=0.6, store=STORED_LENGTH), set(Route)),
    "varied": Case(
        BLENDED_MODEL.replace(popularity_penalty=0.5, exclude_seen_by="labels", match_on="shade"), set(Route)
    ),
    "popular": Case(Model.preset("popular", store=STORED_LENGTH), set(Route)),
    "item_mean": Case(Model.preset("stars", auto=False, k=4, store=STORED_LENGTH), set(Route) - ARRAY_ROUTES),
    "user_sum": Case(
        Model(by="user", aggregate="sum", keep=2, store=STORED_LENGTH), set(Route) - ARRAY_ROUTES - STORED_ROUTES
    ),
}

SLOW_CASES = ("next", "penalized", "varied")
CASE_NAMES = [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_CASES else name for name in CASES]


def build_store(path, case, engine):
    """Build the case's model under the name m, and assert that `engine` built it."""
    with cfsql.connect(path) as db:
        db.load_ratings(RATINGS, scale=SCALE)
        db.load_items(ITEMS)
        db.define("m", case.model)
        assert db.refresh("m", engine=engine)["m"].engine == getattr(engine, "name", engine)


def assert_matches_oracle(lists, case, users, n):
    """Assert that `lists` has exactly the oracle's top `n` for each of `users`, in that order."""
    assert_lists_equal(lists, {user: case.list_items(user, n) for user in users})


def assert_lists_equal(lists, rows_by_user):
    """Assert that `lists` has exactly each user's (item, score), in that order."""
    expected = [
        (user, rank, item, score) for user, rows in rows_by_user.items() for rank, (item, score) in enumerate(rows, 1)
    ]
    assert get_rows(lists, "user_id", "rank", "item_id") == [(user, rank, item) for user, rank, item, _ in expected]
    assert lists.score.astype(float).tolist() == pytest.approx([score for *_, score in expected], 1e-6, nan_ok=True)
    assert (lists.source == "popular").tolist() == lists.score.isna().tolist()


@contextmanager
def record_routes(caplog):
    """Yield a list that has the route of each answer once the block ends."""
    routes = []
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "cfsql.route"):
        yield routes
    routes.extend(record.route for record in caplog.records if record.name == "cfsql.route")
