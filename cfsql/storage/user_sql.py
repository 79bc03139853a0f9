"""A user's SQL and transactions: `Database.sql`, with its BEGIN and COMMIT, and `Database.transaction`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import duckdb

from cfsql.errors import ConfigError
from cfsql.storage.connection import Connection
from cfsql.storage.driver_errors import translate_errors
from cfsql.storage.pool import Pool, UserTransaction
from cfsql.validation import to_python_scalar

if TYPE_CHECKING:
    import pandas as pd

_COMMIT_PATTERN = r"(?i)\b(commit|end)\b"


@contextmanager
def open_user_transaction(pool: Pool) -> Iterator[None]:
    """Run this thread's calls in one transaction until the block ends. A nested block joins the outer one."""
    outer_transaction = pool.user_transaction
    with pool.acquire_write_lock(), pool.checkout() as (connection, file), connection.transaction():
        pool.pin_transaction(outer_transaction or UserTransaction(connection, file))
        try:
            yield
        finally:
            pool.pin_transaction(outer_transaction)


def execute_user_sql(pool: Pool, query: str, params: object) -> pd.DataFrame:
    """Return the result of `query`. A transaction that it leaves open pins the connection to this thread."""
    params = _convert_params(params)
    transaction = pool.user_transaction
    with ExitStack() as stack:
        connection, file = stack.enter_context(pool.checkout())
        with translate_errors():
            statements = connection.raw.extract_statements(query)
        if any(statement.type != duckdb.StatementType.SELECT for statement in statements):
            stack.enter_context(pool.acquire_write_lock())
            if transaction is None:
                # This runs before the lock is released, so that the next writer meets no uncommitted changes.
                stack.callback(_roll_back_if_open, connection)

        control_statements = [
            statement.query for statement in statements if statement.type == duckdb.StatementType.TRANSACTION
        ]
        if not control_statements:
            return connection.fetch_frame(query, params)
        first_control = control_statements[0].strip()
        if transaction is not None and transaction.resources is None:
            raise ConfigError(f"{first_control!r} cannot run in a transaction() block. Leave the block instead.")
        try:
            if transaction is not None and re.search(_COMMIT_PATTERN, first_control):
                connection.check_committable()
            result = connection.fetch_frame(query, params)
        finally:
            connection.detect_transaction()
            if not connection.in_transaction:
                pool.release_sql_transaction()
        if connection.in_transaction and transaction is None:
            pool.pin_transaction(UserTransaction(connection, file, stack.pop_all()))
        return result


def _convert_params(params: object) -> object:
    """Replace NumPy and pandas scalars in `params` by Python's."""
    if isinstance(params, Mapping):
        return {key: to_python_scalar(value) for key, value in params.items()}
    if isinstance(params, list | tuple):
        return [to_python_scalar(value) for value in params]
    return params


def _roll_back_if_open(connection: Connection) -> None:
    if connection.in_transaction:
        connection.roll_back()
