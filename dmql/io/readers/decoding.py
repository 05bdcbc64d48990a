"""Decodes a file as text for Python, and transcodes it to uncompressed UTF-8 for DuckDB."""

import glob
import gzip
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from dmql.backend.database import Database
from dmql.errors import Error
from dmql.io.read_options import FileRequest

MAX_RECORD_BYTES = 2_000_000
"""DuckDB's limit."""
_BLOCK_CHARACTERS = 1 << 22
_EDGE_LENGTH = 1 << 15
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def get_file_suffix(path: str | Path) -> str:
    """Return the lowercase suffix without `.gz`: `.csv` for `orders.CSV.gz`."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


def is_plain_utf8(request: FileRequest) -> bool:
    """Return whether DuckDB can read the file without a transcoded copy."""
    return request.options.encoding == "utf-8" and not is_gzipped(request.path)


def escape_glob(path: Path) -> str:
    """Return the absolute `path`, escaped so that DuckDB does not treat `g[1].csv` as a glob."""
    return glob.escape(str(path.resolve()))


@contextmanager
def open_text(request: FileRequest) -> Iterator[TextIO]:
    """Open the file with universal newlines. A UTF-8 file may start with a byte order mark."""
    opener, encoding = gzip.open if is_gzipped(request.path) else open, request.options.encoding
    with opener(request.path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
        yield file


def validate_first_line(request: FileRequest) -> None:
    """Reject control characters in the first line, which is how UTF-16 with no byte order mark decodes as UTF-8."""
    with open_text(request) as file:
        line = file.read(_EDGE_LENGTH).lstrip().partition("\n")[0]
    if match := _CONTROL_CHARACTER.search(line.replace(request.options.delimiter or ",", "")):
        message = f"the first line of {request.path} has the control character U+{ord(match[0]):04X}"
        raise Error(message, hint="set its `encoding`, such as `with encoding 'utf-16-le'`, or its `delimiter`")


def read_tail(path: Path, skipped_lines: int) -> str:
    """Return the last complete lines of a UTF-8 file, excluding its first `skipped_lines`."""
    with path.open(encoding="utf-8", errors="replace") as file:
        offset = file.seek(max(0, path.stat().st_size - _EDGE_LENGTH))
        return "".join(file.readlines()[1 if offset else skipped_lines :])


def build_length_error(request: FileRequest, line: int) -> Error:
    return Error(f"the record at line {line} of {request.path} is longer than {MAX_RECORD_BYTES:,} bytes")


def iter_blocks(request: FileRequest, *, complete_lines: bool = True) -> Iterator[str]:
    """Yield the text in blocks of bounded size, however long a line is."""
    line = 1
    with open_text(request) as file:
        while block := file.read(_BLOCK_CHARACTERS):
            line += block.count("\n")
            rest = file.readline(MAX_RECORD_BYTES + 1) if complete_lines else ""
            if len(rest) > MAX_RECORD_BYTES:
                raise build_length_error(request, line)
            line += rest.endswith("\n")
            yield block + rest


@contextmanager
def write_temp_file(database: Database, chunks: Iterable[str]) -> Iterator[Path]:
    """Yield the path of a temporary UTF-8 file that contains `chunks`."""
    with TemporaryDirectory(prefix="dmql-") as directory:
        path = Path(directory, "text")
        path.touch()
        for chunk in chunks:
            database.check_interrupt()
            try:
                with path.open("ab") as file:
                    file.write(chunk.encode())
            except OSError as error:
                message = f"cannot write a temporary copy in {path.parent.parent}: {error.strerror}"
                raise Error(message, hint="free disk space there, or set TMPDIR to another directory") from None
        yield path
