"""A deployed model's functions: the queries of its macros, in which each table that they read is a CTE."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.sql.elements import ClauseElement

from cfsql.dialects.duckdb import Command, DuckType, identifier
from cfsql.dialects.postgresql import NOW_VARIABLE, to_microseconds, to_postgres
from cfsql.expressions import Expr, Query, select_labeled
from cfsql.ids import hash_user_id
from cfsql.queries import ranking
from cfsql.queries.coefficients import select_shortlist
from cfsql.queries.event_rows import select_event_rows, select_latest_ratings
from cfsql.queries.interactions import select_pairs, select_unrated_pairs
from cfsql.queries.macros import DEFAULT_N
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.similar_ids import NeighborRanker
from cfsql.queries.similarity import select_self_neighbors
from cfsql.queries.user_batch import SINGLE_USER_ID, UserBatch, get_basket_time, select_basket_pairs
from cfsql.schema import DISMISSED, EVENTS, RATINGS, ModelTables
from cfsql.targets.postgres.history import HISTORY_CTE, History
from cfsql.targets.postgres.objects import SchemaObject
from cfsql.targets.postgres.package import Package

FUNCTION_SUFFIXES = ("recommend", "recommend_for", "similar")
# The two parameters of each function: a user, a basket or an item, and n.
_ID_ARGUMENT: Expr = sa.literal_column("$1")
_N_ARGUMENT = func.greatest(sa.cast(sa.literal_column("$2"), sa.BigInteger), 0)
_USER_ROWS_CTE = "cf_lines"
_ESTIMATED_USER_ROWS = 200
# One plan serves every call, because planning takes several times as long as execution.
_FUNCTION_SETTINGS = {"plan_cache_mode": "force_generic_plan", "jit": "off", "max_parallel_workers_per_gather": "0"}


@dataclass(frozen=True, kw_only=True)
class Function:
    """A function of one parameter and `n`. `result_types` has the type of each column of its result."""

    name: str
    parameter_name: str
    parameter_type: str
    result_types: Mapping[str, str]
    query: Command

    def has_same_signature(self, installed: SchemaObject) -> bool:
        columns = ", ".join(f"{name} {sql_type}" for name, sql_type in self.result_types.items())
        has_same_parameters = (installed.arguments or "").endswith(f" {self.parameter_type}, n bigint")
        return has_same_parameters and installed.result == f"TABLE({columns})"

    def build_create_statement(self, search_path: list[str]) -> Command:
        signature = Command(
            "{}({} {}, n bigint DEFAULT {})",
            identifier(self.name),
            identifier(self.parameter_name),
            sa.literal_column(self.parameter_type),
            DEFAULT_N,
        )
        columns = [
            Command("{} {}", identifier(name), sa.literal_column(sql_type))
            for name, sql_type in self.result_types.items()
        ]
        settings = [Command("SET {} = {}", identifier(name), value) for name, value in _FUNCTION_SETTINGS.items()]
        attributes = Command(
            "LANGUAGE plpgsql STABLE SECURITY INVOKER ROWS {} SET search_path = {} {}",
            DEFAULT_N,
            # Names resolve independently of the caller's search_path, and no temporary table can shadow a table.
            Command.join_parts(", ", [*search_path, "pg_temp"]),
            Command.join_parts(" ", settings),
        )
        body = Command(
            "#variable_conflict use_column\nDECLARE {} bigint := {};\nBEGIN RETURN QUERY {}; END",
            identifier(NOW_VARIABLE),
            to_microseconds(func.statement_timestamp()),
            self.query,
        )
        return Command(
            "CREATE OR REPLACE FUNCTION {} RETURNS TABLE ({}) {} AS {}",
            signature,
            Command.join_parts(", ", columns),
            attributes,
            to_postgres(body),
        )


@dataclass(frozen=True)
class FunctionBuilder:
    """`remote_tables` has the PostgreSQL table for each suffix of the package's tables."""

    package: Package
    history: History
    remote_tables: Mapping[str, sa.Table]

    def build_functions(self) -> list[Function]:
        return [self._build_recommend(), self._build_recommend_for(), self._build_similar()]

    def _build_recommend(self) -> Function:
        history = self.history
        spec = self.package.spec
        has_events = history.has_events or spec.neighbors.reads_orders
        tables = replace(self.package.tables, events_name=EVENTS.name if has_events else None)
        id_types = {"item": self.package.id_types["item"]}
        if spec.interactions.events.counts_orders or history.has_event_types:
            id_types["order"] = self.package.id_types["order"]
        user_query = history.select_user_rows(_ID_ARGUMENT, id_types)
        user_rows = sa.table(_USER_ROWS_CTE, *map(sa.column, user_query.selected_columns.keys()))
        ctes: dict[str, ClauseElement] = {
            HISTORY_CTE: history.raw_sql,
            _USER_ROWS_CTE: _inflate_row_estimate(user_query),
            RATINGS.name: select_latest_ratings(user_rows),
            EVENTS.name: select_event_rows(user_rows).where(sa.literal(history.has_events)),
            DISMISSED.name: self._select_user_dismissals(),
        }
        batch = UserBatch.for_filtered_tables(self._select_user_pairs(tables), tables)
        scores = Scores(spec.scoring, tables, batch)
        return self._build_list_function("recommend", "user", history.get_sql_type("user"), scores, ctes)

    def _select_user_dismissals(self) -> Query:
        dismissed = self.remote_tables["dismissed"]
        user_id = self.history.to_stored_id(_ID_ARGUMENT, "user", self.package.id_types["user"])
        query = sa.select(SINGLE_USER_ID.label("user_id"), dismissed.c.item_id, dismissed.c.until)
        return query.where(dismissed.c.user_hash == hash_user_id(user_id))

    def _select_user_pairs(self, tables: ModelTables) -> Query:
        config = self.package.spec.interactions.events
        # If every row is a purchase, the planner folds the event type to a constant, unless a filter's CTE hides it.
        is_filtered = self.history.has_event_types
        if not (self.history.has_ratings or config.counts_orders):
            return select_unrated_pairs(config, EVENTS, "user", is_filtered=is_filtered)
        if is_filtered:
            return select_pairs(config, tables, "user", id_filter=lambda _: sa.true())
        return select_pairs(config, tables, "user")

    def _build_recommend_for(self) -> Function:
        tables = replace(self.package.tables, events_name=None, dismissed_name=None)
        known_item = self.remote_tables["items"].c.item_id
        config = self.package.spec.scoring
        elements = func.unnest(_ID_ARGUMENT).table_valued("id", with_ordinality="list_index").render_derived("elements")
        stored_id = self.history.to_stored_id(elements.c.id, "item", self.package.id_types["item"])
        time = get_basket_time(config, elements.c.list_index)
        basket = select_basket_pairs(config, SINGLE_USER_ID, known_item, sa.cast(sa.null(), sa.Double), time)
        basket = basket.join_from(elements, known_item.table, known_item == stored_id)
        scores = Scores(config, tables, UserBatch.for_filtered_tables(basket, tables))
        return self._build_list_function("recommend_for", "items", f"{self.history.get_sql_type('item')}[]", scores, {})

    def _build_list_function(
        self, suffix: str, parameter_name: str, parameter_type: str, scores: Scores, ctes: Mapping[str, ClauseElement]
    ) -> Function:
        spec = self.package.spec
        tables = scores.tables
        all_ctes = {**ctes, **self._build_model_ctes()}
        if spec.neighbors.similarity.counts_orders:
            all_ctes[tables.get_name("neighbors")] = select_self_neighbors(tables)
        rules = Rules.from_config(spec.rules, tables)
        shortlist = None
        # With a boost or a cap, any scored item may be needed.
        if spec.neighbors.stores_pairs and not (spec.rules.boost or spec.rules.max_per):
            shortlist = select_shortlist(scores, rules, self.remote_tables["neighbors"], _N_ARGUMENT)
        top_items = ranking.select_top_items(scores, rules, _N_ARGUMENT, shortlist)
        item_type = self.history.get_sql_type("item")
        result_types = {
            "rank": "bigint",
            "item_id": item_type,
            "score": "double precision",
            "source": "text",
            "because": item_type,
        }
        return Function(
            name=tables.get_name(suffix),
            parameter_name=parameter_name,
            parameter_type=parameter_type,
            result_types=result_types,
            query=_build_query(all_ctes, ranking.add_top_contributor(scores, rules, top_items), result_types),
        )

    def _build_similar(self) -> Function:
        tables = self.package.tables
        item_id = self.history.to_stored_id(_ID_ARGUMENT, "item", self.package.id_types["item"])
        stored = tables.get_neighbors("item")
        pairs = sa.select(stored).where(stored.c.item_id == item_id)
        ranker = NeighborRanker.for_spec(self.package.spec, tables)
        neighbors = ranker.rank_neighbors(pairs, _N_ARGUMENT, lambda column: column == item_id)
        if "source" not in neighbors.selected_columns:
            neighbors = neighbors.add_columns(ranking.get_source_label(neighbors.selected_columns.similarity))
        item_type = self.history.get_sql_type("item")
        result_types = {"rank": "bigint", "neighbor_id": item_type, "similarity": "double precision", "source": "text"}
        return Function(
            name=tables.get_name("similar"),
            parameter_name="item",
            parameter_type=item_type,
            result_types=result_types,
            query=_build_query(self._build_model_ctes(), neighbors, result_types),
        )

    def _build_model_ctes(self) -> dict[str, Query]:
        """Return a query for each model table that the macros read, under that table's name in DuckDB."""
        items = self.remote_tables["items"]
        global_stats = {name: sa.cast(value, sa.Double) for name, value in self.package.global_stats.items()}
        queries = {
            "overall": select_labeled(global_stats),
            "items": sa.select(items).where(items.c.popularity.is_not(None)),
            "offered": sa.select(self.remote_tables["offered"]),
            "neighbors": sa.select(self.remote_tables["neighbors"]),
        }
        if self.package.tables.has_item_values:
            queries["values"] = sa.select(self.remote_tables["values"])
        return {self.package.tables.get_name(suffix): query for suffix, query in queries.items()}


