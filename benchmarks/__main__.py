"""Prints a Markdown table for each job. A module of `benchmarks.jobs` lists its jobs in JOBS."""

import pkgutil
import statistics
import subprocess
import sys
from argparse import ArgumentParser
from importlib import import_module

from benchmarks import jobs
from benchmarks.harness import MIN_PEER_SECONDS, Job, MissingDataError, measure_case

_STANDALONE_BENCHMARKS = (
    "latencies",
    "growth",
    "widths",
    "interfaces",
    "explain",
    "model_accuracy",
    "outlier_accuracy",
    "change_accuracy",
    "recommendations",
    "start_up",
)


def main() -> None:
    modules = [module.name for module in pkgutil.iter_modules(jobs.__path__)]
    parser = ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("modules", nargs="*", metavar="MODULE", help=f"any of {', '.join(modules)}; default: all")
    parser.add_argument("-k", dest="pattern", default="", help="run only cases whose 'job: case' contains PATTERN")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--skip-held-out", action="store_true", help="skip the held-out inputs, for tuning")
    arguments = parser.parse_args()
    for module in arguments.modules or modules:
        for job in import_module(f"benchmarks.jobs.{module}").JOBS:
            cases = [case for case in job.cases if arguments.pattern in f"{job.name}: {case.name}"]
            cases = [case for case in cases if not (case.held_out and arguments.skip_held_out)]
            if cases:
                _print_job_report(Job(job.name, job.target, tuple(cases)), arguments.repeats)
    if not arguments.modules and not arguments.pattern:
        for name in _STANDALONE_BENCHMARKS:
            print(f"\n## {name}\n", flush=True)
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)


def _print_job_report(job: Job, repeats: int) -> None:
    print(f"\n### {job.name}\n\n| Case | dmql, s | Fastest peer | Peer, s | Ratio |\n|---|---:|---|---:|---:|")
    ratios = []
    for case in job.cases:
        name = case.name + (" (held out)" if case.held_out else "")
        try:
            timing = measure_case(case, repeats)
        except MissingDataError as error:
            print(f"| {name} | | {error} | | |")
            continue
        is_counted = timing.peer_seconds > MIN_PEER_SECONDS
        ratios += [timing.ratio] if is_counted else []
        ratio = f"{timing.ratio:.2f}×" if is_counted else f"({timing.ratio:.2f}×)"
        print(
            f"| {name} | {timing.dmql_seconds:.3f} | {timing.peer} | {timing.peer_seconds:.3f} | {ratio} |", flush=True
        )
    if ratios:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×; target {job.target:.3g}×.")


main()
