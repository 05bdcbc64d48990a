"""Defines the features over related tables as data, and formats each as the correlated subquery that names it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from dmql.common.sql import quote_identifier

type Function = Literal["exists", "count", "fraction", "sum", "avg", "min", "max", "value"]
type Comparison = Literal["=", "<>", "<=", ">"]
type KeyType = Literal["bigint", "double", "uuid"]
type ComparedValue = str | int | float | bool

_MAX_DIGITS = 400
"""More than the decimal exponent of any double."""


def _check_names(*names: str | None) -> None:
    if any(name is not None and (not name or "\0" in name) for name in names):
        raise ValueError("the name of a related table or column is empty, or has a NUL character")


class KeyCast(Struct, frozen=True):
    """Converts a text key to the type of the key that it is matched with. Invalid text matches no row."""

    column: str
    is_source: bool
    """Whether `column` is one of the step's `source_columns`."""
    type_name: KeyType


class JoinStep(Struct, frozen=True, omit_defaults=True):
    """Goes from rows to those of `table` whose `columns` equal their `source_columns`."""

    source_columns: tuple[str, ...]
    table: tuple[str, ...]
    columns: tuple[str, ...]
    time: str | None = None
    """The column of `table` that must be earlier than the `time` of the path."""
    compares_dates: bool = False
    """Whether `time` is a date and the path's is a timestamp, so that a row of the same day may be later."""
    includes_equal_time: bool = False
    timezone: str | None = None
    """The timezone of `time`, if the path's time has none. Their local times are compared."""
    casts: tuple[KeyCast, ...] = ()

    def __post_init__(self) -> None:
        if not (1 <= len(self.table) <= 3 and len(self.columns) == len(self.source_columns) > 0):
            raise ValueError("a join needs a table and the same number of columns on each side")
        _check_names(*self.source_columns, *self.table, *self.columns, self.time, self.timezone)

    @property
    def time_comparison(self) -> str:
        return "<=" if self.includes_equal_time else "<"

    def list_keys(self, *, is_source: bool) -> list[tuple[str, str | None]]:
        """Return each of `source_columns` or `columns`, with the type that it is cast to, if any."""
        types = {cast.column: cast.type_name for cast in self.casts if cast.is_source == is_source}
        return [(name, types.get(name)) for name in (self.source_columns if is_source else self.columns)]


class JoinPath(Struct, frozen=True, omit_defaults=True):
    """Maps a mined row to a set of rows of the last table. A row that several chains reach counts once."""

    steps: tuple[JoinStep, ...]
    time: str | None = None
    """The time column of the mined rows, if a step has a `time`."""

    def __post_init__(self) -> None:
        if not self.steps or bool(self.time) != any(step.time for step in self.steps):
            raise ValueError("a path needs a step, and a time only if a step has one")
        _check_names(self.time)

    def __str__(self) -> str:
        return " > ".join(".".join(step.table) for step in self.steps)

    @property
    def anchor_columns(self) -> tuple[str, ...]:
        """The columns of a mined row that determine its related rows."""
        return (*self.steps[0].source_columns, *filter(None, [self.time]))


class ColumnTest(Struct, frozen=True):
    column: str
    comparison: Comparison
    value: ComparedValue


class RelatedFeature(Struct, frozen=True, omit_defaults=True):
    """A function of the rows that `path` reaches. Its fields are part of the model format."""

    path: JoinPath
    function: Function
    """`value` is the `column` of the only row, and `fraction` is the proportion of the rows that meet `tests`."""
    column: str | None = None
    tests: tuple[ColumnTest, ...] = ()
    """The conditions on the rows, for `exists`, `count` and `fraction`."""
    digits: int | None = None
    """The decimal places of the result, which make a floating-point sum independent of row order."""
    has_nonfinite_values: bool = False
    name: str = ""
    """The result of `FeatureFormatter.format_feature`. It is only shown, and a stored one is never run."""

    def __post_init__(self) -> None:
        if (self.column is None) != (self.function in ("exists", "count", "fraction")):
            raise ValueError(f"`column` does not match the function {self.function}")
        if abs(self.digits or 0) > _MAX_DIGITS:
            raise ValueError(f"`digits` is out of range: {self.digits}")
        _check_names(self.column, *(test.column for test in self.tests))

    def list_sources(self) -> list[str]:
        """Return the columns that this reads, or else its table, as `excluding` names them."""
        table, columns = self.path.steps[-1].table[-1], (self.column, *(test.column for test in self.tests))
        return [f"{table}.{column}" for column in columns if column] or [table]


