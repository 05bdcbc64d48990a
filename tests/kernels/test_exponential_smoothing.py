import numpy as np
import pytest
from statsmodels.tsa.exponential_smoothing.ets import ETSModel
from statsmodels.tsa.forecasting.theta import ThetaModel
from statsmodels.tsa.holtwinters import ExponentialSmoothing
from statsmodels.tsa.statespace.sarimax import SARIMAX

from dmql.kernels.exponential_smoothing import ALPHA, fit_smoothing

HORIZON = 9


def run_kernel(values, parameters, season=(0.0,), is_multiplicative=False, free_alpha=False):
    """Return the predictions of `values` and of `HORIZON` further periods, the deviance and the parameters."""
    padded, point = np.r_[values, np.full(HORIZON, np.nan)][None], np.array([parameters], float)
    minimums, maximums, predictions, deviances = point.copy(), point.copy(), np.empty_like(padded), np.empty(1)
    if free_alpha:
        minimums[0, ALPHA], maximums[0, ALPHA] = 0, 1
    phases, steps = np.arange(padded.size) % len(season), np.full_like(point, 0.1)
    series = (padded, phases, np.zeros(1, np.int64), np.array([is_multiplicative]), np.array([season], float))
    fit_smoothing(*series, minimums, maximums, steps, point, np.empty(len(season)), predictions, deviances)
    return predictions[0], deviances[0], point[0]


def make_values(count=60):
    rng = np.random.default_rng(0)
    return 50 + rng.normal(0.2, 1, count).cumsum() + rng.normal(size=count)


@pytest.mark.parametrize(("form", "season"), [("add", [3, -1, 2, -4]), ("mul", [1.2, 0.9, 1.1, 0.8])])
def test_damped_holt_winters_matches_statsmodels(form, season):
    values = make_values() * np.tile([1.15, 0.95, 1.1, 0.8], 15)
    initial = {"seasonal_periods": 4, "initial_level": 49, "initial_trend": 0.5, "initial_seasonal": season}
    model = ExponentialSmoothing(values, "add", True, form, initialization_method="known", **initial)
    expected = model.fit(0.4, 0.2, 0.3 * (1 - 0.4), 0.9, optimized=False)
    actual, *_ = run_kernel(values, [0.4, 0.2, 0.3, 0.9, 0, 49, 0.5], season, form == "mul")
    np.testing.assert_allclose(actual[:60], expected.fittedvalues)
    # At whole cycles ahead, statsmodels does not use the last update of the season.
    np.testing.assert_allclose(actual[60:63], expected.forecast(3))


@pytest.mark.parametrize("error", ["add", "mul"])
def test_forecast_and_likelihood_match_statsmodels(error):
    values = make_values()
    model = ETSModel(values, error, "add", True, initialization_method="known", initial_level=49, initial_trend=0.5)
    expected = model.smooth([0.4, 0.4 * 0.2, 0.9])
    actual, deviance, _ = run_kernel(values, [0.4, 0.2, 0, 0.9, 0, 49, 0.5], [error == "mul"], error == "mul")
    np.testing.assert_allclose(actual, np.r_[expected.fittedvalues, expected.forecast(HORIZON)])
    assert deviance == pytest.approx(-2 * expected.llf - len(values) * (np.log(2 * np.pi) + 1))


def test_search_finds_the_maximum_likelihood_of_statsmodels():
    values = make_values(200)
    expected = ETSModel(values, initialization_method="known", initial_level=50).fit(disp=False)
    *_, parameters = run_kernel(values, [0.1, 0, 0, 1, 0, 50, 0], free_alpha=True)
    assert parameters[ALPHA] == pytest.approx(expected.smoothing_level, abs=0.002)


def test_a_drift_of_half_the_slope_matches_the_theta_model():
    values = make_values(200)
    expected = ThetaModel(values, deseasonalize=False).fit()
    actual, *_ = run_kernel(values, [expected.params["alpha"], 0, 0, 1, 0, values[0], expected.params["b0"] / 2])
    np.testing.assert_allclose(actual[-HORIZON:], expected.forecast(HORIZON))


def test_the_transient_state_is_an_autoregression_that_skips_gaps():
    values = make_values()
    values[[10, 11, 30]] = np.nan
    expected = SARIMAX(values - 50, order=(1, 0, 0)).filter([0.7, 1]).predict(0, len(values) + HORIZON - 1)
    np.testing.assert_allclose(run_kernel(values, [0, 0, 0, 1, 0.7, 50, 0])[0], 50 + expected)
