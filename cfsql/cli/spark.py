"""`cfsql spark build` and `cfsql spark import`, and the options that select a Spark cluster."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cfsql.cli.connections import add_connection_options
from cfsql.cli.load_options import add_column_options
from cfsql.cli.options import FormatOption, SettingAssignments, StorePath
from cfsql.cli.output import OutputFormat, print_report
from cfsql.cli.parsing import Options
from cfsql.cli.values import parse_settings

if TYPE_CHECKING:
    from cfsql.spark import Spark

MasterUrl = Annotated[str | None, Option(help="Such as yarn or spark://host:7077.", rich_help_panel="Spark")]
RemoteUrl = Annotated[str | None, Option(help="A Spark Connect URL; SPARK_REMOTE by default.", rich_help_panel="Spark")]
StagingDirectory = Annotated[str | None, Option(help="A directory that the cluster shares.", rich_help_panel="Spark")]


def open_spark_engine(
    master: str | None, remote: str | None, staging: str | None
) -> AbstractContextManager[Spark | None]:
    """Return a context manager for the Spark engine that the options select. It yields None if all are None."""
    if master is None and remote is None and staging is None:
        return nullcontext()
    from cfsql.spark import Spark

    return Spark(master=master, remote=remote, staging=staging)


@add_column_options
def build_model(
    ratings: Annotated[str, Argument(help="Parquet at a path or URL, or table:NAME.")],
    output: Annotated[str, Argument(help="A directory at a path or URL, or table:NAME for NAME_neighbors and so on.")],
    model: Annotated[
        str | None, Option("--preset", "--model", "-m", help="also_bought by default; with --tuned-in, top.")
    ] = None,
    tuned_in: Annotated[Path | None, Option(help="A DuckDB file, whose model gives the settings.")] = None,
    assignments: SettingAssignments = None,
    replace: Annotated[bool, Option("--replace", help="Overwrite an earlier build at OUTPUT.")] = False,
    master: MasterUrl = None,
    remote: RemoteUrl = None,
    output_format: FormatOption = OutputFormat.table,
    *,
    column_options: Options,
) -> None:
    """Write a model's neighbours and recommendations, without passing them through this machine."""
    from cfsql import spark

    if not model:
        model = "top" if tuned_in else "also_bought"
    settings = parse_settings(assignments)
    with spark.Spark(master=master, remote=remote) as engine:
        report = spark.build(
            ratings, output, model, spark=engine, replace=replace, tuned_in=tuned_in, changes=settings, **column_options
        )
    print_report(report, output_format)


@add_connection_options
def import_build(
    db: StorePath,
    results: Annotated[str, Argument(help="The OUTPUT of `cfsql spark build`.")],
    model: Annotated[str, Option("--model", "-m", help="The name to serve it under.")] = "top",
    master: MasterUrl = None,
    remote: RemoteUrl = None,
    staging: StagingDirectory = None,
    output_format: FormatOption = OutputFormat.table,
    *,
    connection_options: Options,
) -> None:
    """Take a build's results and ratings into a file, all or nothing. A local directory needs no Spark."""
    from cfsql.spark import import_results

    with open_spark_engine(master, remote, staging) as engine:
        report = import_results(db, results, model, spark=engine, **connection_options)
    print_report(report, output_format)
