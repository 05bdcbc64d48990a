"""Compares dmql with the fastest library for each job. Run `python -m benchmarks --help`."""

import os

# A warm-up run must leave its kernels compiled.
os.environ["DMQL_WAIT_FOR_COMPILER"] = "1"
