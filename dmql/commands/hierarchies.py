"""Implements `define hierarchy`, `use hierarchy` and `describe` for hierarchies."""

import math
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise

import pyarrow as pa
from sqlglot import exp

from dmql.backend.error_translation import locate_sql_errors
from dmql.binder.expressions import bind_condition
from dmql.binder.options import bind_constant, parse_clause_value
from dmql.catalog import hierarchies
from dmql.catalog.hierarchies import GroupHierarchy, Hierarchy, Range, RuleHierarchy, SchemaHierarchy, format_member
from dmql.commands.session_state import SessionState
from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier, sql, to_column, to_sql, to_table_ref
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error, make_name_error
from dmql.logical.options import make_integer_parser
from dmql.logical.relations import Scan, find_attribute
from dmql.logical.scan_builder import build_scan
from dmql.parser import nodes
from dmql.preprocessing.discretization.cut_points import MAX_CANDIDATES, find_natural_breaks
from dmql.statistics.quantiles import fetch_value_counts

_CLUSTER_METHODS = ("default", "kmeans")
_MAX_CLUSTERS = 100


def use_hierarchy(statement: nodes.UseHierarchy, context: Context, session: SessionState) -> ResultTable:
    selected = {}
    for name, attribute in statement.choices:
        hierarchy = context.catalog.get_definition(Hierarchy, name.text, name.span)
        selected[attribute.key if attribute else hierarchy.attribute.lower()] = hierarchy.name
    context.catalog.selected_hierarchies |= selected
    return ResultTable()


def define_hierarchy(statement: nodes.DefineHierarchy, context: Context, session: SessionState) -> ResultTable:
    node, name = statement.form, statement.name.text
    body: SchemaHierarchy | GroupHierarchy | RuleHierarchy
    if isinstance(node, nodes.ColumnChain):
        body = _bind_levels(statement, node, context)
        attribute = body.columns[0]
    elif isinstance(node, nodes.LabelledConditions):
        body, attribute = _bind_conditions(node, _scan_table(statement, context), context), name
    elif isinstance(node, nodes.Clustered):
        body, attribute = _compute_cluster_ranges(node, _scan_table(statement, context), context), node.column.text
    elif statement.attribute is None:
        hint = f"write `define hierarchy {quote_identifier(name)} for ATTRIBUTE as …`"
        raise Error("the hierarchy does not specify its attribute", statement.name.span, hint)
    else:
        if statement.table:
            columns = _scan_table(statement, context).attributes
            find_attribute(columns, statement.attribute.text, statement.attribute.span)
        body, attribute = hierarchies.build_group_hierarchy(list(_iter_edges(node, context))), name
    hierarchy = Hierarchy(name, statement.attribute.text if statement.attribute else attribute, body)
    context.catalog.save_definition(hierarchy, statement.span.text)
    return ResultTable(notes=(_format_summary(hierarchy),))


def find_described_hierarchy(statement: nodes.Describe, context: Context) -> Hierarchy | None:
    """Return the hierarchy to describe. A table of the same name wins, except in `describe hierarchy`."""
    name = ".".join(statement.table.path)
    if statement.kind == "hierarchy":
        return context.catalog.get_definition(Hierarchy, name, statement.table.span)
    hierarchy = None if statement.kind else context.catalog.find_definition(Hierarchy, name)
    is_table = hierarchy and any(table.name.lower() == name.lower() for table in context.database.list_tables())
    return None if is_table else hierarchy


def describe_hierarchy(hierarchy: Hierarchy, context: Context) -> ResultTable:
    """Return each member with its parent, lowest level first."""
    body, names = hierarchy.spec, hierarchy.level_names
    context.add_note(_format_summary(hierarchy))
    if isinstance(body, SchemaHierarchy):
        template = (
            "select $level as level, cast(m as text) as member, cast(p as text) as parent from "
            "(select distinct $m as m, $p as p from $table) where m is not null order by p, m"
        )
        table, pairs = to_table_ref(*body.table), pairwise(map(to_column, names))
        queries = [sql(template, level=member.name, m=member, p=parent, table=table) for member, parent in pairs]
        return ResultTable(pa.concat_tables(map(context.fetch_table, queries)))
    if isinstance(body, RuleHierarchy):
        rows = [(names[0], condition, label) for label, condition in body.cases]
    else:
        rows = [(names[0], str(interval), interval.parent) for interval in body.ranges]
        for depth, edges in enumerate(body.levels):
            rows += [(names[depth], format_member(member), parent) for member, parent in edges]
    return ResultTable(pa.table(list(map(list, zip(*rows, strict=True))), ["level", "member", "parent"]))


def _format_summary(hierarchy: Hierarchy) -> str:
    return f"hierarchy {hierarchy.name}: {' < '.join(hierarchy.level_names)}"


