import json
import re
import sqlite3
from pathlib import Path

import duckdb
import pytest
from pytest import approx

import dmql
from dmql.mining.supervised import sql_export
from dmql.mining.supervised.model import CLASSIFIERS, REGRESSORS
from tests.connectors.servers import STARTERS
from tests.mining.supervised.support import format_method, make_noisy_table
from tests.support import capture_error, to_records, to_rows

VERSION_1_DIRECTORY = Path(__file__).with_name("version_1")
STATEMENTS = [
    *(f"mine classification as m analyze label {format_method(estimator)}" for estimator in CLASSIFIERS),
    *(f"mine prediction as m analyze amount {format_method(estimator)}" for estimator in REGRESSORS),
]
ATTRIBUTES = 'in relevance to x, n / 2 as half, "ki""nd", is_left, day'


def prepare_tables(db):
    """Create tables with names and values that need quoting, NULLs, an unseen value, and every attribute kind."""
    for name, table in {
        "t": make_noisy_table(250, 1, kinds="aA'\\"),
        "later": make_noisy_table(80, 2, missing=0.25, kinds="aA'\\é"),
    }.items():
        db.register("generated", table)
        db.execute(
            f'create table {name} as select x, n, kind as "ki""nd", side = \'left\' as is_left, label, amount, '
            "date '1970-01-01' + (amount * 3 + x * 9)::int as day from generated"
        )
    db.execute("prepare t as clean fill n with mean normalize x")


def assert_same_scores(actual, expected):
    assert len(actual) == len(expected)
    # Only `predict` lists the three largest contributions.
    has_rules = not any(re.search(r"\([-+][^ ]+\)$", row.get("reason") or "") for row in (*actual, *expected))
    for name in {"prediction", "probability", *["reason"] * has_rules} & set(expected[0]):
        assert [row[name] for row in actual] == approx([row[name] for row in expected], abs=1e-9)


def run_on_sqlite(query, table):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    names = ", ".join('"' + name.replace('"', '""') + '"' for name in table.column_names)
    connection.execute(f"create table later ({names})")
    values = [[str(v) if k == "day" and v else v for k, v in row.items()] for row in table.to_pylist()]
    connection.executemany(f"insert into later values ({', '.join('?' * table.num_columns)})", values)
    return [dict(row) for row in connection.execute(query)]


@pytest.mark.slow
@pytest.mark.parametrize("statement", STATEMENTS)
def test_exported_sql_and_a_loaded_file_score_as_the_model_does(db, tmp_path, monkeypatch, statement):
    monkeypatch.chdir(tmp_path)
    prepare_tables(db)
    mined = db.execute(f"{statement} from clean {ATTRIBUTES} with holdout 0")
    expected, later = to_records(db.execute("predict m from later")), db.execute("from later").to_arrow()
    for dialect in ("duckdb", "sqlite", "postgres", "mysql", "spark"):
        db.execute(f"export model m to '{dialect}.sql' with dialect '{dialect}' source 'later'")
    actual = duckdb.connect().sql(Path("duckdb.sql").read_text()).to_arrow_table().to_pylist()
    assert list(actual[0]) == list(expected[0])
    assert_same_scores(actual, expected)
    actual = run_on_sqlite(Path("sqlite.sql").read_text(), later)
    assert list(actual[0]) == list(expected[0])
    assert_same_scores(actual, expected)
    db.execute("export model m to 'm.json'")
    with dmql.connect() as other:
        other.register("later", later)
        assert to_records(other.execute("load model 'm.json' as again; predict again from later")) == expected
        assert to_rows(other.execute("from again")) == to_rows(mined)
        assert to_rows(other.execute("from again.metrics")) == to_rows(mined["metrics"])


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["postgres", "mysql"])
def test_exported_sql_on_a_server(db, tmp_path, dialect):
    prepare_tables(db)
    with STARTERS[dialect](tmp_path) as server:
        server.store("later", db.execute("select row_number() over () as row_index, * from later").to_arrow())
        for statement in STATEMENTS:
            db.execute(f"{statement} from clean {ATTRIBUTES} with holdout 0")
            export = "export model m to :path with dialect :dialect source 'later' overwrite"
            db.execute(export, {"path": tmp_path / "m.sql", "dialect": dialect})
            expected = to_records(db.execute("predict m from later"))
            names = [name for name in ("prediction", "probability", "reason") if name in expected[0]]
            query = f"select * from ({(tmp_path / 'm.sql').read_text()}) as scored order by row_index"
            actual = server.execute(*["set sql_mode = default"] * (dialect == "mysql"), query)
            # The outputs directly follow the row index and the 7 columns of `later`.
            assert_same_scores([dict(zip(names, row[8:], strict=True)) for row in actual], expected)


