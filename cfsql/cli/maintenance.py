"""Commands that inspect and maintain a store: status, sql and upgrade."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from typing import Annotated

import duckdb
import typer
from typer import Option

from cfsql import FORMAT, ConfigError
from cfsql.cli.connections import add_connection_options, open_store
from cfsql.cli.options import FormatOption, StorePath
from cfsql.cli.output import OutputFormat, print_frame, print_json, print_message
from cfsql.cli.parsing import Options
from cfsql.cli.values import parse_age

UNHEALTHY_EXIT_CODE = 12


@add_connection_options
def print_status(
    db: StorePath,
    max_age: Annotated[
        str | None, Option(help=f"Such as 26h. Exit {UNHEALTHY_EXIT_CODE} if older, or if the last refresh failed.")
    ] = None,
    max_data_age: Annotated[
        str | None, Option(help=f"Exit {UNHEALTHY_EXIT_CODE} if the newest event is older.")
    ] = None,
    output_format: FormatOption = OutputFormat.table,
    *,
    connection_options: Options,
) -> None:
    """Each model's age and pending changes, and the last error."""
    import pandas as pd

    age_limits = {}
    if max_age is not None:
        age_limits["max_age"] = parse_age("--max-age", max_age)
    if max_data_age is not None:
        age_limits["max_data_age"] = parse_age("--max-data-age", max_data_age)
    with open_store(db, connection_options, read_only=True) as database:
        status = database.status()
    problems = status.problems(**age_limits) if age_limits else []
    if output_format == OutputFormat.json:
        print_json(dataclasses.asdict(status) | {"problems": problems})
    elif output_format == OutputFormat.csv:
        print_frame(pd.DataFrame(status.models), output_format)
    else:
        print_message(status)
    if problems:
        print_message(f"Unhealthy: {'; '.join(problems)}.", to_stderr=True)
        raise typer.Exit(UNHEALTHY_EXIT_CODE)


@add_connection_options
def run_sql(
    db: StorePath, query: str, output_format: FormatOption = OutputFormat.table, *, connection_options: Options
) -> None:
    """Run SQL. The file is opened for writing only if a statement needs that."""
    statement_types = {"SELECT"}
    with suppress(duckdb.Error):  # executing the query raises the same error, as a QueryError
        statement_types = {statement.type.name for statement in duckdb.extract_statements(query)}
    if not statement_types:
        raise ConfigError('The query is empty. Try "SELECT * FROM cf_models".')
    with open_store(db, connection_options, read_only=statement_types <= {"SELECT", "EXPLAIN"}) as database:
        rows = database.sql(query)
    print_frame(rows, output_format)


@add_connection_options
def upgrade_store(db: StorePath, *, connection_options: Options) -> None:
    """Bring a file to this version's format. Any command that writes does so too."""
    open_store(db, connection_options).close()
    print_message(f"{db} is at format {FORMAT}.")
