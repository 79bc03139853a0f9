"""Building the components of `queries/blending.py`, and the matches for cold-start items."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

import sqlalchemy as sa

from cfsql.config.spec import ModelSpec, get_text_spec
from cfsql.expressions import IdPredicate, Query, filter_by_id, order_by_names
from cfsql.queries import blending, cold_start
from cfsql.queries.catalog import select_catalog_words
from cfsql.queries.similarity import select_no_neighbors, select_top_neighbors
from cfsql.queries.statistics import build_statistics_queries
from cfsql.queries.visitors import get_visitor_observations
from cfsql.schema import has_event_sums
from cfsql.storage.connection import Connection
from cfsql.training.blocks import collect_rows, split_into_ranges
from cfsql.training.context import BuildContext, Engine, open_temp_context
from cfsql.training.cross_product import compute_top_products
from cfsql.training.engine_selection import choose_local_engine, get_local_engine_name

# A block is sized by the memory limit, because DuckDB's sort for a window goes past that limit.
MAX_BLOCK_ROWS = 2_000_000
BYTES_PER_BLOCK_ROW = 1_000


@contextmanager
def compare_over_rows(
    context: BuildContext, spec: ModelSpec, rows: Query, engine: Engine | str
) -> Iterator[sa.TableClause]:
    """Yield the neighbour table that `spec` gives for `rows`, in which the users are orders, visitors or words."""
    connection = context.connection
    schema = replace(context.tables.schema, text_users=False)
    with (
        connection.create_temp_table(rows, "interactions") as pairs,
        open_temp_context(connection, spec, pairs, None, schema) as inner,
    ):
        if has_event_sums(pairs):
            inner = replace(inner, tables=replace(inner.tables, pairs_name=pairs.name))
        for suffix, query in build_statistics_queries(spec.statistics, spec.popularity, inner.tables, None).items():
            inner.create_table(suffix, query)
        inner.create_table("neighbors", select_no_neighbors("item", schema))
        if connection.has_rows(pairs):
            if isinstance(engine, str):
                # The engine was chosen for the size of the ratings, and these rows may need more memory.
                engine = choose_local_engine(inner, engine, allow_sql=True)
            engine.build_neighbors(inner)
        yield inner.neighbor_table


def build_components(
    context: BuildContext, engine: str, stack: ExitStack, item_filter: IdPredicate | None = None
) -> dict[str, sa.FromClause]:
    """Return the lists of each component besides the base, which must be in the neighbour table.

    They exist until `stack` closes. With an `item_filter`, other items' lists may be missing.
    """
    connection = context.connection
    config = context.spec.neighbors
    tables = context.tables
    weights = blending.get_component_weights(config, tables.schema)
    components: dict[str, sa.FromClause] = {}
    rows = get_visitor_observations(config, tables, "timed")
    if blending.needs_transitions(config):
        with connection.create_temp_table(blending.select_transitions(rows), "transitions") as transitions:
            queries = (
                select_top_neighbors(config, sa.select(block)) for (block,) in _split_by_item(connection, [transitions])
            )
            components[blending.TRANSITIONS] = stack.enter_context(_collect_lists(context, queries))
    if blending.SELF in weights:
        components[blending.SELF] = stack.enter_context(connection.create_temp_table(blending.select_diagonal(rows)))
    if blending.TWO_HOP in weights:
        blocks = _split_by_item(connection, [context.neighbor_table, components[blending.TRANSITIONS]])
        with _collect_lists(context, (blending.select_links(config, *block) for block in blocks)) as links:
            first_hop, second_hop = blending.get_hop_operands(links)
            first_hop = filter_by_id(sa.select(first_hop), "x", item_filter).subquery("requested_hops")
            two_hops = compute_top_products(connection, first_hop, second_hop, config, get_local_engine_name(engine))
            components[blending.TWO_HOP] = stack.enter_context(two_hops)
    if blending.WORDS in weights:
        with connection.table_cache.cache_query(select_catalog_words(tables.schema), "words") as words:
            ratings = blending.select_word_ratings(tables, words)
            comparison = compare_over_rows(context, get_text_spec(config.keep), ratings, get_local_engine_name(engine))
            cosines = stack.enter_context(comparison)
        components[blending.WORDS] = blending.select_word_similarities(cosines).subquery("word_similarities")
    return components


def blend_components(context: BuildContext, components: Mapping[str, sa.FromClause]) -> None:
    """Replace the neighbour table with the weighted sum of `components`, for a range of items at a time."""
    config = context.spec.neighbors
    schema = context.tables.schema
    context.create_table("neighbors", select_no_neighbors("item", schema))
    for relations in _split_by_item(context.connection, list(components.values())):
        block = dict(zip(components, relations, strict=True))
        context.insert_neighbors(select_top_neighbors(config, blending.blend_similarities(config, schema, block)))


def _split_by_item(connection: Connection, relations: Sequence[sa.FromClause]) -> Iterator[list[sa.FromClause]]:
    """Yield the rows that `relations` have for each range of `item_id`."""
    items = sa.union_all(*(sa.select(relation.c.item_id) for relation in relations)).subquery("all_items")
    block_rows = min(MAX_BLOCK_ROWS, connection.memory.get_limit() / BYTES_PER_BLOCK_ROW)
    for first, last in split_into_ranges(connection, items.c.item_id, block_rows):
        yield [sa.select(relation).where(relation.c.item_id.between(first, last)).subquery() for relation in relations]


def _collect_lists(context: BuildContext, queries: Iterable[Query]) -> AbstractContextManager[sa.TableClause]:
    """Return a context manager for a temporary neighbour table with the rows of `queries`."""
    sorted_queries = (order_by_names(query, "item_id") for query in queries)
    return collect_rows(context.connection, select_no_neighbors("item", context.tables.schema), sorted_queries)


def match_cold_start_items(context: BuildContext, engine: str) -> None:
    """Add a neighbour list for each item that is only in the catalogue."""
    connection = context.connection
    tables = context.tables
    if not cold_start.has_content_neighbors(context.spec.neighbors, tables.schema):
        return
    with ExitStack() as stack:

        def cache_query(query: Query, label: str) -> sa.TableClause:
            return stack.enter_context(connection.table_cache.cache_query(query, label))

        cold_items = cache_query(cold_start.select_cold_start_items(tables), "cold_start")
        if not connection.has_rows(cold_items):
            return
        words = cache_query(select_catalog_words(tables.schema), "words")
        weights = cache_query(cold_start.select_term_weights(words, cold_items), "weights")
        left_query, right_query = cold_start.select_match_operands(tables, weights)
        left = cache_query(left_query, "left")
        right = cache_query(right_query, "right")
        config = get_text_spec(cold_start.MAX_MATCHES).neighbors
        products = compute_top_products(connection, left, right, config, get_local_engine_name(engine))
        cosines = stack.enter_context(connection.table_cache.cache_table(f"{left.name} @ {right.name}", products))
        context.insert_neighbors(cold_start.select_content_neighbors(context.spec.neighbors, tables, cosines))
