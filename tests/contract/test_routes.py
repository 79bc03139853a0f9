"""Every route gives the oracle's lists, from the tables of either local engine."""

from dataclasses import dataclass, field

import pandas as pd
import pytest

import cfsql
from cfsql.serving.planner import Route
from tests.contract.cases import (
    CASE_NAMES,
    CASES,
    LIVE_LENGTH,
    SAMPLE_USERS,
    STORED_LENGTH,
    USERS,
    assert_matches_oracle,
    record_routes,
)
from tests.helpers import internals
from tests.helpers.stores import connect_to_copy


@dataclass(frozen=True, kw_only=True)
class Call:
    """A call that suits one route, and the route that answers it for a model that does not."""

    n: int
    fallback: Route
    is_batch: bool = False
    options: dict = field(default_factory=dict)


CALLS = {
    Route.CACHE: Call(n=LIVE_LENGTH, fallback=Route.LIVE_MACRO),
    Route.STORED_MACRO: Call(n=STORED_LENGTH, fallback=Route.LIVE_MACRO),
    Route.LIVE_MACRO: Call(n=LIVE_LENGTH, fallback=Route.LIVE_MACRO),
    Route.SQL_QUERY: Call(n=LIVE_LENGTH, fallback=Route.SQL_QUERY, options={"columns": ["title"]}),
    Route.STORED_BATCH: Call(n=STORED_LENGTH, fallback=Route.SQL_BATCH, is_batch=True),
    Route.KERNEL_BATCH: Call(n=LIVE_LENGTH, fallback=Route.SQL_BATCH, is_batch=True),
    Route.SQL_BATCH: Call(n=LIVE_LENGTH, fallback=Route.SQL_BATCH, is_batch=True),
}
ENGINES = ["sql", "kernel"]


@pytest.mark.parametrize("route", Route)
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_route_matches_oracle(case_name, engine, route, get_store, monkeypatch, caplog):
    case = CASES[case_name]
    call = CALLS[route]
    path = get_store(case_name, engine)
    internals.force_engine(monkeypatch, "kernel" if route == Route.KERNEL_BATCH else "sql")
    with cfsql.connect(path, read_only=True) as reader:
        if route == Route.CACHE:
            internals.warm_cache(reader, "lists")
        with record_routes(caplog) as routes:
            if call.is_batch:
                users = USERS
                lists = reader.recommend(users, call.n, "m", **call.options)
            else:
                users = SAMPLE_USERS
                lists = pd.concat(reader.recommend(user, call.n, "m", **call.options) for user in users)
    if case.model.exclude_seen_by:  # SQL answers for a user whose list is empty
        assert route in routes
    else:
        assert set(routes) == {route if route in case.routes else call.fallback}
    assert_matches_oracle(lists, case, users, call.n)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_stored_lists_and_their_export_match_oracle(case_name, engine, get_store, tmp_path):
    with cfsql.connect(get_store(case_name, engine), read_only=True) as reader:
        stored = reader.sql("FROM cf_m_recommendations ORDER BY user_id, rank")
        reader.export(tmp_path / "lists.parquet", model="m")
    assert_matches_oracle(stored, CASES[case_name], USERS, STORED_LENGTH)
    assert_matches_oracle(pd.read_parquet(tmp_path / "lists.parquet"), CASES[case_name], USERS, STORED_LENGTH)


def test_snapshot_matches_oracle(get_store, tmp_path):
    with connect_to_copy(get_store("blended", "sql"), tmp_path) as db:
        db.refresh("m", publish=tmp_path / "live.duckdb")
    with cfsql.connect(tmp_path / "live.duckdb", read_only=True) as reader:
        assert_matches_oracle(reader.recommend(USERS, LIVE_LENGTH, "m"), CASES["blended"], USERS, LIVE_LENGTH)


def test_batch_scores_only_stale_users_live(get_store, tmp_path, caplog):
    with connect_to_copy(get_store("also_bought", "sql"), tmp_path) as db:
        first_item, _ = CASES["also_bought"].oracle.recommend(USERS[0], 1)[0]
        db.dismiss({USERS[0]: [first_item]})
        with record_routes(caplog) as routes:
            lists = db.recommend(USERS, STORED_LENGTH, "m")
    assert routes == [Route.STORED_BATCH, Route.SQL_BATCH]
    assert first_item not in lists[lists.user_id == USERS[0]].item_id.tolist()
    assert_matches_oracle(lists[lists.user_id != USERS[0]], CASES["also_bought"], USERS[1:], STORED_LENGTH)
