"""Which rows each split holds out, and which split is the default."""

import numpy as np
import pandas as pd
import pytest

from cfsql import ConfigError, Model
from tests.helpers.evaluation import PURCHASES, RATINGS, load_database, read_folds
from tests.helpers.stores import get_rows

POPULAR = Model.preset("popular")


def test_time_split_keeps_equal_times_on_one_side(ratings_db):
    ((train, test),) = read_folds(ratings_db, kind="time")
    assert len(train) + len(test) == len(RATINGS)
    assert 0.17 < len(test) / len(RATINGS) < 0.23
    first_test_times = test.groupby("user_id").rated_at.min()
    last_train_times = train.groupby("user_id").rated_at.max()
    assert (last_train_times[first_test_times.index] < first_test_times).all()


def test_random_split_depends_on_seed_and_not_on_row_order(ratings_db):
    ((_, test),) = read_folds(ratings_db, kind="random", seed=1)
    ((_, other_seed_test),) = read_folds(ratings_db, kind="random", seed=2)
    with load_database(RATINGS[::-1]) as db:
        ((_, reversed_test),) = read_folds(db, kind="random", seed=1)
    assert test.equals(reversed_test)
    assert not test.equals(other_seed_test)
    rounding_errors = test.groupby("user_id").size() - RATINGS.groupby("user_id").size() / 5
    assert (rounding_errors.abs().dropna() <= 0.5).all()


def test_random_split_rounds_each_users_training_count_to_nearest():
    row_counts = np.arange(1, 61)
    pairs = [(row_count, item) for row_count in row_counts for item in range(row_count)]
    with load_database(pd.DataFrame(pairs, columns=["user_id", "item_id"])) as db:
        for holdout in (0.1, 0.2, 0.3, 0.75):
            ((train, _),) = read_folds(db, kind="random", holdout=holdout)
            expected = np.maximum(1, np.floor(row_counts * (1 - holdout) + 0.5))
            assert list(train.groupby("user_id").size()) == list(expected), holdout


def test_kfold_split_tests_each_row_once(ratings_db):
    test_rows = pd.concat(test for _, test in read_folds(ratings_db, kind="kfold", folds=3))
    assert sorted(get_rows(test_rows, "user_id", "item_id")) == sorted(get_rows(RATINGS, "user_id", "item_id"))


def test_rows_with_one_import_date_are_split_at_random():
    with load_database(RATINGS.assign(rated_at=pd.Timestamp("2024-01-01"))) as db:
        assert "random" in db.evaluate(POPULAR).split
        with pytest.raises(ConfigError, match="split='random'"):
            db.evaluate("stars", split="time")


def test_dated_rows_are_split_at_a_cutoff(purchases_db):
    assert "cut in time" in purchases_db.evaluate(POPULAR).split


def test_sequence_numbers_are_split_within_each_user():
    sequence_numbers = PURCHASES.groupby("user_id").time.rank(method="first")
    with load_database(PURCHASES.assign(time=sequence_numbers)) as db:
        assert db.evaluate(POPULAR).split == "the latest 20% of each user's rows"


def test_future_split_needs_times():
    with load_database(PURCHASES.drop(columns="time")) as db, pytest.raises(ConfigError, match="no times"):
        db.evaluate(POPULAR, split="future")
