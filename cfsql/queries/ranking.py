"""The SQL ranker, which defines a list: exclude, backfill with popular items, order, cut, and explain.

`sparse/top_k.py` is the same ranker over arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import RankingRules
from cfsql.expressions import MIN_NONZERO, Expr, Query, inline_cte, round_sort_key, row_number, select_labeled
from cfsql.ids import Axis
from cfsql.queries.candidates import build_cold_start_filter, get_candidate_items
from cfsql.queries.catalog import get_catalog_id, join_catalog
from cfsql.queries.cold_start import has_content_neighbors
from cfsql.queries.interactions import select_rejected
from cfsql.queries.item_values import select_seen_value_pairs
from cfsql.queries.paging import get_max_depth, select_page
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UNKNOWN_USER_ID, UserBatch
from cfsql.schema import CATALOG, PAIR_COLUMNS, ModelTables, SchemaInfo, get_list_columns

# The column by which a batch's lists are ordered, where the caller gave its users in an order.
INPUT_INDEX = "input_index"
_NULL_SCORE: Expr = sa.cast(sa.null(), sa.Double)
# Turns a number into the rows from 1 to that number, on an engine that has no range join.
RangeGenerator: TypeAlias = Callable[[Expr], Expr]


def select_recommendations(scores: Scores, rules: Rules, n: Expr | int) -> Query:
    """Select each user's top `n` as LIST_COLUMNS, and `because` if the rules request it."""
    return add_top_contributor(scores, rules, select_top_items(scores, rules, n))


def select_top_items(
    scores: Scores,
    rules: Rules,
    n: Expr | int,
    precomputed_scores: Query | None = None,
    generate_range: RangeGenerator | None = None,
) -> Query:
    """Select LIST_COLUMNS: supported items by score, then popular items, then any cold-start items.

    With a `lift`, a popular item is ranked among the supported ones by its prior.
    `precomputed_scores` has `user_id, item_id, score` from another scorer, with the boosts already applied.
    """
    candidates = _rank_candidates(scores, rules, n, precomputed_scores, generate_range)
    page = select_page(rules, candidates, "user_id", n)
    row = page.selected_columns
    source = get_source_label(row.score, row.is_new if rules.includes_cold_start else None)
    return page.with_only_columns(row.user_id, row.rank, row.item_id, row.score, source)


def list_excluded_pairs(scores: Scores, rules: Rules) -> list[Query]:
    """Return the queries of the `user_id, item_id` that no list may contain."""
    queries = list(scores.batch.excluded_pairs)
    if not rules.repeats:
        queries.insert(0, sa.select(*scores.seen_items.c[PAIR_COLUMNS]))
    elif (rejected := select_rejected(scores.batch.ratings)) is not None:
        queries.insert(0, rejected)
    for column in rules.exclude_seen_by:
        queries.append(select_seen_value_pairs(scores, column, repeats=rules.repeats))
    return queries


