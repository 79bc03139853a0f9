"""The views and macros that a model keeps in a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import ModelSpec
from cfsql.dialects.duckdb import Command, create_macro, create_view, identifier, to_sql
from cfsql.expressions import Expr, Query, get_columns_except, in_subquery, select_constant
from cfsql.ids import parse_id_argument
from cfsql.queries import predictions, ranking
from cfsql.queries.audiences import format_audiences, select_audiences
from cfsql.queries.catalog import MACRO_PARAMETERS
from cfsql.queries.freshness import select_valid_list
from cfsql.queries.interactions import get_seen_items
from cfsql.queries.neighbor_tables import get_neighbor_table
from cfsql.queries.reranking import MAX_RERANKED_ITEMS, drop_raw_item, select_reranked, select_user_items
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.similar_ids import join_neighbor_catalog, select_similar
from cfsql.queries.user_batch import UserBatch, unnest_item_list
from cfsql.schema import PAIR_COLUMNS, ModelTables, SchemaInfo, get_list_columns

DEFAULT_N = 10
# Each installation replaces the ? with a unique id. It is a comment on one table, which the macros look for.
INSTALLATION_MARKER = "cfsql installation ?"
USER, ITEM, ID, ITEMS, STARS, N, RECENT, ALLOW, EXCLUDE, SKIP, REPEATS = map(identifier, MACRO_PARAMETERS)


class Macro(NamedTuple):
    parameters: dict[str, object]  # the default of each, or `...` if it is required
    query: Query


def build_views(spec: ModelSpec, tables: ModelTables) -> dict[str, Query]:
    """Return the query of each view by its suffix."""
    views = {
        "similarity": get_neighbor_table(spec.neighbors, tables).select_view(),
        "predictions": predictions.select_predictions_view(spec.scoring, tables),
    }
    if not spec.rules.store:
        scores = Scores(spec.scoring, tables, UserBatch.for_all_users(spec.interactions, tables))
        rules = Rules.from_config(spec.rules, tables)
        views["recommendations"] = ranking.select_recommendations(scores, rules, DEFAULT_N)
    return views


def format_lists(
    spec: ModelSpec,
    schema: SchemaInfo,
    lists: Query,
    columns: Sequence[str] | None = None,
    *,
    is_anonymous: bool = False,
    has_input_index: bool = False,
) -> Query:
    """Apply `ranking.join_item_catalog` to a model's lists."""
    return ranking.join_item_catalog(
        lists,
        schema,
        columns,
        has_item_contributor=spec.rules.because and spec.neighbors.by == "item",
        is_anonymous=is_anonymous,
        has_input_index=has_input_index,
    )


def build_macros(spec: ModelSpec, tables: ModelTables) -> dict[str, Macro]:
    """Return each macro by its suffix."""
    schema = tables.schema
    null = sa.null()
    recent = unnest_item_list(RECENT, schema, "recent_items")
    excluded = unnest_item_list(EXCLUDE, schema, "excluded")
    user = UserBatch.for_user(spec.interactions, tables, USER, recent).exclude_items(excluded)
    user_scores = Scores(spec.scoring, tables, user)
    basket = UserBatch.for_anonymous_user(spec.scoring, tables, ITEMS, STARS, recent).exclude_items(excluded)
    basket_scores = Scores(spec.scoring, tables, basket)

    skip_error = func.error("skip is the number of ranks to pass over. Give 0 or more.")
    page = Rules(skip=sa.case((SKIP >= 0, SKIP), else_=skip_error))
    only_items = Rules.from_allowlist(in_subquery(unnest_item_list(ITEMS, schema, "allowed"), "item_id"))
    only_allowed = Rules.from_allowlist(
        in_subquery(unnest_item_list(ALLOW, schema, "allowed"), "item_id"), is_unset=ALLOW.is_(None)
    )
    saved_rules = Rules.from_config(spec.rules, tables)

    def select_lists(scores: Scores, call_rules: Rules) -> Query:
        lists = ranking.select_recommendations(scores, saved_rules & call_rules, N)
        return format_lists(spec, schema, lists, is_anonymous=scores.batch.is_anonymous)

    # The rules of these two macros allow repeats, and their batches exclude the seen items unless REPEATS.
    among_scores = Scores(spec.scoring, tables, _exclude_seen_unless_repeats(user, tables))
    item = select_constant(parse_id_argument(ITEM, schema.get_id_type("item")), "item_id").cte("requested_item")
    all_users = _exclude_seen_unless_repeats(UserBatch.for_all_users(spec.interactions, tables), tables)
    with_repeats = page & Rules(repeats=True)
    audience = select_audiences(spec.scoring, tables, all_users, saved_rules & with_repeats, item, N)

    options = {"exclude": null, "skip": 0}
    similar_options = {"allow": null, **options} if spec.neighbors.by == "item" else {"skip": 0}
    similar = select_similar(spec, tables, page & only_allowed & Rules.from_exclusions(excluded), ID, N)
    return {
        "recommend": Macro({"user": ..., "n": DEFAULT_N, "recent": null, **options}, select_lists(user_scores, page)),
        "recommend_among": Macro(
            {"user": ..., "items": ..., "n": DEFAULT_N, "recent": null, **options, "repeats": spec.rules.repeats},
            select_lists(among_scores, with_repeats & only_items),
        ),
        "rerank": Macro({"user": ..., "items": ..., "recent": null}, _select_reranked_items(spec, tables, user.users)),
        "recommend_users": Macro(
            {"item": ..., "n": DEFAULT_N, "skip": 0, "repeats": spec.rules.repeats}, format_audiences(audience, schema)
        ),
        "recommend_for": Macro(
            {"items": ..., "n": DEFAULT_N, "ratings": null, "recent": null, "allow": null, **options},
            select_lists(basket_scores, page & only_allowed),
        ),
        "stored": Macro(
            {"user": ..., "n": DEFAULT_N}, format_lists(spec, schema, select_valid_list(spec, tables, USER, N))
        ),
        "predict": Macro({"user": ..., "item": ...}, predictions.select_prediction(spec.scoring, tables, USER, ITEM)),
        "similar": Macro(
            {"id": ..., "n": DEFAULT_N, **similar_options}, join_neighbor_catalog(similar, spec.neighbors.by, schema)
        ),
        "explain": Macro({"user": ..., "item": ...}, predictions.select_explanation(spec.scoring, tables, USER, ITEM)),
    }


