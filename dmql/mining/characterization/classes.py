"""Determines the classes that a statement describes, and the rows of each."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.binder.expressions import is_aggregate
from dmql.common.sql import Expression, find_aggregate, sql, to_column, to_literal, with_alias
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute, Relation, Scan, Where
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import report_excluded, select_scalar_attributes
from dmql.mining.characterization.group_counts import AttributeLevel
from dmql.olap.hierarchy_resolution import MAX_UNBINNED_VALUES, build_flat_hierarchy, count_members, resolve_hierarchy
from dmql.olap.star_schema import ROW_ID_PREFIX
from dmql.statistics.column_profiles import complete_profiles, profile_prefix

_CLASS_COLUMN = "dmql_class"
_MAX_UNBINNED_CLASSES = 20
"""A number or date with more distinct values than this is binned to form the classes."""


@dataclass(frozen=True)
class BoundClasses:
    source: Relation
    """The rows to count. A row that belongs to several classes occurs once for each."""
    level: AttributeLevel
    """A row's class, as an index into `names` or as a value. A row where it is NULL belongs to no class."""
    rows: Relation
    """The rows to describe."""
    attributes: tuple[Attribute, ...]
    """The attributes that describe the rows."""
    names: tuple[str, ...] = ()
    has_contrast: bool = False
    """Whether only class 0 is described, and class 1 is the contrasting class."""

    def __str__(self) -> str:
        return " versus ".join(self.names) or f"by {self.level.name}"


def bind_target_class(spec: MiningSpec, context: Context) -> BoundClasses:
    """Return the single class of the rows that satisfy `where`."""
    attributes = tuple(select_scalar_attributes(spec, context))
    return BoundClasses(spec.rows, _to_index_level(to_literal(0)), spec.rows, attributes, (spec.rows_label,))


def add_contrast_class(target: BoundClasses, spec: MiningSpec) -> BoundClasses:
    """Return `target` with the rows that `where` rejects as its contrasting class."""
    class_index = sql("case when $condition then 0 else 1 end", condition=spec.condition)
    return replace(target, source=spec.source, level=_to_index_level(class_index), has_contrast=True)


def bind_classes_by(attribute: Attribute, spec: MiningSpec, context: Context) -> BoundClasses:
    """Return one class for each value of `attribute`, which `generalize_classes` may later bin."""
    if attribute.type.is_nested or is_aggregate(attribute.sql, spec.scan, context):
        raise Error(f"`{attribute.name}` does not give each row a single class", attribute.span)
    rows = Where(spec.rows, sql("$value is not null", value=attribute.value))
    others = [other for other in select_scalar_attributes(spec, context, [attribute]) if other.sql != attribute.sql]
    attributes = _drop_defining_attributes(others, [attribute.sql], spec, context)
    return BoundClasses(spec.rows, AttributeLevel(build_flat_hierarchy(attribute), 0), rows, attributes)


def bind_compared_classes(spec: MiningSpec, context: Context) -> BoundClasses:
    """Return the classes that the `by` or `versus` clause defines."""
    definitions = [compared.definition for compared in spec.classes if compared.definition]
    if spec.group_by and "having" not in spec.clauses and not any(map(find_aggregate, definitions)):
        message = "`group by` needs `having`, or a class such as `avg(price) > 100`"
        raise Error(message, spec.clauses["group by"], "to compare the groups, write `by`")
    if spec.by:
        return bind_classes_by(spec.by, spec, context)
    if not spec.classes:
        hint = "write `compare T by ATTRIBUTE`, `compare T1 versus T2`, or `for A where … versus B where …`"
        raise Error("the statement does not say which classes to compare", spec.span, hint)
    union = _build_class_union([compared.rows for compared in spec.classes], spec.analyze, context)
    attributes = _drop_defining_attributes(_select_shared_attributes(union, spec, context), definitions, spec, context)
    names = tuple(compared.name for compared in spec.classes)
    return BoundClasses(union, _to_index_level(to_column(_CLASS_COLUMN)), union, attributes, names)


