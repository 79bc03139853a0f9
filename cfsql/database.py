"""The public class. Each method checks out a connection, and delegates to the module that does the work.

Modules that only some calls need are imported in those calls, so that a reader starts quickly.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack, overload

from cfsql.config.model import Model
from cfsql.config.options import ItemsByUser, ListOptions
from cfsql.evaluation.options import EvaluateKeywords, EvaluationOptions
from cfsql.ids import Id
from cfsql.ingest.options import ItemOptions, PairOptions, RatingOptions, SourceOptions
from cfsql.serving import predict, recommend, similar
from cfsql.serving.options import RecommendOptions
from cfsql.storage import model_objects, opening, registry, user_sql
from cfsql.storage.lease import ConnectionLease, StoreLease
from cfsql.storage.opening import ConnectOptions
from cfsql.storage.pool import Pool
from cfsql.targets import exports, user_erasure
from cfsql.targets.export_writers import Destination
from cfsql.targets.postgres import deployments
from cfsql.training.context import Engine, Progress, ignore_progress
from cfsql.training.engine_selection import ENGINES
from cfsql.validation import validate_choice

if TYPE_CHECKING:
    import pandas as pd

    from cfsql.evaluation.results import Comparison, Evaluation
    from cfsql.evaluation.tuning import Tuning
    from cfsql.ingest.report import LoadReport
    from cfsql.pipeline.report import RefreshReport
    from cfsql.pipeline.status import Status
    from cfsql.targets.postgres.install import DeployReport

PathLike: TypeAlias = str | os.PathLike[str]


def connect(
    path: PathLike | None = None,
    *,
    read_only: bool = False,
    create: bool = True,
    threads: int | None = None,
    memory_limit: str | None = None,
    timeout: float = 30,
) -> Database:
    """Open a DuckDB file, creating cfsql's tables in it if need be. With no path, work in memory.

    A missing file is created, unless `create` is False.
    A writable connection holds the file until it is closed. A reader of a published path moves to each new
    snapshot by itself. Threads may share either. `timeout` is how long to wait for a locked file, in seconds.
    """
    file = None if path in (None, ":memory:") else _resolve_path(path, must_exist=not create)
    return Database(Pool(file, ConnectOptions(threads, memory_limit, timeout), read_only))


def refresh(
    path: PathLike,
    name: str | None = None,
    *,
    engine: str | Engine = "auto",
    force: bool = False,
    publish: PathLike | None = None,
    progress: Progress = ignore_progress,
    threads: int | None = None,
    memory_limit: str | None = None,
    timeout: float = 30,
) -> RefreshReport:
    """Run `Database.refresh` for a schedule. It builds in a copy, so other processes can write meanwhile."""
    from cfsql.pipeline.run import RefreshOptions, RefreshRun

    with StoreLease(_resolve_path(path, must_exist=True), ConnectOptions(threads, memory_limit, timeout)) as lease:
        refresh_options = RefreshOptions(
            model_name=name, engine=_resolve_engine(engine), force=force, publish=publish, progress=progress
        )
        return RefreshRun(lease, refresh_options).run_refresh()


def _resolve_path(path: PathLike, *, must_exist: bool) -> Path:
    file = Path(path).expanduser().absolute()
    if must_exist and not file.exists():
        raise opening.build_missing_error(file)
    return file


def _resolve_engine(engine: str | Engine) -> str | Engine:
    """Return a Spark engine whose staging directory is valid, or the name of a local engine."""
    if isinstance(engine, str) and validate_choice("engine", engine, ENGINES) != "spark":
        return engine
    from cfsql.spark import Spark

    resolved = Spark() if isinstance(engine, str) else engine
    if isinstance(resolved, Spark):
        resolved.check_staging()
    return resolved


class Database(AbstractContextManager["Database"]):
    """Ratings, models and answers in one DuckDB file. Made by `cfsql.connect`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def close(self) -> None:
        self._pool.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        mode = ", read-only" if self._pool.read_only else ""
        return f"<cfsql.Database {self._pool.path or 'in memory'}{mode}>"

    def transaction(self) -> AbstractContextManager[None]:
        """Open a `with` block in which this thread's calls commit together, or not at all. Other writers wait."""
        return user_sql.open_user_transaction(self._pool)

    # Data

    def load_ratings(self, source: Any, **options: Unpack[RatingOptions]) -> LoadReport:
        """Add or update ratings, or purchases, from a file, frame, matrix or dict. All or nothing.

        The options `user`, `item`, `rating`, `time`, `order`, `quantity`, `event` and `status` name columns.
        """
        from cfsql.ingest import ratings

        with self._pool.open_writer() as connection:
            return ratings.load_ratings(connection, source, **options)

    def load_items(self, source: Any, **options: Unpack[ItemOptions]) -> LoadReport:
        """Add or update the catalogue: an id and any other columns."""
        from cfsql.ingest import catalog

        with self._pool.open_writer() as connection:
            return catalog.load_items(connection, source, **options)

    def set_source(self, kind: str, source: Any, **options: Unpack[SourceOptions]) -> None:
        """Have each refresh read "ratings" or "items" from a table, query, glob or URL. None stops that."""
        from cfsql.ingest import sources

        with self._pool.open_writer() as connection:
            sources.save_source(connection, kind, source, **options)

    def rate(self, user: Id, item: Id, rating: float | None = None) -> None:
        """Record one rating, or without one, a purchase. That user's answers follow at once."""
        from cfsql.ingest import single

        with self._pool.open_writer() as connection:
            single.rate_item(connection, user, item, rating)

    def record(
        self,
        user: Id | None,
        item: Id,
        event: str = "purchase",
        quantity: float | None = None,
        order: Id | None = None,
        at: datetime | date | str | None = None,
        *,
        session: Id | None = None,
    ) -> None:
        """Record one event, now or `at` a time. That user's answers follow at once.

        A guest has only an `order`, and an anonymous visitor only a `session`.
        Without a `quantity` it is 1, except that a refund reverses all of that item in its `order`.
        """
        from cfsql.ingest import single

        with self._pool.open_writer() as connection:
            single.record_event(connection, user, item, event, quantity=quantity, order=order, session=session, at=at)

    def unrate(self, user: Id, item: Id) -> bool:
        """Remove one rating or purchase, with its events, and return whether it existed."""
        from cfsql.ingest import single

        with self._pool.open_writer() as connection:
            return single.unrate_item(connection, user, item)

    def dismiss(
        self, pairs: Any, until: datetime | date | timedelta | str | None = None, **options: Unpack[PairOptions]
    ) -> int:
        """Exclude these items from these users' lists: permanently, or `until` a time or for a duration.

        `pairs` is a list of `(user, item)`, `{user: items}`, a frame or a file. Return the number of pairs.
        """
        from cfsql.ingest import dismissing

        with self._pool.open_writer() as connection:
            return dismissing.dismiss_pairs(connection, pairs, until, **options)

    def forget_user(self, user: Id) -> int:
        """Remove a user's ratings and stored lists permanently, and return the number of ratings."""
        with self._pool.open_writer() as connection:
            return user_erasure.forget_user(connection, user)

    def sql(self, query: str, params: object = None) -> pd.DataFrame:
        """Run any SQL. `params` fills its `?` or `$name` placeholders."""
        return user_sql.execute_user_sql(self._pool, query, params)

    # Models

    def models(self) -> dict[str, Model]:
        """Return every model as it was defined."""
        with self._pool.open_reader() as connection:
            return {name: record.defined for name, record in registry.list_records(connection).items()}

    def define(self, name: str, model: Model) -> None:
        """Save or replace a model. It takes effect at the next refresh."""
        with self._pool.open_writer() as connection:
            model_objects.define_model(connection, name, model)

    def drop(self, name: str) -> None:
        """Remove a model with its tables, views, macros and saved exports. What is deployed stays as it is."""
        with self._pool.open_writer() as connection:
            model_objects.drop_model(connection, name)

    def refresh(
        self,
        name: str | None = None,
        *,
        engine: str | Engine = "auto",
        force: bool = False,
        publish: PathLike | None = None,
        progress: Progress = ignore_progress,
    ) -> RefreshReport:
        """Build one model, or all, as far as anything has changed, and swap them in at once.

        `publish` is a path for readers, remembered for later refreshes; "" stops publishing.
        `force` rebuilds regardless, and accepts a source or a result that has collapsed.
        If a model cannot be built, the others are, and then its error is raised with a `report`.
        """
        from cfsql.pipeline.run import RefreshOptions, RefreshRun

        with self._pool.open_writer() as connection:
            lease = ConnectionLease(connection, self._pool.path, self._pool.options)
            options = RefreshOptions(
                model_name=name, engine=_resolve_engine(engine), force=force, publish=publish, progress=progress
            )
            return RefreshRun(lease, options).run_refresh()

    def status(self) -> Status:
        """Return each model's age and pending changes, and the last error."""
        from cfsql.pipeline.status import get_status

        with self._pool.open_reader() as connection, connection.transaction(writes=False):
            return get_status(connection, self._pool.path)

    def export(
        self,
        target: PathLike,
        *,
        model: str = "top",
        what: str = "recommendations",
        table: str | None = None,
        save: bool = False,
        n: int | None = None,
        replace: bool = False,
        **options: Unpack[ListOptions],
    ) -> int:
        """Replace a CSV file, a Parquet file or a table at a URL with the stored rows, and return their number.

        The options are those of `recommend`. With `save`, each later refresh does the same as its last step.
        `replace` is needed the first time that this would empty a table that has rows and that cfsql did not make.
        """
        destination = Destination.parse(target, table)
        export = exports.Export(model_name=model, kind=what, options={"n": n, **options}, destination=destination)
        return exports.run_export(self._pool, export, save=save, replace=replace)

    def stop_export(self, target: PathLike, *, table: str | None = None) -> None:
        """Remove a saved export. What it last wrote stays."""
        with self._pool.open_writer() as connection:
            exports.stop_export(connection, Destination.parse(target, table))

    def deploy(
        self,
        target: str,
        model: str = "top",
        history: str | None = None,
        save: bool = False,
        **columns: Unpack[deployments.HistoryOptions],
    ) -> DeployReport:
        """Install a model in PostgreSQL, as functions that score the live `history`, a table or a query there.

        That is the saved source of ratings by default. `columns` name its columns, as in a load.
        With `save`, each later refresh deploys again as its last step.
        """
        return deployments.deploy_model(self._pool, target, model, history=history, options=columns, save=save)

    def undeploy(self, target: str, model: str | None = None, *, force: bool = False) -> list[str]:
        """Take a model's functions and tables out of PostgreSQL, or every model's, and return the models' names.

        With `force`, the store forgets the deployment even if that fails, as when the server is gone.
        """
        with self._pool.open_writer() as connection:
            return deployments.undeploy_models(connection, target, model, force=force)

    # Answers

    def recommend(
        self, users: Id | Iterable[Id] | None = None, n: int = 10, model: str = "top", **options: Unpack[ListOptions]
    ) -> pd.DataFrame:
        """Return the top `n` items for one user, a list of users, or all users.

        The options apply before the cut, on top of the model's own. `allow`, `exclude` and `where` (on catalogue
        columns) filter. `recent` is what the user has just bought; it, `allow` and `exclude` may be `{user: items}`.
        `exclude_seen_by` leaves out items that share a column's value with one that the user has.
        `max_per` caps the items for each value of a column, `boost` multiplies scores, and `skip` is an offset.
        `repeats` also allows seen items, `because` adds each item's top contributor, and `columns` chooses
        among the catalogue's.
        """
        with self._pool.checkout() as (connection, file):
            return recommend.recommend_for_users(
                connection, file, users, n, model, RecommendOptions.from_keywords(connection, options)
            )

    def recommend_for(
        self,
        basket: Iterable[Id] | Mapping[Any, float],
        n: int = 10,
        model: str = "top",
        **options: Unpack[ListOptions],
    ) -> pd.DataFrame:
        """Recommend for an anonymous user's items or `{item: rating}`. `attrs["unknown_items"]` lists any ignored."""
        with self._pool.checkout() as (connection, file):
            return recommend.recommend_for_basket(
                connection, file, basket, n, model, RecommendOptions.from_keywords(connection, options)
            )

    def rerank(
        self,
        user: Id | Iterable[Id] | None,
        items: Iterable[Id] | ItemsByUser,
        model: str = "top",
        **options: Unpack[ListOptions],
    ) -> pd.DataFrame:
        """Return each of `items` once, best first, the user's own included. Unknown items come last, as given.

        For a list of users, or None for all, `items` may be `{user: items}`. The options `where` and `exclude` remove
        items, whereas one that a saved rule forbids follows the ranked ones with the source "excluded".
        """
        with self._pool.checkout() as (connection, file):
            return recommend.rerank_items(
                connection, file, user, items, model, RecommendOptions.from_keywords(connection, options)
            )

    def recommend_users(
        self, item: Id | Iterable[Id] | None, n: int = 10, model: str = "top", **options: Unpack[ListOptions]
    ) -> pd.DataFrame:
        """Return the `n` users for whom an item scores highest, or that for each of several items.

        It has only users to whom the rules allow recommending the item. `repeats` includes those who have it.
        """
        with self._pool.open_reader() as connection:
            return recommend.find_audiences(
                connection, item, n, model, RecommendOptions.from_keywords(connection, options)
            )

    @overload
    def predict(self, user: Id, item: Id, /, model: str = "stars") -> float: ...
    @overload
    def predict(self, pairs: Any, model: str = "stars", **options: Unpack[PairOptions]) -> pd.DataFrame: ...
    def predict(self, pairs: Any = None, second: Any = None, model: str = "stars", **options: Any) -> Any:  # type: ignore[misc]
        """`predict(user, item)` gives a float. `predict(pairs)`, for a list, frame or file, gives a row for each."""
        with self._pool.checkout() as (connection, file):
            return predict.predict_ratings(connection, file, pairs, second, model, options)

    def complete(
        self, users: Id | Iterable[Id] | None = None, items: Id | Iterable[Id] | None = None, model: str = "stars"
    ) -> pd.DataFrame:
        """Predict every unrated pair. The lists may name ids that have no ratings."""
        with self._pool.open_reader() as connection:
            return predict.predict_unrated(connection, users, items, model)

    def similar_items(
        self, item: Id, n: int = 10, model: str | None = "top", **options: Unpack[ListOptions]
    ) -> pd.DataFrame:
        """Return an item's nearest neighbours, from the stored list. With no model, items are compared live.

        `match_on` keeps only those that share the item's value in these catalogue columns.
        """
        with self._pool.checkout() as (connection, file):
            return similar.find_similar(
                connection, file, "item", item, n, model, RecommendOptions.from_keywords(connection, options)
            )

    def similar_users(
        self, user: Id, n: int = 10, model: str | None = None, **options: Unpack[ListOptions]
    ) -> pd.DataFrame:
        """Return a user's nearest neighbours: live, or from a user-based model's stored list."""
        with self._pool.checkout() as (connection, file):
            return similar.find_similar(
                connection, file, "user", user, n, model, RecommendOptions.from_keywords(connection, options)
            )

    def explain(self, user: Id, item: Id, model: str = "top") -> pd.DataFrame:
        """Return each neighbour's contribution. With `attrs["offset"]` they sum to `attrs["score"]`, unclipped."""
        with self._pool.open_reader() as connection:
            return predict.explain_score(connection, user, item, model)

    # Quality

    @overload
    def evaluate(self, model: str | Model = "top", **options: Unpack[EvaluateKeywords]) -> Evaluation: ...

    @overload
    def evaluate(
        self, model: list[Any] | Mapping[str, str | Model], **options: Unpack[EvaluateKeywords]
    ) -> Comparison: ...

    def evaluate(
        self,
        model: Any = "top",
        *,
        cutoff: datetime | date | str | None = None,
        horizon: timedelta | str | None = None,
        windows: int = 1,
        split: str = "auto",
        holdout: float | None = None,
        folds: int | None = None,
        seed: int = 0,
        test: Any = None,
        metric: str | None = None,
        n: int = 10,
        relevant: float | None = None,
        engine: str = "auto",
        report: PathLike | None = None,
        progress: Progress = ignore_progress,
    ) -> Evaluation | Comparison:
        """Build a model without some rows and evaluate it on them, beside a baseline. Nothing stored changes.

        Where there are times, it trains up to a `cutoff` and tests on the `horizon` after it. `split` chooses another
        way, and `test` gives the rows instead. `model` may be a list. `report` is an HTML file.
        """
        from cfsql.evaluation.evaluate import evaluate_models

        options = EvaluationOptions(
            metric=metric,
            n=n,
            relevant=relevant,
            split=split,
            holdout=holdout,
            folds=folds,
            seed=seed,
            cutoff=cutoff,
            horizon=horizon,
            windows=windows,
            engine=engine,
            progress=progress,
        )
        with self._pool.open_reader() as connection, connection.memory.reserve_headroom():
            return evaluate_models(connection, model, options, test, report)

    def tune(
        self,
        model: str | Model = "top",
        *,
        candidates: Sequence[Model] | None = None,
        metric: str | None = None,
        n: int = 10,
        relevant: float | None = None,
        split: str = "auto",
        holdout: float | None = None,
        seed: int = 0,
        engine: str = "auto",
        save: bool = True,
        progress: Progress = ignore_progress,
    ) -> Tuning:
        """Search for better settings on held-out rows. A named model keeps the winner, for its next refresh."""
        from cfsql.evaluation.tuning import tune_model

        options = EvaluationOptions(
            metric=metric,
            n=n,
            relevant=relevant,
            split=split,
            holdout=holdout,
            seed=seed,
            engine=engine,
            progress=progress,
        )
        open_connection = self._pool.open_writer if save and isinstance(model, str) else self._pool.open_reader
        with open_connection() as connection, connection.memory.reserve_headroom():
            return tune_model(connection, model, options, candidates, save)
