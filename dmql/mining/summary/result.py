"""Builds the result of `mine statistics`, and its view as several narrow tables."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.backend.columns import ColumnType
from dmql.common.array_types import Int64s
from dmql.common.arrays import to_arrow, to_floats, to_numpy, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.sql import sql
from dmql.common.text import format_count
from dmql.context import Context
from dmql.logical.relations import Attribute
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.summary.histograms import BIN_COLUMNS, HISTOGRAMS, build_histogram_table
from dmql.mining.summary.measures import NUMERIC_STATISTICS, GroupStatistics
from dmql.mining.summary.spec import MineStatistics
from dmql.rendering.presentation import PanelView

_COLUMNS = "attribute count missing distinct mean median modes midrange min q1 q3 max iqr variance stddev outliers"
_DATE_COLUMNS = {"min": "earliest", "median": "middle", "max": "latest"}
_ALL_COLUMNS = (*_COLUMNS.split(), "mode_count", *_DATE_COLUMNS.values())
_SIGNIFICANT_DIGITS = 5
_MAX_MODES = 3

_PANELS: tuple[tuple[Callable[[ColumnType], bool], tuple[str, ...]], ...] = (
    (lambda _: True, ("count", "missing", "distinct", "modes")),
    (lambda dtype: dtype.is_number, ("mean", "stddev", "variance", "midrange", "iqr", "outliers")),
    (lambda dtype: dtype.is_number, ("min", "q1", "median", "q3", "max")),
    (lambda dtype: dtype.is_date, ("earliest", "middle", "latest", "iqr", "stddev", "outliers")),
    (lambda dtype: dtype.is_boolean, ("mean",)),
)
_DERIVED_STATISTICS = frozenset({"mean", "stddev", "variance", "midrange", "iqr"})
_FORMATS = dict.fromkeys(("count", "missing", "distinct", "outliers"), ",")
_FORMATS |= dict.fromkeys((*_DERIVED_STATISTICS, "min", "q1", "median", "q3", "max"), ".15g")


def build_result(
    node: MineStatistics, groups: pa.Table, statistics: Mapping[Attribute, GroupStatistics], context: Context
) -> ResultTable:
    """`groups` has a column for each of `node.group_by`, then `row_count`."""
    attributes, row_counts, mode_type = node.attributes, to_numpy(groups["row_count"]), _choose_mode_type(statistics)
    dates = [attribute.name for attribute in attributes if attribute.type.is_date]
    nulls = {name: pa.nulls(len(groups), "int64" if name == "outliers" else "double") for name in NUMERIC_STATISTICS}
    nulls |= dict.fromkeys(_DATE_COLUMNS.values() if dates else (), pa.nulls(len(groups), pa.string()))
    blocks = [nulls | _build_columns(statistics[attribute], row_counts, mode_type, context) for attribute in attributes]
    # The blocks are in attribute-major order, and the result is in group-major order.
    order = to_arrow(np.arange(len(blocks) * len(groups)).reshape(len(blocks), -1).T.ravel())
    columns = {name: pa.concat_arrays([block[name] for block in blocks]).take(order) for name in blocks[0]}
    columns["attribute"] = to_string_array([attribute.name for attribute in attributes] * len(groups))
    measures = [name for name in _ALL_COLUMNS if name in columns]
    key_names = resolve_result_names([key.name for key in node.group_by], [*measures, *BIN_COLUMNS], context)
    group_ids = to_arrow(np.repeat(np.arange(len(groups)), len(blocks)))
    keys = [column.take(group_ids) for column in groups.columns[:-1]]
    rows = pa.Table.from_arrays([*keys, *(columns[name] for name in measures)], [*key_names, *measures])
    in_groups = f" in {format_count(len(groups), 'group')}" if keys else ""
    context.notes.insert(0, f"{format_count(int(row_counts.sum()), 'row')} read{in_groups}")
    if dates:
        context.add_note(f"iqr and stddev are in days for {', '.join(dates)}")
    metadata = {"keys": key_names, "types": {attribute.name: attribute.type.name for attribute in attributes}}
    side_tables = {}
    if binned := [attribute for attribute in attributes if statistics[attribute].histograms]:
        group_keys = groups.select(range(len(keys))).rename_columns(key_names)
        histograms = {attribute.name: statistics[attribute].histograms for attribute in binned}
        side_tables[HISTOGRAMS] = build_histogram_table(histograms, group_keys)
    return ResultTable(rows, side_tables=side_tables, view_names=("summary",), metadata=metadata, display="summary")


def _choose_mode_type(statistics: Mapping[Attribute, GroupStatistics]) -> pa.DataType:
    if not all(attribute.type.is_number for attribute in statistics):
        return pa.string()
    is_integer = all(pa.types.is_signed_integer(measures.modes.values.type) for measures in statistics.values())
    return pa.int64() if is_integer else pa.float64()


def _build_columns(
    statistics: GroupStatistics, row_counts: Int64s, mode_type: pa.DataType, context: Context
) -> dict[str, pa.Array]:
    """Return the result columns that apply to one attribute."""
    modes, offsets = statistics.modes.flatten(), to_numpy(statistics.modes.offsets)
    if modes.type != mode_type:
        # Cast through text, since a direct cast does not round a decimal to the nearest float.
        modes = _cast_to_text(modes, context).cast(mode_type)
    return {
        "count": to_arrow(statistics.counts),
        "missing": to_arrow(row_counts - statistics.counts),
        "distinct": to_arrow(statistics.distinct),
        "modes": pa.ListArray.from_arrays(to_arrow((offsets - offsets[0]).astype(np.int32)), modes),
        "mode_count": statistics.mode_counts,
        **{_DATE_COLUMNS[name]: _cast_to_text(dates, context) for name, dates in statistics.dates.items()},
        **statistics.numeric,
    }


def _cast_to_text(values: pa.Array, context: Context) -> pa.Array:
    """Cast `values` to text. DuckDB casts timestamps, since Arrow always writes six decimals."""
    if pa.types.is_timestamp(values.type):
        rows = context.database.register_temp_view(pa.Table.from_arrays([values], ["value"]))
        values = context.fetch_table(sql("select cast(value as text) from $rows", rows=rows)).column(0).combine_chunks()
    return values.cast(pa.string())


def build_panels(table: ResultTable) -> PanelView | ResultTable:
    """Return narrow tables, each with only the attributes that its measures apply to."""
    attributes, panels = table.data["attribute"].to_pylist(), []
    for applies, measures in _PANELS:
        selected = {name for name, dtype in table.metadata["types"].items() if applies(ColumnType(dtype))}
        if indices := [index for index, name in enumerate(attributes) if name in selected]:
            rows, keys = table.data.take(to_arrow(np.array(indices))), [*table.metadata["keys"], "attribute"]
            columns = [*(rows[name] for name in keys), *(_format_column(name, rows) for name in measures)]
            panels.append(ResultTable(pa.Table.from_arrays(columns, [*keys, *measures]), formats=_FORMATS))
    return PanelView(tuple(panels)) if panels else table


def _format_column(name: str, rows: pa.Table) -> pa.Array:
    if name == "modes":
        return _format_modes(rows)
    if not pa.types.is_floating(rows[name].type):
        return rows[name]
    # Attributes differ in scale, so round each number separately. Data values keep at least two decimals.
    min_decimals = 0 if name in _DERIVED_STATISTICS else 2
    numbers = np.array([_round_significant(number, min_decimals) for number in to_floats(rows[name]).tolist()])
    return to_arrow(numbers, ~np.isnan(numbers))


def _round_significant(number: float, min_decimals: int) -> float:
    if not number or not math.isfinite(number):
        return number
    return round(number, max(min_decimals, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(number)))))


def _format_modes(rows: pa.Table) -> pa.Array:
    """Format each row's modes as `52, 70 (2 times)`."""
    prefixes = pc.list_slice(rows["modes"], 0, _MAX_MODES).cast(pa.list_(pa.string())).to_pylist()
    lengths, counts = pc.list_value_length(rows["modes"]).to_pylist(), rows["mode_count"].to_pylist()
    cells = []
    for modes, length, count in zip(prefixes, lengths, counts, strict=True):
        text = ", ".join(f'"{mode}"' if ", " in mode or not mode.strip() else mode for mode in modes)
        more = f" and {length - len(modes):,} more" if length > len(modes) else ""
        cells.append(f"{text}{more} ({count:,} times)" if length else "")
    return to_string_array(cells)
