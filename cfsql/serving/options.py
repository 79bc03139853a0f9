"""`RecommendOptions`: one call's validated options, and the rules that they add to the model's."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias
from uuid import UUID

import sqlalchemy as sa

from cfsql.config.model import Model
from cfsql.config.options import ListOptions
from cfsql.config.spec import ModelSpec, resolve_model
from cfsql.errors import ConfigError
from cfsql.expressions import in_subquery
from cfsql.ids import Axis, format_id, format_ids, format_item_ids, parse_ids
from cfsql.queries.catalog import build_condition, build_item_filter, embed_user_sql
from cfsql.queries.rules import NO_RULES, Rules
from cfsql.schema import PAIR_COLUMNS, ModelTables, SchemaInfo
from cfsql.storage import conditions
from cfsql.storage.connection import Connection
from cfsql.storage.known_ids import find_unknown_items, warn_of_unknown_items
from cfsql.training.limits import MAX_LIST_LENGTH
from cfsql.validation import (
    FrozenDict,
    format_value,
    suggest_choice,
    to_list,
    validate_boolean,
    validate_boost,
    validate_caps,
    validate_column_names,
    validate_number,
)

Pairs: TypeAlias = tuple[tuple[str, str], ...]
# Takes the name of an item list, and returns its `item_id`.
ItemListGetter: TypeAlias = Callable[[str], sa.FromClause]
# The options that are lists of items. Each may also be given for each user.
ITEM_LIST_OPTIONS = ("allow", "exclude", "recent")
PER_USER_OPTIONS = tuple(f"{name}_by_user" for name in ITEM_LIST_OPTIONS)


@dataclass(frozen=True)
class RecommendOptions:
    """`ListOptions` after validation, with ids as text. The PER_USER_OPTIONS are (user, item)."""

    allow: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    recent: tuple[str, ...] | None = None
    allow_by_user: Pairs | None = None
    exclude_by_user: Pairs | None = None
    recent_by_user: Pairs | None = None
    where: str | Mapping[str, Sequence[object]] | None = None
    repeats: bool | None = None
    because: bool | None = None
    max_per: Mapping[str, int] | None = None
    boost: str | None = None
    exclude_seen_by: tuple[str, ...] | None = None
    match_on: tuple[str, ...] | None = None
    skip: int | None = None
    columns: tuple[str, ...] | None = None

    @classmethod
    def from_keywords(cls, connection: Connection, options: Mapping[str, object]) -> RecommendOptions:
        values: dict[str, Any] = {}
        for name, value in options.items():
            if name not in ListOptions.__annotations__:
                raise ConfigError(f"{name!r} is not an option of a list. {_suggest_option(name)}")
            if value is None:
                continue
            if name in ITEM_LIST_OPTIONS and (pairs := _parse_pairs(connection, value)) is not None:
                values[f"{name}_by_user"] = pairs
            else:
                values[name] = _VALIDATORS[name](name, value)
        return cls(**values)

    @property
    def names(self) -> set[str]:
        """The names of the options that are set."""
        return {name for name, value in vars(self).items() if value is not None}

    @property
    def requires_rescoring(self) -> bool:
        """Whether the call asks for more than a page of the stored lists with some catalogue columns."""
        return bool(self.names - {"skip", "columns"})

    @property
    def item_lists(self) -> dict[str, list[str]]:
        """The ITEM_LIST_OPTIONS that are set."""
        return {name: list(getattr(self, name)) for name in ITEM_LIST_OPTIONS if getattr(self, name) is not None}

    def reject_options(self, subject: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                description = name.replace("_by_user", " for each user")
                raise ConfigError(f"{description} has no meaning for {subject}. Leave it out.")

    def check_neighbor_options(self, axis: Axis) -> None:
        """Reject the options that do not apply to neighbour lists of `axis`."""
        self.reject_options("neighbours", "recent", *PER_USER_OPTIONS, "repeats", "because", "exclude_seen_by")
        if axis == "user":
            self.reject_options("users", "allow", "exclude", "where", "max_per", "boost", "match_on", "columns")

    def check_list_options(self) -> None:
        if self.match_on is not None:
            raise ConfigError(
                "match_on compares neighbours with the item of similar_items(), and this list has no such item. "
                "Leave it out, or use where."
            )

    def with_reranked_items(self, connection: Connection, items: object) -> RecommendOptions:
        """Return the options of a list that allows repeats, and only `items`, which may be given for each user."""
        self.reject_options("rerank, which returns every item", "repeats", "skip", "allow_by_user")
        if items is None:
            raise ConfigError("There are no items to rerank. Give a list, or {user: items}; in an export, as allow=.")
        requested = RecommendOptions.from_keywords(connection, {"allow": items})
        allow = requested.allow
        allow_by_user = requested.allow_by_user
        if self.allow is not None:
            allowed = set(self.allow)
            allow = allow and tuple(item for item in allow if item in allowed)
            allow_by_user = allow_by_user and tuple((user, item) for user, item in allow_by_user if item in allowed)
        return replace(self, allow=allow, allow_by_user=allow_by_user, repeats=True)

    def count_allowed_items(self) -> int:
        """Return the most items that `allow` has for any user."""
        if self.allow_by_user is None:
            return len(self.allow or ())
        return max(Counter(user for user, _ in self.allow_by_user).values(), default=0)

    def check_catalog(self, connection: Connection) -> None:
        columns = [*(self.max_per or ()), *(self.exclude_seen_by or ()), *(self.match_on or ()), *(self.columns or ())]
        conditions.check_catalog_rules(connection, self.where, self.boost, columns)

    def warn_of_unknown_items(self, connection: Connection, tables: ModelTables, *, reranks: bool = False) -> None:
        """Log the items of `allow`, `exclude` and `recent` that the store does not know. A reranking labels its own."""
        for name in ITEM_LIST_OPTIONS:
            if reranks and name == "allow":
                continue
            items = getattr(self, name) or {item for _, item in getattr(self, f"{name}_by_user", None) or ()}
            if items:
                unknown_items = find_unknown_items(connection, tables.schema, list(items), tables.events is not None)
                warn_of_unknown_items(connection, tables.schema, name, unknown_items)

    def filter_by_user(self, user: str, schema: SchemaInfo) -> RecommendOptions:
        """Return the options with `user`'s own items in place of the items for each user."""

        def normalize_id(raw_text: str) -> object:
            return parse_ids([raw_text], schema.get_id_type("user")) or raw_text

        changes: dict[str, Any] = {}
        for name in ITEM_LIST_OPTIONS:
            pairs = getattr(self, f"{name}_by_user")
            if pairs is not None:
                raw_ids = {raw_id for raw_id, _ in pairs}
                matching_ids = {raw_id for raw_id in raw_ids if normalize_id(raw_id) == normalize_id(user)}
                changes[name] = tuple(item for raw_id, item in pairs if raw_id in matching_ids)
                changes[f"{name}_by_user"] = None
        return replace(self, **changes) if changes else self

    def clear_item_lists(self) -> RecommendOptions:
        """Return the options with empty item lists, as a cache key. Those lists are a statement's parameters."""
        empty_lists: dict[str, Any] = dict.fromkeys(self.item_lists, ())
        return replace(self, **empty_lists)

    def override_spec(self, spec: ModelSpec) -> ModelSpec:
        """Return `spec` with this call's `repeats` and `because`."""
        if self.repeats is None and self.because is None:
            return spec
        repeats = spec.rules.repeats if self.repeats is None else self.repeats
        because = spec.rules.because if self.because is None else self.because
        return _override_flags(spec.model, repeats, because)

    def build_catalog_rules(self, schema: SchemaInfo) -> Rules:
        """Return the rules of `where` and `boost` alone."""
        rules = NO_RULES
        if self.where is not None:
            rules &= Rules(filters=(build_item_filter(build_condition(self.where, schema), schema),))
        if self.boost is not None:
            rules &= Rules(boosts=(embed_user_sql(self.boost),))
        return rules

    def build_filter_rules(self, schema: SchemaInfo, get_items: ItemListGetter) -> Rules:
        """Return the rules of `where`, `boost` and `exclude`."""
        rules = self.build_catalog_rules(schema)
        if self.exclude is not None:
            rules &= Rules.from_exclusions(get_items("exclude"))
        return rules

    def build_rules(self, schema: SchemaInfo, get_items: ItemListGetter) -> Rules:
        """Return the call's rules. An `allow` for each user allows the items of all, and the batch does the rest."""
        rules = self.build_filter_rules(schema, get_items) & Rules(
            caps=self.max_per or {},
            exclude_seen_by=self.exclude_seen_by or (),
            match_on=self.match_on or (),
            skip=self.skip or 0,
            list_columns=schema.list_columns,
        )
        if self.allow is not None or self.allow_by_user is not None:
            rules &= Rules.from_allowlist(in_subquery(get_items("allow"), "item_id"))
        return rules


