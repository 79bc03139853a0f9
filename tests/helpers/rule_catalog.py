"""A catalog for list rules, with the value of each `where` and `boost` expression computed in pandas."""

import numpy as np
import pandas as pd

ITEMS = list(range(101, 131))
NEW_ITEMS = ITEMS[-5:]  # absent from make_ratings() and make_order_lines()


def _make_catalog():
    random = np.random.default_rng(5)
    return pd.DataFrame(
        {
            "item_id": ITEMS,
            "title": [f"w{item % 4} v{item % 7} thing{item}" for item in ITEMS],
            "family": random.choice(["mug", "tin", "bag", "pen", "toy", "hat", None], len(ITEMS)),
            "shade": pd.array(random.choice([1, 2, 3, 4, None], len(ITEMS)), "Int64"),
            "margin": random.choice([0.13, 0.57, 2.9, -1, np.nan], len(ITEMS)),
            "recent": random.random(len(ITEMS)) < 0.8,  # has the name of a macro parameter
        }
    )


CATALOG = _make_catalog()
ATTRIBUTES = CATALOG.set_index("item_id")
BOOSTS = {"1 + margin": 1 + ATTRIBUTES.margin, "shade": ATTRIBUTES.shade.astype(float)}
CONDITIONS = {"recent": ATTRIBUTES.recent, "shade <> 2": (ATTRIBUTES.shade != 2).fillna(False)}