def format_value(value: ComparedValue) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return repr(value).lower().removesuffix(".0")


@dataclass(frozen=True)
class FeatureFormatter:
    alias: str
    """The name of the mined rows in the enclosing query."""

    def format_feature(self, feature: RelatedFeature) -> str:
        function, column = feature.function, quote_identifier(feature.column or "")
        tests = list(map(self._format_test, feature.tests))
        tests += [f"isfinite({column})"] * feature.has_nonfinite_values
        rows = self._format_rows(feature.path.steps, feature.path.time)
        if function == "fraction":
            function, column, tests = "avg", f"if({' and '.join(tests)}, 1, 0)", []
        rows = " and ".join([rows, *tests])
        if function == "exists":
            return f"exists (select * {rows})"
        value = {"count": "count(*)", "value": column}.get(function, f"{function}({column})")
        value = value if feature.digits is None else f"round({value}, {feature.digits})"
        return f"(select {f'coalesce({value}, 0)' if function == 'sum' else value} {rows})"

    def _format_test(self, test: ColumnTest) -> str:
        return f"{quote_identifier(test.column)} {test.comparison} {format_value(test.value)}"

    def _format_rows(self, steps: Sequence[JoinStep], time: str | None, outer_name: str = "") -> str:
        """Return the `from` and `where` clauses for the rows of the last of `steps`.

        Its table must not shadow the mined rows or the table `outer_name`, which the conditions refer to.
        """
        *earlier, step = steps
        alias, name = quote_identifier(self.alias), step.table[-1]
        while name.lower() in (self.alias.lower(), outer_name.lower()):
            name = f"related_{name}"
        if not earlier:
            pairs = zip(_format_keys(step), _format_keys(step, alias, is_source=True), strict=True)
            tests = [f"{column} = {source}" for column, source in pairs]
        elif len(step.columns) == 1:
            (column,), (source,) = _format_keys(step), _format_keys(step, is_source=True)
            tests = [f"{column} in (select {source} {self._format_rows(earlier, time)})"]
        else:
            # DuckDB has no correlated `in` with several columns.
            pairs = zip(_format_keys(step, is_source=True), _format_keys(step, quote_identifier(name)), strict=True)
            rows = [self._format_rows(earlier, time, name), *(f"{source} = {column}" for source, column in pairs)]
            tests = [f"exists (select * {' and '.join(rows)})"]
        if step.time and time:
            value, bound = quote_identifier(step.time), f"{alias}.{quote_identifier(time)}"
            value = f"timezone({format_value(step.timezone)}, {value})" if step.timezone else value
            tests.append(f"{value} {step.time_comparison} {bound}{'::date' * step.compares_dates}")
        table = ".".join(map(quote_identifier, step.table))
        table += f" as {quote_identifier(name)}" * (name != step.table[-1])
        return f"from {table} where {' and '.join(tests)}"


def _format_keys(step: JoinStep, qualifier: str = "", *, is_source: bool = False) -> list[str]:
    keys = []
    for name, type_name in step.list_keys(is_source=is_source):
        column = f"{qualifier}.{quote_identifier(name)}" if qualifier else quote_identifier(name)
        keys.append(f"try_cast({column} as {type_name})" if type_name else column)
    return keys
