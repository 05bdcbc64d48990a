"""Searches for closed, maximal or top-k itemsets without enumerating the others.

Closed itemsets use LCM's prefix-preserving closure (Uno, Kiyomi and Arimura, 2004): an item in all of an itemset's
baskets is added at once, unless it is rarer than the last added item, which makes the branch a duplicate. Maximal
itemsets add MAFIA's look-ahead (Burdick, Calimlim and Gehrke, 2001).
"""

from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmql.common.array_types import Bitmaps, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets import output_buffer, search_scheduler
from dmql.kernels.itemsets import projected_database as db
from dmql.kernels.itemsets.item_constraints import ItemTemplate, is_match
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.itemsets.item_ranking import MERGED, RankedRows, SearchSpace
from dmql.kernels.itemsets.layout_selection import encode_baskets
from dmql.kernels.itemsets.merged_rows import intersect_masks, to_bit
from dmql.kernels.itemsets.output_buffer import LENGTH, SCORE, allocate_heap, is_better, replace_min
from dmql.kernels.itemsets.projected_database import DONE, NEEDS_OUTPUT, NEEDS_SCRATCH, STOPPED, Scratch
from dmql.kernels.itemsets.search_scheduler import ItemsetLimits, SearchOutput, SearchState, claim_root, finish_root
from dmql.kernels.itemsets.vector_blocks import write_sorted
from dmql.kernels.jit import atomic_load, count_bits, inlined, kernel, subroutine
from dmql.kernels.radix_sort import argsort_descending

_COUNT, _HEADER_SIZE = 1, 2
_ALL, _CLOSED, _MAXIMAL = range(3)
_BACKOFF_FACTOR = 4


class ItemsetFamily(IntEnum):
    ALL = _ALL
    CLOSED = _CLOSED
    MAXIMAL = _MAXIMAL


class RankedItemsets(NamedTuple):
    """Itemset n has the items of list n, and is in `counts[n]` baskets."""

    lists: ItemLists
    counts: Int32s
    order: Int32s
    """The indices of the result: by descending count, then ascending length, then lattice order."""


class _ItemsetQuery(NamedTuple):
    family: int
    template: ItemTemplate
    heap: Int64s
    """The top-k heap. If it has no rows, every itemset of the family is returned."""


def find_family(
    space: SearchSpace, limits: ItemsetLimits, family: ItemsetFamily, template: ItemTemplate, pool: ThreadPool
) -> RankedItemsets:
    """Return the frequent itemsets of `family` that match `template`. Only the family ALL allows ancestors."""
    rows = _encode_for_family(space, limits, family, pool)
    search = partial(_search_roots, rows, limits, _ItemsetQuery(int(family), template, allocate_heap(0)))
    return _sort_itemsets(search_scheduler.search_in_parallel(search, rows, limits.max_patterns, pool), None, pool)


def find_most_frequent(
    space: SearchSpace, limits: ItemsetLimits, family: ItemsetFamily, template: ItemTemplate, k: int, pool: ThreadPool
) -> RankedItemsets:
    """Return the first `k` results of `find_family`, starting from an estimated count and lowering it as needed."""
    item_counts = np.sort(space.baskets.item_counts[space.order])
    estimate = int(item_counts[-k:][0]) if len(item_counts) and family != ItemsetFamily.MAXIMAL else 0
    while True:
        trial = limits._replace(min_count=max(estimate, limits.min_count))
        output = _search_top_k(space, trial, family, template, k, pool)
        if output.pattern_count >= k or trial == limits:
            return _sort_itemsets(output, k, pool)
        estimate //= _BACKOFF_FACTOR


def _search_top_k(
    space: SearchSpace, limits: ItemsetLimits, family: ItemsetFamily, template: ItemTemplate, k: int, pool: ThreadPool
) -> SearchOutput:
    rows = _encode_for_family(space, limits, family, pool)

    def run_search(*state: Any) -> tuple[int, int]:
        return _search_roots(rows, limits, _ItemsetQuery(int(family), template, allocate_heap(k)), *state)

    return search_scheduler.search_in_order(run_search, rows, pool)


def _encode_for_family(space: SearchSpace, limits: ItemsetLimits, family: int, pool: ThreadPool) -> RankedRows:
    return encode_baskets(space, limits.min_count, pool, full_rows=family != _ALL, may_merge=family != _MAXIMAL)


