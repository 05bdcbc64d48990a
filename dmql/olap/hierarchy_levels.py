"""Selects the defined hierarchies that apply to an attribute and compiles their levels to SQL."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import sqlglot
from sqlglot import exp

from dmql.catalog import hierarchies
from dmql.catalog.hierarchies import OTHER, GroupHierarchy, Hierarchy, Member, RuleHierarchy, SchemaHierarchy
from dmql.common.sql import Expression, make_and, make_case, sql, to_column, to_literal, to_table_ref
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import ROWS_ALIAS, Attribute, Relation
from dmql.olap.levels import Level
from dmql.preprocessing.discretization.bins import build_missing_predicate

_MAX_INLINED_ROWS = 100


def find_candidate_hierarchies(attribute: Attribute, rows: Relation | None, context: Context) -> list[Hierarchy]:
    """Return the `use hierarchy` selection, else the user's hierarchies for `attribute`, else built-in ones."""
    catalog, names = context.catalog, _list_attribute_names(attribute, rows)
    defined = catalog.list_definitions(Hierarchy)
    for name in names:
        for hierarchy in defined:
            if hierarchy.name.lower() == catalog.selected_hierarchies.get(name, "").lower():
                if reason := _describe_mismatch(hierarchy, attribute, rows):
                    raise Error(f"hierarchy `{hierarchy.name}` is in use for `{attribute.name}`, but {reason}")
                return [hierarchy]
    named = [hierarchy for hierarchy in defined if hierarchy.attribute.lower() in names]
    usable = [hierarchy for hierarchy in named if not _describe_mismatch(hierarchy, attribute, rows)]
    return [hierarchy for hierarchy in usable if not catalog.is_built_in(hierarchy)] or usable


def find_hierarchies(attribute: Attribute, rows: Relation, context: Context) -> list[Hierarchy]:
    """Return the candidates for `attribute`, else the only schema hierarchy with it as a middle level."""
    if candidates := find_candidate_hierarchies(attribute, rows, context):
        return candidates
    matches = [
        hierarchy
        for hierarchy in context.catalog.list_definitions(Hierarchy)
        if isinstance(hierarchy.spec, SchemaHierarchy)
        and attribute.key in map(str.lower, hierarchy.spec.columns[1:-1])
        and not context.catalog.is_built_in(hierarchy)
        and find_ancestor_columns(hierarchy, attribute, rows)
    ]
    return matches if len(matches) == 1 else []


def has_selected_hierarchy(attribute: Attribute, rows: Relation, context: Context) -> bool:
    """Return whether `use hierarchy` selected a hierarchy for `attribute`."""
    return any(name in context.catalog.selected_hierarchies for name in _list_attribute_names(attribute, rows))


def build_hierarchy_levels(
    hierarchy: Hierarchy, attribute: Attribute, rows: Relation | None, context: Context, other: str | None = OTHER
) -> list[Level]:
    """Return the levels above the raw values, lowest first. A value in no group becomes `other`."""
    if isinstance(spec := hierarchy.spec, RuleHierarchy):
        return [build_condition_level(hierarchy.name, spec, other)]
    if isinstance(spec, GroupHierarchy):
        return _build_group_levels(hierarchy, spec, attribute, other)
    key, *names = _get_level_columns(spec, attribute, rows)
    members = [ancestor.value for ancestor in find_ancestor_columns(hierarchy, attribute, rows)]
    if not members:
        members = [_build_lookup(spec.table, key, name, attribute, other, qualify=bool(rows)) for name in names]
    return _build_schema_levels(names, members)


def _build_schema_levels(names: Sequence[str], members: Sequence[Expression]) -> list[Level]:
    return [Level((name,), members[index], ancestors=tuple(members[index + 1 :])) for index, name in enumerate(names)]


