"""Brute-force sequential patterns, from every subsequence of every sequence."""

from collections import Counter
from itertools import combinations, pairwise, product


def list_patterns(events, max_gap=None, max_span=None, min_gap=None):
    """`events` are (time, items) in order. A pattern is a tuple of tuples of items.

    A gap is a number of events, or a duration such as `'2 days'` where the times are numbers of days.
    """

    def list_slacks(indices, gap):
        if isinstance(gap, int):
            return [gap - (after - before) for before, after in pairwise(indices)]
        days = float(gap.strip("'").split()[0])
        return [days - (events[after][0] - events[before][0]) for before, after in pairwise(indices)]

    patterns = set()
    for indices in _list_subsets(range(len(events))):
        if max_gap is not None and any(slack < 0 for slack in list_slacks(indices, max_gap)):
            continue
        if min_gap is not None and any(slack > 0 for slack in list_slacks(indices, min_gap)):
            continue
        if max_span is not None and events[indices[-1]][0] - events[indices[0]][0] > max_span:
            continue
        patterns.update(product(*(_list_subsets(sorted(events[index][1])) for index in indices)))
    return patterns


def find_frequent_sequences(
    sequences, count=1, max_gap=None, max_span=None, max_length=None, closed=False, maximal=False, min_gap=None
):
    """Return (pattern, count, support, confidence), in the order of a result."""
    counts = Counter(pattern for events in sequences for pattern in list_patterns(events, max_gap, max_span, min_gap))
    counts = {pattern: pattern_count for pattern, pattern_count in counts.items() if pattern_count >= count}
    retained = {pattern for pattern in counts if max_length is None or count_items(pattern) <= max_length}
    if closed or maximal:
        for superpattern, pattern_count in counts.items():
            subpatterns = list_patterns(list(enumerate(superpattern))) - {superpattern}
            retained -= {subpattern for subpattern in subpatterns if maximal or counts.get(subpattern) == pattern_count}
    return [
        (pattern, support, support / len(sequences), support / counts[pattern[:-1]] if pattern[:-1] else None)
        for pattern in sorted(
            retained, key=lambda pattern: (-counts[pattern], count_items(pattern), _list_steps(pattern))
        )
        for support in [counts[pattern]]
    ]


def count_items(pattern):
    return sum(map(len, pattern))


def _list_steps(pattern):
    return [(item, index == 0) for event in pattern for index, item in enumerate(event)]


def _list_subsets(elements):
    return [subset for length in range(1, len(elements) + 1) for subset in combinations(elements, length)]
