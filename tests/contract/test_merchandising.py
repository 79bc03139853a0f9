"""`rerank`, `recommend_users` and the rules that compare catalogue values, on every interface, against the oracle."""

import io
import math
from contextlib import redirect_stdout

import pandas as pd
import pytest

import cfsql
from cfsql.serving.planner import Route
from tests.contract.cases import CASES, SAMPLE_USERS, USERS, assert_lists_equal, get_values, record_routes
from tests.helpers import internals
from tests.helpers.commands import run_in_process
from tests.helpers.stores import get_rows

CASE_NAMES = ["blended", *(pytest.param(name, marks=pytest.mark.slow) for name in ("item_mean", "user_sum", "popular"))]
KNOWN_ITEMS = [120, 103, 111, 101, 117, 108]
UNKNOWN_ITEMS = [900, 800]


@pytest.fixture
def case(case_name):
    return CASES[case_name]


@pytest.fixture
def path(case_name, get_store):
    return get_store(case_name, "sql")


@pytest.fixture
def reader(path):
    with cfsql.connect(path, read_only=True) as db:
        yield db


def run_csv_command(line):
    with redirect_stdout(io.StringIO()) as stdout:
        run_in_process(f"cfsql {line} --model m --format csv")
    return pd.read_csv(io.StringIO(stdout.getvalue()))


def export_rows(reader, directory, **options):
    reader.export(directory / "rows.parquet", model="m", **options)
    return pd.read_parquet(directory / "rows.parquet")


def list_allowed(case, user, items, **settings):
    return [(item, score) for item, score in case.list_items(user, **settings) if item in items]


@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_rerank_matches_oracle(case, path, reader, tmp_path):
    items = [UNKNOWN_ITEMS[0], *KNOWN_ITEMS, KNOWN_ITEMS[0], UNKNOWN_ITEMS[1]]
    results = [
        pd.concat(reader.rerank(user, items, "m") for user in SAMPLE_USERS),
        pd.concat(reader.sql("FROM cf_m_rerank(?, ?)", [user, items]) for user in SAMPLE_USERS),
        reader.rerank(SAMPLE_USERS, items, "m"),
        reader.rerank(None, dict.fromkeys(SAMPLE_USERS, items), "m"),
        export_rows(reader, tmp_path, what="reranked", allow=dict.fromkeys(SAMPLE_USERS, items)),
        pd.concat(run_csv_command(f"rerank {path} {user} {' '.join(map(str, items))}") for user in SAMPLE_USERS),
    ]
    expected = {user: list_allowed(case, user, KNOWN_ITEMS, repeats=True) for user in SAMPLE_USERS}
    unknown_rows = [(user, rank, item) for user in SAMPLE_USERS for rank, item in enumerate(UNKNOWN_ITEMS, 7)]
    for result in results:
        assert_lists_equal(result[result.source != "unknown"], expected)
        assert get_rows(result[result.source == "unknown"], "user_id", "rank", "item_id") == unknown_rows


@pytest.mark.parametrize("case_name", ["blended"])
def test_cache_reranks_known_items_and_declines_others(case, reader, caplog):
    internals.warm_cache(reader, "lists")
    with record_routes(caplog) as routes:
        known = reader.rerank(1, KNOWN_ITEMS, "m")
        with_unknown = reader.rerank(1, [900, *KNOWN_ITEMS], "m")
    assert routes == [Route.CACHE, Route.SQL_QUERY]
    assert_lists_equal(known, {1: list_allowed(case, 1, KNOWN_ITEMS, repeats=True)})
    assert with_unknown.item_id.tolist() == [*known.item_id, 900]


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_audience_matches_oracle(case, path, reader, tmp_path, repeats):
    items = [103, 111]
    scores = {user: dict(case.list_items(user, repeats=repeats)) for user in USERS}
    expected = []
    for item in items:
        users = [user for user in USERS if not math.isnan(scores[user].get(item, math.nan))]
        users.sort(key=lambda user: -round(scores[user][item], 9))
        expected += [(item, rank, user) for rank, user in enumerate(users[:4], 1)]
    assert expected or case.model.similarity is None
    results = [
        reader.recommend_users(items, 4, "m", repeats=repeats),
        pd.concat(reader.sql("FROM cf_m_recommend_users(?, n := 4, repeats := ?)", [item, repeats]) for item in items),
        export_rows(reader, tmp_path, what="audiences", n=4, repeats=repeats).query("item_id in @items"),
        run_csv_command(f"recommend-users {path} 103 111 -n 4 {'--repeats' if repeats else ''}"),
    ]
    for result in results:
        assert list(result.columns) == ["item_id", "rank", "user_id", "score"]
        assert get_rows(result, "item_id", "rank", "user_id") == expected
        assert result.score.tolist() == pytest.approx([scores[user][item] for item, _, user in expected], 1e-6)


