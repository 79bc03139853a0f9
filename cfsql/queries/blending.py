"""The other components of item similarity, and their blend with the base similarity.

S = base + next_weight * transitions + words_weight * text + self_weight * diagonal + two_hop_weight * two hops
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import NeighborConfig, get_text_spec
from cfsql.expressions import ONE, Expr, Query, in_subquery, inline_cte, materialized_cte, select_labeled
from cfsql.queries.catalog import select_catalog_words
from cfsql.queries.similarity import (
    add_overlap,
    compare_weights,
    select_live_similarities,
    select_pair_sums,
    select_top_neighbors,
    select_usable_pairs,
)
from cfsql.queries.timestamps import is_dated
from cfsql.queries.visitors import get_visitor_observations
from cfsql.schema import ModelTables, SchemaInfo, has_event_sums

# Takes a query and a name, and returns a CTE or a view.
RelationFactory: TypeAlias = Callable[[Query, str], sa.FromClause]

# The keys of the components.
BASE = "base"
TRANSITIONS = "next"
WORDS = "words"
SELF = "self"
TWO_HOP = "two_hop"

MAX_TRANSITION_GAP = 5
REVERSE_WEIGHT = 0.4
COUNT_EXPONENT = 0.6
# Two times with more pairs of items between them have no transitions: each would weigh little, and cost as much.
MAX_TRANSITION_PAIRS = 2_500
# A word that is in more items is ignored. It carries little information, and its cost is quadratic.
MAX_WORD_FREQUENCY = 3_000
# An item's repeat rate starts from so many visitors, of whom so many came back to it.
PRIOR_VISITOR_COUNT = 20
PRIOR_REPEAT_COUNT = 3
# The links that each of two hops follows from an item.
LINKS_PER_HOP = 30


def get_component_weights(config: NeighborConfig, schema: SchemaInfo) -> dict[str, float]:
    """Return the weight of each component that is blended into the base similarity."""
    weights = {}
    if config.next_weight:
        weights[TRANSITIONS] = config.next_weight
    if config.words_weight and schema.text_columns:
        weights[WORDS] = config.words_weight
    if config.self_weight:
        weights[SELF] = config.self_weight
    if config.two_hop_weight:
        weights[TWO_HOP] = config.two_hop_weight
    return weights


def needs_transitions(config: NeighborConfig) -> bool:
    return bool(config.next_weight or config.two_hop_weight)


def select_transitions(rows: sa.FromClause) -> Query:
    """Select `item_id, neighbor_id, similarity`: the transitions from x to z in `rows`, over (n_x n_z)^0.6.

    A transition goes from each item of one of a user's times to each item of a later time. It weighs
    1 / (gap a b), where a and b count the items at those times and gap - 1 the items between them.
    The reverse direction counts 0.4 of that. Items of one time have no transition, and rows with no time are left out.
    """
    dated = sa.select(rows.c.user_id, rows.c.item_id, rows.c.rated_at).where(is_dated(rows.c.rated_at)).cte("dated")
    last_index = func.sum(func.count()).over(partition_by=dated.c.user_id, order_by=dated.c.rated_at)
    times = (
        sa.select(dated.c.user_id, dated.c.rated_at, func.count().label("size"))
        .add_columns(sa.cast(last_index, sa.BigInteger).label("last_index"))
        .group_by(dated.c.user_id, dated.c.rated_at)
        .cte("user_times")
    )
    gaps = sa.union_all(
        *(sa.select(sa.literal(gap).label("gap")) for gap in range(1, MAX_TRANSITION_GAP + 1))
    ).subquery("gaps")
    earlier = sa.select(times, gaps.c.gap).join_from(times, gaps, sa.true()).subquery("earlier")
    later = times.alias("later")
    follows = later.c.last_index - later.c.size + 1 == earlier.c.last_index + earlier.c.gap
    pair_count = earlier.c.size * later.c.size
    time_pairs = (
        sa.select(earlier.c.user_id, earlier.c.rated_at.label("x_time"), later.c.rated_at.label("z_time"))
        .add_columns((ONE / (pair_count * earlier.c.gap)).label("w"))
        .join_from(earlier, later, (later.c.user_id == earlier.c.user_id) & follows)
        .where(pair_count <= MAX_TRANSITION_PAIRS)
        .cte("time_pairs")
    )
    x_rows = dated.alias("x_rows")
    z_rows = dated.alias("z_rows")
    user = time_pairs.c.user_id
    transitions = (
        sa.select(x_rows.c.item_id.label("x"), z_rows.c.item_id.label("z"), func.sum(time_pairs.c.w).label("w"))
        .join_from(time_pairs, x_rows, (x_rows.c.user_id == user) & (x_rows.c.rated_at == time_pairs.c.x_time))
        .join(z_rows, (z_rows.c.user_id == user) & (z_rows.c.rated_at == time_pairs.c.z_time))
        .group_by(x_rows.c.item_id, z_rows.c.item_id)
        .cte("transitions")
    )
    reverse = sa.select(transitions.c.z, transitions.c.x, transitions.c.w * REVERSE_WEIGHT)
    symmetric = inline_cte(sa.union_all(sa.select(transitions), reverse), "symmetric_transitions")
    counts = sa.select(dated.c.item_id, func.count().label("n")).group_by(dated.c.item_id).cte("timed_counts")
    x_counts = counts.alias("x_counts")
    z_counts = counts.alias("z_counts")
    similarity = func.sum(symmetric.c.w * func.power(ONE * x_counts.c.n * z_counts.c.n, -COUNT_EXPONENT))
    return (
        sa.select(symmetric.c.x.label("item_id"), symmetric.c.z.label("neighbor_id"), similarity.label("similarity"))
        .join_from(symmetric, x_counts, x_counts.c.item_id == symmetric.c.x)
        .join(z_counts, z_counts.c.item_id == symmetric.c.z)
        .group_by(symmetric.c.x, symmetric.c.z)
    )


def select_diagonal(rows: sa.FromClause) -> Query:
    """Select each item of the observations `rows` as its own neighbour, with the similarity sqrt(repeat rate / n).

    Like the other components, it falls with the item's count n, so that one weight suits all items.
    """
    is_repeated = rows.c.strength > rows.c.level if has_event_sums(rows) else sa.false()
    repeat_count = func.count(sa.case((is_repeated, 1)))
    repeat_rate = (repeat_count + PRIOR_REPEAT_COUNT) / (func.count() + PRIOR_VISITOR_COUNT)
    similarity = func.sqrt(repeat_rate / func.count()).label("similarity")
    return sa.select(rows.c.item_id, rows.c.item_id.label("neighbor_id"), similarity).group_by(rows.c.item_id)


def select_links(config: NeighborConfig, base: sa.FromClause, transitions: sa.FromClause) -> Query:
    """Select `item_id, neighbor_id, similarity`: each item's strongest sums of `base` and `transitions`."""
    sums = _sum_components(config, [(base, 1.0), (transitions, 1.0)], "link_")
    return select_top_neighbors(replace(config, keep=LINKS_PER_HOP), sums, "link_")


