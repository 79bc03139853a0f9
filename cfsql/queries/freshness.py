"""The conditions under which a stored list equals what scoring would give now."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import InteractionConfig, ModelSpec, ScoringConfig
from cfsql.expressions import Expr, IdPredicate, Query, filter_by_id, inline_cte
from cfsql.ids import parse_id_argument
from cfsql.queries.candidates import get_candidate_items
from cfsql.queries.interactions import get_all_pairs, select_pairs
from cfsql.queries.item_values import get_item_values
from cfsql.queries.ranking import select_stored_lists
from cfsql.queries.rules import Rules
from cfsql.queries.statistics import aggregate_checksum, select_user_checksums
from cfsql.schema import ModelTables


def get_candidates_checksum(config: ScoringConfig, tables: ModelTables, rules: Rules) -> Expr:
    """Return a checksum of the candidate items, and their boosts and groups, and the values that rules compare."""
    items = get_candidate_items(config, tables, rules)
    columns = ["item_id"]
    if rules.boosts or rules.caps:
        columns += ["boost", *rules.groups]
    checksum: Expr = sa.select(aggregate_checksum(*(items.c[column] for column in columns))).scalar_subquery()
    for column in rules.exclude_seen_by:
        values = get_item_values(tables, column)
        checksum = func.hash(checksum, sa.select(aggregate_checksum(*values.c)).scalar_subquery())
    return checksum


def can_serve_stored(spec: ModelSpec, tables: ModelTables, n: Expr | int) -> Expr:
    """Return whether the first `n` of a stored list are current, provided that its user's rows are unchanged."""
    if spec.neighbors.by == "user" or not spec.rules.store:
        return sa.false()  # a user-based list also changes with the neighbours' ratings
    is_current = sa.literal(spec.rules.store) >= n
    if spec.rules.new_items:  # cold-start items come first in a list that they could fill
        is_current &= sa.literal(spec.rules.new_items) < n
    rules = Rules.from_config(spec.rules, tables)
    if rules.reads_catalog:
        stored_checksum = sa.select(tables.global_stats.c.offered).scalar_subquery()
        is_current &= stored_checksum == get_candidates_checksum(spec.scoring, tables, rules)
    return is_current


def select_unchanged_users(config: InteractionConfig, tables: ModelTables, user_filter: IdPredicate | None) -> Query:
    """Select `user_id` of the users whose rows and dismissals are as they were at the refresh."""
    pairs = select_pairs(config.events, tables, "current", id_filter=user_filter).subquery("current_ratings")
    current = inline_cte(select_user_checksums(config, tables, pairs, user_filter), "checksums")
    stored = filter_by_id(sa.select(tables.get_statistics("user")), "user_id", user_filter).subquery("stored_users")
    is_unchanged = sa.and_(current.c.user_id == stored.c.user_id, current.c.checksum == stored.c.checksum)
    return sa.select(stored.c.user_id).join_from(stored, current, is_unchanged)


def count_changed_users(config: InteractionConfig, tables: ModelTables) -> Query:
    """Select the number of users who were added, removed or changed since the refresh."""
    current = select_user_checksums(config, tables, get_all_pairs(config.events, tables)).subquery("checksums")
    stored = tables.get_statistics("user")
    users = current.outerjoin(stored, current.c.user_id == stored.c.user_id, full=True)
    return sa.select(func.count()).select_from(users).where(current.c.checksum.is_distinct_from(stored.c.checksum))


def select_valid_list(spec: ModelSpec, tables: ModelTables, user: Expr, n: Expr) -> Query:
    """Select one user's stored list, or no rows if scoring now could give another."""
    user_id = parse_id_argument(user, tables.schema.get_id_type("user"))

    def is_requested_user(column: Expr) -> Expr:
        return column == user_id

    # A CTE, because a subquery in the WHERE clause below would have the list's columns in scope.
    unchanged = inline_cte(select_unchanged_users(spec.interactions, tables, is_requested_user), "unchanged")
    all_lists = select_stored_lists(spec.rules, tables, n).subquery("stored")
    rows = filter_by_id(sa.select(all_lists), "user_id", is_requested_user).subquery("user_list")
    return sa.select(rows).where(sa.select(unchanged).exists(), can_serve_stored(spec, tables, n))
