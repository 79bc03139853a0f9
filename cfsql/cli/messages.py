"""Rewriting the library's messages, which name keyword arguments, so that they name command-line flags."""

from __future__ import annotations

import re

from cfsql import CollapseError, ConfigError, DataError

_GENERAL_OPTIONS = "history|metric|split|engine|tuned_in|table|user|item|rating|time|quantity|replace"
# These are also common words, so they count as options only in a message about a load.
_LOAD_OPTIONS = (
    "order|event|status|clock|title|scale|unrated|guest|grid|baskets|keep_columns|header"
    "|separator|encoding|decimal|day_first|sheet|skip_bad_rows"
)
# Quoted text comes from the user, and is never rewritten. An apostrophe within a word opens no quotation.
_QUOTED_TEXT = r'"[^"\n]*"|' + r"(?<!\w)'(?:[^'\\\n]|\\.)*'"
_IRREGULAR_FLAGS = {"day_first=True": "--day-first", "day_first=False": "--month-first", "with force": "with --force"}


def format_error(error: BaseException) -> str:
    if isinstance(error, DataError | ConfigError | CollapseError):
        return replace_keywords_with_flags(str(error), is_load_message=isinstance(error, DataError))
    return str(error)


def replace_keywords_with_flags(message: str, *, is_load_message: bool) -> str:
    """Return `message` with `user='x'` as `--user 'x'`, `header=False` as `--no-header`, and so on."""
    names = _GENERAL_OPTIONS
    if is_load_message:
        names += f"|{_LOAD_OPTIONS}"
    keyword = rf"(?<!\S)(?P<name>{names})=(?P<boolean>True|False|)(?=(?P<value_start>['\d-]?))"
    return re.sub(f"with force|{_QUOTED_TEXT}|{keyword}", _format_flag, message)


def _format_flag(match: re.Match[str]) -> str:
    text = match.group()
    if text in _IRREGULAR_FLAGS:
        return _IRREGULAR_FLAGS[text]
    if match["name"] is None:  # quoted text
        return text
    name = match["name"].replace("_", "-")
    if match["boolean"] == "False":
        return f"--no-{name}"
    if not match["boolean"] and match["value_start"]:
        return f"--{name} "
    return f"--{name}"
