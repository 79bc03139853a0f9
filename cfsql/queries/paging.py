"""From ranked candidates to one page of each list, under caps and with positions for cold-start items.

`list_key` names the column that identifies a list. The rows have that, `rank`, `item_id` and `Rules.groups`.
"""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import func

from cfsql.expressions import Expr, Query, get_columns_except, inline_cte, materialized_cte, row_number, select_labeled
from cfsql.queries.rules import Rules, make_tag


def select_page(rules: Rules, rows: Query, list_key: str, n: Expr | int) -> Query:
    """Select the `n` rows of each list after `skip`. With `new_items`, rows also need `is_new, is_allowlisted`."""
    last_rank = n + rules.skip
    ranked: sa.FromClause
    if rules.new_items:
        ranked = _insert_cold_start_items(rules, rows.cte("ranked"), list_key, n)
    elif rules.caps:
        ranked = _apply_caps(rules, inline_cte(rows, "ranked"), list_key, last_rank, "capped")
    else:
        ranked = inline_cte(rows, "ranked")
    query = sa.select(ranked).where(ranked.c.rank <= last_rank)
    if rules.has_skip:
        query = query.where(ranked.c.rank > rules.skip)
    return query


def get_max_depth(rules: Rules, n: Expr | int) -> Expr | int:
    """Return the highest `depth` that a row on a page of `n` can have. See `add_depth`."""
    if len(rules.caps) > 1:
        return (n + rules.skip) * len(rules.caps)
    return n + rules.skip


def add_depth(rules: Rules, rows: sa.FromClause, rank_column: str, partition_columns: Sequence[str]) -> Query:
    """Add `surplus` and `depth`, which bound the rows that can be on a page after any s other rows are excluded.

    A row cannot be if its `surplus` is over s, or its `depth` over `get_max_depth` + s. The surplus counts the earlier
    rows with the same value in every group, beyond their cap. The depth counts the rows that no single cap would
    stop, because each selected row blocks at most one of those for each cap.
    """
    rank = rows.c[rank_column]
    partition = [rows.c[column] for column in partition_columns]
    caps = [(rows.c[group], cap) for group, cap in rules.groups.items()]
    is_unblocked: Expr = sa.false()  # with a list column, one row may block any number of rows, so no depth suffices
    if not rules.list_groups:
        is_unblocked = sa.and_(*(_is_within_cap(rank, partition, value, cap) for value, cap in caps))
    min_cap = func.least(*(sa.case((value.is_not(None), cap)) for value, cap in caps))
    rank_in_groups = row_number(rank, partition_by=[*partition, *(value for value, _ in caps)])
    surplus = func.coalesce(rank_in_groups - min_cap, 0).label("surplus")
    marked = sa.select(rows, surplus, sa.cast(is_unblocked, sa.Integer).label("unblocked")).subquery("marked")
    unblocked_count = func.sum(marked.c.unblocked).over(
        partition_by=[marked.c[column] for column in partition_columns] or None, order_by=marked.c[rank_column]
    )
    depth = sa.cast(unblocked_count - marked.c.unblocked + 1, sa.BigInteger)
    return sa.select(*get_columns_except(marked, "unblocked"), depth.label("depth"))


def _is_within_cap(rank: Expr, partition: Sequence[Expr], value: Expr, cap: int) -> Expr:
    return value.is_(None) | (row_number(rank, partition_by=[*partition, value]) <= cap)


def _insert_cold_start_items(rules: Rules, rows: sa.FromClause, list_key: str, n: Expr | int) -> sa.FromClause:
    """Put the best `new_items` cold-start items after each list's first item, or first if the page is that short.

    They count toward the caps before any other item does.
    """
    cold_rows = inline_cte(sa.select(rows).where(rows.c.is_new), "cold_start_rows")
    reserved = _apply_caps(rules, cold_rows, list_key, rules.new_items, "reserved")
    is_same_row = reserved.c[list_key].is_not_distinct_from(rows.c[list_key]) & (reserved.c.item_id == rows.c.item_id)
    is_reserved = reserved.c.rank.is_not(None)
    priority = func.coalesce(reserved.c.rank - rules.new_items - 1, rows.c.rank)
    prioritized = (
        _replace_rank(rows, priority)
        .add_columns(is_reserved.label("is_reserved"))
        .outerjoin_from(rows, reserved, is_same_row)
        .where(~rows.c.is_new | rows.c.is_allowlisted | is_reserved)
    )
    capped = _apply_caps(rules, inline_cte(prioritized, "prioritized"), list_key, n + rules.skip, "capped")
    first_rank = func.min(sa.case((~capped.c.is_reserved, capped.c.rank))).over(partition_by=capped.c[list_key])
    is_promoted = (capped.c.rank == first_rank) & (sa.literal(rules.new_items) < n)
    promoted = inline_cte(_replace_rank(capped, sa.case((is_promoted, 0), else_=capped.c.rank)), "promoted")
    return inline_cte(_renumber_rows(promoted, list_key), "reordered")


