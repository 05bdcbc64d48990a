"""Applies concept predicates to the text of a plain SQL statement, and leaves the rest of it as typed."""

import re

from sqlglot import exp

from dmql.backend.statement_analysis import try_parse_statement
from dmql.binder.concepts import bind_in_predicate
from dmql.common.sql import Expression, to_identifier, to_sql
from dmql.context import Context
from dmql.parser.in_predicates import InPredicate, iter_in_predicates

_MARKER = "dmql_predicate"
# sqlglot does not parse the statement that follows one of these.
_WRAPPER = re.compile(r"\s*(explain\s+(analy[sz]e\s+)?|prepare\s+\S+\s+as\s+)?", re.IGNORECASE)


def rewrite_sql_concepts(text: str, context: Context) -> str:
    """Return `text` with each `A in B` replaced by a concept predicate, unless `B` is a list or a map."""
    offset = 0
    while predicates := [found for found in iter_in_predicates(text) if found.keyword_start >= offset]:
        predicate = predicates[0]
        operand, field = _parse_operand(predicate.left), _parse_operand(predicate.right)
        marker = _locate_predicate(text, predicate)
        is_pivot_column = marker is not None and isinstance(marker.find_ancestor(exp.Pivot, exp.Select), exp.Pivot)
        if is_pivot_column or (bound := bind_in_predicate(operand, field, marker, None, context)) is None:
            offset = predicate.keyword_start + 1
            continue
        replacement = f" (not ({to_sql(bound)}))" if predicate.is_negated else f" ({to_sql(bound)})"
        if marker and isinstance(marker.parent, exp.Select) and marker.arg_key == "expressions":
            replacement += f" as {to_sql(to_identifier(text[predicate.start : predicate.end]))}"
        # An operand may contain further predicates.
        text, offset = text[: predicate.start] + replacement + text[predicate.end :], predicate.start
    return text


def _parse_operand(text: str) -> Expression:
    """Parse a column or a constant. Any other operand stays verbatim, since sqlglot may not reproduce it."""
    select = try_parse_statement(f"select {text}")
    operand: Expression | None = select.expressions[0] if select and select.expressions else None
    if isinstance(operand, exp.Column | exp.Literal | exp.Placeholder):
        return operand
    return exp.Paren(this=exp.Var(this=text))


def _locate_predicate(text: str, predicate: InPredicate) -> Expression | None:
    """Return a node that stands for `predicate` in the statement's tree, or None if sqlglot cannot parse that."""
    marked = f"{text[: predicate.start]} {_MARKER} {text[predicate.end :]}"
    tree = try_parse_statement(_WRAPPER.sub("", marked, count=1))
    return next((node for node in tree.find_all(exp.Column) if node.name == _MARKER), None) if tree else None
