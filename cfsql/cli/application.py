"""The table of commands. `--help` lists them in this order, with each function's docstring as its description."""

from __future__ import annotations

import typer

from cfsql.cli import demo, evaluation, ingest, maintenance, models, serving, spark, targets
from cfsql.cli.parsing import CommandFunction, StrictCommand

COMMANDS: dict[str, CommandFunction] = {
    "demo": demo.run_demo,
    "load": ingest.load_files,
    "source": ingest.set_source,
    "define": models.define_model,
    "drop": models.drop_model,
    "rate": ingest.rate_item,
    "record": ingest.record_event,
    "dismiss": ingest.dismiss_items,
    "forget": ingest.forget_user,
    "refresh": models.refresh_models,
    "tune": evaluation.tune_model,
    "export": targets.export_model,
    "deploy": targets.deploy_models,
    "upgrade": maintenance.upgrade_store,
    "recommend": serving.recommend_items,
    "rerank": serving.rerank_items,
    "recommend-users": serving.recommend_users,
    "predict": serving.predict_ratings,
    "similar": serving.find_similar,
    "explain": serving.explain_score,
    "evaluate": evaluation.evaluate_models,
    "status": maintenance.print_status,
    "sql": maintenance.run_sql,
}
SPARK_COMMANDS: dict[str, CommandFunction] = {
    "build": spark.build_model,
    "import": spark.import_build,
}


def _register_commands(group: typer.Typer, commands: dict[str, CommandFunction]) -> None:
    for name, function in commands.items():
        group.command(name, cls=StrictCommand)(function)


def _create_app() -> typer.Typer:
    root_group = typer.Typer(
        help="Collaborative filtering that lives in a DuckDB file. Start with `cfsql demo`.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    _register_commands(root_group, COMMANDS)
    spark_group = typer.Typer(help="Build on Apache Spark, from and to tables or Parquet.", no_args_is_help=True)
    _register_commands(spark_group, SPARK_COMMANDS)
    root_group.add_typer(spark_group, name="spark")
    return root_group


app = _create_app()
