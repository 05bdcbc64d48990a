"""Formats numbers and dates for notes and reasons."""

from math import floor, isfinite, log10

from dmql.logical.relations import Attribute
from dmql.preprocessing.feature_matrix import format_epoch_days, is_timestamptz

_SIGNIFICANT_DIGITS = 3


def format_rounded(number: float, resolution: float = 0) -> str:
    """Format `number` to three significant digits of itself or, if smaller, of `resolution`, such as a range."""
    magnitude = min(abs(number), resolution) or abs(number) or resolution
    if not magnitude or not isfinite(number):
        return f"{number + 0.0:g}"
    if not 1e-6 < magnitude < 1e15:
        return f"{number:.{_SIGNIFICANT_DIGITS}g}"
    decimals = max(0, _SIGNIFICANT_DIGITS - 1 - floor(log10(magnitude)))
    text = f"{number:{',' if abs(number) >= 10_000 else ''}.{decimals}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_feature_value(attribute: Attribute, number: float, resolution: float = 0) -> str:
    """Format a feature value as a number or a date, according to the type of `attribute`."""
    if not attribute.type.is_date:
        return format_rounded(number, resolution)
    return format_epoch_days(number, with_time=attribute.type.name != "DATE", has_timezone=is_timestamptz(attribute))
