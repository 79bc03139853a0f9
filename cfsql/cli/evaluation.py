"""Commands that measure models on a test split: evaluate and tune."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from cfsql.cli.connections import add_connection_options, open_store
from cfsql.cli.options import EngineName, FormatOption, ListLength, ModelName, StorePath
from cfsql.cli.output import OutputFormat, print_frame, print_summary, show_progress
from cfsql.cli.parsing import Options, define_option_group


@define_option_group("evaluation_options")
def add_evaluation_options(
    metric: Annotated[str | None, Option(help="ndcg, precision, recall, hit_rate, mrr, rmse or mae.")] = None,
    n: ListLength = 10,
    relevant: Annotated[float | None, Option(help="The lowest rating that is a hit.")] = None,
    split: Annotated[str, Option(help="auto, future, time, random, kfold, order or next.")] = "auto",
    holdout: Annotated[float | None, Option(help="The share of rows to hold out.")] = None,
    seed: Annotated[int, Option(help="For random splits.")] = 0,
    engine: EngineName = "auto",
) -> Options:
    return dict(locals())


@add_connection_options
@add_evaluation_options
def evaluate_models(
    db: StorePath,
    models: Annotated[list[str] | None, Option("--model", "-m", help="top by default; repeat it to compare.")] = None,
    cutoff: Annotated[str | None, Option(help="Learn up to this time, as in 2024-01-31.")] = None,
    horizon: Annotated[str | None, Option(help="Judge on this long after it, as in 30d.")] = None,
    windows: Annotated[int, Option(help="Repeat at this many cutoffs, going back.")] = 1,
    folds: Annotated[int | None, Option(help="Split into this many folds; 5 for --split kfold.")] = None,
    test: Annotated[str | None, Option(help="A file of test rows, in place of a split.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML page with plots here.")] = None,
    output_format: FormatOption = OutputFormat.table,
    *,
    evaluation_options: Options,
    connection_options: Options,
) -> None:
    """Judge a model on held-out rows, beside a baseline. Nothing stored changes."""
    names = models or ["top"]
    with open_store(db, connection_options, read_only=True) as database, show_progress() as progress:
        result = database.evaluate(
            names if len(names) > 1 else names[0],
            cutoff=cutoff,
            horizon=horizon,
            windows=windows,
            folds=folds,
            test=test,
            report=report,
            progress=progress,
            **evaluation_options,
        )
    print_frame(result.metrics.reset_index(), output_format)
    print_summary(result.summary, output_format)


@add_connection_options
@add_evaluation_options
def tune_model(
    db: StorePath,
    model: ModelName = "top",
    save: Annotated[bool, Option(help="Keep the winner for the next refresh.")] = True,
    output_format: FormatOption = OutputFormat.table,
    *,
    evaluation_options: Options,
    connection_options: Options,
) -> None:
    """Search for better settings on held-out rows."""
    with open_store(db, connection_options, read_only=not save) as database, show_progress() as progress:
        result = database.tune(model, save=save, progress=progress, **evaluation_options)
    print_frame(result.trials, output_format)
    print_summary(f"{model}: {result.reason}", output_format)
