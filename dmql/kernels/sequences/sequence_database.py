"""Builds the sequence database that PrefixSpan reads from (sequence, time, item) triples."""

from typing import NamedTuple

import numpy as np

from dmql.common.array_types import Bytes, Int32s, Int64s
from dmql.kernels.jit import END_OF_ROW, kernel, subroutine

_MAX_INSERTION_SORT = 100


class SequenceEvents(NamedTuple):
    """An event is the itemset of one sequence at one time. Events are ordered by sequence, then time.

    Event e holds the distinct, ascending items `items[starts[e]:starts[e + 1]]`, and may be empty.
    """

    sequence_ids: Int32s
    times: Int32s
    starts: Int64s
    items: Int32s
    item_counts: Int64s
    """For each item, the number of sequences that contain it."""


class EventGaps(NamedTuple):
    """A pattern's event that follows event e lies from `starts[e]` to `ends[e]`, inclusive. Both are nondecreasing."""

    starts: Int32s
    ends: Int32s


NO_GAPS = EventGaps(np.empty(0, np.int32), np.empty(0, np.int32))


class SequenceRows(NamedTuple):
    """The frequent items of each sequence in order, delimited by END_OF_ROW on both sides."""

    cells: Int32s
    events: Int32s
    """The event of each cell."""
    sequence_ids: Int32s
    """The sequence of each event."""
    span_ends: Int32s
    """For each event, the last event of any pattern that starts there. Empty if there is no maximum span."""
    gaps: EventGaps
    starts: Int64s
    occurrences: Int32s
    """The (cell, row) pairs of item i are `occurrences[starts[i]:starts[i + 1]]`."""
    is_simple: bool
    """Whether every event has at most one frequent item."""


def group_events(ids: Int32s, times: Int32s, items: Int32s, sequence_count: int, item_count: int) -> SequenceEvents:
    """Group the triples into events. A negative ID or time is skipped; a negative item still makes an event."""
    bounds, packed = np.zeros(sequence_count + 2, np.int64), np.empty(len(ids), np.int64)
    _sort_by_sequence(ids, times, items, bounds, packed)
    bounds = bounds[:-1]
    for sequence in np.flatnonzero(np.diff(bounds) > _MAX_INSERTION_SORT).tolist():
        packed[bounds[sequence] : bounds[sequence + 1]].sort()
    event_ids, event_times, distinct_items = np.empty((3, bounds[-1]), np.int32)
    starts, item_counts = np.zeros(bounds[-1] + 1, np.int64), np.zeros(item_count, np.int64)
    events = SequenceEvents(event_ids, event_times, starts, distinct_items, item_counts)
    count = _merge_events(bounds, packed, events, np.full(item_count, -1, np.int32))
    distinct_items = distinct_items[: starts[count]]
    return SequenceEvents(event_ids[:count], event_times[:count], starts[: count + 1], distinct_items, item_counts)


def build_sequence_rows(
    events: SequenceEvents, min_count: int, last_times: Int64s | None, gaps: EventGaps
) -> SequenceRows:
    """Return the rows of frequent items. `last_times` maps each time to the last within the maximum span."""
    is_frequent = events.item_counts >= min_count
    size = len(events.items) + (int(events.sequence_ids[-1]) + 1 if len(events.sequence_ids) else 0) + 2
    cells, cell_events = np.empty((2, size), np.int32)
    starts = np.zeros(len(is_frequent) + 2, np.int64)
    size, is_simple = _fill_rows(events, is_frequent.view(np.uint8), cells, cell_events, starts)
    cells, cell_events = cells[:size], cell_events[:size]
    np.cumsum(starts, out=starts)
    occurrences = np.empty((starts[-1], 2), np.int32)
    _fill_occurrences(cells, starts[1:], occurrences)
    span_ends = np.empty(0 if last_times is None else len(events.sequence_ids), np.int32)
    if last_times is not None:
        _find_span_ends(events, last_times, span_ends)
    return SequenceRows(cells, cell_events, events.sequence_ids, span_ends, gaps, starts[:-1], occurrences, is_simple)


@kernel
def _sort_by_sequence(ids: Int32s, times: Int32s, items: Int32s, bounds: Int64s, packed: Int64s) -> None:
    """Counting-sort the triples by sequence into `packed`, with the time in the high bits above the item."""
    for row in range(len(ids)):
        if ids[row] >= 0 and times[row] >= 0:
            bounds[ids[row] + 2] += 1
    for index in range(2, len(bounds)):
        bounds[index] += bounds[index - 1]
    for row in range(len(ids)):
        if ids[row] >= 0 and times[row] >= 0:
            packed[bounds[ids[row] + 1]] = (np.int64(times[row]) << 32) + items[row] + 1
            bounds[ids[row] + 1] += 1


@kernel
def _merge_events(bounds: Int64s, packed: Int64s, events: SequenceEvents, last_sequences: Int32s) -> int:
    count = size = 0
    for sequence in range(len(bounds) - 1):
        words, previous = packed[bounds[sequence] : bounds[sequence + 1]], -1
        _sort_by_insertion(words)
        for word in words:
            time, item = word >> 32, (word & 0xFFFF_FFFF) - 1
            if time != previous >> 32:
                events.sequence_ids[count], events.times[count] = sequence, time
                count += 1
            if item >= 0 and word != previous:
                events.items[size] = item
                size += 1
                events.item_counts[item] += last_sequences[item] != sequence
                last_sequences[item] = sequence
            events.starts[count], previous = size, word
    return count


@subroutine
def _sort_by_insertion(words: Int64s) -> None:
    """Sort `words` in place. This takes one pass for long sequences, which are already sorted."""
    for last in range(1, len(words)):
        word, index = words[last], last
        while index and words[index - 1] > word:
            words[index] = words[index - 1]
            index -= 1
        words[index] = word


@kernel
def _fill_rows(
    events: SequenceEvents, is_frequent: Bytes, cells: Int32s, cell_events: Int32s, sizes: Int64s
) -> tuple[int, bool]:
    size, is_simple = 0, True
    for event in range(len(events.sequence_ids)):
        if event == 0 or events.sequence_ids[event] != events.sequence_ids[event - 1]:
            cells[size] = cell_events[size] = END_OF_ROW
            size += 1
        first = size
        for position in range(events.starts[event], events.starts[event + 1]):
            item = events.items[position]
            cells[size], cell_events[size] = item, event
            size += int(is_frequent[item] > 0)
            # The offset of 2 makes `_fill_occurrences` leave each start at its item's index.
            sizes[item + 2] += is_frequent[item]
        is_simple &= size - first < 2
    cells[size] = cell_events[size] = END_OF_ROW
    return size + 1, is_simple


@kernel
def _fill_occurrences(cells: Int32s, cursors: Int64s, occurrences: Int32s) -> None:
    row = 0
    for position in range(len(cells)):
        item = cells[position]
        row += item < 0
        if item >= 0:
            occurrences[cursors[item], 0], occurrences[cursors[item], 1] = position, row
            cursors[item] += 1


@kernel
def _find_span_ends(events: SequenceEvents, last_times: Int64s, span_ends: Int32s) -> None:
    ids, times = events.sequence_ids, events.times
    last = 0
    for event in range(len(ids)):
        last = max(last, event)
        while last + 1 < len(ids) and ids[last + 1] == ids[event]:
            if times[last + 1] > last_times[times[event]]:
                break
            last += 1
        span_ends[event] = last
