"""Frames, Arrow tables, matrices, dicts and lists load as ratings."""

import io
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from cfsql.errors import DataError
from cfsql.ingest import ratings, staging
from cfsql.storage import opening
from tests.helpers.loading import read_ratings
from tests.helpers.stores import read_staged_rows

ROWS = [(0, 1, 4.5), (1, 0, 2.0)]

FRAME = pd.DataFrame(ROWS, columns=["user", "item", "rating"])

MATRIX = np.array([[0, 4.5], [2, 0]])

SOURCES = {
    "frame": FRAME,
    "indexed": FRAME.set_index(["user", "item"]),
    "unnamed": pd.DataFrame(ROWS),
    "floats": FRAME.astype(float),
    "categories": FRAME.astype({"user": "category", "item": str}),
    "mixed": pd.DataFrame({"user": [0, "1"], "item": [1.0, 0], "rating": ["4.5", 2]}),
    "arrow": pa.table(FRAME),
    "dense": MATRIX,
    "sparse": scipy.sparse.csr_array(([4.5, 2, 0], ([0, 1, 1], [1, 0, 1]))),
    "tuples": ROWS,
    "pair keys": {(0, 1): 4.5, (1, 0): 2},
    "joined keys": {"0_1": 4.5, "1_0": 2},
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_object_type_gives_the_same_rows(connection, kind):
    assert ratings.load_ratings(connection, SOURCES[kind]).added == 2
    assert read_ratings(connection) == ROWS


def test_pivoted_frame_loads_as_a_grid(connection):
    ratings.load_ratings(connection, FRAME.pivot(index="user", columns="item", values="rating"), grid=True)
    assert read_ratings(connection) == ROWS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a_b_c": 1}, "a_b_c"),
        (pd.DataFrame({"user": [2.0**53], "item": [1]}), "lost digits"),
        ([(1, 2, 3), (1, 3, 3), (4, 5)], "row 3 "),
        (np.zeros(3), "matrix"),
        (42, "42"),
        ("nowhere.csv", "no file"),
    ],
)
def test_invalid_object_is_refused_with_its_cause(connection, source, message):
    with pytest.raises(DataError, match=message):
        ratings.load_ratings(connection, source)


def test_read_only_connection_can_read_pairs_and_stage(tmp_path):
    opening.open_store(tmp_path / "shop.duckdb", opening.ConnectOptions()).close()
    reader = opening.open_store(tmp_path / "shop.duckdb", opening.ConnectOptions(), read_only=True)
    frame = pd.DataFrame({"item": np.arange(200_000)[::-1] // 2, "user": "007", "rating": np.nan})
    pairs = staging.read_pairs(reader, frame)
    assert np.array_equal(pairs["item_id"].to_pylist(), frame["item"].astype(str))
    assert staging.read_pairs(reader, [(2, "a"), ("007", 1)]).to_pydict() == {
        "user_id": ["2", "007"],
        "item_id": ["a", "1"],
    }
    assert staging.read_pairs(reader, []).shape == (0, 2)
    with pytest.raises(DataError, match=r"row 2 .*no item"):
        staging.read_pairs(reader, [(1, 1), (1, None)])
    assert read_staged_rows(reader, io.StringIO("1,a,2,2024-01-31\n")) == [(1, "a", 2, datetime(2024, 1, 31))]
    reader.close()