def _rank_candidates(
    scores: Scores,
    rules: Rules,
    n: Expr | int,
    precomputed_scores: Query | None,
    generate_range: RangeGenerator | None,
) -> Query:
    """Rank each user's supported items together with as many popular items as the user could need."""
    config = scores.config
    items = get_candidate_items(config, scores.tables, rules)
    rule_columns = [items.c[group] for group in rules.groups]
    if rules.includes_cold_start:
        rule_columns = [items.c.is_new, items.c.is_allowlisted, *rule_columns]

    def select_rows(user: Expr, item: Expr, **values: Expr) -> Query:
        columns = {"score": _NULL_SCORE, "popularity": sa.literal(0), "excluded": sa.literal(0), "prior": _NULL_SCORE}
        columns |= values
        if not config.has_prior:
            del columns["prior"]
        return select_labeled({"user_id": user, "item_id": item, **columns})

    excluded = None
    if excluded_queries := list_excluded_pairs(scores, rules):
        excluded = inline_cte(sa.union_all(*excluded_queries), "excluded_pairs")
    users, is_needed = _join_backfill(scores.batch, rules, excluded, items, n, generate_range)
    backfill = select_rows(
        users.c.user_id, items.c.item_id, popularity=items.c.popularity, prior=items.c.get("prior", _NULL_SCORE)
    )
    queries = [backfill.join_from(users, items, is_needed)]
    if (scored := get_scored_items(scores, rules, precomputed_scores)) is not None:
        score = scored.c.score if not rules.boosts else _apply_boost(scored.c.score, items, rules, precomputed_scores)
        query = select_rows(scored.c.user_id, scored.c.item_id, score=score)
        # Without the join, a user-based list could contain an item that was first rated after the refresh.
        needs_filter = (rules.filters or config.by == "user") and not rule_columns
        if rules.boosts or needs_filter:
            query = query.join_from(scored, items, items.c.item_id == scored.c.item_id)
        queries.append(query)
    if excluded is not None:
        queries.append(select_rows(excluded.c.user_id, excluded.c.item_id, excluded=sa.literal(1)))

    rows = inline_cte(sa.union_all(*queries), "candidate_rows")
    score = func.max(rows.c.score)
    sort_score = func.coalesce(score, func.max(rows.c.prior)) if config.has_prior else score
    backfill_rank = sa.case((score.is_(None), func.max(rows.c.popularity)))
    order = [round_sort_key(sort_score).desc().nulls_last(), backfill_rank, rows.c.item_id]
    if rules.includes_cold_start:
        order.insert(0, items.c.is_new)
    rank = row_number(*order, partition_by=[rows.c.user_id])
    return (
        sa.select(rows.c.user_id, rank.label("rank"), rows.c.item_id, score.label("score"), *rule_columns)
        .select_from(rows.join(items, items.c.item_id == rows.c.item_id) if rule_columns else rows)
        .group_by(rows.c.user_id, rows.c.item_id, *rule_columns)
        .having(func.max(rows.c.excluded) == 0)
    )


def _apply_boost(score: Expr, items: sa.FromClause, rules: Rules, precomputed_scores: Query | None) -> Expr:
    if precomputed_scores is None:
        return score * items.c.boost
    if rules.includes_cold_start:  # only the scores of cold-start items were not precomputed
        return sa.case((items.c.is_new, score * items.c.boost), else_=score)
    return score


def _join_backfill(
    batch: UserBatch,
    rules: Rules,
    excluded: sa.FromClause | None,
    items: sa.FromClause,
    n: Expr | int,
    generate_range: RangeGenerator | None,
) -> tuple[sa.FromClause, Expr]:
    """Return the users, and the condition that joins each to the popular items that could be on their page.

    The first n + (number of excluded items) always contain n that are not excluded.
    """
    if batch.allowed_pairs is not None:
        return batch.allowed_pairs, items.c.item_id == batch.allowed_pairs.c.item_id
    user = batch.users.c.user_id
    if excluded is None:
        counts = sa.select(user, sa.literal(0).label("excluded_count"))
    else:
        counts = sa.select(user, func.count(excluded.c.item_id).label("excluded_count")).group_by(user)
        counts = counts.outerjoin_from(batch.users, excluded, batch.is_same_user(excluded.c.user_id, user))
    users = inline_cte(counts, "excluded_counts")
    max_rank = users.c.excluded_count + get_max_depth(rules, n)
    if generate_range is not None:
        ranks = inline_cte(sa.select(users.c.user_id, generate_range(max_rank).label("rank")), "backfill_ranks")
        return ranks, items.c.popularity == ranks.c.rank
    if rules.caps:
        return users, (items.c.depth <= max_rank) & (items.c.surplus <= users.c.excluded_count)
    return users, items.c.popularity <= max_rank


def get_scored_items(scores: Scores, rules: Rules, precomputed_scores: Query | None = None) -> sa.FromClause | None:
    """Return `user_id, item_id, score` of the items that have any support, or None if no item can."""
    config = scores.config
    queries = []
    if config.neighbors.has_similarity:
        queries.append(scores.select_scores() if precomputed_scores is None else precomputed_scores)
    if rules.includes_cold_start and has_content_neighbors(config.neighbors, scores.tables.schema):
        cold_start_filter = build_cold_start_filter(scores.tables, rules)
        matches = scores.batch.filter_allowed(scores.get_content_contributions(cold_start_filter, "content_matches"))
        pair = matches.c[PAIR_COLUMNS]
        queries.append(sa.select(*pair, func.sum(matches.c.contribution).label("score")).group_by(*pair))
    if not queries:
        return None
    scored = inline_cte(sa.union_all(*queries), "scored")
    if config.aggregate == "sum":
        return inline_cte(sa.select(scored).where(scored.c.score >= MIN_NONZERO), "positive_scores")
    return scored


