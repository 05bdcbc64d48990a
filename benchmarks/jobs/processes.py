"""Benchmarks processes end to end, from interpreter start-up to the last line of output."""

import io
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.harness import Case, Job, get_data_path

# No count of groceries' 9,835 baskets lies on these supports, where mlxtend would lose patterns.
_SCRIPT = """
import csv, sys
import pandas as pd
from mlxtend.frequent_patterns import {miner} as mine, association_rules
from mlxtend.preprocessing import TransactionEncoder

with open(sys.argv[1], newline="") as lines:
    baskets = list(csv.reader(lines))
encoder = TransactionEncoder()
frame = pd.DataFrame(encoder.fit_transform(baskets), columns=encoder.columns_)
itemsets = mine(frame, min_support={support}, use_colnames=True)
rules = association_rules(itemsets, len(frame), metric="confidence", min_threshold={confidence})
rules.sort_values("lift", ascending=False).to_csv(sys.stdout, index=False)
"""


def _run_python(*arguments: str | Path) -> str:
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def _run_dmql(support: float, confidence: float, path: Path) -> str:
    text = f"load baskets :path as t; mine associations from t with support {support} confidence {confidence}"
    return _run_python("-m", "dmql", "--format", "csv", "-p", f"path={path}", "-c", text)


def _check_rules(actual: str, expected: str) -> None:
    measures = ["support", "confidence", "lift"]
    frames = [pd.read_csv(io.StringIO(text))[measures].round(9) for text in (actual, expected)]
    pd.testing.assert_frame_equal(*(frame.sort_values(measures, ignore_index=True) for frame in frames))


def _make_rules_case(support: float, confidence: float, held_out: bool = False) -> Case:
    peers = {
        f"mlxtend {miner}": partial(
            _run_python, "-c", _SCRIPT.format(miner=miner, support=support, confidence=confidence)
        )
        for miner in ("apriori", "fpgrowth")
    }
    name = f"groceries.csv at {support:.1%} and {confidence:.1%}"
    run_dmql = partial(_run_dmql, support, confidence)
    return Case(name, partial(get_data_path, "groceries.csv"), run_dmql, peers, _check_rules, held_out)


def _check_version(output: str, _peer_output: str) -> None:
    assert output.startswith("dmql "), output


JOBS = (
    Job("a whole process", 3, (_make_rules_case(0.01, 0.301), _make_rules_case(0.001, 0.501, held_out=True))),
    Job(
        "start-up",
        1,
        (
            Case(
                "dmql --version",
                lambda: None,
                lambda _: _run_python("-m", "dmql", "--version"),
                {"importing DuckDB alone": lambda _: _run_python("-c", "import duckdb")},
                _check_version,
            ),
        ),
    ),
)
