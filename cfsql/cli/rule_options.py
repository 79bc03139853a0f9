"""The options that filter and reorder a list, for every command that returns one."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import cfsql
from cfsql.cli.options import join_conditions, make_option
from cfsql.cli.parsing import Options, define_option_group
from cfsql.cli.values import parse_group_limits, parse_item_ids, split_commas

Repeated = list[str] | None


def _make_option(help_text: str) -> Any:
    return make_option("Rules", help_text)


@define_option_group("rule_flags")
def add_rule_options(
    allow: Annotated[Repeated, _make_option("Only these items, with commas between; may be repeated.")] = None,
    exclude: Annotated[Repeated, _make_option("None of these items.")] = None,
    recent: Annotated[Repeated, _make_option("What the user has just bought, latest last.")] = None,
    allow_pairs: Annotated[Path | None, _make_option("A file of users and items: --allow for each user.")] = None,
    exclude_pairs: Annotated[Path | None, _make_option("The same for --exclude.")] = None,
    recent_pairs: Annotated[Path | None, _make_option("The same for --recent.")] = None,
    where: Annotated[Repeated, _make_option("A SQL condition on catalogue columns; may be repeated.")] = None,
    max_per: Annotated[Repeated, _make_option("Such as family=1: the most items for each value of a column.")] = None,
    boost: Annotated[str | None, _make_option("SQL on catalogue columns that multiplies the score.")] = None,
    exclude_seen_by: Annotated[Repeated, _make_option("No item that shares this column with a seen one.")] = None,
    match_on: Annotated[Repeated, _make_option("Only neighbours that share the item's value in this column.")] = None,
    skip: Annotated[int | None, _make_option("The number of ranks to pass over.")] = None,
    columns: Annotated[Repeated, _make_option("The catalogue's columns to give, with commas between.")] = None,
    repeats: Annotated[bool | None, _make_option("Also recommend items that the user already has.")] = None,
    because: Annotated[bool | None, _make_option("Give each pick's main reason.")] = None,
) -> Options:
    return {name: value for name, value in locals().items() if value is not None}


def parse_rule_flags(rule_flags: Options, database: cfsql.Database) -> Options:
    """Convert `rule_flags` to keyword arguments of `Database.recommend`. `database` resolves ids with commas."""
    options = dict(rule_flags)
    for name in ("allow", "exclude", "recent"):
        if name in rule_flags:
            options[name] = parse_item_ids(rule_flags[name], database)
    for name in ("columns", "exclude_seen_by", "match_on"):
        if name in rule_flags:
            options[name] = split_commas(rule_flags[name])
    if "where" in rule_flags:
        options["where"] = join_conditions(rule_flags["where"])
    if "max_per" in rule_flags:
        options["max_per"] = parse_group_limits(rule_flags["max_per"])
    for name in ("allow", "exclude", "recent"):
        if f"{name}_pairs" not in rule_flags:
            continue
        if name in rule_flags:
            raise cfsql.ConfigError(f"--{name} and --{name}-pairs say the same thing in two ways. Give one of them.")
        options[name] = options.pop(f"{name}_pairs")
    return options