def _sort_itemsets(output: SearchOutput, limit: int | None, pool: ThreadPool) -> RankedItemsets:
    headers, lists = output_buffer.read_records(output, _HEADER_SIZE, pool)
    lengths, counts = headers[LENGTH], headers[_COUNT]
    max_length = int(lengths.max(initial=0))
    keys = (counts - counts.min(initial=2**31 - 1)) * np.int64(max_length + 1) + (max_length - lengths)
    return RankedItemsets(lists, counts, argsort_descending(keys, pool)[:limit])


@kernel
def _search_roots(
    rows: RankedRows,
    limits: ItemsetLimits,
    query: _ItemsetQuery,
    shared: SearchState,
    scratch: Scratch,
    output: Int32s,
    output_id: int,
    root: int,
) -> tuple[int, int]:
    used = 0
    while True:
        root = claim_root(shared, len(query.heap) > 0) if root < 0 else root
        if root < 0:
            return DONE, root
        status, end, pattern_count = _search_root(rows, limits, query, shared, scratch, output, used, root)
        if status in (DONE, STOPPED):
            finish_root(shared, root, output_id, used, end, pattern_count)
        if status != DONE:
            return status, root
        used, root = end, -1


@subroutine
def _search_root(
    rows: RankedRows,
    limits: ItemsetLimits,
    query: _ItemsetQuery,
    shared: SearchState,
    scratch: Scratch,
    output: Int32s,
    used: int,
    root: int,
) -> tuple[int, int, int]:
    """Search the subtree of `root`. A frame's STATE is its itemset's length. The first itemset wins a tie."""
    frames, extensions, path, heap = scratch.frames, scratch.extensions, scratch.path, query.heap
    if db.open_root(rows, scratch, root) != DONE:
        return NEEDS_SCRATCH, used, 0
    depth = emitted = 0
    while depth >= 0:
        current = frames[depth, db.NEXT]
        if current == frames[depth, db.LAST]:
            depth -= 1
            continue
        frames[depth, db.NEXT] += 1
        count, length, min_count = extensions[current, db.SUPPORT], frames[depth, db.STATE] + 1, limits.min_count
        path[length - 1] = rows.codes[extensions[current, db.ITEM]]
        if len(heap):
            if not is_better(heap, 0, count, -length):
                continue
            # Maximality depends on the requested minimum support, so that cannot be raised.
            min_count = min_count if query.family == _MAXIMAL else max(min_count, heap[0, SCORE])
        is_over_limit = not len(heap) and atomic_load(shared.pattern_count) + emitted > limits.max_patterns
        if is_over_limit or atomic_load(shared.stop_flag):
            return STOPPED, used, emitted
        check_rarer = query.family != _ALL and frames[depth, db.WORDS] > 0
        if check_rarer and _has_covering_sibling(scratch, depth, current):
            continue
        is_merged = query.family == _CLOSED and frames[depth, db.WORDS] == MERGED
        if is_merged and _has_rarer_common_item(scratch, depth, current, len(rows.codes)):
            continue
        status = db.count_extensions(rows, scratch, depth, current, current, min_count, -1)
        if status != DONE:
            return status, used, emitted
        if query.family != _ALL:
            length = _add_closure(rows.codes, frames, extensions, path, depth + 1, extensions[current, db.ITEM], length)
        if not 0 < length <= query.template.max_length:
            continue
        descends = frames[depth + 1, db.LAST] > frames[depth + 1, db.FIRST] and length < query.template.max_length
        if check_rarer and (descends or query.family == _MAXIMAL):
            status = _add_later_siblings(scratch, depth, current, min_count, descends)
            if status != DONE:
                return status, used, emitted
        is_result = query.family != _MAXIMAL or frames[depth + 1, db.END] == frames[depth + 1, db.FIRST]
        if descends:
            status = db.open_frame(rows, scratch, depth, current)
            if status != DONE:
                return status, used, emitted
            depth += 1
            frames[depth, db.STATE] = length
            looks_ahead = query.family == _MAXIMAL and frames[depth, db.WORDS] != 0
            union_count = _try_look_ahead(scratch, depth, min_count) if looks_ahead else 0
            if union_count:
                is_result, count = True, union_count
                for extension in range(frames[depth, db.FIRST], frames[depth, db.LAST]):
                    path[length] = rows.codes[extensions[extension, db.ITEM]]
                    length += 1
        is_result = is_result and (not len(heap) or is_better(heap, 0, count, -length))
        if is_result and is_match(query.template, path, 0, length):
            if used + _HEADER_SIZE + length > len(output):
                return NEEDS_OUTPUT, used, emitted
            output[used + LENGTH], output[used + _COUNT] = length, count
            write_sorted(path, length, output, used + _HEADER_SIZE, False)
            used, emitted = used + _HEADER_SIZE + length, emitted + 1
            if len(heap):
                replace_min(heap, count, -length)
    return DONE, used, emitted


