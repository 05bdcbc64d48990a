"""`python -m benchmarks.explain`: the time of `explain` as a fraction of its statement's, on a large table."""

import statistics
from argparse import ArgumentParser
from time import perf_counter

import dmql

MAX_TIME_FRACTION = 0.2
_STATEMENTS = ("characterize t", "mine outliers from t using iqr")
_WARMUP_ROWS = 1_000
_CREATE_TABLE = """
create table t as select
    ['shop', 'telephone', 'web'][1 + (hash(i, 1) % 3)::int] as channel,
    ['north', 'south', 'east', 'west'][1 + (hash(i, 2) % 4)::int] as region,
    date '2021-01-01' + (hash(i, 3) % 1460)::int as day,
    20 + (hash(i, 4) % 60)::int as age,
    round(hash(i, 5) % 40000 / 100 * if(i % 10007 = 0, 25, 1), 2) as amount
from range({row_count}) as numbers(i)
"""


def measure_seconds(text: str, row_count: int) -> float:
    """Time `text` on a new table in a new connection, so that no cached profile or count is reused."""
    with dmql.connect() as connection:
        connection.execute(_CREATE_TABLE.format(row_count=row_count))
        started = perf_counter()
        connection.execute(text).to_arrow()
        return perf_counter() - started


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.explain")
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"| Statement on {arguments.rows:,} rows | `explain`, s | Statement, s | Fraction |\n|---|---:|---:|---:|")
    passed_count = 0
    for statement in _STATEMENTS:
        medians = []
        for text in (f"explain {statement}", statement):
            # The warm-up imports the modules and loads the kernels.
            measure_seconds(text, _WARMUP_ROWS)
            timings = [measure_seconds(text, arguments.rows) for _ in range(arguments.repeats)]
            medians.append(statistics.median(timings))
        fraction = medians[0] / medians[1]
        passed_count += fraction < MAX_TIME_FRACTION
        print(f"| `{statement}` | {medians[0]:.3f} | {medians[1]:.3f} | {fraction:.2f} |", flush=True)
    print(f"\n{passed_count} of {len(_STATEMENTS)} are under the target fraction of {MAX_TIME_FRACTION}.")


if __name__ == "__main__":
    main()
