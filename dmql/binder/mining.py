"""Validates a mining statement against its task and the data, and builds its logical plan."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from dmql.backend.columns import ColumnType
from dmql.binder.classes import bind_versus_classes
from dmql.binder.concepts import rewrite_result_predicates
from dmql.binder.expressions import bind_attribute, bind_measure, bind_row_filter
from dmql.binder.options import bind_constant, bind_options, parse_clause_value
from dmql.binder.source import bind_source
from dmql.binder.sql_parser import format_fragment, parse_expression, parse_ordering, reject_aggregates
from dmql.binder.time_attributes import convert_times_to_hours
from dmql.catalog.hierarchies import Hierarchy, RuleHierarchy
from dmql.common.text import format_percentage
from dmql.context import Context
from dmql.errors import Error, make_name_error
from dmql.logical.options import BoundOptions, make_integer_parser
from dmql.logical.plan import Filter, Limit, Sort
from dmql.logical.relations import Attribute, LogicalPlan, Relation, Sample, Scan, Where, find_attribute
from dmql.logical.spec import SAMPLE, SEED, Generalization, MetaruleTerm, MiningSpec, Ordering, Predicate, ResultClauses
from dmql.olap.hierarchy_levels import build_condition_level
from dmql.parser import nodes
from dmql.parser.desugar import is_count_measure
from dmql.physical.backend_selection import push_down_sample
from dmql.task import COMMON_CLAUSES, Task
lazy from dmql.binder.fan_out import remove_spec_fan_out


def bind_mining_spec(statement: nodes.Mine, task: Task, context: Context) -> MiningSpec:
    _check_clauses(statement, task)
    options = bind_options(statement.options, task.options, context)
    if statement.source is None:
        raise Error("the statement has no source", statement.span, "add `from TABLE`")
    scan = bind_source(statement.source, context)
    if scan.source.args.get("limit"):
        hint = "`top N` limits the result; to mine only some rows, write `(select * from … limit N)`"
        raise Error("`limit` here would apply to the input rows, not to the result", statement.source.span, hint)
    concepts = _build_concept_attributes(scan, context)
    attributes, listed_keys = _bind_attributes(statement, scan, concepts, context)
    named_attributes = (*attributes, *concepts)
    generalize = {}
    for clause in statement.generalize:
        attribute = _bind_generalize_target(clause.attribute, scan, named_attributes, context)
        if attribute.key in generalize:
            raise Error(f"`{attribute.name}` is generalized twice", clause.attribute.span, "keep one")
        generalize[attribute.key] = Generalization(attribute, clause.level, clause.attribute.span)
    keys = {attribute.key for attribute in attributes}
    attributes += [clause.attribute for key, clause in generalize.items() if key not in keys]

    def bind_clause(fragment: nodes.Sql | nodes.NamedSql) -> Attribute:
        name = fragment.name.text if isinstance(fragment, nodes.NamedSql) and fragment.name else None
        expression = fragment.sql if isinstance(fragment, nodes.NamedSql) else fragment
        return replace(bind_attribute(expression, scan, context, named_attributes, name), span=expression.span)

    group_by = tuple(map(bind_clause, statement.group_by))
    source: Relation = scan
    if (fraction := options[SAMPLE]) is not None:
        context.add_note(f"mined a sample of about {format_percentage(float(fraction))}; counts are the sample's")
        source = push_down_sample(Sample(scan, fraction, options[SEED]), context)
    condition = bind_row_filter(statement, scan, named_attributes, group_by, context)
    if task.has_measure_list:
        analyze = tuple(_bind_measure_list(statement.analyze, scan, named_attributes, context))
    else:
        analyze = tuple(map(bind_clause, statement.analyze))
    spec = MiningSpec(
        kind=task.kind,
        method=_resolve_method(statement.method, task, options),
        options=options,
        scan=scan,
        source=source,
        condition=condition,
        rows=source if condition is None else Where(source, condition),
        rows_label=format_fragment(statement.where or statement.source),
        classes=(),
        attributes=tuple(attributes),
        has_attribute_list=bool(statement.attributes) and not statement.has_star,
        listed_keys=listed_keys,
        named_attributes=(*attributes, *concepts),
        generalize=generalize,
        across_levels=statement.across_levels,
        group_by=group_by,
        analyze=analyze,
        per=tuple(map(bind_clause, statement.per)),
        by=bind_clause(statement.by) if statement.by else None,
        item=bind_clause(statement.item) if statement.item else None,
        label=bind_clause(statement.label) if statement.label else None,
        over=bind_clause(statement.over) if statement.over else None,
        into=bind_constant(statement.into, context) if statement.into else None,
        excluding=tuple(bind_constant(value, context) for value in statement.excluding),
        settings=tuple((name, bind_constant(value, context)) for name, value in statement.settings),
        matching=_bind_metarule(statement.matching, context) if statement.matching else (),
        result_clauses=bind_result_clauses(statement, task, context),
        result_name=statement.name.text if statement.name else None,
        display=statement.display,
        span=statement.span,
        clauses=statement.clauses,
    )
    spec = convert_times_to_hours(spec, task, context)
    if statement.classes:
        spec = replace(spec, classes=bind_versus_classes(statement, spec, context))
    return remove_spec_fan_out(spec, context) if spec.analyze else spec


def build_mining_plan(spec: MiningSpec, task: Task, context: Context) -> LogicalPlan:
    """Return the task's node under the Filter, Sort and Limit nodes of the statement's result clauses."""
    return apply_result_clauses(task.bind(spec, context), spec.result_clauses)


def apply_result_clauses(plan: LogicalPlan, clauses: ResultClauses) -> LogicalPlan:
    if clauses.such_that:
        plan = Filter(plan, clauses.such_that)
    # `top N by M` selects rows and `order by` then sorts them. A bare `top N` applies after `order by`.
    if ranking := clauses.top_by or clauses.order_by:
        plan = Sort(plan, ranking)
    if clauses.top:
        plan = Limit(plan, clauses.top)
    return Sort(plan, clauses.order_by) if clauses.top_by and clauses.order_by else plan


def bind_result_clauses(statement: nodes.Mine | nodes.Score, task: Task, context: Context) -> ResultClauses:
    such_that, top_by, order_by = statement.such_that, statement.top_by, statement.order_by
    bind_concepts = partial(rewrite_result_predicates, list_columns=task.list_columns, context=context)
    ranking = list(map(bind_concepts, parse_ordering(top_by, context))) if top_by else []
    for key in ranking:
        if key.args.get("desc") is None:  # `top N by` is descending unless it says `asc`.
            key.set("desc", True)
            key.set("nulls_first", False)
    return ResultClauses(
        Predicate(bind_concepts(parse_expression(such_that, context)), such_that.span) if such_that else None,
        parse_clause_value(make_integer_parser(1), "top", statement.top, context) if statement.top else None,
        Ordering(tuple(ranking), top_by.span) if top_by else None,
        Ordering(tuple(map(bind_concepts, parse_ordering(order_by, context))), order_by.span) if order_by else None,
    )


def _bind_measure_list(
    entries: Iterable[nodes.NamedSql], scan: Scan, computed: Sequence[Attribute], context: Context
) -> Iterator[Attribute]:
    """Bind all measures except the count and its percentage, which every description has."""
    for entry in entries:
        if entry.name or not (is_count_measure(entry.sql) or entry.sql.text.lower() == "count"):
            name = entry.name.text if entry.name else format_fragment(entry.sql)
            yield replace(bind_measure(name, entry.sql, scan, context, computed), span=entry.sql.span)


def _bind_metarule(matching: nodes.Matching, context: Context) -> tuple[tuple[MetaruleTerm, ...], ...]:
    def bind_term(term: nodes.Term) -> MetaruleTerm:
        match term:
            case nodes.Value():
                return MetaruleTerm(value=bind_constant(term, context))
            case nodes.AttributeTerm(name, value):
                return MetaruleTerm(name, bind_constant(value, context) if value else None)
            case nodes.PredicateTerm(name, arguments):
                values = [argument for argument in arguments if isinstance(argument, nodes.Value)]
                if len(values) > 1:
                    raise Error(f"the predicate `{name.text}` takes one value", values[0].span, "use a variable here")
                return MetaruleTerm(name, bind_constant(values[0], context) if values else None, is_predicate=True)
        return MetaruleTerm()

    return tuple(tuple(map(bind_term, side)) for side in (matching.left, matching.right) if side is not None)


def _check_clauses(statement: nodes.Mine, task: Task) -> None:
    accepted = COMMON_CLAUSES | task.clauses | ({"using"} if task.methods else set())
    for keyword, span in statement.clauses.items():
        if keyword not in accepted:
            raise Error(f"`mine {task.kind}` does not take `{keyword}`", span, f"for example: {task.example}")
    if statement.having and not statement.group_by:
        raise Error("`having` needs `group by`", statement.clauses["having"])
    if statement.group_by and not statement.having and "group by" not in task.clauses:
        raise Error(f"`mine {task.kind}` takes `group by` only with `having`", statement.clauses["group by"])


def _resolve_method(name: nodes.Name | None, task: Task, options: BoundOptions) -> str | None:
    """Return the method that `using` selects, and reject the options that belong only to other methods."""
    if name and name.key not in task.methods:
        raise make_name_error("method", name.text, task.methods, name.span)
    method = name.key if name else next(iter(task.methods), None)
    for option in task.options:
        owners = [owner for owner, accepted in task.methods.items() if option in accepted]
        if option in options and owners and method not in owners:
            hint = "it requires " + " or ".join(f"`using {owner}`" for owner in owners)
            raise Error(f"{method} does not take `{option.name}`", options.spans[option.name], hint)
    return method


def _build_concept_attributes(scan: Scan, context: Context) -> list[Attribute]:
    """Return an attribute for each rule-based hierarchy that is not defined for another attribute."""
    return [
        Attribute(hierarchy.name, build_condition_level(hierarchy.name, hierarchy.spec).sql, ColumnType("VARCHAR"))
        for hierarchy in context.catalog.list_definitions(Hierarchy)
        if isinstance(hierarchy.spec, RuleHierarchy)
        and hierarchy.attribute == hierarchy.name
        and not scan.get_attribute(hierarchy.name)
        and all(map(scan.get_attribute, hierarchy.spec.columns))
    ]


def _bind_generalize_target(
    target: nodes.Sql, scan: Scan, computed: Sequence[Attribute], context: Context
) -> Attribute:
    """Resolve a hierarchy name to its attribute, as in `generalize dimension location to the country level`."""
    by_key = {attribute.key: attribute for attribute in (*scan.attributes, *computed)}
    hierarchy = None if target.text.lower() in by_key else context.catalog.find_definition(Hierarchy, target.text)
    attribute = by_key.get(hierarchy.attribute.lower()) if hierarchy else None
    return attribute or bind_attribute(target, scan, context, computed)


def _bind_attributes(
    statement: nodes.Mine, scan: Scan, concepts: list[Attribute], context: Context
) -> tuple[list[Attribute], frozenset[str]]:
    """Return the attributes of `in relevance to`, and the keys of those that it lists by name."""
    listed: dict[str, Attribute] = {}
    for entry in statement.attributes:
        if entry.sql.text.startswith("*"):
            raise Error("`*` must be the first attribute", entry.sql.span, "write `* except (A), EXPRESSION as B`")
        attribute = bind_attribute(entry.sql, scan, context, concepts, entry.name.text if entry.name else None)
        reject_aggregates(attribute.sql, entry.sql.span, "measures go after `analyze`")
        if attribute.key in listed:
            raise Error(f"`{attribute.name}` is listed twice", entry.sql.span, "rename one with `as`")
        listed[attribute.key] = attribute
    excluded = {find_attribute(scan.attributes, name.text, name.span).key for name in statement.except_names}
    columns = scan.attributes if statement.has_star or not listed else ()
    attributes = {column.key: column for column in columns if column.key not in excluded} | listed
    return list(attributes.values()), frozenset(listed)
