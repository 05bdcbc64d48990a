"""Searches depth-first for frequent sequences (PrefixSpan: Pei et al., 2001).

A pattern is extended by a step: an item that joins its last event, or one that follows it. A step's code is `2 * item +
follows`. Each pattern on the path has a projected database: the suffixes of its sequences, without the items that are
infrequent there. With a gap such an item can become frequent again, so the search uses the original rows.

A pattern's occurrences are the cells at which it can end, each with the last event that its span allows. In simple rows
with no gap or span, the first occurrence in each sequence is enough.

With few frequent items and no gap or span, `item_masks` replaces the projected databases.
"""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.kernels.jit import END_OF_ROW, Integer, atomic_add, atomic_load, kernel, subroutine
from dmql.kernels.sequences import item_masks
from dmql.kernels.sequences.item_masks import ItemMasks, MaskBuffers
from dmql.kernels.sequences.sequence_database import EventGaps, SequenceRows

NO_LIMIT = 2**31 - 2
# The status codes of `run_prefixspan`. The others are the index of the array that must grow to resume.
DONE, STOPPED = -1, -2
_FRAMES, _STEPS, _CELLS, _OCCURRENCES, _OUTPUT = range(5)
# The output columns. PARENT is the first item for a pattern of two items, else an earlier row.
PARENT, CODE, COUNT, LENGTH = range(4)
# The indices into `StepCounts.state`.
_DEPTH, USED, _JOB, _STAMP = range(4)
# The columns of a frame: one pattern on the path, with its steps from NEXT up to END. The TOPs are the first free
# offsets after its cells and its steps' occurrences.
_NEXT, _END, _NODE, _CELL_TOP, _OCCURRENCE_TOP = range(5)
# The columns of a step. Its occurrences go from FIRST up to LAST.
_CODE, _COUNT, _FIRST, _LAST = range(4)
# The columns of a job. It extends ITEM by the steps whose item modulo PARTS equals PART.
_ITEM, _ITEM_COUNT, _PART, _PARTS = range(4)
_REPORT_INTERVAL = 64
_COUNTING = np.int64(-1)


class SequenceLimits(NamedTuple):
    min_count: int
    max_patterns: int
    max_length: int = NO_LIMIT
    has_gap: bool = False
    has_span: bool = False
    tie_length: int = NO_LIMIT
    """A pattern longer than this needs a count above `min_count`."""
    closed_pruning: bool = False
    """Whether to prune subtrees without a closed pattern. This is unsound with a length, gap or span limit."""


class PrefixSpanState(NamedTuple):
    """The state that the threads of one search share."""

    jobs: Int64s
    job_counter: Int64s
    pattern_count: Int64s
    stop_flag: Int64s


class PathStacks(NamedTuple):
    """A thread's growable buffers. Row 1 of `cells` holds events, and row 1 of `occurrences` holds span ends."""

    frames: Int64s
    steps: Int64s
    cells: Int32s
    occurrences: Int32s
    output: Int32s


class StepCounts(NamedTuple):
    """A thread's arrays indexed by step code. Between patterns, `counts` and `sizes` are 0 and `cursors` is -1."""

    state: Int64s
    counts: Int32s
    sizes: Int32s
    stamps: Int64s
    cursors: Int32s
    touched: Int32s


def allocate_stacks(size: int) -> PathStacks:
    frames, steps = np.empty((size, 5), np.int64), np.empty((size, 4), np.int64)
    cells, occurrences = (np.empty((2, 16 * size), np.int32) for _ in range(2))
    return PathStacks(frames, steps, cells, occurrences, np.empty((size, 4), np.int32))


def grow_stack(stacks: PathStacks, index: int, limits: SequenceLimits) -> PathStacks:
    old = stacks[index]
    axis = int(index in (_CELLS, _OCCURRENCES))
    if old.shape[axis] >= NO_LIMIT:
        raise MemoryError
    shape = list(old.shape)
    # The search stops before it writes more patterns than this.
    capacity = limits.max_patterns + 2 * _REPORT_INTERVAL if index == _OUTPUT else NO_LIMIT
    shape[axis] = min(4 * shape[axis], capacity, NO_LIMIT)
    new = np.empty(shape, old.dtype)
    new[: old.shape[0], : old.shape[1]] = old
    return stacks._replace(**{PathStacks._fields[index]: new})  # type: ignore[arg-type]


