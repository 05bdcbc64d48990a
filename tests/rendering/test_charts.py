"""Chart specifications, checked against SQL or NumPy, and their text rendering."""

import math

import numpy as np
import pandas as pd
import pytest
from rich.cells import cell_len

import dmql
from dmql.mining.registry import KINDS, find_task
from dmql.rendering.charts import spec
from dmql.rendering.terminal.text_charts import render_chart
from tests.rendering.support import MARKUP_TEXT, build_chart
from tests.support import capture_error, to_records, to_rows

DISPLAY_TYPES = "table,rules,crosstab,tree,bar chart,pie chart,line chart,scatter plot,box plot,graph".split(",")
DISPLAY_TYPES += ["histogram", "heatmap", "roc curve", "gain chart", "waterfall", "map"]
CUBE = "define cube shop [date, item]: revenue = sum(quantity * price) from sales; compute cube shop"


@pytest.fixture(scope="module")
def demo():
    with dmql.connect("demo") as connection:
        yield connection


@pytest.mark.parametrize("kind", KINDS)
def test_every_display_type_renders_or_is_rejected_with_alternatives(demo, kind):
    example = find_task(kind).example
    result = demo.execute(example)
    assert type(build_chart(result)) is not spec.Chart
    applicable = {"table", *result._presentation.views} & set(DISPLAY_TYPES)
    for display_type in DISPLAY_TYPES[2:]:
        try:
            chart = build_chart(result, display_type)
        except dmql.Error:
            continue
        applicable.add(display_type)
        for width in () if display_type == "tree" else (20, 45, 80):
            lines = render_chart(chart, width)
            assert len(lines) > 1
            assert max(map(cell_len, lines)) <= width
    rejected = next(display_type for display_type in DISPLAY_TYPES if display_type not in applicable)
    error = capture_error(demo, f"{example} display as {rejected}")
    assert error.message.startswith(f"{kind} cannot be displayed as {rejected}")
    assert set(error.hint.removeprefix("choose from: ").split(", ")) == applicable


def test_a_rejected_display_gives_its_reason_and_saves_no_result(demo):
    error = capture_error(demo, "cluster customers as refused into 3 display as tree")
    assert "only `using hierarchical` gives a tree" in error.message
    assert "no table" in capture_error(demo, "select * from refused").message


def test_an_empty_result_has_an_empty_chart(demo):
    result = demo.execute("mine relevance from students analyze status such that false display as bar chart")
    assert "0 rows" in repr(result)
    assert build_chart(result).title == "No rows"


def test_text_bars_are_proportional_to_values(db):
    result = db.execute("select * from (values ('a', 10), ('b', -5), ('c', 2.5), ('d', null)) as t (name, size)")
    a, b, c, d = render_chart(build_chart(result), 80)[1:]
    assert [line.count("█") for line in (a, b, c, d)] == [25, 13, 6, 0]
    assert b.index("█") < b.index("│") == a.index("│") < a.index("█")
    assert "NULL" in d


def test_a_cube_has_a_line_for_each_member(demo):
    chart = build_chart(demo.execute(CUBE))
    query = "select department, year(date), sum(quantity * price) from sales join items using (item) group by all"
    cells = {
        (series.name, int(year)): value
        for series in chart.series
        for year, value in zip(chart.labels, series.values, strict=True)
    }
    assert isinstance(chart, spec.LineChart)
    assert cells == pytest.approx({(name, year): float(value) for name, year, value in to_rows(demo.execute(query))})
    pivoted = build_chart(demo.execute("pivot item"))
    assert (pivoted.labels, pivoted.series) == (chart.labels, chart.series)


def test_a_numeric_dimension_is_not_a_measure(demo):
    demo.execute("define cube sizes [item, quantity]: lines = count(*) from sales")
    assert build_chart(demo.execute("compute cube sizes"), "bar").scale.name == "lines"


