"""Expands a source attribute into the features that a model learns from, each a SQL expression over one row.

A model stores the expressions as formulas, so validation, `predict` and exports need no other support.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.backend.timezones import normalize_timezone
from dmql.common.sql import Expression, quote_identifier, sql, to_literal, to_sql
from dmql.context import Context
from dmql.logical.relations import Attribute, Relation
from dmql.preprocessing.feature_matrix import is_timestamptz
from dmql.statistics.column_profiles import split_name

MAX_CATEGORIES = 1_000
"""The maximum number of values of a categorical feature."""

_MIN_CALENDAR_ROWS = 50
"""With fewer rows, calendar parts would fit only noise."""
_POSTAL_SUFFIXES = ("zip", "zipcode", "postcode", "postalcode", "pincode", "plz")
_MIN_POSTAL_CODE, _MAX_POSTAL_CODE = 100, 999_999_999
_INTEGER, _DOUBLE, _TEXT = ColumnType("BIGINT"), ColumnType("DOUBLE"), ColumnType("VARCHAR")


@dataclass(frozen=True)
class DerivedAttribute(Attribute):
    """A feature computed from the attribute named `source`. Its `name` is `source`, or SQL text over `source`."""

    source: str = field(kw_only=True)


def format_operand(attribute: Attribute) -> str:
    """Return `attribute` as it is written in SQL."""
    is_expression = isinstance(attribute, DerivedAttribute) and attribute.name != attribute.source
    return attribute.name if is_expression else quote_identifier(attribute.name)


type Expander = Callable[[Attribute, Relation, Context], Sequence[Attribute] | None]
"""Returns the features that replace an attribute, which may include it, or None. It may scan the rows."""


def expand_attribute(attribute: Attribute, rows: Relation, context: Context) -> Sequence[Attribute]:
    """Return the features from the first expander that applies to `attribute`, else `attribute` alone."""
    return next(filter(None, (expand(attribute, rows, context) for expand in _EXPANDERS)), [attribute])


def _derive_feature(source: Attribute, name: str, value: Expression, dtype: ColumnType) -> DerivedAttribute:
    return DerivedAttribute(name, value, dtype, source.span, source=source.name)


def _expand_timestamp(attribute: Attribute, rows: Relation, context: Context) -> Sequence[Attribute] | None:
    """Add the hour, weekday and month, if they vary. Each names its timezone, so that no session changes it."""
    if not attribute.type.is_date:
        return None
    name, value = quote_identifier(attribute.name), attribute.sql
    if is_timestamptz(attribute):
        database = context.database
        timezone = database.timezones.find_other_timezone(attribute.name) or database.get_session_timezone()
        literal = to_literal(normalize_timezone(timezone))
        name, value = f"timezone({to_sql(literal)}, {name})", sql("timezone($timezone, $x)", timezone=literal, x=value)
    functions = {"dayname": _TEXT, "month": _INTEGER}
    functions = functions if attribute.type.name == "DATE" else {"hour": _INTEGER} | functions
    parts = [
        _derive_feature(attribute, f"{function}({name})", sql(f"{function}($x)", x=value), dtype)
        for function, dtype in functions.items()
    ]
    tests = [sql("min($part) < max($part)", part=part.sql) for part in parts]
    row_count, *is_varying = context.fetch_row(rows.build_select(sql("count($x)", x=attribute.sql), *tests))
    if row_count < _MIN_CALENDAR_ROWS:
        return None
    return [attribute, *(part for part, varies in zip(parts, is_varying, strict=True) if varies)]


def _expand_time_of_day(attribute: Attribute, rows: Relation, context: Context) -> Sequence[Attribute] | None:
    """Name a time or a duration, which the binder converted to hours, by that conversion."""
    column = rows.get_attribute(attribute.name) if attribute.sql.find(exp.TimeToUnix) else None
    if not column or attribute.sql != sql("epoch($time) / 3600", time=column.sql):
        return None
    # The cast accepts new rows that have the time as text.
    is_time = column.type.name == "TIME"
    hours = sql("epoch(try_cast($time as time)) / 3600", time=column.sql) if is_time else attribute.sql
    return [_derive_feature(attribute, f"epoch({quote_identifier(attribute.name)}) / 3600", hours, _DOUBLE)]


def _expand_postal_code(attribute: Attribute, rows: Relation, context: Context) -> Sequence[Attribute] | None:
    """Make a column that has the name and the shape of a postal code a category, and not a number or an identifier.

    With too many values, the category is a prefix of the code, which is a larger area.
    """
    words = split_name(attribute.name)
    if not isinstance(attribute.sql, exp.Column) or not any("".join(words[-n:]) in _POSTAL_SUFFIXES for n in (1, 2)):
        return None
    name, code = quote_identifier(attribute.name), attribute.sql
    if attribute.type.is_text:
        prefixes = {f"left({name}, {n})": sql("left($code, $n)", code=code, n=n) for n in range(5, 0, -1)}
        return _select_category(attribute, {attribute.name: code} | prefixes, rows, context)
    if not attribute.type.is_number:
        return None
    template = "select min($code), max($code), max(abs($code - floor($code))) from $rows"
    minimum, maximum, max_fraction = context.fetch_row(rows.build_query(template, code=attribute.value))
    if minimum is None or max_fraction or minimum < 0 or not _MIN_POSTAL_CODE <= maximum <= _MAX_POSTAL_CODE:
        return None
    divisors = [10**exponent for exponent in range(1, len(str(int(maximum))))]
    prefixes = {f"floor({name} / {n})": sql("floor($code / $n)", code=code, n=n) for n in divisors}
    numbers = {attribute.name: code} | prefixes
    texts = {key: sql("cast(try_cast($code as bigint) as varchar)", code=value) for key, value in numbers.items()}
    return _select_category(attribute, texts, rows, context)


def _select_category(
    source: Attribute, candidates: Mapping[str, Expression], rows: Relation, context: Context
) -> Sequence[Attribute] | None:
    """Return the first of `candidates`, which are text expressions by name, that has at most MAX_CATEGORIES values."""
    for name, value in candidates.items():
        if context.fetch_row(rows.build_select(sql("count(distinct $value)", value=value)))[0] <= MAX_CATEGORIES:
            return [_derive_feature(source, name, value, _TEXT)]
    return None


_EXPANDERS: tuple[Expander, ...] = (_expand_timestamp, _expand_time_of_day, _expand_postal_code)
