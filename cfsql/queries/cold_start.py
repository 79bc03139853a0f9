"""Neighbours for items with no interactions, from the words that they share with other items."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import EVENT_TYPES
from cfsql.config.spec import NeighborConfig, get_text_spec
from cfsql.expressions import ONE, Expr, Query, in_subquery, inline_cte, is_same_pair, row_number
from cfsql.queries.blending import get_idf
from cfsql.queries.catalog import get_catalog_id
from cfsql.queries.event_amounts import get_event_type
from cfsql.queries.similarity import select_top_neighbors, select_usable_pairs
from cfsql.schema import WEIGHT_COLUMNS, ModelTables, SchemaInfo

# An item is looked up by its rarest words only, and a word leads to its most popular items only. So the work is
# linear in the number of cold-start items.
MAX_QUERY_TERMS = 24
MAX_ITEMS_PER_TERM = 2_000
MAX_MATCHES = 100  # for each cold-start item


def has_content_neighbors(config: NeighborConfig, schema: SchemaInfo) -> bool:
    return config.matches_cold_start and bool(schema.text_columns)


def select_cold_start_items(tables: ModelTables) -> Query:
    """Select `item_id` of the catalogue's items that no user has rated, bought or viewed. Impressions are ignored."""
    item = get_catalog_id(tables.schema)
    ratings = tables.ratings
    events = tables.events
    is_cold: Expr = ~sa.exists().where(ratings.c.item_id == item)
    if events is not None:
        neutral_types = [
            key for key, event_type in EVENT_TYPES.items() if event_type.weight == 0 and not event_type.is_reversal
        ]
        names = sa.select(events.c.item_id, events.c.event).distinct().subquery("event_names")
        is_neutral = func.bool_and(get_event_type(names.c.event).in_(neutral_types).is_(True))
        by_item = (
            sa.select(names.c.item_id, is_neutral.label("is_neutral")).group_by(names.c.item_id).cte("with_events")
        )
        neutral_items = sa.select(by_item.c.item_id).where(by_item.c.is_neutral)
        # A pair with a rating, or with no events, is an interaction even if all of the item's events are neutral.
        pairs = sa.select(ratings).where(ratings.c.item_id.in_(neutral_items)).subquery("neutral_pairs")
        has_events = sa.exists().where(is_same_pair(events, pairs))
        rated_items = sa.select(pairs.c.item_id).where(pairs.c.rating.is_not(None) | ~has_events)
        is_cold &= item.not_in(sa.select(by_item.c.item_id))
        is_cold |= item.in_(sa.except_(neutral_items, rated_items))
    return sa.select(item.label("item_id")).where(item.is_not(None), is_cold)


def select_term_weights(words: sa.FromClause, cold_items: sa.FromClause) -> Query:
    """Select `x, y, w, is_new`: each item's unit IDF vector, without the words that could match nothing."""
    is_new = in_subquery(cold_items, "item_id")(words.c.item_id)
    terms = inline_cte(sa.select(words, is_new.label("is_new")), "terms")
    item_count = sa.select(func.count(words.c.item_id.distinct())).correlate(None).scalar_subquery()
    can_match = func.bool_or(terms.c.is_new) & ~func.bool_and(terms.c.is_new)
    idfs = (
        sa.select(terms.c.word, get_idf(item_count, func.count()).label("w"), can_match.label("can_match"))
        .group_by(terms.c.word)
        .cte("idfs")
    )
    weighted_terms = terms.join(idfs, idfs.c.word == terms.c.word)
    norm = func.sqrt(func.sum(idfs.c.w * idfs.c.w)).label("norm")
    norms = sa.select(terms.c.item_id, norm).select_from(weighted_terms).group_by(terms.c.item_id).subquery("norms")
    weight = idfs.c.w / norms.c.norm
    return (
        sa.select(terms.c.item_id.label("x"), terms.c.word.label("y"), weight.label("w"), terms.c.is_new)
        .select_from(weighted_terms.join(norms, norms.c.item_id == terms.c.item_id))
        .where(idfs.c.can_match)
    )


def select_match_operands(tables: ModelTables, term_weights: sa.FromClause) -> tuple[Query, Query]:
    """Select `x, y, w` of the cold-start items, and of the other items."""
    row = term_weights.c
    term_rank = row_number(row.w.desc(), row.y, partition_by=[row.x])
    left = sa.select(*row[WEIGHT_COLUMNS], term_rank.label("rank")).where(row.is_new).subquery("query_terms")
    item = tables.ratings.c.item_id
    counts = sa.select(item, func.count().label("n")).group_by(item).subquery("item_counts")
    item_rank = row_number(counts.c.n.desc().nulls_last(), row.x, partition_by=[row.y])
    right = (
        sa.select(*row[WEIGHT_COLUMNS], item_rank.label("rank"))
        .outerjoin_from(term_weights, counts, counts.c.item_id == row.x)
        .where(~row.is_new)
        .subquery("indexed_terms")
    )
    return (
        sa.select(*left.c[WEIGHT_COLUMNS]).where(left.c.rank <= MAX_QUERY_TERMS),
        sa.select(*right.c[WEIGHT_COLUMNS]).where(right.c.rank <= MAX_ITEMS_PER_TERM),
    )


def select_content_neighbors(config: NeighborConfig, tables: ModelTables, cosines: sa.FromClause) -> Query:
    """Select `item_id, neighbor_id, similarity`: cos^2 / sqrt(sum of the list's cos^2), scaled like the stored lists.

    The divisor keeps an item that slightly resembles every other from scoring high for every user.
    """
    stored = tables.get_neighbors("item")
    maximums = sa.select(func.max(stored.c.similarity).label("s")).group_by(stored.c.item_id).subquery("maximums")
    scale = sa.select(func.coalesce(func.median(maximums.c.s), ONE)).where(maximums.c.s > 0).scalar_subquery()
    square = cosines.c.similarity * cosines.c.similarity
    similarity = square / func.sqrt(func.sum(square).over(partition_by=cosines.c.item_id)) * scale
    is_known = in_subquery(tables.get_statistics("item"), "item_id")(cosines.c.neighbor_id)
    query = sa.select(cosines.c.item_id, cosines.c.neighbor_id, similarity.label("s")).where(is_known)
    scaled = inline_cte(query, "scaled")
    needs_cut = config.keep is not None and config.keep < MAX_MATCHES
    text_config = get_text_spec(config.keep if needs_cut else None).neighbors
    pairs = select_usable_pairs(text_config, scaled.c.item_id, scaled.c.neighbor_id, scaled.c.s)
    return select_top_neighbors(text_config, pairs)


def select_estimated_popularity(tables: ModelTables) -> Query:
    """Select `item_id, demand` of the cold-start items: 1 + the sum of similarity * n_ratings over the neighbours."""
    cold_items = select_cold_start_items(tables).subquery("cold_start_items")
    stored = tables.get_neighbors("item")
    items = tables.get_statistics("item")
    neighbors = stored.join(items, items.c.item_id == stored.c.neighbor_id)
    estimate = ONE + func.coalesce(func.round(func.sum(stored.c.similarity * items.c.n_ratings), 6), 0)
    return (
        sa.select(cold_items.c.item_id, estimate.label("demand"))
        .outerjoin_from(cold_items, neighbors, stored.c.item_id == cold_items.c.item_id)
        .group_by(cold_items.c.item_id)
    )
