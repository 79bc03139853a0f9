"""Load the catalogue, cf_items, which has an id and any other columns."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack
from typing import Any, Unpack

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.ids import to_text
from cfsql.ingest.catalog_merge import merge_items
from cfsql.ingest.checking import require_rows
from cfsql.ingest.item_staging import stage_items
from cfsql.ingest.options import ItemOptions, LoadOptions
from cfsql.ingest.report import LoadReport
from cfsql.schema import CATALOG, RATINGS
from cfsql.storage import metadata
from cfsql.storage.connection import Connection

# The setting with the name of the ratings' item column, which a catalogue is likely to share.
ITEM_NAME = "item_column"
# The setting with the name of each column of the ratings by role, if they had a header.
RATING_COLUMNS = "rating_columns"


def load_items(connection: Connection, source: Any, **options: Unpack[ItemOptions]) -> LoadReport:
    """Add or update catalogue rows by id in one transaction. Columns that `source` lacks keep their values."""
    load_options = LoadOptions.parse("items", options)
    with ExitStack() as stack:
        staged = stage_items(
            connection,
            stack,
            source,
            load_options,
            item_name=metadata.get_setting(connection, ITEM_NAME) or "",
            rating_columns=metadata.get_setting(connection, RATING_COLUMNS) or {},
            is_store=True,
        )
        require_rows(staged.report, staged.count)
        with connection.transaction():
            result = merge_items(connection, staged.rows)
    report = dataclasses.replace(
        staged.report,
        added=result.added,
        updated=result.updated,
        unchanged=staged.count - result.added - result.updated,
        notes=staged.report.notes + result.notes,
    )
    return add_match_counts(connection, report)


def add_match_counts(connection: Connection, report: LoadReport) -> LoadReport:
    """Return `report` with the number of rated items, and the number of those that the catalogue has."""
    rated = sa.select(RATINGS.c.item_id).distinct().subquery()
    joined = rated.outerjoin(CATALOG, to_text(rated.c.item_id) == to_text(CATALOG.c.item_id))
    query = sa.select(func.count(), func.count(CATALOG.c.item_id)).select_from(joined)
    rated_count, matched_count = connection.fetch_one(query)
    return dataclasses.replace(report, rated_items=rated_count, matched_items=matched_count)
