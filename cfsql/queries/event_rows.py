"""Identity and precedence of ratings and event rows, within a source or between a source and the store.

An event row, or line, has the columns of cf_events, with or without the session. Rows that agree in all of them are
copies, and each copy counts if a single file has them all.
"""

from __future__ import annotations

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.config.event_types import NO_SALE, PURCHASE, REFUND, RETURNED_SALE
from cfsql.dialects.duckdb import DuckType
from cfsql.expressions import ONE, Expr, Query, inline_cte, is_same_pair, row_number
from cfsql.queries.event_amounts import get_event_type
from cfsql.queries.timestamps import is_dated, is_future, is_same_order_time
from cfsql.schema import EVENTS, RATINGS, SESSION_COLUMN, has_sessions

EVENT_COLUMNS = tuple(EVENTS.c.keys())
EVENT_DEFAULTS: dict[str, Expr] = {
    "event": sa.literal(PURCHASE),
    "quantity": ONE,
    "order_id": sa.cast(sa.null(), sa.BigInteger),
}
# The column that gives the source order of the rows passed to `select_latest_ratings`.
ORDER_COLUMN = "load_order"
_HASH_BUCKETS = 2**18


def list_event_columns(*relations: sa.FromClause) -> tuple[str, ...]:
    """Return EVENT_COLUMNS, and the session if all of the `relations` have one."""
    if all(map(has_sessions, relations)):
        return (*EVENT_COLUMNS, SESSION_COLUMN)
    return EVENT_COLUMNS


def select_latest_ratings(rows: sa.FromClause) -> Query:
    """Select one of the `rows` for each pair: a rating before a purchase, then the latest, then the last."""
    time = rows.c.rated_at
    order = (rows.c.rating.is_(None), is_future(time), time.desc().nulls_last(), rows.c[ORDER_COLUMN].desc())
    ranked = sa.select(rows, row_number(*order, partition_by=[rows.c.user_id, rows.c.item_id]).label("rank"))
    pairs = ranked.where(rows.c.user_id.is_not(None)).subquery("ranked")
    # With `= 1`, PostgreSQL would expect almost no row to pass, and plan loops for that.
    return sa.select(*(pairs.c[column.name] for column in RATINGS.c)).where(pairs.c.rank <= 1)


def supersedes_rating(new: sa.FromClause, old: sa.FromClause) -> Expr:
    """Return whether `new` replaces `old`, by the order of `select_latest_ratings`. A row with no time is current."""
    return sa.case(
        (old.c.rating.is_(None) != new.c.rating.is_(None), old.c.rating.is_(None)),
        (is_future(old.c.rated_at) != is_future(new.c.rated_at), is_future(old.c.rated_at)),
        else_=(new.c.rated_at < old.c.rated_at).is_not(True),
    )


def select_event_rows(rows: sa.FromClause) -> Query:
    """Select `rows` with the columns of cf_events. A column that they lack gets its value from EVENT_DEFAULTS."""
    fields = [rows.c.get(name, default).label(name) for name, default in EVENT_DEFAULTS.items()]
    query = sa.select(rows.c.user_id, rows.c.item_id, rows.c.rated_at.label("happened_at"), *fields)
    return query.add_columns(rows.c[SESSION_COLUMN]) if has_sessions(rows) else query


def merge_overlapping_files(lines: sa.FromClause, file: Expr) -> Query:
    """Select each of the `lines` with its maximum number of copies in any one `file`, because exports overlap."""
    columns = lines.c[list_event_columns(lines)]
    copies = sa.select(*columns, row_number(partition_by=[*columns, file]).label("copy")).distinct().subquery("copies")
    return sa.select(*copies.c[list_event_columns(lines)])


def is_same_event(left: sa.FromClause, right: sa.FromClause, ignore: str | None = None) -> Expr:
    """Return whether `left` and `right` agree in every column of cf_events other than `ignore`."""
    keys = [key for key in list_event_columns(left, right) if key != ignore]
    return sa.and_(*(left.c[key].is_not_distinct_from(right.c[key]) for key in keys))


def is_sale_row(line: sa.FromClause) -> Expr:
    """Return whether a line is a sale, or would be one but for its order's status."""
    return get_event_type(line.c.event).in_([PURCHASE, NO_SALE, RETURNED_SALE]) & (line.c.quantity >= 0)