def generalize_classes(classes: BoundClasses, spec: MiningSpec, context: Context) -> BoundClasses:
    """Move classes by attribute to the level that `generalize` names, or bin many values. This scans the rows."""
    attribute, rows = classes.level.hierarchy.attribute, spec.rows
    requested, is_continuous = spec.generalize.get(attribute.key), attribute.type.is_number or attribute.type.is_date
    if classes.names or not (requested or (is_continuous and _has_many_classes(attribute, rows, context))):
        return classes
    hierarchy = resolve_hierarchy(attribute, rows, context)
    if requested:
        index = hierarchy.resolve_target_level(requested.level, requested.span)
    if not requested or (is_continuous and not requested.level):
        counts = count_members(hierarchy.levels, rows, context)
        small_levels = (upper for upper in range(1, len(counts)) if counts[upper] <= MAX_UNBINNED_VALUES)
        index = next(small_levels, len(counts) - 1)
    level = hierarchy.levels[index]
    if index:
        context.add_note(f"the classes are {attribute.name} by {level.name}")
        hierarchy.report_ungrouped_rows(context)
    query = "select count(distinct $name) < count(distinct $member) from $rows"
    if level.ancestors and context.fetch_row(rows.build_query(query, name=level.sql, member=level.member_key))[0]:
        path = sql("$name || ' (' || concat_ws(', ', $path) || ')'", name=level.sql, path=list(level.ancestors))
        hierarchy, index = build_flat_hierarchy(Attribute(attribute.name, path, ColumnType("VARCHAR"))), 0
    return replace(classes, level=AttributeLevel(hierarchy, index))


def _to_index_level(class_index: Expression) -> AttributeLevel:
    return AttributeLevel(build_flat_hierarchy(Attribute("class", class_index, ColumnType("INTEGER"))), 0)


def _has_many_classes(attribute: Attribute, rows: Relation, context: Context) -> bool:
    (profile,) = profile_prefix([attribute], rows, context)
    if profile.distinct_count <= _MAX_UNBINNED_CLASSES:
        (profile,) = complete_profiles([profile], rows, context)
    return profile.distinct_count > _MAX_UNBINNED_CLASSES


def _drop_defining_attributes(
    attributes: list[Attribute], definitions: Iterable[Expression], spec: MiningSpec, context: Context
) -> tuple[Attribute, ...]:
    """Drop the columns that define the classes, since they would separate the classes trivially."""
    referenced = {column.name.lower() for tree in definitions for column in tree.find_all(exp.Column)}
    defining = [column for column in attributes if column.key in referenced and not spec.is_explicit(column)]
    report_excluded([column.name for column in defining], "since they define the classes", context)
    return tuple(attribute for attribute in attributes if attribute not in defining)


def _build_class_union(inputs: list[Relation], measures: Iterable[Attribute], context: Context) -> Scan:
    """Return the union of `inputs`, with the columns that all have, matched by name, and a class index."""
    first = inputs[0].scan
    shared = [column for column in first.attributes if all(rows.get_attribute(column.name) for rows in inputs)]
    columns = [with_alias(column.sql, column.name) for column in shared]
    referenced = {column.name for measure in measures for column in measure.sql.find_all(exp.Column)}
    columns += [to_column(name) for name in sorted(referenced) if name.startswith(ROW_ID_PREFIX)]
    selects = [rows.build_select(*columns, with_alias(to_literal(i), _CLASS_COLUMN)) for i, rows in enumerate(inputs)]
    query = reduce(lambda left, right: exp.Union(this=left, expression=right, distinct=False), selects)
    has_same_schema = all(rows.columns == first.columns for rows in inputs)
    return replace(first, source=query, schema=first.columns if has_same_schema else context.describe_query(query)[:-1])


def _select_shared_attributes(union: Scan, spec: MiningSpec, context: Context) -> list[Attribute]:
    shared, excluded = [], []
    for attribute in select_scalar_attributes(spec, context):
        names = [column.name for column in attribute.sql.find_all(exp.Column) if spec.scan.get_attribute(column.name)]
        if all(map(union.get_attribute, names)):
            stored = union.get_attribute(attribute.sql.name) if isinstance(attribute.sql, exp.Column) else None
            shared.append(replace(attribute, type=stored.type) if stored else attribute)
        elif spec.is_explicit(attribute):
            raise Error(f"`{attribute.name}` is not in every table that is compared", spec.clauses["versus"])
        else:
            excluded.append(attribute.name)
    report_excluded(excluded, "since not every table has them", context)
    return shared
