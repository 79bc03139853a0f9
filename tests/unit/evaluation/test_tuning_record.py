"""The stored format of `cf_models.tuning`."""

import json

from cfsql.evaluation.tuning_record import DataProfile, TuningRecord, estimate_jaccard

STORED_RECORD = {
    "reason": "chose keep=30",
    "metric": "ndcg",
    "tried": [[{"keep": 30}, 0.25], [{}, 0.2]],
    "chosen": {"keep": 30},
    "sketch": [1, 2, 3],
    "offers": {"dates": True, "words": False},
    "cross_validated": True,
}


def test_record_round_trips_through_json():
    record = TuningRecord.from_json(STORED_RECORD)
    assert record.profile == DataProfile(has_dates=True, has_text=False)
    assert json.dumps(record.to_json()) == json.dumps(STORED_RECORD)


def test_older_record_has_no_profile():
    older_record = {key: value for key, value in STORED_RECORD.items() if key != "offers"}
    record = TuningRecord.from_json(older_record)
    assert record.profile is None
    assert record.chosen_settings == {"keep": 30}


def test_jaccard_estimate_is_exact_for_small_sets():
    assert estimate_jaccard([1, 2, 3], [2, 3, 4]) == 0.5
    assert estimate_jaccard([], [1]) == 0
    assert estimate_jaccard([], []) == 1
