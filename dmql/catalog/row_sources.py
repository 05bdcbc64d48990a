"""Converts a `RowSource` to and from JSON whose SQL needs neither the statement's parameters nor its scratch tables."""

from collections.abc import Sequence

import msgspec
import sqlglot
from sqlglot import exp

from dmql.backend.database import INTERNAL_PREFIX, Database, Parameters
from dmql.common.row_source import FILE_PATH_KEY, RowSource
from dmql.common.sql import Expression, copy_tree, sql, to_identifier, to_literal, to_sql
from dmql.errors import Error


def is_repeatable(source: RowSource) -> bool:
    """Return whether a later statement can read the same rows: they are not random, and not only in a scratch table."""
    return not any(
        isinstance(node, exp.TableSample | exp.Rand)
        or (isinstance(node, exp.Table) and node.name.startswith(INTERNAL_PREFIX) and not _get_file_path(node))
        for node in source.rows.walk()
    )


def serialize_row_source(source: RowSource, database: Database, parameters: Parameters) -> str:
    values = {name.lower(): value for name, value in parameters.items()}

    def format_expression(expression: Expression) -> str:
        root = exp.Paren(this=copy_tree(expression))
        for node in list(root.find_all(exp.Placeholder, exp.Table)):
            if isinstance(node, exp.Placeholder):
                node.replace(_convert_parameter(values[node.name.lower()], database))
            elif path := _get_file_path(node):
                node.set("this", to_identifier(path))
        return to_sql(root.this)

    return msgspec.json.encode(source, enc_hook=format_expression).decode()


def deserialize_row_source(text: str) -> RowSource:
    try:
        return msgspec.json.decode(text, type=RowSource, dec_hook=lambda _, code: sqlglot.parse_one(code, "duckdb"))
    except msgspec.DecodeError, sqlglot.errors.SqlglotError:
        raise Error("the description of this result's source rows is unreadable", hint="mine it again") from None


def fetch_literals(
    values: Sequence[Expression], rows: Expression, database: Database, parameters: Parameters
) -> list[Expression]:
    """Return a typed constant for each of `values` in the first row of the table `rows`."""
    selected = [sql(text, value=value) for value in values for text in ("cast($value as text)", "typeof($value)")]
    row = database.fetch_row(sql("select $selected from $rows", selected=selected, rows=rows), parameters)
    return list(map(_build_literal, row[::2], row[1::2], strict=True))


def _build_literal(text: str | None, type_name: str) -> Expression:
    # An untyped string compares with enums, UUIDs and dates too.
    if text is None or type_name == "VARCHAR" or type_name.startswith("ENUM"):
        return to_literal(text)
    if type_name in ("INTEGER", "BIGINT"):
        return exp.paren(to_literal(int(text))) if text.startswith("-") else to_literal(int(text))
    return exp.Cast(this=to_literal(text), to=exp.DataType.build(type_name, dialect="duckdb", udt=True))


def _convert_parameter(value: object, database: Database) -> Expression:
    placeholder = exp.Placeholder(this="value")
    return fetch_literals([placeholder], exp.Subquery(this=sql("select 1")), database, {"value": value})[0]


def _get_file_path(table: Expression) -> str | None:
    return table.this.meta.get(FILE_PATH_KEY) if isinstance(table.this, exp.Identifier) else None
