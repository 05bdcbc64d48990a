"""Defines the steps of `prepare`, whose fields are part of the workspace and model file formats.

A step holds the user's settings and, once fitted, the parameters computed from the rows.
"""

from typing import ClassVar, Literal

import msgspec
from msgspec import Struct

from dmql.catalog.catalog import Definition


class Deduplicate(Struct, frozen=True, tag="deduplicate"):
    """Keeps the first row of each set of duplicates."""


class DiscardMissing(Struct, frozen=True, tag="discard missing"):
    columns: tuple[str, ...]
    """An empty tuple means every column."""


class TakeSample(Struct, frozen=True, tag="sample"):
    fraction: float = msgspec.field(name="share")
    seed: int


class Fill(Struct, frozen=True, tag="fill"):
    column: str
    method: Literal["value", "mean", "median", "mode"]
    value: str | int | float | bool | None = None
    """Dates and times are stored as text. None means that the column had no non-null values."""


class Bin(Struct, frozen=True, tag="bin"):
    column: str
    count: int
    method: Literal["width", "frequency"]
    cut_points: tuple[int | float, ...] = msgspec.field(default=(), name="cuts")
    """The lower bounds of all bins except the first."""
    labels: tuple[str, ...] = ()


class Smooth(Struct, frozen=True, tag="smooth"):
    column: str
    count: int
    method: Literal["width", "frequency"]
    cut_points: tuple[int | float, ...] = msgspec.field(default=(), name="cuts")
    means: tuple[float, ...] = ()


class Normalize(Struct, frozen=True, tag="normalize"):
    """Computes (value - origin) / unit."""

    column: str
    method: Literal["minmax", "zscore"]
    origin: float = 0.0
    unit: float = 1.0


RowStep = Deduplicate | DiscardMissing | TakeSample
"""A row step selects rows. A model never applies one to the rows that it scores."""

ColumnStep = Fill | Bin | Smooth | Normalize
"""A column step transforms the values of one column."""


class PreparedView(Definition, frozen=True):
    KIND: ClassVar[str] = "preparation"
    source: str
    """A query in the DuckDB dialect."""
    steps: tuple[RowStep | ColumnStep, ...]
    is_stale: bool = False
    """Whether the source may have changed since the steps were fitted."""
    is_volatile: bool = msgspec.field(default=False, name="is_live")
    """Whether the fitted parameters can change without a dmql statement, as with an external database."""
