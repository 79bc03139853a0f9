"""A plain sum as a linear function, for the scorers that multiply sparse matrices.

score(item) = offset(item) + slope(item) * sum of similarity * normalized_rating
"""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import ONE, Expr, Query, round_sort_key
from cfsql.queries.candidates import get_candidate_items
from cfsql.queries.ranking import list_excluded_pairs
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import SINGLE_USER_ID


def select_score_coefficients(scores: Scores, rules: Rules) -> Query:
    """Select `item_id, slope, offset, popularity` of the candidates that have interactions, with boosts applied."""
    items = scores.stats.items
    candidates = get_candidate_items(scores.config, scores.tables, rules).alias("candidates")
    slope = scores.scale_contribution(ONE, ONE)
    offset = scores.offset
    if rules.boosts:
        slope = slope * candidates.c.boost
        offset = offset * candidates.c.boost
    query = sa.select(items.c.item_id, slope.label("slope"), offset.label("offset"), candidates.c.popularity)
    return query.join_from(items, candidates, candidates.c.item_id == items.c.item_id)


def select_weighted_edges(scores: Scores, rules: Rules) -> Query:
    """Select the stored neighbours. A candidate also has `edge_weight` = slope * similarity, and its `offset`."""
    stored = scores.tables.get_neighbors("item")
    coefficients = select_score_coefficients(scores, rules).subquery("coefficients")
    edge_weight = (coefficients.c.slope * stored.c.similarity).label("edge_weight")
    query = sa.select(stored, edge_weight, coefficients.c["offset"])
    return query.outerjoin_from(stored, coefficients, coefficients.c.item_id == stored.c.neighbor_id)


def select_shortlist(scores: Scores, rules: Rules, weighted_edges: sa.FromClause, n: Expr) -> Query:
    """Select `user_id, item_id, score` for a single user: enough top scores to leave `n` after the exclusions."""
    ratings = scores.supporting_ratings
    item = weighted_edges.c.neighbor_id
    total = func.sum(weighted_edges.c.edge_weight * ratings.c.normalized_rating)
    score = func.max(weighted_edges.c["offset"]) + total
    limit = n
    for excluded_pairs in list_excluded_pairs(scores, rules):
        limit = limit + sa.select(func.count()).select_from(excluded_pairs.subquery()).scalar_subquery()
    return (
        sa.select(SINGLE_USER_ID.label("user_id"), item.label("item_id"), score.label("score"))
        .join_from(ratings, weighted_edges, weighted_edges.c.item_id == ratings.c.z)
        .group_by(item)
        .having(total > 0)
        .order_by(round_sort_key(score).desc(), item)
        .limit(limit)
    )
