"""Maps file suffixes to the writers that `export` uses."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TextIO

import pyarrow as pa
lazy import pyarrow.parquet as parquet

from dmql.backend.dataframes import convert_to_durations
from dmql.common.arrow_types import cast_wide_integers_to_text
from dmql.common.result_table import ResultTable
from dmql.common.text import deduplicate_names, format_count
from dmql.common.thread_pool import ThreadPool
from dmql.errors import Error
from dmql.io.writers import text_writers
from dmql.io.writers.xlsx_writer import write_workbook
from dmql.rendering.presentation import Presentation
lazy from dmql.rendering.figures.figure_layout import to_image
lazy from dmql.rendering.html import render_page, render_result

_MAX_HTML_CELLS = 500_000


def _write_text[T](
    write: Callable[[ResultTable, TextIO, ThreadPool], T], table: ResultTable, path: Path, pool: ThreadPool
) -> T:
    with path.open("w", encoding="utf-8", newline="") as stream:
        return write(table, stream, pool)


def _write_delimited(delimiter: str, table: ResultTable, path: Path, pool: ThreadPool) -> list[str]:
    escaped_count = _write_text(partial(text_writers.write_csv, delimiter=delimiter), table, path, pool)
    values = format_count(escaped_count, "value")
    note = f"prefixed {values} with ' so that a spreadsheet does not run a formula; `load` removes the prefix"
    return [note] if escaped_count else []


def _write_parquet(table: ResultTable, path: Path, pool: ThreadPool) -> None:
    columns = list(map(convert_to_durations, table.data.columns))
    rows = pa.Table.from_arrays(columns, deduplicate_names(table.data.column_names, str))
    try:
        parquet.write_table(cast_wide_integers_to_text(rows), path)
    except pa.ArrowNotImplementedError as error:
        dtype = str(error).rpartition(": ")[2]
        raise Error(f"Parquet has no type for {dtype}", hint="cast that column to text, or export to .csv") from None


def write_image(result: Presentation, path: Path) -> list[str]:
    image, notes = to_image(result.require_chart(), path.suffix.lower().removeprefix("."))
    path.write_bytes(image)
    return notes


def _write_html(result: Presentation, path: Path) -> None:
    if (cell_count := result.table.data.num_rows * result.table.data.num_columns) > _MAX_HTML_CELLS:
        message = f"an HTML page is limited to {_MAX_HTML_CELLS:,} cells, but this result has {cell_count:,}"
        raise Error(message, hint="limit the rows with `top` or `limit`, or export to .xlsx or .csv")
    chart = result.try_build_chart()
    page = render_page(chart.title if chart else "Result", render_result(result, chart, max_rows=None))
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


# A writer fills an empty file and may return notes. The caller handles naming, overwriting and disk errors.
TABLE_WRITERS: Mapping[str, Callable[[ResultTable, Path, ThreadPool], list[str] | None]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".parquet": _write_parquet,
    ".json": partial(_write_text, text_writers.write_json),
    ".jsonl": partial(_write_text, text_writers.write_json_lines),
    ".xlsx": write_workbook,
    ".md": partial(_write_text, text_writers.write_markdown),
}
CHART_WRITERS: Mapping[str, Callable[[Presentation, Path], list[str] | None]] = {
    ".html": _write_html,
    ".svg": write_image,
    ".png": write_image,
}
