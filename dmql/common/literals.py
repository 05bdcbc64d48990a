"""Defines the names and literal values that pass unchanged from the AST into logical plans."""

from dataclasses import dataclass, field
from decimal import Decimal

from dmql.errors import Span


@dataclass(frozen=True)
class Name:
    text: str
    span: Span = field(compare=False)

    @property
    def key(self) -> str:
        """The lowercase text, since names are case-insensitive."""
        return self.text.lower()

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Percentage:
    percent: Decimal

    def __str__(self) -> str:
        return f"{self.percent}%"


@dataclass(frozen=True)
class Constant:
    """The Python value of a literal or a parameter."""

    value: object
    span: Span = field(compare=False)

    def __str__(self) -> str:
        return str(self.value) if isinstance(self.value, Decimal | Percentage) else repr(self.value)
