"""Formats logical and physical plans from the fields of their nodes."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from fractions import Fraction
from typing import Any

from sqlglot import exp

from dmql.common.sql import Expression, to_sql
from dmql.common.text import format_count, format_names
from dmql.context import Context, OperatorProfile
from dmql.logical.relations import LogicalPlan
from dmql.logical.spec import MiningSpec
from dmql.physical.operators import Operator, Query

_MAX_LISTED_VALUES = 20


def format_logical_plan(node: LogicalPlan, indent: str = "  ") -> Iterator[str]:
    spec = getattr(node, "spec", None)
    properties = [*(_iter_properties(spec, "method", "options") if spec else ()), *_iter_properties(node)]
    if len(properties) == 1 and not spec:
        yield f"{indent}{type(node).__name__} {properties[0][1]}"
    else:
        yield f"{indent}{type(node).__name__}"
        yield from (f"{indent}  | {name}: {text}" for name, text in properties)
    if child := getattr(node, "input", None):
        yield from format_logical_plan(child, f"{indent}  ")


def format_physical_plan(
    operator: Operator[Any], profile: OperatorProfile | None, context: Context, indent: str = "  "
) -> Iterator[str]:
    """Given a `profile`, format the operators that ran, which include those that others created while running."""
    seconds = profile.seconds - sum(child.seconds for child in profile.children) if profile else 0
    metrics = f"  {_format_metrics(profile.row_count, max(seconds, 0))}" if profile else ""
    yield f"{indent}{type(operator).__name__}{metrics}"
    if isinstance(operator, Query):
        lines = format_query_placement(operator.sql, context)
        # The details of a profile name the rewrite only if it was actually used.
        if not profile and (grouping := context.database.preaggregator.match_query(operator.sql, context.database)):
            lines.insert(0, f"rewrite: preaggregation of {grouping.source.name.lower()}, if its values allow")
    else:
        lines = [f"{name}: {text}" for name, text in _iter_properties(operator)]
    yield from (f"{indent}  | {line}" for line in (*lines, *(profile.details if profile else ())))
    children: list[tuple[Operator[Any], OperatorProfile | None]]
    if profile:
        children = [(child.operator, child) for child in profile.children]
    else:
        children = [(child, None) for _, value in _iter_fields(operator) for child in _list_operators(value)]
    for child, child_profile in children:
        yield from format_physical_plan(child, child_profile, context, f"{indent}  ")


def format_query_placement(query: Expression, context: Context) -> list[str]:
    """Return lines that show which SQL runs on which database."""
    federation = context.database.federation
    fetches, local = (federation and federation.plan_pushdown(query, context.parameters)) or ([], query)
    lines = ["rewrite: remote pushdown"] if fetches else []
    for number, fetch in enumerate(fetches, 1):
        lines += [f"SQL on {fetch.source_label}, giving fetched_{number}:", *fetch.query.splitlines()]
        if fetch.max_rows:
            lines.append(f"collects these rows locally, up to a limit of {fetch.max_rows:,}")
    return [*lines, "SQL on DuckDB:", *to_sql(local, pretty=True).splitlines()]


def format_transfers(context: Context) -> Iterator[str]:
    """Yield lines for the queries that this statement ran on remote databases, planning queries included."""
    federation = context.database.federation
    if federation and federation.fetches:
        yield f"Fetched so far: {format_count(sum(fetch.row_count for fetch in federation.fetches), 'row')}"
        for fetch in federation.fetches:
            yield f"  From {fetch.source_label}  {_format_metrics(fetch.row_count, fetch.seconds)}"
            yield from (f"    | {line}" for line in fetch.query.splitlines())


def _format_metrics(row_count: int | None, seconds: float) -> str:
    return f"[{'' if row_count is None else format_count(row_count, 'row') + ', '}{seconds * 1000:,.1f} ms]"


def _iter_fields(node: Any) -> Iterator[tuple[str, object]]:
    """Yield the fields of a dataclass, except those declared with `repr=False` and those that have their default."""
    for field in fields(node):
        value = getattr(node, field.name)
        if field.repr and not (type(value) is type(field.default) and value == field.default):
            yield field.name, value


def _list_operators(value: object) -> list[Operator[Any]]:
    return [item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, Operator)]


def _iter_properties(node: object, *names: str) -> Iterator[tuple[str, str]]:
    """Yield the formatted fields of `node`, or only those in `names`. Plans and empty values are omitted."""
    for name, value in _iter_fields(node):
        is_printed = name in names if names else not isinstance(value, LogicalPlan | MiningSpec)
        if is_printed and not _list_operators(value) and (text := _format_value(value)):
            yield name, text


def _format_value(value: object) -> str:
    match value:
        case None | False:
            return ""
        case True:
            return "true"
        case exp.Expr():
            return to_sql(value)
        case Fraction() | float():
            return f"{float(value):g}"
        case Enum():
            return value.name.lower()
        case Mapping():
            return ", ".join(f"{_format_value(key)}={_format_value(item)}" for key, item in value.items())
        case tuple() | list():
            return format_names([text for item in value if (text := _format_value(item))], _MAX_LISTED_VALUES)
    if is_dataclass(value) and type(value).__str__ is object.__str__:
        text = ", ".join(f"{name}={text}" for name, text in _iter_properties(value))
        return text and f"({text})"
    return str(value)
