"""Validates untrusted statements from an application's users.

As a second layer, `Database.enable_sandbox` denies DuckDB and dmql's readers access to files and settings.
"""

import re

from dmql.backend import plan_inspection
from dmql.backend.error_translation import SqlError
from dmql.context import Context
from dmql.errors import Error
from dmql.parser import nodes

_SAFE_STATEMENTS = (
    *(nodes.Mine, nodes.Score, nodes.Prepare, nodes.Show, nodes.Describe, nodes.Drop, nodes.UseHierarchy),
    *(nodes.DefineHierarchy, nodes.DefineCube, nodes.DefineDimension, nodes.ComputeCube, nodes.Navigate),
    *(nodes.DrillThrough, nodes.DefineRelationship, nodes.DropRelationship),
)
_SAFE_TABLE_FUNCTIONS = frozenset("range generate_series unnest repeat json_each json_tree histogram".split())
_UNSAFE_FUNCTIONS = frozenset({"current_setting", "getenv", "nextval", "setval", "setseed", "sleep_ms", "write_log"})
# These patterns also search strings and comments, so they do not depend on tokenization.
_CALL = re.compile(r"""(\w+)["'\s]*(?:\(|/\*|--)""")
_WORD = re.compile(r"\w+")
_ESCAPED_NAME = re.compile(r"""\bu&["']|\b(?:from|join)\s*e'""", re.IGNORECASE)
_WRITE_KEYWORD = re.compile(r"insert|update|delete|merge|truncate|copy", re.IGNORECASE)
EXPLAIN_PREFIX = re.compile(r"explain\s+(?P<analyze>analy[sz]e\s+)?", re.IGNORECASE)
_QUERY = re.compile(r"(select|from|with|pivot|unpivot)\b|\(", re.IGNORECASE)
_HINT = "it runs queries and mining statements on the tables that `show tables` lists"


def check_statement(statement: nodes.Statement, context: Context) -> None:
    while isinstance(statement, nodes.Explain):
        statement = statement.statement
    text = statement.span.text
    if not _is_allowed(statement, context):
        raise Error("the sandbox does not allow this statement", statement.span, _HINT)
    unsafe = (context.database.table_functions - _SAFE_TABLE_FUNCTIONS) | _UNSAFE_FUNCTIONS
    violations = [call.span(1) for call in _CALL.finditer(text) if call[1].lower() in unsafe]
    violations += [word.span() for word in _WORD.finditer(text) if word[0].lower() in context.database.system_views]
    violations += [escape.span() for escape in _ESCAPED_NAME.finditer(text)]
    for start, end in violations:
        span = statement.span.slice_range(start, end - start)
        raise Error(f"the sandbox does not allow `{span.text}`", span, _HINT)


def _is_allowed(statement: nodes.Statement, context: Context) -> bool:
    if isinstance(statement, nodes.UseDatabase):
        return statement.name.key in map(str.lower, context.database.list_databases())
    if not isinstance(statement, nodes.PlainSql):
        return isinstance(statement, _SAFE_STATEMENTS)
    text = statement.sql.text
    text = text[prefix.end() :] if (prefix := EXPLAIN_PREFIX.match(text)) else text
    try:
        kinds = context.database.parse_statement_types(text)
    except SqlError:
        # Invalid SQL reports its own error, unless removing the `explain` prefix may have made it invalid.
        return prefix is None
    # DuckDB expands a pivot into several statements, and `with` can contain a `delete`.
    is_query = kinds == ["SELECT"] or (kinds == ["MULTI"] and _QUERY.match(text) is not None)
    if is_query and _WRITE_KEYWORD.search(text):
        return not plan_inspection.has_write_operator(context.database, text, context.parameters)
    return is_query
