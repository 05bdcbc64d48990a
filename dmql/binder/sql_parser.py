"""Parses the user's SQL fragments into sqlglot trees."""

import sqlglot
from sqlglot import exp

from dmql.backend.error_translation import SqlError
from dmql.catalog.results import SavedResult
from dmql.common.sql import Expression, find_aggregate, to_column, to_identifier, to_sql
from dmql.context import Context
from dmql.errors import Error, Script, Span
from dmql.parser.lexer import scan_tokens
from dmql.parser.nodes import Sql
from dmql.parser.parser import diagnose_typo

_WRITE_NODES = (exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.Into, exp.Command)


def format_fragment(fragment: Sql) -> str:
    """Return `fragment` as the user wrote it, on one line."""
    return " ".join(fragment.span.text.split())


def parse_expression(fragment: Sql, context: Context) -> Expression:
    # A single word is a column, even a reserved one such as `order` or `end`.
    if fragment.text.isidentifier() and fragment.text.lower() not in ("true", "false", "null"):
        return to_column(fragment.text)
    select = parse_with_prefix("select 1 where ", fragment, context)
    _reject_extra_clauses(select, "where", fragment)
    expression: Expression = select.args["where"].this.pop()
    return expression


def reject_aggregates(expression: Expression, span: Span, hint: str) -> None:
    """Raise if `expression` contains an aggregate where a value per row is required."""
    if call := find_aggregate(expression):
        raise Error(f"`{to_sql(call).lower()}` is an aggregate, but a value per row is required here", span, hint)


def parse_ordering(fragment: Sql, context: Context) -> list[Expression]:
    select = parse_with_prefix("select 1 order by ", fragment, context)
    _reject_extra_clauses(select, "order", fragment)
    terms: list[Expression] = select.args["order"].pop().expressions
    for term in terms:
        reject_aggregates(term, fragment.span, "order by the result's own columns")
    return terms


def parse_with_prefix(prefix: str, fragment: Sql, context: Context) -> Expression:
    """Parse `prefix` followed by `fragment`. DuckDB validates it first, because sqlglot is too lenient."""
    check_parameters(fragment, context)
    fragment = quote_result_names(prefix, fragment, context)
    try:
        context.database.parse_statement_type(prefix + fragment.text)
    except SqlError as error:
        error_end = (error.with_exact_span(fragment.span, len(prefix)).span or fragment.span).end
        raise diagnose_typo(fragment.span, error_end) or error from None
    try:
        tree = sqlglot.parse_one(prefix + fragment.text, read="duckdb")
    except sqlglot.errors.SqlglotError, RecursionError:
        raise Error("this SQL cannot be used here", fragment.span, "create a view for it, and use the view") from None
    if tree.find(*_WRITE_NODES):
        raise Error("this SQL modifies data, and only a query is allowed here", fragment.span)
    return tree


def quote_result_names(prefix: str, fragment: Sql, context: Context) -> Sql:
    """Quote each result name that is a reserved word, as in `evaluate … as check`, where parsing fails."""
    text = fragment.text
    while True:
        try:
            context.database.parse_statement_type(prefix + text)
        except SqlError as error:
            span = error.with_exact_span(Span(Script(text), 0, len(text)), len(prefix)).span
            # Read the catalog lazily: it is unreadable in a failed transaction, where `rollback` must run.
            if not (span and span.text.isidentifier() and context.catalog.find_definition(SavedResult, span.text)):
                return fragment
            text = text[: span.start] + to_sql(to_identifier(span.text)) + text[span.end :]
        else:
            return fragment if text == fragment.text else Sql(text, fragment.span)


def check_parameters(fragment: Sql, context: Context) -> None:
    if "$" in fragment.text:
        for token in scan_tokens(Script(fragment.span.text)):
            if token.kind == "PARAMETER":
                context.get_parameter(token.text[1:], fragment.span.slice_range(token.start, len(token.text)))


def _reject_extra_clauses(select: Expression, clause: str, fragment: Sql) -> None:
    clauses = {name for name, value in select.args.items() if value}
    if not isinstance(select, exp.Select) or clauses - {"expressions", clause}:
        raise Error("expected a single expression", fragment.span, "`top N` limits a result")