def get_hop_operands(links: sa.FromClause) -> tuple[sa.Subquery, sa.Subquery]:
    """Return `x, y, w` of the first hop, from x to y, and of the second, from y to x."""
    first = {"x": links.c.item_id, "y": links.c.neighbor_id, "w": links.c.similarity}
    second = {"x": links.c.neighbor_id, "y": links.c.item_id, "w": links.c.similarity}
    return select_labeled(first).subquery("first_hop"), select_labeled(second).subquery("second_hop")


def select_top_products(config: NeighborConfig, left: sa.FromClause, right: sa.FromClause, prefix: str = "") -> Query:
    """Select each x of `left` with its top `keep` dot products among the other x of `right`. Both have `x, y, w`."""
    sums = inline_cte(select_pair_sums(["sum_xz"], left, right), f"{prefix}products")
    return select_top_neighbors(config, select_usable_pairs(config, sums.c.x, sums.c.z, sums.c.sum_xz), prefix)


def get_idf(item_count: Expr, word_frequency: Expr) -> Expr:
    return func.ln((1 + item_count) / word_frequency) + 1


def select_word_ratings(tables: ModelTables, all_words: sa.FromClause) -> Query:
    """Select RATING_COLUMNS in which each word is a user, who rates each known item that has it with its IDF."""
    is_known = in_subquery(tables.get_statistics("item"), "item_id")
    words = sa.select(all_words).where(is_known(all_words.c.item_id)).cte("words")
    frequency = func.count().over(partition_by=words.c.word)
    counted = sa.select(words, frequency.label("frequency")).subquery("word_frequencies")
    item_count = sa.select(func.count(words.c.item_id.distinct())).correlate(None).scalar_subquery()
    return sa.select(
        counted.c.word.label("user_id"),
        counted.c.item_id,
        get_idf(item_count, counted.c.frequency).label("rating"),
        sa.cast(sa.null(), sa.DateTime).label("rated_at"),
    ).where(counted.c.frequency <= MAX_WORD_FREQUENCY)


