"""Diagnoses predicates that no row can satisfy and suggests what the user probably meant."""

import re
from contextlib import suppress
from itertools import chain

from sqlglot import exp

from dmql.binder.concepts import build_concept_predicate, get_string_constant
from dmql.catalog.hierarchies import GroupHierarchy, Hierarchy, RuleHierarchy, SchemaHierarchy, format_member
from dmql.common.sql import Expression, quote_identifier, to_literal, to_sql
from dmql.context import Context
from dmql.errors import Error, find_closest
from dmql.logical.relations import Attribute, Relation
from dmql.olap.hierarchy_levels import build_in_predicate, find_hierarchies

_PERIOD = re.compile(r"\d{4}(-\d\d|-Q[1-4])?")
_MIN_SIMILARITY = 0.8


def diagnose_concept_predicates(tree: Expression, rows: Relation, context: Context) -> None:
    """Warn about equality with a concept, as in `status = 'graduate'`, and about misspelled concepts."""
    for predicate in tree.find_all(exp.EQ, exp.NEQ, exp.In):
        attribute, texts = _extract_comparison(predicate, list(predicate.iter_expressions()), rows, context)
        if attribute is None or not texts:
            continue
        hierarchies, name = find_hierarchies(attribute, rows, context), quote_identifier(attribute.name)
        if predicate.args.get("field"):
            _warn_if_misspelled(attribute, "in", texts[0], _list_member_names(hierarchies), rows, context)
        elif concept := _find_concept(texts, attribute, hierarchies, rows, context):
            is_negated = isinstance(predicate, exp.NEQ) or isinstance(predicate.parent, exp.Not)
            context.add_warning(
                f"{_quote_literal(concept)} is a higher-level concept, not a value of {name}; "
                f"write `{name} {'not in' if is_negated else 'in'} {_quote_literal(concept)}`"
            )


def diagnose_unmatched_values(condition: Expression, rows: Relation, context: Context) -> None:
    """For an empty result, warn about a string that matches no row but resembles an existing value."""
    for predicate in condition.find_all(exp.EQ, exp.In):
        operands = [side.this if isinstance(side, exp.Cast) else side for side in predicate.iter_expressions()]
        attribute, texts = _extract_comparison(predicate, operands, rows, context)
        if context.warnings or not (attribute and attribute.type.is_text and len(texts) == 1):
            continue
        query = rows.build_query(
            "select value from (select distinct cast($column as text) as value from $rows) where value is not null "
            "order by value = $text desc, jaro_winkler_similarity(lower(value), lower($text)) desc, value limit 1",
            column=attribute.sql,
            text=texts[0],
        )
        # A cluster may reject a transfer of this many values.
        with suppress(Error):
            _warn_if_misspelled(attribute, "=", texts[0], list(chain(*context.fetch_rows(query))), rows, context)


def _extract_comparison(
    predicate: Expression, operands: list[Expression], rows: Relation, context: Context
) -> tuple[Attribute | None, list[str]]:
    """Return the column that `predicate` tests and the strings that it is compared with."""
    columns = [operand for operand in operands if isinstance(operand, exp.Column)]
    attribute = rows.get_attribute(columns[0].name) if columns and not predicate.find_ancestor(exp.Select) else None
    return attribute, [text for operand in operands if (text := get_string_constant(operand, context))]


def _warn_if_misspelled(
    attribute: Attribute, operator: str, text: str, candidates: list[str], rows: Relation, context: Context
) -> None:
    suggestion = None if text in candidates else find_closest(text, candidates, _MIN_SIMILARITY)
    if suggestion and not _has_value(attribute, text, rows, context):
        predicate = f"{quote_identifier(attribute.name)} {operator} {_quote_literal(text)}"
        context.add_warning(f"no row has {predicate}; did you mean {_quote_literal(suggestion)}?")


def _find_concept(
    texts: list[str], attribute: Attribute, hierarchies: list[Hierarchy], rows: Relation, context: Context
) -> str | None:
    """Return the first of `texts` that is a concept but no row's value. Query lookups only for `texts[0]`."""
    if attribute.type.is_date and (period := next(filter(_PERIOD.fullmatch, texts), None)):
        return period
    concepts = _collect_concepts(hierarchies)
    for text in texts:
        if text in concepts and not _has_value(attribute, text, rows, context):
            return text
    has_lookup = any(isinstance(hierarchy.spec, SchemaHierarchy) for hierarchy in hierarchies)
    if has_lookup and not _has_value(attribute, texts[0], rows, context):
        # The statement does not need the lookup table, which may no longer exist.
        with suppress(Error):
            is_descendant = build_concept_predicate(attribute.sql, to_literal(texts[0]), rows, context)
            return texts[0] if _has_matching_row(is_descendant, rows, context) else None
    return None


def _collect_concepts(hierarchies: list[Hierarchy]) -> set[str]:
    """Return the concepts that the definitions of `hierarchies` list."""
    concepts: set[str] = set()
    for spec in (hierarchy.spec for hierarchy in hierarchies):
        if isinstance(spec, RuleHierarchy):
            concepts.update(label for label, _ in spec.cases)
        elif isinstance(spec, GroupHierarchy):
            concepts.update(bounds.parent for bounds in spec.ranges)
            concepts.update(parent for pairs in spec.levels for _, parent in pairs)
    return concepts


def _list_member_names(hierarchies: list[Hierarchy]) -> list[str]:
    specs = [hierarchy.spec for hierarchy in hierarchies if isinstance(hierarchy.spec, GroupHierarchy)]
    values = {format_member(value) for spec in specs for value, _ in spec.levels[0]}
    return sorted(values | _collect_concepts(hierarchies))


def _has_value(attribute: Attribute, text: str, rows: Relation, context: Context) -> bool:
    return _has_matching_row(build_in_predicate(attribute, [text]), rows, context)


def _has_matching_row(condition: Expression, rows: Relation, context: Context) -> bool:
    query = rows.build_query("select 1 from $rows where $condition limit 1", condition=condition)
    return bool(context.fetch_rows(query))


def _quote_literal(text: str) -> str:
    return to_sql(to_literal(text))
