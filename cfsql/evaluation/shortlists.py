"""Each test user's likeliest items, with every component's contributions to them, read within the memory limit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from scipy import sparse
from sqlalchemy import func

from cfsql.expressions import Expr
from cfsql.sparse.matrix import Array
from cfsql.storage.connection import Connection
from cfsql.training.id_index import IdIndex, IndexedColumn, read_positions, to_arrow

# The memory of one neighbour, while it is read and as a matrix cell.
BYTES_PER_NEIGHBOR = 30


def read_csr_matrix(
    connection: Connection, source: sa.FromClause, row: IndexedColumn, column: IndexedColumn, value: Expr
) -> sparse.csr_array:
    """Return the matrix that has `value` for each row of `source`."""
    row_index, _ = row
    column_index, _ = column
    rows, columns, values = read_positions(connection, source, [row, column], [value])
    # SciPy would widen unsigned indices to 64 bits.
    cells = (rows.view(np.int32), columns.view(np.int32))
    return sparse.csr_array((values, cells), shape=(len(row_index), len(column_index)))


def get_row(matrix: sparse.csr_array, row: int) -> tuple[Array, Array]:
    """Return one row's column indices and values."""
    cells = slice(matrix.indptr[row], matrix.indptr[row + 1])
    return matrix.indices[cells], matrix.data[cells]


class _UserEdges(NamedTuple):
    """The neighbours of all items in one user's history, with one array element per neighbour."""

    user: int
    items: Array  # the neighbour's position
    similarities: Array
    history_cells: Array  # the index of the history item's cell in `histories`