def select_word_similarities(cosines: sa.FromClause) -> Query:
    """Select `item_id, neighbor_id, similarity` with the cubed cosine, so that only close matches count."""
    return sa.select(cosines.c.item_id, cosines.c.neighbor_id, func.power(cosines.c.similarity, 3).label("similarity"))


def blend_similarities(config: NeighborConfig, schema: SchemaInfo, components: Mapping[str, sa.FromClause]) -> Query:
    """Select `item_id, neighbor_id, similarity`: the weighted sum of the neighbour lists in `components`."""
    weights = {BASE: 1.0} | get_component_weights(config, schema)
    return _sum_components(config, [(components[key], weight) for key, weight in weights.items()])


def _sum_components(
    config: NeighborConfig, weighted_components: Sequence[tuple[sa.FromClause, float]], prefix: str = ""
) -> Query:
    terms = [
        sa.select(component.c.item_id, component.c.neighbor_id, (component.c.similarity * weight).label("s"))
        for component, weight in weighted_components
    ]
    all_terms = inline_cte(sa.union_all(*terms), f"{prefix}components")
    pair = all_terms.c["item_id", "neighbor_id"]
    sums = inline_cte(sa.select(*pair, func.sum(all_terms.c.s).label("s")).group_by(*pair), f"{prefix}blended")
    return select_usable_pairs(config, sums.c.item_id, sums.c.neighbor_id, sums.c.s)


def get_sequence_components(
    config: NeighborConfig, tables: ModelTables, base: sa.FromClause, to_relation: RelationFactory
) -> dict[str, sa.FromClause]:
    """Return those of the transitions, the diagonal and the two hops that `config` needs, each from one query."""
    rows = get_visitor_observations(config, tables, "timed")
    components = {}
    if needs_transitions(config):
        transitions = select_top_neighbors(config, select_transitions(rows), "next_")
        components[TRANSITIONS] = to_relation(transitions, "next_lists")
    if config.self_weight:
        components[SELF] = to_relation(select_diagonal(rows), "self_lists")
    if config.two_hop_weight:
        links = to_relation(select_links(config, base, components[TRANSITIONS]), "links")
        two_hops = select_top_products(config, *get_hop_operands(links), "two_hop_")
        components[TWO_HOP] = to_relation(two_hops, "two_hop_lists")
    return components


def select_live_blend(config: NeighborConfig, tables: ModelTables) -> Query:
    """Select `item_id, neighbor_id, similarity, overlap`, with every component computed from the current data."""
    # Two hops read every item's list several times. Otherwise, a filter on one item should reach the tables.
    to_cte: RelationFactory = materialized_cte if config.two_hop_weight else inline_cte
    base = to_cte(select_top_neighbors(config, select_live_similarities(config, tables), "base_"), "base_lists")
    components = {BASE: base, **get_sequence_components(config, tables, base, to_cte)}
    if WORDS in get_component_weights(config, tables.schema):
        words = _select_live_word_similarities(get_text_spec(config.keep).neighbors, tables)
        components[WORDS] = inline_cte(words, "words_lists")
    neighbors = inline_cte(blend_similarities(config, tables.schema, components), "neighbors")
    return add_overlap(config, tables, neighbors)


def _select_live_word_similarities(config: NeighborConfig, tables: ModelTables) -> Query:
    all_words = inline_cte(select_catalog_words(tables.schema), "all_words")
    ratings = select_word_ratings(tables, all_words).subquery("word_ratings")
    columns = {"x": ratings.c.item_id, "y": ratings.c.user_id, "w": ratings.c.rating}
    weights = select_labeled(columns).cte("word_weights")
    cosines = compare_weights(config, weights, weights, tables.quantiles, prefix="word_")
    return select_word_similarities(inline_cte(select_top_neighbors(config, cosines, "word_"), "word_cosines"))
