"""Rewrites `status in 'graduate'` to match that concept and its descendants, not a substring."""

from collections.abc import Collection
from itertools import takewhile

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.backend.error_translation import SqlError
from dmql.catalog.hierarchies import OTHER, GroupHierarchy, Hierarchy
from dmql.common.sql import Expression, make_or, sql, to_column, with_alias
from dmql.context import Context
from dmql.logical.relations import ROWS_ALIAS, Attribute, Relation, Scan
from dmql.olap import hierarchy_levels
from dmql.olap.hierarchy_resolution import build_date_hierarchy, select_covering_hierarchy
from dmql.olap.levels import Level

_UNKNOWN = ColumnType("UNKNOWN")
_SCOPE_NODES = (exp.Select, exp.Update, exp.Delete, exp.Merge)
# DuckDB folds `typeof` when it binds the query, as it does a macro's body for each call.
_TYPE_DISPATCH_SQL = (
    r"case when regexp_full_match(typeof($field), 'VARCHAR|JSON|ENUM\(.*\)') then $concept "
    "else contains($field, $operand) end"
)


def rewrite_concept_predicates(tree: Expression, rows: Relation | None, context: Context) -> Expression:
    """Rewrite each concept predicate below the root of `tree` in place. `rows` is the scope outside subqueries."""
    for predicate in reversed(list(tree.find_all(exp.In))):
        field = None if isinstance(predicate.parent, exp.Pivot) else predicate.args.get("field")
        if field and (bound := bind_in_predicate(predicate.this, field, predicate, rows, context)):
            predicate.replace(exp.Paren(this=bound))
    return tree


def rewrite_result_predicates(expression: Expression, list_columns: Collection[str], context: Context) -> Expression:
    """Rewrite the concept predicates on a result, whose types are unknown except for `list_columns`."""
    root = exp.Paren(this=expression)
    for predicate in reversed(list(root.find_all(exp.In))):
        operand, field, rows = predicate.this, predicate.args.get("field"), None
        if not field or (isinstance(field, exp.Column) and field.name.lower() in list_columns):
            continue
        if isinstance(operand, exp.Column):  # A result has the labels of ranges, not the numbers in them.
            rows = _try_scan(sql("select $text", text=with_alias(sql("cast(null as text)"), operand.name)), context)
        if bound := bind_in_predicate(operand, field, predicate, rows, context):
            predicate.replace(exp.Paren(this=bound))
    rewritten: Expression = root.this.pop()
    return rewritten


def bind_in_predicate(
    operand: Expression, field: Expression, location: Expression | None, rows: Relation | None, context: Context
) -> Expression | None:
    """Return the meaning of `operand in field`, or None if `field` is not text, as in `'milk' in items`.

    The scope is the query around the node `location`, or `rows` if there is none.
    """
    query = location.find_ancestor(*_SCOPE_NODES) if location else None
    field_type: ColumnType | None = ColumnType("VARCHAR")
    if get_string_constant(field, context) is None:
        field_type = _infer_type(field, query, rows, context)
    if field_type and not field_type.is_text and field_type.name != "JSON":
        return None
    concept = field if field_type else sql("cast($field as text)", field=field)
    if query and isinstance(operand, exp.Column):
        predicate = _build_scoped_predicate(operand, concept, query, context)
    else:
        predicate = build_concept_predicate(operand, concept, rows, context)
    return predicate if field_type else sql(_TYPE_DISPATCH_SQL, field=field, concept=predicate, operand=operand)


def _infer_type(
    field: Expression, query: Expression | None, rows: Relation | None, context: Context
) -> ColumnType | None:
    """Return None if `field` cannot be bound on its own, as the parameter of a macro or a lambda cannot."""
    if rows and not query and isinstance(field, exp.Column) and (attribute := rows.get_attribute(field.name)):
        return attribute.type
    scan = _try_scan(rows.build_select(field) if rows and not query else _build_scope_query(field, query), context)
    return scan.columns[0].type if scan else None


def _build_scoped_predicate(
    operand: exp.Column, concept: Expression, query: Expression, context: Context
) -> Expression:
    """Build the predicate over the table that `operand` belongs to, with the names that are valid in `query`."""
    table = operand.args.get("table")
    scope = _try_scan(_build_scope_query(exp.Column(this=exp.Star(), table=table and table.copy()), query), context)
    if not scope or not scope.get_attribute(operand.name):
        return build_concept_predicate(operand, concept, None, context)
    predicate = exp.Paren(this=build_concept_predicate(to_column(operand.name), concept, scope, context))
    for column in predicate.find_all(exp.Column):
        is_input = column.table == ROWS_ALIAS or not (column.table or column.find_ancestor(exp.Select))
        if is_input and scope.get_attribute(column.name) and (column.table or column not in concept.walk()):
            column.set("table", table and table.copy())
    return predicate.unnest()


