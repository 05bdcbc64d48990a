"""Converts a chart specification to JSON, with every number also formatted, so that the page formats none."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dmql.common.arrays import to_string_array
from dmql.common.result_table import ResultTable
from dmql.rendering.charts import spec
from dmql.rendering.charts.builders import MAX_SERIES
from dmql.rendering.presentation import TreeView
from dmql.rendering.value_formatting import format_columns
from dmql.ui.grid_pages import find_row_number

type Json = dict[str, Any]


class ChartEncoder:
    """Gives each group of marks an index, `mark_group`, by which the page reports a click."""

    def __init__(self) -> None:
        self._keys: list[pa.Table] = []

    def encode_chart(self, chart: spec.Chart) -> Json:
        encoded: Json = self._encode_fields(chart) | {"type": type(chart).__name__}
        match chart:
            case spec.BarChart() | spec.LineChart():
                for series, series_json in zip(chart.series, encoded["series"], strict=True):
                    series_json["texts"] = _format_values(chart.scale, series.values)
                if isinstance(chart, spec.LineChart) and (band := chart.band):
                    bounds = zip(
                        *(_format_values(chart.scale, bound) for bound in (band.lower, band.upper)), strict=True
                    )
                    encoded["band"]["texts"] = [f"{lower} to {upper}" for lower, upper in bounds]
            case spec.ScatterPlot() | spec.CurveChart():
                for points, series_json in zip(chart.series, encoded["series"], strict=True):
                    series_json["texts"] = _describe_points(chart, points)
                if isinstance(chart, spec.ScatterPlot):
                    encoded["is_logarithmic"] = [
                        not chart.is_map and spec.is_skewed(axis) for axis in chart.list_coordinates()
                    ]
            case spec.FacetGrid() if pies := [facet for facet in chart.charts if isinstance(facet, spec.PieChart)]:
                colors = spec.assign_slice_colors(pies, MAX_SERIES)
                for pie, indices, pie_json in zip(pies, colors, encoded["charts"], strict=True):
                    pie_json["color_indices"] = list(map(indices.get, pie.labels))
            case spec.WaterfallChart():
                encoded["bars"] = self._encode_value(chart.list_bars())
            case spec.Histogram():
                encoded["edge_texts"] = list(map(chart.scale.format_tick, chart.edges))
            case spec.BoxPlot():
                for box, box_json in zip(chart.boxes, encoded["boxes"], strict=True):
                    box_json["texts"] = _format_values(
                        chart.scale, (box.minimum, box.q1, box.median, box.q3, box.maximum)
                    )
            case spec.GraphChart():
                for edge, edge_json in zip(chart.edges, encoded["edges"], strict=True):
                    edge_json["text"] = _describe_values((chart.weight, edge.weight), (chart.color, edge.color))
        return encoded

    def encode_tree(self, title: str, tree: TreeView) -> Json:
        """Encode all of `tree`. The page folds it, where a figure would omit branches."""
        rules: list[str] = []

        def encode_node(node: TreeView) -> Json:
            if node.rule:
                rules.append(node.rule)
            mark = len(rules) - 1 if node.rule else None
            label, children = node.label.removesuffix(f": {node.leaf_value}"), list(map(encode_node, node.children))
            return {
                "label": label,
                "leaf_value": node.leaf_value,
                "group": node.group,
                "mark": mark,
                "children": children,
            }

        root = encode_node(tree)
        group = self._encode_value(pa.table({"rule": to_string_array(rules)}))
        return {"type": "TreeChart", "title": title, "caption": "", "root": root, "mark_group": group}

    def find_row_number(self, rows: pa.Table, mark_group: int, mark: int) -> int | None:
        if not (0 <= mark_group < len(self._keys) and 0 <= mark < self._keys[mark_group].num_rows):
            return None
        return find_row_number(rows, self._keys[mark_group].slice(mark, 1))

    def _encode_fields(self, value: Any) -> Json:
        names = (field.name for field in fields(value))
        return {"mark_group" if name == "keys" else name: self._encode_value(getattr(value, name)) for name in names}

    def _encode_value(self, value: Any) -> Any:
        match value:
            case spec.Chart():
                return self.encode_chart(value)
            case spec.Scale():
                return {"name": value.name, "is_percentage": value.is_percentage}
            case pa.Table():
                self._keys.append(value)
                return len(self._keys) - 1
            case tuple() | list():
                return list(map(self._encode_value, value))
            case np.generic():
                return value.item()
        return self._encode_fields(value) if is_dataclass(value) else value


def _format_values(scale: spec.Scale, values: tuple[float, ...]) -> list[str]:
    return ["" if math.isnan(value) else scale.format_value(value) for value in values]


def _describe_values(*values: tuple[spec.Scale, float]) -> str:
    return ", ".join(dict.fromkeys(f"{scale.name} {scale.format_value(value)}" for scale, value in values))


def _describe_points(chart: spec.ScatterPlot | spec.CurveChart, points: spec.PointSeries) -> list[str]:
    columns = [(chart.x, points.xs), (chart.y, points.ys)]
    columns += [chart.color] if isinstance(chart, spec.ScatterPlot) and chart.color else []
    texts = [
        _describe_values(*((scale, values[index]) for scale, values in columns)) for index in range(len(points.xs))
    ]
    if points.keys is None or points.keys.column_names == [chart.x.name, chart.y.name]:
        return texts
    keys = [[f"{name}: {cell}" for cell in cells] for name, cells, _ in format_columns(ResultTable(points.keys))]
    return ["\n".join(lines) for lines in zip(*keys, texts, strict=True)]
