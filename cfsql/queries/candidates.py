"""The items that a list can contain, in the popularity order in which they backfill it."""

from __future__ import annotations

import sqlalchemy as sa

from cfsql.config.spec import InteractionConfig, ScoringConfig
from cfsql.expressions import ONE, Expr, IdPredicate, Query, inline_cte, round_sort_key, row_number, select_labeled
from cfsql.queries.catalog import get_catalog_id
from cfsql.queries.paging import add_depth
from cfsql.queries.popularity import is_plain_count
from cfsql.queries.rating_scale import is_positive
from cfsql.queries.rules import Rules
from cfsql.schema import ModelTables


def get_filtered_items(rules: Rules, tables: ModelTables) -> sa.FromClause:
    """Return `item_id` of the items that have interactions and pass the filters."""
    item = tables.get_statistics("item").c.item_id
    return sa.select(item).where(*rules.get_filter_conditions(item)).subquery("filtered_items")


def get_cold_start_items(config: InteractionConfig, tables: ModelTables, rules: Rules) -> sa.CTE:
    """Return `item_id, demand, is_allowlisted` of the refresh's cold-start items, and of any that `allow` names."""
    if (candidates := tables.candidates) is not None:
        query: Query = sa.select(candidates.c.item_id, candidates.c.is_allowlisted).where(candidates.c.is_new)
        return inline_cte(query, "cold_start_items")
    stored = tables.new_items
    queries: list[Query] = []
    if rules.new_items:
        queries.append(sa.select(stored, rules.is_allowlisted(stored.c.item_id).is_(True).label("is_allowlisted")))
    if rules.allowlists:
        item = get_catalog_id(tables.schema)
        named = sa.select(item.label("item_id"), ONE.label("demand"), sa.true().label("is_allowlisted"))
        query = named.where(rules.is_allowlisted(item), ~_select_item(tables.get_statistics("item"), item).exists())
        if rules.new_items:
            query = query.where(~_select_item(stored, item).exists())
        if config.likes_only:  # an item with only negative ratings has no statistics, but is not new
            ratings = tables.ratings
            is_negative = ~is_positive(config, ratings.c.rating, tables.global_stats)
            query = query.where(~_select_item(ratings, item).where(is_negative).exists())
        queries.append(query)
    return inline_cte(sa.union_all(*queries), "cold_start_items")


def _select_item(relation: sa.FromClause, item: Expr) -> Query:
    return sa.select(relation.c.item_id).where(relation.c.item_id == item)


def build_cold_start_filter(tables: ModelTables, rules: Rules) -> IdPredicate:
    """Return a predicate for the cold-start candidates among the items that have a neighbour list."""
    if (candidates := tables.candidates) is not None:
        cold_items = sa.select(candidates.c.item_id).where(candidates.c.is_new).correlate(None)
        return lambda item: item.in_(cold_items)
    known_items = sa.select(tables.get_statistics("item").c.item_id).correlate(None)
    if rules.new_items:
        return lambda item: item.not_in(known_items)
    return lambda item: item.not_in(known_items) & rules.is_allowlisted(item)


def add_rule_columns(tables: ModelTables, rules: Rules, rows: Query, item: Expr) -> Query:
    """Apply `Rules.add_rule_columns`, or join the table in which it was applied in advance."""
    candidates = tables.candidates
    if candidates is None:
        return rules.add_rule_columns(rows, item, tables.schema)
    if rules.boosts or rules.caps:
        rows = rows.add_columns(candidates.c.boost, *(candidates.c[group] for group in rules.groups))
    return rows.join(candidates, candidates.c.item_id == item)


def _get_eligible_items(config: ScoringConfig, tables: ModelTables, rules: Rules) -> sa.FromClause:
    """Return the items that pass, with the columns of `get_candidate_items` and their stored `popularity`."""
    items = tables.get_statistics("item", "prior", "demand")
    columns: dict[str, Expr] = {"item_id": items.c.item_id, "popularity": items.c.popularity}
    boosted_columns = []
    if config.has_prior:
        columns["prior"] = items.c.prior
        boosted_columns.append("prior")
    if rules.boosts:
        is_count = is_plain_count(config.popularity, config.interactions, tables)
        columns["demand"] = items.c.n_ratings if is_count else items.c.demand
        boosted_columns.append("demand")
    if rules.includes_cold_start:
        cold_items = get_cold_start_items(config.interactions, tables, rules)
        columns |= {"is_new": sa.false(), "is_allowlisted": sa.false()}
        cold_values = {**cold_items.c, "popularity": -cold_items.c.demand, "prior": sa.null(), "is_new": sa.true()}
        cold_columns = {name: cold_values[name] for name in columns}
        source = sa.union_all(select_labeled(columns), select_labeled(cold_columns)).subquery("all_items")
    else:
        source = select_labeled(columns).subquery("known_items")
    eligible = rules.add_rule_columns(sa.select(source), source.c.item_id, tables.schema).subquery("eligible_items")
    if not rules.boosts:
        return eligible
    boosted = {name: eligible.c[name] * eligible.c.boost for name in boosted_columns}
    return select_labeled({**eligible.c, **boosted}).subquery("boosted_items")


def get_candidate_items(config: ScoringConfig, tables: ModelTables, rules: Rules) -> sa.FromClause:
    """Return `item_id, popularity` of the items that pass, ranked among those alone. Cold-start items rank apart.

    They also have `prior` with a lift, `boost` and `Rules.groups` with boosts or caps, `depth, surplus` with caps, and
    `is_new, is_allowlisted` if `Rules.includes_cold_start`.
    """
    if not (rules.filters or rules.reorders):
        return tables.get_statistics("item", "prior", "demand")
    if (candidates := tables.candidates) is not None:
        return candidates
    items = _get_eligible_items(config, tables, rules)
    partition_columns = ["is_new"] if rules.includes_cold_start else []
    order: list[Expr] = [items.c.popularity, items.c.item_id]
    if rules.boosts:
        order.insert(0, round_sort_key(items.c.demand).desc())
    rank = row_number(*order, partition_by=[items.c[column] for column in partition_columns] or None)
    query = select_labeled({**items.c, "popularity": rank})
    if rules.caps:
        query = add_depth(rules, query.subquery("ranked_items"), "popularity", partition_columns)
    return query.cte("candidate_items")