@lru_cache(maxsize=64)
def _override_flags(model: Model, repeats: bool, because: bool) -> ModelSpec:
    return resolve_model(model.replace(repeats=repeats, because=because))


def _suggest_option(name: str) -> str:
    if name in ("user", "user_id"):
        return "Give the user first, or as users=."
    if name in vars(Model()):
        return "It is a setting: define the model with it."
    return suggest_choice(name, ListOptions.__annotations__)


def _parse_pairs(connection: Connection, value: Any) -> Pairs | None:
    """Return the (user, item) pairs of an `ItemsByUser`, or None if `value` is not one."""
    if isinstance(value, os.PathLike):
        from cfsql.ingest import staging  # slow to import

        columns = staging.read_pairs(connection, value).to_pydict()
        return tuple(zip(columns["user_id"], columns["item_id"], strict=True))
    if isinstance(value, Mapping):
        return tuple((format_id(user), item) for user, items in value.items() for item in format_ids(items))
    if set(PAIR_COLUMNS) <= set(getattr(value, "columns", ())):
        return tuple(zip(format_ids(value["user_id"]), format_ids(value["item_id"]), strict=True))
    return None


def _validate_items(name: str, value: object) -> tuple[str, ...]:
    if name == "recent" and isinstance(value, set | frozenset):
        raise ConfigError("recent is in order, with the latest last, and a set has none. Give a list.")
    return tuple(format_item_ids(name, value))


