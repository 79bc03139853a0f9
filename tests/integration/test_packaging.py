"""cfsql works when installed outside the checkout, and its files work under both major versions of DuckDB."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers.paths import REFERENCE, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")]

PRINT_QUERY_RESULTS = """
import sys, duckdb
connection = duckdb.connect(sys.argv[1], read_only=True)
for statement in connection.extract_statements(open(sys.argv[2]).read()):
    for row in connection.execute(statement).fetchall():
        print([round(value, 6) if isinstance(value, float) else value for value in row])
    print()
"""
PRINT_DUCKDB_MAJOR_VERSION = "import duckdb; print(duckdb.__version__.partition('.')[0])"


def run_program(*arguments, cwd=None, env=None):
    return subprocess.check_output(list(map(str, arguments)), text=True, cwd=cwd, env=env)


def run_installed_cli(directory, *arguments, env=None):
    return run_program(directory / "env" / "bin" / "cfsql", *arguments, cwd=directory, env=env)


def install_package(requirement, directory):
    """Install `requirement` in `directory`/env."""
    run_program("uv", "venv", "-q", "--no-project", directory / "env", cwd=directory)
    run_program("uv", "pip", "install", "-q", "--python", directory / "env", requirement, cwd=directory)


@pytest.fixture(scope="module")
def wheel_install(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_program("uv", "build", "-q", "--wheel", "-o", directory, ROOT)
    (wheel,) = directory.glob("*.whl")
    install_package(wheel, directory)
    assert "classic" in run_installed_cli(directory, "demo", "s.duckdb")
    return directory


@pytest.fixture(scope="module")
def git_install(tmp_path_factory):
    directory = tmp_path_factory.mktemp("git")
    install_package(f"git+file://{ROOT}", directory)
    run_installed_cli(directory, "load", "s.duckdb", REFERENCE / "ratings.csv")
    return directory


@pytest.fixture(scope="module", autouse=True)
def environment_without_pythonpath():
    """An installed cfsql must not import the checkout."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("PYTHONPATH", raising=False)
        yield


@pytest.mark.parametrize("install_fixture", ["wheel_install", "git_install"])
def test_install_includes_migrations_and_the_report_template(install_fixture, request):
    directory = request.getfixturevalue(install_fixture)
    run_installed_cli(directory, "evaluate", "s.duckdb", "-m", "stars", "--report", "r.html")
    assert "RMSE" in (directory / "r.html").read_text()


def test_kernel_runs_without_a_writable_cache_directory(wheel_install):
    # A file at the path of each cache directory simulates a read-only install, since root ignores permissions.
    (kernel_module,) = wheel_install.glob("env/lib/*/site-packages/cfsql/sparse/kernel.py")
    cache_path = kernel_module.with_name("__pycache__")
    shutil.rmtree(cache_path, ignore_errors=True)
    cache_path.touch()
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(cache_path))
    output = run_installed_cli(wheel_install, "refresh", "s.duckdb", "--force", "--engine", "kernel", env=environment)
    assert "kernel engine" in output


@pytest.mark.parametrize("writer", ["this_python", "other_python"])
def test_files_work_across_duckdb_major_versions(writer, tmp_path):
    other_python = os.environ.get("CFSQL_OTHER_PYTHON")
    if not other_python:
        pytest.skip("CFSQL_OTHER_PYTHON does not name a Python with the other major version of DuckDB")
    first_python = sys.executable if writer == "this_python" else other_python
    second_python = other_python if writer == "this_python" else sys.executable
    first_version = run_program(first_python, "-c", PRINT_DUCKDB_MAJOR_VERSION)
    assert run_program(second_python, "-c", PRINT_DUCKDB_MAJOR_VERSION) != first_version

    store_path = tmp_path / "s.duckdb"
    published_path = tmp_path / "live.duckdb"
    run_program(first_python, "-m", "cfsql", "demo", store_path, cwd=ROOT)
    run_program(first_python, "-m", "cfsql", "refresh", store_path, "--publish", published_path, cwd=ROOT)
    for path in (store_path, published_path):
        arguments = ("-c", PRINT_QUERY_RESULTS, path, ROOT / "sql" / "examples.sql")
        assert run_program(second_python, *arguments) == run_program(first_python, *arguments)

    run_program(second_python, "-m", "cfsql", "rate", store_path, 1, 1, 5, cwd=ROOT)
    assert "published" in run_program(second_python, "-m", "cfsql", "refresh", store_path, cwd=ROOT)
    assert "rank" in run_program(first_python, "-m", "cfsql", "recommend", published_path, 1, cwd=ROOT)
