"""Times the browser page's start and first rows, and a first statement after installing against a warm one."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, sync_playwright

_REPEATS = 3
_LARGE_QUERY = "select range as n, 'item ' || range % 1000 as item, range / 7 as amount from range(5000000)"
_FIRST_STATEMENTS = (
    "mine associations from sales with support 5% confidence 60%",
    "mine sequences from sales of item per customer_id over date with support 20%",
    "cluster customers into 4",
    "forecast sales analyze sum(quantity) over date generalize date to month",
    "classify loans by outcome",
)


def time_page(browser: Browser, directory: str) -> tuple[float, float]:
    """Return the seconds from the command to a usable page, and from a large statement's end to its first rows."""
    command, page = [sys.executable, "-m", "dmql", "ui", "--demo", "--no-browser"], browser.new_page()
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | {"XDG_STATE_HOME": directory}, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            page.goto(re.search(r"http://\S+", server.stdout.readline())[0])
            page.locator("nav summary").first.wait_for()
            usable_seconds = time.perf_counter() - start
            page.get_by_label("Statements").fill(_LARGE_QUERY)
            with page.expect_response("**/run_cell"):
                page.keyboard.press("Control+Enter")
            start = time.perf_counter()
            page.wait_for_function("() => document.querySelector('.ag-row [col-id=\"1\"]')?.textContent")
            return usable_seconds, time.perf_counter() - start
        finally:
            server.terminate()


def time_command(statement: str, cache_directory: str) -> float:
    """Return the command's seconds, after any compilation that it started has ended."""
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory, "DMQL_WAIT_FOR_COMPILER": ""}
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "dmql", "--demo", "-c", statement], env=environment, capture_output=True, check=True
    )
    seconds = time.perf_counter() - start
    while any(Path(cache_directory).rglob("*.pending")) and time.perf_counter() < start + 120:
        time.sleep(0.2)
    return seconds


def main() -> None:
    with sync_playwright() as playwright:
        browser, timings = playwright.chromium.launch(executable_path=shutil.which("chromium")), []
        for _ in range(_REPEATS):
            with TemporaryDirectory() as directory:
                timings.append(time_page(browser, directory))
    usable_seconds, row_seconds = map(statistics.median, zip(*timings, strict=True))
    print(
        f"The page is usable after {usable_seconds:.2f} s, and shows 5M rows {row_seconds:.2f} s after their query.\n"
    )
    print("| Statement | First, s | Warm, s | Ratio |\n|---|---:|---:|---:|")
    for statement in _FIRST_STATEMENTS:
        with TemporaryDirectory() as directory:
            first, warm = (time_command(statement, directory) for _ in range(2))
        print(f"| {statement} | {first:.2f} | {warm:.2f} | {first / warm:.1f} |", flush=True)


if __name__ == "__main__":
    main()
