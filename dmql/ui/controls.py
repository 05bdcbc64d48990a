"""Derives a result's controls from its task's declaration and from the navigation state."""

from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from dmql.common.arrays import to_floats
from dmql.common.result_table import PERCENT_FORMAT
from dmql.common.sql import quote_identifier, to_literal, to_sql
from dmql.mining.registry import find_task
from dmql.parser import nodes
from dmql.rendering.arrow_to_python import to_display_values
from dmql.rendering.string_arrays import is_list_type, is_string_type
from dmql.ui.cell_runner import StatementOutput

_MAX_CHOICES, _MAX_SCANNED_ROWS = 300, 100_000


class ThresholdSlider(Struct):
    """An option that is a lower bound on the result column of the same name."""

    name: str
    description: str
    value: float
    maximum: float
    is_percentage: bool


class ItemFilter(Struct):
    columns: tuple[str, ...]
    items: list[str]
    condition: str | None
    """The statement's `such that`."""


class AxisControl(Struct):
    """A dimension, with the statement of each operation that applies to it."""

    label: str
    operations: dict[str, str]
    slices: list[tuple[str, str]]
    """The label and the statement for each member."""


class ResultControls(Struct):
    sliders: list[ThresholdSlider]
    item_filter: ItemFilter | None
    axes: list[AxisControl]


def build_controls(output: StatementOutput) -> ResultControls:
    axes = (
        list(_iter_axes(output))
        if output.state_after.navigation_state is not output.state_before.navigation_state
        else []
    )
    if not isinstance(statement := output.statement, nodes.Mine) or not find_task(statement.kind.text).list_columns:
        return ResultControls([], None, axes)
    return ResultControls(
        list(_iter_sliders(statement, output)), _build_item_filter(statement, output.table.data), axes
    )


def _iter_sliders(statement: nodes.Mine, output: StatementOutput) -> Iterator[ThresholdSlider]:
    rows = output.table.data
    written = {
        option.name.key: option.value.content for option in statement.options if option.value and not option.level
    }
    for option in find_task(statement.kind.text).task_options:
        if option.name in rows.column_names and pa.types.is_floating(rows[option.name].type):
            values = to_floats(rows[option.name])
            values = values[np.isfinite(values)]
            is_percentage = output.table.formats.get(option.name) == PERCENT_FORMAT
            content = written.get(option.name)
            number = content.percent / 100 if isinstance(content, nodes.Percentage) else content
            if isinstance(number, int | Decimal) and not (is_percentage and number > 1):
                value = float(number)
            else:
                # After a count, a parameter or `top`, the default may not apply, but every row meets this bound.
                default = float(option.default) if isinstance(option.default, Fraction) else np.inf
                value = float(values.min(initial=default))
                value = value if np.isfinite(value) else 0.0
            maximum = max(float(values.max(initial=0)), value, 0.01 if is_percentage else 2)
            yield ThresholdSlider(option.name, option.description, value, maximum, is_percentage)


def _build_item_filter(statement: nodes.Mine, rows: pa.Table) -> ItemFilter | None:
    names = find_task(statement.kind.text).list_columns
    columns = {name: rows[name] for name in names if name in rows.column_names and is_list_type(rows[name].type)}
    items = [pc.list_flatten(column.slice(0, _MAX_SCANNED_ROWS)) for column in columns.values()]
    if not items or not all(is_string_type(column.type) for column in items):
        return None
    choices = sorted(
        {item for column in items for item in column.unique().slice(0, _MAX_CHOICES).drop_null().to_pylist()}
    )
    return ItemFilter(tuple(columns), choices, statement.such_that.span.text if statement.such_that else None)


def _iter_axes(output: StatementOutput) -> Iterator[AxisControl]:
    view, rows = output.state_after.navigation_state, output.table.data
    for axis in view.list_axes() if view else ():
        name = quote_identifier(axis.name)
        if axis.level_index is None:
            yield AxisControl(axis.name, {"add": f"add {name}"}, [])
            continue
        operations = {"drill down": f"drill down on {name}"} if axis.level_index else {}
        operations |= {"roll up": f"roll up on {name}", "pivot": f"pivot {name}"}
        members = (
            to_display_values(rows[axis.column].unique()[:_MAX_CHOICES]) if axis.column in rows.column_names else []
        )
        level = quote_identifier(axis.level_name)
        slices = [
            (
                str(member),
                f"slice {level} = {to_sql(to_literal(member if isinstance(member, int | float) else str(member)))}",
            )
            for member in members
            if member is not None
        ]
        yield AxisControl(
            axis.name if axis.level_name == axis.name else f"{axis.name}: {axis.level_name}", operations, slices
        )