def test_exported_sql_gives_the_probability_and_threshold_of_a_named_class(db, tmp_path):
    db.register("later", later := make_noisy_table(100, 1).rename_columns({"x": "value", "kind": "type"}))
    db.execute("classify later as m by label using bayes in relevance to value, type with holdout 0")
    path = {"path": tmp_path / "m.sql"}
    db.execute("export model m to :path with dialect 'sqlite' source 'later' class 'c1' threshold 30%", path)
    expected = to_records(db.execute("predict m from later for 'c1' with threshold 30% order by amount"))
    actual = run_on_sqlite(path["path"].read_text(), later.sort_by("amount"))
    assert_same_scores(actual, expected)
    assert "no class 'c7'" in capture_error(db, "export model m to :path with class 'c7' overwrite", path).message


def test_exported_sql_reads_the_mined_table_by_default(demo, tmp_path):
    statements = "classify loans as m by outcome using bayes with holdout 0; export model m to :path"
    assert "reads the table loans" in demo.execute(statements, {"path": tmp_path / "m.sql"}).notes[0]


def test_a_model_too_large_for_sql_is_refused(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(sql_export, "MAX_SQL_LEAF_VALUES", 3)
    demo.execute("classify loans as m by outcome using id3 with max_leaves 8 holdout 0")
    assert "at most 3" in capture_error(demo, "export model m to :path", {"path": tmp_path / "m.sql"}).message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", sorted(VERSION_1_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_files_of_version_1_still_score_the_same(db, path):
    expected = json.loads(path.with_suffix(".scores").read_text())
    db.execute("load :rows as later", {"rows": VERSION_1_DIRECTORY / "rows.csv"})
    assert_same_scores(to_records(db.execute("load model :path as m; predict m from later", {"path": path})), expected)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda file: file.update(version=2), "version 2"),
        (lambda file: file.update(format="other"), "not a dmql model"),
        (lambda file: file.update(task="astrology"), "unknown kind"),
        (lambda file: file["model"].update(method="forest"), "corrupt"),
        (lambda file: file["model"]["classes"].pop(), "corrupt"),
        (lambda file: file["model"]["parameters"]["nodes"][1].update(parent=7), "corrupt"),
        (lambda file: file["model"]["intake"]["columns"].clear(), "corrupt"),
        (lambda file: file["model"]["intake"]["attributes"][0].update(formula="(select 1 from loans)"), "one row"),
    ],
)
def test_a_corrupt_file_is_rejected_and_replaces_nothing(demo, tmp_path, mutate, message):
    path = {"path": tmp_path / "m.json"}
    before = to_rows(demo.execute("classify loans as m by outcome with holdout 0"))
    demo.execute("export model m to :path", path)
    file = json.loads(path["path"].read_text())
    mutate(file)
    path["path"].write_text(json.dumps(file))
    assert message in capture_error(demo, "load model :path as m", path).message
    assert to_rows(demo.execute("from m")) == before


def test_model_file_errors(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo.execute("classify loans as m by outcome with holdout 0; export model m to 'm.json'")
    assert "overwrite" in capture_error(demo, "export model m to 'm.json'").hint
    assert ".json or .sql" in capture_error(demo, "export model m to 'm.pkl'").message
    assert "data table" in capture_error(demo, "load model 'm.json' as loans").message
    assert "cannot read" in capture_error(demo, "load model 'none.json' as other").message
    assert "no model" in capture_error(demo, "evaluate m from loans as i; export model i to 'i.json'").message
    Path("windows.json").write_bytes(b"\xef\xbb\xbf" + Path("m.json").read_bytes().replace(b"\n", b"\r\n"))
    assert len(demo.execute("drop model m; load model 'windows.json' as w; predict w from applicants")) == 200
    assert "no result `m`" in capture_error(demo, "predict m from applicants").message


def test_a_model_stays_in_the_workspace(tmp_path):
    with dmql.connect("demo", workspace=tmp_path / "work.dmqldb") as db:
        expected = to_rows(db.execute("classify loans as m by outcome with holdout 0; predict m from applicants"))
    with dmql.connect("demo", workspace=tmp_path / "work.dmqldb") as db:
        assert to_rows(db.execute("predict m from applicants")) == expected
