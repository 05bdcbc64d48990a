"""`python -m benchmarks.widths`: how the time of each statement grows with the number of columns."""

import gc
from argparse import ArgumentParser
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.csv

import dmql

WIDTHS = (30, 300, 2_000)
MAX_RATIO = 12
"""The target for the time at 300 columns over the time at 30."""

_MODEL = "mine classification as model from wide analyze outcome"
# Pairs of an untimed setup script and the timed statement.
CASES = (
    ("", "load '{csv_path}' as loaded"),
    ("", "mine associations from wide per row"),
    ("", "mine itemsets from wide per row"),
    ("", "characterize wide"),
    ("", "compare wide by outcome"),
    ("", "mine relevance from wide analyze outcome"),
    ("", "summarize wide"),
    ("", "profile wide"),
    ("", "mine correlations from wide"),
    ("", "mine dependencies from wide"),
    ("", "mine classification from wide analyze outcome"),
    ("", "mine prediction from wide analyze amount"),
    (_MODEL, "predict model from wide"),
    (_MODEL, "evaluate model from wide"),
    ("", "cluster wide"),
    ("", "mine outliers from wide"),
    ("", "mine changes from wide analyze sum(amount) over day"),
    ("", "mine subgroups from wide analyze outcome = 'yes'"),
    ("", "mine reducts from wide analyze outcome"),
    ("", "mine approximations from wide analyze outcome"),
    ("", "prepare wide as prepared {steps}"),
)


def generate_table(row_count: int, column_count: int) -> pa.Table:
    """Return doubles, integers, categories and flags in turn. The targets depend on the first four of them."""
    generator = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + generator.integers(0, 731, row_count)
    noise = generator.normal(size=(2, row_count))
    columns: dict[str, np.ndarray] = {}
    normals = generator.normal(size=(column_count - 3, row_count))
    for index, values in enumerate(normals):
        if index % 10 == 9:
            values = 0.9 * normals[index - 1] + 0.44 * values
        match index % 4:
            case 0:
                columns[f"x{index}"] = (50 + 10 * values).round(2)
            case 1:
                columns[f"n{index}"] = (40 + 12 * values).astype(np.int64)
            case 2:
                columns[f"c{index}"] = np.array(["a", "b", "c", "d", "e"])[np.digitize(values, [-1, -0.3, 0.3, 1])]
            case _:
                columns[f"f{index}"] = np.where(values > 0.5, "on", "off")
    score = (columns["x0"] - 50) / 10 + 2 * ((columns["c2"] == "e") & (columns["f3"] == "off")) + (columns["n1"] > 45)
    outcome = np.where(score + noise[0] / 2 > 1.2, "yes", "no")
    amount = (100 + 10 * score + 5 * noise[1] + 30 * (days >= np.datetime64("2025-12-01")) * (score > 1)).round(2)
    # A tenth of the columns have missing values.
    arrays = {
        name: pa.array(values, mask=generator.random(row_count) < 0.03 if index % 10 == 4 else None)
        for index, (name, values) in enumerate(columns.items())
    }
    return pa.table({"day": days, "outcome": outcome, "amount": amount, **arrays})


def measure_seconds(connection: dmql.Connection, setup: str, statement: str) -> tuple[float, str | None]:
    """Return the time of `statement`, and its error message if it or `setup` was refused."""
    gc.collect()  # Otherwise this statement would pay to collect the SQL trees of the previous one.
    started = perf_counter()
    try:
        if setup:
            connection.execute(setup)
            started = perf_counter()
        connection.execute(statement)
    except dmql.Error as error:
        return perf_counter() - started, error.message
    return perf_counter() - started, None


def connect_table(
    row_count: int, column_count: int, directory: Path, timeout: float
) -> tuple[dmql.Connection, dict[str, str]]:
    """Return a connection with the table `wide`, and the values of the placeholders in `CASES`."""
    table, csv_path = generate_table(row_count, column_count), directory / f"wide_{column_count}.csv"
    pyarrow.csv.write_csv(table, csv_path)
    connection = dmql.connect(timeout=timeout)
    connection.register("frame", table)
    connection.execute("create table wide as select * from frame")
    steps = " ".join(f"fill {name} with median normalize {name}" for name in table.column_names if name.startswith("x"))
    return connection, {"csv_path": str(csv_path), "steps": steps}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.widths")
    parser.add_argument("-k", dest="pattern", default="", help="run only statements that contain PATTERN")
    parser.add_argument("--rows", type=int, default=1_000)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS, help="ascending column counts")
    parser.add_argument("--timeout", type=float, default=120, help="in seconds per statement")
    arguments = parser.parse_args()
    widths = arguments.widths
    headers = [
        *(f"{width:,} columns, s" for width in widths),
        *(f"{high:,} / {low:,}" for low, high in pairwise(widths)),
    ]
    print(f"| Statement | {' | '.join(headers)} |\n|---|{'---:|' * len(headers)}")
    ratios, refusals = [], []
    with TemporaryDirectory() as directory, ExitStack() as stack:
        tables = [connect_table(arguments.rows, width, Path(directory), arguments.timeout) for width in widths]
        for connection, _ in tables:
            stack.enter_context(connection)
        for setup, template in (case for case in CASES if arguments.pattern in case[1]):
            runs = [
                partial(measure_seconds, connection, setup, template.format(**values)) for connection, values in tables
            ]
            # A first run may import modules and load kernels, which matters little at the last width.
            timings = [*(min(run(), run()) for run in runs[:-1]), runs[-1]()]
            cells = [f"{seconds:.2f}" + " (refused)" * bool(error) for seconds, error in timings]
            for index, ((low, _), (high, error)) in enumerate(pairwise(timings)):
                cells.append("" if error else f"{high / low:.1f}×")
                ratios += [high / low] if index == 0 and not error else []
            refusals += [
                f"- `{template}` on {width:,} columns: {error}"
                for width, (_, error) in zip(widths, timings, strict=True)
                if error
            ]
            print(f"| `{template}` | {' | '.join(cells)} |", flush=True)
    passed_count = sum(ratio <= MAX_RATIO for ratio in ratios)
    print(f"\n{passed_count} of {len(ratios)} have a first ratio of at most {MAX_RATIO}.\n", *refusals, sep="\n")


if __name__ == "__main__":
    main()
