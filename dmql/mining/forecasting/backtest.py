"""Measures forecast errors on the last periods of each series, by refitting without them."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Floats
from dmql.mining.forecasting.methods import Forecaster, compute_naive_errors, predict_naive
from dmql.mining.forecasting.series_batch import SeriesBatch, compute_means

_MAX_FOLDS = 3
_MIN_TRAINING_PERIODS, _MIN_TEST_PERIODS = 2, 3
_TOLERANCE = 1e-9
"""A smaller error, in values of magnitude 1, is rounding error."""


class BacktestScores(NamedTuple):
    """Each array has shape (series,). A metric is NaN where it is undefined."""

    test_periods: Floats
    mase: Floats
    smape: Floats
    coverage: Floats
    baseline: Floats


def run_backtest(forecaster: Forecaster, batch: SeriesBatch, horizon: int) -> BacktestScores:
    """Forecast up to `_MAX_FOLDS` consecutive windows of `horizon` periods within the last third of each series."""
    layout, periods = forecaster.layouts[0], np.arange(batch.values.shape[1])
    # Training periods too few for the season would test another model than the one that forecasts.
    spare_counts = batch.counts - layout.season.min_periods
    max_lengths = np.minimum(batch.counts // 3, np.where(spare_counts >= _MIN_TEST_PERIODS, spare_counts, batch.counts))
    lengths = np.minimum(horizon, max_lengths)
    scores = np.full((len(BacktestScores._fields) - 1, *batch.values.shape), np.nan)
    for fold in range(1, _MAX_FOLDS + 1):
        origins = batch.last - fold * lengths
        training_values = np.where(periods <= origins, batch.values, np.nan)
        is_valid = ((lengths > 0) & (fold * lengths <= max_lengths)).ravel()
        is_valid &= np.isfinite(training_values).sum(axis=1) >= _MIN_TRAINING_PERIODS
        if not is_valid.any():
            break
        training = SeriesBatch(training_values[is_valid])
        actual = np.where((periods > origins) & (periods <= origins + lengths), batch.values, np.nan)[is_valid]
        means, lower, upper, *_ = forecaster.predict(training)
        scales = compute_means(np.abs(compute_naive_errors(training, layout)))
        scales[scales < _TOLERANCE] = np.nan
        errors = np.abs(actual - means)
        fold_scores = [
            errors / scales,
            2 * errors / np.maximum(np.abs(actual) + np.abs(means), _TOLERANCE),
            (lower - _TOLERANCE <= actual) & (actual <= upper + _TOLERANCE),
            np.abs(actual - predict_naive(training, layout)[0]) / scales,
        ]
        scores[:, is_valid] = np.where(np.isnan(actual), scores[:, is_valid], fold_scores)
    test_periods = np.isfinite(scores[1]).sum(axis=1, dtype=np.float64)
    return BacktestScores(test_periods, *(compute_means(metric).ravel() for metric in scores))
