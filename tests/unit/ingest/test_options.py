"""Load options are validated, and their TypedDicts match `LoadOptions`."""

import dataclasses

import pytest

from cfsql.errors import ConfigError
from cfsql.ingest.options import ItemOptions, LoadOptions, PairOptions, RatingOptions, SourceOptions
from tests.helpers.data import make_csv
from tests.helpers.loading import (
    stage_rows,
)


@pytest.mark.parametrize(
    "options",
    [{"scale": (5, 1)}, {"ratting": "x"}, {"encoding": "nope"}, {"where": "1; DROP TABLE t"}, {"where": "x > 1"}],
)
def test_invalid_option_is_named(shared_connection, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        stage_rows(shared_connection, make_csv("user,item,rating", "1,2,3"), **options)


@pytest.mark.parametrize(("kind", "name"), [("ratings", "title"), ("items", "user"), ("pairs", "rating")])
def test_option_of_another_kind_is_refused(kind, name):
    with pytest.raises(ConfigError, match=f"'{name}' is not an option for reading {kind}"):
        LoadOptions.parse(kind, {name: "x"})


def test_typed_options_cover_every_field():
    field_names = {field.name for field in dataclasses.fields(LoadOptions)} - {"has_stored_sessions"}
    assert {*RatingOptions.__annotations__, *ItemOptions.__annotations__, *PairOptions.__annotations__} == field_names
    assert set(SourceOptions.__annotations__) == field_names | {"table", "query"}
