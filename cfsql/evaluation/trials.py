"""`TrialRunner`: builds models on one fold's training rows, and measures them on its test rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.model import Model
from cfsql.config.presets import DEFAULT_TREND
from cfsql.config.spec import NeighborConfig, resolve_model
from cfsql.evaluation.folds import Dataset, Fold
from cfsql.evaluation.metric_spec import MetricSpec
from cfsql.evaluation.replay import Histories, open_histories, select_baseline_scores, select_query_sample
from cfsql.evaluation.sampling import hash_keys, select_user_sample
from cfsql.evaluation.tasks import Task
from cfsql.expressions import Expr, IdPredicate, Query, in_subquery
from cfsql.queries import blending, metrics, ranking
from cfsql.queries.interactions import get_all_pairs
from cfsql.queries.popularity import select_order_line_counts
from cfsql.queries.user_batch import UserBatch
from cfsql.storage.connection import Connection
from cfsql.training import components, engine_selection, stages
from cfsql.training.context import BuildContext, Engine, open_temp_context
from cfsql.training.sql_engine import SqlEngine
from cfsql.training.sql_scorer import predict_pairs

if TYPE_CHECKING:
    from cfsql.evaluation.fit_weights import FitResult

MAX_FIT_USERS = 5_000
HALF_SEED = 2


@dataclass(kw_only=True)
class TrialRunner:
    """Measures one model after another, and reuses the tables that still apply. `context` is the latest model's."""

    context: BuildContext
    fold: Fold
    metric_spec: MetricSpec
    targets: sa.TableClause
    baskets: sa.FromClause | None  # the input of each query, or None if that is the user's training rows
    histories: Histories | None  # in a replay, the rows that `baskets` are aggregated from
    hit_gains: sa.FromClause  # from `metrics.select_hit_gains`
    engine_name: str
    expected_trials: int
    stack: ExitStack

    # The SQL of the current statistics, and the config of the current neighbour table.
    _statistics_sql: Sequence[str] = field(default=(), init=False)
    _neighbor_config: NeighborConfig | None = field(default=None, init=False)
    _table_base_config: NeighborConfig | None = field(default=None, init=False)  # if that table is a base alone
    # Copies of the base neighbour tables that were slow to build, or that blending overwrites.
    _base_tables: list[tuple[NeighborConfig, sa.FromClause]] = field(default_factory=list, init=False)
    # The other components, and the base config that they were built for.
    _components: dict[str, sa.FromClause] = field(default_factory=dict, init=False)
    _components_config: NeighborConfig | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._initial_context = self.context

    @property
    def connection(self) -> Connection:
        return self.context.connection

    def count_queries(self) -> int:
        """Count the users or the orders that are tested."""
        return int(self.connection.fetch_scalar(sa.select(func.count(self.targets.c.user_id.distinct()))))

    def compute_metric(self, model: Model) -> float:
        """Return the primary metric of `model`."""
        metric = self.metric_spec.metric
        with self.compute_user_metrics(model) as rows:
            value = metrics.aggregate_metric(metric, rows.c[metric], rows.c.size)
            return float(self.connection.fetch_scalar(sa.select(value)))

    def compute_cross_validated_metric(self, half_models: Sequence[Model]) -> float:
        """Return the primary ranking metric, where each half of the queries is answered by its own model."""
        total = 0.0
        for half, model in enumerate(half_models):
            half_targets = sa.select(self.targets).where(self._get_half() == half)
            with (
                self.connection.create_temp_table(half_targets) as targets,
                self.compute_user_metrics(model, targets) as rows,
            ):
                total += self.connection.fetch_scalar(sa.select(func.sum(rows.c[self.metric_spec.metric]))) or 0
        return total / self.count_queries()

    def compute_concentration(self, n: int) -> float:
        """Return the fraction of the latest lists whose first `n` have the most-listed item."""
        lists = self.context.tables.recommendations
        pairs = sa.select(lists.c.user_id, lists.c.item_id).where(lists.c.rank <= n).subquery()
        most_listed = metrics.select_most_listed(pairs).subquery()
        return float(self.connection.fetch_scalar(sa.select(most_listed.c.concentration)) or 0)

    def _get_half(self) -> Expr:
        """Return 0 or 1 for a row of `targets`. All queries of one visitor are in the same half."""
        return hash_keys(HALF_SEED, self.targets.c.get("visitor", self.targets.c.user_id)) % 2

    @contextmanager
    def compute_user_metrics(self, model: Model, targets: sa.FromClause | None = None) -> Iterator[sa.Subquery]:
        """Yield `user_id, size` and a column for each metric of `model`, for all or some of a ranking's `targets`."""
        engine = self._build_statistics(model)
        self._build_neighbors(engine, targets)
        stages.build_candidates(self.context)
        if self.metric_spec.is_ranking:
            targets = self.targets if targets is None else targets
            self._build_recommendations(engine, targets)
            yield self._get_ranking_metrics(targets)
        else:
            with predict_pairs(self.context, self.targets) as predictions:
                yield metrics.select_rating_metrics(predictions, self.targets).subquery("by_user")

    def compute_obvious_metrics(self, model: Model) -> sa.Subquery:
        """Return the same columns for `select_baseline_scores`, under the rules of `model`."""
        self._build_statistics(model)
        stages.build_candidates(self.context)
        scores = self.context.make_scores(self._make_batch(sa.select(self.targets.c.user_id).cte("test_users")))
        baseline_scores = select_baseline_scores(self.fold.train_data, scores.observed, self.context.tables)
        lists = ranking.select_top_items(scores, self.context.saved_rules, self.metric_spec.n, baseline_scores)
        self.context.create_table("recommendations", lists)
        return self._get_ranking_metrics(self.targets)

    def _get_ranking_metrics(self, targets: sa.FromClause) -> sa.Subquery:
        lists = self.context.tables.recommendations
        return metrics.select_ranking_metrics(lists, targets, self.hit_gains, self.metric_spec.n).subquery("by_user")

    def fit_weights(
        self, model: Model, *, has_dates: bool, is_ordered: bool, replay_trend: Sequence[float] | None = None
    ) -> FitResult | None:
        """Fit the weights of all signals that `model` can use. `fit_weights.fit_model_weights` defines the options."""
        # SciPy's optimizer is slow to import, and most refreshes do not tune.
        from cfsql.evaluation.fit_weights import fit_model_weights

        changes: dict[str, object] = {"trend": DEFAULT_TREND, "window": None}
        if self.metric_spec.task.tunes_similarity and model.similarity is not None:
            changes |= {"next_weight": float(is_ordered), "words_weight": 1}
        engine = self._build_statistics(Model.with_overrides(vars(model), **changes))
        is_in_sample = self.targets.c.user_id.in_(select_user_sample(self.targets, MAX_FIT_USERS))
        sample = sa.select(self.targets, self._get_half().label("half")).where(is_in_sample)
        with self.connection.create_temp_table(sample) as targets:
            component_tables = self._build_components(engine)
            return fit_model_weights(
                self.context,
                component_tables,
                targets,
                self._make_batch,
                has_dates=has_dates,
                is_ordered=is_ordered,
                replay_trend=replay_trend,
            )

    def _make_batch(self, users: sa.FromClause) -> UserBatch:
        if self.baskets is None:
            return self.context.make_batch(users)
        user_filter = in_subquery(users, "user_id")
        baskets = sa.select(self.baskets).where(user_filter(self.baskets.c.user_id)).subquery("baskets")
        return UserBatch(users, baskets, user_filter)

    def _build_statistics(self, model: Model) -> Engine:
        """Make `context` that of `model`, build its statistics, and return the engine for the other stages."""
        list_length = self.metric_spec.n if self.metric_spec.is_ranking else 0
        spec = resolve_model(model.replace(store=list_length, because=False))
        if self.context is self._initial_context or self.context.spec.interactions.events != spec.interactions.events:
            self.context = self.stack.enter_context(replace(self._initial_context, spec=spec).aggregate_pairs())
            if self.histories is not None:
                self.baskets = self._aggregate_histories(self.histories)
        self.context = replace(self.context, spec=spec)
        previous_sql = self._statistics_sql
        self._statistics_sql = ()  # in case build_statistics refuses this model after replacing the tables
        self._statistics_sql = stages.build_statistics(self.context, self.fold.train_data.scale, previous_sql)
        return engine_selection.choose_local_engine(self.context, self.engine_name, self.expected_trials)

    def _aggregate_histories(self, histories: Histories) -> sa.FromClause:
        """Return the interactions that a live call would read for each query."""
        tables = replace(
            self.context.tables,
            schema=replace(self.context.tables.schema, sessions=False),
            ratings_name=histories.ratings.name,
            events_name=None if histories.events is None else histories.events.name,
            pairs_name=None,
        )
        context = self.stack.enter_context(replace(self.context, tables=tables).aggregate_pairs())
        return get_all_pairs(context.spec.interactions.events, context.tables)

    def _get_history_filter(self, targets: sa.FromClause | None = None) -> IdPredicate | None:
        """Return the filter for the items whose neighbours a replay or some `targets` read, or None for all items."""
        if targets is None:
            return None if self.histories is None else in_subquery(self.histories.ratings, "item_id")
        rows = self.fold.train_data.ratings if self.baskets is None else self.baskets
        items = sa.select(rows.c.item_id).where(in_subquery(targets, "user_id")(rows.c.user_id))
        return in_subquery(items.subquery(), "item_id")

    def _build_neighbors(self, engine: Engine, targets: sa.FromClause | None) -> None:
        spec = self.context.spec
        if self._neighbor_config == spec.neighbors:
            return
        component_tables = self._build_components(engine)
        if len(component_tables) > 1:
            self._table_base_config = None
            item_filter = self._get_history_filter(targets)
            if item_filter is not None:
                component_tables = {
                    name: sa.select(table).where(item_filter(table.c.item_id)).subquery()
                    for name, table in component_tables.items()
                }
            components.blend_components(self.context, component_tables)
        if spec.rules.new_items or spec.rules.allow is not None:  # no other list can contain a cold-start item
            self._table_base_config = None
            components.match_cold_start_items(self.context, self.engine_name)
        if targets is None:
            self._neighbor_config = spec.neighbors

    def _build_components(self, engine: Engine) -> dict[str, sa.FromClause]:
        """Return each component's neighbours, and leave those of the base similarity in the neighbour table."""
        context = self.context
        self._neighbor_config = None
        base_config = context.spec.neighbors.without_components()
        weights = blending.get_component_weights(context.spec.neighbors, context.tables.schema)
        base_table = next((table for config, table in self._base_tables if config == base_config), None)
        if self._table_base_config != base_config:
            self._table_base_config = None
            if base_table is None:
                stages.build_base_neighbors(context, engine)
            else:
                context.create_table("neighbors", sa.select(base_table))
            self._table_base_config = base_config
        if base_table is None:
            base_table = context.neighbor_table
            if weights or base_config.similarity.is_solved:
                base_table = self.stack.enter_context(self.connection.create_temp_table(sa.select(base_table)))
                self._base_tables.append((base_config, base_table))
        if self._components_config != base_config or not weights.keys() <= self._components.keys():
            self._components = components.build_components(
                context, self.engine_name, self.stack, self._get_history_filter()
            )
            self._components_config = base_config
        return {blending.BASE: base_table} | {name: self._components[name] for name in weights}

    def _build_recommendations(self, engine: Engine, targets: sa.FromClause) -> None:
        context = self.context
        n = self.metric_spec.n
        test_users = sa.select(targets.c.user_id).distinct()
        if self.histories is not None and engine.name == "kernel" and context.spec.scoring.is_sparse_product:
            from cfsql.training.kernel_scorer import select_kernel_lists  # imports Numba

            context.create_table(
                "recommendations", ranking.select_no_recommendations("item", context.tables.schema, False)
            )
            for lists in select_kernel_lists(context, self._make_batch, test_users.subquery(), context.saved_rules, n):
                context.insert_rows("recommendations", lists)
            return
        if self.baskets is not None:
            scores = context.make_scores(self._make_batch(test_users.cte("test_users")))
            context.create_table("recommendations", ranking.select_recommendations(scores, context.saved_rules, n))
            return
        is_known = targets.c.user_id.in_(sa.select(context.tables.get_statistics("user").c.user_id))
        stages.build_recommendations(context, engine, n, test_users.where(is_known).subquery("known"))
        SqlEngine().build_recommendations(context, n, test_users.where(~is_known).subquery("new"))


