"""The kernel engine: SQL computes the operands of each sparse product, and finishes its result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.similarities import SUMS
from cfsql.config.spec import NeighborConfig
from cfsql.expressions import MIN_NONZERO, Query, inline_cte
from cfsql.ids import AXES, Axis
from cfsql.queries.blending import get_component_weights
from cfsql.queries.similarity import (
    finish_product,
    ignores_overlap,
    raise_weight,
    select_similarities,
    select_top_neighbors,
    select_usable_pairs,
)
from cfsql.queries.weights import has_unit_weights, select_factors
from cfsql.sparse import kernel
from cfsql.sparse.matrix import ALL_ONES, Array, Coordinates, Matrix, SparseBlock, make_identity, stack_blocks
from cfsql.sparse.product import PARTS_PER_THREAD, TINY, Product, build_matrices
from cfsql.training.context import BuildContext
from cfsql.training.id_index import IdIndex, read_positions, to_pair_table
from cfsql.training.kernel_scorer import KernelScorer
from cfsql.training.sql_engine import SqlEngine

# The cells that go to SQL at a time: final ones, and pair sums, which are wider and may need a sort.
BLOCK_CELLS = 8_000_000
BLOCK_SUMS = 400_000


class KernelEngine:
    """`reserved_bytes` is taken out of DuckDB's memory limit while the matrices exist."""

    name = "kernel"

    def __init__(self, reserved_bytes: int) -> None:
        self._reserved_bytes = reserved_bytes
        self._context: BuildContext | None = None
        self._indices: dict[Axis, IdIndex] = {}
        # The user-item matrix and the neighbour table, if `build_neighbors` had them as they are stored.
        self._seen_items: Matrix | None = None
        self._neighbors: Matrix | None = None

    @contextmanager
    def _reserve_memory(self, context: BuildContext) -> Iterator[None]:
        with context.connection.memory.reserve_bytes(self._reserved_bytes):
            if context is not self._context:
                self._context = context
                for axis in AXES:
                    self._indices[axis] = IdIndex.from_statistics(context.connection, context.tables, axis)
            yield

    def _read_operands(self, context: BuildContext, sum_names: Sequence[str]) -> list[tuple[Matrix, Matrix]]:
        """Return the two matrices whose product is each of the SUMS in `sum_names`."""
        config = context.spec.neighbors
        exponent_pairs = [SUMS[name] for name in sum_names]
        if has_unit_weights(config, context.tables):
            exponent_pairs = [(0, 0) for _ in sum_names]
        exponents = sorted({exponent for pair in exponent_pairs for exponent in pair})
        nonzero_exponents = [exponent for exponent in exponents if exponent]
        x_index = self._indices[config.by]
        y_index = self._indices[config.other_axis]
        weights = inline_cte(context.select_weights(), "weights")
        keys = [(x_index, weights.c.x), (y_index, weights.c.y)]
        columns = [raise_weight(weights.c.w, exponent) for exponent in nonzero_exponents]
        x, y, *arrays = read_positions(context.connection, weights, keys, columns)
        powers = {0: ALL_ONES} | dict(zip(nonzero_exponents, arrays, strict=True))
        coordinates = [Coordinates(x, y, powers[exponent], len(x_index)) for exponent in exponents]
        coordinates += [Coordinates(y, x, powers[exponent], len(y_index)) for exponent in exponents]
        matrices = build_matrices(coordinates, context.connection.get_thread_count())
        left = dict(zip(exponents, matrices[: len(exponents)], strict=True))
        right = dict(zip(exponents, matrices[len(exponents) :], strict=True))
        if _compares_every_pair(config) and not context.tables.has_history:
            indptr, items, _ = (left if config.by == "user" else right)[exponents[0]]
            self._seen_items = (indptr, items, ALL_ONES)
        return [(left[p], right[q]) for p, q in exponent_pairs]

    def _compute_pairs(
        self, context: BuildContext, product: Product, names: Sequence[str], block_cells: int
    ) -> Iterator[tuple[sa.FromClause, SparseBlock]]:
        """Yield each block of `product`, as a relation of `x, z` and `names` and as arrays."""
        index = self._indices[context.spec.neighbors.by]
        rows = np.arange(len(index), dtype=np.uint32)
        for block, done in product.compute_blocks(rows, context.connection.get_thread_count(), block_cells):
            with context.connection.register_arrow(to_pair_table(block, index, index, names)) as pairs:
                yield pairs, block
            context.progress("neighbors", done)

    def fill_gram_matrix(self, context: BuildContext, matrix: Array) -> None:
        """Add the sum_xz of each pair of items to the dense `matrix`."""
        threads = context.connection.get_thread_count()
        with self._reserve_memory(context), ThreadPoolExecutor(threads) as pool:
            ((left, right),) = self._read_operands(context, ["sum_xz"])
            parts = np.array_split(np.arange(len(matrix), dtype=np.uint32), PARTS_PER_THREAD * threads)
            list(pool.map(lambda rows: kernel.add_rows(left, right, rows, matrix), parts))

    def build_neighbors(self, context: BuildContext) -> None:
        config = context.spec.neighbors
        factors = select_factors(config, inline_cte(context.select_weights(), "weights"))
        with self._reserve_memory(context):
            if ignores_overlap(config):
                self._build_from_top_cells(context, inline_cte(factors, "factors"))
            else:
                self._build_from_pair_sums(context, factors)

    def _build_from_pair_sums(self, context: BuildContext, factors_query: Query) -> None:
        """Pass every pair's sums to SQL, which applies the formula and selects the top `keep`."""
        config = context.spec.neighbors
        size = len(self._indices[config.by])
        with context.connection.create_temp_table(factors_query) as factors:
            (left, right), *extra_products = self._read_operands(context, config.similarity.sums)
            product = Product(a=left, b=right, mask=make_identity(size), width=size, extra_products=extra_products)
            for sums, _ in self._compute_pairs(context, product, config.similarity.sums, BLOCK_SUMS):
                pairs = select_similarities(config, sums, factors.alias(), factors.alias(), context.tables.quantiles)
                neighbors = select_top_neighbors(config, pairs)
                if config.keep is None:
                    context.insert_rows("neighbors", neighbors)
                else:
                    context.insert_neighbors(neighbors)

    def _build_from_top_cells(self, context: BuildContext, factors: sa.FromClause) -> None:
        """Scale the product and select the top `keep` in the kernel."""
        config = context.spec.neighbors
        index = self._indices[config.by]
        columns = [func.coalesce(factors.c.as_x, 0), func.coalesce(factors.c.as_z, 0)]
        positions, x_factors, z_factors = read_positions(context.connection, factors, [(index, factors.c.x)], columns)
        row_scale = np.zeros(len(index))
        column_scale = np.zeros(len(index))
        row_scale[positions] = x_factors
        column_scale[positions] = z_factors
        ((left, right),) = self._read_operands(context, ["sum_xz"])
        is_final = config.parameters.power == 1
        product = Product(
            a=left,
            b=right,
            mask=make_identity(len(index)),
            width=len(index),
            keep=config.keep,
            row_scale=row_scale,
            column_scale=column_scale,
            floor=-np.inf if config.negatives == "signed" else TINY,
            min_magnitude=MIN_NONZERO if is_final else TINY,
            by_magnitude=config.negatives == "strongest",
        )
        is_blended = bool(get_component_weights(config, context.tables.schema))
        is_reused = is_final and not is_blended and context.spec.rules.store and context.spec.scoring.is_plain_sum
        blocks = []
        for pairs, block in self._compute_pairs(context, product, ["scaled_sum"], BLOCK_CELLS):
            similarity = finish_product(config, pairs.c.scaled_sum)
            context.insert_rows("neighbors", select_usable_pairs(config, pairs.c.x, pairs.c.z, similarity))
            if is_reused:
                blocks.append(block)
        self._neighbors = stack_blocks(blocks) if blocks else None

    def build_recommendations(self, context: BuildContext, n: int, users: sa.FromClause | None) -> None:
        if not context.spec.scoring.is_sparse_product:
            SqlEngine().build_recommendations(context, n, users)
            return
        with self._reserve_memory(context):
            scorer = KernelScorer(
                context=context,
                indices=self._indices,
                make_batch=context.make_batch,
                rules=context.saved_rules,
                n=n,
                seen_items=self._seen_items,
                neighbors=self._neighbors,
            )
            for lists in scorer.select_lists(users):
                context.insert_rows("recommendations", lists)


def _compares_every_pair(config: NeighborConfig) -> bool:
    is_filtered = config.interactions.needs_ratings or config.interactions.likes_only
    return not (is_filtered or config.skip_bulk_users or config.max_interactions)
