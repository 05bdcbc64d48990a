from datetime import date

import numpy as np
import pandas as pd
import pytest
from statsmodels.robust.robust_linear_model import RLM
from statsmodels.tsa.seasonal import STL

from dmql.mining.time_series.decomposition import _compute_huber_residuals
from tests.mining.synthetic_data import mine_frame
from tests.support import capture_error, join_notes, to_records, to_rows

SEASON = np.array([-12, -9, -3, 2, 6, 11, 9, 3, -4, -8, -10, 15.0])
SUM = "mine trends from t analyze sum(x) over day"


def make_monthly(values):
    return pd.DataFrame({"day": pd.date_range("2015-01-01", periods=len(values), freq="MS").date, "x": values})


def make_daily(values, start="2023-01-01"):
    return pd.DataFrame({"day": pd.date_range(start, periods=len(values)).date, "x": values})


def make_seasonal_series(months, seed=0):
    times = np.arange(months)
    return 100 + 0.5 * times + SEASON[times % 12] + np.random.default_rng(seed).normal(size=months)


def test_planted_trend_season_and_spikes_are_found(db):
    values = make_seasonal_series(72)
    values[[20, 45, 71]] += [25, -20, 15]
    result = mine_frame(db, make_monthly(values), SUM)
    actual = result.to_pandas()
    assert list(actual.columns[:6]) == ["period", "value", "trend", "seasonal", "deviation", "unusual"]
    assert list(actual["period"][actual["unusual"]]) == ["2016-09", "2018-10", "2020-12"]
    np.testing.assert_allclose(actual["trend"], 100 + 0.5 * np.arange(72), atol=1)
    np.testing.assert_allclose(actual["seasonal"], np.tile(SEASON, 6), atol=1.6)
    np.testing.assert_allclose(actual[["trend", "seasonal", "deviation"]].sum(axis=1), values)
    assert "with a yearly season" in join_notes(result)


def test_decomposition_agrees_with_stl(db):
    values = make_seasonal_series(120) + 15 * np.sin(np.arange(120) / 20)
    actual, expected = (
        mine_frame(db, make_monthly(values), SUM).to_pandas(),
        STL(values, 12, seasonal=119, seasonal_deg=0).fit(),
    )
    np.testing.assert_allclose(actual["trend"], expected.trend, atol=2)
    np.testing.assert_allclose(actual["seasonal"], expected.seasonal, atol=1)


@pytest.mark.parametrize("noise", ["additive", "multiplicative", "counts"])
def test_clean_series_have_few_false_positives(db, noise):
    rng, times = np.random.default_rng(2), np.arange(48)
    level = np.exp(times / 30 + SEASON[times % 12] / 30)
    generate = {
        "additive": lambda: make_seasonal_series(48, rng.integers(1000)),
        "multiplicative": lambda: level * np.exp(0.05 * rng.normal(size=48)),
        "counts": lambda: rng.poisson(3 * level),
    }[noise]
    frame = pd.concat([make_monthly(generate()).assign(shop=shop) for shop in range(30)])
    assert mine_frame(db, frame, f"{SUM} per shop").to_pandas()["unusual"].sum() <= 3


def test_a_yearly_peak_is_seasonal_and_white_noise_is_not(db):
    values = 50 + np.random.default_rng(0).normal(size=36)
    assert not mine_frame(db, make_monthly(values), SUM).to_pandas()["seasonal"].any()
    values[11::12] += 40
    actual = mine_frame(db, make_monthly(values), SUM).to_pandas()
    assert not actual["unusual"].any()
    assert actual["seasonal"][11] > 30


def test_a_weekly_season_and_an_empty_day(db):
    values = np.tile([5, 50, 52, 54, 56, 70, 90.0], 20) + np.random.default_rng(0).normal(size=140)
    result = mine_frame(db, make_daily(values).drop(index=59), f"{SUM} such that unusual")
    assert [row[:2] for row in to_rows(result)] == [(date(2023, 3, 1), 0)]
    assert "weekly season" in join_notes(result)


@pytest.mark.parametrize("values", [np.full(30, 5.0), np.zeros(30), np.arange(30) * 0.1, 1e9 + np.tile(SEASON, 3)])
def test_an_exact_series_has_no_anomaly_until_perturbed(db, values):
    actual = mine_frame(db, make_monthly(values), SUM).to_pandas()
    assert not actual["unusual"].any()
    np.testing.assert_allclose(actual["deviation"], 0, atol=1e-3)
    perturbed = values + 100 * (np.arange(len(values)) == 17)
    assert list(np.flatnonzero(mine_frame(db, make_monthly(perturbed), SUM).to_pandas()["unusual"])) == [17]


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        ("sum(x)", 0),
        ("count(distinct x)", 0),
        ("round(sum(x) filter (where x > 0) / 1000, 2)", 0),
        ("avg(x)", None),
        ("sum(x) / count(*)", None),
    ],
)
def test_an_empty_period(db, measure, expected):
    frame = make_monthly(make_seasonal_series(14)).drop(index=3)
    gap = to_records(mine_frame(db, frame, f"mine trends from t analyze {measure} over day"))[3]
    assert (gap["period"], gap["value"]) == ("2015-04", expected)
    assert gap["trend"] is not None