def _select_hit_gains(train_data: Dataset, task: Task) -> Query:
    """Select the gains of `ips_ndcg`. An item's frequency counts its users, order lines or events, by `task`."""
    if task.queries_orders and train_data.events is not None:
        frequencies = select_order_line_counts(train_data.events)
    else:
        rows = train_data.events if task.replays and train_data.events is not None else train_data.ratings
        frequencies = sa.select(rows.c.item_id, func.count().label("frequency")).group_by(rows.c.item_id)
    return metrics.select_hit_gains(frequencies.subquery("frequencies"))


@contextmanager
def open_trial_runner(
    connection: Connection,
    fold: Fold,
    metric_spec: MetricSpec,
    engine_name: str,
    *,
    expected_trials: int = 1,
    max_queries: int | None = None,
) -> Iterator[TrialRunner]:
    """Yield a runner that tests all queries or a sample of `max_queries`. `expected_trials` guides engine="auto"."""
    train_data = fold.train_data
    targets, baskets = metric_spec.select_test_queries(fold)
    if metric_spec.task.replays:
        targets = select_query_sample(targets, max_queries, train_data.schema.text_users)
    elif max_queries is not None:
        user = targets.selected_columns.user_id
        if not metric_spec.is_ranking:  # all candidates predict the same for a new user
            targets = targets.where(user.in_(sa.select(train_data.ratings.c.user_id)))
        targets = targets.where(user.in_(select_user_sample(targets.subquery("all_targets"), max_queries)))
    spec = resolve_model(Model())
    with (
        connection.create_temp_table(targets) as target_table,
        open_temp_context(connection, spec, train_data.ratings, train_data.events, train_data.schema) as context,
        ExitStack() as stack,
    ):
        histories = None
        if metric_spec.task.replays:
            histories = stack.enter_context(open_histories(connection, fold, target_table))
        yield TrialRunner(
            context=context,
            fold=fold,
            metric_spec=metric_spec,
            targets=target_table,
            baskets=None if baskets is None else stack.enter_context(connection.create_temp_table(baskets)),
            histories=histories,
            hit_gains=stack.enter_context(
                connection.create_temp_table(_select_hit_gains(train_data, metric_spec.task))
            ),
            engine_name=engine_name,
            expected_trials=expected_trials,
            stack=stack,
        )
