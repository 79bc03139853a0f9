"""Macros and views, called from a plain DuckDB connection."""

import duckdb
import pytest

from tests.helpers.assertions import assert_frames_close
from tests.helpers.serving_models import LIST_COLUMNS, MODELS
from tests.helpers.stores import build_database


@pytest.mark.parametrize("name", MODELS)
def test_macros_views_and_python_return_same_rows(reader, all_models_path, name):
    with duckdb.connect(all_models_path, read_only=True) as connection:
        from_macro = connection.sql(f"FROM cf_{name}_recommend(3)").df()
        stored = connection.sql(f"FROM cf_{name}_recommendations WHERE user_id = 3 AND rank <= 10 ORDER BY rank").df()
        predictions = connection.sql(f"FROM cf_{name}_predictions WHERE user_id = 3 ORDER BY item_id").df()
        first_prediction = connection.execute(f"FROM cf_{name}_predict(3, ?)", [int(predictions.item_id[0])]).df()
    assert len(from_macro) >= 8
    assert list(from_macro)[: len(LIST_COLUMNS)] == LIST_COLUMNS
    assert list(from_macro.title) == [f"Film {item}" for item in from_macro.item_id]

    all_users = reader.recommend(model=name)
    assert_frames_close(reader.recommend(3, model=name), from_macro)
    assert_frames_close(reader.recommend([3], model=name), from_macro)
    assert_frames_close(all_users[all_users.user_id == 3], from_macro)
    assert_frames_close(stored[LIST_COLUMNS], from_macro[LIST_COLUMNS])
    assert_frames_close(reader.complete(3, model=name), predictions)
    assert_frames_close(first_prediction, predictions.head(1))


@pytest.mark.parametrize("column", ["user_id", "item_id", "neighbor_id"])
@pytest.mark.parametrize(
    "call",
    [
        "cf_bought_similar({} + 100)",
        "cf_popular_similar({} + 100)",
        "cf_classic_similar({})",
        "cf_bought_recommend({})",
        "cf_classic_recommend({})",
        "cf_bought_stored({})",
        "cf_stars_predict({0}, {0} + 100)",
        "cf_classic_explain({0}, {0} + 100)",
    ],
)
def test_caller_column_is_not_captured_by_macro_column(reader, call, column):
    expected = reader.sql(f"FROM {call.format(3.0)} ORDER BY ALL")
    actual = reader.sql(f"SELECT m.* FROM (SELECT 3 AS {column}), {call.format(column)} AS m ORDER BY ALL")
    assert not expected.empty
    assert_frames_close(actual, expected)


@pytest.mark.slow
def test_macro_of_attached_store_never_reads_current_store(tmp_path):
    build_database("1: x; 2: x p", "top", path=tmp_path / "a.duckdb").close()
    build_database("1: x; 2: x q", "top", path=tmp_path / "b.duckdb").close()
    with duckdb.connect(tmp_path / "a.duckdb") as connection:
        connection.execute(f"ATTACH '{tmp_path / 'b.duckdb'}' AS b")
        for call in (
            "recommend(1)",
            "stored(1)",
            "recommend_for(['x'])",
            "similar('x')",
            "similar('q')",
            "predict(1, 'q')",
            "explain(1, 'q')",
        ):
            with pytest.raises(duckdb.Error, match="USE b"):
                connection.execute(f"FROM b.cf_m_{call}").fetchall()
        assert connection.execute("USE b; SELECT item_id FROM cf_m_recommend(1)").fetchall() == [("q",)]