def _validate_where(name: str, value: object) -> str | FrozenDict:
    if isinstance(value, str):
        return value
    if not isinstance(value, Mapping):
        raise ConfigError(f"where={format_value(value)} is not a condition. Give SQL, or a dict of columns and values.")
    return FrozenDict({column: _validate_cells(column, cells) for column, cells in value.items()})


def _validate_cells(column: str, values: object) -> tuple[object, ...]:
    cells = to_list(values)
    for cell in cells:
        if not _is_comparable(cell):
            raise ConfigError(
                f"In where=, the column {column!r} cannot be compared with {format_value(cell)}. "
                "Give text, a finite number, a date, or None for an empty cell."
            )
    return tuple(str(cell) if isinstance(cell, UUID) else cell for cell in cells)


def _is_comparable(value: object) -> bool:
    if isinstance(value, int | float | Decimal):
        return Decimal(value).is_finite()
    # pandas' NaT is a date that differs from itself.
    return isinstance(value, str | date | UUID | None) and value == value


def _validate_skip(name: str, value: object) -> int | None:
    return validate_number(name, value, 0, MAX_LIST_LENGTH, integer=True) or None


def _validate_columns(name: str, value: object) -> tuple[str, ...]:
    columns = validate_column_names(name, value) or ()
    return tuple(column for column in columns if column != "item_id")  # which every list has


_VALIDATORS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(ITEM_LIST_OPTIONS, _validate_items),
    "where": _validate_where,
    "repeats": validate_boolean,
    "because": validate_boolean,
    "max_per": validate_caps,
    "boost": validate_boost,
    "exclude_seen_by": validate_column_names,
    "match_on": validate_column_names,
    "skip": _validate_skip,
    "columns": _validate_columns,
}
