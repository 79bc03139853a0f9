"""The options that describe an input table."""

from __future__ import annotations

from typing import Annotated, Any

from cfsql.cli.options import join_conditions, make_option
from cfsql.cli.parsing import Options, define_option_group

# For these options False is a value, and None means that the flag is absent.
_THREE_STATE_OPTIONS = ("header", "day_first", "baskets")


def _make_option(help_text: str, *flags: str) -> Any:
    return make_option("Reading", help_text, *flags)


@define_option_group("column_options")
def add_column_options(
    user: Annotated[str | None, _make_option("The user column: a name, or a position from 1.")] = None,
    item: Annotated[str | None, _make_option("The item column.")] = None,
    rating: Annotated[str | None, _make_option("The rating column.")] = None,
    time: Annotated[str | None, _make_option("The time column.")] = None,
    order: Annotated[str | None, _make_option("The order column.")] = None,
    session: Annotated[str | None, _make_option("The session column.")] = None,
    quantity: Annotated[str | None, _make_option("The quantity column.")] = None,
    event: Annotated[str | None, _make_option("The column that says view, cart, purchase and so on.")] = None,
    status: Annotated[list[str] | None, _make_option("A column of order statuses; may be repeated.")] = None,
    clock: Annotated[str | None, _make_option("The column with the time of day, beside a date.")] = None,
    unrated: Annotated[float | None, _make_option("The rating that means not rated, such as -1.")] = None,
    no_user: Annotated[bool, _make_option("Load as guests' orders or anonymous sessions.", "--no-user")] = False,
    no_status: Annotated[bool, _make_option("Take each order for a sale.", "--no-status")] = False,
    no_clock: Annotated[bool, _make_option("Leave the time of day out.", "--no-clock")] = False,
    no_rating: Annotated[bool, _make_option("Load as purchases, whatever the columns.", "--no-rating")] = False,
    no_time: Annotated[bool, _make_option("Leave times out.", "--no-time")] = False,
    no_order: Annotated[bool, _make_option("Leave orders out.", "--no-order")] = False,
    no_session: Annotated[bool, _make_option("Leave sessions out.", "--no-session")] = False,
    no_quantity: Annotated[bool, _make_option("Count each row as one.", "--no-quantity")] = False,
    no_event: Annotated[bool, _make_option("Take each row for a purchase.", "--no-event")] = False,
    scale: Annotated[tuple[float, float] | None, _make_option("The lowest and highest rating.")] = None,
    decimal: Annotated[str | None, _make_option("The decimal mark: . or ,")] = None,
    day_first: Annotated[bool | None, _make_option("How to read 01/02/2024.", "--day-first/--month-first")] = None,
    skip_bad_rows: Annotated[bool, _make_option("List malformed rows and go on.", "--skip-bad-rows")] = False,
) -> Options:
    """Collect the options that apply to any table of ratings, including one in Spark or PostgreSQL."""
    return _convert_flags(locals())


@define_option_group("file_options")
def add_file_options(
    title: Annotated[str | None, _make_option("The catalogue's title column.")] = None,
    no_title: Annotated[bool, _make_option("Take no column for the title.", "--no-title")] = False,
    where: Annotated[list[str] | None, _make_option("Only rows that meet this SQL condition.")] = None,
    grid: Annotated[bool, _make_option("A row for each user and a column for each item.", "--grid")] = False,
    baskets: Annotated[bool | None, _make_option("Whether each row is a basket of items.")] = None,
    keep_columns: Annotated[
        list[str] | None, _make_option("A column of order lines to store in the catalogue; may be repeated.")
    ] = None,
    guest: Annotated[str | None, _make_option("The user id that stands for all guests, such as 0.")] = None,
    no_guest: Annotated[bool, _make_option("Take every user id for one customer.", "--no-guest")] = False,
    header: Annotated[bool | None, _make_option("Whether the first row names the columns.")] = None,
    separator: Annotated[str | None, _make_option("What divides the cells.")] = None,
    encoding: Annotated[str | None, _make_option("Such as cp1251 or shift_jis.")] = None,
    sheet: Annotated[str | None, _make_option("The workbook's sheet.")] = None,
) -> Options:
    """Collect the options that apply only to input that cfsql reads itself."""
    return _convert_flags(locals() | {"where": join_conditions(where)})


def _convert_flags(flags: dict[str, Any]) -> Options:
    """Convert the flags that are present to keyword arguments: --no-time becomes time=False."""
    options: Options = {}
    for name, value in flags.items():
        if value is None:
            continue
        if value is False and name not in _THREE_STATE_OPTIONS:
            continue
        if name.startswith("no_"):
            options[name.removeprefix("no_")] = False
        else:
            options[name] = value
    return options
