"""Detects the CSV dialect of a text file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from dmql.io.read_options import FileRequest
from dmql.io.readers.decoding import MAX_RECORD_BYTES, get_file_suffix, open_text
from dmql.io.readers.header_detection import HEAD_RECORDS
from dmql.io.type_inference.number_formats import is_number

SPACES = " "
DELIMITERS = ("\t", ";", "|", ",")
"""In order of precedence. The comma is last because it also occurs in numbers and sentences."""
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)
_SINGLE_QUOTED = re.compile(r"(?<![^,;|\t\n]) *('(?:[^'\n]|'')*') *(?![^,;|\t\n])")
_OPENING_QUOTE = re.compile(r"(?<![^,;|\t\n]) *['\"]")
_HEAD_LINES = 4 * HEAD_RECORDS
_HEAD_CHARACTERS = 1 << 22


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str
    quote: str
    escape: str | None

    def create_reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        """Return a `csv.reader` over `lines`."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        quoting = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        syntax: dict[str, Any] = {"delimiter": self.delimiter, "quotechar": self.quote or None, "quoting": quoting}
        return csv.reader(lines, **syntax, escapechar=self.escape, skipinitialspace=True, strict=strict)

    @property
    def quoted_pattern(self) -> str:
        """The regular expression for a quoted field."""
        quote, escape = re.escape(self.quote), re.escape(self.escape or self.quote)
        if not quote:
            return r"[^\s\S]"
        escaped = quote * 2 if escape == quote else f"{escape}."
        plain = f"[^{quote}{escape if escape != quote else ''}]*"
        return f"{quote}{plain}(?:{escaped}{plain})*{quote}"


def format_delimiter(delimiter: str) -> str:
    return {"\t": "tab", SPACES: "whitespace"}.get(delimiter, f"`{delimiter}`")


def read_first_lines(request: FileRequest) -> list[str]:
    lines, remaining, characters = [], _HEAD_LINES + (request.options.skip or 0), 0
    with open_text(request) as file:
        while remaining and characters < _HEAD_CHARACTERS and (line := file.readline(_HEAD_CHARACTERS)):
            lines.append(line)
            remaining -= bool(line.strip(" ,;\t\n"))
            characters += len(line)
    return lines


def parse_sep_directive(lines: Sequence[str]) -> str | None:
    """Return the delimiter that a first line such as Excel's `sep=;` declares."""
    match = _DECLARATION.fullmatch(lines[0]) if lines else None
    return match[1] if match else None


def detect_quote(lines: Sequence[str], request: FileRequest) -> str:
    """Return an apostrophe if it encloses fields on most `lines`, or one that would be read as a formula guard."""
    text = "".join(lines)
    if request.options.quote != '"' or "'" not in text:
        return request.options.quote
    fields = _SINGLE_QUOTED.findall(text)
    is_frequent = len(fields) > 1 and 2 * sum(bool(_SINGLE_QUOTED.search(line)) for line in lines) >= len(lines)
    is_consistent = not _OPENING_QUOTE.search(_SINGLE_QUOTED.sub("", text))
    return "'" if is_consistent and (is_frequent or any(field[1] in "-+=@" for field in fields)) else '"'


def detect_dialect(lines: Sequence[str], request: FileRequest) -> CsvDialect:
    """Return the dialect whose delimiter gives the most records the same field count."""
    options, quote = request.options, detect_quote(lines, request)
    if delimiter := options.delimiter or parse_sep_directive(lines):
        return CsvDialect(delimiter, quote, options.escape)
    lines = lines[options.skip or 0 :]
    text = "".join(lines)
    dialects = [CsvDialect(char, quote, options.escape) for char in DELIMITERS if char in text]
    scores = {dialect: _score_dialect(lines, dialect) for dialect in dialects}
    best = max(scores, key=scores.__getitem__, default=None)
    default = "\t" if get_file_suffix(request.path) in (".tsv", ".tab") else ","
    return best if best and scores[best][0] else CsvDialect(default, quote, options.escape)


def _score_dialect(lines: Sequence[str], dialect: CsvDialect) -> tuple[int, bool]:
    """Return how many records have the modal field count, and whether numbers stay intact."""
    try:
        records = list(islice(filter(any, dialect.create_reader(lines)), HEAD_RECORDS))
    except csv.Error:
        return 0, False
    if not (lengths := Counter(len(record) for record in records if len(record) > 1)):
        return 0, False
    modal_length, count = lengths.most_common(1)[0]
    # A single column whose values occasionally contain `;` or `|` is still one column.
    if dialect.delimiter != "," and len(records[0]) == 1 and 2 * count <= len(records):
        return 0, False
    last = next(record for record in reversed(records) if len(record) == modal_length)
    return count, any(is_number(cell.strip()) for cell in last[:20] if cell.strip())