def test_omitted_rows_count_toward_the_pie_total(demo):
    result = demo.execute("characterize graduates in relevance to major, gpa top 2 display as pie chart")
    weights = [row["t_weight"] for row in to_records(result)]
    assert build_chart(result).fractions == pytest.approx((*weights, 1 - sum(weights)))
    assert build_chart(result).labels[-1] == "(other)"


def test_boxes_of_statistics_and_of_rows_agree_with_numpy(db):
    values = np.random.default_rng(1).lognormal(size=201)
    db.register("t", pd.DataFrame({"x": values}))
    q1, median, q3 = np.quantile(values, [0.25, 0.5, 0.75], method="inverted_cdf")
    fence = q3 + 1.5 * (q3 - q1)
    for statement in ("summarize t", "select x from t"):
        (box,) = build_chart(db.execute(statement)).boxes
        assert (box.q1, box.median, box.q3, box.maximum) == (q1, median, q3, values.max())
        assert box.whiskers == pytest.approx((values.min(), fence))
        assert box.outlier_count == (values > fence).sum() > 0


def test_the_confusion_matrix_is_the_side_table(demo):
    result = demo.execute("classify loans by outcome using bayes")
    chart = build_chart(result)
    cells = {
        (row.name, label): int(text)
        for row, line in zip(chart.rows, chart.cell_labels, strict=True)
        for label, text in zip(chart.labels, line, strict=True)
    }
    assert cells == {(actual, predicted): count for actual, predicted, count in to_rows(result["confusion"])}
    assert f"{dict(to_rows(result['metrics']))['accuracy']:.1%}" in chart.title


def test_a_large_tree_accounts_for_every_rule(demo):
    result = demo.execute("classify loans by outcome with unpruned holdout 0")
    chart = build_chart(result)
    leaves = chart.root.list_leaves()
    assert len(leaves) <= 24 < len(result)
    assert sum(1 if leaf.group else int(leaf.leaf_value.split()[0]) for leaf in leaves) == len(result)
    assert f"{len(result)} rules" in chart.caption


def test_a_dendrogram_accounts_for_every_row(demo):
    result = demo.execute("cluster customers into 4 using hierarchical")
    sizes = {}
    for leaf in build_chart(result).root.list_leaves():
        number = int(leaf.group.split(":")[0])
        sizes[number] = sizes.get(number, 0) + (1 if leaf.label.startswith("row") else int(leaf.label.split()[0]))
    assert sizes == {row["cluster"]: row["size"] for row in to_records(result)}


def test_a_cluster_scatter_uses_the_most_discriminative_attributes(db):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(300, 4)), columns=["a", "b", "c", "d"])
    frame.loc[:99, "b"] += 30
    frame.loc[200:, "d"] += 30
    db.register("t", frame)
    chart = build_chart(db.execute("cluster t into 3 with scale 'none'"))
    assert (chart.x.name, chart.y.name) == ("b", "d")
    assert [len(series.xs) for series in chart.series] == [100, 100, 100]


def test_anomalies_are_marked_in_any_row_order(demo):
    statement = "mine trends from sales analyze sum(quantity * price) as revenue over date generalize date to month"
    result = demo.execute(f"{statement} order by value")
    chart = build_chart(result)
    expected = {row["period"]: row["value"] - row["deviation"] for row in to_records(result) if row["unusual"]}
    assert {chart.labels[deviation.position]: deviation.expected for deviation in chart.deviations} == pytest.approx(
        expected
    )
    assert list(chart.labels) == sorted(chart.labels)
    assert "revenue" in chart.title
    assert isinstance(build_chart(demo.execute(f"{statement} such that unusual")), spec.BarChart)


@pytest.mark.parametrize(
    ("query", "kind"),
    [
        ("select channel, count(*) from customers group by all", spec.BarChart),
        ("select year(date) as year, count(*) from sales group by all", spec.LineChart),
        ("select date, count(*) from sales group by all", spec.LineChart),
        ("select item, month(date) as month, count(*) from sales group by all", spec.Heatmap),
        ("select channel, count(*), avg(income) from customers group by all", spec.FacetGrid),
        ("select * from customers", spec.ScatterPlot),
        ("select channel, spend from customers", spec.BoxPlot),
        ("select channel from customers", spec.BarChart),
        ("select 1 as a, 2 as a", spec.BarChart),
    ],
)
def test_the_chart_type_is_inferred_from_sql_columns(demo, query, kind):
    assert isinstance(build_chart(demo.execute(query)), kind)