def allocate_counters(item_count: int) -> StepCounts:
    counts, sizes, cursors, touched = np.zeros((4, 2 * item_count + 1), np.int32)
    cursors[:] = -1
    state = np.array([-1, 0, -1, 1], np.int64)
    return StepCounts(state, counts, sizes, np.zeros(len(counts), np.int64), cursors, touched)


@kernel
def run_prefixspan(
    rows: SequenceRows,
    masks: ItemMasks,
    limits: SequenceLimits,
    shared: PrefixSpanState,
    stacks: PathStacks,
    counters: StepCounts,
    buffers: MaskBuffers,
) -> int:
    """Process jobs until none is left. After growing a full stack, call it again to resume."""
    frames, steps, output, state = stacks.frames, stacks.steps, stacks.output, counters.state
    while True:
        if atomic_load(shared.stop_flag) or atomic_load(shared.pattern_count) > limits.max_patterns:
            return STOPPED
        depth = state[_DEPTH]
        if depth < 0:
            if state[_JOB] < 0:
                state[_JOB] = atomic_add(shared.job_counter, 1)
            if state[_JOB] >= len(shared.jobs):
                return DONE
            if not _start_job(rows, limits, shared.jobs[state[_JOB]], stacks):
                return _OCCURRENCES
            depth = state[_DEPTH] = 0
        step = frames[depth, _NEXT]
        if step == frames[depth, _END]:
            state[_DEPTH] -= 1
            if depth == 0:
                state[_JOB] = -1
            continue
        if state[USED] == len(output):
            return _OUTPUT
        if depth + 1 == len(frames):
            return _FRAMES
        job, code = shared.jobs[state[_JOB]], steps[step, _CODE]
        is_unprojected = depth == 0 or limits.has_gap
        cells, events = (rows.cells, rows.events) if is_unprojected else (stacks.cells[0], stacks.cells[1])
        is_assigned = depth != 1 or (code >> 1) % job[_PARTS] == job[_PART]
        if not is_assigned or (limits.closed_pruning and _can_prune(rows, limits, stacks, counters, cells, events)):
            frames[depth, _NEXT] += 1
            continue
        if depth + 1 < limits.max_length:
            if len(masks.items):
                status = _open_frame_by_masks(rows, masks, limits, stacks, depth, buffers)
            else:
                status = _open_frame(rows, limits, stacks, counters, cells, events)
            if status != DONE:
                return status
            frames[depth + 1, _NODE] = state[USED] if depth else job[_ITEM]
            state[_DEPTH] += 1
        frames[depth, _NEXT] += 1
        if depth or job[_PART] == 0:
            node = output[state[USED]]
            node[PARENT], node[CODE] = frames[depth, _NODE], code
            node[COUNT], node[LENGTH] = steps[step, _COUNT], depth + 1
            state[USED] += 1
            if state[USED] % _REPORT_INTERVAL == 0:
                atomic_add(shared.pattern_count, _REPORT_INTERVAL)


@subroutine
def _is_first_only(rows: SequenceRows, limits: SequenceLimits) -> bool:
    return rows.is_simple and not limits.has_gap and not limits.has_span


@subroutine
def _start_job(rows: SequenceRows, limits: SequenceLimits, job: Int64s, stacks: PathStacks) -> bool:
    """Initialize frame 0 as the empty pattern, with the job's item as its only step."""
    first, last = rows.starts[job[_ITEM]], rows.starts[job[_ITEM] + 1]
    if last - first > stacks.occurrences.shape[1]:
        return False
    size, last_row = 0, -1
    needs_all = not _is_first_only(rows, limits)
    for index in range(first, last):
        position, row = rows.occurrences[index, 0], rows.occurrences[index, 1]
        stacks.occurrences[0, size] = position
        stacks.occurrences[1, size] = rows.span_ends[rows.events[position]] if limits.has_span else NO_LIMIT
        # Reading the next cell here without a branch overlaps the cache misses of many rows.
        is_needed = (rows.cells[position + 1] != END_OF_ROW) | limits.closed_pruning
        size += ((row != last_row) | needs_all) & is_needed
        last_row = row
    frame, step = stacks.frames[0], stacks.steps[0]
    frame[_NEXT], frame[_END], frame[_NODE], frame[_CELL_TOP], frame[_OCCURRENCE_TOP] = 0, 1, 0, 0, size
    step[_CODE], step[_COUNT], step[_FIRST], step[_LAST] = 2 * job[_ITEM] + 1, job[_ITEM_COUNT], 0, size
    return True


