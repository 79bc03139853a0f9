"""The options that `evaluate` refuses."""

import inspect

import pytest

from cfsql import ConfigError, Database, DataError, Model
from cfsql.evaluation.options import EvaluateKeywords
from tests.helpers.data import parse_ratings
from tests.helpers.evaluation import CUTOFF, load_database


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoff": "2030-01-01"}, "run from 2024-01-01"),
        ({"cutoff": "2020-01-01"}, "run from 2024-01-01"),
        ({"horizon": "30d", "windows": 3}, "fewer windows"),
        ({"windows": 12}, "fewer windows"),
        ({"cutoff": "01/02/2024"}, "not a time"),
        ({"horizon": "1 month"}, "not a length"),
        ({"horizon": "1m"}, "not a length"),
        ({"horizon": 30}, "not a length"),
        ({"cutoff": CUTOFF, "split": "random"}, "no meaning"),
        ({"folds": 3, "split": "random"}, "folds=3 has no meaning"),
        ({"cutoff": CUTOFF, "holdout": 0.3}, "holdout=0.3 has no effect"),
        ({"split": "order", "holdout": 0.3}, "holdout=0.3 has no effect"),
        ({"cutoff": CUTOFF, "test": [(1, 1)]}, "test="),
        ({"metric": "rmse"}, "only ranks"),
        ({"model": []}, "not a model"),
        ({"model": ["top", Model.preset("stars")]}, "evaluate them separately"),
    ],
)
def test_invalid_options_are_refused(purchases_db, options, message):
    with pytest.raises(ConfigError, match=message):
        purchases_db.evaluate(**options)


def test_empty_test_set_is_refused():
    with load_database(parse_ratings("a: x; b: y")) as db, pytest.raises(DataError, match="test set is empty"):
        db.evaluate()


def test_empty_test_set_error_names_relevant(ratings_db):
    with pytest.raises(DataError, match="relevant=6"):
        ratings_db.evaluate(relevant=6)


def test_empty_training_set_is_refused():
    pairs = parse_ratings("a: x; b: y")
    with load_database(pairs) as db, pytest.raises(DataError, match="training set is empty"):
        db.evaluate(test=pairs)


def test_typed_keywords_match_signature():
    parameters = inspect.signature(Database.evaluate).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert keywords == set(EvaluateKeywords.__annotations__)
