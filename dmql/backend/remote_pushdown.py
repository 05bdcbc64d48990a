"""Declares the remote pushdown rewrite, which `dmql.connectors` implements and installs on a database."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dmql.backend.columns import Column
from dmql.backend.engine import Parameters
from dmql.backend.foreign_keys import ForeignKey
from dmql.common.sql import Expression


@dataclass(frozen=True)
class RemoteFetch:
    """A query at a source, with its row count and duration once it has run."""

    source_label: str
    query: str
    row_count: int = 0
    seconds: float = 0
    max_rows: int | None = None
    """The row limit, if the query collects rows from a cluster."""


class RemotePushdown(Protocol):
    fetches: list[RemoteFetch]
    notes: dict[str, None]
    """Like `fetches`, these are of the current statement."""

    def rewrite_statement(self, text: str, parameters: Parameters) -> str:
        """Fetch the remote data that `text` reads and return the statement rewritten for DuckDB."""

    def plan_pushdown(self, query: Expression, parameters: Parameters) -> tuple[list[RemoteFetch], Expression] | None:
        """Return the remote queries and the residual DuckDB query, or None if `query` is entirely local."""

    def has_remote_table(self, query: Expression) -> bool: ...

    def has_cluster_table(self, query: Expression, parameters: Parameters) -> bool: ...

    def to_distributed_query(self, query: Expression, parameters: Parameters) -> Any | None:
        """Return a `DistributedQuery` if a cluster can evaluate all the joins, filters and expressions of `query`."""

    def create_derived_table(self, source: Any, query: str, columns: Sequence[Column]) -> Expression:
        """Return a table reference for `query`, in the dialect of connector `source`, until the statement ends."""

    def refresh_tables(self) -> list[str]:
        """Update the stub views of every source, and return the sources' lowercase names."""

    def list_foreign_keys(self) -> list[ForeignKey]:
        """Return the foreign keys of every source, between its stub views. Call `refresh_tables` first."""

    def refresh_stubs(self, text: str) -> None:
        """Update the stub views of the remote tables in `text`; a transaction that writes elsewhere cannot."""

    def cancel_queries(self) -> None: ...

    def finish_statement(self) -> None: ...

    def close(self) -> None: ...
