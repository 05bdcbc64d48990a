"""Benchmarks descriptions and cubes on a loaded table of ten million rows against a Polars frame."""

from benchmarks.harness import Job
from benchmarks.jobs.cubes import CUBE_CASES
from benchmarks.jobs.descriptions import CHARACTERIZE_CASES, COMPARE_CASES

_DESCRIPTIONS = (*CHARACTERIZE_CASES, *COMPARE_CASES)

JOBS = (
    Job(
        "a loaded table, first statement",
        2,
        tuple(case.to_table_case(is_first_statement=True) for case in (*_DESCRIPTIONS, *CUBE_CASES)),
    ),
    # A repeated cube would only read its cached cuboid.
    Job(
        "a loaded table, cached columns",
        2,
        tuple(case.to_table_case(is_first_statement=False) for case in _DESCRIPTIONS),
    ),
)
