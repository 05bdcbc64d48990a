"""Translates the scoring query of a model to another SQL dialect."""

import sys

import sqlglot
from sqlglot import exp

from dmql.backend.columns import TERM_LIST
from dmql.common.sql import Expression, quote_spark_string, sql
from dmql.errors import Error
from dmql.logical.relations import Attribute
from dmql.preprocessing.feature_matrix import build_feature_sql

DIALECTS = ("duckdb", "postgres", "mysql", "sqlite", "spark")

# Computes days since 1970 in any session timezone; sqlglot has no equivalent translation.
_EPOCH_DAYS_SQL = {
    "duckdb": "case when isfinite({0}) then epoch({0}) / 86400e0 end",
    "postgres": "case when isfinite({0}) then cast(extract(epoch from {0}) as double precision) / 86400 end",
    "mysql": "timestampdiff(microsecond, '1970-01-01', {0}) / 1e6 / 86400e0",
    "sqlite": "(cast(strftime('%s', {0}) as integer) + cast(substr(strftime('%f', {0}), 3) as real)) / 86400e0",
    "spark": "cast(cast({0} as timestamp_ntz) - cast('1970-01-01' as timestamp_ntz) as decimal(24, 6)) / 86400e0",
}


def build_value_sql(attribute: Attribute) -> Expression:
    """Return `attribute` as a model input: a double, with dates as days since 1970, or text."""
    value = build_feature_sql(attribute)
    return sql("cast($value as varchar)", value=value) if attribute.type.is_boolean else value


def build_portable_value(attribute: Attribute, dialect: str) -> Expression:
    """Return `build_value_sql(attribute)` for `dialect`. A boolean becomes the text `true` or `false`."""
    if attribute.type.is_number or attribute.type == TERM_LIST:
        return build_feature_sql(attribute)
    if attribute.type.is_date:
        return exp.Var(this=_EPOCH_DAYS_SQL[dialect].format(to_dialect(attribute.sql, dialect, pretty=False)))
    if attribute.type.is_boolean:
        return sql("case when $value then 'true' when not $value then 'false' end", value=attribute.sql)
    text = exp.cast(attribute.sql, "text")
    # The default MySQL collation ignores case, accents and trailing spaces.
    return exp.cast(text, "binary") if dialect == "mysql" else text


def to_dialect(query: Expression, dialect: str, *, pretty: bool = True) -> str:
    query = query.copy()
    if dialect != "duckdb":
        for call in reversed(list(query.find_all(exp.Anonymous))):
            if call.name.lower() == "isfinite":
                # NaN sorts above every number in the databases that support it.
                max_float = exp.Literal(this=repr(sys.float_info.max), is_string=False)
                call.replace(exp.LTE(this=exp.Abs(this=call.expressions[0]), expression=max_float))
    if dialect == "spark":
        for literal in [node for node in query.find_all(exp.Literal) if node.is_string]:
            if (quoted := quote_spark_string(literal.name)) != f"'{literal.name}'":
                literal.replace(exp.Var(this=quoted))
    try:
        return query.sql(dialect, copy=False, pretty=pretty, unsupported_level=sqlglot.ErrorLevel.RAISE)
    except sqlglot.errors.UnsupportedError as error:
        hint = "compute its attributes in the source, and mine it again"
        raise Error(f"the model cannot be translated to {dialect}: {error}", hint=hint) from None
