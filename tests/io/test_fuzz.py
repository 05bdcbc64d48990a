"""Seeded: corrupt files give a result or an Error, and tables written by Python's `csv` round-trip."""

import csv
import gzip
import io
import random
from datetime import date, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dmql
from dmql.backend.error_translation import SqlError
from tests.io.test_delimited import CLEAN
from tests.io.test_formats import ARFF, build_workbook
from tests.robustness.mutators import mutate_file


def build_parquet():
    file = io.BytesIO()
    pq.write_table(pa.table({"a": [1, 2], "b": ["x", None]}), file)
    return file.getvalue()


SAMPLES = {
    "f.csv": ("", CLEAN.encode()),
    "g.csv": ("", 'Title\nk;x;d;l\na;1.234,5 €;31.01.2024 08:00;[1]\nb;7%;1.2.24;"[""a""]"\n'.encode()),
    "b.csv": ("baskets", b'milk,"salt, coarse"\nbread\n1,2\n'),
    "s.txt": ("sequences", b"1 2 -1 3 -1 -2\n<1> 4 -1 -2\n"),
    "f.json": ("", b'[{"a": 1, "b": {"c": [1, 2]}, "d": "2024-01-31"},\n{"a": "NA", "e": [{"f": 1}]}]'),
    "g.json": ("", b'{"rows": [{"a": 1.5}, {"a": null}], "n": 2}'),
    "f.jsonl": ("", b'{"a": 1, "b": ["x"]}\n{"a": 2.5}\n'),
    "h.csv.gz": ("", gzip.compress(CLEAN.encode(), mtime=0)),
    "f.arff": ("", ARFF.encode()),
    "f.xlsx": ("", build_workbook(A=[["a", "b"], [1, "x"]])),
    "f.parquet": ("", build_parquet()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_corrupt_file_gives_a_result_or_an_error(load, name, rounds=10, seed=0):
    (layout, content), generator = SAMPLES[name], random.Random(f"{seed}{name}")
    for _ in range(rounds):
        path = load.save_file(mutate_file(name, content, generator), name)
        try:
            load.db.execute(f"load {layout} :path as t", {"path": path})
        except dmql.Error as error:
            assert not isinstance(error, SqlError), path.read_bytes()
            assert name in error.message or error.hint, path.read_bytes()


def generate_column(generator, size, mark):
    """Return (value, cell text) pairs."""
    kind = generator.choice(["integer", "fraction", "date", "text"])
    if kind == "integer":
        values = [generator.randint(-(10**6), 10**6) for _ in range(size)]
        cells = map(str, values)
    elif kind == "fraction":
        values = [generator.randint(0, 9) for _ in range(size - 1)] + [generator.randint(0, 10**6) + 0.25]
        cells = (str(value).replace(".", mark) for value in values)
    elif kind == "date":
        values = [date(2020, 1, 1) + timedelta(generator.randint(0, 11)) for _ in range(size - 1)] + [date(2021, 5, 30)]
        form = generator.choice(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y"])
        cells = (value.strftime(form) for value in values)
    else:
        values = ["x" + "".join(generator.choices('ab,;"\n #é', k=generator.randint(0, 6))) + "y" for _ in range(size)]
        cells = iter(values)
    pairs = list(zip(values, cells, strict=True))
    return [(None, "") if generator.random() < 0.1 else pair for pair in pairs[:-1]] + pairs[-1:]


@pytest.mark.slow
def test_csv_round_trip(load, rounds=20, seed=0):
    generator = random.Random(seed)
    for _ in range(rounds):
        delimiter, size = generator.choice(",;\t"), generator.choice([1, 4, 350])
        columns = [[(number, str(number)) for number in range(size)]]
        columns += [generate_column(generator, size, ",."[delimiter != ";"]) for _ in range(generator.randint(1, 4))]
        generator.shuffle(columns)
        file, quoting = io.StringIO(), generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=generator.choice(["\n", "\r\n"]))
        writer.writerow("abcde"[: len(columns)])
        writer.writerows([cell for _, cell in row] for row in zip(*columns, strict=True))
        expected = [tuple(value for value, _ in row) for row in zip(*columns, strict=True)]
        assert load(file.getvalue()) == expected, file.getvalue()[:300]


def test_keys_that_differ_only_in_case_stay_json(load):
    assert load('[{"x": [{"A": 1, "a": 2}]}]', name="f.json") == [(['{"A":1,"a":2}'],)]


def test_codes_get_no_note_about_numbers(load):
    assert load.load_column(["CG-12520", "DV-13045"]) == ["CG-12520", "DV-13045"]
    assert "read as text" not in load.notes