def test_partial_periods_are_noted_and_never_unusual(db):
    frame = make_daily(100 + np.random.default_rng(0).normal(size=400), "2023-01-29")
    result = mine_frame(db, frame, f"{SUM} generalize day to month")
    actual = result.to_pandas()
    assert "never unusual: 2023-01 and 2024-03" in join_notes(result)
    assert not actual["unusual"].iloc[[0, -1]].any()
    assert actual["trend"].min() > 2900
    assert "partial" not in join_notes(mine_frame(db, make_daily(np.ones(365)), f"{SUM} generalize day to month"))
    assert "never unusual: 2017" in join_notes(
        mine_frame(db, make_monthly(np.ones(30)), f"{SUM} generalize day to year")
    )


@pytest.mark.parametrize(
    ("level", "periods"),
    [
        ("day", ["1969-12-31", "1970-01-01"]),
        ("week", ["1969-12-29"]),
        ("month", ["1969-12", "1970-01"]),
        ("quarter", ["1969-Q4", "1970-Q1"]),
        ("year", ["1969", "1970"]),
        ("hour", ["1969-12-31 23:00:00", "1970-01-01 00:00:00", "1970-01-01 01:00:00"]),
    ],
)
def test_period_units(db, level, periods):
    db.execute("create table t(day timestamp); insert into t values ('1969-12-31 23:59'), ('1970-01-01 01:00'), (null)")
    result = db.execute(f"mine trends from t over day generalize day to {level}")
    assert [str(row[0]) for row in to_rows(result)] == periods
    assert sum(row[1] for row in to_rows(result)) == 2
    assert "excluded 1 row with no day" in join_notes(result)


def test_groups_share_one_calendar_and_null_is_a_group(db):
    frame = pd.concat([make_monthly([1, 2, 3]).assign(value="a"), make_monthly([7]).assign(value=None)])
    result = mine_frame(db, frame, f"{SUM} per value")
    assert result.columns[:3] == ["value_1", "period", "value"]
    assert [row[0:3:2] for row in to_rows(result)] == [("a", 1), ("a", 2), ("a", 3), (None, 7), (None, 0), (None, 0)]
    assert len(result["summary"]) == 2


def test_integer_periods_accept_a_season(db):
    frame = pd.DataFrame({"year": range(1900, 2020, 5), "x": np.tile([1, 5, 9], 8)})
    actual = mine_frame(db, frame, "mine trends from t analyze sum(x) over year with season 3").to_pandas()
    assert list(actual["period"]) == list(frame["year"])
    np.testing.assert_allclose(actual["seasonal"], frame["x"] - 5, atol=1e-6)


def test_a_sparse_series_has_no_anomalies(db):
    result = mine_frame(db, make_daily(np.full(120, 30.0))[::9], f"{SUM} generalize day to day")
    assert not result.to_pandas()["unusual"].any()
    assert "use longer periods" in join_notes(result)


def test_the_demos_two_unusual_months(demo):
    result = demo.execute("mine trends from sales analyze sum(quantity * price) such that unusual")
    assert [row[0] for row in to_rows(result)] == ["2022-09", "2024-05"]


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        ("analyze price", "sum(price)"),
        ("analyze sum(price), count(*)", "one measure"),
        ("analyze max(item)", "must be numeric"),
        ("over item", "needs a date"),
        ("over date generalize date to decade", "choose from: day, week"),
        ("over date generalize item", "only the date"),
        ("over order_id * order_id", "the limit is 50,000"),
    ],
)
def test_invalid_statements_are_rejected(demo, clauses, message):
    assert message in str(capture_error(demo, f"mine trends from sales {clauses}"))


@pytest.mark.parametrize("seed", range(3))
def test_the_robust_fit_agrees_with_statsmodels(seed):
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(60, 4))
    values = design.sum(axis=1) + rng.standard_t(2, 60)
    expected = RLM(values, design).fit(maxiter=10, conv="coefs", tol=1e-4).resid
    np.testing.assert_allclose(_compute_huber_residuals(design, values), expected, atol=1e-4)


@pytest.mark.parametrize("clauses", ["", "generalize day to month", "over n::hugeint"])
def test_explain_does_not_scan_the_source(db, clauses):
    source = "(select n, date '2020-01-01' + (n % 900)::int as day from range(10000000000) t(n))"
    assert "DecomposeSeries" in repr(db.execute(f"explain mine trends from {source} {clauses}"))