def _inflate_row_estimate(rows: Query) -> sa.SelectBase:
    """Return `rows` with an empty relation appended, which the planner estimates at _ESTIMATED_USER_ROWS.

    If most users have few rows, it would otherwise choose nested loops, which are quadratic for a user with many.
    """
    empty_series = func.generate_series(1, sa.select(sa.literal(0)).scalar_subquery()).table_valued()
    nulls = [sa.null() for _ in rows.selected_columns]
    return sa.union_all(rows, sa.select(*nulls).select_from(empty_series).limit(_ESTIMATED_USER_ROWS))


def _build_query(ctes: Mapping[str, ClauseElement], result: Query, result_types: Mapping[str, str]) -> Command:
    """Return `result` over `ctes`. The CTEs of `result` stay in its subquery, where they cannot shadow a user's table.

    A column that `result` lacks is NULL, because a signature that varied with settings would break the user's views.
    """
    definitions = []
    for name, query in ctes.items():
        hint: Expr = sa.literal_column("MATERIALIZED" if name == _USER_ROWS_CTE else "NOT MATERIALIZED")
        definitions.append(Command("{} AS {} ({}\n)", identifier(name), hint, query))
    columns = []
    for name, sql_type in result_types.items():
        value = identifier(name) if name in result.selected_columns else sa.null()
        columns.append(sa.cast(value, DuckType(sql_type)))
    return Command(
        "WITH {} SELECT {} FROM ({}) AS result ORDER BY result.rank",
        Command.join_parts(", ", definitions),
        Command.join_parts(", ", columns),
        result,
    )
