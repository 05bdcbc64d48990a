import numpy as np
import pandas as pd
import pytest

import dmql
from dmql.rendering.charts import spec
from tests.mining.synthetic_data import mine_frame
from tests.mining.time_series.test_trends import SEASON, make_daily, make_monthly, make_seasonal_series
from tests.support import capture_error, join_notes, to_rows

SUM = "forecast t analyze sum(x) over day"
PANEL = "forecast t analyze sum(x) over time per series"
BOUNDS = ["lower", "forecast", "upper"]


def make_panel(values):
    series, times = np.indices(np.shape(values)).reshape(2, -1)
    return pd.DataFrame({"series": series, "time": times, "x": np.ravel(values)})


def measure_coverage(frame, actual):
    return np.mean((frame["lower"] <= np.ravel(actual)) & (np.ravel(actual) <= frame["upper"]))


@pytest.mark.parametrize(("method", "tolerance"), [("", 3), ("using ets", 2), ("using theta", 5), ("using naive", 9)])
def test_a_planted_trend_and_season_are_continued(db, method, tolerance):
    result = mine_frame(db, make_monthly(make_seasonal_series(72)), f"{SUM} {method}")
    actual = result.to_pandas()
    assert list(actual.columns) == ["period", "forecast", "lower", "upper"]
    assert list(actual["period"]) == [f"2021-{month:02}" for month in range(1, 13)]
    np.testing.assert_allclose(actual["forecast"], 100 + 0.5 * np.arange(72, 84) + SEASON, atol=tolerance)
    assert "with 95% intervals and a yearly season" in join_notes(result)


@pytest.mark.parametrize("count", [5, 30])
def test_an_exact_line_is_continued(db, count):
    actual = mine_frame(db, make_panel([10 + 2 * np.arange(count)]), f"{PANEL} with horizon 5").to_pandas()
    np.testing.assert_allclose(actual["forecast"], 10 + 2 * np.arange(count, count + 5), rtol=0.005)


@pytest.mark.parametrize("factor", [0, 0.3, 3])
def test_an_anomaly_is_not_fitted(db, factor):
    values = make_seasonal_series(48)
    expected = mine_frame(db, make_monthly(values), SUM)
    result = mine_frame(db, make_monthly(values * np.where(np.arange(48) == 42, factor, 1)), SUM)
    np.testing.assert_allclose(result.to_pandas()[BOUNDS], expected.to_pandas()[BOUNDS], rtol=0.03)
    assert "anomalies, excluded from the fit: 2018-07" in join_notes(result)
    assert "anomalies" not in join_notes(expected)


@pytest.mark.parametrize("indices", [[11, 23, 35, 47], [45, 46, 47], range(30, 48), range(1, 48, 7)])
def test_recurring_peaks_and_level_shifts_are_fitted(db, indices):
    values = np.random.default_rng(0).normal(100, 2, 48) + 100 * np.isin(np.arange(48), indices)
    result = mine_frame(db, make_monthly(values), SUM)
    assert "anomalies" not in join_notes(result)
    assert result.to_pandas()["upper"].iloc[-1] > 180


def test_naive_forecast_and_backtest_match_their_definitions(db):
    values = make_seasonal_series(48)
    result = mine_frame(db, make_monthly(values), f"{SUM} using naive")
    np.testing.assert_allclose(result.to_pandas()["forecast"], values[-12:])
    errors, scale = np.abs(values[36:] - values[24:36]), np.abs(values[12:36] - values[:24]).mean()
    metrics = dict(to_rows(result["metrics"]))
    assert metrics["mase"] == metrics["baseline"] == pytest.approx(errors.mean() / scale)
    assert metrics["smape"] == pytest.approx(np.mean(2 * errors / (values[36:] + values[24:36])))


def test_the_backtest_equals_a_forecast_from_the_earlier_periods(db):
    values = make_seasonal_series(48)
    metrics = dict(to_rows(mine_frame(db, make_monthly(values), SUM)["metrics"]))
    earlier = mine_frame(db, make_monthly(values[:36]), SUM).to_pandas()
    scale = np.abs(values[12:36] - values[:24]).mean()
    assert metrics["mase"] == pytest.approx(np.abs(earlier["forecast"] - values[36:]).mean() / scale, rel=1e-3)
    assert metrics["coverage"] == pytest.approx(measure_coverage(earlier, values[36:]))