@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_allow_for_each_user_matches_oracle(case, path, reader, tmp_path):
    allow = {user: list(range(101 + user, 126, 2)) for user in SAMPLE_USERS}
    pairs = pd.DataFrame([(user, item) for user in allow for item in allow[user]], columns=["user_id", "item_id"])
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    results = [
        reader.recommend([*SAMPLE_USERS, USERS[-1]], 5, "m", allow=allow),  # the last user has no candidates
        pd.concat(reader.recommend(user, 5, "m", allow=pairs) for user in SAMPLE_USERS),
        export_rows(reader, tmp_path, n=5, allow=pairs),
        run_csv_command(f"recommend {path} -n 5 --allow-pairs {tmp_path / 'pairs.csv'}"),
    ]
    for result in results:
        assert_lists_equal(result, {user: list_allowed(case, user, allow[user])[:5] for user in SAMPLE_USERS})


@pytest.mark.parametrize("route", [Route.CACHE, Route.SQL_QUERY, Route.KERNEL_BATCH, Route.SQL_BATCH])
@pytest.mark.parametrize(("column", "repeats"), [("shade", True), ("labels", False)])
@pytest.mark.parametrize("case_name", ["blended"])
def test_exclude_seen_by_matches_oracle(case, reader, route, column, repeats, monkeypatch, caplog):
    options = {"exclude_seen_by": column, "repeats": repeats}
    expected = {user: case.list_items(user, 2, **options) for user in USERS}
    assert expected != {user: case.list_items(user, 2, repeats=repeats) for user in USERS}
    internals.force_engine(monkeypatch, "kernel" if route == Route.KERNEL_BATCH else "sql")
    if route == Route.CACHE:
        internals.warm_cache(reader, "lists")
    with record_routes(caplog) as routes:
        if route in (Route.KERNEL_BATCH, Route.SQL_BATCH):
            lists = reader.recommend(USERS, 2, "m", **options)
        else:
            expected = {user: expected[user] for user in USERS[:5] if expected[user]}
            lists = pd.concat(reader.recommend(user, 2, "m", **options) for user in expected)
    assert set(routes) == {route}
    assert_lists_equal(lists, expected)


@pytest.mark.parametrize("columns", [["shade"], ["labels"], ["shade", "labels"]], ids="+".join)
@pytest.mark.parametrize("case_name", ["item_mean"])
def test_match_on_keeps_the_neighbors_with_a_common_value(case, path, reader, columns, tmp_path):
    expected = [
        (item, neighbor)
        for item, neighbors in sorted(case.oracle.lists.items())
        for neighbor in neighbors
        if all(get_values(item, column) & get_values(neighbor, column) for column in columns)
    ]
    exported = export_rows(reader, tmp_path, what="neighbors", match_on=columns)
    assert get_rows(exported, "item_id", "neighbor_id") == expected
    item, _ = expected[0]
    for result in (
        reader.similar_items(item, 30, "m", match_on=columns),
        run_csv_command(f"similar {path} {item} -n 30 --match-on {','.join(columns)}"),
    ):
        assert get_rows(result, "item_id", "neighbor_id") == [pair for pair in expected if pair[0] == item]
