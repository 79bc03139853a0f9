"""The stores that released versions wrote, and the results recorded beside them, in tests/released/."""

import hashlib
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from tests.helpers.assertions import assert_frames_close
from tests.helpers.paths import ROOT

RELEASED_DIRECTORY = ROOT / "tests" / "released"
ID_TYPES = ("integers", "text")


@dataclass(frozen=True)
class ReleasedStore:
    """An extracted archive: a store, its snapshot, and a JSON file of recorded results for each."""

    directory: Path
    file_format: str
    id_type: str

    @property
    def path(self):
        return self.directory / f"{self.id_type}.duckdb"

    @property
    def snapshot_path(self):
        return self.directory / f"{self.id_type}-snapshot.duckdb"

    def format_user(self, number):
        return number if self.id_type == "integers" else f"u{number}"

    def format_item(self, number):
        return number if self.id_type == "integers" else f"{number:03}"


def extract_released_store(file_format, id_type, directory):
    with tarfile.open(RELEASED_DIRECTORY / file_format / f"{id_type}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return ReleasedStore(directory, file_format, id_type)


def read_recorded_results(store_path):
    return json.loads(store_path.with_suffix(".json").read_text())


def _serialize_frame(frame):
    return json.loads(frame.to_json(orient="split", index=False, date_format="iso", double_precision=15))


def assert_frame_matches(actual, recorded_frame):
    assert_frames_close(pd.DataFrame(**_serialize_frame(actual)), pd.DataFrame(**recorded_frame))


def assert_tables_match(db, recorded_tables, expected_format):
    """Assert that the store is at `expected_format`, and that each other table has its recorded rows."""
    assert db.sql("FROM cf_version").squeeze() == expected_format
    for name, (columns, row_count, digest) in recorded_tables.items():
        if name == "cf_version":
            continue
        select_list = ", ".join(f'"{column}"::VARCHAR' for column in columns)
        rows = _serialize_frame(db.sql(f"SELECT {select_list} FROM {name} ORDER BY ALL"))["data"]
        assert len(rows) == row_count, name
        assert hashlib.sha256(json.dumps(rows).encode()).hexdigest() == digest, name


def assert_models_match(db, recorded_models):
    assert list(db.models()) == list(recorded_models)
    for name, model in db.models().items():
        settings = {key: getattr(model, key) for key in recorded_models[name]}
        assert json.loads(json.dumps(settings)) == recorded_models[name], name


def assert_recommendations_match(db, user_id, recorded_lists):
    """Assert each model's list for `user_id`, through the single-user call, a batch and a call with a rule."""
    for name in db.models():
        assert_frame_matches(db.recommend(user_id, model=name), recorded_lists[name])
        assert_frame_matches(db.recommend([user_id], model=name), recorded_lists[name])
        assert_frame_matches(db.recommend(user_id, model=name, exclude=[]), recorded_lists[name])
