"""Defines `Result`, the public view of a statement's output."""

from typing import Any

import pyarrow as pa
lazy import pandas as pd
lazy from matplotlib.figure import Figure

from dmql.backend.dataframes import convert_to_durations
from dmql.common.result_table import ResultTable
from dmql.errors import Error, make_name_error
lazy from dmql.mining.registry import build_presentation
lazy from dmql.rendering.figures.figure_layout import to_figure
lazy from dmql.rendering.html import render_notebook_output
lazy from dmql.rendering.presentation import Presentation
lazy from dmql.rendering.terminal.result_renderer import render_text


class Result:
    """A table with notes. A statement that returns no rows has a result with no columns."""

    def __init__(self, table: ResultTable, side_table_of: tuple[ResultTable, str] | None = None) -> None:
        self._table = table
        self._side_table_of = side_table_of  # The parent table and this table's name in it.

    @property
    def notes(self) -> list[str]:
        """The messages about what was inferred, excluded, dropped or defaulted."""
        return list(self._table.notes)

    @property
    def columns(self) -> list[str]:
        """The column names."""
        return list(self._table.data.column_names)

    def to_arrow(self) -> pa.Table:
        """Return the rows as an Arrow table, without a copy."""
        return self._table.data

    def to_pandas(self) -> pd.DataFrame:
        """Return the rows as a new DataFrame. A list column stays Arrow-backed, and yields Python lists."""
        rows = self._table.data
        columns = {index: _to_series(convert_to_durations(column)) for index, column in enumerate(rows.columns)}
        frame = pd.DataFrame(columns, copy=False)
        frame.columns = rows.column_names
        return frame

    def plot(self, form: str | None = None) -> Figure:
        """Return a new matplotlib figure of `form`, such as `"pie chart"`, else of `display as` or the default."""
        return to_figure(self._presentation.select_chart(form).require_chart())

    def __len__(self) -> int:
        return int(self._table.data.num_rows)

    def __getitem__(self, name: str) -> Result:
        """Return the side table `name`, such as `"metrics"`."""
        side_tables = self._table.side_tables
        if not isinstance(name, str):
            hint = "to get its rows, use `to_pandas()` or `to_arrow()`"
            raise Error("a result is indexed by side table name", hint=hint)
        if name.lower() not in side_tables:
            raise make_name_error("side table", name, side_tables)
        return Result(side_tables[name.lower()], (self._table, name.lower()))

    def __repr__(self) -> str:
        return render_text(self._presentation)

    def _repr_html_(self) -> str:
        return render_notebook_output(self._presentation)

    @property
    def _presentation(self) -> Presentation:
        if self._side_table_of is None:
            return build_presentation(self._table)
        parent, name = self._side_table_of
        return build_presentation(parent).get_side_table(name)


def _to_series(column: pa.ChunkedArray) -> Any:
    data_type = column.type
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return pd.arrays.ArrowExtensionArray(column)
    if pa.types.is_decimal(data_type):
        # Cast through a string, since the direct cast does not give the nearest float.
        column = column.cast(pa.string()).cast(pa.float64())
    # Without the nullable dtypes, one NULL would convert integers to floats.
    nullable = {pa.bool_(): pd.BooleanDtype(), **dict.fromkeys(_INTEGER_TYPES, pd.Int64Dtype())}
    series = column.to_pandas(date_as_object=False, types_mapper=nullable.get if column.null_count else None)
    shares_memory = column.num_chunks == 1 and pa.types.is_primitive(column.type)
    return series.copy() if shares_memory else series


_INTEGER_TYPES = (pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint32())
