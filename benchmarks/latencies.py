"""`python -m benchmarks.latencies`: how long small statements take on a warm connection to the demo database."""

import statistics
from argparse import ArgumentParser
from collections.abc import Iterator
from time import perf_counter

import dmql
from dmql.mining.registry import KINDS, find_task

TARGET_MILLISECONDS = 30

_DEFINITIONS = """
define cube takings [date, item]: revenue = sum(quantity * price), mean_price = avg(price) from sales;
mine classification as risk from loans analyze outcome
"""
# Pairs of an untimed setup script and the timed statement.
_CASES = (
    ("", "select count(*) from sales"),
    ("", "create or replace table few as select * from students limit 10"),
    ("", "cluster customers"),
    ("", "mine outliers from customers using iqr"),
    ("", "mine itemsets as common from sales with support 8%"),
    ("", "predict risk from applicants"),
    ("", "evaluate risk from loans"),
    ("", "prepare customers as scaled fill income with median normalize spend"),
    ("", "define cube grades [gpa, major]: count(*) from students"),
    ("create or replace table changed as select 1", "compute cube takings"),
    ("create or replace table changed as select 1; compute cube takings", "drill down on date to month"),
    ("compute cube takings; drill down on date to month", "roll up on date"),
    ("", "show tables"),
    ("", "describe students"),
)


def iter_cases() -> Iterator[tuple[str, str]]:
    yield from (("", find_task(kind).example) for kind in KINDS)
    yield from _CASES


def connect_demo() -> dmql.Connection:
    connection = dmql.connect("demo")
    connection.execute(_DEFINITIONS)
    return connection


def measure_milliseconds(connection: dmql.Connection, setup: str, statement: str) -> float:
    if setup:
        connection.execute(setup)
    started = perf_counter()
    connection.execute(statement)
    return 1000 * (perf_counter() - started)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.latencies")
    parser.add_argument("-k", dest="pattern", default="", help="run only statements that contain PATTERN")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    print("| Statement | First, ms | Again, ms |\n|---|---:|---:|")
    medians = []
    for setup, statement in iter_cases():
        if arguments.pattern in statement:
            # The first connection imports the modules. The second measures the statement with cold caches.
            with connect_demo() as connection:
                measure_milliseconds(connection, setup, statement)
            with connect_demo() as connection:
                first, *repeated = (
                    measure_milliseconds(connection, setup, statement) for _ in range(arguments.repeats + 1)
                )
            medians.append(statistics.median(repeated))
            print(f"| `{statement}` | {first:.0f} | {medians[-1]:.0f} |", flush=True)
    passed_count = sum(median < TARGET_MILLISECONDS for median in medians)
    print(f"\n{passed_count} of {len(medians)} take under {TARGET_MILLISECONDS} ms.")


if __name__ == "__main__":
    main()
