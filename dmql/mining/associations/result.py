"""Converts patterns to result tables and text views, without creating a Python object per pattern."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.common.arrays import to_arrow, to_numpy
from dmql.common.memory_pool import allocate_array
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.text import format_percentage
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets.item_lists import TEXT_PADDING, ItemLists, copy_lists, copy_strings, measure_lists
from dmql.kernels.itemsets.lattice import Lattice
from dmql.kernels.itemsets.rule_generation import LatticeRules
from dmql.kernels.itemsets.rule_measures import BOTH, RULE_MEASURES, compute_measures
from dmql.kernels.radix_sort import gather_values
from dmql.rendering.presentation import TextView
from dmql.rendering.string_arrays import format_distinct, join_list_elements, join_strings, map_batches
from dmql.rendering.value_formatting import format_columns

SUPPORT_FORMATS = {"count": ",", "support": PERCENT_FORMAT}
_RULE_FORMATS = {"confidence": PERCENT_FORMAT, "lift": ".2f", "leverage": ".4f", "conviction": ".2f", "p_value": ".1e"}
GROUP_COLUMNS = "groups"
"""The metadata key of the columns that `group by` adds to a result."""
CODE_COLUMNS = {
    "items": "item_codes",
    "sequence": "item_codes",
    "antecedent": "antecedent_codes",
    "consequent": "consequent_codes",
}
"""With `label`, the column of original values that accompanies each column of items."""
_ROWS_PER_BATCH = 32_768


class ItemDecoder:
    """Decodes lists of item codes to lists of items. Only uncommon types use Arrow's slower `take`."""

    def __init__(self, items: pa.Array) -> None:
        self._items = items

    def decode_lists(self, lists: ItemLists, selected: Int32s) -> pa.Array:
        offsets, sources = allocate_array(len(selected) + 1, np.int32), np.empty(len(selected), np.int64)
        values = allocate_array(measure_lists(lists.starts, selected, sources, offsets), np.int64)
        copy_lists(lists.codes, sources, offsets, self._packed_items, values)
        if pa.types.is_signed_integer(item_type := self._items.type):
            items = to_arrow(values).cast(item_type, safe=False)
        elif pa.types.is_string(item_type):
            items = self._decode_strings(values)
        else:
            items = self._items.take(to_arrow(values))
        return pa.ListArray.from_arrays(to_arrow(offsets), items)

    @cached_property
    def _packed_items(self) -> Int64s:
        """An int64 per item: the value of an integer, the offset and length of a string, or else the item code."""
        if pa.types.is_signed_integer(self._items.type):
            return to_numpy(self._items).astype(np.int64)
        if pa.types.is_string(self._items.type) and len(self._items):
            starts = np.frombuffer(self._items.buffers()[1], np.int32, len(self._items) + 1, 4 * self._items.offset)
            spans: Int64s = starts[:-1].astype(np.int64) << 32 | np.diff(starts)
            return spans
        return np.arange(len(self._items))

    @cached_property
    def _string_buffer(self) -> bytes:
        return bytes(self._items.buffers()[2] or b"") + bytes(TEXT_PADDING)

    def _decode_strings(self, spans: Int64s) -> pa.Array:
        byte_count = int(spans.astype(np.int32).sum(dtype=np.int64))
        if byte_count >= 2**31:
            raise MemoryError
        offsets, data = allocate_array(len(spans) + 1, np.int32), allocate_array(byte_count + TEXT_PADDING, np.uint8)
        copy_strings(np.frombuffer(self._string_buffer, np.uint8), spans, offsets, data)
        return pa.Array.from_buffers(pa.string(), len(spans), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


@dataclass(frozen=True)
class RuleCounts:
    counts: Int32s
    """A row per rule with the basket counts of its antecedent, its consequent and their union."""
    basket_count: int

    @classmethod
    def from_rules(cls, rules: LatticeRules, lattice: Lattice) -> RuleCounts:
        return cls(gather_values(lattice.counts, rules.nodes.ravel()).reshape(-1, 3), int(lattice.counts[0]))

    @cached_property
    def _ratios(self) -> dict[str, Floats]:
        ratios = allocate_array(len(RULE_MEASURES) * len(self.counts), np.float64).reshape(len(RULE_MEASURES), -1)
        # NumPy would warn when the JIT is disabled.
        with np.errstate(divide="ignore", invalid="ignore"):
            compute_measures(self.counts, self.basket_count, ratios)
        return dict(zip(RULE_MEASURES, ratios, strict=True))

    def __getitem__(self, measure: str) -> Floats:
        return self.counts[:, BOTH].astype(np.float64) if measure == "count" else self._ratios[measure]

    def to_columns(self) -> dict[str, pa.Array]:
        columns = {"count": to_arrow(self.counts[:, BOTH]).cast(pa.int64())}
        columns |= {name: to_arrow(values) for name, values in self._ratios.items()}
        return columns | {"conviction": to_arrow(self["conviction"], valid=~np.isnan(self["conviction"]))}


def build_support_columns(counts: Int32s, total: int) -> dict[str, pa.Array]:
    supports = np.divide(counts, total, out=allocate_array(len(counts), np.float64))
    return {"count": to_arrow(counts).cast(pa.int64()), "support": to_arrow(supports)}


def build_batched_table(
    row_count: int, build_columns: Callable[[slice], dict[str, pa.Array]], thread_pool: ThreadPool
) -> pa.Table:
    """Build a table on all threads, in batches that fit the CPU cache."""

    def build_batch(start: int, stop: int) -> pa.Table:
        rows = pa.table(build_columns(slice(start, stop)))
        progress[0] = max(progress[0], stop)
        return rows

    with thread_pool.track_progress("listing patterns", row_count) as progress:
        return pa.concat_tables(thread_pool.map_ranges(build_batch, row_count, _ROWS_PER_BATCH) or [build_batch(0, 0)])


def encode_list_items(lists: pa.Array, items: pa.Array) -> Int32s:
    """Return the index in `items` of each element of `lists`."""
    values = pc.list_flatten(lists)
    return to_numpy(pc.index_in(values, items.cast(values.type))) if len(values) else np.empty(0, np.int32)


def append_code_columns(rows: pa.Table, items: pa.Array, raw_items: pa.Array | None) -> pa.Table:
    """Append the `CODE_COLUMNS` of `rows`, if its `items` are labels for `raw_items`."""
    if raw_items is None:
        return rows

    def to_raw_items(lists: pa.Array) -> pa.Array:
        offsets = to_arrow(np.append(0, np.cumsum(to_numpy(pc.list_value_length(lists)))).astype(np.int32))
        if pa.types.is_list(lists.type.value_type):
            return pa.ListArray.from_arrays(offsets, to_raw_items(pc.list_flatten(lists)))
        return pa.ListArray.from_arrays(offsets, raw_items.take(to_arrow(encode_list_items(lists, items))))

    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if name in CODE_COLUMNS and pa.types.is_list(column.type):
            chunks = column.chunks or [pa.nulls(0, column.type)]
            rows = rows.append_column(CODE_COLUMNS[name], pa.chunked_array(map(to_raw_items, chunks)))
    return rows


def build_rule_table(rows: pa.Table, side_tables: dict[str, ResultTable], model: bytes | None) -> ResultTable:
    formats, sides = SUPPORT_FORMATS | _RULE_FORMATS, ("antecedent", "consequent")
    return ResultTable(
        rows, side_tables=side_tables, formats=formats, implication=sides, view_names=("rules",), model=model
    )


def get_group_columns(table: ResultTable) -> list[str]:
    return list(table.metadata.get(GROUP_COLUMNS, ()))


def select_passing_rows(table: ResultTable) -> ResultTable:
    """Drop the rows that are listed only for comparison with another group. Their measures may be NULL."""
    return replace(table, data=table.data.filter(table.data["passes"])) if get_group_columns(table) else table


def prefix_with_groups(lines: Iterable[str], table: ResultTable) -> tuple[str, ...]:
    """Start each of `lines`, one for each row of `table`, with the row's group."""
    if not (names := get_group_columns(table)):
        return tuple(lines)
    keys = zip(*(column[1] for column in format_columns(ResultTable(table.data.select(names)))), strict=True)
    return tuple(f"{', '.join(key)}: {line}" for key, line in zip(keys, lines, strict=True))


def format_rules(table: ResultTable) -> TextView:
    def format_lines(columns: list[pa.Array]) -> list[str]:
        antecedent, consequent = (join_list_elements(side, " ∧ ") for side in columns[:2])
        support, confidence = (format_distinct(values, format_percentage) for values in columns[2:4])
        lift = format_distinct(columns[4], "{:.2f}".format)
        measures = "  [support ", support, ", confidence ", confidence, ", lift ", lift, "]"
        return list(join_strings(antecedent, " => ", consequent, *measures).to_pylist())

    table = select_passing_rows(table)
    rows = table.data.select(["antecedent", "consequent", "support", "confidence", "lift"])
    return TextView(prefix_with_groups(chain.from_iterable(map_batches(rows, format_lines, None)), table))