@pytest.mark.parametrize("process", ["noise", "random walk", "season"])
@pytest.mark.parametrize(("interval", "tolerance"), [(95, 0.025), (80, 0.06)])
def test_intervals_are_calibrated(db, process, interval, tolerance):
    noise = np.random.default_rng(1).normal(size=(200, 66))
    processes = {"noise": noise, "random walk": noise.cumsum(axis=1), "season": noise + np.resize(SEASON, 66)}
    values = 100 + processes[process]
    result = mine_frame(db, make_panel(values[:, :60]), f"{PANEL} with season 12 horizon 6 interval {interval}%")
    assert measure_coverage(result.to_pandas(), values[:, 60:]) == pytest.approx(interval / 100, abs=tolerance)
    assert result["summary"].to_pandas()["season"].notna().mean() == pytest.approx(int(process == "season"), abs=0.1)


def test_daily_data_has_weekly_and_yearly_seasons(db):
    days = np.arange(4 * 365)
    expected = 200 + 30 * (days % 7 == 5) + 50 * np.sin(2 * np.pi * days / 365.2425)
    values = expected + np.random.default_rng(0).normal(0, 5, len(days))
    result = mine_frame(db, make_daily(values[:-200]), f"{SUM} with horizon 200")
    assert "a weekly and yearly season" in join_notes(result)
    assert np.abs(result.to_pandas()["forecast"] - expected[-200:]).mean() < 3


def test_business_days_continue_after_the_weekend(db):
    frame = pd.DataFrame({"day": pd.bdate_range("2024-01-01", periods=40).date, "x": [5, 1, 2, 3, 9] * 8})
    actual = mine_frame(db, frame, SUM).to_pandas()
    assert list(pd.to_datetime(actual["period"])) == list(pd.date_range("2024-02-26", "2024-03-01"))
    np.testing.assert_allclose(actual["forecast"], [5, 1, 2, 3, 9], rtol=1e-3)


def test_a_partial_last_period_is_forecast_and_not_fitted(db):
    frame = make_daily(np.full(365 + 10, 10.0))
    result = mine_frame(db, frame, f"{SUM} generalize day to month with horizon 2")
    actual = result.to_pandas()
    assert list(actual["period"]) == ["2024-01", "2024-02"]
    np.testing.assert_allclose(actual["forecast"], 305, atol=10)
    assert "partial periods, excluded from the fit: 2024-01" in join_notes(result)


def test_gaps_are_skipped(db):
    frame = make_monthly(make_seasonal_series(72)).drop([5, 20, 21, 22, 23, 50, 70])
    actual = mine_frame(db, frame, "forecast t analyze avg(x)").to_pandas()
    np.testing.assert_allclose(actual["forecast"], 100 + 0.5 * np.arange(72, 84) + SEASON, atol=3.5)


def test_periods_before_a_launch_are_not_zeros(db):
    months = pd.date_range("2020-01-01", periods=36, freq="MS").date
    rows = [("old", month) for index, month in enumerate(months) for _ in range(5 + index % 3)]
    rows += [("new", month) for index, month in enumerate(months[-5:]) for _ in range(40 + index % 3)]
    actual = mine_frame(db, pd.DataFrame(rows, columns=["item", "day"]), "forecast t per item").to_pandas()
    assert actual[actual["item"] == "new"][BOUNDS].stack().between(33, 49).all()


def test_intermittent_demand_has_its_mean_and_no_negative_bound(db):
    rng = np.random.default_rng(0)
    values = (rng.random((200, 66)) < 0.15) * rng.geometric(0.3, (200, 66))
    frame = make_panel(values[:, :60]).query("x > 0")
    result = mine_frame(db, frame, f"{PANEL} with season 12 horizon 6")
    actual = result.to_pandas()
    assert actual["forecast"].mean() == pytest.approx(0.15 / 0.3, rel=0.15)
    assert (actual["lower"] == 0).all()
    assert measure_coverage(actual, values[:, 60:]) > 0.94
    assert "missing" not in join_notes(result)


