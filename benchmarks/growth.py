"""Compares peak memory with pyfim's, and measures scaling from 1M to 10M rows. Requires Linux.

Each measurement runs in its own process, after a warm-up on a few rows. Memory excludes the input.
"""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd

from benchmarks import baskets
from benchmarks.harness import make_query_runner


def _read_status_megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def _measure_run(
    make_input: Callable[[], pd.DataFrame], workload: Callable[[pd.DataFrame], object] | str
) -> tuple[float, float]:
    run, frame = make_query_runner(workload) if isinstance(workload, str) else workload, make_input()
    run(frame.sample(3000, random_state=0) if "basket" not in frame else frame[frame["item"] == frame["item"][0]])
    Path("/proc/self/clear_refs").write_text("5")
    before, started = _read_status_megabytes("VmRSS"), perf_counter()
    run(frame)
    return perf_counter() - started, _read_status_megabytes("VmHWM") - before


def _measure_in_subprocess(*arguments: object) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure_run, *arguments).result()


def _generate_table(row_count: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    kinds = random.integers(4, size=row_count)
    numbers = {f"x{index}": random.normal(kinds * index % 3, 1) for index in range(4)}
    return pd.DataFrame({**numbers, "kind": pd.Categorical.from_codes(kinds, list("abcd"))})


def _run_pyfim(min_count: int, confidence_percent: int, frame: pd.DataFrame) -> pd.DataFrame:
    import fim

    from benchmarks.jobs.patterns import mine_pyfim_rules

    return mine_pyfim_rules(fim.fpgrowth, min_count, confidence_percent, frame)


def main() -> None:
    print("| Rules | dmql, MB | pyfim, MB | Ratio |\n|---|---:|---:|---:|")
    for name, min_count, confidence_percent in (("chess", 1_918, 90), ("mushroom", 813, 90), ("retail", 9, 50)):
        rules = f"mine associations from t with count {min_count} confidence {confidence_percent}% max_consequent 1"
        dmql_mb, pyfim_mb = (
            _measure_in_subprocess(partial(baskets.load_fimi, name), workload)[1]
            for workload in (rules, partial(_run_pyfim, min_count, confidence_percent))
        )
        case_name = f"{name} at {min_count:,}, {confidence_percent}%"
        print(f"| {case_name} | {dmql_mb:,.0f} | {pyfim_mb:,.0f} | {dmql_mb / pyfim_mb:.2f} |", flush=True)
    print("\n| Statement | 1M rows, s | 10M rows, s | 1M rows, MB | 10M rows, MB |\n|---|---:|---:|---:|---:|")
    for text, make_input, rows_per_unit in (
        ("mine associations from t with support 0.05% confidence 50%", baskets.generate_baskets, 10),
        ("compare t by kind", _generate_table, 1),
        ("classify t by kind using cart with max_depth 8 holdout 0", _generate_table, 1),
        ("cluster t into 4 with restarts 1", _generate_table, 1),
    ):
        small, large = (
            _measure_in_subprocess(partial(make_input, row_count // rows_per_unit), text)
            for row_count in (10**6, 10**7)
        )
        print(f"| `{text}` | {small[0]:.2f} | {large[0]:.2f} | {small[1]:,.0f} | {large[1]:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
