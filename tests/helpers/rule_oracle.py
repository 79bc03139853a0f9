"""The list rules as plain loops over the items of `rule_catalog`. This module shares no code with cfsql."""

from collections import Counter
from typing import NamedTuple

import pandas as pd

from tests.helpers.rule_catalog import ATTRIBUTES, BOOSTS, CONDITIONS, ITEMS


class SortKey(NamedTuple):
    """The position of an item before any rule. Scored items precede the backfill."""

    is_scored: bool
    score: float
    tie_break: tuple = ()


def _compute_boost(item, rule_sets):
    boost = 1
    for rules in rule_sets:
        if "boost" in rules and pd.notna(factor := BOOSTS[rules["boost"]][item]):
            boost *= factor
    return boost


def _is_candidate(item, rule_sets):
    for rules in rule_sets:
        if "where" in rules and not CONDITIONS[rules["where"]][item]:
            return False
        if item not in rules.get("allow", ITEMS) or item in rules.get("exclude", ()):
            return False
    return True


def _rank_candidates(sort_keys, rule_sets):
    def compute_position(item):
        key = sort_keys[item]
        return -key.is_scored, -round(key.score * _compute_boost(item, rule_sets), 8), key.tie_break, item

    return sorted((item for item in sort_keys if _is_candidate(item, rule_sets)), key=compute_position)


def _apply_caps(items, rule_sets):
    caps = {}
    for rules in rule_sets:
        for column, cap in rules.get("max_per", {}).items():
            caps[column] = min(cap, caps.get(column, cap))
    accepted = []
    counts = Counter()
    for item in items:
        groups = [(column, ATTRIBUTES[column][item]) for column in caps if pd.notna(ATTRIBUTES[column][item])]
        if all(counts[column, value] < caps[column] for column, value in groups):
            accepted.append(item)
            counts.update(groups)
    return accepted


def apply_rules(known_keys, new_keys, n, model_rules, call_rules, dismissed=()):
    """Return the expected item ids of one list.

    `known_keys` and `new_keys` are {item: SortKey} for items with and without interactions.
    """
    rule_sets = [model_rules, call_rules, {"exclude": dismissed}]
    new_count = model_rules.get("new_items", 0)
    ranked_new = _rank_candidates(new_keys, rule_sets)
    reserved = _apply_caps(ranked_new, rule_sets)[:new_count]
    candidates = reserved + _rank_candidates(known_keys, rule_sets)
    if "allow" in call_rules:
        candidates += [item for item in ranked_new if item not in reserved]
    others = _apply_caps(candidates, rule_sets)[len(reserved) :]
    # New items follow the first item, unless they fill the list.
    start = 1 if n > new_count else 0
    ranked = others[:start] + reserved + others[start:]
    offset = call_rules.get("skip", 0)
    return ranked[offset : offset + n]
