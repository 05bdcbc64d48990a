"""Defines value formats, each of which parses a column's text as one type."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from dmql.common.sql import Expression, sql, to_literal


@dataclass(frozen=True)
class ValueFormat:
    """A way to parse text as `type`. Its SQL fields are templates over `$cell`, `$pattern` and `$formats`."""

    type: str
    value: str
    """The value of a matching cell."""
    fast_test: str | None = None
    """A cheaper test that the most common matching cells pass, and no others. It may use `$value`."""
    pattern: str = ""
    test: str = "regexp_full_match($cell, $pattern)"
    """A cell matches if it passes this test and its `value` is not NULL."""
    date_formats: tuple[str, ...] = ()
    convention: str | None = None
    """The decimal mark or the date order that the format assumes."""
    note: str | None = None
    """The note for the columns that are read in this format."""
    is_reversible: bool = False
    """Whether a cell that passes `fast_test` equals its value cast to text."""

    def convert_cell(self, cell: Expression) -> Expression:
        return self._fill_template(self.value, cell)

    def parse_cell(self, cell: Expression) -> Expression:
        """Return an expression for the value of `cell`, or NULL if it does not match."""
        return self._fill_template(f"case when {self.test} then {self.value} end", cell)

    def build_fast_test(self, cell: Expression, value: Expression | None = None) -> Expression:
        template = self.fast_test or f"{self.test} and $value is not null"
        return self._fill_template(template, cell, value or self.convert_cell(cell))

    def _fill_template(self, template: str, cell: Expression, converted: Expression | None = None) -> Expression:
        formats = list(map(to_literal, self.date_formats))
        return sql(template, cell=cell, value=converted, pattern=self.pattern, formats=formats)


NULL_FORMAT = ValueFormat("VARCHAR", "cast(null as text)", test="false")
"""The format of a column in which no value has been sampled yet."""
TEXT_FORMAT = ValueFormat("VARCHAR", "cast($cell as text)", test="true")
_BOOLEAN_FORMAT = ValueFormat("BOOLEAN", "try_cast($cell as boolean)", test="lower($cell) in ('true', 'false')")


def detect_boolean_formats(samples: Sequence[str]) -> list[ValueFormat]:
    return [_BOOLEAN_FORMAT] if all(sample.lower() in ("true", "false") for sample in samples) else []


_JSON_ELEMENTS = {
    "BIGINT": r"-?\d{1,18}",
    "DOUBLE": r"-?\d{1,15}|-?\d+(?:\.\d+|(?:\.\d+)?[eE][-+]?\d+)",
    "VARCHAR": r'"(?:[^"\\]|\\.)*"',
}
_MAX_LIST_DEPTH = 3


def detect_list_formats(samples: Sequence[str]) -> list[ValueFormat]:
    """Detect JSON arrays, the form in which `export` writes lists."""
    if not all(sample.startswith("[") and sample.endswith("]") for sample in samples):
        return []
    try:
        level = [json.loads(sample) for sample in samples]
    except ValueError, RecursionError:
        return []
    depth = 0
    while level and all(isinstance(item, list) for item in level):
        level = [element for item in level for element in item if element is not None]
        depth += 1
    types = set(map(type, level))
    element = "VARCHAR" if types <= {str} else "BIGINT" if types == {int} else "DOUBLE"
    if depth > _MAX_LIST_DEPTH or (element == "DOUBLE" and not types <= {int, float}):
        return []
    pattern, type_name = _JSON_ELEMENTS[element], element + "[]" * depth
    for _ in range(depth):
        pattern = rf"\[\s*(?:(?:{pattern}|null)\s*,?\s*)*\]"
    value = f"try_cast(try_cast($cell as json) as {type_name})"
    return [ValueFormat(type_name, value, pattern=pattern, note="read as lists")]
