"""Combinations of list rules on every interface, against `rule_oracle`."""

import json
from dataclasses import dataclass, replace

import pandas as pd
import pytest

import cfsql
from cfsql import Model
from tests.helpers import internals
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_order_lines, make_ratings
from tests.helpers.rule_catalog import CATALOG, ITEMS, NEW_ITEMS
from tests.helpers.rule_oracle import SortKey, apply_rules
from tests.helpers.stores import BLENDED_MODEL, get_rows

UNKNOWN_USER = 999
USERS = [3, 8, UNKNOWN_USER]
BASKET = [104, 128]
MODELS = {
    "also_bought": (make_ratings, Model.preset("also_bought", store=6)),
    "blended": (make_order_lines, BLENDED_MODEL),
    "again": (make_order_lines, Model.preset("again", auto=False)),
    "together": (make_order_lines, Model.preset("together", auto=False)),
    "trending": (make_order_lines, Model.preset("trending", auto=False, new_items=0)),
    "user_pearson": (make_ratings, Model.preset("user_pearson", store=6)),
}
MODELS_WITHOUT_NEW_ITEMS = ("again", "user_pearson")


@dataclass(frozen=True, kw_only=True)
class Scenario:
    model_rules: dict  # settings of the model
    catalog_rules: dict  # call options that macros do not accept
    macro_rules: dict  # call options that macros accept too
    dismissed: list
    n: int
    engine: str


SCENARIOS = {
    "recent": Scenario(
        model_rules={"where": "recent", "max_per": {"family": 2}, "new_items": 1},
        catalog_rules={"boost": "1 + margin"},
        macro_rules={"recent": [127, 110], "exclude": [103, 107], "skip": 1},
        dismissed=[102, 126],
        n=5,
        engine="kernel",
    ),
    "allow": Scenario(
        model_rules={"boost": "shade", "new_items": 2},
        catalog_rules={"where": "shade <> 2", "max_per": {"family": 1}},
        macro_rules={"allow": ITEMS[8:]},
        dismissed=[111],
        n=8,
        engine="sql",
    ),
    "all_rules": Scenario(
        model_rules={"where": "shade <> 2", "boost": "1 + margin", "max_per": {"family": 2, "shade": 2}},
        catalog_rules={"where": "recent", "boost": "shade", "max_per": {"family": 1}},
        macro_rules={"allow": ITEMS[3:], "recent": [105], "exclude": [112], "skip": 2},
        dismissed=[106, 109, 120],
        n=3,
        engine="sql",
    ),
    "stored_list": Scenario(
        model_rules={"where": "recent", "new_items": 2},
        catalog_rules={},
        macro_rules={"skip": 3},
        dismissed=[],
        n=2,
        engine="kernel",
    ),
}


