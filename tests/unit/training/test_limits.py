"""Builds and results that exceed a row, memory or disk limit."""

import shutil

import pandas as pd
import pytest

import cfsql
from cfsql import LimitError, Model
from tests.helpers import internals
from tests.helpers.data import make_ratings
from tests.helpers.stores import build_database, rebuild_model


@pytest.fixture(scope="module")
def db():
    with build_database(make_ratings(integer=True), Model.preset("also_bought", store=20, min_rating="middle")) as db:
        yield db


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: db.complete(model="m"), "users= or items="),
        (lambda db: db.recommend(model="m"), "Lower n"),
        (lambda db: rebuild_model(db, "knn_basic"), "keep=None"),
        (lambda db: rebuild_model(db, "ease"), "20 items"),
        (lambda db: rebuild_model(db, Model.preset("popular", store=5)), "Lower store"),
    ],
)
def test_call_over_size_limit_is_rejected_and_model_still_serves(db, call, message, monkeypatch):
    internals.set_size_limits(monkeypatch, 20)
    with pytest.raises(LimitError, match=message):
        call(db)
    assert len(db.recommend(1, model="m")) == 10


@pytest.mark.parametrize(("in_memory", "resource"), [(True, "memory_limit"), (False, "disk")])
@pytest.mark.slow
def test_build_that_cannot_fit_is_rejected_before_it_starts(in_memory, resource, tmp_path, monkeypatch):
    ratings = pd.DataFrame({"user": range(20_000), "item": [1, 2] * 10_000, "rating": [4, 5, 3, 1] * 5_000})
    disk_usage = shutil.disk_usage(tmp_path)._replace(free=10**9)
    with cfsql.connect(None if in_memory else tmp_path / "store.duckdb", memory_limit="200MB") as db:
        db.load_ratings(ratings)
        db.define("m", Model.preset("user_pearson"))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
        with pytest.raises(LimitError, match=f"GB, and .*{resource}.* Set keep"):
            db.refresh("m")
