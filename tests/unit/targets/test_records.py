"""The JSON in cf_settings that describes each target."""

import pytest

from cfsql.targets.export_history import PastExport
from cfsql.targets.exports import Export
from cfsql.targets.postgres.deployments import Deployment, HistoryOptions
from cfsql.targets.postgres.history_source import HISTORY_OPTION_NAMES
from cfsql.targets.snapshot import Publication

DESTINATION = {"target": "env:APP_URL", "table": "lists"}
EXPORT = {"model": "top", "what": "recommendations", "options": {"n": 3}, "to": DESTINATION}
DEPLOYMENT = {"target": "env:APP_URL", "model": "top", "history": None, "columns": {"user": 1}, "save": True}


@pytest.mark.parametrize(
    ("record_type", "stored"),
    [
        (Export, EXPORT),
        (Export, EXPORT | {"state": "digest"}),
        (Export, EXPORT | {"state": "digest", "location": None, "row_count": 0}),
        (PastExport, {"to": DESTINATION, "location": "database", "user_columns": ["user_id"]}),
        (Deployment, DEPLOYMENT),
        (Deployment, DEPLOYMENT | {"state": "digest"}),
        (Deployment, DEPLOYMENT | {"state": "digest", "location": "database"}),
        (Deployment, DEPLOYMENT | {"state": None, "location": "database"}),
        (Publication, {"path": "/live"}),
        (Publication, {"path": "/live", "state": "digest", "forgotten": None, "file": "new", "previous": "old"}),
    ],
)
def test_stored_json_survives_a_round_trip(record_type, stored):
    assert record_type.from_json(stored).to_json() == stored


def test_export_without_options_is_read():
    assert Export.from_json({"model": "top", "what": "neighbors", "to": DESTINATION}).options == {}


def test_typed_options_of_deploy_are_the_accepted_options():
    assert set(HistoryOptions.__annotations__) == set(HISTORY_OPTION_NAMES)
