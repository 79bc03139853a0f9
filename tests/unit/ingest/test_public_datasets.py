"""Public data sets load with their published sizes."""

import pandas as pd
import pytest

from cfsql.ingest import catalog, ratings
from tests.helpers.loading import count_outcomes

pytestmark = pytest.mark.slow


def count_ratings_users_and_items(connection):
    return connection.fetch_one("SELECT count(*), count(DISTINCT user_id), count(DISTINCT item_id) FROM cf_ratings")


@pytest.mark.parametrize(
    ("ratings_path", "items_path", "expected"),
    [
        ("ml-100k/u.data", "ml-100k/u.item", (100_000, 943, 1_682)),
        ("ml-latest-small/ratings.csv", "ml-latest-small/movies.csv", (100_004, 671, 9_066)),
        ("movietweetings/ratings.dat", "movietweetings/movies.dat", (100_000, 16_554, 10_506)),
        ("ml-1m/ratings.csv.gz", "ml-1m/movies.dat", (1_000_209, 6_040, 3_706)),
    ],
)
def test_movie_ratings_match_their_catalogues(connection, data, ratings_path, items_path, expected):
    ratings.load_ratings(connection, data / ratings_path)
    assert count_ratings_users_and_items(connection) == expected
    _, _, item_count = expected
    assert catalog.load_items(connection, data / items_path).matched_items == item_count
    assert connection.fetch_all("FROM cf_items WHERE title LIKE 'Misérables, Les%' OR title LIKE 'Les Misérables%'")


def test_gowalla_loads_from_a_glob(connection, data):
    ratings.load_ratings(connection, data / "gowalla/*.tsv.gz")
    assert count_ratings_users_and_items(connection) == (810_128 + 217_242, 29_858, 40_981)


def test_online_retail_loads_as_ratings_and_as_items(connection, data):
    path = data / "online-retail/orders.csv.gz"
    orders = pd.read_csv(path, dtype={"StockCode": str, "InvoiceNo": str}).dropna(subset="CustomerID")
    purchases = orders[orders["Quantity"] > 0].drop_duplicates(["CustomerID", "StockCode"])
    assert ratings.load_ratings(connection, path, where="Quantity > 0").added == len(purchases)
    report = ratings.load_ratings(connection, path)
    assert (sum(count_outcomes(report)), report.guests, report.skipped) == (406_829, 135_080, 0)
    pair_count, user_count, _ = count_ratings_users_and_items(connection)
    assert (pair_count, user_count) == (len(orders.drop_duplicates(["CustomerID", "StockCode"])), 4_372)
    assert catalog.load_items(connection, path).added == 4_070
