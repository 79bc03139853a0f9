"""A saved source has the same meaning in every refresh, or else the refresh stops."""

import pytest

import cfsql
from cfsql import DataError, Model, SourceShrankError
from tests.helpers.stores import connect_to_copy, read_rows

EVENTS_QUERY = """
    SELECT * FROM (VALUES ('a', 'x', 'purchase', 2, DATE '2024-01-01'), ('b', 'y', 'refund', 1, DATE '2024-01-02'))
    t(customer, sku, event, quantity, created_at)"""


def build_from_source(db, query):
    """Save the result of `query` as the source table `sales`, and build the model top."""
    db.sql(f"CREATE TABLE sales AS {query}")
    db.set_source("ratings", "sales")
    db.define("top", Model.preset("also_bought"))
    db.refresh("top")


@pytest.fixture(scope="module")
def events_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "store.duckdb"
    with cfsql.connect(path) as db:
        build_from_source(db, EVENTS_QUERY)
    return path


@pytest.fixture
def events_db(events_template, tmp_path):
    with connect_to_copy(events_template, tmp_path) as db:
        yield db


@pytest.mark.slow
@pytest.mark.parametrize("column", ["event", "quantity", "created_at", "customer"])
def test_renamed_column_stops_the_refresh(events_db, column):
    events_db.sql(f"ALTER TABLE sales RENAME {column} TO type")
    with pytest.raises(DataError, match=f"no longer has the column '{column}'.*save the source again"):
        events_db.refresh("top", force=True)
    assert len(events_db.sql("FROM cf_events")) == 2


def test_new_column_gets_no_role(events_db):
    events_db.sql("ALTER TABLE sales ADD score INTEGER DEFAULT 1; ALTER TABLE sales ADD updated_at DATE")
    report = events_db.refresh("top")
    assert not report.changed
    assert "Not used: ['score', 'updated_at']" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(("column", "value"), [("status", "cancelled"), ("kind", "view")])
def test_new_column_that_marks_non_purchases_stops_the_refresh(empty_db, column, value):
    build_from_source(empty_db, "SELECT 'a' AS customer, 'x' AS sku")
    empty_db.sql(f"ALTER TABLE sales ADD {column} VARCHAR DEFAULT '{value}'")
    with pytest.raises(DataError, match=f"new column '{column}'"):
        empty_db.refresh("top")


@pytest.mark.slow
def test_each_file_of_a_glob_is_read_by_its_header(empty_db, tmp_path):
    (tmp_path / "1.csv").write_text("user,item\na,x\n")
    (tmp_path / "2.csv").write_text("customer,sku,event\nb,x,view\n")
    empty_db.set_source("ratings", tmp_path / "*.csv")
    empty_db.define("top", Model.preset("also_bought"))
    (tmp_path / "3.csv").write_text("SKU,Customer,Event\ny,c,view\n")
    empty_db.refresh("top")
    assert list(empty_db.sql("FROM cf_events ORDER BY user_id").event) == ["purchase", "view", "view"]
    (tmp_path / "4.csv").write_text("customer,sku,type\nd,x,refund\n")
    with pytest.raises(DataError, match=r"4\.csv no longer has the column 'event'"):
        empty_db.refresh("top")


@pytest.mark.slow
@pytest.mark.parametrize("customer", ["range % 14", "NULL"])
def test_source_that_loses_rows_but_no_pairs_stops_the_refresh(empty_db, customer):
    query = f"SELECT {customer} AS customer, range // 14 % 10 AS sku, range AS order_id FROM range(2800)"
    build_from_source(empty_db, query)
    empty_db.sql("DELETE FROM sales WHERE order_id >= 140")
    with pytest.raises(SourceShrankError, match="140 usable lines where it had 2,800"):
        empty_db.refresh("top")
    empty_db.refresh("top", force=True)
    assert len(empty_db.sql("FROM cf_events")) == 140


@pytest.mark.slow
@pytest.mark.parametrize("extra_columns", ["", ", DATE '2024-01-01' AS date", ", 5 AS rating"])
def test_row_deleted_at_the_source_leaves_only_the_recorded_event(empty_db, extra_columns):
    pairs = "(VALUES ('ann', 'mug'), ('bob', 'mug'), ('cy', 'tea')) t(customer, sku)"
    build_from_source(empty_db, f"SELECT *{extra_columns} FROM {pairs}")
    empty_db.record("ann", "mug", event="view")
    empty_db.record("bob", "mug", event="view")
    empty_db.sql("DELETE FROM sales WHERE customer = 'ann'")
    empty_db.refresh("top")
    assert read_rows(empty_db, "SELECT event FROM cf_events WHERE user_id = 'ann'") == [("view",)]
    assert read_rows(empty_db, "SELECT rating FROM cf_ratings WHERE user_id = 'ann'") == [(None,)]
    assert "mug" in set(empty_db.recommend("ann").item_id)
    assert "mug" not in set(empty_db.recommend("bob").item_id)