def is_same_order_line(left: sa.FromClause, right: sa.FromClause) -> Expr:
    """Return whether two lines are versions of one line of one order, so that the later load's replaces the other.

    An order number may be used again later, and a line may be refunded in parts, so the times have to agree too.
    """
    left_time = left.c.happened_at
    right_time = right.c.happened_at
    is_same_order = sa.case(
        (
            is_dated(left_time) & is_dated(right_time),
            is_same_order_time(func.epoch_us(left_time), func.epoch_us(right_time)),
        ),
        else_=sa.true(),
    )
    is_same_refund = sa.and_(
        left.c.event == right.c.event,
        get_event_type(left.c.event).in_([PURCHASE, REFUND]),
        left_time.is_not_distinct_from(right_time),
        is_sale_row(left).is_not(True),
        is_sale_row(right).is_not(True),
    )
    return sa.and_(
        left.c.order_id == right.c.order_id,
        left.c.item_id == right.c.item_id,
        left.c.user_id.is_not_distinct_from(right.c.user_id),
        (is_sale_row(left) & is_sale_row(right) & is_same_order) | is_same_refund,
    )


def select_uncorrected_rows(lines: sa.FromClause) -> Query:
    """Select the `lines`, which each have a `file` number, less those that a later file has in another version."""
    columns = lines.c[EVENT_COLUMNS]
    versions = sa.select(*columns, func.max(lines.c.file).label("file")).group_by(*columns).cte()
    old = versions.alias("old_versions")
    new = versions.alias("new_versions")
    corrected = sa.select(old).join_from(old, new, is_same_order_line(old, new) & (new.c.file > old.c.file)).subquery()
    return sa.select(lines).where(~sa.exists().where(is_same_event(corrected, lines)))


def select_count_differences(lines: sa.FromClause, others: sa.FromClause) -> Query:
    """Select each event row with a nonzero `count_difference`: its copies in `lines` minus those in `others`."""
    names = list_event_columns(lines, others)
    positive = sa.select(*lines.c[names], sa.literal(1).label("sign"))
    negative = sa.select(*others.c[names], sa.literal(-1).label("sign"))
    signed = inline_cte(sa.union_all(positive, negative), "signed_rows")
    columns = signed.c[names]
    digest = func.hash(func.hash(*columns))
    # Comparing a sum of hashes for each bucket first leaves few rows to compare in full.
    bucket = digest % _HASH_BUCKETS
    checksum = func.sum(signed.c.sign * sa.cast(digest, DuckType("HUGEINT")))
    changed_buckets = sa.select(bucket).group_by(bucket).having(checksum != 0).correlate(None)
    difference = func.sum(signed.c.sign)
    query = sa.select(*columns, difference.label("count_difference")).where(bucket.in_(changed_buckets))
    return query.group_by(*columns).having(difference != 0)


def select_extra_copies(differences: sa.FromClause) -> Query:
    """Select `count_difference` copies of each row of `differences` for which that number is positive."""
    copy = func.unnest(func.range(sa.cast(differences.c.count_difference, sa.BigInteger))).label("copy")
    copies = sa.select(differences, copy).subquery("copies")
    return sa.select(*copies.c[list_event_columns(differences)])


def select_surplus_row_ids(table: sa.TableClause, differences: sa.FromClause) -> Query:
    """Select the rowids in `table` of n copies of each row of `differences` whose `count_difference` is -n."""
    row_id: Expr = sa.literal_column(f"{table.name}.rowid")
    is_surplus = (
        row_number(partition_by=list(table.c[list_event_columns(table, differences)]))
        <= -differences.c.count_difference
    )
    copies = (
        sa.select(row_id.label("row_id"), is_surplus.label("is_surplus"))
        .join_from(table, differences, is_same_event(table, differences))
        .where(differences.c.count_difference < 0)
        .subquery("copies")
    )
    return sa.select(copies.c.row_id).where(copies.c.is_surplus)


def is_explicit_version(line: sa.FromClause, implicit: sa.FromClause) -> Expr:
    """Return whether `line` is the same purchase as `implicit`, which came from a row with only ids and a time."""
    is_same_time = ~is_dated(implicit.c.happened_at) | (line.c.happened_at == implicit.c.happened_at)
    return is_same_pair(line, implicit) & is_same_time & (get_event_type(line.c.event) == PURCHASE)
