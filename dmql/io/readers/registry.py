"""Dispatches a file to the reader for its format."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from dmql.backend.database import Database
from dmql.backend.error_translation import SqlError
from dmql.errors import Error, make_name_error
from dmql.io.read_options import FileOptions, FileRequest, ReadResult
from dmql.io.readers.decoding import get_file_suffix, is_gzipped, validate_first_line
lazy from dmql.io.readers.arff_reader import read_arff
lazy from dmql.io.readers.basket_reader import read_baskets, read_sequences
lazy from dmql.io.readers.csv_reader import read_delimited
lazy from dmql.io.readers.json_reader import read_json
lazy from dmql.io.readers.parquet_reader import read_parquet
lazy from dmql.io.readers.spreadsheet_reader import read_sheet

_TYPE_OPTIONS = ("decimal", "missing", "date_format")
_GRID_OPTIONS = (*_TYPE_OPTIONS, "header", "skip", "keep_all_rows")
_CSV_OPTIONS = ("delimiter", "quote", "escape")


@dataclass(frozen=True)
class _FileFormat:
    name: str
    load_reader: Callable[[], Callable[[Database, FileRequest], ReadResult]]
    options: tuple[str, ...]
    is_text: bool = True


_DELIMITED = _FileFormat(
    "delimited text", lambda: read_delimited, (*_GRID_OPTIONS, *_CSV_OPTIONS, "short_rows", "skip_bad_rows")
)
_JSON = _FileFormat("JSON", lambda: read_json, ("missing", "date_format", "sheet"))
_WORKBOOK = _FileFormat("a workbook", lambda: read_sheet, (*_GRID_OPTIONS, "sheet"), is_text=False)
_PARQUET = _FileFormat("Parquet", lambda: read_parquet, (), is_text=False)
_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data", ".test"), _DELIMITED),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _JSON),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _WORKBOOK),
    **dict.fromkeys((".parquet", ".pq"), _PARQUET),
    ".arff": _FileFormat("ARFF", lambda: read_arff, ("missing",)),
}
_BY_LAYOUT = {
    "baskets": _FileFormat("baskets", lambda: read_baskets, (*_CSV_OPTIONS, "missing", "header", "skip")),
    "sequences": _FileFormat("sequences", lambda: read_sequences, ("missing", "skip")),
}
_UNSUPPORTED_HINTS = {
    **dict.fromkeys((".sqlite", ".sqlite3", ".db", ".duckdb"), "it is a database: use `connect`"),
    **dict.fromkeys((".zip", ".7z", ".bz2", ".xz", ".zst", ".tar", ".tgz"), "decompress it first; only .gz is read"),
}


def is_data_file(path: str) -> bool:
    return get_file_suffix(path) in _BY_SUFFIX


def read_file(database: Database, request: FileRequest) -> ReadResult:
    """Read a data file; nothing else in dmql opens one. An unknown suffix means delimited text."""
    path = request.path
    if database.is_locked:
        raise Error("the sandbox does not allow files")
    try:
        _check_file(request)
        file_format = _select_format(request)
        if file_format.is_text:
            validate_first_line(request)
        return file_format.load_reader()(database, request)
    except UnicodeError:
        hint = "set its `encoding`: Windows often saves `with encoding 'cp1252'` or `'utf-16'`"
        raise Error(f"{path} is not {request.options.encoding.upper()} text", hint=hint) from None
    except EOFError, zlib.error:
        raise Error(f"{path} is truncated or corrupt") from None
    except RecursionError:
        raise Error(f"the values in {path} are nested too deeply") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None


@contextmanager
def translate_file_errors(path: Path) -> Iterator[None]:
    """Attribute SQL errors to `path`. Enclose the query too, because Parquet is not read until it runs."""
    try:
        yield
    except SqlError as error:
        hint = "the file may be corrupt" if _BY_SUFFIX.get(get_file_suffix(path)) is _PARQUET else None
        raise Error(f"cannot load {path}: {error.message}", hint=error.hint or hint) from None


def _check_file(request: FileRequest) -> None:
    path = request.path
    if not path.exists():
        siblings = () if "\0" in str(path) else path.parent.glob("*")
        raise make_name_error("file", str(path), sorted(str(other) for other in siblings if is_data_file(other.name)))
    mode = path.stat().st_mode
    if not S_ISREG(mode) and not S_ISDIR(mode):
        raise Error(f"{path} is a pipe or a device, not a file")
    if hint := _UNSUPPORTED_HINTS.get(get_file_suffix(path)):
        raise Error(f"cannot load {path}", hint=hint)


def _select_format(request: FileRequest) -> _FileFormat:
    by_suffix = _PARQUET if request.path.is_dir() else _BY_SUFFIX.get(get_file_suffix(request.path), _DELIMITED)
    if request.layout and by_suffix is not _DELIMITED:
        raise Error(f"`load {request.layout}` reads lines of text, and this is {by_suffix.name}", hint="use `load`")
    file_format = _BY_LAYOUT[request.layout] if request.layout else by_suffix
    if is_gzipped(request.path) and not file_format.is_text:
        raise Error(f"{file_format.name} cannot be read from a .gz file", hint="decompress it first")
    # `like` inherits the options of a file that may have another format.
    if not request.like.columns:
        for name in (option.name for option in fields(FileOptions)):
            is_set = getattr(request.options, name) != getattr(FileOptions(), name)
            is_ignorable = name == "encoding" or (name == "header" and request.options.header)
            if is_set and not is_ignorable and name not in file_format.options:
                raise Error(f"`{'no_header' if name == 'header' else name}` does not apply to {file_format.name}")
    return file_format
