"""Turns a row of a result into conditions on its source rows, for keys, SQL conditions and periods."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import sqlglot
from sqlglot import exp

from dmql.binder.expressions import resolve_columns
from dmql.catalog.row_sources import fetch_literals
from dmql.common.row_source import ConditionSelector, KeySelector, PeriodSelector
from dmql.common.sql import Expression, copy_tree, quote_identifier, sql, to_column, to_literal
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Relation

_OPERAND_PREFIX = "dmql_operand_"
_QUOTED_TEXT = r"""'[^']*'|"[^"]*\""""
_MONTH_LABEL = re.compile(r"(?P<year>-?\d+)(?:-Q(?P<quarter>\d)|-(?P<month>\d\d))?")


def convert_to_literals(values: pa.Table, context: Context) -> list[Expression]:
    """Return a constant for each column in the only row of `values`."""
    names = [f"value_{index}" for index in range(values.num_columns)]
    view = context.database.register_temp_view(values.rename_columns(names))
    return fetch_literals(list(map(to_column, names)), view, context.database, {})


def build_key_conditions(selectors: list[KeySelector], row: pa.Table, context: Context) -> list[Expression]:
    if not selectors:
        return []
    literals = convert_to_literals(row.select([selector.column for selector in selectors]), context)
    return [
        sql("$value is null" if isinstance(key, exp.Null) else "$value = $key", value=selector.value, key=key)
        for selector, key in zip(selectors, literals, strict=True)
    ]


def bind_condition_text(selector: ConditionSelector, row: pa.Table, rows: Relation, context: Context) -> Expression:
    if (text := row[selector.column][0].as_py()) is None:
        raise Error(f"this row has no `{selector.column}`, so it stands for no particular rows")
    text, names = _rename_operands(text, selector.operands)
    operands = {alias: selector.operands[name] for alias, name in names.items()}
    try:
        root = exp.Paren(this=sqlglot.parse_one(text, read="duckdb"))
    except sqlglot.errors.SqlglotError:
        raise Error(f"the `{selector.column}` of this row is not a SQL condition") from None
    references = [column for column in root.find_all(exp.Column) if column.name in operands]
    columns = context.describe_query(rows.build_select(*operands.values())) if operands else ()
    doubles = {name for name, column in zip(operands, columns, strict=True) if column.type.name == "DOUBLE"}
    for reference in references:
        predicate = reference.parent
        assert predicate
        if isinstance(predicate, exp.In) and (concept := predicate.args.get("field")):
            # The operand is already the concept's level.
            predicate.replace(exp.EQ(this=reference, expression=to_literal(concept.name)))
        elif (bound := predicate.expression) and bound.is_string:
            bound.set("this", selector.exact_times.get(names[reference.name], {}).get(bound.name, bound.name))
        elif bound and bound.is_number and reference.name in doubles:
            # A DECIMAL literal may convert to a neighbouring double.
            bound.replace(to_literal(float(bound.to_py())))
    condition = exp.Paren(this=resolve_columns(root.this, rows, context))
    for reference in [column for column in condition.find_all(exp.Column) if column.name in operands]:
        reference.replace(exp.Paren(this=copy_tree(operands[reference.name])))
    return copy_tree(condition.this)


def _rename_operands(text: str, operands: Iterable[str]) -> tuple[str, dict[str, str]]:
    """Return `text` with aliases for `operands`, which may be keywords or expressions, and the name of each alias."""
    spellings = {spelling: name for name in operands for spelling in (name, quote_identifier(name)) if spelling in text}
    names = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
    pattern = (
        rf"(?:^|(?<=\band |\bnot )|(?<=\bor )|(?<=\())(?P<name>{names})(?=$| (?:[<>=]|in |is |and |or ))|{_QUOTED_TEXT}"
    )
    renamed: dict[str, str] = {}

    def rename_operand(match: re.Match[str]) -> str:
        if match["name"] is None:
            return match[0]
        renamed[alias := f"{_OPERAND_PREFIX}{len(renamed)}"] = spellings[match["name"]]
        return alias

    return re.sub(pattern, rename_operand, text), renamed


def build_period_condition(selector: PeriodSelector, row: pa.Table, rows: Relation, context: Context) -> Expression:
    label = row[selector.column][0]
    if selector.months:
        if not (match := _MONTH_LABEL.fullmatch(str(label))):
            raise Error(f"the `{selector.column}` of this row is not a month, a quarter or a year")
        first = int(match["year"]) * 12 + 3 * (int(match["quarter"] or 1) - 1) + int(match["month"] or 1) - 1
        bounds = np.datetime64("0000-01") + (first + selector.offset + np.array([0, selector.months]))
    elif label.is_valid and pa.types.is_temporal(label.type):
        origin = np.datetime64(label.cast(pa.timestamp("us")).value, "us").astype("datetime64[s]")
        bounds = origin + (selector.offset + np.array([0, selector.seconds]))
    else:
        raise Error(f"the `{selector.column}` of this row is not a date or a time")
    type_name = "TIMESTAMP" if (bounds != bounds.astype("datetime64[D]")).any() else "DATE"
    type_name = "TIMESTAMPTZ" if selector.is_absolute else type_name
    texts = np.datetime_as_string(bounds, "D" if type_name == "DATE" else "s")
    suffix, time = "+00" if selector.is_absolute else "", selector.time
    start, end = (
        exp.cast(to_literal(f"{text}{suffix}".replace("T", " ")), type_name, dialect="duckdb") for text in texts
    )
    # A server can compare the stored values only if they need no cast.
    if not selector.is_absolute and context.describe_query(rows.build_select(time))[0].type.name != type_name:
        time = exp.cast(time, type_name, dialect="duckdb")
    return sql("$time >= $start and $time < $end", time=time, start=start, end=end)
