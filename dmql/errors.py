"""Defines the user-facing error, which has a message, a source location and a hint."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches

_EXCERPT_WIDTH = 100
_MAX_LISTED_CHOICES = 20
# These match URL query parameters, connection strings and URL userinfo. A URL parsed as a path has one slash.
_PASSWORD_PATTERNS = (
    re.compile(r"(?<=\S[?&;])((?:ssl)?password=|passwd=|pwd=|token=)((?:[^'&;\n]|'')+)", re.IGNORECASE),
    re.compile(r"\b(password=|passwd=|pwd=)([^\s'&;]+)", re.IGNORECASE),
    re.compile(r"(\w://?[^\s/:']*:)((?:[^'\n]|'')*)(?=@)"),
)


def redact_passwords(text: str, *, keep_offsets: bool = False) -> str:
    """Replace each password in `text` with `***`, or with one `*` per character if `keep_offsets` is true."""
    for pattern in _PASSWORD_PATTERNS:
        text = pattern.sub(lambda match: match[1] + "*" * (len(match[2]) if keep_offsets else 3), text)
    return text


@dataclass(frozen=True)
class Script:
    """The source text of statements, and the path of its file, if any."""

    text: str
    path: str | None = None


@dataclass(frozen=True)
class Span:
    """The half-open character range from `start` to `end` in a script."""

    script: Script = field(repr=False)
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.script.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.script.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.script.text.rfind("\n", 0, self.start)

    def slice_range(self, offset: int, length: int) -> Span:
        """Return the span of `length` characters at `offset`, clamped to this span."""
        start = min(self.start + max(offset, 0), self.end)
        return Span(self.script, start, min(start + length, self.end))

    def format_excerpt(self) -> str:
        """Return the source line on which the span starts, with carets under the span."""
        text = redact_passwords(self.script.text, keep_offsets=True)
        prefix = text[self.start - self.column + 1 : self.start][-_EXCERPT_WIDTH:]
        suffix = text[self.start : self.start + _EXCERPT_WIDTH].split("\n")[0].rstrip()
        carets = "^" * max(1, min(self.end - self.start, len(suffix)))
        return f"  {prefix}{suffix}\n  {' ' * len(prefix)}{carets}".replace("\t", " ")


class Error(Exception):
    """An error in a statement or in its data.

    `line` and `column` are 1-based. They and `hint` are None where they do not apply.
    """

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        self.message = redact_passwords(message)
        super().__init__(self.message)
        self.span = span
        self.hint = hint and redact_passwords(hint)

    @property
    def line(self) -> int | None:
        return self.span.line if self.span else None

    @property
    def column(self) -> int | None:
        return self.span.column if self.span else None

    def __str__(self) -> str:
        lines = [self.message]
        if self.span:
            file = f"{self.span.script.path}, " if self.span.script.path else ""
            lines += [f"  at {file}line {self.line}, column {self.column}", self.span.format_excerpt()]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


@contextmanager
def attach_span(span: Span | None) -> Iterator[None]:
    """Set `span` on any `Error` that is raised in the block without one."""
    try:
        yield
    except Error as error:
        error.span = error.span or span
        raise


def find_closest(name: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the candidate that is most similar to `name`, or None if no similarity reaches `cutoff`."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(name.lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def make_name_error(kind: str, name: str, candidates: Iterable[str], span: Span | None = None) -> Error:
    """Return the error for an unresolved `name`, whose hint gives the closest candidate or lists them."""
    choices = list(dict.fromkeys(candidates))
    hint = None
    if match := find_closest(name, choices):
        hint = f"did you mean `{match}`?"
    elif choices:
        ellipsis = ", …" if len(choices) > _MAX_LISTED_CHOICES else ""
        hint = f"choose from: {', '.join(choices[:_MAX_LISTED_CHOICES])}{ellipsis}"
    return Error(f"there is no {kind} `{name}`", span, hint)
