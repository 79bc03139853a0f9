"""Translating Spark's exceptions into cfsql's, with secrets redacted."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from cfsql.errors import CfsqlError, ConfigError, LimitError, QueryError

MAX_CAUSE_LENGTH = 500
_TASK_FAILURE_CAUSE = re.compile(r"most recent failure: (?:Lost task .*?\): )?(.*)")
_GRPC_CAUSE = re.compile(r'details = "(.*)"')


def redact_secrets(text: str, connect_url: str | None = None) -> str:
    """Return `text` without tokens, URL passwords, or the values of the parameters of `connect_url`."""
    secrets = {os.environ.get("SPARK_CONNECT_AUTHENTICATE_TOKEN", "")}
    _, *parameters = (connect_url or "").split(";")
    for parameter in parameters:
        if not parameter.startswith("use_ssl="):
            value = parameter.split("=", 1)[-1]
            secrets |= {value, unquote(value)}
    for secret in sorted(secrets - {""}, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"(://[^/:@\s]+):[^/@\s]+@", r"\1:***@", text)
    return re.sub(r"(?i)(token=|bearer )[^;\s]+", r"\1***", text)


@contextmanager
def translate_errors(activity: str, connect_url: str | None = None) -> Iterator[None]:
    """Raise Spark's failures as one line that names the `activity`, with no Java stack trace."""
    try:
        yield
    except Exception as error:
        if not _is_spark_error(error, connect_url):
            raise
        message = redact_secrets(str(error), connect_url)
        may_have_secrets = connect_url is not None or message != str(error)
        raise _build_error(activity, message) from (None if may_have_secrets else error)


def _is_spark_error(error: Exception, connect_url: str | None) -> bool:
    package, _, _ = type(error).__module__.partition(".")
    if package in ("pyspark", "py4j", "grpc"):
        return True
    # A driver that has exited refuses the connection, and a malformed URL is a ValueError that quotes it.
    return isinstance(error, ConnectionError) or (connect_url is not None and isinstance(error, ValueError))


def _extract_cause(message: str) -> str:
    if match := _TASK_FAILURE_CAUSE.search(message) or _GRPC_CAUSE.search(message):
        return match[1]
    lines = [line.strip(" :\t") for line in message.splitlines() if line.strip()]
    if not lines:
        return "the exception has no message"
    if len(lines) > 1 and lines[0].startswith("An error occurred while calling"):
        return lines[1]
    return lines[0]


def _build_error(activity: str, message: str) -> CfsqlError:
    cause = _extract_cause(message)[:MAX_CAUSE_LENGTH].rstrip(".")
    summary = f"Spark failed while {activity}: {cause}."
    if "OutOfMemory" in message:
        return LimitError(
            f"{summary} Give Spark more memory, raise spark.sql.shuffle.partitions, or set keep and max_interactions."
        )
    if "JAVA_GATEWAY_EXITED" in message:
        return ConfigError(f"{summary} Check the master's URL, and that Java is version 17 or later.")
    return QueryError(f"{summary} Check that the cluster is running, and that all its machines can read the data.")
