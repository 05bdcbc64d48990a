"""Converts result columns to the labels, numbers and groups of a chart."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dmql.common.array_types import Floats, Int64s
from dmql.common.arrays import encode_column, to_arrow, to_floats, to_numpy, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.rendering.charts.spec import ChartNotApplicableError, MarkKeys, Scale
from dmql.rendering.string_arrays import is_numeric_type, to_strings
from dmql.rendering.value_formatting import format_columns

_PERIOD = re.compile(r"([0-9]{4})(?:-Q([1-4])|-(0[1-9]|1[0-2])|-W([0-9]{2}))?")
_PERIODS_PER_YEAR = (4, 12, 53)
_MAX_LISTED_NAMES = 4
_MAX_MAGNITUDE = 1e150
"""Sums and squares of larger numbers overflow."""


def get_column(table: ResultTable, name: str) -> pa.ChunkedArray:
    if table.data.column_names.count(name) != 1:
        raise ChartNotApplicableError(f"there is no column `{name}`")
    values = table.data[name]
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values


def get_side_table(table: ResultTable, name: str) -> ResultTable:
    if name not in table.side_tables or not table.side_tables[name].data.num_rows:
        raise ChartNotApplicableError(f"there is no side table `.{name}` with rows")
    return table.side_tables[name]


def list_columns_before(table: ResultTable, name: str) -> list[str]:
    get_column(table, name)
    names: list[str] = table.data.column_names
    return names[: names.index(name)]


def read_numbers(table: ResultTable, name: str) -> Floats:
    """Return the column `name` as floats. Infinity cannot be plotted, so it becomes NaN."""
    values = get_column(table, name)
    if not is_numeric_type(values.type):
        raise ChartNotApplicableError(f"`{name}` is not numeric")
    floats = to_floats(values)
    floats[np.isinf(floats)] = np.nan
    if (np.abs(floats) > _MAX_MAGNITUDE).any():
        raise ChartNotApplicableError(f"`{name}` has values beyond {_MAX_MAGNITUDE:g}")
    return floats


def build_scale(table: ResultTable, name: str) -> Scale:
    return Scale(name, table.formats.get(name))


def take_rows(table: ResultTable, indices: Int64s) -> ResultTable:
    rows = table.data.take(to_arrow(indices.astype(np.int64)))
    return ResultTable(rows, formats=table.formats, implication=table.implication)


def take_keys(table: ResultTable, keys: Sequence[str], indices: Int64s) -> MarkKeys:
    return table.data.select(list(dict.fromkeys(keys))).take(to_arrow(indices.astype(np.int64))) if keys else None


def take_row_keys(table: ResultTable, keys: Sequence[str], indices: Int64s) -> pa.Table:
    """Like `take_keys`, followed by the other columns, which tell a facet's rows from those of other facets."""
    name_counts = Counter(table.data.column_names)
    names = dict.fromkeys([*keys, *(name for name, count in name_counts.items() if count == 1)])
    return take_rows(table, indices).data.select(list(names))


def format_column(table: ResultTable, name: str) -> list[str]:
    """Return the values of the column `name` as the terminal displays them."""
    return format_columns(ResultTable(pa.table([get_column(table, name)], [name]), formats=table.formats))[0][1]


def format_labels(table: ResultTable, keys: Sequence[str]) -> list[str]:
    """Return a label per row. With several `keys`, prefix numbers and booleans with their column name."""
    if not keys:
        return ["all"] * int(table.data.num_rows)
    if table.implication == tuple(keys):
        return [" => ".join(parts) for parts in zip(*(format_column(table, key) for key in keys), strict=True)]
    cells = [
        [f"{key} {text}" if len(keys) > 1 and _is_ambiguous_label(text) else text for text in format_column(table, key)]
        for key in keys
    ]
    return [", ".join(parts) for parts in zip(*cells, strict=True)]