@subroutine
def _open_frame_by_masks(
    rows: SequenceRows, masks: ItemMasks, limits: SequenceLimits, stacks: PathStacks, depth: int, buffers: MaskBuffers
) -> int:
    """Fill the next frame like `_open_frame`, in rank order. Only the items of the pattern's siblings are tested."""
    frame, child, steps = stacks.frames[depth], stacks.frames[depth + 1], stacks.steps
    last_code, occurrences = steps[frame[_NEXT], _CODE], stacks.occurrences[0]
    ends = occurrences[steps[frame[_NEXT], _FIRST] : steps[frame[_NEXT], _LAST]]
    sequence_count = item_masks.group_by_sequence(rows, ends, buffers)
    first, stop = (stacks.frames[depth - 1, _END], frame[_END]) if depth else (0, len(masks.items))
    min_count, end, top = limits.min_count + (depth + 2 > limits.tie_length), frame[_END], frame[_OCCURRENCE_TOP]
    for follows in range(int(rows.is_simple), 2):
        loaded_word = -1
        for candidate in range(first, stop):
            code = steps[candidate, _CODE] if depth else 2 * masks.items[candidate] + 1
            # An item can join the last event only if it could have replaced that event's last item.
            if code & 1 != follows | last_code & 1 or (not follows and code <= last_code):
                continue
            item, rank = code >> 1, masks.ranks[code >> 1]
            if rank >> 6 != loaded_word:
                loaded_word = rank >> 6
                item_masks.load_supporters(masks, follows, loaded_word, ends, sequence_count, buffers)
            count = item_masks.count_supporters(rank, sequence_count, buffers)
            if count < min_count:
                continue
            if end == len(steps):
                return _STEPS
            if top + rows.starts[item + 1] - rows.starts[item] > len(occurrences):
                return _OCCURRENCES
            steps[end, _CODE], steps[end, _COUNT], steps[end, _FIRST] = 2 * item + follows, count, top
            if depth + 2 < limits.max_length:
                top += item_masks.list_step_ends(masks, follows, rank, ends, sequence_count, buffers, occurrences[top:])
            steps[end, _LAST] = top
            end += 1
    child[_NEXT], child[_END], child[_OCCURRENCE_TOP] = frame[_END], end, top
    return DONE


@subroutine
def _open_frame(
    rows: SequenceRows, limits: SequenceLimits, stacks: PathStacks, counters: StepCounts, cells: Int32s, events: Int32s
) -> int:
    """Fill the next frame with the frequent steps from the current frame's next pattern."""
    depth = counters.state[_DEPTH]
    frame, child, steps = stacks.frames[depth], stacks.frames[depth + 1], stacks.steps
    first, last = steps[frame[_NEXT], _FIRST], steps[frame[_NEXT], _LAST]
    ends, span_ends = stacks.occurrences[0, first:last], stacks.occurrences[1, first:last]
    first_only, ids, gaps = _is_first_only(rows, limits), rows.sequence_ids, rows.gaps
    if first_only:
        touched, scanned = _count_suffix_items(ends, cells, counters)
    else:
        touched, scanned = _scan_suffixes(ids, gaps, ends, span_ends, cells, events, stacks, counters, _COUNTING)

    min_count = limits.min_count + (depth + 2 > limits.tie_length)
    end, top = frame[_END], frame[_OCCURRENCE_TOP]
    for code in counters.touched[:touched]:
        if counters.counts[code] >= min_count:
            size = counters.counts[code] if first_only else counters.sizes[code]
            if end < len(steps):
                step = steps[end]
                step[_CODE], step[_COUNT], step[_FIRST], step[_LAST] = code, counters.counts[code], top, top + size
            end, top = end + 1, top + size
        counters.counts[code] = counters.sizes[code] = 0
    child[_NEXT], child[_END], child[_CELL_TOP], child[_OCCURRENCE_TOP] = frame[_END], end, frame[_CELL_TOP], top
    if end > len(steps):
        return _STEPS
    if end == frame[_END] or (depth + 2 == limits.max_length and not limits.closed_pruning):
        return DONE
    if top >= stacks.occurrences.shape[1]:
        return _OCCURRENCES
    if frame[_CELL_TOP] + scanned + len(ends) + 2 > stacks.cells.shape[1]:
        return _CELLS

    for index in range(frame[_END], end):
        counters.cursors[steps[index, _CODE]] = steps[index, _FIRST]
    start = frame[_CELL_TOP]
    if first_only:
        child[_CELL_TOP] = _project_suffixes(ends, cells, stacks, counters, start, top)
    else:
        child[_CELL_TOP] = _scan_suffixes(ids, gaps, ends, span_ends, cells, events, stacks, counters, start)[1]
    for index in range(frame[_END], end):
        counters.cursors[steps[index, _CODE]] = -1
    return DONE


