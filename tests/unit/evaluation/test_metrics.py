"""The metrics, their confidence intervals and the verdict."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as sklearn_metrics

from cfsql import Model
from tests.helpers.data import parse_ratings
from tests.helpers.evaluation import load_database, read_folds
from tests.helpers.stores import rebuild_model

LIST_LENGTH = 5


def test_precision_is_not_inflated_by_short_lists():
    # Only p and q are allowed. User a gets both, of which p is relevant. User c gets an empty list.
    model = Model.preset("also_bought", allow=["p", "q"])
    with load_database(parse_ratings("a: x; b: x p; c: x p q")) as db:
        result = db.evaluate(model, test=parse_ratings("a: p; c: w"), n=2)
    assert result["precision"] == 0.25
    assert result["recall"] == 0.5
    assert result["hit_rate"] == 0.5


@pytest.fixture(scope="module")
def ranking_reference(ratings_db):
    """A test set with one new user, scikit-learn's metrics for both sides, and the interval of their precision."""
    ((train, test),) = read_folds(ratings_db)
    test = pd.concat([test, pd.DataFrame({"user_id": [999], "item_id": [101], "rating": [5.0]})])
    relevance = test[test.rating >= 4].assign(hit=1).pivot(index="user_id", columns="item_id", values="hit")
    relevance = relevance.reindex(columns=range(101, 151)).fillna(0)

    frequencies = train.item_id.value_counts()
    min_frequency = train.item_id.map(frequencies).quantile(0.5, "lower") / 4
    gains = 1 / frequencies.reindex(relevance.columns).fillna(0).clip(lower=min_frequency)

    expected_metrics = {}
    user_precisions = {}
    with load_database(train) as db:
        for side, preset in (("model", "also_bought"), ("baseline", "popular")):
            lists = rebuild_model(db, preset).recommend(relevance.index, LIST_LENGTH, "m")
            ranks = lists.pivot(index="user_id", columns="item_id", values="rank")
            scores = (LIST_LENGTH + 1 - ranks).reindex_like(relevance).fillna(0)
            expected_metrics[side] = {
                "ndcg": sklearn_metrics.ndcg_score(relevance, scores, k=LIST_LENGTH),
                "precision": sklearn_metrics.precision_score(relevance, scores > 0, average="samples"),
                "recall": sklearn_metrics.recall_score(relevance, scores > 0, average="samples"),
                "hit_rate": (relevance * scores).any(axis=1).mean(),
                "ips_ndcg": sklearn_metrics.ndcg_score(relevance * gains, scores, k=LIST_LENGTH),
                "concentration": lists.item_id.value_counts().max() / len(relevance),
                "coverage": lists.item_id.nunique() / train.item_id.nunique(),
                "popularity_bias": lists.item_id.map(train.item_id.value_counts()).mean() / train.user_id.nunique(),
            }
            user_precisions[side] = (relevance * (scores > 0)).sum(axis=1) / LIST_LENGTH
    interval = stats.ttest_rel(user_precisions["model"], user_precisions["baseline"]).confidence_interval()
    return test, expected_metrics, interval


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sql", "kernel"])
def test_ranking_metrics_match_scikit_learn(ratings_db, ranking_reference, engine):
    test, expected_metrics, expected_interval = ranking_reference
    result = ratings_db.evaluate(Model.preset("also_bought"), test=test, n=LIST_LENGTH, engine=engine)
    for side, expected in expected_metrics.items():
        assert result.metrics[side].to_dict() == pytest.approx(expected)
    precision = result.measure("precision")
    assert (precision.low, precision.high) == pytest.approx(tuple(expected_interval))
    assert "beats best-sellers" in result.verdict


@pytest.mark.slow
def test_rating_metrics_match_scikit_learn_and_a_bootstrap(ratings_db):
    ((train, test),) = read_folds(ratings_db, kind="random")
    result = ratings_db.evaluate("stars", split="random")
    biases = Model(similarity=None, normalize="baseline", baseline_rounds=10)
    pairs = test[["user_id", "item_id"]]
    with load_database(train) as db:
        model_predictions = rebuild_model(db, "stars").predict(pairs, "m").prediction
        baseline_predictions = rebuild_model(db, biases).predict(pairs, "m").prediction
    assert result["rmse"] == pytest.approx(sklearn_metrics.root_mean_squared_error(test.rating, model_predictions))
    expected_mae = sklearn_metrics.mean_absolute_error(test.rating, baseline_predictions)
    assert result.measure("mae").baseline == pytest.approx(expected_mae)

    row_counts = test.groupby("user_id").size().to_numpy()
    resampled_users = np.random.default_rng(0).integers(0, len(row_counts), (4000, len(row_counts)))

    def bootstrap_rmse(predictions):
        squared_errors = ((predictions - test.rating) ** 2).groupby(test.user_id).sum().to_numpy()
        return np.sqrt(squared_errors[resampled_users].sum(axis=1) / row_counts[resampled_users].sum(axis=1))

    differences = bootstrap_rmse(model_predictions) - bootstrap_rmse(baseline_predictions)
    rmse = result.measure("rmse")
    assert rmse.high - rmse.low == pytest.approx(np.ptp(np.percentile(differences, [2.5, 97.5])), rel=0.1)


def test_verdict_reports_a_tie(ratings_db):
    result = ratings_db.evaluate(Model.preset("popular"), split="kfold", folds=2)
    assert "cannot be told from best-sellers" in result.verdict


def test_verdict_reports_a_higher_error_as_a_loss(ratings_db):
    model = Model.preset(
        "knn_basic", k=1, similarity="jaccard", by="item", negatives="signed", keep=1, fallback="middle"
    )
    assert "loses to biases alone" in ratings_db.evaluate(model).verdict
