"""Describes the source rows of each period of a time series, for `drill through`."""

from collections.abc import Sequence

from dmql.common.row_source import KeySelector, PeriodSelector, RecordedMeasure, RowSource, Selector
from dmql.mining.time_series.calendar import DAY, INTEGER_UNIT
from dmql.mining.time_series.series import TimeSeries
from dmql.mining.time_series.spec import TimeSeriesNode
from dmql.olap.row_sources import is_repeatable_aggregate


def describe_period_rows(node: TimeSeriesNode, series: TimeSeries, key_names: Sequence[str]) -> RowSource:
    calendar, months = series.calendar, series.calendar.unit.months
    selectors: list[Selector] = [
        KeySelector(name, key.value) for name, key in zip(key_names, node.group_by, strict=True)
    ]
    if calendar.unit == INTEGER_UNIT:
        selectors.append(KeySelector("period", series.time))
    else:
        # A label drops the month within a quarter or a year, and the time of day from whole days.
        day_offset = calendar.origin % DAY if not calendar.seconds % DAY else 0
        offset = calendar.origin % months if months else day_offset - calendar.tolerance
        duration = months * calendar.step, 0 if months else calendar.seconds
        selectors.append(PeriodSelector("period", series.time, *duration, offset, calendar.is_absolute))
    measures = (RecordedMeasure(("value",), node.measure.sql),) if is_repeatable_aggregate(node.measure.sql) else ()
    return RowSource(node.input.table.this, tuple(selectors), measures)