def inline_hierarchy_levels(
    hierarchy: Hierarchy, attribute: Attribute, rows: Relation, context: Context, other: str | None = OTHER
) -> list[Level] | None:
    """Inline a small text lookup table into the SQL, which is much faster to plan than a join.

    The levels search a list per row, so they suit grouped rows. Return None if the table is ineligible.
    """
    spec, is_text = hierarchy.spec, attribute.type.name == "VARCHAR"
    if not is_text or not isinstance(spec, SchemaHierarchy) or find_ancestor_columns(hierarchy, attribute, rows):
        return None
    names, table = _get_level_columns(spec, attribute, rows), to_table_ref(*spec.table)
    columns = [sql("cast($name as text)", name=to_column(name)) for name in names]
    query = sql("select $columns from $table limit $limit", columns=columns, table=table, limit=_MAX_INLINED_ROWS + 1)
    fetched = context.fetch_rows(query)
    paths = sorted((path for path in set(fetched) if path[0] is not None), key=lambda path: path[0])
    if not paths or len(fetched) > _MAX_INLINED_ROWS or len({path[0] for path in paths}) < len(paths):
        return None
    keys, *levels = (list(map(to_literal, column)) for column in zip(*paths, strict=True))
    lookup = "coalesce(list_extract([$parents], list_position([$keys], $x)), $other)"
    template = f"case when $x is not null then {lookup} end"
    members = [sql(template, x=attribute.sql, parents=parents, keys=keys, other=other) for parents in levels]
    return _build_schema_levels(names[1:], members)


def find_ancestor_columns(hierarchy: Hierarchy, attribute: Attribute, rows: Relation | None) -> tuple[Attribute, ...]:
    """Return the columns of the higher levels if `rows` has them all, so that no lookup is needed."""
    if not isinstance(hierarchy.spec, SchemaHierarchy) or rows is None:
        return ()
    columns = [rows.get_attribute(name) for name in _get_level_columns(hierarchy.spec, attribute, rows)[1:]]
    return tuple(column for column in columns if column) if all(columns) else ()


def build_condition_level(name: str, spec: RuleHierarchy, other: str | None = OTHER) -> Level:
    conditions = [sqlglot.parse_one(text, read="duckdb") for _, text in spec.cases]
    labels = [label for label, _ in spec.cases]
    non_null = make_and(sql("$condition is not null", condition=condition) for condition in conditions)
    member = make_case([*zip(conditions, labels, strict=True), (non_null, other)])
    return Level((name, spec.level or "level1"), member, labels=tuple(dict.fromkeys(labels)))


def _list_attribute_names(attribute: Attribute, rows: Relation | None) -> tuple[str, ...]:
    """Return the names that match `attribute`: `city as town` and the join column `s.city` match `city`."""
    stored = attribute.sql.name if isinstance(attribute.sql, exp.Column) else attribute.name
    is_qualified = rows and "." in stored and stored in rows.scan.qualified_names.values()
    return attribute.key, stored.lower(), (stored.rpartition(".")[2] if is_qualified else stored).lower()


def _describe_mismatch(hierarchy: Hierarchy, attribute: Attribute, rows: Relation | None) -> str | None:
    """Return the reason that `hierarchy` cannot apply to `attribute`, or None."""
    if rows is None:
        return None
    if isinstance(spec := hierarchy.spec, RuleHierarchy):
        missing = [name for name in spec.columns if not rows.get_attribute(name)]
        return f"it reads the column `{missing[0]}`, which the source lacks" if missing else None
    if attribute.type.is_nested:
        return "the attribute has a nested type"
    ranges = spec.ranges if isinstance(spec, GroupHierarchy) else ()
    for bound in (bound for interval in ranges for bound in (interval.low, interval.high) if bound is not None):
        is_text, dtype = isinstance(bound, str), attribute.type
        if not ((dtype.is_text or dtype.is_date) if is_text else dtype.is_number):
            return f"its ranges are of {'text or dates' if is_text else 'numbers'}, and the attribute is {dtype.name}"
    return None


def _get_level_columns(spec: SchemaHierarchy, attribute: Attribute, rows: Relation | None) -> tuple[str, ...]:
    """Return the level columns from `attribute` upward; it may name a middle level."""
    names = _list_attribute_names(attribute, rows)
    start = next((index for index, name in enumerate(spec.columns[:-1]) if name.lower() in names), 0)
    return spec.columns[start:]


