"""Saved sources read from MariaDB."""

from datetime import datetime

import pytest

import cfsql
from cfsql import Model
from tests.helpers.stores import read_rows

pytestmark = pytest.mark.slow


def test_a_source_keeps_its_types(execute_sql, monkeypatch):
    monkeypatch.setattr("cfsql.external.databases.BATCH_ROWS", 1)
    execute_sql(
        "CREATE TABLE sales (customer BINARY(16), sku DECIMAL(20, 4), created_at TIMESTAMP NULL, remark LONGTEXT)"
    )
    execute_sql(
        "INSERT INTO sales VALUES (X'01', 2, NULL, NULL), (X'01', 1, '2024-01-31 09:30', LPAD(CHAR(1), 150000, 'x'))"
    )
    execute_sql("CREATE TABLE products (sku INT, price DECIMAL(10, 3), in_stock BIT(1), code TEXT, nothing INT)")
    execute_sql("INSERT INTO products VALUES (1, 1.25, 1, '12', NULL), (2, 100.125, 0, '13', NULL)")
    db = cfsql.connect()
    db.set_source("ratings", "env:SHOP_URL", table="sales")
    db.set_source("items", "env:SHOP_URL", query="SELECT * FROM products WHERE code LIKE '1%'")
    db.define("m", Model.preset("popular"))
    db.refresh("m")
    rows = read_rows(db, "SELECT user_id, item_id, rated_at FROM cf_ratings ORDER BY item_id LIMIT 1")
    assert rows == [("01" + "00" * 15, 1, datetime(2024, 1, 31, 0, 30))]
    assert db.sql("SELECT price, code FROM cf_items WHERE in_stock").values.tolist() == [[1.25, "12"]]


def test_a_source_only_reads(execute_sql):
    execute_sql("CREATE TABLE sales AS SELECT 1 AS user_id, 2 AS item_id")
    with pytest.raises(cfsql.QueryError, match="READ ONLY"):
        cfsql.connect().set_source("ratings", "env:SHOP_URL", query="DELETE FROM sales RETURNING *")
