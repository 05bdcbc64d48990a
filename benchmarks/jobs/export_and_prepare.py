"""Benchmarks `prepare` and `export` against pandas."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

import dmql
from benchmarks.harness import Case, Job, get_data_path, make_query_runner

_DIRECTORY = TemporaryDirectory()
_STEPS = "fill age with median fill city with mode bin income into 5 using frequency normalize height using zscore"


def _generate_people(row_count: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.integers(18, 90, row_count).astype(float),
            "city": pd.Series([f"city {code}" for code in range(200)]).take(random.zipf(1.5, row_count) % 200).array,
            "income": random.lognormal(10, 1, row_count),
            "height": random.normal(170, 10, row_count),
        }
    )
    for name in ("age", "city"):
        frame[name] = frame[name].mask(random.random(row_count) < 0.1)
    return frame


def _prepare_with_pandas(frame: pd.DataFrame, *, deduplicate: bool) -> pd.DataFrame:
    frame = frame.drop_duplicates() if deduplicate else frame
    return frame.assign(
        age=frame["age"].fillna(frame["age"].median()),
        city=frame["city"].fillna(frame["city"].mode()[0]),
        income=pd.qcut(frame["income"], 5),
        height=(frame["height"] - frame["height"].mean()) / frame["height"].std(ddof=0),
    )


def _check_prepared(actual: pd.DataFrame, expected: pd.DataFrame) -> None:
    assert np.allclose(actual[["age", "height"]], expected[["age", "height"]])
    assert (actual["city"].array == expected["city"].array).all()
    # An edge belongs to the lower bin in pandas.
    assert (actual["income"].cat.codes.to_numpy() != expected["income"].cat.codes.to_numpy()).sum() <= 4


def _make_prepare_case(row_count: int, seed: int, *, deduplicate: bool = False, held_out: bool = False) -> Case:
    return Case(
        f"{row_count:,} rows, four steps{' after deduplicate' * deduplicate}",
        partial(_generate_people, row_count, seed),
        make_query_runner(f"prepare t as clean {'deduplicate' * deduplicate} {_STEPS}; from clean"),
        {"pandas": partial(_prepare_with_pandas, deduplicate=deduplicate)},
        _check_prepared,
        held_out,
    )


@cache
def _mine_rules(min_count: int, rule_count: int) -> tuple[pa.Table, pd.DataFrame]:
    text = f"load baskets :path as t; mine associations from t with count {min_count} confidence 10% top {rule_count}"
    rules = dmql.query(text, {"path": get_data_path("groceries.csv")}).to_arrow()
    return rules, pd.DataFrame(rules.to_pydict())


def _export_with_dmql(suffix: str, rules: tuple[pa.Table, pd.DataFrame]) -> Path:
    path = Path(_DIRECTORY.name, f"dmql.{suffix}")
    dmql.query("export t to :path with overwrite", {"path": path}, t=rules[0])
    return path


_PANDAS: dict[str, tuple[Callable[..., Any], Callable[..., pd.DataFrame]]] = {
    "csv": (partial(pd.DataFrame.to_csv, index=False), pd.read_csv),
    "json": (partial(pd.DataFrame.to_json, orient="records", double_precision=15), pd.read_json),
    "parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
    "xlsx": (
        partial(pd.DataFrame.to_excel, index=False, engine="xlsxwriter"),
        partial(pd.read_excel, engine="calamine"),
    ),
}


def _export_with_pandas(suffix: str, rules: tuple[pa.Table, pd.DataFrame]) -> Path:
    path = Path(_DIRECTORY.name, f"pandas.{suffix}")
    _PANDAS[suffix][0](rules[1], path)
    return path


def _check_files(suffix: str, actual: Path, expected: Path) -> None:
    measures = ["count", "support", "confidence", "lift"]
    assert np.allclose(*(_PANDAS[suffix][1](path)[measures] for path in (actual, expected)))


def _make_export_case(suffix: str, min_count: int, rule_count: int, *, held_out: bool = False) -> Case:
    peers = {"pandas": partial(_export_with_pandas, suffix)}
    make_input, check = partial(_mine_rules, min_count, rule_count), partial(_check_files, suffix)
    return Case(
        f"{rule_count:,} rules to {suffix}", make_input, partial(_export_with_dmql, suffix), peers, check, held_out
    )


JOBS = (
    Job(
        "prepare",
        2,
        (
            _make_prepare_case(2_000_000, 1),
            _make_prepare_case(1_000_000, 2, deduplicate=True),
            _make_prepare_case(5_000_000, 3, held_out=True),
        ),
    ),
    Job(
        "export",
        2,
        (
            _make_export_case("csv", 3, 200_000),
            _make_export_case("json", 3, 200_000),
            _make_export_case("parquet", 3, 200_000),
            _make_export_case("xlsx", 10, 10_000),
            _make_export_case("csv", 5, 100_000, held_out=True),
        ),
    ),
)
