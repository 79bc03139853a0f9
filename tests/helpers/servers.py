"""Context managers that run a real database server on the loopback interface, in a temporary directory."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "only-for-this-test"


def find_postgres_programs():
    """Return the directory in CFSQL_POSTGRES, or that of Debian's newest PostgreSQL, or None."""
    if os.environ.get("CFSQL_POSTGRES"):
        return Path(os.environ["CFSQL_POSTGRES"])
    initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not initdb_paths:
        return None
    return initdb_paths[-1].parent


def find_mariadb_program():
    return shutil.which("mariadbd", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
    return port


def _choose_server_user(service_account):
    """Return `service_account` if this process is root, as which the servers refuse to run, and otherwise None."""
    return service_account if os.geteuid() == 0 else None


@contextmanager
def _create_server_directory(user):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        if user:
            shutil.chown(directory, user)
        yield Path(directory)


@contextmanager
def start_postgres():
    """Yield the superuser's URL. The server's time zone is not UTC, and its collation is not byte order."""
    programs = find_postgres_programs()
    user = _choose_server_user("postgres")
    port = _find_free_port()
    with _create_server_directory(user) as directory:

        def run_program(name, *arguments):
            command = [programs / name, "-D", "data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        (directory / "password").write_text(PASSWORD)
        initdb_options = ["-U", "shop", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync"]
        is_version_14 = b") 14." in subprocess.check_output([programs / "postgres", "-V"])
        if not is_version_14:
            initdb_options += ["--locale-provider=icu", "--icu-locale=en"]
        run_program("initdb", *initdb_options)
        server_options = f"-h 127.0.0.1 -p {port} -k {directory} -F -c TimeZone=Asia/Tokyo"
        run_program("pg_ctl", "start", "-l", "log", "-o", server_options)
        try:
            yield f"postgresql://shop:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")


@contextmanager
def start_mariadb():
    """Yield the URL of a database. The server is at UTC+9, and its default SQL mode truncates values silently."""
    user = _choose_server_user("mysql")
    port = _find_free_port()
    with _create_server_directory(user) as directory:
        process_options = {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        common_options = ["--no-defaults", f"--datadir={directory}/data"]
        subprocess.run(["mariadb-install-db", *common_options, "--skip-test-db"], check=True, **process_options)
        init_file = directory / "start.sql"
        init_file.write_text(
            f"CREATE DATABASE shop;\nGRANT ALL ON shop.* TO shop@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
        )
        socket_path = directory / "socket"
        command = [
            find_mariadb_program(),
            *common_options,
            f"--port={port}",
            "--bind-address=127.0.0.1",
            f"--socket={socket_path}",
            f"--init-file={init_file}",
            "--skip-name-resolve",
            "--default-time-zone=+09:00",
            "--sql-mode=",
        ]
        with subprocess.Popen(command, **process_options) as server:
            try:
                while server.poll() is None and not socket_path.exists():
                    time.sleep(0.05)
                yield f"mysql+pymysql://shop:{PASSWORD}@127.0.0.1:{port}/shop"
            finally:
                server.kill()
