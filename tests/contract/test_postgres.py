"""A deployment's functions give the oracle's lists."""

import pandas as pd
import pytest

from cfsql.serving.planner import Route
from tests.contract.cases import CASES, LIVE_LENGTH, RATINGS, SAMPLE_USERS, assert_matches_oracle
from tests.helpers.deployments import call_function, deploy_model, fetch_recommendations
from tests.helpers.stores import connect_to_copy, get_rows

# PostgreSQL runs the models that are one sparse product.
DEPLOYABLE_CASES = [name for name, case in CASES.items() if Route.KERNEL_BATCH in case.routes]


@pytest.mark.slow
@pytest.mark.parametrize("case_name", DEPLOYABLE_CASES)
def test_deployed_function_matches_oracle(case_name, get_store, server, tmp_path):
    with connect_to_copy(get_store(case_name, "sql"), tmp_path) as db:
        deploy_model(server, db, "m", RATINGS)
        for item in (101, 104, 110):
            expected = db.similar_items(item, model="m")
            actual = call_function(server, "cf_m_similar", item, 10)
            assert get_rows(actual, "rank", "neighbor_id") == get_rows(expected, "rank", "neighbor_id")
    lists = [fetch_recommendations(server, "m", user, LIVE_LENGTH).assign(user_id=user) for user in SAMPLE_USERS]
    assert_matches_oracle(pd.concat(lists), CASES[case_name], SAMPLE_USERS, LIVE_LENGTH)
