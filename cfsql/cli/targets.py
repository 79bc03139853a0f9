"""Commands that send a model to another system: export and deploy."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cfsql import ConfigError, Database, StoreError
from cfsql.cli.connections import add_connection_options, open_store
from cfsql.cli.load_options import add_column_options
from cfsql.cli.options import ModelName, StorePath
from cfsql.cli.output import print_message
from cfsql.cli.parsing import Options
from cfsql.cli.rule_options import add_rule_options, parse_rule_flags

SaveFlag = Annotated[bool, Option("--save", help="Also do this at the end of each refresh.")]


@add_connection_options
@add_rule_options
def export_model(
    db: StorePath,
    target: Annotated[str, Argument(help="A .csv or .parquet file, a URL, or env:NAME for a URL with a password.")],
    model: ModelName = "top",
    what: Annotated[str, Option(help="recommendations, neighbors, audiences or reranked.")] = "recommendations",
    table: Annotated[str | None, Option(help="The table to replace at a URL.")] = None,
    save: SaveFlag = False,
    remove: Annotated[bool, Option("--remove", help="Stop a saved export.")] = False,
    replace: Annotated[bool, Option("--replace", help="Empty a table that cfsql did not make.")] = False,
    n: Annotated[int | None, Option("-n", help="How many for each list; by default, as many as are stored.")] = None,
    *,
    rule_flags: Options,
    connection_options: Options,
) -> None:
    """Replace a file or an outside table with a model's stored rows."""
    if remove:
        with open_store(db, connection_options) as database:
            database.stop_export(target, table=table)
        return
    open_database = open_store if save else _open_writable_if_possible
    with open_database(db, connection_options) as database:
        options = parse_rule_flags(rule_flags, database)
        row_count = database.export(
            target, model=model, what=what, table=table, save=save, n=n, replace=replace, **options
        )
        print_message(f"Exported {row_count:,} {what}.")


def _open_writable_if_possible(path: Path, connection_options: Options) -> Database:
    """Open a store for writing, so that it records the export. Open a snapshot or a locked file read-only."""
    with suppress(StoreError):
        return open_store(path, connection_options | {"timeout": 0})
    return open_store(path, connection_options, read_only=True)


@add_connection_options
@add_column_options
def deploy_models(
    db: StorePath,
    target: Annotated[str, Argument(help="PostgreSQL's URL, or env:NAME for one with a password.")],
    models: Annotated[
        list[str] | None, Option("--model", "-m", help="top by default, or with --remove, all; may be repeated.")
    ] = None,
    history: Annotated[
        str | None, Option(help="The table or query there with the live rows; the saved source by default.")
    ] = None,
    save: SaveFlag = False,
    remove: Annotated[bool, Option("--remove", help="Take out what was deployed, and stop deploying it.")] = False,
    force: Annotated[bool, Option("--force", help="With --remove: stop even if the server is gone.")] = False,
    *,
    column_options: Options,
    connection_options: Options,
) -> None:
    """Install a model in PostgreSQL, as functions that score its live orders or ratings."""
    if remove and (history or save or column_options):
        raise ConfigError("--remove takes only --model and --force. Leave the other options out.")
    if force and not remove:
        raise ConfigError("--force goes with --remove. Leave it out.")
    unique_names = list(dict.fromkeys(models or []))
    with open_store(db, connection_options) as database:
        if remove:
            _undeploy_models(database, target, unique_names, force=force)
            return
        for name in unique_names or ["top"]:
            print_message(database.deploy(target, name, history, save, **column_options))


def _undeploy_models(database: Database, target: str, names: list[str], *, force: bool) -> None:
    """Remove the models in `names` from `target`, or every model if `names` is empty."""
    removed_names = []
    if not names:
        removed_names = database.undeploy(target, force=force)
    for name in names:
        removed_names += database.undeploy(target, name, force=force)
    if removed_names:
        print_message(f"Removed {', '.join(removed_names)}.")
    else:
        print_message("Stopped deploying. Nothing was removed there.")