def _build_group_levels(
    hierarchy: Hierarchy, spec: GroupHierarchy, attribute: Attribute, other: str | None
) -> list[Level]:
    missing = [(build_missing_predicate(attribute), None)]
    predicates = list(_iter_range_predicates(attribute, spec.ranges))
    levels, build_key = [], None
    for depth, name in enumerate(hierarchy.level_names[1:]):
        by_range, by_value = spec.resolve_concepts(depth)
        branches = [*_build_group_branches(attribute, by_value), *zip(predicates, reversed(by_range), strict=True)]
        if spec.ranges and not depth:
            indices = [(predicate, index) for index, (predicate, _) in enumerate(branches)]
            build_key = partial(make_case, [*missing, *indices], len(branches))
        names = (name, spec.level_names[depth] if spec.level_names else f"level{len(spec.levels) - depth}")
        labels = tuple(dict.fromkeys([*by_range, *by_value.values()]))
        levels.append(Level(names, make_case([*missing, *branches], other), labels=labels, build_group_key=build_key))
    return levels


def _iter_range_predicates(attribute: Attribute, ranges: Sequence[hierarchies.Range]) -> Iterator[Expression]:
    """Yield a predicate on non-null values per range, highest first so that it wins a shared bound."""
    value = attribute.sql
    if attribute.type.name.startswith(("TIMESTAMP", "ENUM")):
        value = sql("cast($value as date)" if attribute.type.is_date else "cast($value as text)", value=value)
    covered_from: Member | None = None
    for bounds in reversed(ranges):
        # If the higher ranges cover every larger value, the lower bound is a sufficient test.
        high = None if bounds.high == covered_from else bounds.high
        covered_from = bounds.low if high is None else None
        # A decimal literal such as 3.3 takes the precision of the column that it is compared with.
        checks = ((bounds.low, "$value >= $end"), (high, "$value <= $end"))
        yield make_and(sql(template, value=value, end=exp.convert(end)) for end, template in checks if end is not None)


def _build_group_branches(attribute: Attribute, parents: dict[Member, str]) -> list[tuple[Expression, str]]:
    groups = defaultdict(list)
    for member, parent in parents.items():
        groups[parent].append(member)
    return [(build_in_predicate(attribute, members), parent) for parent, members in groups.items()]


def build_in_predicate(attribute: Attribute, members: Sequence[Member]) -> Expression:
    """Return an IN predicate that compares numbers as numbers and any other type as text."""
    if attribute.type.is_number and not any(isinstance(member, str) for member in members):
        return sql("$value in ($members)", value=attribute.value, members=[exp.convert(member) for member in members])
    value = attribute.sql if attribute.type.name == "VARCHAR" else sql("cast($value as text)", value=attribute.value)
    texts = [to_literal(hierarchies.format_member(member)) for member in members]
    return sql("$value in ($members)", value=value, members=texts)


def _build_lookup(
    path: tuple[str, ...], key: str, level: str, attribute: Attribute, other: str | None, *, qualify: bool
) -> Expression:
    """Look up the parent, and check that it is unique: the table may have changed since the definition."""
    operand = attribute.sql.copy()
    for reference in operand.find_all(exp.Column) if qualify else ():
        if not reference.find_ancestor(exp.Select):
            reference.set("table", exp.to_identifier(ROWS_ALIAS, quoted=True))
    # A key matches whether it was read as text, as an integer or, in a column with NULLs, as a float.
    if attribute.type.is_number and not attribute.type.is_integer:
        keys, operand = "try_cast($key as double)", sql("cast($operand as double)", operand=operand)
    else:
        keys = r"regexp_replace(cast($key as text), '\.0+$', '')" if attribute.type.is_integer else "cast($key as text)"
        operand = sql("cast($operand as text)", operand=operand)
    return sql(
        "case when $value is not null then coalesce(("
        "select case when min(dmql_parent) < max(dmql_parent) then error(concat("
        "min(dmql_key), $message, min(dmql_parent), ' and ', max(dmql_parent), $hint)) else min(dmql_parent) end "
        f"from (select {keys} as dmql_key, cast($level as text) as dmql_parent from $table) where dmql_key = $operand"
        "), $other) end",
        value=attribute.value,
        message=f" has two parents in the column {level} of the lookup table {path[-1]}: ",
        hint=f"; add the column {level} to the rows, exclude {attribute.name}, or drop the hierarchy",
        key=to_column(key),
        level=to_column(level),
        table=to_table_ref(*path),
        operand=operand,
        other=other,
    )
