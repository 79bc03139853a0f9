"""Rating, unrating and erasing change one pair or one user."""

import numpy as np
import pytest

from cfsql.errors import DataError
from cfsql.ingest import ratings, single
from cfsql.schema import FORGOTTEN
from cfsql.storage import registry
from tests.helpers.loading import read_ratings


def test_purchase_does_not_replace_a_rating(connection):
    single.rate_item(connection, np.int64(1), "2", np.float32(4))
    single.rate_item(connection, "1", 2.0)
    assert read_ratings(connection) == [(1, 2, 4)]
    rated_at = connection.fetch_scalar("SELECT rated_at FROM cf_ratings")
    assert abs(rated_at - registry.get_utc_now()).total_seconds() < 60


def test_unrate_removes_only_the_exact_pair(connection):
    single.rate_item(connection, 1, 2, 4)
    assert not single.unrate_item(connection, "01", 2)
    ratings.load_ratings(connection, [("o'neil", 2, 1)])
    single.rate_item(connection, "o'neil", 2, 3)
    assert single.unrate_item(connection, 1, 2)
    assert read_ratings(connection) == [("o'neil", 2, 3)]


@pytest.mark.parametrize("arguments", [(1, 1, float("nan")), (1, 1, "good"), (None, 1, 1), (1, " ", 1), ([1], 1, 1)])
def test_invalid_id_or_rating_is_refused(shared_connection, arguments):
    with pytest.raises(DataError):
        single.rate_item(shared_connection, *arguments)
    assert read_ratings(shared_connection) == []


def test_erasing_a_user_is_idempotent(connection):
    single.rate_item(connection, "o'neil", 2, 3)
    assert single.forget_user(connection, "o'neil") == 1
    assert single.forget_user(connection, "o'neil") == 0
    assert read_ratings(connection) == []
    assert connection.count_rows(FORGOTTEN) == 1
