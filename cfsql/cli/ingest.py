"""Commands that write data: load, source, rate, record, dismiss and forget."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

from typer import Argument, Option

from cfsql import ConfigError
from cfsql.cli.connections import add_connection_options, open_or_create_store, open_store
from cfsql.cli.load_options import add_column_options, add_file_options
from cfsql.cli.messages import replace_keywords_with_flags
from cfsql.cli.options import FormatOption, StorePath
from cfsql.cli.output import OutputFormat, print_json, print_message
from cfsql.cli.parsing import Options

# These apply to --items even when there is a FILE.
_CATALOG_OPTIONS = ("title", "keep_columns")


@add_connection_options
@add_file_options
@add_column_options
def load_files(
    db: StorePath,
    file: Annotated[str | None, Argument(help="Ratings or orders: a file, a quoted glob, or - for stdin.")] = None,
    items: Annotated[str | None, Option(help="A catalogue, with titles and any other columns.")] = None,
    output_format: FormatOption = OutputFormat.table,
    *,
    column_options: Options,
    file_options: Options,
    connection_options: Options,
) -> None:
    """Add or update ratings and the catalogue. Reading options apply to FILE, or without one, to --items."""
    if file is None and items is None:
        raise ConfigError(
            "There is nothing to load. Name the database and then a file, as in `cfsql load shop.duckdb orders.csv`, "
            "or a catalogue with --items."
        )
    options = column_options | file_options
    if file is None:
        catalog_options = options
    else:
        catalog_options = {name: options.pop(name) for name in _CATALOG_OPTIONS if name in options}
    reports = []
    with open_or_create_store(db, connection_options) as database, database.transaction():
        if file is not None:
            reports.append(database.load_ratings(file, **options))
        if items is not None:
            reports.append(database.load_items(items, **catalog_options))
    if output_format == OutputFormat.json:
        print_json({report.kind: dataclasses.asdict(report) for report in reports})
    else:
        print_message(replace_keywords_with_flags("\n".join(map(str, reports)), is_load_message=True))


@add_connection_options
@add_file_options
@add_column_options
def set_source(
    db: StorePath,
    kind: Annotated[str, Argument(help="ratings or items.")],
    source: Annotated[str | None, Argument(help="A table, query, quoted glob, URL, or env:NAME.")] = None,
    table: Annotated[str | None, Option(help="The table at a URL.")] = None,
    query: Annotated[str | None, Option(help="The query to run at a URL.")] = None,
    remove: Annotated[bool, Option("--remove", help="Stop reading the source. Its rows stay.")] = False,
    *,
    column_options: Options,
    file_options: Options,
    connection_options: Options,
) -> None:
    """Save where each refresh reads ratings or the catalogue from."""
    if (source is None) != remove:
        raise ConfigError("Name a source, or pass --remove, but not both.")
    remote_options: dict[str, Any] = {}
    if table is not None:
        remote_options["table"] = table
    if query is not None:
        remote_options["query"] = query
    with open_or_create_store(db, connection_options) as database:
        database.set_source(kind, source, **remote_options, **column_options, **file_options)
    if remove:
        print_message(f"Removed the source of {kind}.")
    else:
        print_message(f"Saved. Each refresh will read the {kind} from there.")


@add_connection_options
def rate_item(
    db: StorePath,
    user: str,
    item: str,
    rating: Annotated[float | None, Argument()] = None,
    *,
    connection_options: Options,
) -> None:
    """Record one rating, or without a number, a purchase."""
    with open_store(db, connection_options) as database:
        database.rate(user, item, rating)


@add_connection_options
def record_event(
    db: StorePath,
    user: Annotated[str, Argument(help="The user, or '' for a guest or an anonymous visitor.")],
    item: str,
    event: Annotated[str, Option(help="Such as view, cart, purchase or refund.")] = "purchase",
    quantity: Annotated[float | None, Option(help="How many, 1 by default; a negative number is a return.")] = None,
    order: Annotated[str | None, Option(help="The order's id.")] = None,
    session: Annotated[str | None, Option(help="The session's id.")] = None,
    timestamp: Annotated[str | None, Option("--at", help="When, as in 2024-01-31T09:30; now by default.")] = None,
    *,
    connection_options: Options,
) -> None:
    """Record one event."""
    with open_store(db, connection_options) as database:
        database.record(user or None, item, event=event, quantity=quantity, order=order, session=session, at=timestamp)


@add_connection_options
@add_file_options
@add_column_options
def dismiss_items(
    db: StorePath,
    user_id: Annotated[str | None, Argument(metavar="USER", show_default=False)] = None,
    items: Annotated[list[str] | None, Argument(show_default=False)] = None,
    pairs: Annotated[str | None, Option(help="A file of users and items, such as an export, or - for stdin.")] = None,
    until: Annotated[str | None, Option(help="A time, or a length such as 8w; for good by default.")] = None,
    *,
    column_options: Options,
    file_options: Options,
    connection_options: Options,
) -> None:
    """Stop offering some items to a user. Reading options apply to --pairs."""
    has_only_arguments = bool(items) and pairs is None
    has_only_file = pairs is not None and user_id is None
    if not (has_only_arguments or has_only_file):
        raise ConfigError("Name a user and items, as in `cfsql dismiss DB 196 242`, or a file with --pairs.")
    with open_store(db, connection_options) as database:
        pair_count = database.dismiss(pairs or {user_id: items}, until, **column_options, **file_options)
    noun = "pair" if pair_count == 1 else "pairs"
    print_message(f"Dismissed {pair_count:,} {noun}.")


@add_connection_options
def forget_user(db: StorePath, user: str, *, connection_options: Options) -> None:
    """Remove a user for good. Snapshots follow at the next refresh."""
    with open_store(db, connection_options) as database:
        item_count = database.forget_user(user)
    if item_count:
        print_message(
            f"Forgot user {user!r}, who had {item_count:,} items. Snapshots and exports follow at the next refresh."
        )
