"""The models that a load defines automatically."""

import pytest

from cfsql import Model
from tests.helpers.event_logs import ORDER_LINES


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (ORDER_LINES, ["top", "again", "together", "trending"]),
        (ORDER_LINES.drop(columns="time"), ["top", "again", "together"]),
        (ORDER_LINES.drop(columns="order_id").dropna(), ["top", "again", "trending"]),
        (ORDER_LINES.drop_duplicates("item_id"), ["top", "together", "trending"]),
        (ORDER_LINES.drop_duplicates("item_id")[["user_id", "item_id"]], ["top"]),
    ],
)
def test_default_model_is_defined_when_data_supports_it(empty_db, events, expected):
    empty_db.load_ratings(events)
    assert list(empty_db.models()) == expected


@pytest.mark.slow
def test_default_model_replaces_no_user_object_and_stays_dropped(empty_db):
    empty_db.sql("CREATE TABLE cf_together_items AS SELECT 1 AS value")
    empty_db.define("again", Model.preset("popular"))
    empty_db.load_ratings(ORDER_LINES)
    empty_db.drop("trending")
    empty_db.refresh()
    assert empty_db.models() == {"top": Model.preset("top"), "again": Model.preset("popular")}
