"""Benchmarks characterization of ten million rows in PostgreSQL against fetching and counting them in pandas.

The test suite's server runs on the same cores. pandas fetches through ADBC, and only the columns that it needs.
"""

import atexit
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import pandas as pd

import dmql
from benchmarks.harness import Case, Job, MissingDataError

_CREATE = """
create unlogged table orders as select i as order_id,
    (array['shop', 'telephone', 'web'])[1 + i % 3] as channel,
    (array['north', 'south', 'east', 'west'])[1 + i / 7 % 4] as region,
    date '2021-01-01' + i % 1460 as day, random() * 400 as amount
from generate_series(1, 10000000) as i
"""
_SIZES = "define hierarchy size for amount as ..100 < 'small', 100..300 < 'medium', 300.. < 'large'"


@cache
def _start_server():
    import pytest

    from tests.connectors.servers import postgres

    exit_stack = ExitStack()
    atexit.register(exit_stack.close)
    try:
        server = exit_stack.enter_context(postgres(None))
    except pytest.skip.Exception as error:
        raise MissingDataError(str(error)) from None
    server.execute(_CREATE, "analyze orders")
    return server


def _run_dmql(statement: str, server) -> pd.DataFrame:
    with dmql.connect(server.address) as connection:
        return connection.execute(f"{_SIZES}; {statement}").to_pandas()


def _run_pandas(names: list[str], server) -> pd.DataFrame:
    with server.open() as connection, connection.cursor() as cursor:
        cursor.execute(f"select {', '.join(names)} from orders")
        frame = cursor.fetch_arrow_table().to_pandas(date_as_object=False)
    frame["amount"] = pd.cut(
        frame["amount"], [-np.inf, 100, 300, np.inf], right=False, labels=["small", "medium", "large"]
    )
    if "day" in names:
        frame["day"] = frame["day"].dt.year
    return frame.groupby(names, observed=True).size().rename("count").reset_index()


def _check_counts(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    actual = actual.rename(columns={"class": "channel"})
    counts = [sorted(frame[expected.columns].astype(str).itertuples(index=False)) for frame in (actual, expected)]
    assert counts[0] == counts[1]


def _make_case(name: str, statement: str, names: list[str], held_out: bool = False) -> Case:
    return Case(
        name,
        _start_server,
        partial(_run_dmql, statement),
        {"ADBC, pandas": partial(_run_pandas, names)},
        _check_counts,
        held_out,
    )


JOBS = (
    Job(
        "descriptions in PostgreSQL",
        1,
        (
            _make_case(
                "characterize",
                "characterize orders in relevance to channel, region, day, amount with relation 200",
                ["channel", "region", "day", "amount"],
            ),
            _make_case(
                "compare",
                "compare orders by channel in relevance to region, amount",
                ["channel", "region", "amount"],
                held_out=True,
            ),
        ),
    ),
)
