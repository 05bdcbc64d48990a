"""Reads Weka's ARFF files."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import arff

from dmql.backend.database import Database
from dmql.common.sql import to_column
from dmql.errors import Error
from dmql.io.read_options import FileRequest, ReadResult, format_excerpt
from dmql.io.readers.decoding import open_text
from dmql.io.type_inference.conversion import convert_fields
from dmql.io.type_inference.fields import CellKind, RawField, build_text_table, format_cell_name
from dmql.io.type_inference.number_formats import POINT, format_round_trip

_ATTRIBUTE = re.compile(
    r"""@attribute\s+(?P<name>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s{]+)\s*"""
    r"""(?P<type>\{.*\}|\w+)\s*(?P<format>[^%]*)(?:%.*)?""",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"""(?P<quoted>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|(?P<comment>\s+%.*)|(?P<comma>\s*,\s*)|\s+""")
_JAVA_FIELDS = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m", "dd": "%d", "d": "%d"}
_JAVA_FIELDS |= {"HH": "%H", "H": "%H", "hh": "%I", "mm": "%M", "ss": "%S", "SSS": "%f", "a": "%p", "'": ""}
_ERROR_MESSAGES: dict[type[Exception], str] = {
    arff.BadDataFormat: "does not have one value for each attribute",
    arff.BadNominalValue: "has a value that its nominal attribute does not declare",
    arff.BadNumericalValue: "has text in a numeric attribute",
    arff.BadAttributeType: "declares an unsupported attribute type",
}


def read_arff(database: Database, request: FileRequest) -> ReadResult:
    with open_text(request) as file:
        lines = _ArffPreprocessor(file)
        try:
            relation = arff.ArffDecoder().decode(iter(lines), return_type=arff.DENSE_GEN)
            records = list(relation["data"])
        except UnicodeError:
            raise
        except (arff.ArffException, csv.Error, ValueError, IndexError, TypeError) as error:
            if not lines.has_data and lines.is_finished:
                raise Error(f"{request.path} is not ARFF: it has no @data line") from None
            reason = _ERROR_MESSAGES.get(type(error), "is not ARFF")
            raise Error(f"line {lines.number} of {request.path} {reason}: {format_excerpt(lines.text)}") from None
    fields, columns = [], []
    for index, (name, (_, arff_type)) in enumerate(zip(lines.names, relation["attributes"], strict=True)):
        values, cell = [record[index] for record in records], to_column(format_cell_name(index))
        # As text, the 0 of an indicator would be an item in association rules.
        if arff_type in ("NUMERIC", ["0", "1"], ["1", "0"]):
            values = [None if value is None else format_round_trip(float(value)) for value in values]
            fields.append(RawField(name, cell, CellKind.VALUE, POINT))
        else:
            content = CellKind.STRING if index in lines.date_formats else CellKind.TEXT
            fields.append(RawField(name, cell, content, date_format=lines.date_formats.get(index)))
        columns.append(values)
    return convert_fields(database, database.register_temp_view(build_text_table(columns)), fields, request)


def _normalize_separators(text: str, separator: str) -> str:
    """Remove a trailing comment from `text`, and replace the whitespace between values with `separator`."""
    replacements = {"comment": "", "comma": ",", None: separator}
    return _TOKEN.sub(lambda token: replacements.get(token.lastgroup, token[0]), text)


@dataclass
class _ArffPreprocessor:
    """Rewrites lines for liac-arff, which supports no dates, tabs or trailing comments, and truncates an INTEGER."""

    file: Iterable[str]
    number: int = 0
    text: str = ""
    names: list[str] = field(default_factory=list)
    date_formats: dict[int, str | None] = field(default_factory=dict)
    has_data: bool = False
    is_finished: bool = False

    def __iter__(self) -> Iterator[str]:
        yield "@relation file"
        for self.number, line in enumerate(self.file, 1):  # noqa: B020
            self.text = line.strip()
            if self.has_data:
                yield _normalize_separators(self.text, " " if self.text.startswith("{") else ",")
            elif self.text.lower().startswith("@data"):
                self.has_data = True
                yield "@data"
            elif match := _ATTRIBUTE.fullmatch(self.text):
                yield self._rewrite_attribute(match)
            elif self.text and not self.text.lower().startswith(("%", "@relation")):
                raise ValueError(self.text)
        self.is_finished = True

    def _rewrite_attribute(self, match: re.Match[str]) -> str:
        name, arff_type, index = match["name"], match["type"], len(self.names)
        self.names.append(re.sub(r"\\(.)", r"\1", name[1:-1]) if name[0] in "'\"" else name)
        if arff_type.lower() == "date":
            java_format = match["format"].strip().removeprefix('"').removesuffix('"')
            date_format = re.sub("|".join(_JAVA_FIELDS), lambda token: _JAVA_FIELDS[token[0]], java_format)
            self.date_formats[index], arff_type = date_format or None, "string"
        if arff_type.startswith("{") and "," not in arff_type:
            arff_type = f"{{{_normalize_separators(arff_type[1:-1].strip(), ',')}}}"
        return f"@attribute a{index} {'numeric' if arff_type.lower() in ('integer', 'real') else arff_type}"
