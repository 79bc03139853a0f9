"""`Package`: a model's tables, with its saved rules applied, copied out of the store for PostgreSQL."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import ModelSpec, get_fallback_spec
from cfsql.dialects.duckdb import copy_to_parquet
from cfsql.errors import ConfigError
from cfsql.expressions import ONE, Expr, Query, order_by_names, select_labeled
from cfsql.ids import IdType, hash_user_id
from cfsql.queries.candidates import get_candidate_items
from cfsql.queries.coefficients import select_weighted_edges
from cfsql.queries.dismissals import select_active_dismissals
from cfsql.queries.item_values import select_numbered_values
from cfsql.queries.rules import Rules
from cfsql.queries.user_batch import select_known_items
from cfsql.schema import DISMISSED, EVENTS, ModelTables
from cfsql.serving.calls import diagnose_model_errors
from cfsql.storage import metadata
from cfsql.storage.connection import Connection
from cfsql.training import engine_selection, stages
from cfsql.training.context import BuildContext, open_temp_context

# The columns by which each table of a package is sorted, by the table's suffix.
_SORT_COLUMNS = {
    "neighbors": ("item_id", "neighbor_id"),
    "items": ("item_id",),
    "offered": ("item_id",),
    "dismissed": ("user_hash", "item_id"),
    "values": ("item_id",),
}
# The tables of every package. Only `match_on` and `exclude_seen_by` need the table of values.
TABLE_SUFFIXES = ("neighbors", "items", "offered", "dismissed")
MAX_MODEL_NAME_LENGTH = 40  # PostgreSQL's 63 bytes, less the prefix and the suffixes


@dataclass(frozen=True, kw_only=True)
class Package:
    """`files` and `index_columns` have a Parquet file and the columns to index for the suffix of each table."""

    model_name: str
    spec: ModelSpec
    tables: ModelTables
    global_stats: dict[str, float | None]
    id_types: dict[str, IdType]  # for "user", "item" and "order"
    scale: tuple[float, float] | None
    files: dict[str, Path]
    index_columns: dict[str, list[str]]
    has_dismissals: bool


def build_package(connection: Connection, model_name: str, directory: Path) -> Package:
    """Write the tables of the model, as it was last built, to `directory`."""
    with diagnose_model_errors(connection, model_name), connection.transaction(writes=False):
        context = BuildContext.for_built_model(connection, model_name)
        _check_deployable(context, model_name)
        rules = context.saved_rules
        candidates = _select_candidates(context)
        files: dict[str, Path] = {}

        def write_table(suffix: str, query: Query) -> int:
            files[suffix] = directory / f"{suffix}.parquet"
            sorted_query = order_by_names(query, *_SORT_COLUMNS[suffix])
            return int(connection.fetch_scalar(copy_to_parquet(sorted_query, files[suffix])))

        with _open_neighbors(context) as neighbors:
            write_table("neighbors", neighbors)
        write_table("items", _select_items(context))
        write_table("offered", candidates)
        has_dismissals = write_table("dismissed", _select_dismissals(context.tables)) > 0
        schema = replace(context.tables.schema, sessions=False)  # a function reads one user's rows, not a session's
        tables = replace(context.tables, schema=schema, dismissed_name=DISMISSED.name if has_dismissals else None)
        if rules.filters or rules.reorders:
            tables = replace(tables, candidate_columns=tuple(candidates.selected_columns.keys()))
        if compared_columns := {*rules.exclude_seen_by, *rules.match_on}:
            write_table("values", _select_item_values(context.tables, sorted(compared_columns)))
            tables = replace(tables, has_item_values=True)
        return Package(
            model_name=model_name,
            spec=context.spec,
            tables=tables,
            global_stats=_read_global_stats(context),
            id_types=_read_id_types(context),
            scale=metadata.get_scale(connection),
            files=files,
            index_columns=_get_index_columns(rules),
            has_dismissals=has_dismissals,
        )


def _check_deployable(context: BuildContext, model_name: str) -> None:
    scoring = context.spec.scoring
    if not (scoring.by == "item" and scoring.is_sparse_product):
        raise ConfigError(
            f"The model {model_name!r} cannot run in PostgreSQL, as it is not a plain sum over a user's items. "
            "Deploy one with by='item', aggregate='sum' and no k, min_k or normalize, such as top, also_bought, "
            "trending, together, again or next; or export this one's lists."
        )
    if len(model_name) > MAX_MODEL_NAME_LENGTH:
        raise ConfigError(
            f"The model name {model_name!r} is too long for PostgreSQL. "
            f"Define the model under a name of up to {MAX_MODEL_NAME_LENGTH} characters."
        )
    rules = context.saved_rules
    if rules.filters and not context.connection.has_rows(get_candidate_items(scoring, context.tables, rules)):
        raise ConfigError(
            f"No item passes the filters of {model_name!r}, so every list would be empty. "
            "Check them, and that the catalogue has the same ids as the ratings."
        )


def _read_global_stats(context: BuildContext) -> dict[str, float | None]:
    """Return the columns that a function reads. One that is not stored, such as `strongest` without events, is 1."""
    table = context.tables.global_stats
    stored_names = context.connection.get_column_types(table)
    names = ["low", "high", "strongest"]
    if context.spec.scoring.due:
        names.append("latest_time")
    columns = [sa.column(name) if name in stored_names else ONE for name in names]
    values = context.connection.fetch_one(sa.select(*columns).select_from(table))
    return dict(zip(names, values, strict=True))


def _read_id_types(context: BuildContext) -> dict[str, IdType]:
    tables = context.tables
    has_text_orders = tables.events is not None and context.connection.get_column_types(EVENTS)["order_id"] == "VARCHAR"
    return {
        "user": tables.schema.get_id_type("user"),
        "item": tables.schema.get_id_type("item"),
        "order": "text" if has_text_orders else "integers",
    }


def _get_index_columns(rules: Rules) -> dict[str, list[str]]:
    return {
        "neighbors": ["item_id", "neighbor_id"] if rules.includes_cold_start else ["item_id"],
        "items": ["item_id", "popularity"],
        "offered": ["item_id", "depth" if rules.caps else "popularity"],
        "dismissed": ["user_hash"],
        "values": ["item_id", "value"],
    }


@contextmanager
def _open_neighbors(context: BuildContext) -> Iterator[Query]:
    """Yield the neighbour rows. For a model that stores no pairs, compute those that `similar_items` computes live."""
    if context.spec.neighbors.stores_pairs:
        yield select_weighted_edges(context.make_scores(), context.saved_rules)
        return
    connection = context.connection
    tables = context.tables
    fallback_spec = get_fallback_spec(context.spec.model)
    with (
        open_temp_context(connection, fallback_spec, tables.ratings, tables.events, tables.schema) as temp_context,
        temp_context.aggregate_pairs() as fallback,
    ):
        stages.build_statistics(fallback, metadata.get_scale(connection))
        stages.build_base_neighbors(fallback, engine_selection.choose_local_engine(fallback, "auto"))
        queries = [sa.select(fallback.tables.get_neighbors("item"))]
        if context.spec.neighbors.matches_cold_start:
            queries.append(sa.select(tables.get_neighbors("item")))
        yield sa.select(sa.union_all(*queries).subquery())


def _select_items(context: BuildContext) -> Query:
    """Select `item_id, popularity` of each item that counts in a basket. A cold-start item has no `popularity`."""
    known_items = select_known_items(context.spec.neighbors, context.tables).subquery()
    item_id = known_items.c.item_id
    score_columns = context.spec.popularity.score_columns
    statistics = context.tables.get_statistics("item", *score_columns)
    columns: list[Expr] = [item_id, statistics.c.popularity]
    if score_columns:
        columns += statistics.c[(*score_columns, "n_ratings")]
    query = sa.select(*columns).distinct().where(item_id.is_not(None))
    return query.outerjoin_from(known_items, statistics, statistics.c.item_id == item_id)


def _select_candidates(context: BuildContext) -> Query:
    """Select the candidate items, or no rows if the model has no rules. `where` and `boost` run only in DuckDB."""
    rules = context.saved_rules
    items = get_candidate_items(context.spec.scoring, context.tables, rules)
    if not (rules.filters or rules.reorders):
        return sa.select(items.c.item_id, items.c.popularity).where(sa.false())
    columns: dict[str, Expr] = dict(items.c.items())
    # A single-valued group becomes an integer, whatever its type in DuckDB.
    for name in rules.groups.keys() - rules.list_groups:
        group = items.c[name]
        columns[name] = sa.case((group.is_not(None), func.dense_rank().over(order_by=group)))
    return select_labeled(columns)


def _select_item_values(tables: ModelTables, columns: list[str]) -> Query:
    """Select the columns of `ModelTables.item_values`."""
    queries = [
        select_numbered_values(tables, column).add_columns(sa.literal(column).label("column_name"))
        for column in columns
    ]
    return sa.select(sa.union_all(*queries).subquery())


def _select_dismissals(tables: ModelTables) -> Query:
    """Select `user_hash, item_id, until`. The hash keeps user ids out of the server's logs, statistics and backups."""
    rows: sa.FromClause = DISMISSED
    if not tables.schema.dismissals:
        rows = select_labeled(dict.fromkeys(DISMISSED.c.keys(), sa.null())).limit(0).subquery()
    return select_active_dismissals(rows).with_only_columns(
        hash_user_id(rows.c.user_id).label("user_hash"),
        sa.cast(rows.c.item_id, tables.schema.get_sql_type("item")).label("item_id"),
        func.epoch_us(sa.cast(rows.c.until, sa.DateTime)).label("until"),
    )
