"""Defines the source rows that `drill through` has selected."""

from dataclasses import dataclass

import pyarrow as pa

from dmql.backend.database import INTERNAL_PREFIX
from dmql.context import Context
from dmql.physical.operators import Operator, Query

HIDDEN_PREFIX = f"{INTERNAL_PREFIX}row"
"""Starts the names of the columns that number or identify rows, which the output omits."""


@dataclass(frozen=True)
class SelectedRows:
    rows: pa.Table
    count: int
    noun: str = "row"
    """What `count` counts: rows, baskets or sequences."""

    @property
    def num_rows(self) -> int:
        return int(self.rows.num_rows)


@dataclass(frozen=True)
class SelectRows(Operator[SelectedRows]):
    input: Query

    def execute(self, context: Context) -> SelectedRows:
        rows = self.input.run(context)
        return SelectedRows(rows, rows.num_rows)
