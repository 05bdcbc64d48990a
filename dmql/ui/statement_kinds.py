"""Classifies statements by what the page may do with them."""

from dmql.errors import Script
from dmql.parser import nodes
from dmql.parser.lexer import scan_tokens

QueryStatement = nodes.Mine | nodes.Score | nodes.ComputeCube | nodes.Navigate | nodes.DrillThrough
_SELECT_STARTS = frozenset({"select", "from", "with", "("})
# These can follow `with`.
_WRITE_KEYWORDS = frozenset({"insert", "update", "delete", "merge"})


def is_query(statement: nodes.Statement) -> bool:
    """Return whether `statement` has a plan, and has no side effect besides saving its own named result."""
    if not isinstance(statement, nodes.PlainSql):
        return isinstance(statement, QueryStatement)
    keys = [token.key for token in scan_tokens(Script(statement.span.text))]
    return keys[0] in _SELECT_STARTS and _WRITE_KEYWORDS.isdisjoint(keys)


def get_result_name(statement: nodes.Statement) -> nodes.Name | None:
    return statement.name if isinstance(statement, QueryStatement) else None