@inlined
def _has_covering_sibling(scratch: Scratch, depth: int, current: int) -> bool:
    """Return whether a later sibling is in all the baskets of `current`. One word rules out most siblings."""
    extensions, words, width = scratch.extensions, scratch.words, scratch.frames[depth, db.WORDS]
    base, start, support = np.uint64(extensions[current, db.DATA]), np.uint64(0), extensions[current, db.SUPPORT]
    while not words[base + start]:
        start += np.uint64(1)
    for sibling in range(current + 1, scratch.frames[depth, db.END]):
        row = np.uint64(sibling)
        other = np.uint64(extensions[row, db.DATA])
        if extensions[row, db.SUPPORT] >= support and not words[base + start] & ~words[other + start]:
            offset = start
            while offset < np.uint64(width) and not words[base + offset] & ~words[other + offset]:
                offset += np.uint64(1)
            if offset == np.uint64(width):
                return True
    return False


@inlined
def _has_rarer_common_item(scratch: Scratch, depth: int, current: int, item_count: int) -> bool:
    """Return whether `current` brings a rarer item into the closure, whose mask becomes the next frame's CLOSURE."""
    frames, extensions = scratch.frames, scratch.extensions
    closure = frames[depth + 1, db.CLOSURE] = intersect_masks(scratch.occurrences, extensions[current, db.DATA])
    return bool(closure & ~frames[depth, db.CLOSURE] & to_bit(extensions[current, db.ITEM], item_count) - 1)


@inlined
def _add_later_siblings(scratch: Scratch, depth: int, node: int, min_count: int, add_all: bool) -> int:
    """Append to the next frame the later siblings that stay frequent: all if `add_all`, else at most one.

    The search does not branch on them, so they need no new bitmaps.
    """
    frames, extensions = scratch.frames, scratch.extensions
    end, width = frames[depth + 1, db.END], frames[depth, db.WORDS]
    if end + frames[depth, db.END] - node > len(extensions):
        return NEEDS_SCRATCH
    for sibling in range(node + 1, frames[depth, db.END]):
        if not add_all and end > frames[depth + 1, db.FIRST]:
            break
        count = _count_common(scratch.words, extensions[node, db.DATA], extensions[sibling, db.DATA], width)
        db.move_extension(extensions, sibling, end)
        extensions[end, db.SUPPORT] = count
        end += count >= min_count
    frames[depth + 1, db.END] = end
    return DONE


@inlined
def _count_common(words: Bitmaps, left: int, right: int, width: int) -> int:
    count = 0
    for offset in range(width):
        count += count_bits(words[np.uint64(left + offset)] & words[np.uint64(right + offset)])
    return count


@inlined
def _add_closure(
    codes: Int32s, frames: Int64s, extensions: Int64s, path: Int32s, depth: int, item: int, length: int
) -> int:
    """Append the items in all the frame's baskets to `path`. Return its new length, or 0 to prune the branch."""
    count = frames[depth, db.BASKETS]
    cursor = last = frames[depth, db.FIRST]
    for extension in range(cursor, frames[depth, db.END]):
        other = extensions[extension, db.ITEM]
        if extensions[extension, db.SUPPORT] < count:
            db.move_extension(extensions, extension, cursor)
            cursor += 1
            last += other < item
        elif other < item:
            path[length] = codes[other]
            length += 1
        elif other > item:
            return 0
    frames[depth, db.LAST], frames[depth, db.END] = last, cursor
    return length


@subroutine
def _try_look_ahead(scratch: Scratch, depth: int, min_count: int) -> int:
    """End the frame if the union of its branches is frequent, since nothing else in it can be maximal.

    Return the union's count if it is maximal, else 0.
    """
    frames, extensions, words = scratch.frames, scratch.extensions, scratch.words
    last, width, common = frames[depth, db.LAST], frames[depth, db.WORDS], np.uint64(frames[depth, db.WORD_TOP])
    source, count = np.uint64(extensions[last - 1, db.DATA]), 0
    for extension in range(last - 1, frames[depth, db.FIRST] - 1, -1):
        count, other = 0, np.uint64(extensions[extension, db.DATA])
        for offset in range(width):
            word = words[source + np.uint64(offset)] & words[other + np.uint64(offset)]
            words[common + np.uint64(offset)] = word
            count += count_bits(word)
        if count < min_count:
            return 0
        source = common
    frames[depth, db.NEXT] = last
    for extension in range(last, frames[depth, db.END]):
        if _count_common(words, frames[depth, db.WORD_TOP], extensions[extension, db.DATA], width) >= min_count:
            return 0
    return count
