"""Benchmarks sequential patterns against rusket, which supports one item per event."""

import gzip
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import rusket

from benchmarks.harness import Case, Job, get_data_path, make_query_runner


def _load_spmf(name: str) -> pd.DataFrame:
    with gzip.open(get_data_path(f"{name}.txt.gz"), "rt") as file:
        lines = [[item for item in map(int, line.split()) if item >= 0] for line in file]
    rows = [(number, position, item) for number, line in enumerate(lines) for position, item in enumerate(line)]
    return pd.DataFrame(rows, columns=["sequence", "time", "item"])


def _load_spmf_as_text(name: str) -> pd.DataFrame:
    frame = _load_spmf(name)
    return frame.assign(item="word " + frame["item"].astype(str))


def _generate_clickstream(visit_count: int, page_count: int) -> pd.DataFrame:
    """Return a time-ordered web log. With probability 0.7, the next page is one of the current page's three links."""
    random = np.random.default_rng(1)
    links = (page_count * random.random((page_count, 3)) ** 2).astype(np.int64)
    path = np.empty((24, visit_count), np.int64)
    for step in range(len(path)):
        random_pages = (page_count * random.random(visit_count) ** 3).astype(np.int64)
        followed = links[path[step - 1], random.integers(0, 3, visit_count)] if step else random_pages
        path[step] = np.where(random.random(visit_count) < 0.7, followed, random_pages)
    seconds = random.integers(0, 30 * 86_400, visit_count) + random.integers(1, 90, path.shape).cumsum(axis=0)
    steps, sequence_ids = np.nonzero(np.arange(len(path))[:, None] < random.geometric(0.12, visit_count))
    times = pd.to_datetime(seconds[steps, sequence_ids], unit="s")
    frame = pd.DataFrame({"sequence": sequence_ids, "time": times, "item": path[steps, sequence_ids]})
    return frame.sort_values("time", ignore_index=True)


def _generate_strings(sequence_count: int, length: int) -> pd.DataFrame:
    """Return dense sequences of four symbols, as in DNA."""
    sequence_ids, positions = np.divmod(np.arange(sequence_count * length), length)
    items = np.random.default_rng(2).choice(list("ACGT"), sequence_count * length)
    return pd.DataFrame({"sequence": sequence_ids, "time": positions, "item": items})


def _mine_with_rusket(min_count: int, frame: pd.DataFrame) -> pd.DataFrame:
    miner = rusket.PrefixSpan.from_transactions(frame, "sequence", "item", time_col="time", min_support=min_count)
    return miner.mine()


def _mine_with_rusket_csr(min_count: int, frame: pd.DataFrame) -> pd.DataFrame:
    """Skip rusket's loader, which maps items in Python. Integer items need no mapping in either direction."""
    sequence_ids, items, mapping = frame["sequence"].to_numpy(), frame["item"], None
    if not pd.api.types.is_integer_dtype(items):
        items, names = pd.factorize(items)
        mapping = dict(enumerate(names))
    indices = np.asarray(items, np.uint32)[np.lexsort((frame["time"].to_numpy(), sequence_ids))]
    starts = np.append(0, np.bincount(sequence_ids).cumsum()).astype(np.uintp)
    return rusket.PrefixSpan((starts, indices), min_count, item_mapping=mapping).mine()


def _check_patterns(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    patterns = (tuple(item for (item,) in events) for events in actual["sequence"].tolist())
    assert len(actual) == len(expected), (len(actual), len(expected))
    assert dict(zip(patterns, actual["count"], strict=True)) == dict(
        zip(map(tuple, expected["sequence"]), expected["support"], strict=True)
    )


def _make_case(name: str, make_input: Callable[[], pd.DataFrame], min_count: int, held_out: bool = False) -> Case:
    run_dmql = make_query_runner(f"mine sequences from t with count {min_count}")
    return Case(
        f"{name} at {min_count:,}",
        make_input,
        run_dmql,
        {"rusket": partial(_mine_with_rusket, min_count), "rusket on CSR": partial(_mine_with_rusket_csr, min_count)},
        _check_patterns,
        held_out,
    )


JOBS = (
    Job(
        "Sequences",
        8,
        (
            _make_case("LEVIATHAN", partial(_load_spmf, "LEVIATHAN"), 59),
            _make_case("SIGN", partial(_load_spmf, "SIGN"), 146),
            _make_case("30,000 visits, timestamps", partial(_generate_clickstream, 30_000, 2_000), 15),
            _make_case("LEVIATHAN, text items", partial(_load_spmf_as_text, "LEVIATHAN"), 117, held_out=True),
            _make_case("SIGN, text items", partial(_load_spmf_as_text, "SIGN"), 73, held_out=True),
            _make_case("2,000 strings of four letters", partial(_generate_strings, 2_000, 30), 700, held_out=True),
        ),
    ),
)
