"""Declares, parses and validates the options of tasks and statements."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from numbers import Integral, Rational, Real
from pathlib import Path
from typing import Any, cast

from dmql.common.literals import Name, Percentage
from dmql.errors import Error, Span

type OptionParser[T] = Callable[[str, object], T]
"""Takes an option name and its raw value (None if omitted); returns the value or raises Error."""

_MAX_INTEGER = 2**62
_MAX_FRACTION_TERM = 10**17


@dataclass(frozen=True)
class Option[T]:
    name: str
    parser: OptionParser[T]
    default: T
    description: str
    per_level: bool = False
    """Whether the option accepts `for LEVEL`."""


@dataclass(frozen=True)
class BoundOptions:
    """The option values of one statement, keyed by name and level."""

    values: Mapping[tuple[str, str | None], object] = field(default_factory=dict)
    spans: Mapping[str, Span] = field(default_factory=dict, compare=False)
    levels: tuple[Name, ...] = ()
    """The levels that `for LEVEL` names."""

    def __str__(self) -> str:
        return ", ".join(
            f"{name}{f' for {level}' * bool(level)}={f'{float(value):g}' if isinstance(value, Fraction) else value}"
            for (name, level), value in self.values.items()
        )

    def __getitem__[T](self, option: Option[T]) -> T:
        return cast(T, self.values.get((option.name, None), option.default))

    def __contains__(self, option: Option[Any]) -> bool:
        return option.name in self.spans

    def get_level_values[T](self, option: Option[T]) -> dict[str, T]:
        return {level: cast(T, value) for (name, level), value in self.values.items() if name == option.name and level}


def parse_flag(name: str, raw: object) -> bool:
    if raw is not None and not isinstance(raw, bool):
        raise Error(f"`{name}` takes no value", hint=f"write `with {name}`")
    return raw is None or raw


def parse_text(name: str, raw: object) -> str:
    if not isinstance(raw, str | os.PathLike):
        raise Error(f"`{name}` needs a text in quotes", hint=f"write `{name} '…'`")
    return str(raw)


def parse_path(name: str, raw: object) -> Path:
    """Expand `~` to the home directory. `~$book.xlsx` names no user and stays unchanged."""
    if "\0" in (path := parse_text(name, raw)):
        raise Error("a file's name cannot hold a NUL character")
    return Path(os.path.expanduser(path))


@dataclass(frozen=True)
class ChoiceParser:
    """Parses one of a fixed set of values, which help and completion can list."""

    choices: tuple[str, ...]

    def __call__(self, name: str, raw: object) -> str:
        if not isinstance(raw, str) or raw.lower() not in self.choices:
            allowed = ", ".join(map(repr, self.choices))
            raise Error(f"`{name}` is one of {allowed}", hint=f"write `{name} {self.choices[0]!r}`")
        return raw.lower()


def make_choice_parser(*choices: str) -> OptionParser[str]:
    return ChoiceParser(choices)


def make_integer_parser(minimum: int, maximum: int = _MAX_INTEGER) -> OptionParser[int]:
    def parse_integer(name: str, raw: object) -> int:
        value = None if _parse_percentage(raw) is not None else _to_fraction(raw)
        if value is None or value.denominator != 1 or value < minimum:
            raise Error(f"`{name}` needs a whole number, {minimum} or more")
        if value > maximum:
            raise Error(f"`{name}` can be at most {maximum:,}")
        return int(value)

    return parse_integer


def parse_number(name: str, raw: object) -> Fraction:
    """Parse an exact non-negative number."""
    value = _to_fraction(raw)
    if value is None or not 0 <= value < _MAX_FRACTION_TERM:
        raise Error(f"`{name}` needs a number, 0 or more")
    # Kernels store the numerator and the denominator in 64 bits each.
    return value.limit_denominator(_MAX_FRACTION_TERM // max(1, math.ceil(value)))


def parse_proportion(name: str, raw: object) -> Fraction:
    """Parse an exact proportion from 0 to 1, written as a fraction or as a percentage."""
    value = _to_fraction(raw)
    if value is None or not 0 <= value <= 1:
        lacks_percent_sign = value is not None and 1 < value <= 100 and _parse_percentage(raw) is None
        example = f"{raw}%" if lacks_percent_sign else "25%"
        raise Error(f"`{name}` needs a share from 0 to 100%", hint=f"write it as in `{name} {example}`")
    return parse_number(name, value)


def _parse_percentage(raw: object) -> Decimal | None:
    """Accept a percentage literal, or a percentage that a parameter passes as text."""
    if isinstance(raw, Percentage):
        return raw.percent
    if isinstance(raw, str) and raw.endswith("%"):
        with suppress(InvalidOperation):
            return Decimal(raw[:-1])
    return None


def _to_fraction(raw: object) -> Fraction | None:
    """Return the exact number that the user intends: the float 0.07 becomes 7/100."""
    if (percent := _parse_percentage(raw)) is not None:
        return Fraction(percent) / 100 if percent.is_finite() else None
    if isinstance(raw, bool):
        return None
    if isinstance(raw, Integral):
        return Fraction(int(raw))
    if isinstance(raw, Rational):
        return Fraction(raw)
    if isinstance(raw, Real | Decimal) and math.isfinite(raw):
        literal = Fraction(str(raw))
        simplified = literal.limit_denominator(10**6)
        return simplified if isinstance(raw, float) and float(simplified) == raw else literal
    return None
