"""Rewrites a grouped query to read partial aggregates from its source instead of rows.

The source groups by the largest subexpressions of the keys that it can compute. DuckDB computes the rest and merges the
partial results, so a key that needs a local lookup table still transfers one row per value.
"""

import re
from dataclasses import dataclass, field

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.common.aggregates import decompose_aggregate, merge_partial, split_filter
from dmql.common.sql import Expression, sql, to_column, to_sql
from dmql.connectors.connector import TypeFamily
from dmql.connectors.expression_translator import NotPushableError
from dmql.connectors.remote_relation import PushdownContext, RemoteRelation, cast_to_type
from dmql.connectors.select_analysis import iter_scope_nodes

type _ColumnRegistry = dict[str, tuple[str, Expression]]
"""Maps remote SQL to a column name and the equivalent DuckDB expression."""
PUSHED_PREFIX = "dmql_pushed_"
WEIGHT_COLUMN = f"{PUSHED_PREFIX}rows"
"""The column with the number of source rows that a fetched row represents."""

_DUPLICATE_INSENSITIVE = (exp.Min, exp.Max, exp.AnyValue, exp.LogicalAnd, exp.LogicalOr, exp.ApproxDistinct)
_WRAPPERS = (exp.Filter, exp.WithinGroup, exp.IgnoreNulls, exp.RespectNulls)
_SCALARS = (exp.Cast, exp.Case, exp.If, exp.Coalesce, exp.Nullif, exp.Binary)
_DAILY_FORMAT = re.compile(r"(?:[^%]|%[YymdbBaAj])*")
_DAILY_UNITS = frozenset({"year", "quarter", "month", "week", "day"})


@dataclass
class PushedColumns:
    """The expressions that the source computes for a query, in addition to plain columns."""

    rows: RemoteRelation
    keys: _ColumnRegistry = field(default_factory=dict)
    partials: _ColumnRegistry = field(default_factory=dict)

    def push_keys(self, node: Expression) -> Expression:
        """Return a copy of `node` with each maximal pushable subexpression replaced by a key column."""
        root = exp.Paren(this=node.copy())
        stack = [root.this]
        while stack:
            part = stack.pop()
            if isinstance(part, exp.Column | exp.Query | exp.Lambda) or not part.find(exp.Column):
                continue
            if not isinstance(part, exp.Paren) and (term := self.rows.translator.try_translate(part)):
                part.replace(self._register_column(self.keys, "key", term.sql, part))
                continue
            self._drop_time_of_day(part)
            stack.extend(part.iter_expressions())
        rewritten: Expression = root.this.pop()
        return rewritten

    def add_partial(self, text: str, aggregate: Expression) -> Expression:
        return self._register_column(self.partials, "part", text, aggregate)

    @staticmethod
    def _register_column(registry: _ColumnRegistry, role: str, text: str, node: Expression) -> Expression:
        return to_column(registry.setdefault(text, (f"{PUSHED_PREFIX}{role}_{len(registry) + 1}", node.copy()))[0])

    def _drop_time_of_day(self, node: Expression) -> None:
        """Truncate the argument of a date function to DATE, which has far fewer distinct values."""
        if isinstance(node, exp.TimeToStr):
            is_daily = node.args["format"].is_string and _DAILY_FORMAT.fullmatch(node.text("format")) is not None
        elif isinstance(node, exp.TimestampTrunc | exp.DateTrunc):
            is_daily = node.text("unit").lower() in _DAILY_UNITS
        else:
            is_daily = isinstance(node, exp.Quarter)
        term = self.rows.translator.try_translate(node.this) if is_daily else None
        if term and term.family in (TypeFamily.TIMESTAMP, TypeFamily.TIMESTAMPTZ):
            node.set("this", cast_to_type(sql("cast($value as date)", value=node.this), ColumnType(term.family.name)))


def find_aggregates(select: exp.Select, context: PushdownContext) -> list[Expression]:
    """Return the aggregates with their `filter` clauses, including any function that might be one."""
    aggregates: list[Expression] = []
    visited: set[int] = set()
    for node in iter_scope_nodes(select):
        if id(node) in visited or not isinstance(node, exp.Func) or isinstance(node, exp.Grouping):
            continue
        outermost: Expression = node
        while isinstance(outermost.parent, _WRAPPERS) and outermost.arg_key == "this":
            outermost = outermost.parent
        if isinstance(outermost.parent, exp.Window) and outermost.arg_key == "this":
            continue
        if isinstance(node, exp.AggFunc) or _can_be_aggregate(node, context):
            aggregates.append(outermost)
            visited.update(map(id, outermost.walk()))
    return aggregates


def _can_be_aggregate(function: Expression, context: PushdownContext) -> bool:
    return not isinstance(function, _SCALARS) and context.can_be_aggregate(to_sql(function).partition("(")[0].lower())


