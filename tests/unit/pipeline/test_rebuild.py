"""A refresh rebuilds a model whose formulas changed or whose objects were dropped."""

import shutil
import subprocess
import sys

import pytest

import cfsql
from tests.helpers.data import make_ratings, parse_ratings
from tests.helpers.stores import build_database


@pytest.mark.slow
def test_a_changed_formula_is_rebuilt(tmp_path):
    build_database(make_ratings(), "stars", path=tmp_path / "s.duckdb").close()
    script = """
import sys, cfsql
from cfsql.queries import statistics
statistics.BIAS_DAMPING["item"] = 3
with cfsql.connect(sys.argv[1]) as db:
    print(db.status().models[0].pending, db.refresh("m")["m"].status, db.refresh("m")["m"].status)
    assert abs(db.predict(1, 105, "m") - db.predict([(1, 105)], "m").prediction[0]) < 1e-9
"""
    assert not cfsql.refresh(tmp_path / "s.duckdb", "m").changed
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "s.duckdb"], text=True)
    assert output.split() == ["formulas", "built", "unchanged"]


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("rebuild") / "store.duckdb"
    with cfsql.connect(path) as db:
        db.load_ratings(parse_ratings("a: x; b: x p q r; c: x p q; d: x p"))
        db.refresh()
    return path


@pytest.mark.parametrize("refreshes_by_path", [False, True])
@pytest.mark.parametrize(
    ("object_type", "name"),
    [
        ("TABLE", "cf_top_neighbors"),
        ("TABLE", "cf_top_users"),
        ("VIEW", "cf_top_similarity"),
        ("MACRO TABLE", "cf_top_recommend"),
    ],
)
@pytest.mark.slow
def test_a_dropped_object_is_reported_and_rebuilt(store_path, tmp_path, object_type, name, refreshes_by_path):
    path = shutil.copy(store_path, tmp_path)
    with cfsql.connect(path) as db:
        db.sql(f"DROP {object_type} {name}")
        status = db.status()
        assert name in str(status)
        assert "up to date" not in str(status)
        assert name in status.problems(99)[0]
        if name in ("cf_top_neighbors", "cf_top_recommend"):
            with pytest.raises(cfsql.NotReadyError, match=f"{name}.*refresh"):
                db.recommend("a", 30)
        report = cfsql.refresh(path) if refreshes_by_path else db.refresh()
        assert report["top"].status == "built"
        assert list(db.recommend("a", 30).item_id) == ["p", "q", "r"]
        assert "up to date" in str(db.status())
