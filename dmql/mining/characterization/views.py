"""Displays a generalized relation as quantitative rules or as a crosstab."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_arrow, to_numpy, to_string_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.sql import quote_identifier, to_literal, to_sql
from dmql.olap.crosstab import TOTAL, TOTAL_KEYS, CrosstabLayout, append_totals, build_label_columns, format_label
from dmql.rendering.arrow_to_python import to_display_values, to_python_rows
from dmql.rendering.presentation import TextView

_WEIGHT_ABBREVIATIONS = {"t_weight": "t", "d_weight": "d"}


def build_rules_view(table: ResultTable) -> TextView:
    """A class implies one of its rows (characteristic rule), or each row implies its class (discriminant rules)."""
    operators, prefix, lines = table.metadata["operators"], table.metadata.get("class_prefix"), []
    for index, row in enumerate(to_python_rows(table.data)):
        rule = " and ".join(_format_term(name, operator, row[name]) for name, operator in operators.items()) or "true"
        if prefix:
            rule += f" => {prefix} {_format_literal(row.pop('class'), prefix)}"
        else:
            rule = f"  or {rule}" if index else f"     {rule}"
        lines.append(f"{rule}  {_format_measures(row, operators)}")
    if not lines:
        return TextView(("(no rules)",))
    return TextView(tuple(lines) if prefix else (f"{table.metadata['class_name']} =>", *lines))


def _format_term(name: str, operator: str, member: object) -> str:
    if member is None:
        return f"{quote_identifier(name)} is null"
    return f"{quote_identifier(name)} {operator} {_format_literal(member, operator)}"


def _format_literal(member: object, operator: str) -> str:
    """Format `member` as a literal. A concept is always quoted, even if it is a year."""
    if operator.endswith("=") and isinstance(member, int | float | Decimal):
        return str(member).lower()
    return to_sql(to_literal(str(member)))


def _format_measures(row: Mapping[str, Any], operators: Mapping[str, str]) -> str:
    weights = (name for name in _WEIGHT_ABBREVIATIONS if name in row and name not in operators)
    parts = [f"{_WEIGHT_ABBREVIATIONS[name]}: {row[name]:.1%}" for name in weights]
    for name, value in row.items():
        if name not in (*operators, *_WEIGHT_ABBREVIATIONS, "count", "lift"):
            text = f"{round(value, 4):,}" if isinstance(value, float) else "NULL" if value is None else value
            parts.append(f"{name}: {text}")
    return f"[{', '.join(parts)}]"


def build_crosstab_view(table: ResultTable) -> ResultTable:
    """A crosstab row is displayed in full if any of its cells is in `table`. The others are summed in one row."""
    metadata = table.metadata
    relation, labels, pivot = metadata["relation"], metadata["labels"], metadata["pivot"]
    layout = CrosstabLayout(*map(to_numpy, metadata["codes"].columns))
    height, width = len(layout.row_starts), len(layout.column_starts)
    members = relation.select(labels).take(to_arrow(layout.row_starts))
    displayed = set(_extract_keys(table.data.select(labels)))
    visible = np.flatnonzero([key in displayed for key in _extract_keys(members)])
    footers = ["(not shown)", TOTAL] if labels and len(visible) < height else [TOTAL]

    counts = np.zeros((height, width + 1), np.int64)
    counts[layout.rows, layout.columns] = to_numpy(relation["count"])
    counts[:, -1] = counts.sum(axis=1)
    totals, counts = counts.sum(axis=0), counts[visible]
    counts = np.vstack([counts, *[totals - counts.sum(axis=0), totals][-len(footers) :]])
    # Measures are NULL in the row of hidden members, since not all of them can be merged.
    indices = pa.array([*visible.tolist(), *[None, height][-len(footers) :]], pa.int64())
    measures = {name: _pivot_measure(name, layout, metadata) for name in metadata["measures"]}

    texts = build_label_columns([column.take(to_arrow(visible)) for column in members.columns], footers)
    columns = [(*pair, "") for pair in zip(labels or [""], texts or [to_string_array(footers)], strict=True)]
    titles = map(format_label, to_display_values(relation[pivot].take(to_arrow(layout.column_starts)))) if pivot else ()
    for index, title in [*enumerate(titles), (width, TOTAL if pivot else "")]:
        cells, has_weights = counts[:, index], metadata["has_weights"] and index < width
        columns.append((title or "count", to_arrow(cells.copy()), ","))
        if has_weights or not pivot:
            columns.append((f"{title} t_weight", to_arrow(cells / max(cells[-1], 1)), PERCENT_FORMAT))
        if has_weights:
            columns.append((f"{title} d_weight", to_arrow(cells / counts[:, -1]), PERCENT_FORMAT))
        columns += [(f"{title} {name}", values[index].take(indices), "") for name, values in measures.items()]
    data = pa.table([cells for _, cells, _ in columns], [name.strip() for name, _, _ in columns])
    return ResultTable(data, table.notes, formats={name.strip(): spec for name, _, spec in columns if spec})


def _pivot_measure(name: str, layout: CrosstabLayout, metadata: Mapping[str, Any]) -> list[pa.ChunkedArray]:
    values = metadata["relation"][name]
    if len(values) and TOTAL_KEYS[0] in metadata:
        totals = [metadata[key] for key in TOTAL_KEYS]
    else:
        sizes = (len(layout.row_starts), len(layout.column_starts), 1)
        totals = [pa.table({name: pa.nulls(size, values.type)}) for size in sizes]
    return append_totals(layout.pivot_values(values), name, totals)


def _extract_keys(rows: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*map(to_display_values, rows.columns), strict=True))
