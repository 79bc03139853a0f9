"""Single arguments and options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cfsql.cli.output import OutputFormat

StorePath = Annotated[Path, Argument(metavar="DB", help="The DuckDB file.", show_default=False)]
ModelName = Annotated[str, Option("--model", "-m", help="The model's name.")]
ListLength = Annotated[int, Option("-n", help="How many for each list.")]
FormatOption = Annotated[OutputFormat, Option("--format", help="How to print.")]
EngineName = Annotated[str, Option("--engine", help="auto, sql, kernel or spark.")]
SettingAssignments = Annotated[list[str] | None, Option("--set", help="SETTING=VALUE; may be repeated.")]


def make_option(panel: str, help_text: str, *flags: str) -> Any:
    """Return a Typer option that `--help` lists under the heading `panel`, without its default."""
    return Option(*flags, help=help_text, rich_help_panel=panel, show_default=False)


def join_conditions(conditions: list[str] | None) -> str | None:
    """Combine the values of a repeated --where with AND."""
    if not conditions:
        return None
    if len(conditions) == 1:
        return conditions[0]
    # The line break ends a trailing SQL comment.
    return " AND ".join(f"({condition}\n)" for condition in conditions)