@subroutine
def _count_suffix_items(ends: Int32s, cells: Int32s, counters: StepCounts) -> tuple[int, int]:
    """Count each item's sequences after `ends`. Return the number of codes touched and of cells scanned."""
    counts, stamps, stamp = counters.counts, counters.stamps, counters.state[_STAMP]
    touched = scanned = 0
    for end in ends:
        stamp += 1
        position = end + 1
        # Unsigned indices avoid the check for a negative index.
        while cells[np.uint64(position)] != END_OF_ROW:
            code = np.uint32(2 * cells[np.uint64(position)] + 1)
            count = counts[code]
            counters.touched[np.uint64(touched)] = code
            touched += count == 0
            counts[code] = count + (stamps[code] != stamp)
            stamps[code] = stamp
            position += 1
        scanned += position - end - 1
    counters.state[_STAMP] = stamp
    return touched, scanned


@subroutine
def _project_suffixes(ends: Int32s, cells: Int32s, stacks: PathStacks, counts: StepCounts, top: int, sink: int) -> int:
    """Copy the frequent items after `ends`, and list each one's first occurrence per row. Return the new top.

    The loop is branch-free: discarded values go to the `sink` occurrence, or are overwritten.
    """
    copies, occurrences = stacks.cells[0], stacks.occurrences[0]
    cursors, stamps, stamp = counts.cursors, counts.stamps, counts.state[_STAMP]
    copies[top] = END_OF_ROW
    top += 1
    for end in ends:
        stamp += 1
        position = end + 1
        while cells[np.uint64(position)] != END_OF_ROW:
            item = cells[np.uint64(position)]
            code = np.uint32(2 * item + 1)
            cursor = cursors[code]
            is_first = (cursor >= 0) & (stamps[code] != stamp)
            stamps[code] = stamp
            occurrences[np.uint64(sink + is_first * (cursor - sink))] = top
            cursors[code] = cursor + is_first
            copies[np.uint64(top)] = item
            top += cursor >= 0
            position += 1
        copies[np.uint64(top)] = END_OF_ROW
        top += 1
    counts.state[_STAMP] = stamp
    return top


@subroutine
def _scan_suffixes(
    sequence_ids: Int32s,
    gaps: EventGaps,
    ends: Int32s,
    span_ends: Int32s,
    cells: Int32s,
    events: Int32s,
    stacks: PathStacks,
    counters: StepCounts,
    top: Integer,
) -> tuple[int, int]:
    """Visit once each cell that can extend one of `ends`, by joining its event or by following it.

    If `top` is _COUNTING, count the steps, and return the number of codes touched and of cells scanned. Otherwise list
    the frequent steps' occurrences, copy their cells to `top` unless there is a gap, and return the new top. Only the
    last end that a cell is far enough from matters, since it is the nearest and has the latest span end.
    """
    has_gap = len(gaps.starts) > 0
    is_counting, is_copying = bool(top < 0), bool(top >= 0 and not has_gap)
    copies, copied_events = stacks.cells[0], stacks.cells[1]
    stamp, sequence, last_event, span_end = counters.state[_STAMP], -1, -1, -1
    touched = scanned = pending = 0
    for index in range(len(ends)):
        position, event = ends[index] + 1, events[ends[index]]
        if sequence_ids[event] != sequence:
            stamp, sequence, last_event, pending = stamp + 1, sequence_ids[event], -1, index
            if is_copying:
                # The delimiter before a row stores the event in which the pattern first ends.
                copies[top], copied_events[top] = END_OF_ROW, event
                top += 1
        stop = ends[index + 1] if index + 1 < len(ends) else NO_LIMIT
        joins = True
        while position <= stop and cells[np.uint64(position)] != END_OF_ROW:
            item, cell_event = cells[np.uint64(position)], events[np.uint64(position)]
            if has_gap:
                joins = cell_event == event
                while pending <= index and gaps.starts[events[ends[pending]]] <= cell_event:
                    span_end = span_ends[pending]
                    last_event, pending = min(span_end, gaps.ends[events[ends[pending]]]), pending + 1
            elif joins and cell_event != event:
                joins, span_end, last_event = False, span_ends[index], span_ends[index]
            follows = cell_event <= last_event
            if not (joins or follows) and (not has_gap or pending > index):
                break
            offset, should_copy = top if is_copying else position, False
            for code in range(2 * item + 1 - joins, 2 * item + 1 + follows):
                if is_counting:
                    touched = _count_step(counters, code, stamp, touched)
                elif counters.cursors[np.uint64(code)] >= 0:
                    cursor = counters.cursors[np.uint64(code)]
                    stacks.occurrences[0, np.uint64(cursor)] = offset
                    stacks.occurrences[1, np.uint64(cursor)] = span_end if code & 1 else span_ends[index]
                    counters.cursors[np.uint64(code)] = cursor + 1
                    should_copy = is_copying
            if should_copy:
                copies[np.uint64(top)], copied_events[np.uint64(top)] = item, cell_event
                top += 1
            position, scanned = position + 1, scanned + 1
    if is_copying:
        copies[top] = END_OF_ROW
    counters.state[_STAMP] = stamp
    return touched, scanned if is_counting else int(top + is_copying)