def _scan_table(statement: nodes.DefineHierarchy, context: Context) -> Scan:
    if statement.table is None:
        raise Error("the hierarchy does not specify its table", statement.name.span, "add `on TABLE` before `as`")
    with locate_sql_errors(statement.table.span):
        return build_scan(sql("select * from $table", table=to_table_ref(*statement.table.path[-3:])), "", context)


def _bind_levels(statement: nodes.DefineHierarchy, chain: nodes.ColumnChain, context: Context) -> SchemaHierarchy:
    rows = _scan_table(statement, context)
    names: list[str] = []
    for level in chain.columns:
        name = find_attribute(rows.attributes, level.text, level.span).name
        if name in names:
            raise Error(f"the levels form a cycle: `{name}` would be above itself", level.span)
        names.append(name)
    if statement.attribute:
        _check_unique_parents(rows, names, chain, context)
    assert statement.table
    return SchemaHierarchy(statement.table.path[-3:], tuple(names))


def _check_unique_parents(rows: Scan, names: list[str], chain: nodes.ColumnChain, context: Context) -> None:
    """Check that each leaf value has one path to the root. Higher members may share a name (Springfield)."""
    for name, node in zip(names[1:], chain.columns[1:], strict=True):
        query = rows.build_query(
            "select cast($key as text), min(cast($parent as text)), max(cast($parent as text)) from $rows "
            "where $key is not null group by 1 having min($parent) < max($parent) order by 1 limit 1",
            key=to_column(names[0]),
            parent=to_column(name),
        )
        for value, first, second in context.fetch_rows(query):
            hint = "a lookup table gives each value one parent; if the rows to mine have these columns, omit `for`"
            raise Error(f"{value!r} has two parents in `{name}`, {first!r} and {second!r}", node.span, hint)


def _bind_conditions(node: nodes.LabelledConditions, rows: Scan, context: Context) -> RuleHierarchy:
    cases = []
    columns: dict[str, None] = {}
    for label, fragment in node.cases:
        condition = bind_condition(fragment, rows, context)
        if condition.find(exp.Placeholder):
            raise Error("a hierarchy is stored, so its conditions cannot have parameters", fragment.span)
        cases.append((format_member(_bind_member(label, context)), to_sql(condition)))
        columns |= dict.fromkeys(col.name for col in condition.find_all(exp.Column) if rows.get_attribute(col.name))
    return RuleHierarchy(tuple(cases), tuple(columns), node.level.text if node.level else None)


def _compute_cluster_ranges(node: nodes.Clustered, rows: Scan, context: Context) -> GroupHierarchy:
    """Compute the ranges once, at definition time; they are stored with the hierarchy."""
    if node.method.key not in _CLUSTER_METHODS:
        raise make_name_error("method", node.method.text, _CLUSTER_METHODS, node.method.span)
    attribute = find_attribute(rows.attributes, node.column.text, node.column.span)
    if not attribute.type.is_number:
        raise Error(f"`{attribute.name}` is not a number, so it cannot be clustered into ranges", node.column.span)
    count = parse_clause_value(make_integer_parser(2, _MAX_CLUSTERS), "cluster", node.count, context)
    counts = fetch_value_counts(attribute, rows, context, MAX_CANDIDATES)
    if len(counts) < count:
        message = f"`{attribute.name}` has too few distinct values for {format_count(count, 'cluster')}"
        raise Error(message, node.count.span)
    cuts = [int(cut) if cut == int(cut) else float(cut) for cut in find_natural_breaks(counts, count)]
    bounds = enumerate(pairwise([None, *cuts, None]), 1)
    ranges = tuple(Range(low, high, f"{node.label.text}({number})") for number, (low, high) in bounds)
    return GroupHierarchy(ranges, ((),))


def _iter_edges(node: nodes.Memberships, context: Context) -> Iterator[hierarchies.HierarchyEdge]:
    for entry in node.members:
        parent, level = format_member(_bind_member(entry.parent, context)), entry.level.text if entry.level else None
        if isinstance(entry, nodes.RangeMembership):
            low, high = (_bind_member(end, context) if end else None for end in (entry.low, entry.high))
            span = (entry.low or entry.high or entry.parent).span
            yield hierarchies.HierarchyEdge(Range(low, high, parent), parent, level, span)
        else:
            for value in entry.members:
                yield hierarchies.HierarchyEdge(_bind_member(value, context), parent, level, value.span)


def _bind_member(value: nodes.Value, context: Context) -> hierarchies.Member:
    member = bind_constant(value, context).value
    member = float(member) if isinstance(member, Decimal) else member
    if not isinstance(member, str | int | float) or (isinstance(member, float) and not math.isfinite(member)):
        raise Error("a hierarchy member must be text or a finite number", value.span)
    return member
