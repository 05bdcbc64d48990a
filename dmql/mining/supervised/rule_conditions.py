"""Represents the conditions of IF-THEN rules, and formats them as SQL and as text."""

from collections.abc import Sequence
from itertools import chain

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct
from sqlglot import exp

from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.sql import Expression, quote_identifier
from dmql.mining.scoring.query_builder import Label, ScoringQueryBuilder, build_is_null, quote_label, to_double
from dmql.mining.supervised.estimator import ModelSchema
from dmql.preprocessing.feature_matrix import format_epoch_days
from dmql.preprocessing.text_features import format_term_test, is_term_test, negate_term_test

EMPTY_ANTECEDENT = "true"
"""The text of a rule with no conditions."""


class Condition(Struct, frozen=True, omit_defaults=True, gc=False):
    """A test that an attribute is in a range or in a set. With neither, every non-null value passes."""

    attribute: str
    above: float | None = None
    at_most: float | None = None
    values: tuple[str, ...] | None = None
    includes_missing: bool = msgspec.field(default=False, name="missing")
    """Whether a missing value also passes."""


def is_valid_condition(condition: Condition, schema: ModelSchema) -> bool:
    if condition.attribute not in schema.kinds:
        return False
    has_bound = condition.above is not None or condition.at_most is not None
    return not (has_bound if schema.is_categorical(condition.attribute) else condition.values)


def intersect_conditions(left: Condition, right: Condition) -> Condition:
    """Return the conjunction of two conditions on one attribute."""
    values = left.values if right.values is None else right.values
    if left.values is not None and right.values is not None:
        values = tuple(sorted(set(left.values) & set(right.values)))
    above, at_most = left.above, left.at_most
    if above is None or (right.above is not None and right.above > above):
        above = right.above
    if at_most is None or (right.at_most is not None and right.at_most < at_most):
        at_most = right.at_most
    return Condition(left.attribute, above, at_most, values, left.includes_missing and right.includes_missing)


def build_condition_sql(condition: Condition, builder: ScoringQueryBuilder) -> Expression:
    """Return a predicate that is true where `condition` holds, else false or NULL; safe inside `and`."""
    name, predicates = condition.attribute, list[Expression]()
    if condition.values == ():
        return build_is_null(builder.get_column(name))
    if condition.values:
        value, texts = builder.get_column(name), [exp.Literal(this=text, is_string=True) for text in condition.values]
        predicates = [exp.In(this=value, expressions=texts) if texts[1:] else exp.EQ(this=value, expression=texts[0])]
    if condition.above is not None:
        predicates.append(exp.GT(this=builder.get_column(name), expression=to_double(condition.above)))
    if condition.at_most is not None:
        predicates.append(exp.LTE(this=builder.get_column(name), expression=to_double(condition.at_most)))
    predicate = exp.and_(*predicates, copy=False) if predicates[1:] else next(iter(predicates), None)
    predicate = predicate or exp.Not(this=build_is_null(builder.get_column(name)))
    if condition.includes_missing and builder.is_nullable(name):
        return exp.Paren(this=exp.Or(this=predicate, expression=build_is_null(builder.get_column(name))))
    return predicate


def format_condition(condition: Condition, schema: ModelSchema) -> str:
    """Return `condition` in the syntax of a `where` clause."""
    name, kind, parts = schema.format_attribute(condition.attribute), schema.kinds[condition.attribute], []
    if condition.values == ():
        return f"{name} is null"
    if condition.values and kind == "terms":
        return " and ".join(format_term_test(term, name) for term in condition.values[0].split())
    if condition.values in (("true",), ("false",)) and is_term_test(name):
        return name if condition.values == ("true",) else negate_term_test(name)
    if kind == "boolean" and condition.attribute in schema.expressions and len(condition.values or ()) == 1:
        parts.append(name if condition.values == ("true",) else f"not {name}")
    elif condition.values:
        literals = ", ".join(value if kind == "boolean" else quote_label(value) for value in condition.values)
        parts.append(f"{name} in ({literals})" if condition.values[1:] else f"{name} = {literals}")
    if condition.above is not None:
        parts.append(f"{name} > {_format_bound(condition.above, kind)}")
    if condition.at_most is not None:
        parts.append(f"{name} <= {_format_bound(condition.at_most, kind)}")
    predicate = " and ".join(parts) or f"{name} is not null"
    return f"({predicate} or {name} is null)" if condition.includes_missing else predicate


def build_rules_table(
    schema: ModelSchema, rules: Sequence[str], counts: Sequence[float], leaf_values: Sequence[Sequence[float]]
) -> ResultTable:
    """Each of `leaf_values` is the class weights or the predicted value. Distributed rows make `counts` fractional."""
    values = np.fromiter(chain(*leaf_values), float).reshape(-1, len(schema.classes) or 1)
    row_counts = np.array(counts, float)
    is_integer = not (row_counts % 1).any()
    count_column = to_arrow(row_counts.astype(np.int64) if is_integer else row_counts)
    if schema.classes:
        classes, confidence = schema.decode_classes(values.argmax(axis=1)), values.max(axis=1) / values.sum(axis=1)
        columns = {"class": classes, "count": count_column, "confidence": to_arrow(confidence)}
    else:
        columns = {"value": to_arrow(values[:, 0]), "count": count_column}
    formats = {"count": "," if is_integer else ",.1f", "confidence": PERCENT_FORMAT}
    return ResultTable(pa.table({"rule": to_string_array(rules), **columns}), formats=formats, view_names=("rules",))


def format_consequent(row: dict[str, Label]) -> str:
    """Format a row of the rules table as `'yes' (3 rows, 100.0%)`."""
    count = f"{row['count']:,.1f}".removesuffix(".0")
    rows = f"{count} {'row' if count == '1' else 'rows'}"
    if "class" in row:
        return f"{quote_label(row['class'])}  ({rows}, {row['confidence']:{PERCENT_FORMAT}})"
    return f"{float(format(row['value'], '.6g')):.15g}  ({rows})"


def format_rule(row: dict[str, Label], target: str) -> str:
    antecedent = "ALWAYS" if row["rule"] == EMPTY_ANTECEDENT else f"IF {row['rule']} THEN"
    return f"{antecedent} {quote_identifier(target)} = {format_consequent(row)}"


def _format_bound(value: float, kind: str) -> str:
    if kind == "number":
        return repr(value).removesuffix(".0")
    try:
        return f"'{format_epoch_days(value, with_time=kind != 'date', has_timezone=kind == 'zoned')}'"
    except OverflowError:
        return f"day {value:.0f} from 1970"
