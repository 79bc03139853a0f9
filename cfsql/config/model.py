"""`Model`: the public, flat and immutable description of a recommender. `spec.py` resolves it into typed parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from cfsql.config.presets import PRESETS
from cfsql.config.settings import (
    DEFAULTS,
    DISPLAY_ORDER,
    FIELD_METADATA,
    HALF_LIVES,
    TUNABLE_SETTINGS,
    Settings,
    find_unmet_precondition,
)
from cfsql.config.similarities import get_similarity
from cfsql.errors import ConfigError
from cfsql.validation import format_settings, suggest_choice

Keywords = ParamSpec("Keywords")


# These decorators return the method unchanged. They tell editors and type checkers that it takes the settings.
def _accept_keywords(
    _: Callable[Keywords, object],
) -> Callable[[Callable[..., Model]], Callable[Concatenate[Any, Keywords], Model]]:
    return lambda method: method


def _accept_keywords_after_name(
    _: Callable[Keywords, object],
) -> Callable[[Callable[..., Model]], Callable[Concatenate[Any, str, Keywords], Model]]:
    return lambda method: method


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    """How to compare, score and filter. `docs/models.md` defines every setting."""

    if not TYPE_CHECKING:

        def __new__(cls, **settings: object) -> Model:
            for name in settings:
                if name not in DEFAULTS:
                    raise ConfigError(f"{name!r} is not a setting. {suggest_choice(name, DEFAULTS)}")
            return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, setting in FIELD_METADATA.items():
            object.__setattr__(self, name, setting.validate(name, getattr(self, name)))
        if self.auto:
            self._check_tunable_settings()
        self._check_similarity()
        for name, value in self.settings().items():
            if precondition := find_unmet_precondition(name, vars(self)):
                raise ConfigError(
                    f"{name}={value!r} would do nothing, as it needs {precondition.description}. Leave {name} out."
                )
        if self.k is not None and self.min_k > self.k:
            raise ConfigError(
                f"min_k={self.min_k} is larger than k={self.k}, so nothing could be scored. Lower min_k or raise k."
            )

    def _check_tunable_settings(self) -> None:
        preset_settings = DEFAULTS | PRESETS["stars" if self.needs_ratings else self.shelf]
        for name in TUNABLE_SETTINGS:
            value = getattr(self, name)
            if value != preset_settings[name]:
                raise ConfigError(
                    f"{name}={value!r} would be overruled, because auto=True lets "
                    "tuning choose it. Set auto=False, or start from the 'also_bought' preset."
                )

    def _check_similarity(self) -> None:
        similarity = get_similarity(self.similarity)
        for name in ("trend", "lift_trend"):
            exponents = getattr(self, name) or ()
            if len(exponents) > len(HALF_LIVES) and not similarity.counts_orders:
                raise ConfigError(
                    f"{name} has {len(exponents)} exponents, but similarity={self.similarity!r} accepts "
                    f"{len(HALF_LIVES)}. Remove the last one or set similarity='own'."
                )
        if similarity.counts_orders and (self.by, self.aggregate, self.repeats) != ("item", "sum", True):
            raise ConfigError(
                "similarity='own' recommends a user's previous purchases, so it needs by='item', aggregate='sum' and "
                "repeats=True. Start from the preset 'again', and leave those unchanged."
            )
        if similarity.is_solved and (self.by == "user" or self.min_support > 1 or self.shrinkage):
            raise ConfigError(
                f"similarity={self.similarity!r} fits all items at once, so it cannot use by='user', min_support or "
                "shrinkage. Remove that setting, or choose another similarity."
            )

    @classmethod
    @_accept_keywords_after_name(Settings)
    def preset(cls, name: str, /, **changes: Any) -> Model:
        """Return the preset `name`, with `changes` applied."""
        if name not in PRESETS:
            raise ConfigError(f"{name!r} is not a preset. {suggest_choice(str(name), PRESETS)}")
        return cls.with_overrides(PRESETS[name], **changes)

    @_accept_keywords(Settings)
    def replace(self, /, **changes: Any) -> Model:
        """Return a copy with `changes` applied. Settings that no longer have an effect are reset."""
        return self.with_overrides(vars(self), **changes)

    @classmethod
    def with_overrides(cls, settings: Mapping[str, Any], /, **changes: Any) -> Model:
        """Return the model with `changes`, and with those of `settings` that still have an effect."""
        base = {**DEFAULTS, **settings}
        is_top = (base["aggregate"], base["shelf"]) == ("sum", "top")
        if not is_top and any(name in changes and changes[name] != base[name] for name in TUNABLE_SETTINGS):
            base["auto"] = False  # choosing a tunable setting turns tuning off
        merged = base | changes
        inherited = {
            name: value
            for name, value in base.items()
            if name not in DEFAULTS or (value != DEFAULTS[name] and not find_unmet_precondition(name, merged))
        }
        return cls(**inherited | changes)

    def settings(self) -> dict[str, Any]:
        """Return the settings that differ from `Model()`. `Model(**settings)` is equal to this model."""
        return {name: getattr(self, name) for name in DISPLAY_ORDER if getattr(self, name) != DEFAULTS[name]}

    def __repr__(self) -> str:
        return f"Model({format_settings(self.settings())})"

    @property
    def needs_ratings(self) -> bool:
        """Whether rows with no rating are ignored. A mean has no use for them, whereas a sum counts each as 1."""
        return self.aggregate == "mean" and not self.binary