def _build_scope_query(selected: Expression, query: Expression | None) -> Expression:
    """Return a query of `selected` from the tables of `query`, under the CTEs that are visible there."""
    select = sql("select $selected", selected=selected)
    if query is None:
        return select
    from_clause, using = query.args.get("from_"), query.args.get("using") or []
    tables = [query.args.get("this"), from_clause and from_clause.this, *(using if type(using) is list else [using])]
    if sources := [table.copy() for table in tables if table]:
        select.set("from_", exp.From(this=sources[0]))
        select.set("joins", [exp.Join(this=source) for source in sources[1:]])
        for join in query.args.get("joins") or []:
            select.append("joins", join.copy())
            if join.args.get("on"):  # It may contain the predicate that is being bound.
                select.args["joins"][-1].set("on", exp.true())
    node: Expression | None = query
    while node:
        if ctes := node.args.get("with_"):
            # A CTE sees only those before it.
            visible = takewhile(lambda cte: not any(child is query for child in cte.walk()), ctes.expressions)
            select = sql("select * from ($select)", select=select)
            if copies := [cte.copy() for cte in visible]:
                select.set("with_", exp.With(expressions=copies, recursive=ctes.args.get("recursive")))
        node = node.parent
    return select


def _try_scan(query: Expression, context: Context) -> Scan | None:
    try:
        return Scan("", query, context.describe_query(query), {})
    except SqlError:
        return None


def get_string_constant(operand: Expression, context: Context) -> str | None:
    if isinstance(operand, exp.Placeholder):
        values = (value for name, value in context.parameters.items() if name.lower() == operand.name.lower())
        return next((value for value in values if isinstance(value, str)), None)
    return operand.name if operand.is_string else None


def build_concept_predicate(
    operand: Expression, concept: Expression, scope: Relation | None, context: Context
) -> Expression:
    exact = sql("cast($operand as text) = $concept", operand=operand, concept=concept)
    if not isinstance(operand, exp.Column):
        return exact
    attribute = (scope and scope.get_attribute(operand.name)) or Attribute(operand.name, operand, _UNKNOWN)
    if scope:
        hierarchies = hierarchy_levels.find_hierarchies(attribute, scope, context)
    else:
        hierarchies = hierarchy_levels.find_candidate_hierarchies(attribute, None, context)
    name = get_string_constant(concept, context)
    if name != OTHER and name is not None and (values := _list_descendants(name, hierarchies)):
        if attribute.type.is_text:
            return hierarchy_levels.build_in_predicate(attribute, values)
        return make_or(hierarchy_levels.build_in_predicate(attribute, [value]) for value in values)
    levels: list[Level] = []
    if name == OTHER and scope:
        # Only the applicable hierarchy has an `other`; one with low coverage would put most rows in it.
        covering = select_covering_hierarchy(attribute, hierarchies, scope, context)
        levels += covering.levels[1:] if covering else ()
    else:
        other = OTHER if name == OTHER else None
        for hierarchy in hierarchies:
            levels += hierarchy_levels.build_hierarchy_levels(hierarchy, attribute, scope, context, other)
    if attribute.type.is_date:
        levels += build_date_hierarchy(attribute).levels[1:]
    if not levels:
        return exact
    template = "coalesce(cast($member as text) = $concept, false)"
    matches = [sql(template, member=level.sql, concept=concept) for level in levels]
    # NULL gives NULL, as it does in a SQL comparison.
    return sql("case when $operand is not null then $matches end", operand=operand, matches=make_or([exact, *matches]))


def _list_descendants(concept: str, hierarchies: list[Hierarchy]) -> list[str | float]:
    """Return `concept` and its descendants if all hierarchies are lists; a plain IN is fast on any source."""
    values: dict[str | float, None] = {concept: None}
    for hierarchy in hierarchies:
        if not isinstance(hierarchy.spec, GroupHierarchy) or hierarchy.spec.ranges:
            return []
        for depth in range(len(hierarchy.spec.levels)):
            ancestors = hierarchy.spec.resolve_concepts(depth)[1]
            values |= {value: None for value, ancestor in ancestors.items() if ancestor == concept}
    return list(values) if hierarchies else []
