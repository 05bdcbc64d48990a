"""Binds a user's expression to the columns of a relation."""

from collections.abc import Sequence

from sqlglot import exp

from dmql.backend.error_translation import SqlError, locate_sql_errors
from dmql.binder.concepts import rewrite_concept_predicates
from dmql.binder.predicate_diagnostics import diagnose_concept_predicates
from dmql.binder.sql_parser import format_fragment, parse_expression
from dmql.common.sql import Expression, find_aggregate, make_and, sql, to_column, to_literal
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import ROWS_ALIAS, Attribute, Relation, Scan, Where
from dmql.parser.nodes import Mine, Sql

_COMPARISONS = (exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.In, exp.Like, exp.ILike, exp.Between)


def bind_attribute(
    fragment: Sql, rows: Relation, context: Context, computed: Sequence[Attribute] = (), name: str | None = None
) -> Attribute:
    """Bind a column, one of the `computed` attributes, an expression or an aggregate, and infer its type."""
    expression = resolve_columns(parse_expression(fragment, context), rows, context, computed)
    existing = next((attribute for attribute in (*computed, *rows.attributes) if attribute.sql == expression), None)
    if existing:
        return Attribute(name, existing.sql, existing.type) if name else existing
    with locate_sql_errors(fragment.span, [column.name for column in rows.columns]):
        columns = context.describe_query(rows.build_select(expression))
    return Attribute(name or format_fragment(fragment), expression, columns[0].type)


def bind_condition(fragment: Sql, rows: Relation, context: Context, computed: Sequence[Attribute] = ()) -> Expression:
    condition = resolve_columns(parse_expression(fragment, context), rows, context, computed)
    with locate_sql_errors(fragment.span, [column.name for column in rows.columns]):
        context.describe_query(rows.build_query("select 1 from $rows where $condition", condition=condition))
    return condition


def is_aggregate(expression: Expression, rows: Relation, context: Context) -> bool:
    """Detect aggregates that sqlglot does not know by running them: only they return a row for no input."""
    if find_aggregate(expression):
        return True
    if not expression.find(exp.Anonymous, exp.AggFunc):
        return False
    query = rows.build_query("select $expression from $rows where false", expression=expression)
    return bool(context.fetch_table(query).num_rows)


def resolve_columns(
    expression: Expression, rows: Relation, context: Context, computed: Sequence[Attribute] = ()
) -> Expression:
    """Rewrite `expression` with the column names of `rows`. DuckDB reports unknown names later."""
    root = exp.Paren(this=expression)
    for reference in list(root.find_all(exp.Column)):
        in_subquery = reference.find_ancestor(exp.Select) is not None
        if reference.table:
            name = rows.scan.qualified_names.get((reference.table.lower(), reference.name.lower()))
            if name and not _is_shadowed(reference):
                reference.replace(to_column(name, ROWS_ALIAS if in_subquery else None))
        elif in_subquery:
            continue
        elif attribute := rows.get_attribute(reference.name):
            reference.replace(attribute.sql.copy())
        elif attribute := next((other for other in computed if other.key == reference.name.lower()), None):
            reference.replace(attribute.sql.copy() if reference.parent is root else exp.paren(attribute.sql))
        elif _is_double_quoted_string(reference, rows):
            reference.replace(to_literal(reference.name))
    diagnose_concept_predicates(root, rows, context)
    resolved: Expression = rewrite_concept_predicates(root, rows, context).this.pop()
    return resolved


def build_having_predicate(keys: Sequence[Expression], having: Expression, rows: Relation) -> Expression:
    """Return a predicate that is true for the rows whose group satisfies `having`."""
    # Inside a list, NULL keys compare equal, and DuckDB does not expand the row into several columns.
    key = sql("[row($keys)]", keys=list(keys))
    template = "$key in (select $key from $rows group by $keys having $having)"
    return rows.build_query(template, key=key, keys=list(keys), having=having)


def _is_shadowed(reference: exp.Column) -> bool:
    """Return whether an enclosing subquery has a table with the same alias."""
    select = reference.find_ancestor(exp.Select)
    while select:
        sources = [select.args.get("from_"), *(select.args.get("joins") or [])]
        if any(source and source.this.alias_or_name.lower() == reference.table.lower() for source in sources):
            return True
        select = select.find_ancestor(exp.Select)
    return False


def _is_double_quoted_string(reference: Expression, rows: Relation) -> bool:
    """Return whether `reference` is double-quoted and compared with a column, as in `city = "Mumbai"`."""
    comparison = reference.parent
    if not reference.this.quoted or not isinstance(comparison, _COMPARISONS):
        return False
    operands = (operand for operand in comparison.iter_expressions() if operand != reference)
    columns = (column for operand in operands for column in operand.find_all(exp.Column))
    return any(column.table or rows.get_attribute(column.name) for column in columns)


def bind_measure(
    name: str, fragment: Sql, rows: Relation, context: Context, computed: Sequence[Attribute] = ()
) -> Attribute:
    measure = bind_attribute(fragment, rows, context, computed, name)
    if type(measure.sql) in (exp.Count, exp.CountIf, exp.Sum, exp.Min, exp.Max, exp.Avg):
        return measure
    try:
        context.describe_query(rows.build_select(sql("count(*)"), measure.sql))
    except SqlError:
        text = " ".join(fragment.text.split())
        hint = "aggregate every column" if find_aggregate(measure.sql) else f"for example, write `sum({text})`"
        raise Error(f"`{text}` is not an aggregate", fragment.span, hint) from None
    return measure


def bind_row_filter(
    statement: Mine, scan: Scan, computed: Sequence[Attribute], group_by: Sequence[Attribute], context: Context
) -> Expression | None:
    where = bind_condition(statement.where, scan, context, computed) if statement.where else None
    if not statement.having:
        return where
    having = resolve_columns(parse_expression(statement.having, context), scan, context, computed)
    group_filter = build_having_predicate([key.sql for key in group_by], having, Where(scan, where) if where else scan)
    with locate_sql_errors(statement.having.span, [column.name for column in scan.columns]):
        context.describe_query(Where(scan, group_filter).to_query())
    return make_and([where, group_filter] if where else [group_filter])
