"""Every option and their combinations, against brute force."""

import random
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dmql
from dmql.kernels.sequences import containment, prefix_tree
from tests.mining.sequences.support import build_event_table
from tests.oracles.sequences import find_frequent_sequences
from tests.support import to_rows


@pytest.fixture(scope="module")
def threaded():
    """Even the smallest search runs on several threads, and outgrows each of its stacks."""
    with (
        patch.multiple(prefix_tree, _INITIAL_STACK_SIZE=1, _OCCURRENCES_PER_THREAD=1),
        patch.object(containment, "_NODES_PER_THREAD", 1),
        dmql.connect(threads=3) as connection,
    ):
        yield connection


def _generate_sequences(seed, max_event_size):
    """Return mutations of one sequence, so that long patterns are frequent and many are not closed."""
    rng = random.Random(seed)
    alphabet = "abcde"[: rng.randint(2, 5)]

    def draw_event():
        return set(rng.sample(alphabet, rng.randint(1, min(max_event_size, len(alphabet)))))

    base_events = [draw_event() for _ in range(rng.randint(2, (8, 5, 4)[max_event_size - 1]))]
    sequences = []
    for _ in range(rng.randint(1, 6)):
        events = [
            rng.choice([base_event, base_event, base_event, draw_event(), set()])
            for base_event in base_events
            if rng.random() < 0.9
        ]
        times = sorted(rng.sample(range(-3, 9), len(events)))
        sequences.append(list(zip(times, events, strict=True)) or [(0, set())])
    return sequences


def _register_sequences(connection, sequences, seed):
    triples = [
        (number, time, item)
        for number, events in enumerate(sequences)
        for time, items in events
        for item in sorted(items) or [None]
    ]
    if seed % 2:
        triples += triples[:2]
        random.Random(seed).shuffle(triples)
    connection.register("t", build_event_table(triples))


def _mine_sequences(connection, options, clauses=""):
    option_text = " ".join(f"{name} {value}" for name, value in options.items())
    result = connection.execute(f"mine sequences from t {clauses}" + (f" with {option_text}" if options else ""))
    return [(tuple(map(tuple, pattern)), *measures) for pattern, *measures in to_rows(result)]


_SEEDS, _WIDTHS = st.integers(0, 10**6), st.sampled_from([1, 2, 3])
_LIMITS = {"max_gap": st.integers(1, 3), "max_span": st.integers(0, 6), "max_length": st.integers(1, 4)}


@pytest.mark.slow
@pytest.mark.parametrize("family", [{}, {"closed": True}, {"maximal": True}], ids=str)
@pytest.mark.parametrize("limits", [{}, _LIMITS], ids=["free", "limited"])
@settings(max_examples=80)
@given(_SEEDS, _WIDTHS, st.integers(1, 3), st.data())
def test_with_a_support(threaded, family, limits, seed, max_event_size, count, data):
    options = {"count": count, **family, **data.draw(st.fixed_dictionaries({}, optional=limits))}
    sequences = _generate_sequences(seed, max_event_size)
    _register_sequences(threaded, sequences, seed)
    assert _mine_sequences(threaded, options) == find_frequent_sequences(sequences, **options)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    _SEEDS,
    _WIDTHS,
    st.integers(1, 12),
    st.fixed_dictionaries({}, optional={**_LIMITS, "closed": st.just(True), "count": st.integers(1, 3)}),
    st.integers(1, 3),
)
def test_the_most_frequent_are_the_first_of_the_full_result(threaded, seed, max_event_size, top, options, min_events):
    sequences = _generate_sequences(seed, max_event_size)
    _register_sequences(threaded, sequences, seed)
    condition = f"such that len(sequence) >= {min_events}" if min_events > 1 else ""
    expected = [row for row in find_frequent_sequences(sequences, **options) if len(row[0]) >= min_events]
    assert _mine_sequences(threaded, options, f"{condition} top {top}") == expected[:top]


@given(_SEEDS, _WIDTHS, st.fixed_dictionaries({"count": st.integers(1, 2)}, optional=_LIMITS))
def test_excluding_equals_mining_everything_and_then_filtering(threaded, seed, max_event_size, options):
    sequences = _generate_sequences(seed, max_event_size)
    _register_sequences(threaded, sequences, seed)
    expected = [
        row
        for row in find_frequent_sequences(sequences, **options)
        if not any("a" in draw_event for draw_event in row[0])
    ]
    assert _mine_sequences(threaded, options, "excluding 'a'") == expected


@settings(max_examples=60)
@given(
    _SEEDS,
    _WIDTHS,
    st.fixed_dictionaries({"count": st.integers(1, 3)}, optional={"max_length": st.integers(1, 4)}),
    st.sampled_from([3, 10_000]),
)
def test_search_by_item_masks(threaded, seed, max_event_size, options, top):
    sequences = _generate_sequences(seed, max_event_size)
    _register_sequences(threaded, sequences, seed)
    with patch.object(prefix_tree, "_MIN_MASKED_COUNT", 1):
        actual = _mine_sequences(threaded, options, f"top {top}")
    assert actual == find_frequent_sequences(sequences, **options)[:top]


def _contains_pattern(events, pattern):
    remaining = iter(events)
    return all(any(items.issuperset(event) for _, items in remaining) for event in pattern)


@pytest.mark.parametrize(("max_event_size", "max_event_count", "count"), [(1, 100, 36), (16, 9, 20)])
def test_item_masks_of_several_words(threaded, max_event_size, max_event_count, count):
    """There are over 64 frequent items, sequences per item, and cells per row."""
    rng = random.Random(0)
    items, weights = [f"i{number}" for number in range(75)], [4, 4] + [1] * 73
    sequences = [
        [
            (time, set(rng.choices(items, weights, k=rng.randint(1, max_event_size))))
            for time in range(rng.randint(1, max_event_count))
        ]
        for _ in range(130)
    ]
    _register_sequences(threaded, sequences, 1)
    actual = _mine_sequences(threaded, {"count": count})
    with patch.object(prefix_tree, "_should_use_masks", return_value=False):
        assert actual == _mine_sequences(threaded, {"count": count})
    assert len({pattern[-1][-1] for pattern, *_ in actual if len(pattern) > 1}) > 64
    for pattern, pattern_count, *_ in rng.sample(actual, 100):
        assert pattern_count == sum(_contains_pattern(events, pattern) for events in sequences)


_GAPS = {
    "min_gap": st.sampled_from([1, 2, "'0 days'", "'1.5 days'", "'2 days'"]),
    "max_gap": st.sampled_from([2, 3, "'2 days'", "'3.5 days'", "'5 days'"]),
}


@pytest.mark.slow
@settings(max_examples=120)
@given(
    _SEEDS,
    _WIDTHS,
    st.fixed_dictionaries({"count": st.integers(1, 2)}, optional={**_GAPS, "max_span": st.integers(3, 7)}),
    st.sampled_from([{}, {}, {"closed": True}, {"maximal": True}]),
    st.sampled_from(["date", "timestamp"]),
)
def test_gaps_in_events_and_in_days(threaded, seed, max_event_size, options, family, time_type):
    sequences = _generate_sequences(seed, max_event_size)
    _register_sequences(threaded, sequences, seed)
    over = f"over cast(date '2024-02-27' + position::integer as {time_type})"
    expected = find_frequent_sequences(sequences, **options, **family)
    assert _mine_sequences(threaded, options | family, f"of item per sequence {over}") == expected
