"""Provides the base class of server connectors, which reconnects and redacts passwords from errors."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from dmql.connectors.connector import Connector
from dmql.errors import Error


@dataclass(frozen=True)
class ConnectionUrl:
    """A parsed server URL. An omitted part is empty, so the driver's environment supplies it."""

    addresses: tuple[tuple[str, str], ...]
    """The host and port of each server, in the order in which to try them."""
    database: str
    user: str
    password: str = field(repr=False)
    options: dict[str, str] = field(repr=False)

    def redact_password(self, text: str) -> str:
        secrets = [self.password, *(value for name, value in self.options.items() if "password" in name)]
        for secret in filter(None, secrets):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


class ServerConnector(Connector):
    driver_errors: tuple[type[Exception], ...]

    def __init__(self, url: ConnectionUrl) -> None:
        self.url = url
        self._connection: Any = None
        self._is_in_transaction = False

    @abstractmethod
    def _create_connection(self) -> Any:
        """Return a DB-API connection."""

    @abstractmethod
    def _begin_transaction(self, connection: Any) -> None:
        """Begin a read-only snapshot."""

    @abstractmethod
    def _rollback_transaction(self, connection: Any) -> None: ...

    @abstractmethod
    def _format_error(self, error: Exception) -> str: ...

    @contextmanager
    def _use_connection(self) -> Iterator[Any]:
        """Yield the connection, and drop it after any failure so that the next statement reconnects."""
        is_new = self._connection is None
        try:
            if is_new:
                self._connection = self._create_connection()
                is_new = False
            if not self._is_in_transaction:
                self._begin_transaction(self._connection)
                self._is_in_transaction = True
            yield self._connection
        except self.driver_errors as error:
            self.close()
            reason = self.url.redact_password(" ".join(self._format_error(error).split()))
            if is_new:
                raise Error(f"cannot connect to {self.product}: {reason}") from None
            hint = "if the connection was lost, run the statement again: it reconnects"
            raise Error(f"{self.product} failed: {reason}", hint=hint) from None
        except BaseException:
            self.close()
            raise

    def _fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        with self._use_connection() as connection, connection.cursor() as cursor:
            cursor.execute(query)
            return list(cursor.fetchall())

    def finish_statement(self) -> None:
        if self._is_in_transaction:
            with suppress(Error), self._use_connection() as connection:
                self._rollback_transaction(connection)
                self._is_in_transaction = False

    def close(self) -> None:
        connection, self._connection, self._is_in_transaction = self._connection, None, False
        if connection is not None:
            with suppress(*self.driver_errors):
                connection.close()


def build_missing_driver_error(name: str | None, extra: str) -> Error:
    return Error(f"the driver `{name}` is not installed", hint=f'run `pip install ".[{extra}]"` in dmql\'s directory')
