"""Predicted ratings: scores with fallbacks and clipping, and a `source` that says which applies."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import ScoringConfig
from cfsql.expressions import Expr, Query, inline_cte, is_same_pair, round_sort_key, select_constant
from cfsql.ids import parse_id_argument
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UserBatch
from cfsql.schema import ModelTables


def select_predictions(scores: Scores, pairs: sa.FromClause, contributions: sa.FromClause | None = None) -> Query:
    """Select `user_id, item_id` and PREDICTION_COLUMNS for distinct `pairs`. `contributions` may cover more pairs."""
    if contributions is None:
        contributions = scores.get_pair_contributions(pairs, "neighbor_ratings")
    totals = scores.sum_contributions(contributions)
    is_known_user = scores.profiles.c.user_id.is_not(None)
    is_known_item = scores.stats.items.c.item_id.is_not(None)
    is_known = is_known_user & is_known_item
    is_supported = is_known & totals.c.neighbors.is_not(None)
    prediction: Expr = sa.case((is_supported, scores.get_score(totals)), else_=scores.get_fallback_score(is_known))
    if scores.config.clip and scores.config.aggregate == "mean":
        scale = scores.stats.global_stats.c
        prediction = func.greatest(scale.low, func.least(scale.high, prediction))
    source = sa.case(
        (~is_known_user, "unknown_user"),
        (~is_known_item, "unknown_item"),
        (is_supported, "neighbors"),
        else_="fallback",
    )
    return sa.select(
        pairs.c.user_id,
        pairs.c.item_id,
        prediction.label("prediction"),
        sa.case((is_supported, totals.c.neighbors), else_=0).label("neighbors"),
        source.label("source"),
    ).select_from(scores.join_statistics(pairs.outerjoin(totals, is_same_pair(totals, pairs)), pairs))


def select_unrated_predictions(scores: Scores, items: sa.FromClause) -> Query:
    """Select the predictions for each user of the batch and each of the distinct `items` that they have not rated."""
    users = scores.batch.users
    rated = scores.batch.ratings.alias("rated")
    pairs = (
        sa.select(users.c.user_id, items.c.item_id)
        .join_from(users, items, sa.true())
        .outerjoin(rated, sa.and_(rated.c.user_id == users.c.user_id, rated.c.item_id == items.c.item_id))
        .where(rated.c.item_id.is_(None))
    )
    return select_predictions(scores, inline_cte(pairs, "unrated"), scores.get_all_contributions())


def select_predictions_view(config: ScoringConfig, tables: ModelTables) -> Query:
    items = inline_cte(sa.select(tables.ratings.c.item_id).distinct(), "rated_items")
    batch = UserBatch.for_all_users(config.interactions, tables)
    return select_unrated_predictions(Scores(config, tables, batch), items)


def _prepare_pair(config: ScoringConfig, tables: ModelTables, user: Expr, item: Expr) -> tuple[Scores, sa.CTE]:
    """Return the scores and the one-row relation for the arguments `user` and `item`."""
    batch = UserBatch.for_user(config.interactions, tables, user)
    item_id = parse_id_argument(item, tables.schema.get_id_type("item"))
    items = select_constant(item_id, "item_id").subquery("requested_item")
    pair = inline_cte(sa.select(batch.users, items).join_from(batch.users, items, sa.true()), "pair")
    return Scores(config, tables, batch, lambda column: column == item_id), pair


def select_prediction(config: ScoringConfig, tables: ModelTables, user: Expr, item: Expr) -> Query:
    scores, pair = _prepare_pair(config, tables, user, item)
    return select_predictions(scores, pair)


def select_offset_and_score(config: ScoringConfig, tables: ModelTables, user: Expr, item: Expr) -> Query:
    """Select the part of one pair's score that `select_explanation` does not list, and the unclipped score."""
    scores, pair = _prepare_pair(replace(config, clip=False), tables, user, item)
    query = select_predictions(scores, pair)
    score = query.selected_columns.prediction
    offset = sa.case((query.selected_columns.source == "neighbors", scores.offset), else_=score)
    return query.with_only_columns(offset.label("offset"), score)


def select_explanation(config: ScoringConfig, tables: ModelTables, user: Expr, item: Expr) -> Query:
    """Select `neighbor_id, similarity, rating, contribution`, with the largest contribution first."""
    scores, pair = _prepare_pair(config, tables, user, item)
    row = scores.explain_pairs(pair).c
    query = sa.select(row.neighbor_id, row.similarity, row.rating, row.contribution)
    return query.order_by(round_sort_key(row.contribution).desc(), row.neighbor_id)
