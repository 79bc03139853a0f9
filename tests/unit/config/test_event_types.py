"""Event names, and the validation of `event_weights`."""

import pytest

from cfsql import ConfigError, Model
from tests.helpers import internals


@pytest.mark.parametrize(
    ("name", "event_type"),
    [
        ("Payment", "purchase"),
        ("Placed Order", "purchase"),
        ("checkout_completed", "purchase"),
        ("checkout_started", "cart"),
        ("Refunded Order", "refund"),
        ("Cancelled Order", "refund"),
        ("order.refunded", "refund"),
        ("Payment Failed", "no sale"),
        ("view_item_list", "impression"),
        ("not interested", "dislike"),
        ("unlike", "remove"),
    ],
)
def test_event_name_maps_to_type(name, event_type):
    assert internals.find_event_type(name) == event_type


@pytest.mark.parametrize(("weights", "message"), [({"view": -1}, "view"), (["view"], "does not name events")])
def test_invalid_event_weights_are_rejected(weights, message):
    with pytest.raises(ConfigError, match=message):
        Model(event_weights=weights)
