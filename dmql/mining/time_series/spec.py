"""Defines the options and the logical node of `mine trends`."""

from dataclasses import dataclass
from fractions import Fraction

from dmql.backend.columns import ColumnType
from dmql.binder.expressions import is_aggregate
from dmql.common.sql import quote_identifier, sql
from dmql.context import Context
from dmql.errors import Error, make_name_error
from dmql.logical.options import Option, make_integer_parser, parse_proportion
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.time_series.calendar import DAY, UNITS, PeriodUnit

SEASON: Option[int | None] = Option("season", make_integer_parser(0), None, "the season length in periods; 0 for none")
SIGNIFICANCE = Option("significance", parse_proportion, Fraction(1, 100), "the false positive rate for each series")
ROW_COUNT = Attribute("count", sql("count(*)"), ColumnType("BIGINT"))


@dataclass(frozen=True)
class TimeSeriesNode(MiningNode):
    """A task over `measure`, aggregated by group and period."""

    measure: Attribute
    over: Attribute
    unit: PeriodUnit | None
    """None if the unit depends on the data."""
    group_by: tuple[Attribute, ...]


@dataclass(frozen=True)
class MineTrends(TimeSeriesNode):
    """Emits `measure` for each group and period, decomposed into trend, season and deviation."""


def bind_trends(spec: MiningSpec, context: Context) -> MineTrends:
    return bind_time_series(MineTrends, spec, context)


def bind_time_series[N: TimeSeriesNode](node_type: type[N], spec: MiningSpec, context: Context) -> N:
    measure, time = bind_measure(spec, context), spec.over or _find_only_date(spec, context)
    if not (time.type.is_date or time.type.is_number or time.type.is_text):
        raise make_time_type_error(time)
    for clause in spec.generalize.values():
        if clause.attribute.sql != time.sql:
            raise Error("`generalize` here takes only the date that follows `over`", clause.span)
    unit, units = None, list_period_units(time)
    level = next((clause.level for clause in spec.generalize.values()), None)
    if level and not (unit := units.get(level.key)):
        raise make_name_error(f"level of {time.name} called", level.text, units, level.span)
    groups = () if spec.per and "having" in spec.clauses else spec.group_by
    return node_type(spec.rows, spec, measure, time, unit, tuple(dict.fromkeys((*groups, *spec.per))))


def list_period_units(time: Attribute) -> dict[str, PeriodUnit]:
    """Return the levels of `generalize` for `time`, by name."""
    min_seconds = 60 if time.type.name.startswith("TIMESTAMP") else DAY
    return {name: unit for name, unit in UNITS.items() if unit.seconds >= min_seconds}


def make_time_type_error(time: Attribute, value: str | None = None) -> Error:
    name, actual = quote_identifier(time.name), f"is {time.type.name}" if value is None else f"has '{value}'"
    hint = f"convert it, as in `over cast({name} as timestamp)` or `over strptime({name}, '%m/%y')`"
    return Error(f"`over` needs a date, a period label or an integer, and `{time.name}` {actual}", time.span, hint)


def bind_measure(spec: MiningSpec, context: Context) -> Attribute:
    if not spec.analyze:
        context.add_note("the measure is the row count; `analyze sum(…)` sets another")
        return ROW_COUNT
    measure, *others = spec.analyze
    if others:
        raise Error(f"`mine {spec.kind}` takes one measure", others[0].span, "write a statement for each")
    if not is_aggregate(measure.sql, spec.rows, context):
        text = measure.span.text if measure.span else measure.name
        hint = f"aggregate the rows of each period: `sum({text})` or `avg({text})`"
        raise Error(f"`{measure.name}` is not an aggregate", measure.span, hint)
    if not measure.type.is_number:
        raise Error(f"the measure must be numeric, and `{measure.name}` is {measure.type.name}", measure.span)
    return measure


def _find_only_date(spec: MiningSpec, context: Context) -> Attribute:
    dates = [attribute for attribute in spec.rows.attributes if attribute.type.is_date]
    if len(dates) != 1:
        choices = " or ".join(f"`over {quote_identifier(date.name)}`" for date in dates) or "`over DATE`"
        raise Error("the statement does not specify the time attribute", hint=f"add {choices}")
    context.add_note(f"over {dates[0].name}, the only date")
    return dates[0]