def _is_ambiguous_label(text: str) -> bool:
    is_numeric = not re.search(r"[^\W\d]", text) and not _PERIOD.match(text)
    return is_numeric or text.lower() in ("yes", "no", "true", "false", "null", "other")


class RowGrouping(NamedTuple):
    """The group of each row, numbered in order of first occurrence. NULL forms a group."""

    codes: Int64s
    first_rows: Int64s

    @property
    def group_count(self) -> int:
        return len(self.first_rows)


def group_rows(table: ResultTable, keys: Sequence[str]) -> RowGrouping:
    codes = np.zeros(table.data.num_rows, np.int64)
    for key in keys:
        values = get_column(table, key)
        if pa.types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType):
            values = pa.chunked_array([to_strings(values.combine_chunks())])
        encoded = encode_column(values, ordered=False)
        pairs = codes * (len(encoded.values) + 1) + encoded.codes + 1
        # Hashing numbers the pairs in order of first occurrence, without a sort.
        codes = to_numpy(to_arrow(pairs).dictionary_encode().indices).astype(np.int64)
    return RowGrouping(codes, np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1)))


def select_largest(values: NDArray[Any], limit: int) -> Int64s:
    """Return, in ascending order, the indices of the `limit` values of largest magnitude."""
    return np.sort(np.argsort(-np.abs(np.nan_to_num(values)), kind="stable")[:limit])


def to_time_axis(table: ResultTable, name: str) -> Floats | None:
    """Return each row's time coordinate if the column holds dates, years or periods such as `2024-Q1`."""
    values = get_column(table, name)
    dtype = values.type
    if pa.types.is_date(dtype) or pa.types.is_timestamp(dtype) or pa.types.is_time(dtype):
        return to_floats(values.cast(pa.int32() if dtype.bit_width == 32 else pa.int64()))
    if pa.types.is_integer(dtype):
        return to_floats(values) if re.search(r"(^|[\W_])(year|date)($|[\W_])", name.lower()) else None
    if not (pa.types.is_string(dtype) or pa.types.is_large_string(dtype)):
        return None
    first = values.drop_null().slice(0, 1).to_pylist()
    if not first or not _PERIOD.match(first[0]):
        return None
    periods = encode_column(values, ordered=False)
    times = list(map(_parse_period, periods.values.to_pylist()))
    if None in times:
        return _parse_dates(values)
    return np.array([*times, np.nan], float)[periods.codes]


def _parse_period(text: str) -> float | None:
    if not (match := _PERIOD.fullmatch(text)):
        return None
    year, *parts = match.groups()
    # Four digits outside this range are more likely a code than a year.
    if not 1800 <= int(year) < 2200:
        return None
    periods = zip(parts, _PERIODS_PER_YEAR, strict=True)
    return int(year) + sum((int(part) - 1) / count for part, count in periods if part)


def _parse_dates(values: pa.ChunkedArray) -> Floats | None:
    try:
        return to_floats(values.cast(pa.timestamp("us")).cast(pa.int64()))
    except pa.ArrowInvalid:
        return None


def build_table(**columns: Sequence[str] | Floats | Int64s) -> ResultTable:
    arrays = (to_arrow(data) if isinstance(data, np.ndarray) else to_string_array(data) for data in columns.values())
    return ResultTable(pa.table(list(arrays), list(columns)))


def join_names(names: Sequence[str]) -> str:
    """Format `names` as `a, b and c`."""
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[: _MAX_LISTED_NAMES - 1], f"{len(names) - _MAX_LISTED_NAMES + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_truncation(count: int, total: int, noun: str, criterion: str = "first", plural: str | None = None) -> str:
    """Return text such as `the first 20 of 65 rules`, or an empty string if nothing is omitted."""
    return f"the {criterion} {count:,} of {format_count(total, noun, plural)}" if count < total else ""


def join_caption(*parts: str) -> str:
    return "; ".join(dict.fromkeys(filter(None, parts)))