@dataclass(kw_only=True)
class ContributionReader:
    """Multiplies users' histories by one component's neighbours, a user at a time, as the product is nearly dense.

    `histories` has a matrix of users by items for each decay exponent. All have the same cells.
    """

    connection: Connection
    item_index: IdIndex
    neighbors: sa.FromClause
    histories: Sequence[sparse.csr_array]
    max_neighbor_count: int
    # All of `neighbors`, if there is memory to cache them between the two passes.
    cached_neighbors: sparse.csr_array | None = None

    def read_neighbors(self, item_positions: Array | None = None) -> sparse.csr_array:
        """Return the item-by-item similarities, with the rows at `item_positions` or with all rows."""
        if item_positions is None:
            return self._read_similarities(self.neighbors)
        items = self.item_index.table
        with self.connection.register_arrow(pa.table({"position": to_arrow(item_positions)})) as positions:
            item_ids = sa.select(items.c.item_id).where(items.c.position.in_(sa.select(positions.c.position)))
            rows = sa.select(self.neighbors).where(self.neighbors.c.item_id.in_(item_ids))
            return self._read_similarities(rows.subquery())

    def _read_similarities(self, rows: sa.FromClause) -> sparse.csr_array:
        index = self.item_index
        return read_csr_matrix(
            self.connection, rows, (index, rows.c.item_id), (index, rows.c.neighbor_id), rows.c.similarity
        )

    def _split_users(self, users: Sequence[int]) -> Iterator[tuple[Sequence[int], Array | None]]:
        """Yield blocks of users whose items have about `max_neighbor_count` neighbours, with those items' positions."""
        if self.cached_neighbors is not None or self.connection.count_rows(self.neighbors) <= self.max_neighbor_count:
            yield users, None
            return
        items = self.item_index.table
        query = (
            sa.select(func.count(self.neighbors.c.item_id).label("list_length"))
            .outerjoin_from(items, self.neighbors, self.neighbors.c.item_id == items.c.item_id)
            .group_by(items.c.position)
            .order_by(items.c.position)
        )
        list_lengths = self.connection.fetch_arrays(query)["list_length"]
        is_selected = np.zeros(len(list_lengths), bool)
        start = 0
        neighbor_count = 0
        for end, user in enumerate(users, 1):
            history_items, _ = get_row(self.histories[0], user)
            neighbor_count += list_lengths[history_items[~is_selected[history_items]]].sum()
            is_selected[history_items] = True
            if neighbor_count >= self.max_neighbor_count or end == len(users):
                yield users[start:end], np.flatnonzero(is_selected)
                is_selected[:] = False
                start = end
                neighbor_count = 0

    def _read_edges(self, users: Sequence[int]) -> Iterator[_UserEdges]:
        history = self.histories[0]
        for block, item_positions in self._split_users(users):
            neighbors = self.cached_neighbors
            if neighbors is None:
                neighbors = self.read_neighbors(item_positions)
            for user in block:
                history_cells = np.arange(history.indptr[user], history.indptr[user + 1])
                history_items = history.indices[history_cells]
                lengths = neighbors.indptr[history_items + 1] - neighbors.indptr[history_items]
                offsets = neighbors.indptr[history_items] - (np.cumsum(lengths) - lengths)
                cells = np.arange(lengths.sum()) + np.repeat(offsets, lengths)
                yield _UserEdges(
                    user=user,
                    items=neighbors.indices[cells],
                    similarities=neighbors.data[cells],
                    history_cells=np.repeat(history_cells, lengths),
                )
            del neighbors  # before the next block is read

    def find_candidates(self, seen: sparse.csr_array, popularity: Array, count: int) -> list[Array]:
        """Return each user's `count` unseen items with the highest product of summed contributions and `popularity`."""
        history = self.histories[len(self.histories) // 2]
        sums = np.zeros(len(popularity))
        last_index = np.zeros(len(popularity), np.int64)
        candidates = []
        for user, items, similarities, history_cells in self._read_edges(range(seen.shape[0])):
            np.add.at(sums, items, similarities * history.data[history_cells])
            seen_items, _ = get_row(seen, user)
            sums[seen_items] = 0
            indices = np.arange(len(items))
            last_index[items] = indices
            distinct_items = items[last_index[items] == indices]
            scores = np.round(sums[distinct_items] * popularity[distinct_items], 9)
            sums[distinct_items] = 0
            threshold = 0
            if len(scores) > count:
                threshold = np.partition(scores, -count)[-count]
            candidates.append(distinct_items[scores > threshold])
        return candidates

    def sum_contributions(self, shortlists: dict[int, Array]) -> Array:
        """Return a row for each decay exponent, with a column for each item of each user's shortlist."""
        shortlist_index = np.full(len(self.item_index), -1)
        sums_by_user = []
        for user, items, similarities, history_cells in self._read_edges(list(shortlists)):
            shortlist = shortlists[user]
            shortlist_index[shortlist] = np.arange(len(shortlist))
            edges = np.flatnonzero(shortlist_index[items] >= 0)
            columns = shortlist_index[items[edges]]
            shortlist_index[shortlist] = -1
            sums = []
            for history in self.histories:
                contributions = similarities[edges] * history.data[history_cells[edges]]
                sums.append(np.bincount(columns, contributions, len(shortlist)))
            sums_by_user.append(np.array(sums, float))
        return np.concatenate(sums_by_user, axis=1)


def make_contribution_readers(
    connection: Connection,
    item_index: IdIndex,
    component_tables: Sequence[sa.FromClause],
    histories: Sequence[sparse.csr_array],
    max_bytes: int,
) -> list[ContributionReader]:
    """Return a reader for each of `component_tables`. Together they use at most `max_bytes` for neighbours."""
    max_neighbor_count = max_bytes // BYTES_PER_NEIGHBOR
    readers = [
        ContributionReader(
            connection=connection,
            item_index=item_index,
            neighbors=table,
            histories=histories,
            max_neighbor_count=max_neighbor_count,
        )
        for table in component_tables
    ]
    if sum(map(connection.count_rows, component_tables)) <= max_neighbor_count:
        for reader in readers:
            reader.cached_neighbors = reader.read_neighbors()
    return readers
