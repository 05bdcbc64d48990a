import csv
import json
import math
import os
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dmql
from dmql.common.atomic_write import write_atomically
from dmql.common.thread_pool import QueryCancelledError
from dmql.errors import Error
from dmql.io.writers.registry import CHART_WRITERS, TABLE_WRITERS
from dmql.rendering import string_arrays
from tests.support import capture_error, join_notes, run_cli, to_records, to_rows

FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "\t=1", "'=kept", "plain", "a;=1"]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_csv_rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def read_json_rows(path):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    with open(path, encoding="utf-8") as file:
        return json.load(file, parse_constant=reject_constant)


def read_sheet_rows(path):
    return list(openpyxl.load_workbook(path).active.values)


@settings(max_examples=25)
@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "text": st.none() | st.text(st.sampled_from('ab,;"\\\n\r\t\0\x1f é😀#')).map("x".__add__),
                "number": st.none() | st.floats(allow_nan=False, allow_infinity=False),
                "integer": st.none() | st.integers(-(2**63) + 1, 2**63 - 1),
                "lists": st.none() | st.lists(st.none() | st.lists(st.none() | st.text(max_size=3), max_size=3)),
            }
        ),
        max_size=8,
    )
)
def test_python_reads_back_every_value(written):
    lists = pa.list_(pa.list_(pa.string()))
    schema = pa.schema({"text": pa.string(), "number": pa.float64(), "integer": pa.int64(), "lists": lists})
    exports = "; ".join(f"export t to 't.{kind}' with overwrite" for kind in ("csv", "json", "parquet"))
    dmql.query(exports, t=pa.Table.from_pylist(written, schema))
    assert read_json_rows("t.json") == written == pq.read_table("t.parquet").to_pylist()
    header, *lines = read_csv_rows("t.csv")
    readers = (str, float, int, json.loads)
    read = [[read(cell) if cell else None for read, cell in zip(readers, line, strict=True)] for line in lines]
    assert [dict(zip(header, line, strict=True)) for line in read] == written


def test_batches_are_written_in_order(db, monkeypatch):
    monkeypatch.setattr(string_arrays, "_BATCH_CELLS", 1)
    db.execute("select range as n, [range, range + 1] as pair from range(9500)")
    db.execute("export to 't.csv'; export to 't.json'; export to 't.xlsx'; export to 't.jsonl'")
    assert read_json_rows("t.json") == [{"n": n, "pair": [n, n + 1]} for n in range(9500)]
    assert read_csv_rows("t.csv")[1:] == [[str(n), f"[{n},{n + 1}]"] for n in range(9500)]
    assert read_sheet_rows("t.xlsx")[1:] == [(n, f"[{n},{n + 1}]") for n in range(9500)]
    with open("t.jsonl") as file:
        assert list(map(json.loads, file)) == read_json_rows("t.json")


def test_every_type_is_exported(db):
    db.execute(
        "select true b, date '2020-02-29' d, timestamp '2020-02-29 12:30:00' t, 12345678901234567890.12 big, 1.50 c, "
        "2.0::double f, 'inf'::double i, 'nan'::double n, {'k': [1.5::double, 'inf'], 'd': d} s, interval 90 minute v, "
        "time '01:02:03' h, 'x'::enum('x') e, null z, 9007199254740993 id, date '1850-01-01' old"
    )
    db.execute("export to 't.json'; export to 't.xlsx'; export to 't.csv'; export to 't.md'")
    struct = {"k": [1.5, "Infinity"], "d": "2020-02-29"}
    start = [True, "2020-02-29", "2020-02-29 12:30:00", 12345678901234567890.12, 1.5, 2.0, "Infinity", "NaN", struct]
    assert list(read_json_rows("t.json")[0].values())[:9] == start
    line = read_csv_rows("t.csv")[1]
    assert line[3:6] == ["12345678901234567890.12", "1.50", "2.0"]
    assert line[9:13] == ["P0M0DT5400S", "01:02:03", "x", ""]
    cells = read_sheet_rows("t.xlsx")[1]
    assert cells[:3] == (True, datetime(2020, 2, 29), datetime(2020, 2, 29, 12, 30))
    assert cells[3:8] == ("12345678901234567890.12", 1.5, 2, "Infinity", "NaN")
    assert cells[12:] == (None, "9007199254740993", "1850-01-01")
    assert "Parquet has no type" in capture_error(db, "select interval 1 month; export to 't.parquet'").message


@pytest.mark.parametrize("suffix", [*TABLE_WRITERS, *CHART_WRITERS])
def test_an_empty_result_is_exported(db, suffix, directory):
    result = db.execute(f"select 1 as a, ['x'] as b where false; export to 'none{suffix}'")
    assert "wrote 0 rows" in join_notes(result)
    assert os.listdir(directory) == [f"none{suffix}"]


