"""Commands that define and build models: define, drop and refresh."""

from __future__ import annotations

import dataclasses
import sys
from datetime import datetime
from difflib import get_close_matches
from typing import Annotated, Any

from typer import Option

import cfsql
from cfsql import PRESETS, CfsqlError, ConfigError, Model
from cfsql.cli.connections import add_connection_options, open_store
from cfsql.cli.options import EngineName, FormatOption, SettingAssignments, StorePath
from cfsql.cli.output import OutputFormat, print_json, print_message, show_progress
from cfsql.cli.parsing import Options
from cfsql.cli.spark import MasterUrl, RemoteUrl, StagingDirectory, open_spark_engine
from cfsql.cli.values import parse_settings


@add_connection_options
def define_model(
    db: StorePath,
    name: str,
    preset: Annotated[str | None, Option(help=f"Start from one of: {', '.join(PRESETS)}.")] = None,
    assignments: SettingAssignments = None,
    *,
    connection_options: Options,
) -> None:
    """Save a model for the next refresh. Without --preset, change the model of that name."""
    with open_store(db, connection_options) as database:
        settings = parse_settings(assignments, database)
        if preset:
            model = Model.preset(preset, **settings)
        else:
            model = _get_base_model(name, database.models()).replace(**settings)
        database.define(name, model)
    print_message(f"{name} = {model!r}\nIt takes effect at the next refresh.")


def _get_base_model(name: str, models: dict[str, Model]) -> Model:
    """Return the model that `define` changes when it has no --preset. Reject a probable typo in `name`."""
    if name in models:
        return models[name]
    similar_names = get_close_matches(name, models, n=1, cutoff=0.75)
    if similar_names:
        raise ConfigError(f"There is no model {name!r}. Did you mean {similar_names[0]!r}? To add one, give --preset.")
    # The default models, such as `top`, are not defined until the first rows are loaded.
    if PRESETS.get(name, {}).get("auto"):
        return Model.preset(name)
    return Model()


@add_connection_options
def drop_model(db: StorePath, name: str, *, connection_options: Options) -> None:
    """Remove a model, with its tables, views, macros and saved exports."""
    with open_store(db, connection_options) as database:
        database.drop(name)
    print_message(f"Dropped {name}.")


@add_connection_options
def refresh_models(
    db: StorePath,
    model: Annotated[str | None, Option("--model", "-m", help="Only this model.")] = None,
    engine: EngineName = "auto",
    force: Annotated[bool, Option("--force", help="Rebuild regardless, and accept a collapse.")] = False,
    publish: Annotated[str | None, Option(help="A path for readers; remembered. '' stops publishing.")] = None,
    master: MasterUrl = None,
    remote: RemoteUrl = None,
    staging: StagingDirectory = None,
    output_format: FormatOption = OutputFormat.table,
    *,
    connection_options: Options,
) -> None:
    """Build whatever has changed and swap it in. Other processes can write meanwhile."""
    try:
        if engine != "spark" and (master, remote, staging) != (None, None, None):
            raise ConfigError(f"--master, --remote and --staging do nothing for --engine {engine}. Add --engine spark.")
        with open_spark_engine(master, remote, staging) as spark, show_progress() as progress:
            report = cfsql.refresh(
                db, model, engine=spark or engine, force=force, publish=publish, progress=progress, **connection_options
            )
    except CfsqlError as error:
        failure = {"status": "failed", "error": str(error), "exit_code": error.exit_code}
        _print_refresh_report(error.report, failure, output_format)
        raise
    _print_refresh_report(report, {"status": "built" if report.changed else "unchanged"}, output_format)


def _print_refresh_report(report: Any, outcome: dict[str, Any], output_format: OutputFormat) -> None:
    """Print `report`, which is None after an early failure. Only JSON includes the fields of `outcome`."""
    if output_format == OutputFormat.json:
        report_fields = dataclasses.asdict(report) if report else {}
        print_json(outcome | report_fields)
        return
    if not report:
        return
    if sys.stdout.isatty():
        print_message(report)
        return
    # Redirected output is usually a log file.
    timestamp = datetime.now().astimezone().isoformat(timespec="seconds")
    print_message("\n".join(f"{timestamp} {line}" for line in str(report).split("\n")))
