"""Exports write to a MariaDB table."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd
import pytest

import cfsql
from tests.helpers.stores import build_database

pytestmark = pytest.mark.slow


@pytest.fixture
def db():
    return build_database("a: x; b: x y", "also_bought")


def export_with_columns(db, **columns):
    db.load_items(pd.DataFrame([{"item_id": "y", **columns}]))
    db.export("env:SHOP_URL", model="m", table="top")


def test_a_table_that_an_export_made_widens_and_gains_columns(execute_sql, db):
    export_with_columns(db, price=5, cost=Decimal("1.5"), in_stock=True)
    execute_sql("CREATE INDEX by_rank ON top (`rank`)")
    added = datetime(2024, 1, 31, 9, 30, 0, 1, UTC)
    new_columns = {"added": added, "tags": ["a", "é"], "text": "😀" * 70_000, "n" * 70: 1}
    for _ in range(2):
        export_with_columns(db, price=5.99, cost=Decimal("1.125"), in_stock=True, **new_columns)
        (row,) = execute_sql("SELECT * FROM top")
        assert (row.price, row.cost, row.in_stock) == (5.99, Decimal("1.125"), 1)
        assert row.added.replace(tzinfo=UTC) == added
        assert json.loads(row.tags) == new_columns["tags"]
        assert row.text == new_columns["text"]
        assert [value for name, value in row._mapping.items() if name.startswith("nnn")] == [1]
    assert [index.Key_name for index in execute_sql("SHOW INDEX FROM top")] == ["by_rank"]


@pytest.mark.parametrize(
    ("columns", "message"), [({"price": 5.99}, "cannot hold 5.99"), ({"title": "Teapot"}, "too long")]
)
def test_value_is_not_truncated_to_fit_an_existing_table(execute_sql, db, columns, message):
    execute_sql("CREATE TABLE top (USER_ID CHAR(9) PRIMARY KEY, `rank` INT, item_id CHAR(9), price INT, title CHAR(3))")
    export_with_columns(db, price=5, title="Mug", stock=3)
    with pytest.raises(cfsql.CfsqlError, match=message):
        export_with_columns(db, **columns)
    assert execute_sql("SELECT * FROM top") == [("a", 1, "y", 5, "Mug")]
