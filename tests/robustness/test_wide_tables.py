"""Wide tables: the work that must not grow with the column count, the bounded default searches, and the refusals."""

import numpy as np
import pyarrow as pa
import pytest

from dmql.backend.engine import Engine
from tests.support import capture_error, join_notes, to_records, to_rows


def create_table(db, column_count, row_count=300):
    """Create `t` with numbers and flags in turn. `y` depends on the last two numbers, and `f3` copies `f1`."""
    generator = np.random.default_rng(0)
    values = generator.uniform(0, 100, (column_count, row_count)).round(1)
    columns = {
        f"x{i}" if i % 2 == 0 else f"f{i}": row if i % 2 == 0 else np.where(row > 70, "on", "off")
        for i, row in enumerate(values)
    }
    columns["f3"] = columns["f1"]
    columns["y"] = np.where((values[-2] >= 50) & (values[-4] >= 50), "yes", "no")
    db.register("frame", table := pa.table(columns))
    db.execute("create or replace table t as from frame")
    return table


@pytest.fixture
def queries(monkeypatch):
    """The text of each query whose result is fetched."""
    texts = []

    def record_calls(method):
        def call_method(engine, text, *arguments, **options):
            texts.append(text)
            return method(engine, text, *arguments, **options)

        return call_method

    for name in ("fetch_rows", "fetch_table"):
        monkeypatch.setattr(Engine, name, record_calls(getattr(Engine, name)))
    return texts


@pytest.mark.parametrize(
    "statement",
    [
        "mine itemsets from t per row top 5",
        "compare t by y",
        "mine reducts from t analyze y",
        "mine subgroups from t analyze y with max_length 1",
    ],
)
def test_the_query_count_is_independent_of_the_width(db, queries, statement):
    counts, lengths = [], []
    for column_count in (30, 90):
        create_table(db, column_count)
        queries.clear()
        db.execute(statement)
        counts.append(len(queries))
        lengths.append(sum(map(len, queries)))
    assert counts[1] <= counts[0]
    assert lengths[1] < 3.5 * lengths[0]


def test_subgroups_search_the_best_attributes(db):
    table = create_table(db, 120)
    result = db.execute("mine subgroups from t analyze y = 'yes' top 1")
    assert [row[:3] for row in to_rows(result)] == [
        ("x116 >= 50 and x118 >= 50", table["y"].to_pylist().count("yes"), 1)
    ]
    (note,) = (note for note in result.notes if note.startswith("searched the 30 of 120 attributes"))
    names = note.partition(": ")[2]
    assert len(names.split(", ")) == 30
    assert to_rows(db.execute(f"mine subgroups from t analyze y = 'yes' in relevance to {names} top 1")) == to_rows(
        result
    )
    assert "searched the" not in join_notes(
        db.execute("mine subgroups from t analyze y = 'yes' with max_length 2 top 1")
    )


def test_an_explicit_length_is_refused_and_never_screened(db):
    create_table(db, 200)
    error = capture_error(db, "mine subgroups from t analyze y = 'yes' with max_length 3 top 10 by lift")
    assert "2,000,000,000 descriptions" in error.message
    assert "max_length" in error.hint


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("mine subgroups from t analyze y with max_length 3", "2,000,000,000 descriptions"),
        ("characterize t", "the maximum is 1,000"),
    ],
)
def test_too_many_attributes_are_refused_before_they_are_read(db, queries, statement, expected):
    create_table(db, 1_300, row_count=100)
    queries.clear()
    assert expected in capture_error(db, statement).message
    assert max(map(len, queries), default=0) < 1_000


def test_rules_on_a_wide_table_are_pairs(db):
    table = create_table(db, 210, row_count=100)
    result = db.execute("mine associations from t per row top 4")
    assert "only rules of up to 2 items were searched" in join_notes(result)
    assert sum(note.startswith("generalized to") for note in result.notes) <= 3
    rules, on_fraction = to_records(result), table["f1"].to_pylist().count("on") / 100
    assert {(*rule["antecedent"], *rule["consequent"]) for rule in rules} == {
        (f"{left}={value}", f"{right}={value}")
        for left, right in (("f1", "f3"), ("f3", "f1"))
        for value in ("on", "off")
    }
    assert [rule["leverage"] for rule in rules] == pytest.approx([on_fraction * (1 - on_fraction)] * 4)
    error = capture_error(db, "mine associations from t per row with max_length 9 top 5000")
    assert "antecedents" in error.message
    assert "max_length" in error.hint


def test_a_query_on_one_column_expands_no_star(db, queries):
    table = create_table(db, 120)
    queries.clear()
    db.execute("prepare t as p fill x0 with median normalize x0 bin x2 into 2")
    column_queries = [text for text in queries if text.startswith("SELECT") and '"x2"' in text]
    assert column_queries
    assert not any("SELECT *" in text for text in column_queries)
    values = table["x0"].to_numpy()
    assert [value for (value,) in to_rows(db.execute("select x0 from p"))] == pytest.approx(
        (values - values.min()) / np.ptp(values)
    )


@pytest.mark.parametrize(
    ("value", "script", "expected"),
    [
        ("i * 7 % 101 + {n}", "mine associations from t per row with max_length 2 top 3", "generalized to ranges: "),
        ("(i + {n}.5)::text", "mine associations from t per row", "text that contains numbers"),
        ("i % 2 + {n}", "mine classification from t analyze y", "possible leakage"),
        ("'v' || (i + {n}) % 300", "mine subgroups from t analyze y with max_length 1", "searched only"),
        (
            "'v' || (i + {n}) // 400",
            "mine classification as m from t where c0 = 'v0' analyze y using bayes; predict m from t",
            "unseen in training",
        ),
    ],
)
def test_one_note_covers_many_columns(db, value, script, expected):
    columns = ", ".join(f"{value.format(n=n)} as c{n}" for n in range(15))
    db.execute(f"create table t as select {columns}, ['no', 'yes'][i % 2 + 1] as y from range(900) r(i)")
    (note,) = (note for note in db.execute(script).notes if expected in note)
    assert [name for name in ("c0", "c11", "c12") if name in note] == ["c0", "c11"]
    assert note.endswith(" and 3 more")
