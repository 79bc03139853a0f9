"""Deploying, redeploying and removing a model, as a role that may only create objects in its schema."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

import cfsql
from cfsql import ConfigError, Model
from tests.helpers.commands import make_command
from tests.helpers.data import parse_ratings
from tests.helpers.deployments import (
    APP_URL,
    connect_as_application,
    copy_rows,
    fetch_recommendations,
    list_deployed_names,
)
from tests.helpers.servers import PASSWORD
from tests.helpers.stores import connect_to_copy

ORDERS = "a: x; b: x p q r; c: x p q; d: x p"
STORE_NAME = "shop.duckdb"


def create_orders(connection):
    connection.execute("CREATE TABLE app.orders (user_id text, item_id text)")
    copy_rows(connection, parse_ratings(ORDERS), "app.orders")


@pytest.fixture(scope="module")
def store_template(postgres_url, tmp_path_factory):
    """A closed store with the model top, built from the table `orders` at APP_URL."""
    path = tmp_path_factory.mktemp("template") / STORE_NAME
    with psycopg.connect(postgres_url, autocommit=True) as server, pytest.MonkeyPatch.context() as patch:
        server.execute("DROP SCHEMA IF EXISTS app CASCADE; CREATE SCHEMA app")
        with connect_as_application(server, postgres_url, patch) as app:
            create_orders(app)
        with cfsql.connect(path) as db:
            db.set_source("ratings", APP_URL, table="orders")
            db.refresh()
    return path


@pytest.fixture
def app(store_template, server, postgres_url, monkeypatch):
    with connect_as_application(server, postgres_url, monkeypatch) as connection:
        create_orders(connection)
        yield connection


@pytest.fixture
def db(app, store_template, tmp_path):
    with connect_to_copy(store_template, tmp_path) as db:
        yield db


def fetch_items(connection, user="a"):
    return list(fetch_recommendations(connection, "top", user).item_id)


@contextmanager
def poll_concurrently(fetch_rows):
    """Call `fetch_rows` repeatedly in a thread. When the block ends, the yielded set has the distinct results."""
    results = set()
    stop = threading.Event()

    def poll_rows():
        while not stop.is_set():
            results.add(tuple(fetch_rows()))

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(poll_rows)
        try:
            yield results
        finally:
            stop.set()
    future.result()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_new_order_counts_immediately(app, db):
    report = db.deploy(APP_URL)
    assert report.history == {"user": "user_id", "item": "item_id"}
    assert fetch_items(app) == ["p", "q", "r"]
    app.execute("INSERT INTO orders VALUES ('a', 'p')")
    assert fetch_items(app) == ["q", "r"]


def test_unusual_arguments_are_treated_as_values(app, db):
    db.deploy(APP_URL)
    assert fetch_items(app, "a'); DROP TABLE orders; --") == ["x", "p", "q", "r"]
    assert fetch_items(app, None) == ["x", "p", "q", "r"]
    query = "SELECT count(rank) FROM (VALUES (2), (0), (-1), (NULL)) AS t (n), cf_top_recommend('a', n => n)"
    assert app.execute(query).fetchone() == (2,)


@pytest.mark.slow
def test_caller_needs_privileges_which_survive_redeployment(app, server, db):
    db.deploy(APP_URL)
    app.execute("CREATE VIEW home AS SELECT * FROM cf_top_recommend('a')")
    app.execute("GRANT SELECT ON ALL TABLES IN SCHEMA app TO web; REVOKE SELECT ON orders FROM web")
    app.execute("REVOKE EXECUTE ON FUNCTION cf_top_similar FROM PUBLIC")
    server.execute("SET ROLE web")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="orders"):
        fetch_items(server)
    app.execute("GRANT SELECT ON orders TO web")
    db.define("top", Model.preset("top", exclude=["q"], because=True))
    db.refresh()
    db.deploy(APP_URL)
    assert server.execute("SELECT item_id, because FROM app.home").fetchall() == [("p", "x"), ("r", "x")]
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="cf_top_similar"):
        server.execute("SELECT * FROM app.cf_top_similar('x')")


@pytest.mark.slow
def test_open_transaction_neither_blocks_deployment_nor_fails(app, server, db, monkeypatch):
    monkeypatch.setattr("cfsql.targets.postgres.install.DRAIN_TIMEOUT_SECONDS", 0.1)
    db.deploy(APP_URL)
    object_count = len(list_deployed_names(app))
    fetch_items(server)
    server.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    for _ in range(2):
        db.deploy(APP_URL)
        assert fetch_items(server) == ["p", "q", "r"]
    assert len(list_deployed_names(app)) > object_count
    server.execute("COMMIT")
    db.deploy(APP_URL)
    assert len(list_deployed_names(app)) == object_count


@pytest.mark.slow
def test_each_call_reads_a_single_deployment(server, db, empty_db):
    def fetch_scores():
        return server.execute("SELECT item_id, score FROM app.cf_top_recommend('a')").fetchall()

    empty_db.load_ratings(parse_ratings(ORDERS))
    empty_db.define("top", Model.preset("also_bought", trend=(0, 0, 0, 1), lift=2, exclude=["q"]))
    empty_db.refresh("top")
    expected = set()
    for store in (db, empty_db):
        store.deploy(APP_URL, history="orders")
        expected.add(tuple(fetch_scores()))
    assert len(expected) == 2
    with poll_concurrently(fetch_scores) as results:
        for store in (db, empty_db) * 6:
            store.deploy(APP_URL, history="orders")
    assert results == expected


@pytest.mark.slow
def test_killed_deployment_fails_no_call_and_leaves_no_object(app, server, db, tmp_path):
    def has_lock(condition):
        return bool(server.execute(f"SELECT FROM pg_locks WHERE {condition}").rowcount)

    db.deploy(APP_URL)
    db.close()
    names_before = list_deployed_names(app)
    with poll_concurrently(lambda: fetch_items(app)) as results:
        # The uncommitted change blocks the deployment after it has filled its tables and replaced two functions.
        with server.transaction(force_rollback=True):
            server.execute("ALTER FUNCTION app.cf_top_similar COST 101")
            with subprocess.Popen(make_command("deploy", tmp_path / STORE_NAME, APP_URL)) as process:
                try:
                    wait_until(lambda: has_lock("NOT granted") or process.poll() is not None)
                    assert process.poll() is None
                finally:
                    process.kill()
        wait_until(lambda: not has_lock("locktype = 'advisory'"))
        assert list_deployed_names(server) == names_before
        with cfsql.connect(tmp_path / STORE_NAME) as reopened:
            reopened.deploy(APP_URL)
    assert results == {("p", "q", "r")}
    assert len(list_deployed_names(app)) == len(names_before)


@pytest.mark.slow
def test_saved_deployment_is_repeated_when_the_store_changes(app, db):
    db.dismiss({"a": ["q"]})
    db.deploy(APP_URL, save=True)
    app.execute("INSERT INTO orders VALUES ('b', 'z')")
    assert "deployed top to env:APP_URL" in str(db.refresh())
    assert fetch_items(app) == ["p", "r", "z"]
    assert "deploys top to env:APP_URL" in str(db.status())
    assert not db.refresh().deployed
    assert PASSWORD not in db.sql("FROM cf_settings").to_csv()


@pytest.mark.slow
def test_forgotten_user_is_erased_from_deployment_of_dropped_model(app, db):
    db.dismiss({"a": ["q"]})
    db.deploy(APP_URL, save=True)
    db.drop("top")
    (table,) = [name for name in list_deployed_names(app) if "dismissed" in name]
    (user_hash,) = app.execute(f"SELECT user_hash FROM {table}").fetchone()
    assert len(user_hash) == 64
    db.forget_user("a")
    assert not db.refresh().deployed
    assert not app.execute(f"SELECT FROM {table}").rowcount
    assert PASSWORD not in db.sql("FROM cf_settings").to_csv()


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    ["DROP FUNCTION cf_top_similar", "DROP TABLE cf_top_items_2", "DROP SCHEMA app CASCADE; CREATE SCHEMA app"],
)
def test_refresh_restores_dropped_objects(db, server, postgres_url, monkeypatch, statement):
    monkeypatch.setenv("APP_URL", f"{postgres_url}?options=-csearch_path%3Dapp")
    db.set_source("ratings", None)
    db.deploy(APP_URL, history="SELECT 'ann' AS customer, 'x' AS sku", save=True)
    db.refresh()
    assert not db.refresh().deployed
    server.execute(f"SET search_path = app; {statement}")
    assert db.refresh().deployed
    assert fetch_items(server, " ann ") == ["p", "q", "r"]


@pytest.mark.slow
def test_only_deployed_objects_are_replaced_or_dropped(app, db):
    app.execute("CREATE TABLE cf_top_items_1 AS SELECT 1 AS id; CREATE TABLE cf_top_neighbors AS SELECT 1 AS id")
    app.execute("CREATE FUNCTION cf_top_similar(int) RETURNS int LANGUAGE sql RETURN 1")
    with pytest.raises(ConfigError, match=r"cf_top_similar\(integer\) already exists"):
        db.deploy(APP_URL, save=True)
    app.execute("ALTER FUNCTION cf_top_similar RENAME TO cf_unrelated")
    names_before = list_deployed_names(app)
    assert len(names_before) == 3
    assert not db.status().deployments

    db.deploy(APP_URL, save=True)
    app.execute("CREATE VIEW home AS SELECT * FROM cf_top_recommend('a')")
    with pytest.raises(ConfigError, match="view home depends"):
        db.undeploy(APP_URL)
    assert fetch_items(app) == ["p", "q", "r"]

    app.execute("DROP VIEW home")
    assert db.undeploy(APP_URL) == ["top"]
    assert list_deployed_names(app) == names_before
    assert not db.status().deployments
    with pytest.raises(ConfigError, match="No model is deployed"):
        db.undeploy(APP_URL)


@pytest.mark.slow
def test_saved_history_survives_an_unsaved_deployment(app, db):
    db.deploy(APP_URL, history="SELECT * FROM orders WHERE user_id <> 'a'", save=True)
    db.deploy(APP_URL)
    assert fetch_items(app) == ["x", "p", "q", "r"]
    db.define("top", Model.preset("top", exclude=["r"]))
    assert "new settings" in str(db.deploy(APP_URL, history="orders"))
    assert fetch_items(app) == ["p", "q", "r"]
    db.refresh()
    assert fetch_items(app) == ["x", "p", "q"]


def test_force_removes_saved_deployment_to_unreachable_server(db, monkeypatch):
    db.deploy(APP_URL, save=True)
    monkeypatch.delenv("APP_URL")
    with pytest.raises(ConfigError, match="not set"):
        db.undeploy(APP_URL)
    assert db.status().deployments
    assert db.undeploy(APP_URL, force=True) == []
    assert db.status().deployments == []


@pytest.mark.slow
def test_report_lists_the_missing_indexes(app, db):
    app.execute("""
        CREATE TABLE carts (id int PRIMARY KEY, "Buyer" varchar(9), state text);
        CREATE TABLE "Lines" (id int PRIMARY KEY, cart int, sku text);
        INSERT INTO carts VALUES (1, 'a', '100%: $$paid'); INSERT INTO "Lines" VALUES (1, 1, 'p')
    """)
    query = """SELECT "Buyer", sku FROM carts c JOIN "Lines" l ON c.id = l.cart WHERE state = '100%: $$paid' -- all;"""
    statements = db.deploy(APP_URL, history=query).indexes
    assert fetch_items(app) == ["x", "q", "r"]
    assert sorted(statements) == [
        'CREATE INDEX CONCURRENTLY ON app."Lines" (cart)',
        'CREATE INDEX CONCURRENTLY ON app.carts ("Buyer")',
    ]
    for statement in statements:
        app.execute(statement)
    assert db.deploy(APP_URL, history=query).indexes == []
    assert "CREATE INDEX CONCURRENTLY ON app.orders (user_id);" in str(db.deploy(APP_URL))


def test_function_is_recreated_with_its_grants_when_the_id_type_changes(app, db):
    db.deploy(APP_URL)
    app.execute("REVOKE EXECUTE ON FUNCTION cf_top_recommend FROM PUBLIC")
    db.deploy(APP_URL, history="SELECT ascii(user_id) AS user_id, item_id FROM orders")
    assert fetch_items(app, ord("a")) == ["p", "q", "r"]
    assert list_deployed_names(app).count("cf_top_recommend") == 1
    query = "SELECT has_function_privilege('web', 'cf_top_recommend(bigint, bigint)', 'EXECUTE')"
    assert app.execute(query).fetchone() == (False,)


@pytest.mark.slow
def test_invalid_deployment_names_its_cause_and_creates_nothing(app, db, tmp_path):
    db.define("people", Model.preset("also_bought", by="user"))
    db.load_items([{"item_id": "unrated", "stock": 1}])
    db.define("empty", Model.preset("also_bought", where="stock > 0"))
    assert "no item passes the filters" in str(db.refresh())
    for arguments, message in (
        ({"model": "people"}, "'people' cannot run in PostgreSQL"),
        ({"model": "absent"}, "no model 'absent'"),
        ({"target": f"sqlite:///{tmp_path}/app.db"}, "only in PostgreSQL"),
        ({"target": "top.csv"}, "needs PostgreSQL's URL"),
        ({"target": f"postgresql://app@{app.info.host}:{app.info.port}/other"}, "with history="),
        ({"history": "absent"}, '"absent" does not exist'),
        ({"history": "SELECT user_id FROM orders"}, "no item column"),
        ({"history": "SELECT *, 'today'::text AS time FROM orders"}, "time column 'time' is text"),
        ({"history": "SELECT user_id, 1 AS item_id FROM orders"}, "items are bigint, and the model has others"),
        ({"history": "SELECT user_id, upper(item_id) AS item_id FROM orders"}, "knows none of the items .* 'X'"),
        ({"history": "SELECT user_id, item_id AS id FROM orders"}, "more often numbers the rows"),
        ({"model": "empty"}, "every list would be empty"),
        ({"where": "true"}, "'where' is not an option"),
    ):
        with pytest.raises(cfsql.CfsqlError, match=message):
            db.deploy(**{"target": APP_URL} | arguments)
    db.set_source("ratings", APP_URL, table="orders", where="user_id <> 'd'")
    with pytest.raises(ConfigError, match="only DuckDB can apply"):
        db.deploy(APP_URL)
    assert list_deployed_names(app) == []


@pytest.mark.slow
def test_command_line_saves_and_removes_a_deployment(app, db, run):
    db.close()
    assert "cf_top_recommend(user, n)" in run(f"deploy {STORE_NAME} {APP_URL} --history orders --user 1 --save")
    assert "deployed top" in run(f"refresh {STORE_NAME}")
    assert fetch_items(app) == ["p", "q", "r"]
    assert run(f"deploy {STORE_NAME} {APP_URL} --remove") == "Removed top.\n"
    assert list_deployed_names(app) == []


@pytest.mark.slow
def test_command_line_deploys_each_named_model(db, run):
    db.define("other", Model.preset("popular"))
    db.refresh("other")
    db.close()
    history = "SELECT 'a' AS customer, 'x' AS sku"
    output = run(f'deploy {STORE_NAME} {APP_URL} --model top --model other --history "{history}"')
    assert "deployed top to" in output
    assert "deployed other to" in output
    assert run(f"deploy {STORE_NAME} {APP_URL} --remove -m top -m other") == "Removed top, other.\n"