def test_infinite_dates_and_timezones(db):
    db.execute("select 'infinity'::date a, '-infinity'::timestamptz b, timestamptz '2020-01-01 12:00:00+02' c")
    db.execute("export to 't.csv'; export to 't.xlsx'")
    expected = ("infinity", "-infinity", "2020-01-01 10:00:00+00:00")
    assert tuple(read_csv_rows("t.csv")[1]) == read_sheet_rows("t.xlsx")[1] == expected


def test_every_nested_type_is_exported(db):
    db.execute(
        "from (select {'d': date 'infinity', 'l': ['a']} s, map {'k': date '-infinity'} m, "
        "date 'infinity'::union(n int, d date) u, [{'a': null}] l, row(1, 'x') r) "
        "union all select null, null, 7, null, null"
    )
    db.execute("export to 't.json'; export to 't.csv'; export to 't.xlsx'; export to 't.md'")
    first, second = (list(row.values()) for row in read_json_rows("t.json"))
    assert first[:4] == [{"d": "infinity", "l": ["a"]}, [["k", "-infinity"]], "infinity", [{"a": None}]]
    assert list(first[4].values()) == [1, "x"]
    assert second == [None, None, 7, None, None]
    assert list(map(json.loads, read_csv_rows("t.csv")[1])) == first


@pytest.mark.parametrize("last", [["z"], [], [None], None])
def test_list_items_with_special_characters_round_trip(db, last):
    lists = [['a"b', "c\\", "d,e"], ["", "\n\0é"], last]
    db.register("t", pa.table({"items": lists, "n": [1, 2, 3]}))
    db.execute("export t to 't.json'; export t to 't.csv'")
    assert [row["items"] for row in read_json_rows("t.json")] == lists
    assert [json.loads(items or "null") for items, _ in read_csv_rows("t.csv")[1:]] == lists


def test_the_repr_of_many_rules_is_truncated(demo):
    text = repr(demo.execute("mine associations from sales with count 3 confidence 10% top 2000 display as rules"))
    assert text.count(" => ") == 50 and "for 2,000 rows" in text


def test_duplicate_column_names_lose_no_column(db):
    db.execute("select 1 as a, 2 as a, 3 as a_1; export to 't.json'; export to 't.parquet'")
    assert (
        list(read_json_rows("t.json")[0].values())
        == [1, 2, 3]
        == list(pq.read_table("t.parquet").to_pylist()[0].values())
    )


def test_formulas_are_escaped(db):
    db.register("t", pa.table({"=name": FORMULAS, "n": [-1] * len(FORMULAS)}))
    assert "7 values" in join_notes(db.execute("export t to 't.xlsx'; export t to 't.csv'"))
    assert read_csv_rows("t.csv") == [
        ["'=name", "n"],
        *([f"'{formula}", "-1"] for formula in FORMULAS[:6]),
        *read_csv_rows("t.csv")[7:],
    ]
    with open("t.csv") as file:
        assert file.read().endswith('plain,-1\n"a;=1",-1\n')
    column = openpyxl.load_workbook("t.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in column] == [(formula, "s") for formula in ["=name", *FORMULAS]]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".json", ".jsonl", ".xlsx"])
def test_rules_survive_export_and_load(db, suffix):
    items = ["salt, coarse", '12" pan', "=x", "007", "a\\b", "é <&> _x0041_"]
    baskets = [items, items[:3], items[:2], ["other"]]
    db.register("sales", pa.table({"basket": baskets}))
    mined = to_records(db.execute("mine associations as rules from sales with count 1 confidence 50%"))
    assert any(math.isinf(rule["conviction"] or 0) for rule in mined)
    reloaded = to_records(db.execute(f"export rules to 'r{suffix}'; load 'r{suffix}' as back; from back"))
    for read, written in zip(reloaded, mined, strict=True):
        assert read == written


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".json", ".xlsx"])
def test_a_table_survives_export_and_load(db, suffix):
    row_count = len(FORMULAS)
    written = {
        # Loading trims the strings of sheets and JSON.
        "=text": [formula.strip() for formula in FORMULAS] if suffix in (".xlsx", ".json") else FORMULAS,
        "lines": ["a\nb", 'say "x"', "é", "_x000A_", "#1", "a,b", "NA", None],
        "day": [date(2020, 1, 2)] * row_count,
        "price": [Decimal("-1.25")] * row_count,
        "events": [[[1, 2], [3]]] * row_count,
    }
    db.register("t", pa.table(written))
    reloaded = db.execute(f"export t to 't{suffix}'; load 't{suffix}' as back; from back")
    assert reloaded.to_arrow().to_pydict() == written