def resolve_group_keys(select: exp.Select, aggregates: list[Expression], rows: RemoteRelation) -> list[Expression]:
    """Return the group keys as expressions over `rows`, resolving ordinals, aliases and `all`."""
    if (group := select.args.get("group")) is None:
        return []
    selected = [item.unalias() for item in select.expressions]
    if group.args.get("all"):
        aggregate_ids = set(map(id, aggregates))
        return [item for item in selected if item.find(exp.Column) and aggregate_ids.isdisjoint(map(id, item.walk()))]
    aliases = {item.alias.lower(): item.this for item in select.expressions if isinstance(item, exp.Alias)}
    keys, stack = [], list(group.iter_expressions())
    while stack:
        key = stack.pop()
        if isinstance(key, exp.GroupingSets | exp.Rollup | exp.Cube | exp.Tuple | exp.Paren):
            stack.extend(key.iter_expressions())
        elif key.is_int and 0 < int(key.name) <= len(selected):
            keys.append(selected[int(key.name) - 1])
        elif isinstance(key, exp.Column) and not key.table and not rows.find_field(key):
            keys.append(aliases.get(key.name.lower(), key))
        else:
            keys.append(key)
    return keys


def merge_partials(aggregate: Expression, columns: PushedColumns, *, is_final: bool) -> Expression:
    """Rewrite `aggregate` over partial results (one per group if `is_final`), or raise `NotPushableError`."""
    function, condition = split_filter(aggregate)
    try:
        value, residual = _extract_argument(function, condition, columns.rows)
        result = _build_merge(function, value, columns, is_final and residual is None)
    except NotPushableError:
        if isinstance(function, exp.Count | exp.CountIf) and not isinstance(function.this, exp.Distinct):
            predicate = function.this if isinstance(function, exp.CountIf) else function.this.is_(exp.null()).not_()
            result = merge_partial(exp.Count, to_column(WEIGHT_COLUMN))
            residual = exp.and_(predicate, condition) if condition else predicate
        elif isinstance(function, _DUPLICATE_INSENSITIVE) or isinstance(function.this, exp.Distinct):
            return columns.push_keys(aggregate)
        else:
            raise
    if residual is not None:
        where = exp.Where(this=columns.push_keys(residual))
        for node in list(result.find_all(exp.AggFunc)):
            node.replace(exp.Filter(this=node.copy(), expression=where.copy()))
    return result


def is_pushable(aggregate: Expression, rows: RemoteRelation, *, is_final: bool) -> bool:
    """Return whether `aggregate` can be computed from partial results alone."""
    columns = PushedColumns(rows)
    try:
        result = merge_partials(aggregate, columns, is_final=is_final)
    except NotPushableError:
        return False
    return not columns.keys and not any(rows.find_field(node) for node in result.find_all(exp.Column))


def _extract_argument(
    function: Expression, condition: Expression | None, rows: RemoteRelation
) -> tuple[Expression | None, Expression | None]:
    """Return the aggregated value (None for `count(*)`), and `condition` unless it was folded into the value."""
    value = function.this
    if not isinstance(function, exp.AggFunc) or function.expressions or function.args.get("expression"):
        raise NotPushableError
    if isinstance(value, exp.Distinct):
        if len(value.expressions) > 1 or not isinstance(function, exp.Count):
            raise NotPushableError
        value = value.expressions[0]
    if isinstance(function, exp.CountIf):
        value = sql("case when $test then 1 end", test=value)
    elif value is None or isinstance(value, exp.Star):
        value = None
    if condition is None or not rows.translator.try_translate(condition):
        return value, condition
    return sql("case when $test then $value end", test=condition, value=1 if value is None else value), None


def _build_merge(function: Expression, value: Expression | None, columns: PushedColumns, is_final: bool) -> Expression:
    if value is None:
        return merge_partial(exp.Count, to_column(WEIGHT_COLUMN))
    rows = columns.rows
    term = rows.translator.translate_term(value)
    if term.family in (TypeFamily.NULL, TypeFamily.OPAQUE):
        raise NotPushableError

    def push_partial(partial: Expression) -> Expression:
        name = "count" if isinstance(partial, exp.CountIf) else partial.key
        is_integer_sum = name == "sum" and term.family is TypeFamily.INTEGER
        template = rows.source.dialect.integer_sum if is_integer_sum else f"{name}({{}})"
        return columns.add_partial(template.format(term.sql), exp.func(name, value.copy()))

    if isinstance(function.this, exp.Distinct):
        if not is_final:
            raise NotPushableError
        partial = columns.add_partial(f"count(distinct {term.sql})", exp.func("count", value.copy()))
        return merge_partial(exp.Count, partial)
    is_numeric = term.family in (TypeFamily.INTEGER, TypeFamily.DECIMAL, TypeFamily.FLOAT)
    is_extremum = isinstance(function, exp.Min | exp.Max) and term.family is not TypeFamily.BOOLEAN
    is_extremum &= not term.is_enum
    is_count = isinstance(function, exp.Count | exp.CountIf)
    if is_count or is_extremum or (is_numeric and isinstance(function, exp.Sum | exp.Avg)):
        return exp.Paren(this=decompose_aggregate(function, push_partial))
    if is_numeric and is_final and (template := rows.source.dialect.aggregates.get(type(function))):
        text = template.format(rows.translator.to_double(term).sql)
        # The placeholder must be an aggregate of the right type, since it is bound with the other partials.
        placeholder = exp.Max(this=cast_to_type(value.copy(), ColumnType("DOUBLE")))
        return sql("(max($part))", part=columns.add_partial(text, placeholder))
    raise NotPushableError
