"""Defines the options and the logical node of `mine forecast`."""

from dataclasses import dataclass
from fractions import Fraction

from dmql.errors import Error
from dmql.logical.options import Option, make_integer_parser, parse_proportion
from dmql.mining.time_series.spec import TimeSeriesNode

METHODS = ("auto", "ets", "theta", "naive")
DEFAULT_HORIZON, _MAX_HORIZON = 10, 10_000


def _parse_interval(name: str, raw: object) -> Fraction:
    if not 0 < (value := parse_proportion(name, raw)) < 1:
        raise Error(f"`{name}` must be above 0% and below 100%", hint=f"write it as in `{name} 80%`")
    return value


HORIZON: Option[int | None] = Option(
    "horizon",
    make_integer_parser(1, _MAX_HORIZON),
    None,
    f"the number of periods to forecast; one season by default, else {DEFAULT_HORIZON}",
)
INTERVAL = Option("interval", _parse_interval, Fraction(95, 100), "the probability that a value is within its bounds")


@dataclass(frozen=True)
class MineForecast(TimeSeriesNode):
    """Emits a forecast of `measure`, with a prediction interval, for each group and future period."""
