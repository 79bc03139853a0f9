"""The routes that answer many lists at once, into a temporary table."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import sqlalchemy as sa

from cfsql.errors import ConfigError
from cfsql.expressions import Query, get_columns_except, in_subquery, is_same_pair, select_labeled
from cfsql.ids import format_ids, parse_id_text, parse_ids
from cfsql.queries import ranking
from cfsql.queries.audiences import format_audiences
from cfsql.queries.dismissals import select_dismissed_pairs
from cfsql.queries.freshness import can_serve_stored, select_unchanged_users
from cfsql.queries.macros import format_lists
from cfsql.queries.ranking import INPUT_INDEX
from cfsql.queries.reranking import RAW_ITEM, drop_raw_item, select_reranked, select_user_items
from cfsql.queries.rules import Rules
from cfsql.queries.similar_ids import NeighborRanker, join_neighbor_catalog
from cfsql.queries.user_batch import UserBatch, UserBatchFactory
from cfsql.serving import planner
from cfsql.serving.calls import diagnose_model_errors, get_distinct_ids, get_output_id, register_ids
from cfsql.serving.options import PER_USER_OPTIONS, Pairs
from cfsql.serving.planner import RecommendRequest, Route
from cfsql.storage.connection import Connection
from cfsql.storage.known_ids import find_unknown_items, warn_of_unknown_items
from cfsql.training.blocks import collect_rows
from cfsql.training.context import BuildContext
from cfsql.training.engine_selection import estimate_batch_cost
from cfsql.training.limits import MAX_STORED_ROWS, check_returned_rows
from cfsql.training.sql_scorer import select_sql_audiences, select_sql_lists


@dataclass
class Batch:
    """A request for many users or for every item. Its queries can run until `stack` closes."""

    context: BuildContext
    request: RecommendRequest
    stack: ExitStack

    def __post_init__(self) -> None:
        self._connection = self.context.connection
        self._tables = self.context.tables
        self._options = self.request.options
        self._options.check_catalog(self._connection)
        self._options.warn_of_unknown_items(self._connection, self._tables, reranks=self.request.reranks)
        self.context = replace(self.context, spec=self._options.override_spec(self.context.spec))
        self._routes = planner.choose_routes(self.request, self.context.spec)
        self._allowed_pairs = self._create_pairs(self._options.allow_by_user)
        self._excluded_pairs = self._create_pairs(self._options.exclude_by_user)

    def select_lists(self, requested_users: Sequence[object] | None) -> Query:
        """Select the current lists of `requested_users`, each with its INPUT_INDEX, or of all users."""
        if requested_users is None:
            return sa.select(self._get_current_lists(self._create_all_users(), is_filtered=False))
        schema = self._tables.schema
        raw_ids = self.stack.enter_context(register_ids(self._connection, requested_users))
        self._check_user_options(format_ids(requested_users))
        users = self._create_table(sa.select(get_distinct_ids(raw_ids, "user", schema)))
        lists = self._get_current_lists(users, is_filtered=True)
        id_type = schema.get_id_type("user")
        user = get_output_id(self._connection, raw_ids.c.raw_id, id_type).label("user_id")
        is_same_user = lists.c.user_id.is_not_distinct_from(parse_id_text(raw_ids.c.raw_id, id_type))
        query = sa.select(user, *get_columns_except(lists, "user_id"), raw_ids.c[INPUT_INDEX])
        return query.join_from(raw_ids, lists, is_same_user)

    def select_stored_lists(self) -> Query:
        """Select the lists of the last refresh where they answer the request and have no dismissed item."""
        if self.request.reranks:
            return drop_raw_item(self.select_lists(None))
        rules = self.context.spec.rules
        # Cold-start items come first in a list that they could fill, so it is no prefix of the stored one.
        has_other_order = 0 < self.request.n <= rules.new_items < rules.store
        if Route.STORED_BATCH not in self._routes or has_other_order:
            return sa.select(self._collect_lists(self._create_all_users(), None))
        stored = self._tables.recommendations
        users = sa.select(self._tables.get_statistics("user").c.user_id)
        stale_users = []
        for query in select_dismissed_pairs(self._tables):
            dismissed = query.subquery()
            stale_users.append(
                sa.select(stored.c.user_id).join_from(stored, dismissed, is_same_pair(stored, dismissed))
            )
        fresh_users = self._create_table(sa.except_(users, *stale_users))
        return sa.select(self._collect_lists(self._create_table(users), fresh_users))

    def join_to_lists(self, lists: Query) -> Query:
        """Sort the lists of all users, and add the requested catalogue columns."""
        return format_lists(self.context.spec, self._tables.schema, lists, self._options.columns)

    def select_audiences(self, requested_items: Sequence[object] | None) -> Query:
        """Select the top users of `requested_items`, or of every item that has interactions."""
        connection = self._connection
        schema = self._tables.schema
        spec = self.context.spec
        self._check_batch_options()
        self._options.reject_options("an item's users", "max_per")
        items: sa.FromClause
        if requested_items is None:
            items = sa.select(self._tables.get_statistics("item").c.item_id).subquery("all_items")
        else:
            unknown_items = find_unknown_items(
                connection, schema, format_ids(requested_items), self._tables.has_history
            )
            warn_of_unknown_items(connection, schema, "recommend_users", unknown_items)
            items = self._register_items(requested_items)
        users = self._create_all_users()
        row_count = connection.count_rows(items) * min(self.request.n, connection.count_rows(users))
        check_returned_rows(row_count, "recommend_users()", "Lower n, or pass fewer items.")
        rules = self.context.saved_rules & self._build_call_rules()
        queries = select_sql_audiences(self.context, self._prepare_batches(users)(users), items, rules, self.request.n)
        no_rows = ranking.select_no_recommendations(spec.neighbors.by, schema, spec.rules.because)
        return sa.select(self.stack.enter_context(collect_rows(connection, no_rows, queries)))

    def join_to_audiences(self, lists: Query) -> Query:
        return format_audiences(lists, self._tables.schema, self._options.columns)

    def select_neighbors(self, n: int | None) -> Query:
        """Select `id, rank, neighbor_id, similarity` for every id: its top `n`, or its entire list."""
        self._options.check_neighbor_options(self.context.spec.neighbors.by)
        ranker = NeighborRanker.for_spec(self.context.spec, self._tables, self._build_call_rules())
        return ranker.rank_neighbors(sa.select(self.context.neighbor_table), MAX_STORED_ROWS if n is None else n)

    def join_to_neighbors(self, lists: Query) -> Query:
        """Sort the rows of `select_neighbors`, and replace their rank with the requested catalogue columns."""
        by = self.context.spec.neighbors.by
        query = join_neighbor_catalog(lists, by, self._tables.schema, self._options.columns or ())
        return query.with_only_columns(*(column for column in query.selected_columns if column.name != "rank"))

    def _create_table(self, query: sa.SelectBase) -> sa.TableClause:
        return self.stack.enter_context(self._connection.create_temp_table(query))

    def _create_all_users(self) -> sa.TableClause:
        """Return a table of the users who can have a list."""
        user = (self._tables.ratings if self._allowed_pairs is None else self._allowed_pairs).c.user_id
        return self._create_table(sa.select(user).distinct().where(user.is_not(None)))

    def _register_items(self, items: object) -> sa.FromClause:
        raw_ids = self.stack.enter_context(register_ids(self._connection, items))
        return get_distinct_ids(raw_ids, "item", self._tables.schema)

    def _get_option_items(self, option: str) -> sa.FromClause:
        if option == "allow" and self._allowed_pairs is not None:
            return self._create_table(sa.select(self._allowed_pairs.c.item_id).distinct())
        return self._register_items(getattr(self._options, option))

    def _build_call_rules(self) -> Rules:
        return self._options.build_rules(self._tables.schema, self._get_option_items)

    def _check_batch_options(self) -> None:
        self._options.check_list_options()
        if self._options.recent is not None:
            raise ConfigError("recent is one user's purchases, and this is for many. Give it as {user: [item, ...]}.")

    def _create_pairs(self, pairs: Pairs | None) -> sa.FromClause | None:
        """Return a table of `user_id, item_id, list_index` and RAW_ITEM."""
        if pairs is None:
            return None
        import pyarrow as pa

        columns = {
            "raw_user": pa.array([user for user, _ in pairs], pa.string()),
            RAW_ITEM: pa.array([item for _, item in pairs], pa.string()),
            "list_index": pa.array(range(len(pairs)), pa.int64()),
        }
        rows = self.stack.enter_context(self._connection.register_arrow(pa.table(columns)))
        user = parse_id_text(rows.c.raw_user, self._tables.schema.get_id_type("user"))
        item = parse_id_text(rows.c.raw_item, self._tables.schema.get_id_type("item"))
        query = sa.select(user.label("user_id"), item.label("item_id"), rows.c.list_index, rows.c[RAW_ITEM])
        return self._create_table(query)

    def _check_user_options(self, users: list[str]) -> None:
        """Refuse options for a user whose id is NULL in SQL, like that of every other non-integer."""
        if self._tables.schema.text_users:
            return
        users_with_options = {user for name in PER_USER_OPTIONS for user, _ in getattr(self._options, name) or ()}
        for user in users:
            if user in users_with_options and not parse_ids([user], "integers"):
                raise ConfigError(
                    f"The user ids here are integers, so a batch cannot tell {user!r} from other unknown users. "
                    "Ask for that user in a call of its own."
                )

    def _get_current_lists(self, users: sa.FromClause, *, is_filtered: bool) -> sa.FromClause:
        connection = self._connection
        spec = self.context.spec
        n = self.request.n
        row_count = connection.count_rows(users) * min(n, self.context.count_ids("item"))
        check_returned_rows(row_count, "recommend()", "Lower n, pass fewer users, or use export().")
        fresh_users = None
        if Route.STORED_BATCH in self._routes and connection.fetch_scalar(
            sa.select(can_serve_stored(spec, self._tables, n))
        ):
            user_filter = in_subquery(users, "user_id") if is_filtered else None
            fresh_users = self._create_table(select_unchanged_users(spec.interactions, self._tables, user_filter))
        lists = self._collect_lists(users, fresh_users)
        return self._add_unranked_items(users, lists) if self.request.reranks else lists

    def _add_unranked_items(self, users: sa.FromClause, lists: sa.FromClause) -> sa.FromClause:
        """Return the reranking of the items in the option `allow`, of which `lists` has those with a rank."""
        if (pairs := self._allowed_pairs) is not None:
            requested = sa.select(pairs).where(in_subquery(users, "user_id")(pairs.c.user_id))
        else:
            raw_ids = self.stack.enter_context(register_ids(self._connection, self._options.allow))
            item = parse_id_text(raw_ids.c.raw_id, self._tables.schema.get_id_type("item"))
            columns = {"item_id": item, "list_index": raw_ids.c[INPUT_INDEX], RAW_ITEM: raw_ids.c.raw_id}
            requested = select_user_items(users, select_labeled(columns).subquery("reranked_items"))
        if self._excluded_pairs is not None:
            rows = requested.subquery()
            requested = sa.select(rows).where(~sa.exists().where(is_same_pair(self._excluded_pairs, rows)))
        filters = self._options.build_filter_rules(self._tables.schema, self._get_option_items)
        return select_reranked(self._tables, requested, lists, filters).subquery("reranked")

    def _collect_lists(self, users: sa.FromClause, fresh_users: sa.FromClause | None) -> sa.FromClause:
        """Return the stored lists of `fresh_users`, and live lists for the rest of `users`."""
        self._check_batch_options()
        spec = self.context.spec
        stored = ranking.select_no_recommendations(spec.neighbors.by, self._tables.schema, spec.rules.because)
        if fresh_users is not None:
            skip = self._options.skip or 0
            stored = ranking.select_stored_lists(spec.rules, self._tables, self.request.n + skip)
            row = stored.selected_columns
            stored = stored.where(in_subquery(fresh_users, "user_id")(row.user_id), row.rank > skip)
            planner.log_route(self.request, Route.STORED_BATCH)
            users = sa.except_(sa.select(users), sa.select(fresh_users)).subquery("stale_users")
            if not self._connection.has_rows(users):
                return stored.subquery("stored_lists")
        rules = self.context.saved_rules & self._build_call_rules()
        with closing(self._select_live_lists(self._prepare_batches(users), users, rules)) as queries:
            return self.stack.enter_context(collect_rows(self._connection, stored, queries))

    def _prepare_batches(self, all_users: sa.FromClause) -> UserBatchFactory:
        """Return a factory for batches of `all_users`, with the options for each user."""
        recent = self._create_pairs(self._options.recent_by_user)
        pairs = None
        if self._tables.has_history or recent is not None:
            # Aggregated once, because the kernel and each block would otherwise read the events again.
            all_batch = UserBatch.for_users(self.context.spec.interactions, self._tables, all_users, recent)
            pairs = self._create_table(sa.select(all_batch.ratings))

        def make_batch(users: sa.FromClause) -> UserBatch:
            batch = self.context.make_batch(users)
            if pairs is not None:
                ratings = sa.select(pairs).where(in_subquery(users, "user_id")(pairs.c.user_id))
                batch = replace(batch, ratings=ratings.cte("user_ratings"))
            if self._excluded_pairs is not None:
                batch = batch.exclude_pairs(self._excluded_pairs)
            if self._allowed_pairs is not None:
                batch = batch.allow_pairs(self._allowed_pairs)
            return batch

        return make_batch

    def _select_live_lists(
        self, make_batch: UserBatchFactory, users: sa.FromClause, rules: Rules
    ) -> Generator[Query, None, None]:
        """Yield queries that together give the lists of `users`. Run each before taking the next."""
        cost = estimate_batch_cost(self.context, users) if Route.KERNEL_BATCH in self._routes else None
        planner.log_route(self.request, Route.SQL_BATCH if cost is None else Route.KERNEL_BATCH)
        if cost is not None:
            from cfsql.training.kernel_scorer import select_kernel_lists  # loads Numba

            with self._connection.memory.reserve_bytes(cost.byte_count):
                yield from select_kernel_lists(self.context, make_batch, users, rules, self.request.n)
            # An id that the stored type cannot represent is NULL, and has no matrix row.
            users = sa.select(users).where(users.c.user_id.is_(None)).subquery("unknown_users")
        yield from select_sql_lists(self.context, make_batch, users, rules, self.request.n)


@contextmanager
def open_batch(connection: Connection, request: RecommendRequest) -> Iterator[Batch]:
    model_name = request.model_name
    with diagnose_model_errors(connection, model_name), connection.transaction(writes=False), ExitStack() as stack:
        yield Batch(BuildContext.for_built_model(connection, model_name), request, stack)
