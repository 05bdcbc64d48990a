"""Presents outliers: their ranked table, the text of their reasons, and their charts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from math import ceil, floor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dmql.common.array_types import Floats
from dmql.common.arrays import to_arrow, to_string_array
from dmql.common.result_table import ResultTable
from dmql.common.text import format_count, format_percentage
from dmql.context import Context
from dmql.logical.options import Option, parse_number
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import resolve_result_names
from dmql.mining.drill_through.sources import describe_outlier_rows
from dmql.mining.value_text import format_feature_value, format_rounded
from dmql.physical.operators import Operator
from dmql.rendering.charts import builders
from dmql.rendering.charts.columns import format_column, get_column, take_rows
from dmql.rendering.charts.inference import GENERIC_CHARTS
from dmql.rendering.charts.maps import build_map
from dmql.rendering.charts.spec import Chart, ChartBuilder, ChartRegistry
from dmql.rendering.string_arrays import is_string_type
from dmql.statistics.column_profiles import is_identifier_name

THRESHOLD: Option[Fraction | None] = Option("threshold", parse_number, None, "the score that an outlier must exceed")

_SCORE_DESCRIPTIONS = {
    "auto": "comparable to a z-score, allowing for skew and for the number of attributes",
    "iqr": "interquartile ranges beyond a quartile",
    "zscore": "standard deviations from the mean",
    "lof": "the local outlier factor: the density of the row's neighbors relative to its own",
    "isolation": "the isolation forest's anomaly score, from 0 to 1",
}
_HIGH_OUTLIER_FRACTION = 0.1


@dataclass(frozen=True)
class DetectedOutliers:
    rows: pa.Table
    """The outlier rows, in an order that is independent of thread scheduling."""
    scores: Floats
    reasons: pa.Array
    scored_count: int
    threshold: float
    max_score: float | None = None
    """The maximum over all rows; set only if there are no outliers."""

    @property
    def num_rows(self) -> int:
        return len(self.scores)


@dataclass(frozen=True)
class RankOutliers(Operator[ResultTable]):
    """Emits the outliers in descending order of score."""

    input: Operator[DetectedOutliers]
    spec: MiningSpec

    def execute(self, context: Context) -> ResultTable:
        outliers, description = self.input.run(context), _SCORE_DESCRIPTIONS[self.spec.method or ""]
        names = resolve_result_names(outliers.rows.column_names, ["score", "reason"], context)
        rows = outliers.rows.rename_columns(names)
        rows = rows.append_column("score", to_arrow(outliers.scores)).append_column("reason", outliers.reasons)
        fraction = outliers.num_rows / max(outliers.scored_count, 1)
        scored_rows = format_count(outliers.scored_count, "row")
        counts = f"{outliers.num_rows:,} of {scored_rows} ({format_percentage(fraction)})"
        context.notes.insert(0, f"{counts} scored over {outliers.threshold:g}; the score is {description}")
        if outliers.max_score is not None:
            max_score = format_rounded(outliers.max_score)
            context.add_note(f"the highest score is {max_score}; `with threshold` sets a lower cutoff")
        elif fraction > _HIGH_OUTLIER_FRACTION and outliers.scored_count >= 100 and THRESHOLD not in self.spec.options:
            advice = "try `with threshold`, `group by`, or `in relevance to ln(…)`"
            context.add_note(f"so many outliers suggest skewed attributes or mixed populations; {advice}")
        # The last bits of a mean depend on thread scheduling, and must not break a tie.
        order = np.argsort(-np.log1p(outliers.scores).round(10), kind="stable")
        source = describe_outlier_rows(self.spec.rows, names)
        return ResultTable(rows.take(to_arrow(order)), formats={"score": ".2f"}, row_source=source)


def resolve_threshold(spec: MiningSpec, default: float) -> float:
    return round(default, 2) if (requested := spec.options[THRESHOLD]) is None else float(requested)


def format_group_scope(spec: MiningSpec) -> str:
    """Return text such as ` for its region`, or an empty string without `group by`."""
    return f" for its {' and '.join(key.name for key in spec.group_by)}" if spec.group_by else ""


def format_range_reasons(
    attribute: Attribute, mask: NDArray[np.bool_], values: Floats, low: Floats, high: Floats, range_name: str
) -> pa.Array:
    """Return text such as `age is above its usual range, 20 to 70` where `mask` is true, else NULL."""
    # Many rows share a range, so format each distinct reason once.
    cases = np.stack(np.broadcast_arrays(values > high, low, high), axis=1)[mask]
    distinct, inverse = np.unique(cases.view("V24").ravel(), return_inverse=True)
    texts = [
        f"{attribute.name} is {'above' if is_above else 'below'} {range_name}, {_format_range(attribute, lower, upper)}"
        for is_above, lower, upper in distinct.view(np.float64).reshape(-1, 3).tolist()
    ]
    indices = np.zeros(len(mask), np.int64)
    indices[mask] = inverse
    return to_string_array(texts).take(to_arrow(indices, mask))


def join_reasons(reasons: Sequence[pa.Array]) -> pa.Array:
    """Join the non-null `reasons` of each row. Every row must have at least one."""
    return pc.binary_join_element_wise(*reasons, to_string_array(["; "])[0], null_handling="skip")


def _format_range(attribute: Attribute, low: float, high: float) -> str:
    if (attribute.type.is_integer or attribute.type.name == "DATE") and low + 1 <= high:
        low, high = ceil(low - 1e-9), floor(high + 1e-9)
    return " to ".join(dict.fromkeys(format_feature_value(attribute, end, high - low) for end in (low, high)))


def _plot_scores(table: ResultTable) -> Chart:
    """Label each bar with the row's first reason, and with its first column if that is text or an identifier."""
    key = table.data.column_names[0]
    chart = builders.build_bar_chart(table, [key], "score", title="Outlier scores", noun="outlier")
    reasons = [text.split("; ")[0] for text in format_column(take_rows(table, np.arange(len(chart.labels))), "reason")]
    if is_identifier_name(key) or is_string_type(get_column(table, key).type):
        reasons = [f"{key} {name}: {reason}" for name, reason in zip(chart.labels, reasons, strict=True)]
    return replace(chart, labels=tuple(reasons))


_CHARTS: dict[str, ChartBuilder] = {
    "bar chart": _plot_scores,
    "scatter plot": GENERIC_CHARTS.charts["scatter plot"],
    "map": partial(build_map, color="score"),
}
OUTLIER_CHARTS = ChartRegistry(_CHARTS, _plot_scores)
