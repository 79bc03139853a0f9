"""A Model is validated when it is constructed, and is an immutable value."""

import pickle

import pytest

from cfsql import ConfigError, Model


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"simlarity": "msd"}, "Did you mean 'similarity'"),
        ({"similarity": "person"}, "Did you mean 'pearson'"),
        ({"k": 40, "min_k": 50}, "Lower min_k or raise k"),
        ({"k": 0}, "k=0"),
        ({"k": 2.5}, "whole number"),
        ({"k": True}, "k=True"),
        ({"damping": float("nan")}, "damping=nan"),
        ({"clip": "no"}, "True or False"),
        ({"max_p": 0.1}, "pearson"),
        ({"similarity": "ease", "by": "user"}, "ease"),
        ({"recency": 1}, "aggregate='sum'"),
        ({"auto": True}, "auto=False"),
        ({"allow": [1.5]}, "not an id"),
    ],
)
def test_invalid_settings_are_refused(settings, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        Model(**settings)


def test_model_is_an_immutable_value():
    model = Model.preset("user_pearson", k=30, exclude=[2, "1"])
    assert Model(**model.settings()) == model
    assert pickle.loads(pickle.dumps(model)) == model
    assert eval(repr(model)) == model
    assert len({model, model.replace(exclude={1, 2})}) == 1
    with pytest.raises(AttributeError):
        model.k = 1