@subroutine
def _count_step(counters: StepCounts, code: int, stamp: int, touched: int) -> int:
    index = np.uint64(code)
    counters.touched[np.uint64(touched)] = code
    touched += counters.counts[index] == 0
    counters.counts[index] += counters.stamps[index] != stamp
    counters.sizes[index] += 1
    counters.stamps[index] = stamp
    return int(touched)


@subroutine
def _can_prune(
    rows: SequenceRows, limits: SequenceLimits, stacks: PathStacks, counters: StepCounts, cells: Int32s, events: Int32s
) -> bool:
    """Return whether one item can precede the next step in all its sequences, so that no descendant is closed.

    This is BIDE's BackScan (Wang and Han, 2004) on the last step alone, which is in the projected rows.
    """
    depth = counters.state[_DEPTH]
    step = stacks.steps[stacks.frames[depth, _NEXT]]
    ends, first_only = stacks.occurrences[0, step[_FIRST] : step[_LAST]], _is_first_only(rows, limits)
    if step[_CODE] & 1 and _has_backward_extension(rows.sequence_ids, first_only, ends, cells, events, counters):
        return True
    if first_only:
        return False
    # Look for an item that shares the step's event in every occurrence, and is not yet in that event.
    min_item = 0 if step[_CODE] & 1 else (stacks.steps[stacks.frames[depth - 1, _NEXT] - 1, _CODE] >> 1) + 1
    for index in range(len(ends)):
        counters.state[_STAMP] += 1
        position, survivors = ends[index] - 1, 0
        while cells[position] >= min_item and events[position] == events[ends[index]]:
            survivors += _mark_if_common(counters, cells[position], index == 0)
            position -= 1
        if not survivors:
            return False
    return True


@subroutine
def _has_backward_extension(
    sequence_ids: Int32s, first_only: bool, ends: Int32s, cells: Int32s, events: Int32s, counters: StepCounts
) -> bool:
    """Return whether the same step could precede the first end in every sequence."""
    for index in range(len(ends)):
        end = ends[index]
        if not first_only and index and sequence_ids[events[end]] == sequence_ids[events[ends[index - 1]]]:
            continue
        delimiter = end
        while cells[delimiter] != END_OF_ROW:
            delimiter -= 1
        counters.state[_STAMP] += 1
        survivors = 0
        for position in range(delimiter + 1, end):
            if first_only or events[position] != events[end]:
                follows = first_only or events[position] != events[delimiter]
                survivors += _mark_if_common(counters, 2 * cells[position] + follows, index == 0)
        if not survivors:
            return False
    return True


@subroutine
def _mark_if_common(counters: StepCounts, code: int, is_first_row: bool) -> bool:
    """Stamp `code` and return True if every row so far has contained it."""
    stamp = counters.state[_STAMP]
    if is_first_row or counters.stamps[code] == stamp - 1:
        counters.stamps[code] = stamp
        return True
    return False