def get_source_label(score: Expr, is_new: Expr | None = None) -> Expr:
    cases: list[tuple[Expr, str]] = [(score.is_(None), "popular")]
    if is_new is not None:
        cases.insert(0, (is_new, "new"))
    return sa.case(*cases, else_="neighbors").label("source")


def add_top_contributor(scores: Scores, rules: Rules, lists: Query) -> Query:
    """Add `because`, the neighbour with the largest contribution, if the rules request it."""
    if not rules.because:
        return lists
    tables = scores.tables
    items = inline_cte(lists, "top_items") if scores.batch.user_filter is None else lists.cte("top_items")
    rows = scores.explain_pairs(items)
    if has_content_neighbors(scores.config.neighbors, tables.schema) and tables.in_duckdb:
        cold_items = sa.select(items.c.item_id).where(items.c.source == "new").correlate(None)
        matches = scores.get_content_contributions(lambda item: item.in_(cold_items), "content_contributions")
        contributions = sa.select(*rows.c["user_id", "item_id", "neighbor_id", "contribution"])
        rows = inline_cte(sa.union_all(contributions, sa.select(matches)), "all_contributions")
    order = (round_sort_key(rows.c.contribution).desc(), rows.c.neighbor_id)
    rank = row_number(*order, partition_by=list(rows.c[PAIR_COLUMNS]))
    ranked = inline_cte(sa.select(rows, rank.label("contribution_rank")), "ranked_contributions")
    is_top_contributor = sa.and_(
        scores.batch.is_same_user(ranked.c.user_id, items.c.user_id),
        ranked.c.item_id == items.c.item_id,
        ranked.c.contribution_rank == 1,
    )
    because = sa.case((items.c.score.is_not(None), ranked.c.neighbor_id))
    return sa.select(items, because.label("because")).outerjoin_from(items, ranked, is_top_contributor)


def select_no_recommendations(by: Axis, schema: SchemaInfo, because: bool) -> Query:
    """Select the columns of a table of lists, and no rows."""
    column_types = {
        "user_id": schema.get_sql_type("user"),
        "rank": sa.BigInteger(),
        "item_id": schema.get_sql_type("item"),
        "score": sa.Double(),
        "source": sa.String(),
        "because": schema.get_sql_type(by),
    }
    columns = {name: sa.cast(sa.null(), column_types[name]) for name in get_list_columns(because)}
    return select_labeled(columns).limit(0)


def select_stored_lists(config: RankingRules, tables: ModelTables, n: Expr | int) -> Query:
    """Select the first `n` rows of every stored list."""
    stored = tables.recommendations
    return sa.select(*stored.c[get_list_columns(config.because)]).where(stored.c.rank <= n)


def join_item_catalog(
    lists: Query,
    schema: SchemaInfo,
    columns: Sequence[str] | None = None,
    *,
    has_item_contributor: bool,
    is_anonymous: bool = False,
    has_input_index: bool = False,
) -> Query:
    """Sort `lists`, and add the catalogue's `columns` (None for all) and the title of the item in `because`.

    Users are in id order, or with `has_input_index`, in the order of the column INPUT_INDEX.
    """
    rows = inline_cte(lists, "lists")
    list_columns: dict[str, Expr] = {name: column for name, column in rows.c.items() if name != INPUT_INDEX}
    if is_anonymous:
        del list_columns["user_id"]
    elif not (schema.text_users or has_input_index):
        list_columns["user_id"] = func.nullif(rows.c.user_id, UNKNOWN_USER_ID).label("user_id")
    query = join_catalog(sa.select(*list_columns.values()).select_from(rows), rows.c.item_id, schema, columns)
    if has_item_contributor and schema.titles and (columns is None or "title" in columns):
        contributors = CATALOG.alias("contributors")
        query = query.add_columns(contributors.c.title.label("because_title"))
        query = query.outerjoin(contributors, get_catalog_id(schema, contributors) == rows.c.because)
    return query.order_by(rows.c[INPUT_INDEX] if has_input_index else rows.c.user_id, rows.c.rank)
