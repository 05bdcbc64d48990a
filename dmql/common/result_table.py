"""Defines the internal result of a statement, as plain data that can be pickled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

lazy from dmql.common.row_source import RowSource

PERCENT_FORMAT = ".1%"


@dataclass(frozen=True)
class ResultTable:
    """The rows and notes of a result. A statement that returns no rows has notes and no columns."""

    data: pa.Table = field(default_factory=lambda: pa.Table.from_arrays([]))
    notes: tuple[str, ...] = ()
    side_tables: Mapping[str, ResultTable] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)
    """The Python format specifications for terminal output, by column name."""
    implication: tuple[str, str] | None = None
    """Two columns that the terminal shows as one: `left => right`."""
    view_names: tuple[str, ...] = ()
    """The text views of its `kind` that apply to this result."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What those views need besides the rows: JSON values or Arrow tables."""
    display: str = "table"
    model: bytes | None = None
    """The JSON model with which the task that mined this table can score new rows."""
    levels: tuple[tuple[str, int], ...] | None = None
    """For a generalized relation, each attribute and its hierarchy level. Navigation starts from these."""
    kind: str = ""
    """Selects the views and charts: a task's kind, `cube`, `predict`, `evaluate`, `plan`, or empty."""
    subject: str = ""
    """The name of the analyzed data if no column names it. Chart titles include it."""
    key_count: int | None = None
    """For cube cells, the number of leading key columns. The remaining columns are measures."""
    title: str = ""
    """The chart title of `with title`."""
    row_source: RowSource | None = None
    """The source rows that each row stands for. It is set exactly if `drill through` applies."""
