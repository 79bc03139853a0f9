"""cfsql computes the same numbers as the installed Surprise and implicit."""

import numpy as np
import pytest
import surprise
from implicit import nearest_neighbours
from scipy import sparse

import cfsql
from tests.helpers.data import make_ratings
from tests.helpers.stores import read_table, rebuild_model
from tests.helpers.surprise_peer import predict_with_surprise

SURPRISE_CLASSES = {
    "knn_basic": surprise.KNNBasic,
    "knn_with_means": surprise.KNNWithMeans,
    "knn_with_zscore": surprise.KNNWithZScore,
    "knn_baseline": surprise.KNNBaseline,
}
SURPRISE_SIMILARITIES = {
    "overlap_cosine": "cosine",
    "msd": "msd",
    "pearson": "pearson",
    "pearson_baseline": "pearson_baseline",
}
SURPRISE_RATINGS = make_ratings(1, density=0.55)[["user_id", "item_id", "rating"]]
SCALE = (1, 5)

USER_COUNT = 60
ITEM_COUNT = 40


@pytest.fixture(scope="module")
def surprise_db():
    with cfsql.connect() as db:
        db.load_ratings(SURPRISE_RATINGS, scale=SCALE)
        yield db


@pytest.fixture(scope="module")
def zero_based_ratings():
    """Ratings whose ids are matrix indices, as implicit requires."""
    ratings = make_ratings(2, USER_COUNT, ITEM_COUNT, 0.25)
    return ratings.assign(user_id=ratings.user_id - 1, item_id=ratings.item_id - 101)


@pytest.fixture(scope="module")
def implicit_db(zero_based_ratings):
    with cfsql.connect() as db:
        db.load_ratings(zero_based_ratings)
        yield db


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["user", "item"])
@pytest.mark.parametrize("similarity", SURPRISE_SIMILARITIES)
@pytest.mark.parametrize("preset", SURPRISE_CLASSES)
def test_predictions_equal_surprise(surprise_db, preset, similarity, axis):
    # An overlap below 3 gives similarities of exactly 1, and Surprise breaks those ties by row order.
    rebuild_model(surprise_db, cfsql.Model.preset(preset, by=axis, similarity=similarity, k=5, min_support=3))
    actual = surprise_db.complete(model="m")
    options = {"name": SURPRISE_SIMILARITIES[similarity], "user_based": axis == "user", "min_support": 3}
    algorithm = SURPRISE_CLASSES[preset](k=5, sim_options=options, verbose=False)
    expected = predict_with_surprise(algorithm, SURPRISE_RATINGS, actual, SCALE)
    assert (actual.neighbors == 5).sum() > 50
    np.testing.assert_allclose(actual.prediction, expected, atol=1e-8)


@pytest.mark.filterwarnings("ignore:Method expects CSR")
@pytest.mark.parametrize("engine", ["sql", "kernel"])
@pytest.mark.parametrize(
    ("similarity", "peer"),
    [
        ("cosine", nearest_neighbours.CosineRecommender(K=9)),
        ("tfidf", nearest_neighbours.TFIDFRecommender(K=9)),
        ("bm25", nearest_neighbours.BM25Recommender(K=9, K1=1.2, B=0.75)),
    ],
)
def test_neighbors_and_recommendations_equal_implicit(implicit_db, zero_based_ratings, similarity, peer, engine):
    matrix = sparse.csr_matrix((zero_based_ratings.rating, (zero_based_ratings.user_id, zero_based_ratings.item_id)))
    peer.fit(matrix, show_progress=False)
    # implicit's K includes the item itself.
    rebuild_model(implicit_db, cfsql.Model(similarity=similarity, aggregate="sum", keep=8, store=5), engine)

    expected = peer.similarity.toarray() * (1 - np.eye(ITEM_COUNT))
    neighbors = read_table(implicit_db, "cf_m_neighbors")
    actual = sparse.coo_matrix((neighbors.similarity, (neighbors.item_id, neighbors.neighbor_id)), expected.shape)
    np.testing.assert_allclose(actual.toarray(), expected, rtol=1e-6)
    for user_id in range(0, USER_COUNT, 7):
        expected_items, expected_scores = peer.recommend(user_id, matrix[user_id], N=5)
        recommendations = implicit_db.recommend(user_id, 5, "m")
        assert list(recommendations.item_id) == list(expected_items)
        np.testing.assert_allclose(recommendations.score, expected_scores, rtol=1e-5)
