import numpy as np
import pandas as pd
import pytest

import dmql
from dmql.mining.profiling import operators, table_checks
from tests.rendering.support import can_be_drawn
from tests.robustness.edge_case_tables import SETUP
from tests.support import to_records, to_rows


def profile_and_recount(connection, source="t"):
    """Return each finding's count by kind and attributes, after checking it against the rows of its condition."""
    counts = {}
    for record in to_records(connection.execute(f"profile {source}")):
        is_duplicate = record["finding"] == "duplicate_rows"
        assert (record["condition"] is None) == (record["count"] is None)
        if record["condition"]:
            query = f"select * from {source} {'qualify' if is_duplicate else 'where'} {record['condition']}"
            assert len(connection.execute(query)) == record["count"], record
        counts[record["finding"], *(() if is_duplicate else record["attributes"])] = record["count"]
    return counts


def build_dirty_frame():
    random, size = np.random.default_rng(0), 1000
    rows, x, city = np.arange(size), random.normal(size=size), random.integers(0, 40, size)

    def replace_values(values, start, replacements):
        values = np.array(values, object if isinstance(replacements[0], str) else None)
        values[start : start + len(replacements)] = replacements
        return values

    frame = pd.DataFrame(
        {
            "age": replace_values(random.integers(18, 90, size), 10, [999] * 7 + [-4]),
            "reading": replace_values(random.uniform(1, 50, size), 20, [-999.9] * 5).astype(np.float32),
            "pulse": replace_values(random.integers(50, 120, size), 30, [0] * 9),
            "it's": replace_values(random.choice(["red", "it's"], size), 40, ["Red", "red ", "IT'S", "?", "n/a"]),
            "size": replace_values(
                random.integers(0, 99, size).astype(str), 50, ["?", *(f"size {n}" for n in range(25))]
            ),
            "born": replace_values(
                np.datetime64("2000-01-01") + random.integers(0, 999, size), 80, [np.datetime64("1900")]
            ),
            "amount": replace_values(random.lognormal(0, 2, size), 90, [np.inf, -np.inf, np.nan] * 4),
            "source": "web",
            "x": x,
            "y": np.where(rows % 5 == 4, np.nan, -x + random.normal(0, 0.1, size)),
            "city": [f"city {number}" for number in city],
            "state": [f"state {number // 4}" for number in city],
        }
    )
    return pd.concat([frame, frame[500:503]], ignore_index=True)


def test_each_planted_defect_is_found_and_nothing_else(db):
    db.register("t", frame := build_dirty_frame())
    assert profile_and_recount(db) == {
        ("duplicate_rows",): 3,
        ("placeholder", "age"): 7,
        ("placeholder", "reading"): 5,
        ("placeholder", "pulse"): 9,
        ("placeholder", "it's"): 2,
        ("placeholder", "size"): 1,
        ("placeholder", "born"): 1,
        ("negative_values", "age"): 1,
        ("mixed_types", "size"): 25,
        ("inconsistent_spelling", "it's"): 3,
        ("missing", "amount"): 12,
        ("missing", "y"): 200,
        ("constant", "source"): None,
        ("correlation", "x", "y"): None,
        ("dependency", "city", "state"): None,
        ("skew", "amount"): frame["amount"].between(10, np.inf, inclusive="neither").sum(),
    }
    assert len(repr(db.execute("profile t")).splitlines()) <= 24


def test_large_table_paths_and_row_order_give_the_same_findings(db, monkeypatch):
    db.register("t", frame := build_dirty_frame())
    expected = to_rows(db.execute("profile t"))
    monkeypatch.setattr(operators, "_LOCAL_PREFIX_ROWS", 20)
    monkeypatch.setattr(table_checks, "_MIN_ROWS_TO_HASH", 0)
    db.register("u", frame.sort_values("city", ignore_index=True))
    assert to_rows(db.execute("profile u")) == expected


def test_one_violation_after_the_prefix_refutes_a_key_and_a_dependency(db):
    columns = "least(range, 119998) as row_id, range % 50 as a, range % 5 as b, range % 10 - range // 119999 as c"
    db.execute(f"create table t as select {columns} from range(120000)")
    assert profile_and_recount(db) == {("key", "row_id"): 2, ("dependency", "a", "b"): None}


