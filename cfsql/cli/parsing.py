"""Extensions of Typer: stricter argument parsing, and groups of options that several commands share."""

from __future__ import annotations

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

CommandFunction = Callable[..., None]
CommandDecorator = Callable[[CommandFunction], CommandFunction]
# Keyword arguments for the Python API.
Options = dict[str, Any]


class StrictCommand(TyperCommand):
    """A command that parses a negative number as an argument, and rejects a repeated single-value option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options_by_flag = {
            flag: parameter
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        }
        args = _protect_negative_arguments(args, options_by_flag)
        self._reject_repeated_options(ctx, args)
        return super().parse_args(ctx, args)

    def _reject_repeated_options(self, context: Any, tokens: list[str]) -> None:
        parser: Any = self.make_parser(context)
        _, _, parsed_parameters = parser.parse_args(args=list(tokens))
        for parameter, count in Counter(parsed_parameters).items():
            is_plain_flag = getattr(parameter, "is_flag", False) and not parameter.secondary_opts
            if count > 1 and not (parameter.multiple or is_plain_flag):
                message = f"It was given {count} times, and takes one value. Give it once."
                raise typer.BadParameter(message, context, parameter)


def _protect_negative_arguments(tokens: list[str], options_by_flag: dict[str, Any]) -> list[str]:
    """Return `tokens` with the arguments after `--`, if one of them is a negative number such as the id -5."""
    option_tokens: list[str] = []
    arguments: list[str] = []
    remaining = list(tokens)
    while remaining:
        token = remaining.pop(0)
        if token == "--":
            arguments += remaining
            break
        if token in options_by_flag and not options_by_flag[token].is_flag:
            value_count = options_by_flag[token].nargs
            option_tokens += [token, *remaining[:value_count]]
            del remaining[:value_count]
        elif re.match(r"-[^\d.]", token):
            option_tokens.append(token)
        else:
            arguments.append(token)
    if any(re.match(r"-[\d.]", argument) for argument in arguments):
        return [*option_tokens, "--", *arguments]
    return tokens


def define_option_group(parameter_name: str) -> Callable[[Callable[..., Options]], CommandDecorator]:
    """Turn a function into a decorator that adds the function's parameters to a command as options.

    The command receives the function's result in its parameter `parameter_name`.
    """

    def create_decorator(collect_options: Callable[..., Options]) -> CommandDecorator:
        group_parameters = inspect.signature(collect_options, eval_str=True).parameters

        def add_options(command: CommandFunction) -> CommandFunction:
            @functools.wraps(command)
            def run_command(**arguments: Any) -> None:
                group_arguments = {name: arguments.pop(name) for name in group_parameters}
                arguments[parameter_name] = collect_options(**group_arguments)
                command(**arguments)

            command_parameters = dict(inspect.signature(command, eval_str=True).parameters)
            del command_parameters[parameter_name]
            _replace_signature(run_command, [*command_parameters.values(), *group_parameters.values()])
            return run_command

        return add_options

    return create_decorator


def _replace_signature(wrapper: Any, parameters: list[inspect.Parameter]) -> None:
    """Make Typer read `parameters` from `wrapper`, and not the parameters of the wrapped function."""
    keyword_parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    wrapper.__signature__ = inspect.Signature(keyword_parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    del wrapper.__wrapped__
