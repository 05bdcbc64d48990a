"""Finds the top-k nonredundant rules by leverage, without a minimum support (after Webb and Zhang, 2005).

The search enumerates antecedents, and counts every item that co-occurs with each. It visits the subsets and ancestors
of an antecedent first. A rule that makes another redundant has at least its leverage, so it has already been written.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Flags, Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.itemsets import output_buffer
from dmql.kernels.itemsets import projected_database as db
from dmql.kernels.itemsets.item_constraints import ItemTemplate, is_match
from dmql.kernels.itemsets.item_lists import ItemLists
from dmql.kernels.itemsets.item_ranking import RankedRows, SearchSpace
from dmql.kernels.itemsets.layout_selection import encode_baskets
from dmql.kernels.itemsets.output_buffer import LENGTH, SCORE, allocate_heap, is_better, replace_min
from dmql.kernels.itemsets.projected_database import DONE, NEEDS_OUTPUT, NEEDS_SCRATCH, STOPPED, Scratch
from dmql.kernels.itemsets.rule_generation import is_ratio_at_least
from dmql.kernels.itemsets.search_scheduler import SearchOutput, SearchState, claim_root, finish_root, search_in_order
from dmql.kernels.itemsets.vector_blocks import write_sorted
from dmql.kernels.jit import Integer, atomic_load, kernel, subroutine

# A record's header; its codes are the antecedent. LINK is the previous record with the same consequent.
_COUNT, _LEFT_COUNT, _RIGHT, _MATCHES, _LINK, _HEADER_SIZE = range(1, 7)
# The statistics of a pass: the antecedents visited, and whether longer ones were skipped.
_VISITED, _TRUNCATED = range(2)
_BACKOFF_FACTOR = 4
_TRIAL_VISITS = 30_000


class VisitLimitError(Exception):
    """The search would visit more than `max_visits` antecedents."""


class RuleQuery(NamedTuple):
    k: int
    min_count: int
    confidence: Fraction
    lift: Fraction
    left: ItemTemplate
    union: ItemTemplate
    may_be_left: Flags
    may_be_right: Flags
    count_bounds: Int64s
    """For each item, an upper bound on the count of any qualifying rule that contains it."""
    max_visits: int


class TopRules(NamedTuple):
    """Rule n has list n of `left` as its antecedent, and the item `right[n]` as its consequent."""

    left: ItemLists
    right: Int32s
    counts: Int32s
    left_counts: Int32s
    order: Int32s
    """The indices of the result: by descending leverage, then the shortest, then the rarest antecedent."""


class _RulePass(NamedTuple):
    """The state of one search pass. Leverage is an integer here: the true value times `total` squared."""

    total: int
    min_count: int
    min_leverage: int
    max_left: int
    max_visits: int
    ratios: Int64s
    left: ItemTemplate
    union: ItemTemplate
    may_be_left: Flags
    may_be_right: Flags
    item_counts: Int64s
    ancestors: Int32s
    heap: Int64s
    latest: Int32s
    """For each item, the last record with it as the consequent, or -1."""
    covered: Flags
    """For each item, whether it is in the current antecedent or is an ancestor of one of its items."""
    stats: Int64s


def find_top_rules(space: SearchSpace, query: RuleQuery, pool: ThreadPool) -> TopRules:
    """Return the top `query.k` rules. Passes over short antecedents first give a lower bound on leverage."""
    total, max_length = space.baskets.basket_count, min(query.left.max_length, query.union.max_length - 1)
    bounds = np.sort(query.count_bounds[space.order])
    count = max(query.min_count, int(bounds[-query.k :][0]) if len(bounds) else 0)
    max_left = min(max_length, max(query.left.min_length, query.union.min_length - 1))
    while True:
        estimate = count * total // (2 * _BACKOFF_FACTOR) if count > query.min_count else 0
        output, state = _run_pass(space, query, count, max(1, estimate), max_left, query.max_visits, pool)
        if state.heap[0, SCORE]:
            break
        if count > query.min_count:
            count = max(query.min_count, count // _BACKOFF_FACTOR)
        elif state.stats[_TRUNCATED] and max_left < max_length:
            max_left += 1
        else:
            return _sort_rules(output, space, query, pool)
    leverage = int(state.heap[0, SCORE])
    # That bound suffices for sparse data. Dense data needs the tighter one that longer antecedents give.
    trial = _TRIAL_VISITS + 10 * query.k
    short_pass = min(max_length, max_left + 2), query.max_visits
    for length, visits in ((max_length, trial), short_pass, (max_length, query.max_visits)):
        count = max(query.min_count, _compute_min_count(leverage, total))
        output, state = _run_pass(space, query, count, leverage, length, visits, pool)
        leverage = max(leverage, int(state.heap[0, SCORE]))
        if state.stats[_VISITED] <= visits and (length == max_length or not state.stats[_TRUNCATED]):
            break
    return _sort_rules(output, space, query, pool)


def _run_pass(
    space: SearchSpace, query: RuleQuery, count: int, leverage: int, max_left: int, max_visits: int, pool: ThreadPool
) -> tuple[SearchOutput, _RulePass]:
    frequent = space._replace(order=space.order[query.count_bounds[space.order] >= count])
    rows, item_counts = encode_baskets(frequent, count, pool, full_rows=True), space.baskets.item_counts
    ratios = np.array([*query.confidence.as_integer_ratio(), *query.lift.as_integer_ratio()], np.int64)
    limits = space.baskets.basket_count, count, leverage, max_left, max_visits, ratios
    constraints = query.left, query.union, query.may_be_left, query.may_be_right, item_counts, space.ancestors
    passes = []

    def run_search(shared: SearchState, scratch: Scratch, output: Int32s, *_resume: int) -> tuple[int, int]:
        latest, covered = np.full(len(item_counts), -1, np.int32), np.zeros(len(item_counts) + 1, np.bool_)
        passes.append(_RulePass(*limits, *constraints, allocate_heap(query.k), latest, covered, np.zeros(2, np.int64)))
        return _search_roots(rows, passes[-1], shared, scratch, output), -1

    result = search_in_order(run_search, rows, pool)
    if passes[-1].stats[_VISITED] > query.max_visits:
        raise VisitLimitError
    return result, passes[-1]


def _sort_rules(output: SearchOutput, space: SearchSpace, query: RuleQuery, pool: ThreadPool) -> TopRules:
    headers, lists = output_buffer.read_records(output, _HEADER_SIZE, pool)
    counts, left_counts, right = headers[_COUNT], headers[_LEFT_COUNT], headers[_RIGHT]
    leverage = counts.astype(np.int64) * space.baskets.basket_count - left_counts * space.baskets.item_counts[right]
    order = np.lexsort((left_counts, headers[LENGTH], -leverage)).astype(np.int32)
    return TopRules(lists, right, counts, left_counts, order[headers[_MATCHES][order] > 0][: query.k])


def _compute_min_count(leverage: int, total: int) -> int:
    """Return the minimum count c that can reach `leverage`, which is at most c × (total − c)."""
    return (total - math.isqrt(total * total - 4 * leverage)) // 2


@kernel
def _search_roots(rows: RankedRows, state: _RulePass, shared: SearchState, scratch: Scratch, output: Int32s) -> int:
    used = 0
    for _ in range(len(rows.codes)):
        root = claim_root(shared, True)
        status, end = _search_root(rows, state, shared, scratch, output, used, root)
        finish_root(shared, root, 0, used, end, 0)
        if status != DONE:
            return status
        used = end
    return DONE


@subroutine
def _search_root(
    rows: RankedRows, state: _RulePass, shared: SearchState, scratch: Scratch, output: Int32s, used: int, root: int
) -> tuple[int, int]:
    frames, extensions = scratch.frames, scratch.extensions
    if db.open_root(rows, scratch, root) != DONE:
        return NEEDS_SCRATCH, used
    depth = 0
    while depth >= 0:
        current = frames[depth, db.NEXT]
        if current == frames[depth, db.LAST]:
            depth -= 1
            continue
        frames[depth, db.NEXT] += 1
        min_count = max(state.min_count, state.heap[0, SCORE] // state.total)
        code = scratch.path[depth] = rows.codes[extensions[current, db.ITEM]]
        if extensions[current, db.SUPPORT] < min_count or not state.may_be_left[code]:
            continue
        state.stats[_VISITED] += 1
        if atomic_load(shared.stop_flag) or state.stats[_VISITED] > state.max_visits:
            return STOPPED, used
        status = db.count_extensions(rows, scratch, depth, current, frames[depth, db.END], min_count, -1)
        if status != DONE:
            return status, used
        used = _evaluate_frame(rows.codes, state, scratch, depth + 1, extensions[current, db.ITEM], output, used)
        if used < 0:
            return NEEDS_OUTPUT, 0
        if frames[depth + 1, db.LAST] == frames[depth + 1, db.FIRST]:
            continue
        if depth + 1 >= state.max_left:
            state.stats[_TRUNCATED] = 1
            continue
        status = db.open_frame(rows, scratch, depth, current)
        if status != DONE:
            return status, used
        depth += 1
    return DONE, used


@subroutine
def _evaluate_frame(
    codes: Int32s, state: _RulePass, scratch: Scratch, depth: int, item: int, output: Int32s, used: int
) -> int:
    """Write the rules of the frame's antecedent, and keep the extensions that longer antecedents may need.

    An extension's MARK is the number of counterexamples of the rule to it, or 0 once no longer antecedent can qualify.
    An item that removes no counterexample makes this rule and all longer ones redundant.
    """
    frames, extensions, total = scratch.frames, scratch.extensions, state.total
    left_count, has_open = frames[depth, db.BASKETS], False
    cursor = last = frames[depth, db.FIRST]
    for extension in range(cursor, frames[depth, db.END]):
        other, count = extensions[extension, db.ITEM], extensions[extension, db.SUPPORT]
        right, failures = codes[other], left_count - count
        threshold = max(state.min_leverage, state.heap[0, SCORE])
        is_open = other != item and state.may_be_right[right] and failures < extensions[extension, db.MARK]
        is_open = is_open and count * (total - state.item_counts[right]) >= threshold
        if is_open and count * total - left_count * state.item_counts[right] >= threshold:
            used = _try_add_rule(state, scratch.path, depth, right, count, left_count, output, used)
            if used < 0:
                return used
        if failures and (is_open or other < item):
            extensions[extension, db.MARK] = failures if is_open else 0
            db.move_extension(extensions, extension, cursor)
            cursor += 1
            last += other < item
            has_open |= is_open
    frames[depth, db.LAST], frames[depth, db.END] = last if has_open else frames[depth, db.FIRST], cursor
    return used


@subroutine
def _try_add_rule(
    state: _RulePass, path: Int32s, length: int, right: Integer, count: int, left_count: int, output: Int32s, used: int
) -> int:
    """Write the rule if strong and nonredundant. One that fails the templates may still make others redundant."""
    right_count, ratios = state.item_counts[right], state.ratios
    leverage, tie = count * state.total - left_count * right_count, -(length << 32) - left_count
    if not (
        is_better(state.heap, 0, leverage, tie)
        and is_ratio_at_least(count, left_count, ratios[0], ratios[1])
        and is_ratio_at_least(count * state.total, left_count * right_count, ratios[2], ratios[3])
    ):
        return used
    _mark_covered(state, path, length, True)
    is_redundant = _is_dominated(state, right, count, left_count, output)
    _mark_covered(state, path, length, False)
    if is_redundant:
        return used
    if used + _HEADER_SIZE + length > len(output):
        return -1
    path[length] = right
    matches = is_match(state.left, path, 0, length) and is_match(state.union, path, 0, length + 1)
    output[used + LENGTH], output[used + _COUNT], output[used + _LEFT_COUNT] = length, count, left_count
    output[used + _RIGHT], output[used + _MATCHES], output[used + _LINK] = right, matches, state.latest[right]
    write_sorted(path, length, output, used + _HEADER_SIZE, False)
    state.latest[right] = used
    if matches:
        replace_min(state.heap, leverage, tie)
    return used + _HEADER_SIZE + length


@subroutine
def _mark_covered(state: _RulePass, path: Int32s, length: int, is_covered: bool) -> None:
    for index in range(length):
        state.covered[path[index]] = is_covered
        for level in range(state.ancestors.shape[1]):
            state.covered[state.ancestors[path[index], level]] = is_covered


@subroutine
def _is_dominated(state: _RulePass, right: Integer, count: int, left_count: int, output: Int32s) -> bool:
    """Return whether a rule from covered items is as confident. Unlink records below the heap's minimum."""
    record, newer = np.int64(state.latest[right]), np.int64(-1)
    while record >= 0:
        other_count, other_left = np.int64(output[record + _COUNT]), np.int64(output[record + _LEFT_COUNT])
        if newer >= 0 and other_count * state.total - other_left * state.item_counts[right] < state.heap[0, SCORE]:
            output[newer + _LINK] = output[record + _LINK]
        else:
            newer = record
            if other_count >= count and other_count * left_count >= count * other_left:
                position, end = record + _HEADER_SIZE, record + _HEADER_SIZE + output[record + LENGTH]
                while position < end and state.covered[output[position]]:
                    position += 1
                if position == end:
                    return True
        record = np.int64(output[record + _LINK])
    return False
