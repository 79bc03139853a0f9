"""The rows that tuning uses: a sample of the users, and a validation fold with enough queries."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.spec import NeighborConfig
from cfsql.evaluation.folds import Dataset
from cfsql.evaluation.metric_spec import MIN_KNOWN_USERS, MetricSpec
from cfsql.evaluation.sampling import is_sampled
from cfsql.evaluation.splits import Split
from cfsql.evaluation.trials import TrialRunner, open_trial_runner
from cfsql.ids import to_text
from cfsql.queries.sessions import count_anonymous_rows, get_visitor_key
from cfsql.storage import metadata
from cfsql.storage.connection import Connection

MAX_SAMPLE_ROWS = 1_500_000
# The multiplications in one candidate's product, with engine="sql" and with any other engine.
MAX_SQL_WORK = 4e7
MAX_KERNEL_WORK = 1e9
SAMPLE_SEED = 1

# With fewer test queries, the winner would be noise.
MIN_QUERIES = 100
# Rating models differ by less than ranking models do, so a cutoff must leave them more known users.
MIN_RATING_QUERIES = 500
MAX_RANKING_QUERIES = 10_000
MAX_RATING_QUERIES = 1_000
MAX_REPLAY_QUERIES = 3_000
# If a smaller fraction of the held-out visitors have training rows, their lists are not the usual ones.
MIN_KNOWN_FRACTION = 0.1
FALLBACK_HOLDOUTS = (0.2, 0.4)


@contextmanager
def sample_users(
    connection: Connection, data: Dataset, config: NeighborConfig, engine_name: str
) -> Iterator[tuple[Dataset, float]]:
    """Yield all rows of a fraction of the users that is small enough for many trials, and that fraction."""
    fraction = _compute_sample_fraction(connection, data, config, engine_name)
    if fraction >= 1:
        yield data, 1
        return
    users = sa.select(data.ratings.c.user_id).distinct().subquery("users")
    sampled_users = sa.select(users).where(is_sampled(fraction, SAMPLE_SEED, users.c.user_id))
    with ExitStack() as stack:
        rating_rows = sa.select(data.ratings).where(data.ratings.c.user_id.in_(sampled_users))
        sample = replace(data, ratings=stack.enter_context(connection.create_temp_table(rating_rows, "sample")))
        events = data.events
        if events is not None:
            guest_key = func.coalesce(get_visitor_key(events), to_text(events.c.order_id))
            is_sampled_guest = events.c.user_id.is_(None) & is_sampled(fraction, SAMPLE_SEED, guest_key)
            event_rows = sa.union_all(
                sa.select(events).where(events.c.user_id.in_(sampled_users)), sa.select(events).where(is_sampled_guest)
            )
            sample = replace(sample, events=stack.enter_context(connection.create_temp_table(event_rows, "sample")))
        yield sample, fraction


def count_anonymous_events(connection: Connection, data: Dataset) -> int:
    if data.events is None or not data.schema.sessions:
        return 0
    return int(connection.fetch_scalar(count_anonymous_rows(data.events)))


def _compute_sample_fraction(connection: Connection, data: Dataset, config: NeighborConfig, engine_name: str) -> float:
    degrees = (
        sa.select(sa.cast(func.count(), sa.Double).label("degree"))
        .select_from(data.ratings)
        .group_by(data.ratings.c[config.other_column])
        .subquery()
    )
    degree = degrees.c.degree
    row_count, work = connection.fetch_one(sa.select(func.sum(degree), func.sum(degree * degree)))
    row_count = (row_count or 0) + count_anonymous_events(connection, data)
    max_work = MAX_SQL_WORK if engine_name == "sql" else MAX_KERNEL_WORK
    work_fraction = max_work / (work or 1)
    if config.by == "user":  # the work of comparing users is quadratic in their number
        work_fraction **= 0.5
    return float(min(MAX_SAMPLE_ROWS / (row_count or 1), work_fraction))


@contextmanager
def open_validation_runner(
    connection: Connection,
    data: Dataset,
    requested_split: Split,
    metric_spec: MetricSpec,
    engine_name: str,
    expected_trials: int,
) -> Iterator[tuple[TrialRunner, Split]]:
    """Yield a runner on the first fold of a split, and that split: the first with enough queries, or else the last."""
    min_queries = MIN_QUERIES if metric_spec.is_ranking else MIN_RATING_QUERIES
    max_queries = MAX_RANKING_QUERIES if metric_spec.is_ranking else MAX_RATING_QUERIES
    if metric_spec.task.replays:
        max_queries = MAX_REPLAY_QUERIES
    splits = _list_splits(connection, data, requested_split, metric_spec)
    for split in splits:
        with (
            split.open_first_fold(connection, data) as fold,
            open_trial_runner(
                connection, fold, metric_spec, engine_name, expected_trials=expected_trials, max_queries=max_queries
            ) as runner,
        ):
            if split is splits[-1] or runner.count_queries() >= min_queries:
                yield runner, split
                return


def has_few_known_visitors(runner: TrialRunner, split: Split) -> bool:
    """Return whether too few of the visitors who arrive after training have a history, as is usual with sessions."""
    connection = runner.connection
    test_data = runner.fold.test_data
    if not split.has_cutoff:
        return test_data.schema.sessions or bool(metadata.get_setting(connection, metadata.USERS_ARE_SESSIONS))
    user = runner.targets.c.user_id
    is_known = user.in_(sa.select(runner.fold.train_data.ratings.c.user_id))
    known_count = connection.fetch_scalar(sa.select(func.count(user.distinct())).where(is_known))
    visitor_count = runner.count_queries()
    if test_data.events is not None and test_data.schema.sessions:
        visitor_count = min(
            MAX_RANKING_QUERIES,
            connection.fetch_scalar(sa.select(func.count(get_visitor_key(test_data.events).distinct()))),
        )
    return bool(known_count < max(MIN_KNOWN_USERS, MIN_KNOWN_FRACTION * visitor_count))


def _list_splits(connection: Connection, data: Dataset, requested_split: Split, metric_spec: MetricSpec) -> list[Split]:
    """Return the resolved split, followed by its fallbacks if it has a cutoff that the caller did not choose."""
    split = requested_split.resolve_kind(connection, data)
    if not split.has_cutoff or split.holdout or split.has_time_options:
        return [split]
    if metric_spec.is_ranking or requested_split.has_cutoff:
        return [split, *(replace(split, holdout=holdout) for holdout in FALLBACK_HOLDOUTS)]
    return [split, replace(requested_split, kind="random")]
