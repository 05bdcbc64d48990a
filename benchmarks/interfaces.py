"""`python -m benchmarks.interfaces`: times statements through Python, `dmql -c` and the browser page.

Python returns a frame, in a warm process. `dmql -c` starts a process for each statement, on one workspace, and writes
every row as CSV. The page is timed from Run until its first rows and its chart are drawn, against a warm server.
Run it twice after installing, since kernels that only the large inputs need compile in the first run.
"""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from playwright.sync_api import Page, Response, sync_playwright

import dmql
from benchmarks.interface_inputs import EXTENDED_INPUTS, INPUTS, BenchmarkInput

type StatementRunner = Callable[[str], float]
"""Returns the statement's seconds, or raises `StatementError`."""

_DMQL = (sys.executable, "-m", "dmql")
_TIMEOUT_SECONDS = 120
_WARM_UP_SIZE = 400
_NEXT_PAINT = "() => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"


class StatementError(Exception):
    pass


@contextmanager
def _open_python() -> Iterator[StatementRunner]:
    def time_statement(statement: str) -> float:
        start = perf_counter()
        try:
            connection.execute(statement).to_pandas()
        except dmql.Error as error:
            raise StatementError(error.message) from None
        return perf_counter() - start

    with dmql.connect(timeout=_TIMEOUT_SECONDS) as connection:
        yield time_statement


@contextmanager
def _open_command_line() -> Iterator[StatementRunner]:
    def time_statement(statement: str) -> float:
        command = [*_DMQL, "--quiet", "--format", "csv", "--workspace", "workspace.duckdb", "-c", statement]
        start = perf_counter()
        process = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
        if process.returncode:
            raise StatementError(process.stderr.partition("\n")[0].removeprefix("error: "))
        return perf_counter() - start

    yield time_statement


@contextmanager
def _open_browser() -> Iterator[StatementRunner]:
    environment = os.environ | {"XDG_STATE_HOME": str(Path.cwd())}
    with (
        subprocess.Popen([*_DMQL, "ui", "--no-browser"], env=environment, stdout=subprocess.PIPE, text=True) as server,
        ExitStack() as stack,
    ):
        stack.callback(server.terminate)
        playwright = stack.enter_context(sync_playwright())
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(_TIMEOUT_SECONDS * 1_000)
        page.goto(re.search(r"http://\S+", server.stdout.readline())[0])
        responses: dict[str, Response] = {}
        page.on("response", lambda response: responses.update({response.url.rpartition("/")[2]: response}))
        yield partial(_time_cell, page, responses)


def _time_cell(page: Page, responses: dict[str, Response], statement: str) -> float:
    """`responses` receives the last response of each endpoint."""

    def wait_for_response(endpoint: str) -> Response:
        return responses.get(endpoint) or page.wait_for_event("response", lambda other: other.url.endswith(endpoint))

    page.get_by_label("Statements", exact=True).first.fill(statement)
    responses.clear()
    start = perf_counter()
    page.keyboard.press("Control+Enter")
    run = wait_for_response("run_cell").json()
    if run["error"]:
        raise StatementError(run["error"]["message"])
    output = run["outputs"][-1]
    if output["tables"] and output["text"] is None:
        if not (chart := wait_for_response("get_chart")).ok:
            raise StatementError(f"the chart failed with status {chart.status}")
        if chart.json():
            page.wait_for_function(
                "() => document.querySelector('.chart figure') && "
                "[...document.querySelectorAll('.chart .canvas')].every((canvas) => canvas.style.height)"
            )
        if output["tables"][0]["row_count"]:
            page.wait_for_function("() => document.querySelector('.ag-row [col-id=\"0\"]')?.textContent")
    page.evaluate(_NEXT_PAINT)
    return perf_counter() - start


_INTERFACES = {"python": _open_python, "command": _open_command_line, "browser": _open_browser}
_HEADINGS = {"python": "Python, s", "command": "`dmql -c`, s", "browser": "Browser, s"}


def _write_tables(source: BenchmarkInput, size: int, statements: Sequence[str]) -> str:
    """Return the script that loads the tables."""
    tables = source.generate(size)
    for name, frame in tables.items():
        frame.to_parquet(f"{name}.parquet")
    if any("shop.sqlite" in statement for statement in statements):
        with closing(sqlite3.connect("shop.sqlite")) as shop:
            tables["t"].to_sql("t", shop, index=False, if_exists="replace")
    return "; ".join(f"load '{name}.parquet' as {name}" for name in tables)


def _select_statements(statements: Sequence[str], pattern: str) -> list[str]:
    """Return the statements that contain `pattern`, with those that make the named results that they use."""
    selected = [statement for statement in statements if pattern in statement]
    names = set(re.findall(r"(?:predict|evaluate|drill through|export model) (\w+)", " ".join(selected)))
    return [text for text in statements if text in selected or any(f" as {name} " in text for name in names)]


def _format_timing(runner: StatementRunner, statement: str) -> str:
    try:
        return f"{runner(statement):.2f}"
    except StatementError as error:
        return f"**{error}**"


def _print_input_report(source: BenchmarkInput, runners: dict[str, StatementRunner], arguments: Namespace) -> None:
    statements = _select_statements(source.statements, arguments.pattern)
    sizes = [size for size in source.sizes if arguments.input in source.name.format(size)]
    if not (statements and sizes):
        return
    # This imports the modules and loads the kernels of the processes that stay.
    for statement in (_write_tables(source, _WARM_UP_SIZE, statements), *statements):
        for name in runners.keys() - {"command"}:
            _format_timing(runners[name], statement)
    for size in (round(size * arguments.scale) for size in sizes):
        headings = " | ".join(_HEADINGS[name] for name in runners)
        print(f"\n### {source.name.format(size)}\n\n| Statement | {headings} |\n|---|{'---:|' * len(runners)}")
        for statement in (_write_tables(source, size, statements), *statements):
            timings = " | ".join(_format_timing(runner, statement) for runner in runners.values())
            print(f"| `{statement}` | {timings} |", flush=True)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.interfaces")
    parser.add_argument("-k", dest="pattern", default="", help="run only statements that contain PATTERN")
    parser.add_argument("--input", default="", help="run only inputs whose heading contains INPUT")
    parser.add_argument("--interfaces", nargs="+", choices=_INTERFACES, default=list(_INTERFACES))
    parser.add_argument("--scale", type=float, default=1, help="multiplier for each input's size, to measure scaling")
    parser.add_argument("--extended", action="store_true", help="also run the other statements, and extreme shapes")
    arguments = parser.parse_args()
    # Otherwise a kernel that is not compiled yet would be interpreted, or compile during later timings.
    os.environ["DMQL_WAIT_FOR_COMPILER"] = "1"
    with TemporaryDirectory() as directory, chdir(directory), ExitStack() as stack:
        runners = {name: stack.enter_context(_INTERFACES[name]()) for name in arguments.interfaces}
        for source in INPUTS + EXTENDED_INPUTS * arguments.extended:
            _print_input_report(source, runners, arguments)


if __name__ == "__main__":
    main()
