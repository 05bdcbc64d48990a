"""Profiles a model's target: its classes, and the rows that have a value."""

from dataclasses import dataclass, field, replace

from dmql.backend.columns import ColumnType
from dmql.common.sql import quote_identifier, sql
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.logical.relations import Attribute, Relation, Where
from dmql.mining.scoring.query_builder import Label
from dmql.physical.operators import Operator, Query
from dmql.preprocessing.feature_matrix import build_feature_sql

MAX_CLASSES = 100

_MAX_EXACT_INTEGER, _MAX_MAGNITUDE = 2**53, 1e298


@dataclass(frozen=True)
class TargetProfile:
    attribute: Attribute
    """Classes are booleans, numbers that a double holds exactly, or else text, to which this is then cast."""
    classes: tuple[Label, ...]
    rows: Relation
    """The rows whose target is not NULL."""
    num_rows: int


@dataclass(frozen=True)
class ProfileTarget(Operator[TargetProfile]):
    """Finds the classes of `target` and excludes the rows in which it is NULL."""

    input: Query
    target: Attribute
    rows: Relation
    has_classes: bool = field(repr=False)

    def execute(self, context: Context) -> TargetProfile:
        target, rows, counts = self.target, self.rows, {}
        with attach_span(target.span):
            columns = [column.to_pylist() for column in self.input.run(context).columns]
            if self.has_classes:
                counts = dict(zip(*columns, strict=True))
                null_count, row_count = counts.pop(None, 0), sum(counts.values())
            else:
                (row_count,), (null_count,), (magnitude,) = columns
                check_magnitude(target.name, magnitude or 0)
            if len(counts) > MAX_CLASSES:
                hint = f"`mine prediction … analyze {quote_identifier(target.name)}` predicts a number"
                message = f"{target.name} has over {MAX_CLASSES} values, the maximum number of classes"
                raise Error(message, hint=hint if target.type.is_number else "group its values into fewer classes")
            if not row_count:
                raise Error(f"no row has a value of {target.name}" if null_count else "there are no rows to train on")
        if target.type.is_integer and any(abs(int(label)) > _MAX_EXACT_INTEGER for label in counts):
            return plan_target_profile(_cast_to_text(target), rows, has_classes=True).run(context)
        if null_count:
            context.add_note(f"excluded {format_count(null_count, 'row')} with no {target.name}")
            rows = Where(rows, sql("$value is not null", value=target.value))
        if len(counts) == 1:
            context.add_note(f"every row has the same {target.name}, so there is nothing to learn")
        classes = sorted(map(int, counts) if target.type.is_integer else counts)
        return TargetProfile(target, tuple(classes), rows, row_count)


def plan_target_profile(target: Attribute, rows: Relation, *, has_classes: bool) -> ProfileTarget:
    dtype = target.type
    if has_classes:
        target = target if dtype.is_number or dtype.is_boolean or dtype.name == "VARCHAR" else _cast_to_text(target)
        value = build_feature_sql(target) if dtype.is_number and not dtype.is_integer else target.value
        value = _cast_to_text(target).sql if dtype.name.endswith("HUGEINT") else value  # Arrow has no such integer.
        template = "select $value, count(*) from $rows group by 1 limit $limit"
        query = rows.build_query(template, value=value, limit=MAX_CLASSES + 2)
    elif dtype.is_number:
        template = "select count(x), count(*) - count(x), max(abs(x)) from (select $value as x from $rows)"
        query = rows.build_query(template, value=build_feature_sql(target))
    else:
        message = f"`mine prediction` needs numbers, and {target.name} is not numeric"
        raise Error(message, target.span, "`mine classification` predicts a class")
    return ProfileTarget(Query(query), target, rows, has_classes)


def _cast_to_text(attribute: Attribute) -> Attribute:
    return replace(attribute, sql=sql("cast($value as varchar)", value=attribute.sql), type=ColumnType("VARCHAR"))


def check_magnitude(name: str, magnitude: float) -> None:
    if magnitude > _MAX_MAGNITUDE:
        raise Error(f"`{name}` has numbers too large to sum", hint="rescale them, or exclude those rows")
