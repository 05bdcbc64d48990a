"""Benchmarks `load` against DuckDB's default `read_csv`. Both create a table in a new database."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

import dmql
from benchmarks.harness import Case, Job, get_data_path

_ROWS = 1_000_000
_INTEGER, _PRICE = "(hash(i, {0}) % 1000)::int", "round((hash(i, {0}) % 100000) / 100, 2)"
_DAY = "date '2020-01-01' + (hash(i, 1) % 1500)::int"
_REGION = "['north', 'south', 'east', 'west'][1 + (hash(i, 2) % 4)::int]"
_CUSTOMER = "'customer number ' || hash(i, 3) % 50000"
_MIXED = (
    f"i as id, {_INTEGER.format(4)} as quantity, {_PRICE.format(5)} as price, hash(i, 6) % 1000000007 / 1000000007 as "
    f"score, {_DAY} as day, timestamp '2020-01-01' + to_seconds((hash(i, 7) % 100000000)::int) as moment, "
    f"{_REGION} as region, {_CUSTOMER} as customer"
)


@cache
def _get_temp_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory()


def _make_csv_generator(name: str, columns: str, row_count: int = _ROWS, options: str = "header") -> Callable[[], Path]:
    def write_file() -> Path:
        path = Path(_get_temp_directory().name, name)
        duckdb.sql(f"copy (select {columns} from range({row_count}) as numbers(i)) to '{path}' ({options})")
        return path

    return write_file


def _make_csv_repeater(
    name: str, repeat_count: int, header_lines: int = 1, encoding: str = "utf-8"
) -> Callable[[], Path]:
    def write_file() -> Path:
        lines = get_data_path(name).read_text(encoding=encoding).splitlines(keepends=True)
        path = Path(_get_temp_directory().name, name)
        path.write_text("".join(lines[:header_lines] + lines[header_lines:] * repeat_count), encoding="utf-8")
        return path

    return write_file


def _load_with_dmql(path: Path) -> Any:
    with dmql.connect() as db:
        return db.execute("load :path as t; select count(*) from t", {"path": path}).to_arrow()[0][0].as_py()


def _load_with_duckdb(path: Path) -> Any:
    with duckdb.connect() as db:
        db.execute(f"set enable_progress_bar = false; create table t as select * from read_csv('{path}')")
        return db.sql("select count(*) from t").fetchall()[0][0]


def _check_row_count(actual: int, expected: int) -> None:
    """Compare only row counts, since the default reader misparses some values. The tests check dmql's values."""
    assert actual == expected


def _make_case(name: str, write_file: Callable[[], Path], *, held_out: bool = False) -> Case:
    return Case(name, write_file, _load_with_dmql, {"DuckDB": _load_with_duckdb}, _check_row_count, held_out)


_NUMBERS = ", ".join(f"{(_INTEGER, _PRICE)[n % 2].format(n)} as x{n}" for n in range(10))
_WIDE = ", ".join(f"{(_INTEGER, _PRICE, _REGION)[n % 3].format(n)} as x{n}" for n in range(200))
_EUROPEAN = (
    f"i as id, strftime({_DAY}, '%d.%m.%Y') as day, replace({_PRICE.format(5)}::text, '.', ',') as price, "
    f"{_INTEGER.format(4)} as quantity, {_REGION} as region, {_CUSTOMER} as customer"
)
_DIRTY = (
    f"i as id, case when i % 50 = 7 then 'NA' else {_PRICE.format(1)}::text end as price, {_REGION} as region, "
    f"case when i = {_ROWS - 1} then '2.6' else {_INTEGER.format(2)}::text end as quantity, "
    """'Zoë said, "' || i % 9000 || '"' as remark"""
)

JOBS = (
    Job(
        "Reading a CSV",
        1 / 2.5,
        (
            _make_case("2M rows of 8 mixed columns", _make_csv_generator("mixed.csv", _MIXED, 2 * _ROWS)),
            _make_case("1M rows of 10 numbers", _make_csv_generator("numbers.csv", _NUMBERS)),
            _make_case(
                "1M rows, decimal commas", _make_csv_generator("european.csv", _EUROPEAN, options="delimiter ';'")
            ),
            _make_case("20,000 rows of 200 columns", _make_csv_generator("wide.csv", _WIDE, 20_000)),
            _make_case("adult × 15, padded", _make_csv_repeater("adult.data", 15, header_lines=0)),
            _make_case("online retail", lambda: get_data_path("online_retail_2010-12.csv")),
            _make_case("telco churn × 50", _make_csv_repeater("telco_churn.csv", 50), held_out=True),
            _make_case(
                "superstore × 30, as UTF-8", _make_csv_repeater("superstore.csv", 30, encoding="cp1252"), held_out=True
            ),
            _make_case("1M rows with NA, quotes and a late fraction", _make_csv_generator("gaps.csv", _DIRTY)),
            _make_case(
                "500,000 mixed rows, gzipped", _make_csv_generator("mixed.csv.gz", _MIXED, _ROWS // 2), held_out=True
            ),
        ),
    ),
)
