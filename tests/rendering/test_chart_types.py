"""Checks waterfalls, histograms, curves, bands, maps and titles in both renderers."""

import math

import numpy as np
import pytest

import dmql
from dmql.rendering.charts import spec
from dmql.rendering.charts.builders import choose_histogram_edges
from dmql.rendering.figures.figure_layout import to_figure
from dmql.rendering.terminal.text_charts import render_chart

SCALE = spec.Scale("profit")
WATERFALL = spec.WaterfallChart(
    title="change",
    start=("2019", 1000.0),
    steps=(("city = 'Oslo'", 40.0), ("city = 'Rome'", -10.0)),
    end=("2020", 1030.0),
    scale=SCALE,
)


def test_waterfall_steps_are_contiguous_and_signed():
    bars = WATERFALL.list_bars()
    assert [(bar.start, bar.end, bar.text) for bar in bars[1:3]] == [(1000, 1040, "+40"), (1040, 1030, "-10")]
    assert bars[0].start == bars[-1].start == 980
    assert [line.split()[-1][0] for line in render_chart(WATERFALL, 80)[1:]] == list("▒█░▒")
    assert [patch.get_width() for patch in to_figure(WATERFALL).axes[0].patches] == [20, 40, -10, 50]


@pytest.mark.parametrize("seed", range(20))
def test_histogram_edges_cover_every_value(seed):
    generator = np.random.default_rng(seed)
    values = generator.normal(generator.normal() * 100, 10.0 ** generator.integers(-6, 9), 1 + seed * 50)
    edges = choose_histogram_edges(values.min(), values.max(), len(values), is_integer=False)
    assert edges[0] <= values.min() < edges[1] and edges[-2] <= values.max() < edges[-1]
    assert len(edges) <= 22 and np.allclose(np.diff(edges), edges[1] - edges[0], rtol=0.02, atol=0)


def test_a_value_on_an_edge_is_in_the_bin_above():
    with dmql.connect() as connection:
        figure = connection.execute("from (values (0.0), (0.3), (0.3), (0.35), (0.4)) t(ratio)").plot("histogram")
    assert [patch.get_height() for patch in figure.axes[0].patches] == [1, 0, 0, 3, 1]


def test_a_band_covers_only_its_periods():
    nan = math.nan
    chart = spec.LineChart(
        title="sales",
        x_title="month",
        labels=tuple("abcd"),
        x_values=(0, 1, 2, 3),
        series=(spec.Series("actual", (1, 2, nan, nan)), spec.Series("forecast", (nan, nan, 3, 4))),
        scale=SCALE,
        band=spec.Band("95% interval", (nan, nan, 2, 2), (nan, nan, 4, 6)),
    )
    lines = render_chart(chart, 80)
    assert lines[1].startswith("6 ┤") and "░ 95% interval" in lines[-1]
    assert min(line.index("░") for line in lines[1:13] if "░" in line) > 45
    assert to_figure(chart).axes[0].dataLim.ymax == 6


def test_a_curve_is_drawn_above_its_baseline():
    curve, baseline = spec.PointSeries("model", (0, 0.1, 1), (0, 0.9, 1)), spec.PointSeries("random", (0, 1), (0, 1))
    chart = spec.CurveChart(title="ROC", x=spec.Scale("x"), y=spec.Scale("y"), series=(curve,), baseline=baseline)
    middle = "".join(line[25:26] for line in render_chart(chart, 80)[2:14])
    assert middle.index("●") < middle.index("·")
    assert len(to_figure(chart).axes[0].lines) == 2


def test_a_map_shortens_longitude_by_the_cosine_of_latitude():
    points = spec.PointSeries("", (10, 20), (55, 65))
    chart = spec.ScatterPlot(title="map", x=spec.Scale("x"), y=spec.Scale("y"), series=(points,), is_map=True)
    assert to_figure(chart).axes[0].get_aspect() == pytest.approx(2)


def test_with_title_names_the_chart_of_a_saved_result(tmp_path):
    with dmql.connect() as connection:
        connection.execute("use database demo")
        result = connection.execute("mine itemsets as sets from sales display as bar chart with title 'Best sellers'")
        connection.execute(f"export sets to '{tmp_path / 'sets.svg'}'")
    assert str(result).startswith("Best sellers\n")
    assert "Best sellers" in (tmp_path / "sets.svg").read_text()
