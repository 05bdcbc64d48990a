"""Binds the classes that `versus` lists."""

import re
from dataclasses import replace

from sqlglot import exp

from dmql.backend.error_translation import locate_sql_errors
from dmql.binder.expressions import bind_condition, build_having_predicate, resolve_columns
from dmql.binder.source import bind_source
from dmql.binder.sql_parser import format_fragment, parse_expression
from dmql.common.sql import Expression, find_aggregate, make_and, make_or, sql
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Relation, Sample, Where
from dmql.logical.spec import MiningSpec, VersusClass
from dmql.parser import nodes
from dmql.physical.backend_selection import push_down_sample

_QUOTED = re.compile(r"""^(["'])([^"']+)\1$""")


def bind_versus_classes(statement: nodes.Mine, spec: MiningSpec, context: Context) -> tuple[VersusClass, ...]:
    """A class with neither a source nor a condition, like the implied second class, has all other rows."""
    if statement.by:
        raise Error("the classes are given twice", statement.clauses["by"], "keep either `by` or `versus`")
    classes = [*statement.classes, *([nodes.ComparedClass()] if len(statement.classes) == 1 else [])]
    sources = [_bind_source(compared.source, statement, spec, context) for compared in classes]
    conditions = {
        index: _bind_condition(compared.where, sources[index], spec, context)
        for index, compared in enumerate(classes)
        if compared.where
    }
    if rest := [index for index, compared in enumerate(classes) if not compared.where and not compared.source]:
        if len(rest) > 1 or not conditions:
            name = classes[rest[0]].name
            raise Error("this class has no condition", name.span if name else None, "add `where …`")
        conditions[rest[0]] = sql("not coalesce($matched, false)", matched=make_or(conditions.values()))
    for index, condition in conditions.items():
        sources[index] = Where(sources[index], condition)
    definitions = [parse_expression(compared.where, context) if compared.where else None for compared in classes]
    return tuple(map(VersusClass, _derive_names(classes), sources, definitions, strict=True))


def _bind_source(source: nodes.Sql | None, statement: nodes.Mine, spec: MiningSpec, context: Context) -> Relation:
    if source is None or source == statement.source:
        return spec.rows
    if statement.having:
        raise Error("`having` cannot apply to several tables", statement.clauses["having"], "put it in a subquery")
    rows: Relation = bind_source(source, context)
    if isinstance(spec.source, Sample):
        rows = push_down_sample(replace(spec.source, input=rows, spark_query=None), context)
    if statement.where:
        rows = Where(rows, bind_condition(statement.where, rows, context, spec.named_attributes))
    return rows


def _bind_condition(fragment: nodes.Sql, rows: Relation, spec: MiningSpec, context: Context) -> Expression:
    """An aggregate in `fragment` is computed per `group by` group, and selects all rows of the group."""
    if not find_aggregate(tree := parse_expression(fragment, context)):
        return bind_condition(fragment, rows, context, spec.named_attributes)
    if not spec.group_by:
        raise Error("an aggregate in a condition needs `group by`", fragment.span, "add `group by COLUMN`")
    tree = resolve_columns(tree, rows, context, spec.named_attributes)
    terms = list(tree.flatten()) if isinstance(tree, exp.And) else [tree]
    row_terms = [term for term in terms if not find_aggregate(term)]
    having = make_and(term for term in terms if find_aggregate(term))
    grouped = Where(rows, make_and(row_terms)) if row_terms else rows
    condition = make_and([*row_terms, build_having_predicate([key.sql for key in spec.group_by], having, grouped)])
    with locate_sql_errors(fragment.span, [column.name for column in rows.columns]):
        context.describe_query(Where(rows, condition).to_query())
    return condition


def _derive_names(classes: list[nodes.ComparedClass]) -> list[str]:
    has_several_sources = len({compared.source for compared in classes}) > 1
    names: list[str] = []
    for compared in classes:
        fragments = [compared.source if has_several_sources or not compared.where else None, compared.where]
        text = " where ".join(map(format_fragment, filter(None, fragments)))
        name = compared.name.text if compared.name else _QUOTED.sub(r"\2", text) or "others"
        if name in names:
            span = next(part.span for part in (compared.name, compared.where, compared.source) if part)
            raise Error(f"the class `{name}` is listed twice", span)
        names.append(name)
    return names