EDGE_CASE_VALUES = [
    "null", "'nan'::double", "'inf'::double", "1e308 * (1 - 2 * (n % 2))", "0", "n::hugeint << 100", "n > 1",
    "n::decimal(38, 20)", "[n]", "{'a': n}", "map {n: n}", "uuid()", "'x'::blob", "to_days(n::int)",
    "time '10:00' + to_hours(n)", "'infinity'::date", "now() + to_days(n::int)", "'a'::enum('a')", "''", ":text || n",
    "'名前' || n", "repeat('long ', 500) || n",
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("value", EDGE_CASE_VALUES)
@pytest.mark.filterwarnings("error")
def test_edge_case_values_are_rendered_or_rejected(db, value):
    for columns in (f"{value} as a, n", f"'k' || n as a, {value} as b", f"n % 2 as a, {value} as b, {value} as c"):
        result = db.execute(f"select {columns} from range(4) as t (n)", {"text": MARKUP_TEXT})
        for display_type in (None, *DISPLAY_TYPES[2:]):
            try:
                lines = render_chart(build_chart(result, display_type), 60)
            except dmql.Error:
                continue
            assert max(map(cell_len, lines)) <= 60
            assert "\x1b" not in "".join(lines)


def test_captions_report_omitted_rows(db):
    bars = build_chart(db.execute("select 'k' || n as name, n as size from range(1000) as t (n)"))
    assert bars.series[0].values == tuple(range(980, 1000))
    assert bars.caption == "the largest 20 of 1,000 rows"
    points = build_chart(db.execute("select n / 2 as x, nullif(n, 7) / 3 as y from range(100000) as t (n)"))
    assert points.caption == "a sample of 5,000 of 99,999 rows; excludes 1 row with missing values"
    assert all(math.isclose(2 * x, 3 * y) for x, y in zip(points.series[0].xs, points.series[0].ys, strict=True))


def test_charts_that_share_a_legend_have_the_same_series(db):
    grid = "from range(2020, 2024) as y (year), range(12) as g (n)"
    chart = build_chart(
        db.execute(f"select year, 'g' || n as name, n as rising, 1000.0 - 50 * n as falling {grid}"), "line"
    )
    assert [[series.name for series in facet.series] for facet in chart.charts] == [[f"g{n}" for n in range(4, 12)]] * 2
    db.execute(f"create table t as select year, 'g' || n as name, n as a, nullif(n, 0) as b {grid} where n < 3")
    first, second = build_chart(db.execute("summarize t in relevance to a, b group by year, name"), "line").charts
    assert [series.name for series in first.series] == [series.name for series in second.series] == ["g0", "g1", "g2"]
    assert np.isnan(second.series[0].values).all()


def test_a_slice_is_named_once(demo):
    chart = build_chart(demo.execute(f"{CUBE}; slice date = '2024'"))
    assert (chart.title, chart.labels) == ("revenue by department, for date 2024", ("fresh", "household", "pantry"))


def test_bars_of_periods_are_in_order(demo):
    chart = build_chart(demo.execute("characterize sales in relevance to date generalize date to year"))
    assert chart.labels == ("2021", "2022", "2023", "2024")


@pytest.mark.parametrize(
    ("query", "kind"),
    [
        ("select range as postal_code, range % 7 as sales from range(30)", spec.BarChart),
        ("select range as zip, range * 7 % 30 as sales from range(30) order by sales desc", spec.BarChart),
        ("select range as tenure, range * 2 as sales from range(30)", spec.LineChart),
    ],
)
def test_codes_and_rankings_are_not_joined_by_a_line(db, query, kind):
    assert type(build_chart(db.execute(query))) is kind
