"""Quality metrics. Each user has one row of sums, so that errors can be clustered by user."""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import ONE, Expr, Query, is_same_pair, row_number, safe_divide
from cfsql.queries.popularity import add_median_frequency
from cfsql.schema import PAIR_COLUMNS

RANKING_METRICS = ("ndcg", "precision", "recall", "hit_rate", "mrr", "ips_ndcg")
RATING_METRICS = ("rmse", "mae")
# For `ips_ndcg`, an item's frequency is at least this fraction of that of the median row's item.
MIN_FREQUENCY_FRACTION = 0.25


def _get_discount(rank: Expr) -> Expr:
    return ONE / func.log2(rank + 1)


def select_hit_gains(frequencies: sa.FromClause) -> Query:
    """Select `item_id, gain`: the inverse of its clipped `frequency`, on a scale where a rare item gains 1."""
    row = add_median_frequency(frequencies).subquery("item_frequencies").c
    min_frequency = func.greatest(MIN_FREQUENCY_FRACTION * row.median_frequency, ONE)
    return sa.select(row.item_id, (min_frequency / func.greatest(row.frequency, min_frequency)).label("gain"))


def select_ranking_metrics(lists: sa.FromClause, relevant_items: sa.FromClause, gains: sa.FromClause, n: int) -> Query:
    """Select `user_id, size` and RANKING_METRICS for each user who has a relevant item.

    Precision divides by `n` however short the list is, and a user with no list scores 0.
    `gains` comes from `select_hit_gains`. An item that it lacks is rare.
    """
    gain = func.coalesce(gains.c.gain, ONE)
    ideal_rank = row_number(gain.desc(), partition_by=[relevant_items.c.user_id])
    ideal = (
        sa.select(*relevant_items.c[PAIR_COLUMNS], gain.label("gain"), ideal_rank.label("rank"))
        .outerjoin_from(relevant_items, gains, gains.c.item_id == relevant_items.c.item_id)
        .subquery("ideal")
    )
    hit_count = func.count(lists.c.rank)

    def get_ndcg(hit_gain: Expr) -> Expr:
        ideal_dcg = func.sum(sa.case((ideal.c.rank <= n, hit_gain * _get_discount(ideal.c.rank))))
        return func.coalesce(func.sum(hit_gain * _get_discount(lists.c.rank)), 0) / ideal_dcg

    return (
        sa.select(
            ideal.c.user_id,
            ONE.label("size"),
            get_ndcg(ONE).label("ndcg"),
            (hit_count / n).label("precision"),
            (hit_count / func.count()).label("recall"),
            func.least(hit_count, ONE).label("hit_rate"),
            func.coalesce(ONE / func.min(lists.c.rank), 0).label("mrr"),
            get_ndcg(ideal.c.gain).label("ips_ndcg"),
        )
        .outerjoin_from(ideal, lists, is_same_pair(lists, ideal) & (lists.c.rank <= n))
        .group_by(ideal.c.user_id)
    )


def select_rating_metrics(predictions: sa.FromClause, test: sa.FromClause) -> Query:
    """Select `user_id, size`, and the sums of squared and of absolute errors as `rmse` and `mae`."""
    error = predictions.c.prediction - test.c.rating
    return (
        sa.select(
            test.c.user_id,
            func.count().label("size"),
            func.sum(error * error).label("rmse"),
            func.sum(func.abs(error)).label("mae"),
        )
        .join_from(test, predictions, is_same_pair(predictions, test))
        .group_by(test.c.user_id)
    )


def aggregate_metric(metric: str, sums: Expr, sizes: Expr) -> Expr:
    mean = func.sum(sums) / func.sum(sizes)
    return func.sqrt(mean) if metric == "rmse" else mean


