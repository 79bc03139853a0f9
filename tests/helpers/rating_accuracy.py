"""The error of predicted ratings on a random split, independent of cfsql's evaluation."""

import numpy as np

import cfsql

TEST_FRACTION = 0.2


def read_ratings(source):
    """Return `user_id, item_id, rating, rated_at` as cfsql loads them from `source`, in key order."""
    with cfsql.connect() as db:
        db.load_ratings(source)
        return db.sql("FROM cf_ratings ORDER BY user_id, item_id")


def drop_null_columns(frame):
    return frame.dropna(axis="columns", how="all")


def split_randomly(ratings, seed):
    """Return the training rows and the test rows."""
    is_test = np.random.default_rng(seed).random(len(ratings)) < TEST_FRACTION
    return ratings[~is_test], ratings[is_test]


def compute_rmse(predictions, test):
    errors = np.asarray(predictions) - test.rating.to_numpy()
    return float(np.sqrt(np.mean(errors**2)))


def measure_stars_rmse(ratings, seed):
    """Return the test RMSE of the default model `stars`, tuned and built on the training rows."""
    train, test = split_randomly(ratings, seed)
    with cfsql.connect() as db:
        db.load_ratings(drop_null_columns(train))
        db.refresh("stars")
        return compute_rmse(db.predict(test[["user_id", "item_id"]]).prediction, test)
