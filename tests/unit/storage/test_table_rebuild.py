"""A large first load rebuilds cf_ratings, and adds its primary key last."""

import pytest

import cfsql
from tests.helpers.data import parse_ratings
from tests.helpers.stores import read_table


@pytest.mark.parametrize("in_user_transaction", [False, True])
def test_rebuilt_ratings_table_has_its_key_and_check(tmp_path, monkeypatch, empty_db, in_user_transaction):
    monkeypatch.setattr("cfsql.ingest.ratings.MIN_ROWS_FOR_DEFERRED_KEY", 1)
    path = tmp_path / "store.duckdb"
    with cfsql.connect(path) as db:
        if in_user_transaction:
            db.sql("BEGIN")
        db.load_ratings(parse_ratings("1: 1=3 2=4"))
        db.rate(1, 1, 5)
        if in_user_transaction:
            db.sql("COMMIT")
    with cfsql.connect(path) as db:
        assert list(read_table(db, "cf_ratings").rating) == [5, 4]
        assert db.sql("DESCRIBE cf_ratings").equals(empty_db.sql("DESCRIBE cf_ratings"))
        for row in ("(1, 2, 3, NULL)", "(1, 3, 'nan', NULL)"):
            with pytest.raises(cfsql.QueryError, match="Constraint"):
                db.sql(f"INSERT INTO cf_ratings VALUES {row}")
