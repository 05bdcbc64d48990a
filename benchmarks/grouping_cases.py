"""Defines a grouping benchmark that runs on a pandas frame, or on a table that was loaded outside the timing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import polars as pl

import dmql
from benchmarks.harness import Case

type Tables = list[pd.DataFrame]

_ENGINES = ("streaming", "in-memory")


@dataclass(frozen=True)
class PolarsSource:
    """The rows for Polars, and the engine that runs its queries. An eager query uses the in-memory engine."""

    rows: pd.DataFrame | pl.DataFrame
    engine: Any

    def scan_columns(self, *names: str) -> pl.LazyFrame:
        """Only the columns `names` of a pandas frame are converted."""
        rows = self.rows[list(dict.fromkeys(names))]
        return (pl.from_pandas(rows) if isinstance(rows, pd.DataFrame) else rows).lazy()

    def collect_tables(self, *queries: pl.LazyFrame) -> list[pl.DataFrame]:
        return pl.collect_all(queries, engine=self.engine)


@dataclass(frozen=True)
class GroupingCase:
    name: str
    make_input: Callable[[], pd.DataFrame]
    """Returns the rows of `t`."""
    lookups: Mapping[str, pd.DataFrame]
    definitions: str
    statements: tuple[str, ...]
    run_pandas: Callable[[pd.DataFrame], Tables]
    run_polars: Callable[[PolarsSource], Tables]
    check: Callable[[Tables, Tables], None]
    held_out: bool = False

    def to_frame_case(self) -> Case:
        def run_dmql(frame: pd.DataFrame) -> Tables:
            with dmql.connect() as connection:
                connection.register("t", frame)
                self._define_objects(connection)
                return self._run_statements(connection)

        peers = {"pandas": self.run_pandas, **self._make_polars_peers(lambda frame: frame)}
        return Case(self.name, self.make_input, run_dmql, peers, self.check, self.held_out)

    def to_table_case(self, *, is_first_statement: bool) -> Case:
        """Unless `is_first_statement`, earlier statements have grouped the same columns, so they are cached."""

        def load_table() -> tuple[dmql.Connection, pl.DataFrame]:
            connection, frame = dmql.connect(), self.make_input()
            connection.register("source", frame)
            connection.execute("create table t as from source")
            self._define_objects(connection)
            if not is_first_statement:
                self._run_statements(connection)
            return connection, pl.from_pandas(frame)

        def run_dmql(loaded: tuple[dmql.Connection, pl.DataFrame]) -> Tables:
            if is_first_statement:
                # Any write invalidates the cached cuboid and the cached columns.
                loaded[0].execute("create or replace table unrelated as select 1 as n")
            return self._run_statements(loaded[0])

        name = f"{self.statements[0].split()[0]}, {self.name}"
        peers = self._make_polars_peers(lambda loaded: loaded[1])
        return Case(name, load_table, run_dmql, peers, self.check, self.held_out)

    def _make_polars_peers(self, get_rows: Callable[[Any], Any]) -> dict[str, Callable[[Any], Tables]]:
        def run_engine(engine: str, data: Any) -> Tables:
            return self.run_polars(PolarsSource(get_rows(data), engine))

        return {f"Polars, {engine}": partial(run_engine, engine) for engine in _ENGINES}

    def _define_objects(self, connection: dmql.Connection) -> None:
        for name, lookup in self.lookups.items():
            connection.register(name, lookup)
        if self.definitions:
            connection.execute(self.definitions)

    def _run_statements(self, connection: dmql.Connection) -> Tables:
        return [connection.execute(statement).to_pandas() for statement in self.statements]