@pytest.mark.parametrize("size", [30, 300, 5000])
def test_noise_has_no_findings(size):
    random = np.random.default_rng(size)
    generators = [
        *(lambda mean=mean: random.normal(mean, 1, size) for mean in (0, 2, 3, 50)),
        *(lambda high=high: random.integers(-1, high, size) for high in (1, 5, 100, 1000, 10**9)),
        lambda: random.exponential(10, size).round(),
        lambda: random.lognormal(0, 1, size),
        lambda: random.poisson(7, size),
        lambda: random.choice(list("abcde"), size),
    ]
    frame = pd.DataFrame({f"c{index}": generate() for index, generate in enumerate(generators * 5)})
    result = dmql.query("profile t", t=frame)
    assert to_rows(result) == []
    assert "No findings" in repr(result)
    assert to_rows(dmql.query("profile t", t=frame[["c4", "c5", "c12"]])) == []


def test_duplicate_rows_are_not_dependencies(db):
    db.register("t", pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)).repeat(3, axis=0), columns=[*"abc"]))
    assert profile_and_recount(db) == {("duplicate_rows",): 400}


def test_one_extreme_row_is_not_a_correlation(db):
    values = np.random.default_rng(0).normal(size=(200, 2))
    values[0] = 12_345
    db.register("t", pd.DataFrame(values, columns=["a", "b"]))
    assert profile_and_recount(db) == {}


def test_every_scalar_type(db):
    values = "range::hugeint, range::decimal(9, 2), uuid(), range % 2 = 0, to_days(range::int), time '10:00', [range]"
    dates = "timestamptz '2020-01-01' + to_days(range::int % 9), (range % 3)::text::enum('0', '1', '2'), null"
    db.execute(
        f"create table t as select * from (select {values}, {dates} from range(99)) v(a, b, c, d, e, f, g, h, i, j)"
    )
    expected = {("key", "a"), ("key", "c"), ("constant", "f"), ("missing", "j"), ("dependency", "h", "i")}
    assert profile_and_recount(db).keys() == expected | {("correlation", "b", "e")}
    assert (["h"], "i", 0) in to_rows(db.execute("mine dependencies from t"))
    assert len(db.execute("mine correlations from t"))


@pytest.mark.parametrize("form", ["histogram", "heatmap", "bar chart"])
def test_charts(demo, form):
    assert can_be_drawn(demo.execute(f"profile loans display as {form}"))


@pytest.mark.parametrize("statement", ["profile t as r", "summarize t as r display as histogram"])
def test_histograms_equal_numpy(db, statement):
    db.register("t", frame := build_dirty_frame()[["age", "x", "y", "city"]])
    db.execute(statement)
    rows = to_rows(db.execute("select * from r.histograms"))
    assert [name for name, *_ in rows] == ["age", "x", "y"]
    for name, edges, counts in rows:
        assert counts == np.histogram(frame[name].dropna(), edges)[0].tolist()
        assert sum(counts) == frame[name].count()


def test_a_table_without_findings_still_shows_its_histograms(db):
    db.register("t", pd.DataFrame({"x": np.arange(100) / 10}))
    assert "0 to 2" in repr(db.execute("profile t display as histogram"))


def test_summarize_has_a_histogram_for_each_group(demo):
    result = demo.execute("summarize students as r analyze gpa group by gender display as histogram")
    assert can_be_drawn(result)
    actual = to_rows(demo.execute("select gender, list_sum(bin_counts) from r.histograms order by 1"))
    assert actual == to_rows(demo.execute("select gender, count(gpa) from students group by 1 order by 1"))


@pytest.mark.slow
def test_real_files(db, real_data):
    db.execute(f"load '{real_data}/online_retail_2010-12.csv' as retail; load '{real_data}/diabetes.arff' as diabetes")
    retail = profile_and_recount(db, "retail")
    assert next(iter(retail.items())) == (("duplicate_rows",), 500)
    assert retail["negative_values", "Quantity"] == 798
    zeros = {"pres": 35, "mass": 11, "insu": 374, "skin": 227, "plas": 5}
    assert profile_and_recount(db, "diabetes") == {("placeholder", name): count for name, count in zeros.items()}


def test_boundary_values_of_every_type(db):
    db.execute(SETUP)
    assert profile_and_recount(db, "zoo")["missing", "endless"] == 21
    assert can_be_drawn(db.execute("summarize zoo in relevance to minute, close display as histogram"))


@pytest.mark.slow
def test_saved_results_plot_in_a_reopened_workspace(tmp_path):
    kinds = ("profile", "correlations", "dependencies")
    with dmql.connect(workspace=tmp_path / "work.duckdb") as connection:
        connection.register("t", build_dirty_frame())
        connection.execute("; ".join(f"mine {kind} as saved_{kind} from t" for kind in kinds))
    with dmql.connect(workspace=tmp_path / "work.duckdb") as connection:
        for name in (*(f"saved_{kind}" for kind in kinds), "saved_profile.histograms"):
            connection.execute(f"export {name} to :path", {"path": str(tmp_path / f"{name}.svg")})
            assert "<svg" in (tmp_path / f"{name}.svg").read_text()
