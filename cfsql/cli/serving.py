"""Commands that query a model: such as recommend and similar. They also work on a published snapshot."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cfsql import ConfigError
from cfsql.cli.connections import add_connection_options, open_store
from cfsql.cli.load_options import add_column_options, add_file_options
from cfsql.cli.options import FormatOption, ListLength, ModelName, StorePath
from cfsql.cli.output import OutputFormat, print_frame, print_message, print_summary
from cfsql.cli.parsing import Options
from cfsql.cli.rule_options import add_rule_options, parse_rule_flags
from cfsql.cli.values import parse_basket, parse_item_ids


@add_connection_options
@add_rule_options
def recommend_items(
    db: StorePath,
    users: Annotated[list[str] | None, Argument(help="User ids; none means everyone.", show_default=False)] = None,
    n: ListLength = 10,
    model: ModelName = "top",
    basket: Annotated[list[str] | None, Option(help="An anonymous user's items: 50,181 or 50=5,181=2 or ''.")] = None,
    output_format: FormatOption = OutputFormat.table,
    *,
    rule_flags: Options,
    connection_options: Options,
) -> None:
    """The best items for some users, for everyone, or for an anonymous user's basket."""
    if users and basket is not None:
        raise ConfigError("--basket is for an anonymous user, so it cannot go with a user id. Give only one.")
    with open_store(db, connection_options, read_only=True) as database:
        options = parse_rule_flags(rule_flags, database)
        if basket is not None:
            recommendations = database.recommend_for(parse_basket(basket, database), n, model, **options)
        elif users and len(users) == 1:
            recommendations = database.recommend(users[0], n, model, **options)
        else:
            recommendations = database.recommend(users or None, n, model, **options)
        is_personalized = database.models()[model].similarity is not None
    print_frame(recommendations, output_format)
    if recommendations.empty:
        print_message("The list is empty: every item is filtered out, or the user has it already.", to_stderr=True)
    elif users and is_personalized and (recommendations.source == "popular").all():
        print_message("These are only best-sellers. The user may be unknown; for items, use --basket.", to_stderr=True)


@add_connection_options
@add_rule_options
def rerank_items(
    db: StorePath,
    user_id: Annotated[str | None, Argument(metavar="USER", show_default=False)] = None,
    items: Annotated[list[str] | None, Argument(help="The items to put in order.", show_default=False)] = None,
    pairs: Annotated[Path | None, Option(help="A file of users, each with the items to put in order.")] = None,
    model: ModelName = "top",
    output_format: FormatOption = OutputFormat.table,
    *,
    rule_flags: Options,
    connection_options: Options,
) -> None:
    """Some items, such as search results, in the best order for a user."""
    if bool(items) == (pairs is not None):
        raise ConfigError("Name a user and items, as in `cfsql rerank DB 196 50 181`, or a file with --pairs.")
    with open_store(db, connection_options, read_only=True) as database:
        options = parse_rule_flags(rule_flags, database)
        reranked = database.rerank(user_id, pairs or parse_item_ids(items or [], database), model, **options)
    print_frame(reranked, output_format)


@add_connection_options
@add_rule_options
def recommend_users(
    db: StorePath,
    items: Annotated[list[str], Argument(help="Item ids.", show_default=False)],
    n: ListLength = 10,
    model: ModelName = "top",
    output_format: FormatOption = OutputFormat.table,
    *,
    rule_flags: Options,
    connection_options: Options,
) -> None:
    """The users for whom an item scores highest."""
    with open_store(db, connection_options, read_only=True) as database:
        options = parse_rule_flags(rule_flags, database)
        audiences = database.recommend_users(parse_item_ids(items, database), n, model, **options)
    print_frame(audiences, output_format)
    if audiences.empty:
        print_message("No user has a score for that item, or the rules leave all of them out.", to_stderr=True)


@add_connection_options
@add_file_options
@add_column_options
def predict_ratings(
    db: StorePath,
    user_id: Annotated[str | None, Argument(metavar="USER", show_default=False)] = None,
    items: Annotated[list[str] | None, Argument(help="None means all that the user has not rated.")] = None,
    pairs: Annotated[str | None, Option(help="A file of users and items, or - for stdin.")] = None,
    model: ModelName = "stars",
    output_format: FormatOption = OutputFormat.table,
    *,
    column_options: Options,
    file_options: Options,
    connection_options: Options,
) -> None:
    """Predicted ratings. Reading options apply to --pairs."""
    if (user_id is None) == (pairs is None):
        raise ConfigError("Name a user and items, as in `cfsql predict DB 196 242`, or a file with --pairs.")
    with open_store(db, connection_options, read_only=True) as database:
        if pairs is not None:
            predictions = database.predict(pairs, model=model, **column_options, **file_options)
        elif items:
            predictions = database.predict([(user_id, item_id) for item_id in items], model=model)
        else:
            predictions = database.complete(user_id, model=model)
    print_frame(predictions, output_format)


@add_connection_options
@add_rule_options
def find_similar(
    db: StorePath,
    query_id: Annotated[str, Argument(metavar="ID", help="An item, or with --users, a user.")],
    users: Annotated[bool, Option("--users", "--user", help="Compare users.")] = False,
    n: ListLength = 10,
    model: Annotated[str | None, Option("--model", "-m", help="By default top, or live for users.")] = None,
    output_format: FormatOption = OutputFormat.table,
    *,
    rule_flags: Options,
    connection_options: Options,
) -> None:
    """The nearest items or users."""
    with open_store(db, connection_options, read_only=True) as database:
        definition = database.models().get(model or "")
        options = parse_rule_flags(rule_flags, database)
        if users or (definition is not None and definition.by == "user"):
            neighbors = database.similar_users(query_id, n, model, **options)
        else:
            neighbors = database.similar_items(query_id, n, model or "top", **options)
    print_frame(neighbors, output_format)
    if neighbors.empty and not rule_flags:
        message = f"{query_id!r} has no neighbours: it is unknown, or has nothing in common with another."
        print_message(message, to_stderr=True)


@add_connection_options
def explain_score(
    db: StorePath,
    user: str,
    item: str,
    model: ModelName = "top",
    output_format: FormatOption = OutputFormat.table,
    *,
    connection_options: Options,
) -> None:
    """What one score is made of."""
    with open_store(db, connection_options, read_only=True) as database:
        contributions = database.explain(user, item, model)
    print_frame(contributions, output_format)
    offset = contributions.attrs["offset"]
    score = contributions.attrs["score"]
    print_summary(f"score {score:.4f} = offset {offset:.4f} + contributions {score - offset:.4f}", output_format)
    print_summary(f"This is the model {model}. The offset is its score before any neighbour counts.", output_format)
