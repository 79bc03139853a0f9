"""The rows from which a model learns that items are related: those of its users, and of any sessions."""

from __future__ import annotations

import sqlalchemy as sa

from cfsql.config.spec import NeighborConfig, get_derived_spec
from cfsql.expressions import IdPredicate, Query, select_labeled
from cfsql.queries.interactions import get_all_pairs, select_pairs
from cfsql.queries.sessions import get_user_key, select_session_pairs
from cfsql.queries.statistics import get_all_observations, get_observations
from cfsql.schema import EVENT_SUM_COLUMNS, RATING_COLUMNS, ModelTables

_COLUMNS = (*RATING_COLUMNS, *EVENT_SUM_COLUMNS)


def compares_sessions(config: NeighborConfig, tables: ModelTables) -> bool:
    return config.reads_sessions and tables.session_events is not None


def select_visitor_pairs(
    config: NeighborConfig, tables: ModelTables, name: str, item_filter: IdPredicate | None = None
) -> Query:
    """Select the users' observations and the sessions' interactions. A logged-in user's row counts in both."""
    event_config = config.interactions.events
    pairs: sa.FromClause = get_all_pairs(event_config, tables)
    if item_filter is not None:
        query = select_pairs(event_config, tables, f"{name}_user", id_filter=item_filter, id_column="item_id")
        pairs = query.subquery(f"{name}_user_pairs")
    observed = get_observations(config.interactions, pairs, tables.global_stats, f"{name}_users")
    user_columns = {column: observed.c[column] for column in _COLUMNS} | {"user_id": get_user_key(observed.c.user_id)}
    queries = [select_labeled(user_columns)]
    if (events := tables.session_events) is not None:
        sessions = select_session_pairs(event_config, events, f"{name}_session", item_filter).subquery("sessions")
        queries.append(sa.select(*sessions.c[_COLUMNS]))
    return sa.select(sa.union_all(*queries).subquery("visitors"))


def get_visitor_observations(
    config: NeighborConfig, tables: ModelTables, name: str, item_filter: IdPredicate | None = None
) -> sa.CTE:
    """Return the observations of all visitors. With an `item_filter`, other items' rows may be missing."""
    if not compares_sessions(config, tables):
        return get_all_observations(config.interactions, tables, name)
    pairs = select_visitor_pairs(config, tables, name, item_filter).cte(f"{name}_visitors")
    return get_observations(get_derived_spec(config).interactions, pairs, None, name)