def _exclude_seen_unless_repeats(batch: UserBatch, tables: ModelTables) -> UserBatch:
    seen = get_seen_items(batch.ratings, tables.global_stats)
    pairs = sa.select(*seen.c[PAIR_COLUMNS]).where(sa.cast(REPEATS, sa.Boolean).is_not(True))
    return replace(batch, excluded_pairs=(*batch.excluded_pairs, pairs))


def _select_reranked_items(spec: ModelSpec, tables: ModelTables, users: sa.FromClause) -> Query:
    """Return the body of cf_M_rerank. It calls cf_M_recommend_among, which keeps it short."""
    arguments = {"n": sa.literal(MAX_RERANKED_ITEMS), "recent": RECENT, "repeats": sa.true()}
    keywords: list[Expr] = [
        sa.literal_column(to_sql(Command("{} := {}", identifier(name), value))) for name, value in arguments.items()
    ]
    call = getattr(func, tables.get_name("recommend_among"))(USER, ITEMS, *keywords)
    rows = call.table_valued(*get_list_columns(spec.rules.because)).alias("among")
    # A list has NULL for a user whose id is no integer, where `users` has UNKNOWN_USER_ID.
    listed = sa.select(rows).cte("listed")
    lists = sa.select(users.c.user_id, *get_columns_except(listed, "user_id")).join_from(users, listed, sa.true())
    items = unnest_item_list(ITEMS, tables.schema, "reranked_items", keeps_text=True)
    requested = select_user_items(users, items)
    reranked = select_reranked(tables, requested, lists.subquery("user_list"))
    return format_lists(spec, tables.schema, drop_raw_item(reranked))


def _check_current_database() -> Expr:
    """Raise an error in a macro of an attached file, which would otherwise read the current database's tables."""
    marked = func.duckdb_tables().table_valued("database_name", "comment").alias("marked")
    database_name = func.min(marked.c.database_name)
    error = func.error(func.concat("This macro belongs to an attached file. Run USE ", database_name, " first."))
    is_current = func.bool_or(marked.c.database_name == func.current_database())
    query = sa.select(sa.case((is_current, sa.true()), else_=error)).where(marked.c.comment == INSTALLATION_MARKER)
    return query.scalar_subquery()


@lru_cache(maxsize=256)
def compile_definitions(spec: ModelSpec, tables: ModelTables) -> Mapping[str, str]:
    """Return the statements that create a model's views and macros, each by its object's suffix."""
    statements = {}
    for suffix, query in build_views(spec, tables).items():
        statements[suffix] = create_view(tables.get_name(suffix), query)
    for suffix, macro in build_macros(spec, tables).items():
        query = macro.query.where(_check_current_database())
        statements[suffix] = create_macro(tables.get_name(suffix), macro.parameters, query)
    marked_table = identifier(tables.get_name("overall"))
    statements["overall"] = Command("COMMENT ON TABLE {} IS {}", marked_table, INSTALLATION_MARKER)
    return {suffix: to_sql(statement) for suffix, statement in statements.items()}
