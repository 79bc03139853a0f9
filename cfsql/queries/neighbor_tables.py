"""The kinds of neighbour table. A new kind is one class here, which a similarity names as its `table_kind`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import sqlalchemy as sa

from cfsql.config.spec import ModelSpec, NeighborConfig, get_derived_spec
from cfsql.expressions import Query
from cfsql.queries.blending import get_component_weights, select_live_blend
from cfsql.queries.interactions import select_order_pairs
from cfsql.queries.similarity import add_overlap, select_live_similarities, select_self_neighbors
from cfsql.queries.visitors import compares_sessions, select_visitor_pairs
from cfsql.queries.weights import select_stored_weights
from cfsql.schema import ModelTables


class NeighborBuilder(Protocol):
    """The operations by which a kind fills an empty neighbour table, in DuckDB or in Spark."""

    def compare_interactions(self) -> None:
        """Compare the model's ids over its interactions."""

    def compare_rows(self, spec: ModelSpec, rows: Query) -> None:
        """Compare items as `spec` does, over other `rows` that have the columns of interactions."""

    def solve_ease(self) -> None:
        """Invert the regularized Gram matrix of the model's weights."""

    def insert_rows(self, rows: Query) -> None:
        """Store `rows`, which have the columns of a neighbour table."""


@dataclass(frozen=True)
class NeighborTable(ABC):
    config: NeighborConfig
    tables: ModelTables

    @abstractmethod
    def fill_table(self, builder: NeighborBuilder) -> None:
        """Store each id's base neighbours. Other components and cold-start items are added afterwards."""

    def select_view(self) -> Query:
        """Select `id, neighbor_id, similarity, overlap` for the view cf_M_similarity: by default, the stored rows."""
        return add_overlap(self.config, self.tables, self.tables.get_neighbors(self.config.by))

    def list_build_inputs(self) -> list[Query]:
        """Return the queries that determine the table besides `select_view`. A change to one causes a rebuild."""
        return []


class Cooccurrence(NeighborTable):
    """Ids are similar by the interactions that they share."""

    def fill_table(self, builder: NeighborBuilder) -> None:
        if compares_sessions(self.config, self.tables):
            builder.compare_rows(get_derived_spec(self.config), select_visitor_pairs(self.config, self.tables, "all"))
        else:
            builder.compare_interactions()

    def select_view(self) -> Query:
        if get_component_weights(self.config, self.tables.schema):
            return select_live_blend(self.config, self.tables)
        return select_live_similarities(self.config, self.tables)


class OrderCooccurrence(Cooccurrence):
    """Items are similar by the orders that they share."""

    def fill_table(self, builder: NeighborBuilder) -> None:
        builder.compare_rows(get_derived_spec(self.config), select_order_pairs(self.config, self.tables, "by_order"))


class Ease(NeighborTable):
    """The weights of a linear model that reconstructs each item from the others."""

    def fill_table(self, builder: NeighborBuilder) -> None:
        builder.solve_ease()

    def list_build_inputs(self) -> list[Query]:
        # The solver's parameters and the blend are in no view.
        solver_settings = sa.literal(repr((self.config.parameters, self.config.negatives)))
        queries = [select_stored_weights(self.config, self.tables), sa.select(solver_settings)]
        if get_component_weights(self.config, self.tables.schema):
            queries.append(select_live_blend(self.config, self.tables))
        return queries


class RepeatPurchase(NeighborTable):
    """Each item is its only neighbour, so a user's score for it is their purchase frequency."""

    def fill_table(self, builder: NeighborBuilder) -> None:
        builder.insert_rows(select_self_neighbors(self.tables))

    def list_build_inputs(self) -> list[Query]:
        return [select_self_neighbors(self.tables)]


class NoNeighbors(NeighborTable):
    """For `similarity=None`."""

    def fill_table(self, builder: NeighborBuilder) -> None:
        """Leave the table empty."""


NEIGHBOR_TABLES: dict[str, type[NeighborTable]] = {
    "cooccurrence": Cooccurrence,
    "orders": OrderCooccurrence,
    "ease": Ease,
    "repeat_purchase": RepeatPurchase,
    "none": NoNeighbors,
}


def get_neighbor_table(config: NeighborConfig, tables: ModelTables) -> NeighborTable:
    return NEIGHBOR_TABLES[config.table_kind](config, tables)
