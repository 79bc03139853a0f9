"""`Spark`: the choice of a session, and the engine that fills a DuckDB file's tables from it."""

from __future__ import annotations

import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import sqlalchemy as sa

from cfsql.config.spec import NeighborConfig
from cfsql.errors import ConfigError, StoreError
from cfsql.expressions import in_subquery
from cfsql.queries.candidates import get_filtered_items
from cfsql.queries.dismissals import select_dismissed_pairs
from cfsql.queries.interactions import get_all_pairs
from cfsql.queries.rules import Rules
from cfsql.queries.scoring import Scores
from cfsql.queries.user_batch import UserBatch
from cfsql.schema import ModelTables
from cfsql.spark import kernel_products, sql_products
from cfsql.spark.errors import translate_errors
from cfsql.spark.exchange import ParquetExchange
from cfsql.spark.executor import SparkExecutor, open_executor
from cfsql.spark.session import (
    DataFrame,
    SparkSession,
    check_dependencies,
    check_version,
    connect_session,
    get_active_session,
    is_local_master,
    is_spark_submit,
    start_session,
)
from cfsql.training.context import BuildContext
from cfsql.training.engine_selection import choose_local_engine

log = logging.getLogger("cfsql")


def _validate_target(session: SparkSession | None, master: str | None, remote: str | None) -> None:
    """Check the arguments that select a session. No message quotes a value, which may contain a token."""
    if sum(argument is not None for argument in (session, master, remote)) > 1:
        raise ConfigError("session, master and remote each select where Spark runs. Give one of them.")
    if session is not None and not hasattr(session, "sql"):
        raise ConfigError("session is not a SparkSession. Give a URL as master= or remote=.")
    if master is not None and master.startswith("sc:"):
        raise ConfigError("master is a Spark Connect URL. Give it as remote instead.")
    if master is not None and not master.startswith(("local", "spark", "yarn", "k8s")):
        raise ConfigError("master is not a Spark master URL. Give local[*], yarn, spark://... or k8s://...")
    if remote is not None and not remote.startswith("sc://"):
        raise ConfigError("remote is not a Spark Connect URL. Write it like sc://host:15002.")


