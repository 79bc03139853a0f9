from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

from cfsql import Model
from cfsql.spark import build
from tests.helpers.data import make_ratings
from tests.helpers.spark import ID_PREFIX, add_id_prefix, spark, spark_cluster, write_parquet  # noqa: F401


class FinishedBuild(NamedTuple):
    ratings: pd.DataFrame
    model: Model
    source_path: Path
    output_directory: Path


@pytest.fixture(scope="session")
def finished_build(spark, tmp_path_factory):  # noqa: F811
    """A build that tests share, and must not modify."""
    directory = tmp_path_factory.mktemp("build")
    ratings = add_id_prefix(make_ratings())
    model = Model.preset("stars", k=5, keep=8, store=10, exclude=[ID_PREFIX + "101"])
    source_path = write_parquet(ratings, directory / "ratings.parquet")
    build(source_path, directory / "output", model, spark=spark, scale=(1, 5))
    return FinishedBuild(ratings=ratings, model=model, source_path=source_path, output_directory=directory / "output")
