"""An item's audience: the users for whom it scores highest."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from cfsql.config.spec import ScoringConfig
from cfsql.expressions import Expr, Query, in_subquery, inline_cte, is_same_pair, round_sort_key, row_number
from cfsql.queries import ranking
from cfsql.queries.candidates import get_candidate_items
from cfsql.queries.catalog import join_catalog
from cfsql.queries.paging import select_page
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UserBatch
from cfsql.schema import ModelTables, SchemaInfo


def select_audiences(
    config: ScoringConfig, tables: ModelTables, batch: UserBatch, rules: Rules, items: sa.FromClause, n: Expr | int
) -> Query:
    """Select LIST_COLUMNS and any `because`, in which each of `items` ranks its top `n` of the batch's users.

    A user is in an audience only with a score for the item, and only if the rules allow it in that user's list.
    """
    is_requested = in_subquery(items, "item_id")
    scores = Scores(config, tables, batch, is_requested)
    rules &= Rules.from_allowlist(is_requested)
    scored = ranking.get_scored_items(scores, rules)
    if scored is None:
        return ranking.select_no_recommendations(config.by, tables.schema, rules.because)
    candidates = get_candidate_items(config, tables, rules)
    score = scored.c.score * candidates.c.boost if rules.boosts else scored.c.score
    rank = row_number(round_sort_key(score).desc(), scored.c.user_id, partition_by=[scored.c.item_id])
    source = ranking.get_source_label(score, candidates.c.get("is_new"))
    rows = sa.select(scored.c.user_id, rank.label("rank"), scored.c.item_id, score.label("score"), source)
    rows = rows.join_from(scored, candidates, candidates.c.item_id == scored.c.item_id)
    for query in ranking.list_excluded_pairs(scores, rules):
        rows = rows.where(~sa.exists().where(is_same_pair(query.subquery(), scored)))
    return ranking.add_top_contributor(scores, rules, select_page(Rules(skip=rules.skip), rows, "item_id", n))


def format_audiences(audiences: Query, schema: SchemaInfo, columns: Sequence[str] | None = None) -> Query:
    """Select `item_id, rank, user_id, score` in order, then any `because`, and the catalogue's `columns` if given."""
    rows = inline_cte(audiences, "audiences")
    query = sa.select(*rows.c["item_id", "rank", "user_id", "score"])
    if "because" in rows.c:
        query = query.add_columns(rows.c.because)
    if columns:
        query = join_catalog(query, rows.c.item_id, schema, columns)
    return query.order_by(rows.c.item_id, rows.c.rank)
