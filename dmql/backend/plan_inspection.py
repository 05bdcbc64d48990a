"""Inspects DuckDB's query plans without executing the queries."""

import re

from sqlglot import exp

from dmql.backend.database import SCRATCH_PREFIX, Database, Parameters
from dmql.common.sql import Expression, to_sql

_TABLE_FUNCTION = re.compile(r'"Function": "(\w+)')
_LOCAL_FUNCTIONS = frozenset({"PYTHON_ARROW_SCAN", "RANGE", "GENERATE_SERIES"})
_OPERATOR_NAME = re.compile(r'"name": "([A-Z_]+)')
_WRITE_OPERATORS = ("INSERT", "UPDATE", "DELETE", "MERGE_INTO", "COPY")
_ORDER_PRESERVING_OPERATORS = frozenset(
    "SEQ_SCAN TABLE_SCAN PYTHON_ARROW_SCAN READ_PARQUET READ_CSV RANGE GENERATE_SERIES COLUMN_DATA_SCAN "
    "DUMMY_SCAN EMPTY_RESULT EXPRESSION_SCAN PROJECTION FILTER LIMIT STREAMING_LIMIT STREAMING_WINDOW UNION".split()
)


def is_order_preserving(database: Database, query: Expression, parameters: Parameters) -> bool:
    """Return whether `query` yields rows in storage order. A join or a grouping makes it nondeterministic."""
    return not database.is_remote(query) and _find_last_reordering(database, query, parameters) is None


def has_defined_order(database: Database, query: Expression, parameters: Parameters) -> bool:
    """Return whether `query` yields rows in storage order or in an explicitly requested order."""
    if database.is_remote(query):
        return any(select.args.get("order") for select in query.find_all(exp.Select))
    return _find_last_reordering(database, query, parameters) in (None, "ORDER_BY", "TOP_N")


def compute_fingerprint(database: Database, query: Expression, parameters: Parameters) -> str | None:
    """Return a key that is stable while the result of `query` is, within one `Database.revision`.

    The key is the plan, in which `now()` and the like are constants. It is None if `query` reads external data.
    """
    if database.is_remote(query):
        return None
    plan = _explain_query(database, text := to_sql(query), parameters)
    is_local = _LOCAL_FUNCTIONS.issuperset(_TABLE_FUNCTION.findall(plan)) and SCRATCH_PREFIX not in text
    return plan if is_local else None


def has_write_operator(database: Database, query: str, parameters: Parameters) -> bool:
    operators = _OPERATOR_NAME.findall(_explain_query(database, query, parameters))
    return any(operator in name for name in operators for operator in _WRITE_OPERATORS)


def _find_last_reordering(database: Database, query: Expression, parameters: Parameters) -> str | None:
    operators = _OPERATOR_NAME.findall(_explain_query(database, to_sql(query), parameters))
    return next((name for name in operators if name not in _ORDER_PRESERVING_OPERATORS), None)


def _explain_query(database: Database, query: str, parameters: Parameters) -> str:
    return str(database.fetch_row(f"explain (format json) {query}", parameters)[-1])
