"""The JSON in `cf_models.built`, as this release and earlier ones store it."""

import json

import pytest

from cfsql.storage.build_record import BuildRecord, Fingerprint

STORED_RECORD = {
    "model": {"similarity": "walk"},
    "ratings": "3 123 user_id:BIGINT item_id:BIGINT rating:DOUBLE rated_at:TIMESTAMP",
    "events": "5 456 user_id:BIGINT item_id:BIGINT",
    "dismissed": ["2", "789"],
    "catalog": "0 None item_id:BIGINT unit price:DECIMAL(9, 2)",
    "words": "4 12 item_id:BIGINT text:VARCHAR",
    "scale": [1.0, 5.0],
    "neighbors_sql": "abc",
    "sql": "def",
    "macros": ["recommend", "rerank"],
}


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"events": "none"},
        {"events": "new"},
        {"catalog": "item_id:BIGINT title:VARCHAR stock:BIGINT"},
        {"ratings": None, "events": None, "words": None, "scale": None},
    ],
    ids=repr,
)
def test_round_trip_preserves_the_json(overrides):
    stored = STORED_RECORD | overrides
    assert json.dumps(BuildRecord.from_json(stored).to_json()) == json.dumps(stored)


def test_fingerprint_is_parsed_into_fields():
    catalog = BuildRecord.from_json(STORED_RECORD).catalog
    assert catalog == Fingerprint(0, "None", "item_id:BIGINT unit price:DECIMAL(9, 2)")


def test_keys_that_the_first_release_lacks_count_as_changed():
    old_record = BuildRecord.from_json({key: STORED_RECORD[key] for key in ("model", "ratings", "catalog", "scale")})
    assert not old_record.reads_events
    assert old_record.neighbors_sql_hash is None
    assert old_record.list_changed_inputs(BuildRecord.from_json(STORED_RECORD)) == ["events", "dismissed", "words"]