class RuleChecker:
    """Compares model m, which has the scenario's rules, with `apply_rules` on model `plain`, which has none."""

    def __init__(self, db, scenario):
        self.db = db
        self.scenario = scenario
        self.call_rules = scenario.macro_rules | scenario.catalog_rules
        self.has_lift = bool(db.models()["plain"].lift)
        self.item_statistics = db.sql("FROM cf_plain_items").set_index("item_id")
        self.new_item_popularity = {}
        if scenario.model_rules.get("new_items"):
            self.new_item_popularity = dict(get_rows(db.sql("FROM cf_m_new"), "item_id", "demand"))
        self.unfiltered = {user: self.read_unfiltered_list(user) for user in USERS}

    def read_unfiltered_list(self, user):
        """Read every item for `user` in a transaction that stores the recent items, then roll it back."""
        with pytest.raises(InterruptedError), self.db.transaction():
            self.db.sql("DELETE FROM cf_dismissed")
            for item in self.call_rules.get("recent", ()):
                self.db.record(user, item)
            recommendations = self.db.recommend(user, 99, "plain", allow=ITEMS)
            raise InterruptedError
        return recommendations

    def compute_expected(self, unfiltered, call_rules, dismissed=()):
        statistics = self.item_statistics
        popularity_scores = statistics.get("demand", statistics.n_ratings)
        known_keys = {}
        new_keys = {}
        for item, score, source in get_rows(unfiltered, "item_id", "score", "source"):
            keys = new_keys if source == "new" else known_keys
            if pd.notna(score):
                keys[item] = SortKey(True, score)
            elif source == "new":
                popularity = self.new_item_popularity.get(item, 1)
                keys[item] = SortKey(False, popularity, (-popularity,))
            else:
                keys[item] = SortKey(self.has_lift, popularity_scores[item], (statistics.popularity[item],))
        return apply_rules(known_keys, new_keys, self.scenario.n, self.scenario.model_rules, call_rules, dismissed)

    def compute_user_list(self, user, call_rules):
        return self.compute_expected(self.unfiltered[user], call_rules, self.scenario.dismissed)

    def call_macro(self, name, positional, rules):
        """Call the macro cf_m_`name`. Each rule that `positional` does not use becomes a named argument."""
        named = [f"{key} := ${key}" for key in rules if f"${key}" not in positional]
        arguments = ", ".join([positional, f"n := {self.scenario.n}", *named])
        return self.db.sql(f"FROM cf_m_{name}({arguments})", rules)

    def check_python_calls(self, export_path):
        n = self.scenario.n
        batch_rules = dict(self.call_rules)
        for key in batch_rules.keys() & {"exclude", "recent"}:
            batch_rules[key] = dict.fromkeys(USERS, batch_rules[key])
        batch = self.db.recommend(USERS, n, "m", **batch_rules)
        self.db.export(export_path, model="m", n=n, columns=["title"], **batch_rules)
        exported = pd.read_parquet(export_path)
        assert list(exported.columns) == ["user_id", "rank", "item_id", "score", "source", "title"]

        columns = ["user_id", "rank", "item_id", "score"]
        for user in USERS:
            expected = self.compute_user_list(user, self.call_rules)
            single = self.db.recommend(user, n, "m", **self.call_rules)
            assert get_rows(single, "rank", "item_id") == list(enumerate(expected, self.call_rules.get("skip", 0) + 1))
            assert_frames_close(batch[batch.user_id == user][columns], single[columns])
            assert list(exported[exported.user_id == user].item_id) == ([] if user == UNKNOWN_USER else expected)

    def check_user_macros(self):
        rules = self.scenario.macro_rules
        for user in USERS:
            if "allow" in rules:
                actual = self.call_macro("recommend_among", f"{user}, $allow", rules)
            else:
                actual = self.call_macro("recommend", str(user), rules)
            assert list(actual.item_id) == self.compute_user_list(user, rules)

    def check_calls_without_options(self):
        """Check the call that reads a stored list when that list is valid."""
        for user in USERS:
            assert list(self.db.recommend(user, self.scenario.n, "m").item_id) == self.compute_user_list(user, {})

    def check_basket(self):
        macro_rules = self.scenario.macro_rules
        unfiltered = self.db.recommend_for(BASKET, 99, "plain", allow=ITEMS, recent=macro_rules.get("recent"))
        actual = self.db.recommend_for(BASKET, self.scenario.n, "m", **self.call_rules)
        assert list(actual.item_id) == self.compute_expected(unfiltered, self.call_rules)
        actual = self.call_macro("recommend_for", str(BASKET), macro_rules)
        assert list(actual.item_id) == self.compute_expected(unfiltered, macro_rules)

    def check_similar_items(self):
        scenario = self.scenario
        known_keys = {}
        new_keys = {}
        unfiltered = self.db.similar_items(104, 99, "plain", allow=ITEMS)
        for item, similarity in get_rows(unfiltered, "neighbor_id", "similarity"):
            keys = new_keys if item in NEW_ITEMS else known_keys
            keys[item] = SortKey(True, similarity)
        macro_rules = {key: value for key, value in scenario.macro_rules.items() if key != "recent"}
        call_rules = macro_rules | scenario.catalog_rules
        for actual, rules in [
            (self.db.similar_items(104, scenario.n, "m", **call_rules), call_rules),
            (self.call_macro("similar", "104", macro_rules), macro_rules),
        ]:
            expected = apply_rules(known_keys, new_keys, scenario.n, scenario.model_rules, rules)
            assert list(actual.neighbor_id) == expected


def format_flags(rules):
    flags = []
    for key, value in rules.items():
        if key == "max_per":
            flags += [f"--max-per={column}={cap}" for column, cap in value.items()]
        elif isinstance(value, list):
            flags.append(f"--{key}={','.join(map(str, value))}")
        else:
            flags.append(f"--{key}='{value}'")
    return " ".join(flags)


def build_models(db, model_name, scenario):
    make_interactions, model = MODELS[model_name]
    db.load_ratings(make_interactions())
    db.load_items(CATALOG)
    plain_model = model.replace(store=0)
    if model_name == "trending":  # which matches new items only if new_items > 0
        plain_model = plain_model.replace(new_items=scenario.model_rules.get("new_items", 0))
    db.define("plain", plain_model)
    db.define("m", model.replace(**scenario.model_rules))
    db.dismiss({8: scenario.dismissed})
    db.refresh("plain")
    db.refresh("m", engine=scenario.engine)
    db.dismiss({3: scenario.dismissed, UNKNOWN_USER: scenario.dismissed}, until="1h")


# Each model has one scenario with `recent` and one without.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_name", "scenario_name"),
    [
        ("also_bought", "all_rules"),
        ("also_bought", "stored_list"),
        ("blended", "recent"),
        ("blended", "allow"),
        ("again", "recent"),
        ("again", "stored_list"),
        ("together", "all_rules"),
        ("together", "allow"),
        ("trending", "recent"),
        ("trending", "stored_list"),
        ("user_pearson", "all_rules"),
        ("user_pearson", "allow"),
    ],
)
def test_every_interface_applies_combined_rules(model_name, scenario_name, tmp_path, monkeypatch, run):
    scenario = SCENARIOS[scenario_name]
    if model_name in MODELS_WITHOUT_NEW_ITEMS:
        scenario = replace(scenario, model_rules=scenario.model_rules | {"new_items": 0})
    internals.force_engine(monkeypatch, scenario.engine)
    with cfsql.connect(tmp_path / "store.duckdb") as db:
        build_models(db, model_name, scenario)
        checker = RuleChecker(db, scenario)
        checker.check_python_calls(tmp_path / "lists.parquet")
        checker.check_user_macros()
        checker.check_basket()
        if "recent" not in scenario.macro_rules:
            checker.check_calls_without_options()
        if db.models()["m"].by == "item":
            checker.check_similar_items()

    output = run(f"recommend store.duckdb 3 -n {scenario.n} -m m --format json {format_flags(checker.call_rules)}")
    expected = checker.compute_user_list(3, checker.call_rules)
    assert expected
    assert [row["item_id"] for row in json.loads(output)] == expected
