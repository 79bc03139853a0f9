"""The catalogue's columns for a list, fetched once for each item instead of once for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr, Query, select_id_indices, select_labeled
from cfsql.ids import to_text
from cfsql.queries import ranking
from cfsql.queries.macros import format_lists
from cfsql.queries.ranking import INPUT_INDEX
from cfsql.schema import CATALOG, SchemaInfo
from cfsql.storage.connection import Connection
from cfsql.training.context import BuildContext

if TYPE_CHECKING:
    import pandas as pd

# If a result's catalogue text would take this fraction of memory_limit, its rows share each item's text.
MAX_COPIED_TEXT_SHARE = 1 / 16


def measure_catalog(connection: Connection, columns: Sequence[str] | None = None) -> tuple[int, int]:
    """Return the number of items, and the approximate bytes of their `columns` (None for all)."""
    names = connection.get_column_types(CATALOG) if columns is None else columns
    sizes = [func.sum(func.strlen(to_text(sa.column(name)))) for name in names]
    item_count, *byte_counts = connection.fetch_one(sa.select(func.count(), *sizes).select_from(CATALOG))
    return item_count, sum(byte_count or 0 for byte_count in byte_counts)


class ItemDetails(NamedTuple):
    """The `ids` in sorted order, and for each, its catalogue `columns` by their names in a list, and its `title`."""

    ids: pd.Series[Any]
    columns: dict[str, pd.Series[Any]]
    title: tuple[str, pd.Series[Any]] | None  # with the name that it has as the title of `because`


def fetch_item_details(
    connection: Connection, schema: SchemaInfo, item: Expr, columns: Sequence[str] | None, *, because: bool
) -> ItemDetails:
    """Fetch the catalogue's `columns` for each id in the column `item`, with the names that they have in a list."""
    # DuckDB renames a catalogue column that has a list column's name, so the query has those columns too.
    list_columns: dict[str, Expr] = dict(ranking.select_no_recommendations("item", schema, because).selected_columns)
    list_columns["item_id"] = item
    if because:
        list_columns["because"] = item
    rows = select_labeled({**list_columns, INPUT_INDEX: item})
    query = ranking.join_item_catalog(rows, schema, columns, has_item_contributor=because, has_input_index=True)
    frame = connection.fetch_frame(query)
    details = {str(name): values for name, values in frame.drop(columns=list(list_columns)).items()}
    title = details.popitem() if "because_title" in query.selected_columns else None
    return ItemDetails(frame["item_id"], details, title)


def fetch_with_catalog(
    context: BuildContext, lists: Query, columns: Sequence[str] | None, *, has_input_index: bool
) -> pd.DataFrame:
    """Fetch `lists` with the catalogue's `columns`, without copying a long text for every user who gets its item."""
    connection = context.connection
    spec = context.spec
    schema = context.tables.schema
    rows = lists.subquery("all_lists")
    item_count, byte_count = measure_catalog(connection, columns)
    if connection.count_rows(rows) * byte_count <= item_count * MAX_COPIED_TEXT_SHARE * connection.memory.get_limit():
        return connection.fetch_frame(format_lists(spec, schema, lists, columns, has_input_index=has_input_index))

    frame = connection.fetch_frame(format_lists(spec, schema, lists, (), has_input_index=has_input_index))
    has_item_contributor = spec.rules.because and spec.neighbors.by == "item"
    item_columns = [rows.c.item_id, rows.c.because] if has_item_contributor else [rows.c.item_id]
    items = select_id_indices("item_id", *item_columns).subquery("list_items")
    details = fetch_item_details(connection, schema, items.c.item_id, columns, because=spec.rules.because)
    for name, values in details.columns.items():
        frame[name] = _take_shared(values, details.ids, frame["item_id"], keeps_dtype=False)
    if has_item_contributor and details.title is not None:
        name, titles = details.title
        frame[name] = _take_shared(titles, details.ids, frame["because"], keeps_dtype=True)
    return frame


def _take_shared(
    values: pd.Series[Any], ids: pd.Series[Any], requested_ids: pd.Series[Any], *, keeps_dtype: bool
) -> pd.Series[Any]:
    """Return the value of each of `requested_ids`, as references to the same Python objects."""
    import pandas as pd

    if isinstance(values.dtype, pd.StringDtype):  # Arrow's strings would be copied
        values = values.astype(pd.StringDtype("python", values.dtype.na_value))
    indices = pd.Index(ids).get_indexer(pd.Index(requested_ids))
    return pd.Series(values.array.take(indices, allow_fill=True), dtype=values.dtype if keeps_dtype else None)
