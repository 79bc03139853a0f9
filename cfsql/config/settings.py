"""Every setting of a model, with its range, its group and its preconditions. `docs/models.md` defines them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from cfsql.config.event_types import validate_event_weights
from cfsql.config.fields import (
    METADATA_KEY,
    Group,
    Precondition,
    Setting,
    boolean_field,
    custom_field,
    enum_field,
    number_field,
    tuple_field,
)
from cfsql.config.similarities import SIMILARITIES, Parameters
from cfsql.errors import ConfigError
from cfsql.ids import Axis, Id, format_item_ids
from cfsql.validation import validate_boost, validate_caps, validate_choice, validate_column_names

# `trend` has an exponent for each of these half-lives, which are fractions of all rows.
HALF_LIVES = (0.01, 0.05, 0.25, math.inf)
# `fading` has a weight for each of these exponents of an item's recency rank.
DECAY_EXPONENTS = (0, 0.7, 2)
# The values of `shelf`. Each is also the name of the preset that tunes itself for that task.
TASKS = ("top", "trending", "together", "again", "next")

_MAX_COUNT = 10**9
_MAX_LENGTH = 100_000
# A model that counts orders may have one more exponent, for an item's number of orders.
_TREND_LENGTHS = (len(HALF_LIVES), len(HALF_LIVES) + 1)


def _require_values(**expected: object) -> Precondition:
    description = " and ".join(f"{name}={value!r}" for name, value in expected.items())
    return Precondition(description, lambda settings: all(settings[name] == expected[name] for name in expected))


def _require_setting(description: str, name: str) -> Precondition:
    """Require that the setting `name` is neither None nor False, and that its own preconditions are met."""

    def is_met(settings: Mapping[str, Any]) -> bool:
        is_set = settings[name] is not None and settings[name] is not False
        return is_set and find_unmet_precondition(name, settings) is None

    return Precondition(description, is_met)


_MEAN = _require_values(aggregate="mean")
_SUM = _require_values(aggregate="sum")
_ITEM_SUM = _require_values(by="item", aggregate="sum")
_SIMILARITY = _require_setting("a similarity", "similarity")
_NOT_REPEAT_PURCHASE = Precondition("a similarity between items", lambda settings: settings["similarity"] != "own")
_PAIRS = (_SIMILARITY, _NOT_REPEAT_PURCHASE)
_MIN_RATING = _require_setting("a min_rating", "min_rating")
_TREND = Precondition(
    "a trend, and normalize='none'", lambda settings: settings["trend"] is not None and settings["normalize"] == "none"
)


def _validate_similarity(name: str, value: object) -> object:
    return validate_choice(name, value, (*SIMILARITIES, None))


def _validate_items(name: str, value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    return tuple(sorted(set(format_item_ids(name, value))))


def _validate_condition(name: str, value: object) -> object:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ConfigError(f"{name}={value!r} is not a condition. Give SQL such as 'stock > 0'.")
    return value


@dataclass(frozen=True, kw_only=True)
class Settings(Parameters):
    """The fields of `Model`."""

    # The order of the fields is that of `repr`, which is part of a stored key. Add one anywhere, but move none.
    shelf: str = enum_field("top", TASKS)
    by: Axis = enum_field("item", ("user", "item"))
    by_order: bool = boolean_field(requires=(*_PAIRS, _require_values(similarity="walk"), _ITEM_SUM))
    order_life: float | None = number_field(
        None, 1e-3, requires=(*_PAIRS, _require_setting("by_order=True", "by_order"))
    )
    similarity: str | None = custom_field(_validate_similarity, "cosine")

    binary: bool = boolean_field()
    min_rating: float | Literal["middle"] | None = number_field(
        None, -math.inf, keyword="middle", group=Group.DATA, requires=(_SUM,)
    )
    likes_only: bool = boolean_field(group=Group.DATA, requires=(_MIN_RATING,))
    graded: bool = boolean_field(requires=(_MIN_RATING,))
    skip_bulk_users: bool = boolean_field(group=Group.DATA)
    event_weights: Mapping[str, float] | None = custom_field(validate_event_weights, group=Group.DATA)
    max_interactions: int | None = number_field(None, 1, _MAX_COUNT, integer=True, group=Group.DATA, requires=_PAIRS)
    baseline_rounds: int = number_field(1, 1, 20, integer=True)
    bias_damping: float | None = number_field(None, 0)

    min_support: int = number_field(1, 1, _MAX_COUNT, integer=True, requires=_PAIRS)
    shrinkage: float | None = number_field(None, 0, requires=_PAIRS)
    negatives: str = enum_field("drop", ("drop", "strongest", "signed"), requires=_PAIRS)
    keep: int | None = number_field(None, 1, _MAX_COUNT, integer=True, requires=_PAIRS)
    next_weight: float = number_field(0, 0, requires=(*_PAIRS, _ITEM_SUM))
    words_weight: float = number_field(0, 0, requires=(*_PAIRS, _ITEM_SUM))
    self_weight: float = number_field(0, 0, requires=(*_PAIRS, _ITEM_SUM))
    two_hop_weight: float = number_field(0, 0, requires=(*_PAIRS, _ITEM_SUM))

    k: int | None = number_field(None, 1, _MAX_LENGTH, integer=True, requires=_PAIRS)
    min_k: int = number_field(1, 1, _MAX_COUNT, integer=True, requires=_PAIRS)
    normalize: str = enum_field("none", ("none", "mean", "zscore", "baseline", "blend"))
    aggregate: str = enum_field("mean", ("mean", "sum"))
    damping: float = number_field(0, 0, requires=(_SIMILARITY, _MEAN))
    recency: float = number_field(0, 0, 10, requires=(*_PAIRS, _ITEM_SUM))
    fading: tuple[float, ...] | None = tuple_field(
        (len(DECAY_EXPONENTS),), 0, math.inf, requires=(_SIMILARITY, _ITEM_SUM)
    )
    due: tuple[float, ...] | None = tuple_field((2,), -2, 2, requires=(_require_values(similarity="own"),))
    ordered_baskets: bool = boolean_field(requires=(*_PAIRS, _require_setting("a fading", "fading")))
    max_history: int | None = number_field(
        None, 1, _MAX_COUNT, integer=True, group=Group.DATA, requires=(*_PAIRS, _ITEM_SUM)
    )
    window: float | None = number_field(None, 1e-6, 1, requires=(_require_values(trend=None),))
    min_rise: float | None = number_field(
        None, 0, requires=(_require_values(similarity=None, aggregate="sum"), _require_setting("a window", "window"))
    )
    trend: tuple[float, ...] | None = tuple_field(_TREND_LENGTHS, -2, 2)
    lift: float | None = number_field(None, 1e-12, requires=(_SIMILARITY, _TREND, _ITEM_SUM))
    lift_trend: tuple[float, ...] | None = tuple_field(
        _TREND_LENGTHS, -2, 2, requires=(_require_setting("a lift", "lift"),)
    )
    fallback: str = enum_field("offset", ("offset", "middle"), requires=(_MEAN,))
    clip: bool = boolean_field(True)

    store: int = number_field(0, 0, _MAX_LENGTH, integer=True, group=Group.RULE)
    allow: Iterable[Id] | None = custom_field(_validate_items, group=Group.RULE)
    exclude: Iterable[Id] | None = custom_field(_validate_items, group=Group.RULE)
    where: str | None = custom_field(_validate_condition, group=Group.RULE)
    repeats: bool = boolean_field(group=Group.RULE)
    because: bool = boolean_field(group=Group.RULE)
    max_per: Mapping[str, int] | None = custom_field(validate_caps, group=Group.RULE)
    boost: str | None = custom_field(validate_boost, group=Group.RULE)
    popularity_penalty: float | None = number_field(
        None, 0, 1, group=Group.RULE, requires=(_require_values(aggregate="sum", normalize="none"),)
    )
    exclude_seen_by: str | Iterable[str] | None = custom_field(validate_column_names, group=Group.RULE)
    match_on: str | Iterable[str] | None = custom_field(
        validate_column_names, group=Group.RULE, requires=(_require_values(by="item"),)
    )
    new_items: int = number_field(
        0, 0, _MAX_LENGTH, integer=True, group=Group.RULE, requires=(_NOT_REPEAT_PURCHASE, _ITEM_SUM)
    )

    auto: bool = boolean_field()


def find_unmet_precondition(name: str, settings: Mapping[str, Any]) -> Precondition | None:
    """Return the reason why the setting `name` has no effect beside `settings`, or None if it has one."""
    if name in _PARAMETER_NAMES:
        readers = [key for key, similarity in SIMILARITIES.items() if name in similarity.settings]
        if settings["similarity"] not in readers:
            return Precondition(" or ".join(f"similarity={key!r}" for key in readers), lambda _: False)
    for precondition in FIELD_METADATA[name].requires:
        if not precondition.is_met(settings):
            return precondition
    return None


DEFAULTS: dict[str, Any] = {field.name: field.default for field in fields(Settings)}
FIELD_METADATA: dict[str, Setting] = {field.name: field.metadata[METADATA_KEY] for field in fields(Settings)}
_PARAMETER_NAMES = frozenset(field.name for field in fields(Parameters))
DISPLAY_ORDER = sorted(DEFAULTS, key=lambda name: name in _PARAMETER_NAMES)

RULE_SETTINGS = tuple(name for name, setting in FIELD_METADATA.items() if setting.group is Group.RULE)
TUNABLE_SETTINGS = tuple(name for name, setting in FIELD_METADATA.items() if setting.group is Group.TUNABLE)
NON_TUNABLE_SETTINGS = tuple(name for name in FIELD_METADATA if name not in TUNABLE_SETTINGS)
