"""List rules as SQL: filters, boosts, caps, positions for cold-start items, and the page.

Every route takes its candidate items from `Rules`, so a filter or a boost that is added here applies everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import RankingRules
from cfsql.dialects.duckdb import Command, to_sql
from cfsql.expressions import ONE, ZERO, Expr, IdPredicate, Query, references_table, select_labeled
from cfsql.ids import parse_ids, to_text
from cfsql.queries.catalog import build_condition, build_item_filter, embed_user_sql, get_catalog_id
from cfsql.schema import CATALOG, SETTINGS, WITHDRAWN, ModelTables, SchemaInfo, declare_table


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The rules of a model, of a call, or of both: `a & b` applies the rules of `a` and of `b`."""

    filters: tuple[IdPredicate, ...] = ()
    allowlists: tuple[IdPredicate, ...] = ()  # items that are candidates even if they have no interactions
    boosts: tuple[Expr, ...] = ()  # factors, as expressions on the catalogue's columns
    caps: Mapping[str, int] = field(default_factory=dict)
    exclude_seen_by: tuple[str, ...] = ()
    match_on: tuple[str, ...] = ()  # only for lists of similar items
    new_items: int = 0
    skip: Expr | int = 0
    repeats: bool = False
    because: bool = False
    list_columns: tuple[str, ...] = ()  # the catalogue's columns in which each element counts toward a cap

    @classmethod
    def from_config(cls, config: RankingRules, tables: ModelTables) -> Rules:
        """Return the rules that apply to every list of a model."""
        schema = tables.schema
        id_type = schema.get_id_type("item")
        filters: list[IdPredicate] = []
        allowlists: list[IdPredicate] = []
        boosts: list[Expr] = []
        if excluded_items := parse_ids(config.exclude or (), id_type):
            filters.append(lambda item: item.not_in(excluded_items))
        if config.where is not None:
            filters.append(build_item_filter(build_condition(config.where, schema, saved=True), schema))
        if schema.withdrawn:
            filters.append(_is_not_withdrawn)
        if config.min_rise is not None:
            stats = tables.get_statistics("item", "rise").alias("rising_items")
            rising_items = sa.select(stats.c.item_id).where(stats.c.rise >= config.min_rise)
            filters.append(lambda item: item.in_(rising_items))
        if config.allow is not None:
            allowed_items = parse_ids(config.allow, id_type)

            def is_allowed(item: Expr) -> Expr:
                return item.in_(allowed_items) if allowed_items else sa.false()

            filters.append(is_allowed)
            if tables.in_duckdb:  # Spark has no catalogue, and so no cold-start items
                allowlists.append(is_allowed)
        if config.boost is not None:
            boosts.append(embed_user_sql(config.boost, saved=True))
        return cls(
            filters=tuple(filters),
            allowlists=tuple(allowlists),
            boosts=tuple(boosts),
            caps=config.max_per or {},
            exclude_seen_by=config.exclude_seen_by or (),
            match_on=config.match_on or (),
            new_items=config.new_items,
            repeats=config.repeats,
            because=config.because,
            list_columns=schema.list_columns,
        )

    @classmethod
    def from_allowlist(cls, is_allowed: IdPredicate, is_unset: Expr | None = None) -> Rules:
        """Allow only some items. Where `is_unset` is true, there is no allowlist and every item passes."""
        if is_unset is None:
            return cls(filters=(is_allowed,), allowlists=(is_allowed,))
        return cls(filters=(lambda item: is_unset | is_allowed(item),), allowlists=(is_allowed,))

    @classmethod
    def from_exclusions(cls, items: sa.FromClause) -> Rules:
        excluded_items = sa.select(items.c.item_id).where(items.c.item_id.is_not(None))
        return cls(filters=(lambda item: item.not_in(excluded_items),))

    def __and__(self, other: Rules) -> Rules:
        caps = dict(self.caps)
        for column, cap in other.caps.items():
            caps[column] = min(cap, caps.get(column, cap))
        return Rules(
            filters=self.filters + other.filters,
            allowlists=self.allowlists + other.allowlists,
            boosts=self.boosts + other.boosts,
            caps=caps,
            exclude_seen_by=tuple(dict.fromkeys(self.exclude_seen_by + other.exclude_seen_by)),
            match_on=tuple(dict.fromkeys(self.match_on + other.match_on)),
            new_items=self.new_items + other.new_items,
            skip=self.skip if self.has_skip else other.skip,
            repeats=self.repeats or other.repeats,
            because=self.because or other.because,
            list_columns=self.list_columns or other.list_columns,
        )

    @property
    def has_skip(self) -> bool:
        return not isinstance(self.skip, int) or self.skip > 0

    @property
    def includes_cold_start(self) -> bool:
        return bool(self.allowlists or self.new_items)

    @property
    def reorders(self) -> bool:
        """Whether a list can differ from the highest-scoring items that pass the filters."""
        return bool(self.boosts or self.caps or self.new_items)

    @property
    def reads_catalog(self) -> bool:
        """Whether a change to the catalogue's rows can change a list."""
        if self.reorders or self.allowlists or self.exclude_seen_by:
            return True
        conditions = [item_filter(sa.column("item_id")) for item_filter in self.filters]
        return any(references_table(condition, CATALOG.name) for condition in conditions)

    @property
    def groups(self) -> dict[str, int]:
        """The cap of each capped column, by the name that `add_rule_columns` gives that column."""
        return {f"group_{index}": cap for index, cap in enumerate(self.caps.values())}

    @property
    def list_groups(self) -> set[str]:
        """The `groups` of list columns. The value of each is the comma-separated tags of the list's elements."""
        return {group for column, group in zip(self.caps, self.groups, strict=True) if column in self.list_columns}

    def is_allowlisted(self, item: Expr) -> Expr:
        return sa.or_(sa.false(), *(is_allowed(item) for is_allowed in self.allowlists))

    def get_filter_conditions(self, item: Expr) -> list[Expr]:
        return [item_filter(item) for item_filter in self.filters]

    def add_rule_columns(self, rows: Query, item: Expr, schema: SchemaInfo) -> Query:
        """Filter `rows` by their `item`. If there are boosts or caps, add the item's `boost` and its `groups`."""
        rows = rows.where(*self.get_filter_conditions(item))
        if not (self.boosts or self.caps):
            return rows
        catalog = declare_table(CATALOG.name, *{"item_id", *self.caps})
        factors = [func.greatest(ZERO, func.coalesce(sa.cast(boost, sa.Double), ONE)) for boost in self.boosts]
        columns = {"item_id": get_catalog_id(schema, catalog), "boost": math.prod(factors, start=ONE)}
        for column, group in zip(self.caps, self.groups, strict=True):
            value = catalog.c[column]
            columns[group] = _join_tags(value, group) if group in self.list_groups else value
        values = select_labeled(columns).subquery("rule_values")
        boost = func.coalesce(values.c.boost, ONE).label("boost")
        rows = rows.add_columns(boost, *(values.c[group] for group in self.groups))
        return rows.outerjoin(values, values.c.item_id == item)


def _is_not_withdrawn(item: Expr) -> Expr:
    """Return whether `item` is not one that the saved catalogue source has dropped and not restored."""
    dropped_items = sa.select(SETTINGS.c.value).where(SETTINGS.c.key == WITHDRAWN)
    current_items = sa.select(to_text(CATALOG.c.item_id)).correlate(None)
    return to_text(item).not_in(sa.except_(dropped_items, current_items))


def make_tag(value: Expr, group: str) -> Expr:
    """Return a short text that identifies `value` within `group`, or NULL if `value` is NULL."""
    value_hash = to_text(sa.case((value.is_not(None), func.hash(value))))
    return sa.literal(f"<{group}:").concat(value_hash).concat(">")


def _join_tags(values: Expr, group: str) -> Expr:
    """Return the tags of a list's distinct values in one text, or NULL for an empty list."""
    tag_function = Command("lambda cf_value: {}", make_tag(sa.column("cf_value"), group))
    tags = func.list_transform(func.list_sort(func.list_distinct(values)), sa.literal_column(to_sql(tag_function)))
    return func.nullif(func.array_to_string(tags, ","), "")


NO_RULES = Rules()
