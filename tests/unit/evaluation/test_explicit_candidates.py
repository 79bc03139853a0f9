"""Tuning stores the best of an explicit list of candidates."""

import json

import pytest

import cfsql
from cfsql import Model
from tests.helpers.data import make_ratings


@pytest.mark.parametrize("preset", ["top", "also_bought"])
@pytest.mark.parametrize("min_ratings", [(2, 6), (6, 2)])
@pytest.mark.slow
def test_best_candidate_is_built_with_the_defined_rules(preset, min_ratings):
    db = cfsql.connect()
    db.load_ratings(make_ratings(users=260, items=50, density=0.3, integer=True))
    db.define("m", Model.preset(preset, store=5, exclude=[101]))
    candidates = [Model.preset("also_bought", min_rating=min_rating) for min_rating in min_ratings]
    result = db.tune("m", candidates=candidates)
    assert result.trials.ndcg[0] > result.trials.ndcg[1]
    assert (result.best.min_rating, result.best.store, result.best.exclude) == (2, 5, ("101",))
    db.refresh("m")
    assert Model(**json.loads(db.sql("SELECT built FROM cf_models WHERE name = 'm'").built[0])["model"]) == result.best
