"""Fits exponential smoothing with a damped trend and one season, ETS(A,Ad,A) or ETS(M,Ad,M), by maximum likelihood.

Bounds on the parameters give the simpler models, and Theta. A NaN value advances the state without correcting it, so
the same recursion skips gaps and forecasts.
"""

from math import inf, isnan, log

from dmql.common.array_types import Flags, Floats, Int64s
from dmql.kernels.jit import kernel, subroutine

ALPHA, BETA, GAMMA, PHI, RHO, LEVEL, TREND = range(7)
"""The parameter indices. BETA is a fraction of alpha, and GAMMA of 1 - alpha. LEVEL and TREND are initial states.

RHO is the autoregressive coefficient of a transient state, which takes the part of each error that the level does not.
"""

_SEARCH_ROUNDS = 30
_MIN_VARIANCE = 1e-24
"""Smaller errors, in values of magnitude 1, are rounding errors."""


@subroutine
def _filter_series(
    values: Floats,
    phases: Int64s,
    start: int,
    is_multiplicative: bool,
    parameters: Floats,
    initial_season: Floats,
    season: Floats,
    predictions: Floats,
) -> float:
    """Write the prediction of each period from `start` on, and return the deviance, up to a constant."""
    alpha, phi, level, trend = parameters[ALPHA], parameters[PHI], parameters[LEVEL], parameters[TREND]
    beta, gamma = parameters[BETA] * alpha, parameters[GAMMA] * (1 - alpha)
    rho, transient = parameters[RHO], 0.0
    for phase in range(len(season)):
        season[phase] = initial_season[phase]
    squares, count, product, log_product = 0.0, 0.0, 1.0, 0.0
    for index in range(start, len(values)):
        value, phase = values[index], phases[index]
        trend *= phi
        transient *= rho
        # A multiplicative model must stay positive, so a steep fall becomes geometric.
        level = max(level + trend, abs(level) / 2) if is_multiplicative else level + trend
        adjusted = max(level + transient, level / 8) if is_multiplicative else level + transient
        seasonal = season[phase]
        predictions[index] = prediction = adjusted * seasonal if is_multiplicative else adjusted + seasonal
        if isnan(value):
            continue
        if is_multiplicative:
            error, correction = value / prediction - 1, value / seasonal - adjusted
            season[phase] = seasonal + gamma * error * seasonal
            # A logarithm for each period would take longer than the recursion.
            product *= prediction
            if not 1e-100 < product < 1e100:
                product, log_product = 1.0, log_product + log(product)
        else:
            error = correction = value - seasonal - adjusted
            season[phase] = seasonal + gamma * error
        level += alpha * correction
        trend += beta * correction
        transient += (1 - alpha) * correction
        squares += error * error
        count += 1
    return count * log(squares / count + _MIN_VARIANCE) + 2 * (log_product + log(product))


@kernel
def fit_smoothing(
    values: Floats,
    phases: Int64s,
    starts: Int64s,
    is_multiplicative: Flags,
    initial_seasons: Floats,
    minimums: Floats,
    maximums: Floats,
    steps: Floats,
    parameters: Floats,
    season: Floats,
    predictions: Floats,
    deviances: Floats,
) -> None:
    """Optimize `parameters` in place for each row of `values`, and write its `predictions` and `deviances`.

    The coordinate search starts with `steps`, and skips parameters with equal bounds. `season` is a scratch buffer.
    """
    for row in range(len(values)):
        point, deviance = parameters[row], inf
        # The first iteration evaluates the initial point, and the last writes the predictions of the best.
        last_iteration = _SEARCH_ROUNDS * len(point)
        for iteration in range(-1, last_iteration + 1):
            index, is_trial = iteration % len(point), 0 <= iteration < last_iteration
            previous = point[index]
            if is_trial:
                point[index] = min(max(previous + steps[row, index], minimums[row, index]), maximums[row, index])
                if point[index] == previous:
                    steps[row, index] *= -0.5
                    continue
            trial = _filter_series(
                values[row],
                phases,
                starts[row],
                is_multiplicative[row],
                point,
                initial_seasons[row],
                season,
                predictions[row],
            )
            if trial < deviance:
                deviance = trial
                steps[row, index] *= 1.5
            elif is_trial:
                point[index] = previous
                steps[row, index] *= -0.5
        deviances[row] = deviance
