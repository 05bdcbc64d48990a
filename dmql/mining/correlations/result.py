"""Builds the rows of `mine correlations`, and their charts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import to_arrow, to_numpy, to_string_array
from dmql.common.result_table import ResultTable
from dmql.rendering.charts import builders, columns
from dmql.rendering.charts.spec import Chart, ChartRegistry, Heatmap, Series

_MAX_HEATMAP_ATTRIBUTES = 12
_TIE_DECIMALS = 10


class PairValues(NamedTuple):
    """The values of one measure. `first` and `second` are indices of attribute names."""

    measure: str
    first: Int64s
    second: Int64s
    values: Floats

    @classmethod
    def from_matrix(cls, measure: str, matrix: Floats, rows: Int64s, columns: Int64s, is_square: bool) -> PairValues:
        """Take the defined values of `matrix`; if its `rows` are the first `columns`, those above the diagonal."""
        is_defined = ~np.isnan(matrix)
        row_indices, column_indices = np.nonzero(np.triu(is_defined, 1) if is_square else is_defined)
        first, second = rows[row_indices], columns[column_indices]
        return cls(measure, np.minimum(first, second), np.maximum(first, second), matrix[row_indices, column_indices])


def build_correlation_table(parts: Sequence[PairValues], names: Sequence[str], limit: int | None = None) -> ResultTable:
    """Return the `limit` strongest pairs. Values that differ only by rounding error keep the order of `names`."""
    first, second, values = map(np.concatenate, zip(*(part[1:] for part in parts), strict=True))
    measures = np.repeat(np.arange(len(parts)), [len(part.values) for part in parts])
    order = np.lexsort((first * len(names) + second, -np.abs(values).round(_TIE_DECIMALS)))[:limit]
    labels = to_string_array(names)
    arrays = {
        "attribute_1": labels.take(to_arrow(first[order])),
        "attribute_2": labels.take(to_arrow(second[order])),
        "measure": to_string_array([part.measure for part in parts]).take(to_arrow(measures[order])),
        "value": to_arrow(values[order]),
    }
    return ResultTable(pa.Table.from_arrays(list(arrays.values()), list(arrays)), formats={"value": ".3f"})


def plot_correlation_matrix(table: ResultTable) -> Chart:
    """Plot the symmetric matrix of the attributes of the first pairs."""
    ends = [columns.get_column(table, name) for name in ("attribute_1", "attribute_2")]
    encoded = pa.chunked_array([*ends[0].chunks, *ends[1].chunks]).combine_chunks().dictionary_encode("encode")
    codes, values = to_numpy(encoded.indices).reshape(2, -1), columns.read_numbers(table, "value")
    selected = np.argsort(np.unique(codes.T, return_index=True)[1])[:_MAX_HEATMAP_ATTRIBUTES]
    positions = np.full(len(encoded.dictionary), len(selected))
    positions[selected] = np.arange(len(selected))
    first, second = positions[codes]
    matrix = np.full((len(selected) + 1, len(selected) + 1), np.nan)  # The last row and column take the omitted pairs.
    matrix[first, second] = matrix[second, first] = values
    labels, rows = [str(encoded.dictionary[index]) for index in selected], matrix[:-1, :-1].tolist()
    truncation = columns.format_truncation(len(labels), len(positions), "attribute", "most correlated")
    return Heatmap(
        title="Correlations",
        caption=columns.join_caption(truncation, "color shows the absolute value"),
        y_title="",
        x_title="",
        labels=tuple(labels),
        rows=tuple(Series(label, tuple(map(abs, row))) for label, row in zip(labels, rows, strict=True)),
        cell_labels=tuple(tuple("" if np.isnan(value) else f"{value:z.2f}" for value in row) for row in rows),
    )


def _plot_pairs(table: ResultTable) -> Chart:
    return builders.build_bar_chart(table, ["attribute_1", "attribute_2"], "value", title="Correlations", noun="pair")


def _plot_default(table: ResultTable) -> Chart:
    """Plot bars if every pair has the same first attribute, as with `analyze`."""
    has_one_target = len(columns.get_column(table, "attribute_1").unique()) == 1
    return _plot_pairs(table) if has_one_target else plot_correlation_matrix(table)


CORRELATION_CHARTS = ChartRegistry({"heatmap": plot_correlation_matrix, "bar chart": _plot_pairs}, _plot_default)
