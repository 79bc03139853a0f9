"""Building small stores, and reading their rows."""

import shutil
from contextlib import ExitStack

import cfsql
from cfsql.ingest import checking, staging
from cfsql.ingest.options import LoadOptions
from cfsql.storage.introspection import read_schema_info
from tests.helpers.data import parse_ratings

# Uses every signal that tuning can choose, with fixed weights.
BLENDED_MODEL = cfsql.Model.preset(
    "top",
    auto=False,
    similarity="walk",
    keep=4,
    store=8,
    graded=True,
    next_weight=0.7,
    words_weight=2,
    fading=(0.2, 0.5, 0.3),
    trend=(0.3, 0.5, -0.2, 0.4),
    lift=3,
    lift_trend=(0.1, -0.3, 0.2, -0.1),
)


def build_database(ratings, model, *, scale=None, engine="sql", items=None, path=None):
    """Return a database in which `model` is built under the name m. A string `ratings` goes to `parse_ratings`."""
    if isinstance(ratings, str):
        ratings = parse_ratings(ratings)
    db = cfsql.connect(path)
    db.load_ratings(ratings, scale=scale)
    if items is not None:
        db.load_items(items)
    return rebuild_model(db, model, engine)


def rebuild_model(db, model, engine="sql"):
    """Build `model`, a Model or a preset name, under the name m, and return `db`."""
    if isinstance(model, str):
        model = cfsql.Model.preset(model)
    db.define("m", model)
    db.refresh("m", engine=engine, force=True)
    return db


def drop_models_except(db, *names):
    """Drop the other models, so that a refresh of all models builds only `names`."""
    for name in db.models():
        if name not in names:
            db.drop(name)


def connect_to_copy(path, directory):
    """Copy the closed store at `path` into `directory`, and open the copy for writing."""
    return cfsql.connect(shutil.copy(path, directory))


def read_staged_rows(session, source, **options):
    """Return the rows that loading `source` would store."""
    load_options = LoadOptions.parse("ratings", options)
    with ExitStack() as stack:
        staged = staging.stage_ratings(session, stack, source, load_options, read_schema_info(session).names)
        checking.require_rows(staged.report, staged.count)
        return session.fetch_all(staged.rows.select())


def read_table(db, name):
    return db.sql(f"SELECT * FROM {name} ORDER BY 1, 2")


def read_rows(db, query):
    """Return a query's rows as tuples, with None for NULL."""
    frame = db.sql(query).astype(object)
    return list(frame.where(frame.notna(), None).itertuples(index=False, name=None))


def read_similarities(db):
    """Return the stored neighbors of model m as {(id, neighbor_id): similarity}."""
    return {(source, neighbor): value for source, neighbor, value in read_rows(db, "FROM cf_m_neighbors")}


def get_rows(frame, *columns):
    return list(frame[list(columns)].itertuples(index=False, name=None))