def test_a_named_result_and_the_last_result_are_written_alike(demo, directory):
    demo.execute("mine associations as rules from sales with support 5% confidence 60%")
    for suffix in (".md", ".csv"):
        demo.execute(f"export to 'last{suffix}'; export rules to 'named{suffix}'")
        assert (directory / f"last{suffix}").read_text() == (directory / f"named{suffix}").read_text()
    assert " => " in (directory / "named.md").read_text()


def test_markdown_cells_match_terminal_formatting(db, directory):
    db.execute(
        "from (values (['a, b', null, 'c|d'], 1.5::double, '*', [[1], [2, 3]]), ([], null, null, []), "
        "(['c|d'], 2, 'x' || chr(10), null)) t(items, f, \"a_b\", events); export to 't.md'"
    )
    assert (directory / "t.md").read_text().splitlines() == [
        r"| items | f | a\_b | events |",
        "|---|---:|---|---|",
        r'| "a, b", NULL, c\|d | 1.5 | \* | (1) (2, 3) |',
        "|  | NULL | NULL |  |",
        r"| c\|d | 2.0 | x\\n | NULL |",
    ]


@pytest.mark.slow
def test_standard_output_and_files_agree(db, directory):
    query = "select 'a|b' as \"x y\", [1.5, 2] as l, '=1' as f"
    for output_format, suffix in (("csv", "csv"), ("json", "json"), ("markdown", "md")):
        db.execute(f"{query}; export to 't.{suffix}'")
        assert run_cli("--format", output_format, "-c", query).stdout == (directory / f"t.{suffix}").read_text()


def test_an_existing_file_needs_overwrite(db, directory):
    path = directory / "t.csv"
    path.write_text("mine")
    path.chmod(0o600)
    assert "with overwrite" in capture_error(db, "select 1 as a; export to 't.csv'").hint
    assert path.read_text() == "mine"
    db.execute("export to :path with overwrite", {"path": path})
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("a\n1\n", 0o600)


def test_a_concurrently_created_file_is_not_overwritten(directory):
    with pytest.raises(Error, match="already exists"), write_atomically(directory / "t.csv", overwrite=False):
        (directory / "t.csv").write_text("theirs")
    assert [path.read_text() for path in directory.iterdir()] == ["theirs"]


def test_overwriting_a_link_changes_its_target(db, directory):
    (directory / "real.csv").write_text("old")
    (directory / "link.csv").symlink_to("real.csv")
    db.execute("select 1 as a; export to 'link.csv' with overwrite")
    assert (directory / "link.csv").is_symlink()
    assert (directory / "real.csv").read_text() == "a\n1\n"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("export to 't.csv'", "no result to export"),
        ("export nothing to 't.csv'", "no table `nothing`"),
        ("select 1; export to 'nowhere/t.csv'", "no directory `nowhere`"),
        ("select 1; export to 't.doc'", "unsupported file extension"),
        ("select 1; export to ''", "unsupported file extension"),
        (f"select 1; export to '{'x' * 300}.csv'", "too long"),
        ("select 1; export to 't.csv' with overwrit", "no option"),
        ("from range(1048576); export to 't.xlsx'", "1,048,575 rows"),
        ("select repeat('x', 40000) as long; export to 't.xlsx'", "long has 40,000"),
    ],
)
def test_rejected_exports_leave_no_file(db, directory, statement, message):
    assert message in capture_error(db, statement).message
    assert not os.listdir(directory)


def test_a_full_disk_preserves_the_old_file(directory):
    """A file size limit simulates a full disk."""
    pytest.importorskip("resource")
    program = """
import os, resource, dmql
db = dmql.connect()
db.execute("select md5(range::text) from range(20000)")
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for name in os.listdir():
    try:
        db.execute("export to :name with overwrite", {"name": name})
    except dmql.Error as error:
        print(error.hint)
"""
    names = [f"t{suffix}" for suffix in (".csv", ".json", ".md", ".parquet", ".xlsx")]
    for name in names:
        (directory / name).write_text("old")
    process = subprocess.run([sys.executable, "-B", "-c", program], capture_output=True, text=True, check=True)
    assert (process.stdout.count("free disk space"), process.stderr) == (len(names), "")
    assert {path.name: path.read_text() for path in directory.iterdir()} == dict.fromkeys(names, "old")


def test_export_preserves_the_last_result(db):
    db.execute("select 7 as a; export to 'a.csv'; export to 'b.csv'")
    assert to_rows(db.execute("from 'b.csv'")) == [(7,)]


def test_a_cancelled_export_leaves_no_file(db, directory, monkeypatch):
    monkeypatch.setitem(TABLE_WRITERS, ".csv", lambda table, path, pool: pool.cancel_jobs())
    with pytest.raises(QueryCancelledError):
        db.execute("select 1; export to 't.csv'")
    assert not os.listdir(directory)