def _apply_caps(rules: Rules, rows: sa.FromClause, list_key: str, limit: Expr | int, name: str) -> sa.FromClause:
    """Return each list's first `limit` rows that exceed no cap, with consecutive ranks."""
    if len(rules.caps) == 1 and not rules.list_groups:
        ((group, cap),) = rules.groups.items()
        is_within_cap = _is_within_cap(rows.c.rank, [rows.c[list_key]], rows.c[group], cap)
        marked = sa.select(rows, is_within_cap.label("is_within_cap")).subquery("marked")
        query = sa.select(*get_columns_except(marked, "is_within_cap")).where(marked.c.is_within_cap)
        rows = query.subquery("within_caps")
    elif rules.caps:
        rows = _apply_caps_greedily(rules, rows, list_key, limit, name)
    numbered = _renumber_rows(rows, list_key).subquery("numbered")
    return inline_cte(sa.select(numbered).where(numbered.c.rank <= limit), name)


def _apply_caps_greedily(
    rules: Rules, rows: sa.FromClause, list_key: str, limit: Expr | int, name: str
) -> sa.FromClause:
    """Select rows recursively: one that a cap blocks counts toward no other cap, so each depends on those before."""
    bounded = add_depth(rules, rows, "rank", [list_key]).subquery("bounded")
    tag_names = {group: f"{group}_tag" for group in rules.groups}
    query = sa.select(*get_columns_except(bounded, "surplus", "depth"))
    for group, tag_name in tag_names.items():
        tag = bounded.c[group] if group in rules.list_groups else make_tag(bounded.c[group], group)
        query = query.add_columns(tag.label(tag_name))
    query = query.where(bounded.c.surplus <= 0, bounded.c.depth <= limit * len(rules.caps))
    eligible = materialized_cte(query, f"{name}_eligible")
    list_id = eligible.c[list_key]
    row_tags = func.concat(*(eligible.c[tag_name] for tag_name in tag_names.values()))

    initial_state = sa.select(
        list_id.label("list_id"),
        sa.cast(func.min(eligible.c.rank) - 1, sa.BigInteger).label("rank"),
        sa.literal(0).label("size"),
        func.left(func.min(row_tags), 0).label("used_tags"),  # empty, and in the collation of the tags
    ).group_by(list_id)
    selected = initial_state.cte(f"{name}_selected", recursive=True)
    state = sa.select(selected).subquery("state")  # PostgreSQL does not group by the recursive table itself
    is_below_caps = [
        _is_below_cap(state.c.used_tags, eligible.c[tag_names[group]], cap, is_list=group in rules.list_groups)
        for group, cap in rules.groups.items()
    ]
    used_tags = func.concat(state.c.used_tags, func.arg_min(row_tags, eligible.c.rank))
    selected = selected.union_all(
        sa.select(state.c.list_id, func.min(eligible.c.rank), state.c.size + 1, used_tags)
        .join_from(state, eligible, list_id.is_not_distinct_from(state.c.list_id) & (eligible.c.rank > state.c.rank))
        .where(state.c.size < limit, *is_below_caps)
        .group_by(state.c.list_id, state.c.size, state.c.used_tags)
    )
    is_selected = list_id.is_not_distinct_from(selected.c.list_id) & (eligible.c.rank == selected.c.rank)
    query = sa.select(*get_columns_except(eligible, *tag_names.values())).join_from(eligible, selected, is_selected)
    return query.subquery("within_caps")


def _is_below_cap(used_tags: Expr, tag: Expr, cap: int, *, is_list: bool) -> Expr:
    """Return whether a group's `tag`, or each of a list's tags, is in `used_tags` fewer than `cap` times."""
    if not is_list:
        # Text that contains a tag k times splits into k + 1 pieces.
        return tag.is_(None) | (func.len(func.string_split(used_tags, tag)) <= cap)
    tags = func.unnest(func.string_split(tag, ",")).table_valued("tag").render_derived("tags")
    is_full = ~_is_below_cap(used_tags, tags.c.tag, cap, is_list=False)
    return ~sa.select(tags.c.tag).where(is_full).correlate_except(tags).exists()


def _replace_rank(rows: sa.FromClause, rank: Expr) -> Query:
    return select_labeled({**rows.c, "rank": rank})


def _renumber_rows(rows: sa.FromClause, list_key: str) -> Query:
    return _replace_rank(rows, row_number(rows.c.rank, partition_by=[rows.c[list_key]]))
