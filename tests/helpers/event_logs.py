"""Small event logs, and stores that are built from them."""

from datetime import datetime, timedelta

import pandas as pd

from cfsql import Model
from tests.helpers.assertions import assert_frames_close
from tests.helpers.stores import build_database

EVENT_HEADER = "order_id,customer,sku,event,quantity,time"
# Has times, multi-item orders, repeat purchases and a guest order.
ORDER_LINES = pd.DataFrame(
    [
        ("a", "m", 1, "2024-01-01"),
        ("a", "t", 1, "2024-01-01"),
        ("a", "m", 2, "2024-01-02"),
        ("a", "m", 3, "2024-01-03"),
        ("a", "j", 3, "2024-01-03"),
        ("b", "m", 4, "2024-01-04"),
        ("b", "p", 4, "2024-01-04"),
        (None, "t", 5, "2024-01-05"),
        (None, "m", 5, "2024-01-05"),
    ],
    columns=["user_id", "item_id", "order_id", "time"],
)


def parse_events(text):
    """Parse `a: x +2, y view; b: x` into user, item, event, quantity and time. Rows are one day apart."""
    rows = []
    for history in text.split(";"):
        user, cells = history.split(":")
        for cell in cells.split(","):
            item, *tokens = cell.split()
            event = "purchase"
            quantity = 1
            for token in tokens:
                if token.startswith(("+", "-")):
                    quantity = float(token)
                else:
                    event = token
            rows.append((user.strip(), item, event, quantity, datetime(2024, 1, 1) + timedelta(days=len(rows))))
    return pd.DataFrame(rows, columns=["user", "item", "event", "quantity", "time"])


def build_from_events(text, preset="top", **settings):
    return build_database(parse_events(text), Model.preset(preset, **settings))


def list_scored_items(db, user):
    """List the items that model m scores for `user`, and assert that the macro and a batch give the same rows."""
    recommendations = db.recommend(user, model="m")
    assert_frames_close(db.sql("FROM cf_m_recommend(?)", [user]), recommendations)
    assert_frames_close(db.recommend([user], model="m"), recommendations)
    return list(recommendations[recommendations.source == "neighbors"].item_id)
