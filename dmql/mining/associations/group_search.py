"""Runs a pattern search in each group of `group by`, and measures every pattern found in all the groups."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from scipy.stats import hypergeom

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.common.arrays import encode_column, to_arrow, to_numpy
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.spec import MiningSpec
from dmql.mining.associations.item_encoding import BasketItemPairs
from dmql.mining.associations.result import GROUP_COLUMNS, append_code_columns, encode_list_items
from dmql.mining.associations.thresholds import COUNT, SUPPORT, compute_result_limit, resolve_min_count, set_option
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.drill_through.pattern_sources import add_group_keys
from dmql.physical.operators import Operator

_COMPARISON_COLUMNS = ("passes", "p_value")
_MAX_READABLE_GROUPS = 10
_MAX_DEFAULT_COUNT, _BASKETS_PER_DEFAULT_COUNT = 10, 100


@dataclass(frozen=True)
class _Constant[T](Operator[T]):
    value: T = field(repr=False)

    def execute(self, context: Context) -> T:
        return self.value


@dataclass(frozen=True)
class SearchGroups[T](Operator[ResultTable]):
    """Emits a row for each group and each pattern that passes in any group. `T` is a group's encoded baskets."""

    NOUN: ClassVar[str] = "basket"
    PATTERN_COLUMNS: ClassVar[tuple[str, ...]]

    input: Any
    """The search of one group: an operator over one that builds `T`, over one that emits `BasketItemPairs`."""
    spec: MiningSpec
    is_by_utility: bool = field(default=False, repr=False)

    def encode_patterns(self, column: pa.Array, items: pa.Array) -> Int32s:
        return to_padded_matrix(encode_list_items(column, items), to_numpy(pc.list_value_length(column)))

    @abstractmethod
    def count_patterns(self, group: T, patterns: list[Int32s], context: Context) -> Int64s:
        """Return a row of counts per pattern. The first is the trials and the last the successes of `p_value`."""

    @abstractmethod
    def build_measures(self, counts: Int64s, total: int) -> dict[str, pa.Array]:
        """Return the measure columns for `counts` out of `total` baskets."""

    def rank_patterns(self, counts: Int64s, total: int) -> Floats:
        """Return the descending sort key of the patterns, from their counts over all groups."""
        return counts[:, -1].astype(np.float64)

    def measure_utilities(self, group: T, patterns: list[Int32s], context: Context) -> pa.Array:
        """Return the utility of each pattern. This is called only if the statement has `analyze`."""
        raise NotImplementedError

    def report_input(self, pairs: BasketItemPairs, context: Context) -> None:
        """Add the notes that apply to all groups."""

    def execute(self, context: Context) -> ResultTable:
        pairs: BasketItemPairs = self.input.input.input.run(context)
        self.report_input(pairs, context)
        first_rows, parts = _split_pairs(pairs, len(self.spec.group_by))
        key_columns = [column.take(to_arrow(first_rows)) for column in pairs.extra[-len(self.spec.group_by) :]]
        labels = [", ".join(map(str, key)) for key in zip(*(keys.to_pylist() for keys in key_columns), strict=True)]
        # With no groups, a search of no baskets gives the result's columns.
        inputs, search = zip(parts or [pairs], labels or [""], strict=True), self._set_default_count(parts, context)
        groups, tables = zip(*(self._search_group(search, *pair, context) for pair in inputs), strict=True)
        totals = [group.num_rows for group in groups]
        context.add_note(f"{format_count(sum(totals), self.NOUN)} in {format_count(len(parts), 'group')}")
        names = [key.name for key in self.spec.group_by]
        names = resolve_result_names(names, (*tables[0].data.column_names, *_COMPARISON_COLUMNS), context)
        keys = pa.table(key_columns, names)
        side_tables = {
            name: replace(side, data=_concat_with_keys(keys, [table.side_tables[name].data for table in tables]))
            for name, side in (tables[0].side_tables.items() if parts else ())
        }
        rows = self._compare_groups(keys, groups, [table.data for table in tables], pairs.dictionary.items, context)
        rows = append_code_columns(rows, pairs.dictionary.items, pairs.dictionary.raw_items)
        if parts and not rows.num_rows:
            context.add_note("no pattern passes in any group")
        elif len(parts) > _MAX_READABLE_GROUPS and not self.spec.result_clauses.such_that:
            context.add_note("each pattern is listed for every group; `such that passes` hides those where it fails")
        template: ResultTable = tables[0]
        template = replace(template, row_source=add_group_keys(template.row_source, self.spec, names, context))
        formats = {**template.formats, "p_value": ".1e"}
        return replace(template, data=rows, side_tables=side_tables, formats=formats, metadata={GROUP_COLUMNS: names})

    def _set_default_count(self, parts: list[BasketItemPairs], context: Context) -> Any:
        """Return the search with a default `count`. In a small group, every subset of a basket reaches a percentage."""
        options, sizes = self.spec.options, [part.basket_count for part in parts]
        if SUPPORT not in options or COUNT in options or options.levels:
            return self.input
        count = min(_MAX_DEFAULT_COUNT, sum(sizes) // _BASKETS_PER_DEFAULT_COUNT)
        if not (group_count := sum(resolve_min_count(self.spec, size) < count for size in sizes)):
            return self.input
        groups, minimum = format_count(group_count, "small group"), format_count(count, self.NOUN)
        context.add_note(f"in {groups}, a pattern needs {minimum} to pass; `with count N` changes that")
        return replace(self.input, spec=replace(self.spec, options=set_option(options, COUNT, count)))

    def _search_group(
        self, search: Any, pairs: BasketItemPairs, label: str, context: Context
    ) -> tuple[Any, ResultTable]:
        group_context = replace(context, notes=[], profile=None)
        group = replace(self.input.input, input=_Constant(pairs)).run(group_context)
        for note in group_context.notes:
            context.add_note(f"group {label}: {note}")
        try:
            return group, replace(search, input=_Constant(group)).run(group_context)
        except Error as error:
            if COUNT not in self.spec.options:
                error.hint = f"`with count 10` also sets a minimum for small groups; otherwise {error.hint}"
            size = format_count(group.num_rows, self.NOUN)
            raise Error(f"{error.message} in the group {label}, which has {size}", error.span, error.hint) from None

    def _compare_groups(
        self, keys: pa.Table, groups: tuple[Any, ...], found: list[pa.Table], items: pa.Array, context: Context
    ) -> pa.Table:
        columns = pa.concat_tables(rows.select(self.PATTERN_COLUMNS) for rows in found)
        matrices = [self.encode_patterns(column.combine_chunks(), items) for column in columns.columns]
        _, firsts, indices = np.unique(np.hstack(matrices), axis=0, return_index=True, return_inverse=True)
        if len(firsts) * len(groups) > (limit := compute_result_limit(self.spec, context)):
            message = f"{len(firsts):,} patterns in each of {len(groups):,} groups are more than {limit:,} rows"
            raise Error(message, self.spec.clauses["group by"], "use fewer groups, or a higher `support` or `count`")
        passes = np.zeros((len(groups), len(firsts)), np.uint8)
        passes[np.repeat(np.arange(len(found)), [rows.num_rows for rows in found]), indices] = 1
        patterns, totals = [matrix[firsts] for matrix in matrices], [group.num_rows for group in groups]
        counts = np.stack([self.count_patterns(group, patterns, context) for group in groups])
        pooled = counts.sum(axis=0)
        p_values = _compute_p_values(counts, pooled).ravel()
        measures = pa.concat_tables(map(pa.table, map(self.build_measures, counts, totals, strict=True)))
        ranks = self.rank_patterns(pooled, sum(totals))
        if self.spec.analyze:
            utilities = np.stack([to_numpy(self.measure_utilities(group, patterns, context)) for group in groups])
            measures = measures.append_column(self.spec.analyze[0].name, to_arrow(utilities.ravel()))
            ranks = utilities.sum(axis=0) if self.is_by_utility else ranks
        measures = measures.append_column("passes", to_arrow(passes.ravel()).cast(pa.bool_()))
        measures = measures.append_column("p_value", to_nullable_array(p_values))
        lengths = np.count_nonzero(np.hstack(patterns) >= 0, axis=1)
        order = np.lexsort((lengths, -pooled[:, -1], -ranks))
        group_indices, pattern_indices = np.tile(np.arange(len(groups)), len(order)), np.repeat(order, len(groups))
        return _join_columns(
            keys.take(to_arrow(group_indices)),
            columns.take(to_arrow(firsts[pattern_indices])),
            measures.take(to_arrow(group_indices * len(firsts) + pattern_indices)),
        )


def to_padded_matrix(codes: Int32s, lengths: Int32s) -> Int32s:
    """Return a row for each run of `lengths` codes, padded with -1."""
    matrix = np.full((len(lengths), lengths.max(initial=1)), -1, np.int32)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = codes
    return matrix


def to_nullable_array(values: Floats) -> pa.Array:
    return to_arrow(values, valid=~np.isnan(values))


def _split_pairs(pairs: BasketItemPairs, key_count: int) -> tuple[Int64s, list[BasketItemPairs]]:
    """Return a source row and the pairs of each group, in ascending order. NULL is a group, and sorts last."""
    keys = np.stack([encode_column(column).codes.view(np.uint32) for column in pairs.extra[-key_count:]])
    order = np.lexsort(keys[::-1])
    order = order[pairs.row_baskets[order] >= 0]
    if not len(order):
        return order, []
    starts = np.flatnonzero(np.diff(keys[:, order]).any(axis=0)) + 1
    return order[np.append(0, starts)], list(_iter_subsets(pairs, np.split(order, starts)))


def _iter_subsets(pairs: BasketItemPairs, row_sets: list[Int64s]) -> Iterator[BasketItemPairs]:
    """Yield the pairs of each of the disjoint, ascending `row_sets`, with its baskets and rows renumbered."""
    sources = np.arange(pairs.num_rows) if pairs.source_rows is None else pairs.source_rows
    set_indices = np.full(len(pairs.row_baskets), len(row_sets))
    for index, rows in enumerate(row_sets):
        set_indices[rows] = index
    order = np.argsort(set_indices[sources], kind="stable")
    bounds = np.searchsorted(set_indices[sources[order]], np.arange(1, len(row_sets) + 1))
    extra = [pa.chunked_array([column.combine_chunks()]) for column in pairs.extra]  # `take` would, for each group.
    for rows, selected in zip(row_sets, np.split(order, bounds), strict=False):
        baskets, inverse = np.unique(pairs.row_baskets[rows], return_inverse=True)
        row_baskets, source_rows = inverse.astype(np.int32), np.searchsorted(rows, sources[selected]).astype(np.int32)
        yield replace(
            pairs,
            basket_codes=row_baskets[source_rows],
            item_codes=pairs.item_codes[selected],
            basket_count=len(baskets),
            source_rows=source_rows,
            extra=[column.take(to_arrow(rows)) for column in extra],
            row_baskets=row_baskets,
        )


def _compute_p_values(counts: Int64s, pooled: Int64s) -> Floats:
    """Apply Fisher's exact test to each group against the rest, doubling the smaller tail. NaN if one is empty."""
    cells = np.broadcast_arrays(counts[..., -1], pooled[:, 0], pooled[:, -1], counts[..., 0])
    is_testable, p_values = (cells[3] > 0) & (cells[3] < cells[1]), np.full(counts.shape[:2], np.nan)
    tables, indices = np.unique(np.stack(cells, axis=-1)[is_testable], axis=0, return_inverse=True)
    successes, *margins = tables.T
    tails = np.minimum(hypergeom.cdf(successes, *margins), hypergeom.sf(successes - 1, *margins))
    p_values[is_testable] = np.minimum(1, 2 * tails)[indices]
    return p_values


def _concat_with_keys(keys: pa.Table, tables: list[pa.Table]) -> pa.Table:
    indices = np.repeat(np.arange(len(tables)), [rows.num_rows for rows in tables])
    return _join_columns(keys.take(to_arrow(indices)), pa.concat_tables(tables))


def _join_columns(*tables: pa.Table) -> pa.Table:
    columns = [column for table in tables for column in table.columns]
    return pa.table(columns, [name for table in tables for name in table.column_names])
