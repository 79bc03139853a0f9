"""Publishing under the file system rules of Windows, which are simulated."""

import os
from pathlib import Path

import duckdb
import pytest

import cfsql
from tests.helpers.data import make_ratings
from tests.helpers.stores import build_database


@pytest.fixture
def open_files(monkeypatch):
    """A set of paths. Links fail, and so does deleting or replacing a file that is in the set or read-only."""
    paths = set()
    original_unlink = os.unlink
    original_replace = os.replace

    def refuse_link(*_, **__):
        raise OSError(22, "Dem Client fehlt ein erforderliches Recht")

    def check_removable(path):
        file = Path(path)
        if file in paths or (file.is_file() and not file.stat().st_mode & 0o200):
            raise PermissionError(13, "Zugriff verweigert")

    def unlink_file(path, **options):
        check_removable(path)
        original_unlink(path, **options)

    def replace_file(source, destination, **options):
        check_removable(destination)
        original_replace(source, destination, **options)

    monkeypatch.setattr(os, "symlink", refuse_link)
    monkeypatch.setattr(os, "link", refuse_link)
    monkeypatch.setattr(os, "unlink", unlink_file)
    monkeypatch.setattr(os, "replace", replace_file)
    return paths


@pytest.mark.slow
def test_publishing_works_without_links_and_with_open_files(tmp_path, open_files, caplog):
    store_path = tmp_path / "store.duckdb"
    published_path = tmp_path / "live.duckdb"

    def publish_version(version):
        with cfsql.connect(store_path) as db:
            db.load_items({item: {"version": version} for item in range(101, 126)})
        return cfsql.refresh(store_path, "m", publish=published_path).published

    def read_version_with_duckdb():
        with duckdb.connect(published_path, read_only=True) as connection:
            (version,) = connection.execute("SELECT version FROM cf_m_recommend(1, n := 1)").fetchone()
        return version

    def list_snapshots():
        return list(tmp_path.glob("*.snapshots/snapshot_*"))

    build_database(make_ratings(), "also_bought", path=store_path).close()
    publish_version(0)
    with cfsql.connect(published_path, read_only=True) as reader:
        for version in (1, 2, 3):
            assert publish_version(version)
            assert set(reader.recommend(1, model="m").version) == {version}
            assert read_version_with_duckdb() == version
        assert not published_path.is_symlink()
        assert len(list_snapshots()) == 2
        assert not publish_version(3)
        with pytest.raises(cfsql.ReadOnlyError, match="published snapshot"):
            cfsql.connect(published_path)

        open_files.update([published_path, *list_snapshots()])
        assert publish_version(4)
        assert set(reader.recommend(1, model="m").version) == {4}
        assert read_version_with_duckdb() == 3
        assert "until the next refresh" in caplog.text

        with cfsql.connect(store_path) as db:
            db.forget_user(7)
        with pytest.raises(cfsql.StoreError, match="contains a forgotten user"):
            publish_version(4)
        open_files.clear()
        publish_version(4)
        assert read_version_with_duckdb() == 4
        assert len(list_snapshots()) == 1

    published_path.chmod(0o600)
    published_path.write_text("an unrelated file")
    with pytest.raises(cfsql.ConfigError, match="did not publish it"):
        publish_version(5)