class Spark(AbstractContextManager["Spark"]):
    """Runs on a `session`, a `master` or a Spark Connect URL (`remote`); else on the active session, or locally.

    `staging` is a directory that this machine and the cluster mount at the same path. With `kernel`, the executors
    run the kernel if they have cfsql, and otherwise only SQL. `close` stops the session only if this object started it.
    """

    name = "spark"

    def __init__(
        self,
        session: SparkSession | None = None,
        master: str | None = None,
        remote: str | None = None,
        staging: str | os.PathLike[str] | None = None,
        kernel: bool = True,
    ) -> None:
        _validate_target(session, master, remote)
        if staging is not None and not Path(staging).expanduser().is_dir():
            raise ConfigError(
                f"staging={os.fspath(staging)!r} is not a directory on this machine. Create or mount it, "
                "or use cfsql.spark.build, which reads and writes URLs."
            )
        if session is None:
            check_dependencies(is_remote=bool(remote or (master is None and os.environ.get("SPARK_REMOTE"))))
        self._session = session
        self._master = master
        self._remote = remote
        self._owns_session = False
        self._staging = None if staging is None else Path(staging).expanduser().resolve()
        self._uses_kernel: bool | None = None if kernel else False  # None until the executors have been probed
        self.notes: list[str] = []

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._owns_session:
            with suppress(Exception):  # the driver may have exited already
                self.session.stop()
            self._session = None
            self._owns_session = False

    @property
    def session(self) -> SparkSession:
        """The SparkSession, which starts when it is first needed."""
        if self._session is None:
            self._session = self._find_active_session()
        if self._session is None:
            if self._master is None:
                self._remote = self._remote or os.environ.get("SPARK_REMOTE")
            with translate_errors("starting", self._remote):
                self._session = connect_session(self._remote) if self._remote else start_session(self._master)
            self._owns_session = True
        return self._session

    def _find_active_session(self) -> SparkSession | None:
        session = None if self._remote else get_active_session()
        if session is None:
            return None
        active_master = session.conf.get("spark.master", None)
        if self._master not in (None, active_master):
            raise ConfigError(
                f"master={self._master!r} cannot be used, because this process has a session on {active_master!r}. "
                "Stop that session, or omit master."
            )
        return session

    @contextmanager
    def open_executor(self, activity: str) -> Iterator[SparkExecutor]:
        """Yield an executor whose errors name the `activity`, such as "building"."""
        session = self.session
        with translate_errors(activity, self._remote):
            check_version("The cluster", session.version)
            with open_executor(session) as executor:
                yield executor

    def _is_local(self) -> bool:
        if self._remote is not None or self._master is not None:
            return is_local_master(self._master or "")
        if self._session is None and get_active_session() is None and not is_spark_submit():
            return not os.environ.get("SPARK_REMOTE")  # without starting a session, which a refresh may not need
        # A Connect server's master may be local to another machine.
        is_connect = ".connect." in type(self.session).__module__
        return not is_connect and is_local_master(self.session.sparkContext.master)

    def check_staging(self) -> None:
        """Require `staging` unless Spark runs on this machine, and so can read its temporary directory."""
        if self._staging is None and not self._is_local():
            raise ConfigError(
                "Exchanging rows with a cluster needs a directory that all machines mount at the same path. "
                "Set it with Spark(staging=...) or --staging."
            )

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield a private directory, which is deleted when the block ends."""
        self.check_staging()
        try:
            directory = Path(tempfile.mkdtemp(prefix="cfsql-spark-", dir=self._staging))
        except OSError as error:
            raise StoreError(f"Cannot stage rows for Spark: {error}. Set staging to a writable directory.") from error
        try:
            if directory.parent.stat().st_mode & stat.S_ISGID:  # the parent is shared with the group of Spark's account
                directory.chmod(0o2770)
            yield directory
        except KeyboardInterrupt:
            self.close()  # so that no remaining task creates the directory again
            raise
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            if directory.exists():
                log.warning("Could not remove %s, which contains rows staged for Spark. Delete it.", directory)

    def _can_use_kernel(self, executor: SparkExecutor) -> bool:
        if self._uses_kernel is None:
            problem = kernel_products.find_kernel_problem(executor)
            self._uses_kernel = problem is None
            if problem is not None:
                self.notes.append(
                    f"Spark ran SQL alone, as {problem}. "
                    "For the kernel, which is several times as fast, install this version of cfsql in their Python."
                )
        return self._uses_kernel

    def compute_neighbors(
        self, executor: SparkExecutor, config: NeighborConfig, tables: ModelTables
    ) -> tuple[DataFrame, int]:
        """Return the neighbour lists, and the number of multiplications that they take."""
        pair_count = sql_products.count_pairs(executor, config, tables)
        if self._can_use_kernel(executor):
            return kernel_products.compute_neighbors(executor, config, tables, pair_count), pair_count
        return sql_products.compute_neighbors(executor, config, tables, pair_count), pair_count

    def compute_lists(
        self, executor: SparkExecutor, scores: Scores, rules: Rules, n: int, item_count: int
    ) -> DataFrame:
        """Return each user's top `n` of the `item_count` known items."""
        top_scores = None
        if scores.config.is_plain_sum and self._can_use_kernel(executor):
            top_scores = kernel_products.select_top_scores(executor, scores, rules, n)
        return executor.to_frame(sql_products.select_lists(scores, rules, n, item_count, top_scores))

    def build_neighbors(self, context: BuildContext) -> None:
        config = context.spec.neighbors
        with self._open_exchange(context, "neighbors") as exchange:
            neighbors, _ = self.compute_neighbors(exchange.executor, config, exchange.tables)
            exchange.receive_rows("neighbors", neighbors, (config.id_column, "neighbor_id"))

    def build_recommendations(self, context: BuildContext, n: int, users: sa.FromClause | None) -> None:
        spec = context.spec
        rules = context.saved_rules
        if rules.reorders or rules.exclude_seen_by or context.has_cold_start_items(rules):
            # These lists read the catalogue, which is only in DuckDB.
            choose_local_engine(context, "auto").build_recommendations(context, n, users)
            return
        with self._open_exchange(context, "recommendations") as exchange:
            tables = exchange.tables
            exchange.send_rows("neighbors", sa.select(context.neighbor_table))
            if rules.filters:  # evaluated in DuckDB, because `where` is in its dialect
                allowed_items = exchange.send_rows("allowed", sa.select(get_filtered_items(rules, context.tables)))
                rules = replace(rules, filters=(in_subquery(allowed_items, "item_id"),), allowlists=())
            if users is None:
                batch = UserBatch(tables.get_statistics("user"), get_all_pairs(spec.interactions.events, tables))
            else:
                requested_users = exchange.send_rows("requested", sa.select(users.c.user_id))
                batch = UserBatch.for_users(spec.interactions, tables, requested_users)
            for dismissed_pairs in select_dismissed_pairs(context.tables):
                batch = batch.exclude_pairs(exchange.send_rows("dismissed", dismissed_pairs))
            scores = Scores(spec.scoring, tables, batch)
            lists = self.compute_lists(exchange.executor, scores, rules, n, context.count_ids("item"))
            exchange.receive_rows("recommendations", lists, ("user_id", "rank"))

    @contextmanager
    def _open_exchange(self, context: BuildContext, stage: str) -> Iterator[ParquetExchange]:
        """Yield an exchange that has sent the interactions and the statistics."""
        context.progress(stage, 0)
        with self.create_staging_directory() as directory, self.open_executor(f"computing {stage}") as executor:
            exchange = ParquetExchange(context, executor, directory)
            exchange.send_inputs()
            yield exchange
        context.progress(stage, 1)
