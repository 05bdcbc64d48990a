"""Builds the `RowSource` of each kind of result whose rows are conditions, keys or members."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

import pyarrow as pa
from sqlglot import exp

from dmql.common.row_source import ConditionSelector, KeySelector, RecordedMeasure, RowSource, iter_instances
from dmql.common.sql import Expression, sql, to_column, to_literal, with_alias
from dmql.common.text import deduplicate_names
from dmql.logical.relations import Attribute, Relation, Where
lazy from dmql.mining.subgroups.conditions import Descriptor
lazy from dmql.mining.supervised.rule_conditions import Condition
lazy from dmql.olap.row_sources import is_repeatable_aggregate
lazy from dmql.preprocessing.feature_matrix import build_feature_sql, format_epoch_days, is_timestamptz
lazy from dmql.preprocessing.text_features import is_term_test, negate_term_test

_EPOCH = datetime(1970, 1, 1)


def describe_subgroup_rows(rows: Relation, target: Expression, descriptors: Iterable[Descriptor]) -> RowSource:
    operands = {entry.attribute.name: entry.attribute.value if entry.cuts else entry.key for entry in descriptors}
    counted = Where(rows, sql("$target is not null", target=target))
    return RowSource(counted.to_query(), (ConditionSelector("description", operands),))


def describe_leaf_rows(
    rules: pa.Table, rows: Relation, features: Sequence[Attribute], fitted: object = None
) -> RowSource | None:
    """Return None unless `rules`, the table of a model, has a condition and a count in each row."""
    if not {"rule", "count"} <= set(rules.column_names):
        return None
    operands = {feature.name: _build_operand(feature) for feature in features}
    selectors = (ConditionSelector("rule", _add_negations(operands), _collect_exact_times(features, fitted)),)
    if pa.types.is_integer(rules["count"].type):
        return RowSource(rows.table.this, selectors)
    note = "the leaf's count also has fractions of the rows in which a tested value is missing, which are not listed"
    return RowSource(rows.table.this, selectors, (), note=note)


def _add_negations(operands: dict[str, Expression]) -> dict[str, Expression]:
    """A test for a term is a whole operand, so `'late' not in terms(body)` needs an entry of its own."""
    tests = filter(is_term_test, operands)
    return operands | {negate_term_test(name): sql("not $test", test=operands[name]) for name in tests}


def _collect_exact_times(features: Sequence[Attribute], fitted: object) -> dict[str, dict[str, str]]:
    """Map the text of each timestamp in the rules of the model `fitted` to the exact bound."""
    suffixes = {
        feature.name: "+00" if is_timestamptz(feature) else ""
        for feature in features
        if feature.type.name.startswith("TIMESTAMP")
    }
    times: dict[str, dict[str, str]] = {}
    for condition in iter_instances(fitted, Condition) if suffixes else ():
        for days in (condition.above, condition.at_most):
            if days is not None and (suffix := suffixes.get(condition.attribute)) is not None:
                with suppress(OverflowError):
                    text = format_epoch_days(days, with_time=True, has_timezone=bool(suffix))
                    times.setdefault(condition.attribute, {})[text] = f"{_EPOCH + timedelta(days)}{suffix}"
    return times


def _build_operand(feature: Attribute) -> Expression:
    if feature.type.is_date:
        return sql("case when isfinite($date) then $date end", date=feature.sql)
    if feature.type.is_boolean or feature.type.name == "VARCHAR":
        return feature.sql
    return build_feature_sql(feature) if feature.type.is_number else sql("cast($value as text)", value=feature.sql)


def describe_cluster_rows(rows: Relation) -> RowSource:
    return RowSource(rows.table.this, (KeySelector("cluster", to_column("cluster")),), (), member_table="members")


def describe_outlier_rows(rows: Relation, names: Sequence[str]) -> RowSource:
    """`names` starts with the result's name for each column of `rows`."""
    keys = tuple(KeySelector(name, column.sql) for name, column in zip(names, rows.attributes, strict=False))
    return RowSource(rows.table.this, keys, (), is_single_row=True)


def describe_finding_rows(rows: Relation) -> RowSource:
    return RowSource(rows.table.this, (ConditionSelector("condition"),))


def describe_group_rows(
    rows: Relation, names: Sequence[str], keys: Sequence[Expression], groups: pa.Table, *, is_generalized: bool
) -> RowSource | None:
    """`groups` has `keys`, then a count. Return None if two groups differ only in their members' ancestors."""
    members = [column.to_pylist() for column in groups.columns[:-1]] if is_generalized else []
    if members and len(set(map(repr, zip(*members, strict=True)))) < groups.num_rows:
        return None
    selectors = tuple(map(KeySelector, names, keys, strict=True))
    return RowSource(rows.table.this, selectors, (RecordedMeasure(("count", "missing")),))


def describe_change_rows(sides: Sequence[Relation], measure: Expression) -> RowSource:
    """Return the rows before the change, then those after it, under a column `side` that tells them apart."""
    names, taken = ("before", "after"), {column.name: None for rows in sides for column in rows.attributes}
    side = deduplicate_names([*taken, "side"])[-1]
    before, after = (
        rows.build_query("select $side, * from $rows", side=with_alias(to_literal(name), side))
        for name, rows in zip(names, sides, strict=True)
    )
    measures = [
        RecordedMeasure((name,), _filter_aggregates(measure, sql("$side = $name", side=to_column(side), name=name)))
        for name in names
        if is_repeatable_aggregate(measure) and not measure.find(exp.Filter, exp.Select)
    ]
    query = exp.Union(this=before, expression=after, distinct=False, by_name=sides[0].columns != sides[1].columns)
    return RowSource(query, (ConditionSelector("description"),), tuple(measures))


def _filter_aggregates(measure: Expression, condition: Expression) -> Expression:
    def add_filter(node: Expression) -> Expression:
        is_aggregate = isinstance(node, exp.AggFunc)
        return exp.Filter(this=node.copy(), expression=exp.Where(this=condition.copy())) if is_aggregate else node

    return measure.transform(add_filter)
