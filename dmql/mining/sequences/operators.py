"""Searches for all frequent sequential patterns, or for the N most frequent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dmql.common.array_types import Int32s, Int64s
from dmql.common.arrays import to_arrow
from dmql.common.result_table import PERCENT_FORMAT, ResultTable
from dmql.common.text import format_count
from dmql.common.thread_pool import ThreadPool
from dmql.context import Context
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.itemsets.search_scheduler import PatternLimitError
from dmql.kernels.radix_sort import argsort_descending, gather_values
from dmql.kernels.sequences.containment import select_uncontained
from dmql.kernels.sequences.prefix_tree import SequenceTree, decode_sequences, find_sequences
from dmql.kernels.sequences.prefixspan import NO_LIMIT, SequenceLimits
from dmql.kernels.sequences.sequence_database import SequenceRows, build_sequence_rows
from dmql.logical.patterns import MineSequences, PatternFamily, Pushdown
from dmql.logical.spec import MiningSpec
from dmql.mining.associations import thresholds
from dmql.mining.associations.result import (
    SUPPORT_FORMATS,
    ItemDecoder,
    append_code_columns,
    build_batched_table,
    build_support_columns,
)
from dmql.mining.associations.thresholds import MAX_LENGTH, format_support, has_support
from dmql.mining.sequences.sequence_encoding import EncodedSequences, plan_sequence_encoding
from dmql.mining.sequences.spec import MAX_GAP, MAX_SPAN, MIN_GAP
from dmql.physical.backend_selection import Backend
from dmql.physical.operators import Operator
from dmql.physical.result_operators import select_row_indices
lazy from dmql.mining.sequences.group_measures import SearchSequencesByGroup

_GROWTH_FACTOR = 4
_FORMATS = {**SUPPORT_FORMATS, "confidence": PERCENT_FORMAT}
_LIMIT_HINT = "use a higher `support`, `top N` with no support, a `max_length`, a `max_gap`, or `closed` patterns"


@dataclass(frozen=True)
class SequencePatterns:
    tree: SequenceTree
    nodes: Int32s
    """The selected nodes, ordered by descending count, then by length, then by items."""


@dataclass(frozen=True)
class SequenceSearch:
    rows: SequenceRows
    item_counts: Int64s
    result_limits: SequenceLimits
    family: PatternFamily
    thread_pool: ThreadPool

    def find_all(self) -> SequencePatterns:
        return self._select_patterns(self._build_tree(self._search_limits))

    def find_top_k(self, top: int, apply_filter: Callable[[SequencePatterns], SequencePatterns]) -> SequencePatterns:
        """Return the first `top` patterns of `apply_filter(find_all())`, searching as few patterns as possible."""
        pattern_count = top
        while True:
            tree, is_complete = self._find_at_least(pattern_count)
            patterns = apply_filter(self._select_patterns(tree))
            if is_complete or len(patterns.nodes) >= top:
                return SequencePatterns(tree, patterns.nodes[:top])
            pattern_count = _GROWTH_FACTOR * len(tree.counts)

    @property
    def _is_condensed(self) -> bool:
        return self.family != "frequent"

    @property
    def _search_limits(self) -> SequenceLimits:
        """The limits, relaxed because testing for closed or maximal patterns needs the longer patterns too."""
        limits = self.result_limits
        if not self._is_condensed:
            return limits
        if limits.has_gap:
            return limits._replace(max_length=NO_LIMIT)
        # With no gap, a pattern that has any superpattern has one with exactly one more item.
        if limits.max_length != NO_LIMIT:
            return limits._replace(max_length=limits.max_length + 1)
        return limits._replace(closed_pruning=not limits.has_span)

    def _build_tree(self, limits: SequenceLimits) -> SequenceTree:
        return find_sequences(self.rows, self.item_counts, limits, self.thread_pool)

    def _select_patterns(self, tree: SequenceTree) -> SequencePatterns:
        if not self._is_condensed:
            return SequencePatterns(tree, argsort_descending(tree.counts[1:]) + np.int32(1))
        nodes = select_uncontained(tree, self.family == "closed", self.thread_pool)
        nodes = nodes[tree.lengths[nodes] <= self.result_limits.max_length]
        return SequencePatterns(tree, nodes.take(argsort_descending(tree.counts[nodes])))

    def _find_at_least(self, pattern_count: int) -> tuple[SequenceTree, bool]:
        """Return a tree of the top `pattern_count` patterns, or a few times as many, and whether it is complete.

        Bisects the minimum count. An attempt that finds too many stops early, so all cost about the same.
        """
        limits = self._search_limits
        budget = min(_GROWTH_FACTOR * pattern_count, limits.max_patterns)
        too_low, too_high = limits.min_count - 1, max(int(self.item_counts.max(initial=0)), limits.min_count) + 1
        while too_high - too_low > 1:
            count = (too_low + too_high) // 2
            try:
                tree = self._build_tree(limits._replace(min_count=count, max_patterns=budget))
            except PatternLimitError:
                too_low = count
                continue
            if len(tree.counts) > pattern_count or count == limits.min_count:
                return tree, count == limits.min_count
            too_high = count
        # Very many patterns tie on the count. Shorter ones rank first, and closed ones are few.
        limits = limits._replace(min_count=too_low, tie_length=NO_LIMIT if self._is_condensed else 1)
        while len((tree := self._build_tree(limits)).counts) <= pattern_count:
            limits = limits._replace(tie_length=limits.tie_length + 1)
        return tree, self._is_condensed and too_low == self.result_limits.min_count


@dataclass(frozen=True)
class SearchSequences(Pushdown, Operator[ResultTable]):
    input: Operator[EncodedSequences]
    spec: MiningSpec
    family: PatternFamily

    def execute(self, context: Context) -> ResultTable:
        sequences, spec, options = self.input.run(context), self.spec, self.spec.options
        min_count = thresholds.resolve_min_count(spec, sequences.num_rows)
        result_limit = thresholds.compute_result_limit(spec, context)
        # `max_patterns` limits the result, and these searches visit patterns that they do not return.
        visits_more = self.top_k or self.family != "frequent"
        limit = thresholds.compute_search_limit(spec, context) if visits_more else result_limit
        has_gap = MIN_GAP in options or MAX_GAP in options
        limits = SequenceLimits(min_count, limit, options[MAX_LENGTH], has_gap, MAX_SPAN in options)
        rows = build_sequence_rows(sequences.events, min_count, sequences.window_ends, sequences.gaps)
        search = SequenceSearch(rows, sequences.events.item_counts, limits, self.family, context.thread_pool)

        def filter_patterns(patterns: SequencePatterns) -> SequencePatterns:
            if not self.predicate:
                return patterns
            indices = select_row_indices(_build_rows(sequences, patterns, context), context, self.predicate)
            return SequencePatterns(patterns.tree, patterns.nodes.take(indices))

        with thresholds.translate_limit_error("frequent sequences", spec, context, _LIMIT_HINT):
            patterns = search.find_top_k(self.top_k.count, filter_patterns) if self.top_k else search.find_all()
            if len(patterns.nodes) > result_limit:
                raise PatternLimitError
        for note in _iter_notes(spec, sequences, patterns, min_count):
            context.add_note(note)
        table = _build_rows(sequences, patterns, context)
        return ResultTable(table, formats=_FORMATS, view_names=("rules",), row_source=sequences.row_source)


def plan_sequences(node: MineSequences, backend: Backend, context: Context) -> Operator[ResultTable]:
    sequences = plan_sequence_encoding(node, context)
    search = SearchSequences(sequences, node.spec, node.family, **node.get_pushdown_fields())
    return SearchSequencesByGroup(search, node.spec) if node.groups else search


def _build_rows(sequences: EncodedSequences, patterns: SequencePatterns, context: Context) -> pa.Table:
    decoder, tree = ItemDecoder(sequences.items), patterns.tree

    def build_columns(rows: slice) -> dict[str, pa.Array]:
        nodes = patterns.nodes[rows]
        expanded = decode_sequences(tree, nodes)
        items = ItemLists(expanded.item_starts.astype(np.int64), expanded.items)
        events = decoder.decode_lists(items, np.arange(len(items.starts) - 1, dtype=np.int32))
        counts, prefix_counts = gather_values(tree.counts, nodes), gather_values(tree.prefix_counts, nodes)
        return {
            "sequence": pa.ListArray.from_arrays(to_arrow(expanded.event_starts), events),
            **build_support_columns(counts, sequences.num_rows),
            "confidence": to_arrow(counts / np.maximum(prefix_counts, 1), valid=prefix_counts > 0),
        }

    table = build_batched_table(len(patterns.nodes), build_columns, context.thread_pool)
    return append_code_columns(table, sequences.items, sequences.raw_items)


def _iter_notes(
    spec: MiningSpec, sequences: EncodedSequences, patterns: SequencePatterns, min_count: int
) -> Iterator[str]:
    counts, total = sequences.events.item_counts, sequences.num_rows
    event_count, item_count = len(sequences.events.sequence_ids), int(np.count_nonzero(counts))
    sizes = ", ".join(map(format_count, (total, event_count, item_count), ("sequence", "event", "item"), strict=True))
    yield f"{sizes}; minimum support: {format_count(min_count, 'sequence')}" if has_support(spec) else sizes
    if not item_count:
        yield "there are no items to mine"
    elif counts.max() < min_count:
        item, support = sequences.items[int(counts.argmax())], format_support(int(counts.max()), total, "sequence")
        yield f"no item reaches the minimum support: the most frequent, {item}, is in {support}"
    elif not len(patterns.nodes):
        yield f"none of the {format_count(len(patterns.tree.counts) - 1, 'pattern')} searched meets every condition"
    elif not has_support(spec):
        support = format_support(int(patterns.tree.counts[patterns.nodes[-1]]), total, "sequence")
        yield f"no minimum support given, so the {len(patterns.nodes):,} most frequent: the last is in {support}"
    if total and event_count and (np.diff(sequences.events.sequence_ids) > 0).all():
        yield "no sequence has two events; are `per` and `over` right?"
