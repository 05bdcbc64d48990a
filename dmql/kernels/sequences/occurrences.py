"""Counts the sequences that contain each of some given patterns."""

import numpy as np

from dmql.common.array_types import Int32s, Int64s
from dmql.common.thread_pool import ThreadPool
from dmql.kernels.jit import kernel
from dmql.kernels.sequences.sequence_database import EventGaps, SequenceEvents

_PATTERNS_PER_JOB = 256


def count_occurrences(
    events: SequenceEvents, patterns: Int32s, gaps: EventGaps, window_ends: Int64s | None, pool: ThreadPool
) -> Int64s:
    """A row of `patterns` has `2 * item + 1` for an event's first item, `2 * item` for others, then -1s."""
    bounds = np.append(np.flatnonzero(np.diff(events.sequence_ids, prepend=-1)), len(events.sequence_ids))
    owners = np.repeat(np.repeat(np.arange(len(bounds) - 1), np.diff(bounds)), np.diff(events.starts))
    items, postings = np.divmod(np.unique(events.items.astype(np.int64) * len(bounds) + owners), len(bounds))
    # Only the sequences with a pattern's rarest item can contain it.
    frequencies = np.where(patterns < 0, len(bounds), events.item_counts[np.maximum(patterns, 0) >> 1])
    rarest = patterns[np.arange(len(patterns)), frequencies.argmin(axis=1)] >> 1
    ranges = np.searchsorted(items, np.column_stack([rarest, rarest + 1]))
    # For each event, the last time code of a pattern that starts there.
    deadlines = np.full(len(events.times), 2**31, np.int64) if window_ends is None else window_ends[events.times]
    counts = np.zeros(len(patterns), np.int64)

    def count_range(start: int, stop: int) -> None:
        rows, origins = slice(start, stop), np.empty((2, np.diff(bounds).max(initial=0)), np.int64)
        _count_matches(events, bounds, postings, deadlines, gaps, patterns[rows], ranges[rows], origins, counts[rows])

    pool.map_ranges(count_range, len(patterns), _PATTERNS_PER_JOB)
    return counts


@kernel
def _count_matches(
    events: SequenceEvents,
    bounds: Int64s,
    postings: Int64s,
    deadlines: Int64s,
    gaps: EventGaps,
    patterns: Int32s,
    ranges: Int64s,
    buffers: Int64s,
    counts: Int64s,
) -> None:
    """`origins[i]` is the latest first event of a match, of the pattern so far, that ends at event i; else -1."""
    origins, previous_origins, has_gap = buffers[0], buffers[1], len(gaps.starts) > 0
    for index in range(len(patterns)):
        for posting in range(ranges[index, 0], ranges[index, 1]):
            first, last = bounds[postings[posting]], bounds[postings[posting] + 1]
            for step in range(patterns.shape[1]):
                cell = patterns[index, step]
                if cell < 0:
                    break
                previous_event, pending = -1, first
                for event in range(first, last):
                    origin = previous_origins[event - first] = origins[event - first]
                    if step == 0:
                        origin = event
                    elif cell & 1:
                        while pending < event and (not has_gap or gaps.starts[pending] <= event):
                            if previous_origins[pending - first] >= 0:
                                previous_event = pending
                            pending += 1
                        origin = -1
                        if previous_event >= 0 and (not has_gap or event <= gaps.ends[previous_event]):
                            origin = previous_origins[previous_event - first]
                    origins[event - first] = -1
                    for position in range(events.starts[event], events.starts[event + 1]):
                        if events.items[position] == cell >> 1:
                            origins[event - first] = origin
            for event in range(first, last):
                if origins[event - first] >= 0 and events.times[event] <= deadlines[origins[event - first]]:
                    counts[index] += 1
                    break
