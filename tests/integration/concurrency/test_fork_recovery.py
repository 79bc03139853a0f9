"""After a fork, a reader reopens its file and a writer refuses to work."""

import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import cfsql
from tests.helpers.data import make_ratings
from tests.helpers.processes import count_ratings, create_empty_store, start_python
from tests.helpers.stores import build_database

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")

READER_SCRIPT = """
import os, subprocess, sys
import cfsql

def get_spill_directory():
    return reader.sql("SELECT current_setting('temp_directory') AS directory").directory[0]

reader = cfsql.connect(sys.argv[1], read_only=True)
for _ in range(20):
    reader.recommend(1, model="m")
spill_directory = get_spill_directory()
for depth in range(2):
    child_id = os.fork()
    if child_id:
        _, exit_status = os.waitpid(child_id, 0)
        assert exit_status == 0
        assert len(reader.recommend(1, model="m")) == 10
        # A new process removes abandoned temporary directories.
        subprocess.run([sys.executable, "-c", "import cfsql; cfsql.connect()"], check=True)
        assert os.path.isdir(os.path.dirname(spill_directory))
        break
    assert len(reader.recommend(model="m")) > 200
    assert get_spill_directory() != spill_directory
    spill_directory = get_spill_directory()
    assert len(cfsql.connect(sys.argv[1], read_only=True).recommend(2, model="m")) == 10
"""

WRITER_SCRIPT = """
import os, sys
import cfsql

db = cfsql.connect(sys.argv[1])
db.rate(1, 1)
if not os.fork():
    for call in (lambda: db.rate(2, 1), lambda: cfsql.connect(sys.argv[1])):
        try:
            call()
        except cfsql.StoreError as error:
            print(error)
    db.close()
    sys.exit()
_, exit_status = os.wait()
assert exit_status == 0
db.rate(3, 1)
"""

WSGI_APP = """
import os
import cfsql

db = cfsql.connect("live.duckdb", read_only=True)
db.recommend(1)

def app(environ, start_response):
    start_response("200 OK", [])
    db.recommend()
    return [f"{os.getpid()} {db.recommend(1).version[0]}".encode()]
"""


@pytest.mark.slow
def test_reader_survives_nested_forks_with_separate_spill_directories(tmp_path):
    path = tmp_path / "store.duckdb"
    build_database(make_ratings(), cfsql.Model.preset("also_bought", store=10), path=path).close()
    assert start_python(READER_SCRIPT, path).wait(300) == 0


def test_writer_raises_in_forked_child(tmp_path):
    store = create_empty_store(tmp_path)
    output, _ = start_python(WRITER_SCRIPT, store, stdout=subprocess.PIPE).communicate(timeout=300)
    assert output.count("was forked") == 2
    assert count_ratings(store) == 2


def publish_version(store, version):
    """Publish a snapshot whose catalog has `version` in the column of that name."""
    with cfsql.connect(store) as db:
        db.load_items({item: {"version": version} for item in range(101, 126)})
        db.refresh("top", publish=store.with_name("live.duckdb"))


def fetch_worker_and_version(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=30) as response:
        worker_id, version = response.read().split()
    return int(worker_id), int(version)


@pytest.mark.slow
def test_preloaded_gunicorn_workers_follow_new_snapshots(tmp_path):
    store = tmp_path / "store.duckdb"
    with cfsql.connect(store) as db:
        db.load_ratings(make_ratings())
    publish_version(store, 0)
    (tmp_path / "app.py").write_text(WSGI_APP)
    worker_ids = set()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(6) as clients:
        host, port = listener.getsockname()
        options = ["--preload", "--workers=3", f"--bind=fd://{listener.fileno()}", "--no-control-socket"]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "app:app"],
            cwd=tmp_path,
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            for expected_version in range(4):
                if expected_version > 0:
                    publish_version(store, expected_version)
                responses = list(clients.map(fetch_worker_and_version, [f"http://{host}:{port}"] * 30))
                assert {version for _, version in responses} == {expected_version}
                worker_ids |= {worker_id for worker_id, _ in responses}
        finally:
            server.terminate()
            _, server_log = server.communicate(timeout=60)
    assert len(worker_ids) == 3, server_log
    assert server.returncode == 0, server_log
    assert "ERROR" not in server_log
