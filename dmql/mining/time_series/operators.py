"""Plans and runs `mine trends`: decomposes each time series."""

from dataclasses import dataclass

import numpy as np

from dmql.common.array_types import Floats
from dmql.common.result_table import ResultTable
from dmql.context import Context
from dmql.mining.time_series.decomposition import Decomposition, build_seasonal_bases, decompose_series
from dmql.mining.time_series.result import build_result
from dmql.mining.time_series.series import TimeSeries, plan_series
from dmql.mining.time_series.spec import SEASON, SIGNIFICANCE, MineTrends
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator

_MIN_UNEXPLAINED_SCORE = 3


def plan_trends(node: MineTrends, backend: Backend, context: Context) -> Operator[ResultTable]:
    return DecomposeSeries(plan_series(node), node, node.spec.options[SEASON], float(node.spec.options[SIGNIFICANCE]))


@dataclass(frozen=True)
class DecomposeSeries(Operator[ResultTable]):
    input: Operator[TimeSeries]
    node: MineTrends
    season: int | None
    significance: float

    def execute(self, context: Context) -> ResultTable:
        series = self.input.run(context)
        seasons = series.calendar.list_seasons(series.slots, self.season)
        # Where many periods count as 0, every sale would look like a spike.
        is_zero = series.values == 0
        is_sparse = 3 * is_zero.sum(axis=1) > np.isfinite(series.values).sum(axis=1)
        is_sparse &= (series.is_empty & is_zero).any(axis=1)
        if is_sparse.any():
            subject = f"each of {is_sparse.sum():,} series" if series.groups else "the series"
            context.add_note(f"over a third of {subject} is empty, so no period is unusual; use longer periods")
        fits, bases = [], build_seasonal_bases(seasons)
        with context.thread_pool.track_progress("fitting", len(series.values), "series") as progress:
            for values, skip_test in zip(series.values, is_sparse, strict=True):
                context.thread_pool.check_cancelled()
                usable, significance = ~np.isnan(values) & ~series.is_partial, None if skip_test else self.significance
                fit = decompose_series(values, usable, bases, significance or None)
                fits.append(_accept_duration_changes(fit, values, series.duration_changes))
                progress[0] += 1
        return build_result(self.node, series, fits, seasons, context)


def _accept_duration_changes(fit: Decomposition, values: Floats, duration_changes: Floats) -> Decomposition:
    """Unflag the outliers that the time added or removed by a clock change or a leap day explains."""
    if not duration_changes.any():
        return fit
    expected = fit.trend + fit.seasonal
    with np.errstate(all="ignore"):
        # That time may be up to twice as busy as the mean.
        unexplained_scores = np.abs(fit.scores) * (1 - 2 * duration_changes * np.abs(expected / (values - expected)))
    is_explained = fit.is_outlier & (duration_changes > 0) & (unexplained_scores < _MIN_UNEXPLAINED_SCORE)
    return fit._replace(is_outlier=fit.is_outlier & ~is_explained, scores=np.where(is_explained, np.nan, fit.scores))
