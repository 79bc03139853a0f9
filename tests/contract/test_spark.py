"""The Spark engine stores the oracle's lists."""

import pytest

import cfsql
from tests.contract.cases import CASES, STORED_LENGTH, USERS, assert_matches_oracle

pytestmark = pytest.mark.spark
# The others are among Spark's longest tests.
QUICK_CASES = ("also_bought", "item_mean")


@pytest.mark.parametrize(
    "case_name", [name if name in QUICK_CASES else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_stored_lists_match_oracle(case_name, get_store, spark):
    with cfsql.connect(get_store(case_name, spark), read_only=True) as reader:
        stored = reader.sql("FROM cf_m_recommendations ORDER BY user_id, rank")
    assert_matches_oracle(stored, CASES[case_name], USERS, STORED_LENGTH)
