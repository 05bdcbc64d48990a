"""Input past each limit is rejected with an error that states the limit, under a memory cap and a timeout."""

import gzip
import json
import subprocess
import sys

import pytest

PROGRAM = """
import json, resource, sys
import dmql
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
db = dmql.connect(threads=2, timeout=120)
errors = []  # A notebook retains errors, so they must not reference their statements' arrays.
for statement in json.load(sys.stdin):
    try:
        repr(db.execute(statement))
        print("no error", flush=True)
    except dmql.Error as error:
        errors.append(error)
        print(repr(error.message), flush=True)
"""


def make_subquery(row_count, columns):
    return f"(select {columns} from range({row_count}) numbers(i))"


DENSE = make_subquery(400, "i % 4 as basket, i // 4 as item")
SMALL_DENSE = make_subquery(88, "i % 4 as basket, i // 4 as item")
CATEGORICAL = make_subquery(200_000, "'c' || i % 50000 as many, i % 2 = 0 as two, i % 7 as few")
NUMBERS = make_subquery(200_000, "i, sin(i) as x")
FOUR_COLUMNS = make_subquery(200_000, "sin(i) as a, sin(2 * i) as b, sin(3 * i) as c, sin(4 * i) as d")
WIDE = make_subquery(30, ", ".join(f"i % 2 as c{number}" for number in range(1002)))
EXPECTED_ERRORS = {
    "mine itemsets from t in relevance to " + "a, " * 100_000: "at most 100,000 tokens",
    "characterize t where " + "(" * 1000: "more than 40 deep",
    "select " + "1 + " * 2000 + "1": "depth limit of 1000",
    f"mine itemsets from {DENSE} with count 1e999999999": "out of range",
    f"mine itemsets from {DENSE} with count 2": "more than 20,000,000",
    f"mine associations from {SMALL_DENSE} with count 2": "more than 20,000,000",
    f"mine sequences from {DENSE} of item per basket over item with count 2": "more than 20,000,000",
    f"compare {CATEGORICAL} by many": "the maximum is 1,000",
    f"classify {CATEGORICAL} by many": "over 100 values",
    f"classify {CATEGORICAL} by two in relevance to many": "at most 1,000",
    f"classify {WIDE} by c0": "at most 1,000",
    f"mine approximations from {CATEGORICAL} analyze many": "100",
    f"cluster {NUMBERS} into 1001": "at most 1,000",
    f"cluster {NUMBERS} into 3 using hierarchical": "at most 50,000",
    f"cluster {FOUR_COLUMNS} using dbscan with radius 10": "do not fit in memory",
    f"mine outliers from {make_subquery(2_100_000, 'sin(i) as x')} using lof": "at most 2,000,000",
    f"mine trends from {NUMBERS} analyze sum(x) over i": "the limit is 50,000",
    f"mine trends from {CATEGORICAL} analyze count(*) over few per many": "10,000 series",
    f"define cube c [many, two]: count(*) from {CATEGORICAL}; compute cube c; pivot many": "at most 500",
    f"prepare {NUMBERS} as p bin x into 1001": "at most 1,000",
    "from range(1048576); export to 'a.xlsx'": "1,048,575",
    "from range(500001); export to 'a.html'": "limited to 500,000 cells",
    "load 'long.csv' as t": "longer than 2,000,000 bytes",
    "load baskets 'endless.csv.gz' as t": "line 2 of endless.csv.gz is longer than 2,000,000 bytes",
    "load 'wide.csv' as t": "at most 50,000 columns",
    "load 'keys.jsonl' as t": "over 5,000 distinct keys",
    "load 'deep.json' as t": "deep.json are nested too deeply",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA caps memory only on Linux")
def test_input_past_a_limit_is_rejected(tmp_path, subtests):
    (tmp_path / "long.csv").write_text(f"a,b\n{'x' * 2_000_001},1\n")
    (tmp_path / "endless.csv.gz").write_bytes(gzip.compress(b"a\n") + gzip.compress(b"a" * 10**7) * 400)
    (tmp_path / "wide.csv").write_text("a," * 60_000)
    (tmp_path / "keys.jsonl").write_text("".join(f'{{"k{number}": 1}}\n' for number in range(5001)))
    (tmp_path / "deep.json").write_text('{"a":' + "[" * 50_000 + "]" * 50_000 + "}")
    arguments = {"input": json.dumps(list(EXPECTED_ERRORS)), "cwd": tmp_path, "capture_output": True, "text": True}
    process = subprocess.run([sys.executable, "-c", PROGRAM], check=False, **arguments)
    assert process.returncode == 0, process.stderr
    for (statement, expected), message in zip(EXPECTED_ERRORS.items(), process.stdout.splitlines(), strict=True):
        with subtests.test(statement[:100]):
            assert expected in message