@pytest.mark.parametrize("method", ["auto", "ets", "theta", "naive"])
def test_degenerate_series_have_finite_ordered_bounds(db, method):
    times, noise = np.arange(40.0), np.random.default_rng(0).normal(size=40)
    values = [0 * times, 0 * times + 7, 40 - times, 0.5**times, 2**times, -times, times == 39, times == 0, times % 2]
    values += [1e300 * noise, 1e-300 * noise, 1e12 + noise, np.exp(8 * noise), np.where(times < 38, np.nan, times)]
    actual = mine_frame(db, make_panel(values), f"{PANEL} using {method} with season 4 horizon 30").to_pandas()
    assert np.isfinite(actual[BOUNDS]).all(axis=None)
    assert (np.diff(actual[BOUNDS]) >= 0).all()
    assert (actual[~actual["series"].isin([5, 9, 10])]["lower"] >= 0).all()
    np.testing.assert_allclose(actual[actual["series"] < 2][BOUNDS], np.repeat([0, 7], 90).reshape(-1, 3), atol=1e-6)
    np.testing.assert_allclose(actual[actual["series"] == 11]["forecast"] - 1e12, 0, atol=3)


def test_series_with_one_value_or_none(db):
    result = mine_frame(db, make_panel([[np.nan] * 3, [np.nan, np.nan, 4], [1, 2, 3]]), f"{PANEL} with horizon 1")
    assert to_rows(result)[:2] == [(0, 3, None, None, None), (1, 3, pytest.approx(4), None, None)]
    assert "1 series has no value" in join_notes(result)
    assert "1 series has only one value" in join_notes(result)
    assert len(result.plot().axes) >= 2


def test_a_result_depends_on_neither_threads_nor_row_order_nor_other_series():
    frame = make_panel(50 + np.random.default_rng(0).normal(size=(40, 20)).cumsum(axis=1))
    results = []
    for threads, rows in ((1, frame), (3, frame.sample(frac=1, random_state=0)), (1, frame.query("series == 39"))):
        with dmql.connect(threads=threads) as connection:
            results.append(to_rows(mine_frame(connection, rows, PANEL)))
    assert results[0] == results[1]
    assert results[0][-10:] == results[2]


@pytest.mark.slow
def test_ten_thousand_series_in_one_statement(db):
    levels = np.arange(1, 10_001)
    values = levels[:, None] * np.random.default_rng(0).uniform(0.99, 1.01, (10_000, 6))
    actual = mine_frame(db, make_panel(values), f"{PANEL} with horizon 2").to_pandas()
    np.testing.assert_allclose(actual["forecast"], np.repeat(levels, 2), rtol=0.02)


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        ("with interval 100%", "below 100%"),
        ("with interval 95", "from 0 to 100%"),
        ("with horizon 0", "1 or more"),
        ("with horizon 10001", "at most 10,000"),
        ("with horizon 10000", "2,000,000 rows"),
    ],
)
def test_invalid_options_are_rejected(db, clauses, message):
    db.register("t", make_panel(np.ones((300, 3))))
    assert message in str(capture_error(db, f"{PANEL} {clauses}"))


def test_the_chart_has_history_forecast_and_band_for_the_remaining_series(db):
    values = 50 + np.random.default_rng(0).normal(size=(3, 20))
    statement = "mine forecast as f from t analyze sum(x) over time per series with horizon 4"
    result = mine_frame(db, make_panel(values), f"{statement} such that series > 0 order by forecast")
    grid = result._presentation.select_chart(None).require_chart()
    assert isinstance(grid, spec.FacetGrid)
    assert sorted(chart.title for chart in grid.charts) == ["1", "2"]
    for chart in grid.charts:
        expected = result.to_pandas().query(f"series == {chart.title}").sort_values("period")
        history, forecast = (series.values for series in chart.series)
        np.testing.assert_array_equal(history, np.r_[values[int(chart.title)], np.full(4, np.nan)])
        np.testing.assert_array_equal(np.c_[chart.band.lower, forecast, chart.band.upper][20:], expected[BOUNDS])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "horizon", "max_mase"), [("m3", 18, 0.84), ("tourism", 24, 1.5)])
def test_accuracy_on_forecasting_competitions(db, real_data, name, horizon, max_mase):
    data = pd.read_csv(real_data / f"{name}_monthly.csv.gz").sort_values(["series", "t"])
    training, test = data.query("split == 'train'"), data.query("split == 'test'")
    by_series = training.groupby("series")
    # All series of a statement share one calendar, so their ends are aligned.
    frame = training.assign(time=training["t"] - by_series["t"].transform("max"), x=training["value"])
    actual = mine_frame(db, frame, f"{PANEL} with season 12 horizon {horizon}").to_pandas()
    scales = by_series["value"].diff(12).abs().groupby(training["series"]).mean()[actual["series"]]
    assert np.mean(np.abs(actual["forecast"] - test["value"].to_numpy()) / scales.to_numpy()) <= max_mase
    assert measure_coverage(actual, test["value"]) >= 0.93
