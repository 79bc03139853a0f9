"""recommend, recommend_for, predict, explain and similar_* through the Python API."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from cfsql import CfsqlError, ConfigError, Model, QueryError, ReadOnlyError
from tests.helpers.assertions import assert_frames_close
from tests.helpers.data import make_ratings
from tests.helpers.serving_models import CATALOG, LIST_COLUMNS, MODELS
from tests.helpers.stores import build_database, get_rows


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_contributions_and_offset_sum_to_score(reader, name):
    for row in reader.recommend(5, 4, name, because=True).itertuples():
        explanation = reader.explain(5, row.item_id, name)
        score = explanation.attrs["score"]
        assert list(explanation.columns) == ["neighbor_id", "similarity", "rating", "contribution"]
        assert explanation.attrs["offset"] + explanation.contribution.sum() == pytest.approx(score)
        if row.source == "neighbors":
            assert score == pytest.approx(row.score)
            assert explanation.neighbor_id[0] == row.because
        else:
            assert pd.isna(row.because)


@pytest.mark.parametrize("name", ["bought", "stars", "zscore"])
def test_basket_gets_list_of_user_with_same_ratings(reader, name):
    basket = dict(get_rows(reader.sql("FROM cf_ratings WHERE user_id = 4"), "item_id", "rating"))
    expected = reader.recommend(4, model=name).drop(columns="user_id")
    assert_frames_close(reader.recommend_for(basket, model=name), expected)
    assert_frames_close(reader.recommend_for(basket, model=name, exclude=[]), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        Model.preset("user_pearson", k=4),
        Model.preset("knn_with_zscore", keep=9),
        Model.preset("also_bought", by="user"),
    ],
)
def test_basket_in_user_based_model_gets_list_of_stored_user(model):
    ratings = make_ratings()
    is_basket = ratings.user_id == 4
    with build_database(ratings, model) as db:
        expected = db.recommend(4, 5, "m").drop(columns="user_id")
    with build_database(ratings[~is_basket], model) as db:
        actual = db.recommend_for(dict(get_rows(ratings[is_basket], "item_id", "rating")), 5, "m", because=True)
    assert_frames_close(actual.drop(columns="because"), expected)
    assert actual.because.notna().all()


def test_similar_ids_match_similarity_view(reader):
    for actual, name, condition in [
        (reader.similar_items(103, 4, "bought"), "bought", "item_id = 103"),
        (reader.similar_items(103, 4, "popular"), "bought", "item_id = 103"),
        (reader.similar_users(3, 4, "classic"), "classic", "user_id = 3"),
        (reader.similar_users(3, 4), "classic", "user_id = 3"),
    ]:
        order = "round(similarity, 9) DESC, neighbor_id"
        expected = reader.sql(f"FROM cf_{name}_similarity WHERE {condition} ORDER BY {order} LIMIT 4")
        id_column, *_ = condition.split()
        assert list(actual)[:5] == [id_column, "rank", "neighbor_id", "similarity", "overlap"]
        assert_frames_close(actual[expected.columns], expected)
    assert reader.similar_items(103).title.str.startswith("Film").all()


def test_empty_results_have_all_columns(reader):
    prediction_columns = list(reader.predict([(1, 101)]).columns)
    assert list(reader.predict([]).columns) == prediction_columns
    assert list(reader.complete([]).columns) == prediction_columns
    assert list(reader.recommend([]).columns) == list(reader.recommend(1).columns)
    assert reader.similar_items(999).empty


def test_empty_history_gets_popular_rated_items(reader):
    assert set(reader.recommend_for([]).source) == {"popular"}
    assert set(reader.recommend_for([], where="stock > 0").source) == {"popular"}
    assert 126 not in set(reader.recommend(999, 100).item_id)


def test_numpy_and_pandas_arguments_are_accepted(reader):
    recommendations = reader.recommend(np.array(2), model="bought", because=np.True_)
    assert_frames_close(reader.recommend("2.0", model="bought", because=True), recommendations)
    stock = recommendations.stock[0]
    assert set(reader.recommend(2, model="bought", where={"stock": stock}).stock) == {stock}
    assert len(reader.sql("FROM cf_items WHERE item_id = ?", [recommendations.item_id[0]])) == 1
    assert len(reader.recommend_for(recommendations.item_id[recommendations.stock > 0])) == 10


def test_lists_are_unchanged_after_ids_become_text(writer):
    before = writer.recommend(1, model="m")
    expected = {("1", str(item), title) for item, title in get_rows(before, "item_id", "title")}
    writer.load_ratings([("guest", "85123A", 4)])
    assert set(get_rows(writer.recommend(1, model="m"), "user_id", "item_id", "title")) == expected


def test_catalog_columns_never_replace_result_columns(writer):
    expected = writer.recommend(1, model="m")[LIST_COLUMNS]
    # `input_index`, `place` and `row_index` stand for the helper columns of the ranking query.
    writer.load_items(CATALOG.assign(score=-1, rank=0, source="import", user_id=7, input_index=1, place=1, row_index=1))
    for actual in (
        writer.recommend(1, model="m"),
        writer.recommend([1], model="m"),
        writer.recommend(1, model="m", exclude=[]),
    ):
        assert actual.columns.is_unique
        assert_frames_close(actual[LIST_COLUMNS], expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda db: db.recommend(1, 0), ConfigError, "n=0"),
        (lambda db: db.recommend(1.5), ConfigError, "not an id"),
        (lambda db: db.recommend(1, model="tpo"), ConfigError, "Did you mean 'top'"),
        (lambda db: db.recommend(1, model="x; DROP"), ConfigError, "cannot name a model"),
        (lambda db: db.recommend_for({101: 9}), ConfigError, "from 1"),
        (lambda db: db.sql("FROM cf_stars_recommend_for([101], ratings := [9])"), QueryError, "declared scale"),
        (lambda db: db.sql("FROM cf_stars_recommend_for([101], ratings := [1, 2])"), QueryError, "each item"),
        (lambda db: db.recommend(1, allow=db.recommend(1)[["item_id"]]), ConfigError, "one column"),
        (lambda db: db.recommend_for(pd.Series({101: 5})), ConfigError, "to_dict"),
        (lambda db: db.predict((1, 101)), ConfigError, "one list"),
        (lambda db: db.similar_users(3, model="bought"), ConfigError, "compares items"),
        (lambda db: db.rate(1, 101, 5), ReadOnlyError, "read-only"),
        (lambda db: db.sql("DELETE FROM cf_ratings"), ReadOnlyError, "only reads"),
    ],
)
def test_invalid_call_is_rejected(reader, call, error, message):
    with pytest.raises(error, match=message):
        call(reader)


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda db: db.predict(user=1), "'item'"),
        (lambda db: db.predict(), "'user'"),
        (lambda db: db.predict(1, 101, user=2), "user="),
        (lambda db: db.predict(1, 101, n=3), "n="),
        (lambda db: db.recommend(1, n=10**400), "n=1.000e"),
        (lambda db: db.recommend(1, where={"stock": np.nan}), "where=.*'stock'.*nan"),
        (lambda db: db.recommend(1, where={"stock": [1, np.inf]}), "where=.*'stock'.*inf"),
        (lambda db: db.recommend(1, where={"stock": pd.NaT}), "where=.*'stock'.*NaT"),
    ],
)
def test_error_names_argument(reader, call, argument):
    with pytest.raises(CfsqlError, match=argument):
        call(reader)


LAZY_IMPORT_SCRIPT = """
import sys
import cfsql

reader = cfsql.connect(sys.argv[1], read_only=True)
reader.recommend(1)
reader.recommend(n=30)
reader.predict([(1, 101)])
reader.similar_items(101)
assert "alembic" not in sys.modules

db = cfsql.connect()
db.load_ratings(reader.sql("FROM cf_ratings"))
db.refresh()
assert "numba" not in sys.modules
"""


@pytest.mark.slow
def test_reader_imports_no_alembic_and_small_refresh_no_numba(all_models_path):
    subprocess.run([sys.executable, "-c", LAZY_IMPORT_SCRIPT, all_models_path], check=True, timeout=120)
