"""Load small inputs, and read back what was stored."""

import io

from cfsql import Model
from cfsql.ingest import catalog, ratings, sources, syncing
from tests.helpers.stores import build_database, read_staged_rows

PAIRS_QUERY = "SELECT user_id, item_id FROM cf_ratings ORDER BY ALL"
BASKETS_QUERY = "SELECT string_agg(item_id, '+' ORDER BY item_id) FROM cf_events GROUP BY order_id ORDER BY ALL"


def load_rating_text(connection, text, **options):
    return ratings.load_ratings(connection, io.StringIO(text), **options)


def load_item_text(connection, text, **options):
    return catalog.load_items(connection, io.StringIO(text), **options)


def read_ratings(connection):
    return connection.fetch_all("SELECT user_id, item_id, rating FROM cf_ratings ORDER BY ALL")


def read_items(connection):
    return connection.fetch_all("FROM cf_items ORDER BY item_id")


def count_outcomes(report):
    """Return the numbers of rows added, updated, unchanged, repeated and skipped."""
    return report.added, report.updated, report.unchanged, report.repeats, report.skipped


def stage_rows(connection, source, column_count=3, **options):
    """Return the sorted rows that a load would store, with the first `column_count` columns of cf_ratings."""
    return sorted(row[:column_count] for row in read_staged_rows(connection, source, **options))


def sync_sources(connection, output_directory):
    """Fetch and apply every saved source, and return their reports."""
    return [
        syncing.apply_source(connection, syncing.fetch_source(connection, source, output_directory))
        for source in sources.list_saved_sources(connection)
    ]


def build_rating_model(rows, scale=(1, 5), preset="knn_with_means", similarity="pearson", **settings):
    """Return a database in which a rating model is built from `rows` under the name m."""
    return build_database(rows, Model.preset(preset, similarity=similarity, **settings), scale=scale)