def select_comparison(
    metric: str, model_metrics: sa.FromClause, baseline_metrics: sa.FromClause, cluster: str = "user_id"
) -> Query:
    """Select one row: the model's value, the baseline's, the number of clusters, and the difference's standard error.

    The error is paired and clustered by the column `cluster`, because one user's rows are not independent.
    """
    model = _pool_folds(metric, model_metrics, cluster)
    baseline = _pool_folds(metric, baseline_metrics, cluster)
    difference = _get_influence(metric, model) - _get_influence(metric, baseline)
    influences = (
        sa.select(difference.label("influence"))
        .join_from(model, baseline, model.c.user_id == baseline.c.user_id)
        .subquery("influences")
    )
    values = [
        sa.select(aggregate_metric(metric, side.c.total, side.c.size)).scalar_subquery() for side in (model, baseline)
    ]
    return sa.select(*values, func.count(), func.stddev_samp(influences.c.influence) * func.sqrt(func.count()))


def _get_influence(metric: str, by_user: sa.FromClause) -> Expr:
    """Return one user's first-order effect on the aggregate."""
    total_size = func.sum(by_user.c.size).over()
    mean = func.sum(by_user.c.total).over() / total_size
    influence = (by_user.c.total - mean * by_user.c.size) / total_size
    if metric == "rmse":
        return func.coalesce(safe_divide(influence, 2 * func.sqrt(mean)), 0)
    return influence


def _pool_folds(metric: str, by_user: sa.FromClause, cluster: str) -> sa.FromClause:
    """Return `user_id, total, size`, with one row for each value of `cluster`, over all folds."""
    total = func.sum(by_user.c[metric]).label("total")
    size = func.sum(by_user.c.size).label("size")
    return sa.select(by_user.c[cluster].label("user_id"), total, size).group_by(by_user.c[cluster]).cte()


def select_coverage(lists: sa.FromClause, items: sa.FromClause, user_count: int) -> Query:
    """Select one row: the fraction of items in any list, and the fraction of users who have the average list item."""
    item_count = sa.select(func.count()).select_from(items.alias()).scalar_subquery()
    coverage = func.count(lists.c.item_id.distinct()) / item_count
    popularity_bias = func.avg(items.c.n_ratings) / user_count
    return sa.select(coverage, popularity_bias).join_from(lists, items, items.c.item_id == lists.c.item_id)


def select_most_listed(lists: sa.FromClause) -> Query:
    """Select at most one row: the most-listed `item_id`, and the `concentration` of lists that have it."""
    list_count = sa.select(func.count(lists.c.user_id.distinct())).correlate(None).scalar_subquery()
    query = sa.select(lists.c.item_id, (func.count() / list_count).label("concentration")).group_by(lists.c.item_id)
    return query.order_by(func.count().desc(), lists.c.item_id).limit(1)


def add_history_size(by_user: sa.FromClause, ratings: sa.FromClause) -> Query:
    """Add `history_size`, the number of rows that each user has in `ratings`."""
    counts = sa.select(ratings.c.user_id, func.count().label("size")).group_by(ratings.c.user_id).subquery("counts")
    query = sa.select(by_user, func.coalesce(counts.c.size, 0).label("history_size"))
    return query.outerjoin_from(by_user, counts, counts.c.user_id == by_user.c.user_id)


def select_metric_by_history(metric: str, by_user: sa.FromClause, group_count: int = 5) -> Query:
    """Select the minimum and maximum history size, the user count and the metric of each quantile of users."""
    # percent_rank keeps users with equal history sizes in one group.
    percentile = func.percent_rank().over(order_by=by_user.c.history_size)
    quantile = func.least(func.floor(percentile * group_count), group_count - 1)
    rows = sa.select(by_user, quantile.label("quantile")).subquery("grouped")
    return (
        sa.select(
            func.min(rows.c.history_size),
            func.max(rows.c.history_size),
            func.count(rows.c.user_id.distinct()),
            aggregate_metric(metric, rows.c[metric], rows.c.size),
        )
        .group_by(rows.c.quantile)
        .order_by(rows.c.quantile)
    )
