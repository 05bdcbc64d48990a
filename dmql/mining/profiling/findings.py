"""Defines a finding, and the helpers that word findings."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from dmql.common.sql import Expression
from dmql.logical.relations import Attribute

MAX_LISTED = 3


class FindingKind(StrEnum):
    """The values of the column `finding`, most important first."""

    DUPLICATE_ROWS = auto()
    PLACEHOLDER = auto()
    NEGATIVE_VALUES = auto()
    MIXED_TYPES = auto()
    INCONSISTENT_SPELLING = auto()
    MISSING = auto()
    CONSTANT = auto()
    KEY = auto()
    CORRELATION = auto()
    DEPENDENCY = auto()
    SKEW = auto()


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    attributes: tuple[Attribute, ...]
    text: str
    """With a `condition`, this follows a subject such as `12 rows (3%)`."""
    condition: Expression | None = None
    count: int | None = None
    """The number of rows that satisfy `condition`; None until they are counted."""
    evidence: str = ""
    """Figures that follow `text`, and that are dropped if they come from only some rows."""
    weight: float = 0
    """Ranks findings of one kind that have no `count`."""


def join_words(words: Sequence[object], conjunction: str = "and") -> str:
    """Join the first few `words` and count the rest, as in `a, b, c and 4 more`."""
    texts = list(map(str, words[: MAX_LISTED + 1]))
    if len(words) > len(texts):
        texts[-1] = f"{len(words) - MAX_LISTED:,} more"
    return f" {conjunction} ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))
