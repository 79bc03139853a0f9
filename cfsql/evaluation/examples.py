"""The example lists of the report."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.evaluation.results import Example
from cfsql.evaluation.sampling import select_user_sample
from cfsql.evaluation.trials import TrialRunner
from cfsql.expressions import Expr
from cfsql.ids import to_text
from cfsql.queries import interactions
from cfsql.queries.catalog import get_catalog_id
from cfsql.schema import CATALOG

EXAMPLE_COUNT = 3
MAX_EXAMPLE_ITEMS = 10


def collect_examples(runner: TrialRunner) -> list[Example]:
    """Return the latest model's lists for a few queries with a history, sampled regardless of their hits."""
    tables = runner.context.tables
    targets = runner.targets
    lists = tables.recommendations
    histories: sa.FromClause | None = runner.baskets
    if histories is None:
        pairs = interactions.get_all_pairs(runner.context.spec.interactions.events, tables)
        histories = interactions.get_seen_items(pairs, tables.global_stats)

    def fetch_items(rows: sa.FromClause, user: object, sort_key: Expr) -> list[tuple[str, bool]]:
        """Return the title of each of the first `rows` of `user`, and whether it is a hit."""
        title = func.coalesce(CATALOG.c.title if tables.schema.titles else None, to_text(rows.c.item_id))
        relevant_items = sa.select(targets.c.item_id).where(targets.c.user_id == user).correlate(None)
        query = (
            sa.select(title, rows.c.item_id.in_(relevant_items))
            .outerjoin_from(rows, CATALOG, get_catalog_id(tables.schema) == rows.c.item_id)
            .where(rows.c.user_id == user)
            .order_by(sort_key, rows.c.item_id)
            .limit(MAX_EXAMPLE_ITEMS)
        )
        return [(str(text), is_hit) for text, is_hit in runner.connection.fetch_all(query)]

    has_history = targets.c.user_id.in_(sa.select(histories.c.user_id))
    users = runner.connection.fetch_all(select_user_sample(targets, EXAMPLE_COUNT).where(has_history))
    return [
        Example(
            user=user,
            history=[title for title, _ in fetch_items(histories, user, histories.c.rated_at.desc())],
            recommendations=fetch_items(lists, user, lists.c.rank),
            relevant_items=[title for title, _ in fetch_items(targets, user, targets.c.rated_at)],
        )
        for (user,) in users
    ]
