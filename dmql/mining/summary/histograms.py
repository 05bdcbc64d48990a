"""Counts the histograms of numeric attributes from their value counts, as a side table, and plots them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import ResultTable
from dmql.mining.summary.measures import ValueFrequencies
from dmql.rendering.charts import builders, columns
from dmql.rendering.charts.spec import Chart, ChartNotApplicableError, Histogram, Scale

HISTOGRAMS = "histograms"
BIN_COLUMNS = ("bin_edges", "bin_counts")
_MAX_MAGNITUDE = 1e300

type GroupHistograms = dict[str, pa.Array]
"""For each of `BIN_COLUMNS`, a list for each group."""


def compute_group_histograms(frequencies: ValueFrequencies) -> GroupHistograms:
    """A group has empty lists if it has no values, or if its edges could overflow."""
    edges, counts = [], []
    for group in map(frequencies.get_group, range(len(frequencies.offsets) - 1)):
        numbers = group.numbers
        if numbers is None or not len(numbers) or max(-numbers[0], numbers[-1]) > _MAX_MAGNITUDE:
            edges.append(np.empty(0))
            counts.append(np.empty(0, np.int64))
            continue
        is_integer = all((part == np.floor(part)).all() for part in (numbers[:100], numbers))
        minimum, maximum, row_count = float(numbers[0]), float(numbers[-1]), int(group.counts.sum())
        edges.append(builders.choose_histogram_edges(minimum, maximum, row_count, is_integer=is_integer))
        bounds = [0, *np.searchsorted(numbers, edges[-1][1:-1]), len(numbers)]
        counts.append(np.diff(np.append(0, np.cumsum(group.counts))[bounds]))
    return dict(zip(BIN_COLUMNS, (_to_lists(edges, np.float64), _to_lists(counts, np.int64)), strict=True))


def _to_lists(arrays: Sequence[NDArray[Any]], dtype: DTypeLike) -> pa.Array:
    offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int32)
    return pa.ListArray.from_arrays(to_arrow(offsets), to_arrow(np.concatenate([np.empty(0, dtype), *arrays])))


def build_histogram_table(histograms: Mapping[str, GroupHistograms], keys: pa.Table | None = None) -> ResultTable:
    """Return a row for each attribute, by name in `histograms`, and each group, by row in `keys`."""
    lists = {name: pa.concat_arrays([bins[name] for bins in histograms.values()]) for name in BIN_COLUMNS}
    group_count = len(lists["bin_edges"]) // len(histograms)
    group_ids = to_arrow(np.tile(np.arange(group_count), len(histograms)))
    arrays = {name: keys[name].take(group_ids) for name in keys.column_names} if keys is not None else {}
    arrays |= {"attribute": to_string_array([name for name in histograms for _ in range(group_count)]), **lists}
    return ResultTable(pa.Table.from_arrays(list(arrays.values()), list(arrays)))


def plot_histograms(table: ResultTable, labels: Sequence[str]) -> Chart:
    """Plot the rows of the side table `table` that have `labels`, as `format_labels` gives them, in that order."""
    keys = [*columns.list_columns_before(table, "attribute"), "attribute"]
    has_bins = columns.get_column(table, "bin_counts").combine_chunks().value_lengths().to_pylist()
    indices = {label: index for index, label in enumerate(columns.format_labels(table, keys)) if has_bins[index]}
    selected = [label for label in labels if label in indices]
    charts = []
    for label in selected[: builders.MAX_FACETS]:
        name, edges, counts = (table.data[column][indices[label]].as_py() for column in ("attribute", *BIN_COLUMNS))
        caption = builders.HISTOGRAM_CAPTION
        charts.append(
            Histogram(title=label, caption=caption, edges=tuple(edges), counts=tuple(counts), scale=Scale(name))
        )
    if not charts:
        raise ChartNotApplicableError("no attribute is numeric")
    return builders.build_facets("The distribution of each attribute", charts, len(selected), "histogram")
