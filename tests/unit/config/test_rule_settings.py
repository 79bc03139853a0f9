"""List rules that a Model rejects on construction."""

import pytest

from cfsql import ConfigError, Model


def test_new_items_is_rejected_for_rating_model():
    with pytest.raises(ConfigError, match="would do nothing"):
        Model.preset("stars", new_items=1)


def test_exclude_setting_cannot_name_users():
    with pytest.raises(ConfigError, match="list of items"):
        Model(exclude={"a": ["p"]})
