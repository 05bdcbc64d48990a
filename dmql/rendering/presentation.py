"""Pairs a result table with the views and charts that can display it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from dmql.common.literals import Name
from dmql.common.result_table import ResultTable
from dmql.errors import Error, Span
from dmql.rendering.charts.spec import Chart, ChartNotApplicableError, ChartRegistry, chain_builders
lazy from dmql.rendering.charts.inference import GENERIC_CHARTS

# Other views, such as the panels of statistics, cannot be requested by name.
_NAMED_VIEWS = ("rules", "crosstab", "tree")


@dataclass(frozen=True)
class TextView:
    """Lines of text, such as rules or a plan."""

    lines: tuple[str, ...]


@dataclass(frozen=True)
class TreeView:
    """A labeled tree node and its children."""

    label: str
    children: tuple[TreeView, ...] = ()
    leaf_value: str = ""
    group: str | None = None
    weight: float = 0.0
    """A leaf's row count. Charts also use its `leaf_value`, which ends its label, and its class `group`."""
    rule: str = ""
    """A leaf's value in the `rule` column of the result."""


@dataclass(frozen=True)
class PanelView:
    """Vertically stacked tables that replace one table that is too wide for the terminal."""

    tables: tuple[ResultTable, ...]


type View = ResultTable | TextView | TreeView | PanelView | Chart
type ViewBuilder = Callable[[ResultTable], View]
"""Receives the table after `such that` and `top`."""


@dataclass(frozen=True)
class Presentation:
    """The input of a renderer: a table, with the views and charts of its kind."""

    table: ResultTable
    kind_views: Mapping[str, ViewBuilder] = field(default_factory=dict)
    kind_charts: ChartRegistry | None = None
    """If this is None, charts are inferred from the columns."""
    selected_chart: Chart | None = None
    """The chart that `select_chart` built, which takes precedence over `display as`."""

    @property
    def views(self) -> dict[str, ViewBuilder]:
        """The views that apply to this table."""
        return {name: self.kind_views[name] for name in self.table.view_names}

    @property
    def charts(self) -> ChartRegistry:
        return self.kind_charts or GENERIC_CHARTS

    @property
    def is_chart_requested(self) -> bool:
        """Whether `display as` names a chart type."""
        return self.table.display != "table" and self.table.display in self.charts.charts

    def slice_rows(self, start: int, row_count: int | None) -> Presentation:
        return replace(self, table=replace(self.table, data=self.table.data.slice(start, row_count)))

    def get_side_table(self, name: str) -> Presentation:
        """Return the side table `name`. Its default chart may be built from this parent table."""
        charts = None
        if build := self.kind_charts and self.kind_charts.side_tables.get(name):
            charts = replace(GENERIC_CHARTS, default=lambda _: build(self.table))
        return Presentation(self.table.side_tables[name], self.kind_views, charts)

    def build_view(self) -> View:
        """Return the terminal view. The text view of a tree or a crosstab takes precedence over its chart."""
        table = self.table
        if build := self.views.get(table.display):
            return build(table)
        return table if table.display == "table" or not table.data.num_rows else self.build_chart(table.display)

    def build_chart(self, chart_type: str | None = None) -> Chart:
        """Build a chart of `chart_type`; by default the selected chart, that of `display as`, or the kind's."""
        if not self.table.data.num_columns:
            raise ChartNotApplicableError("it has no columns")
        if not self.table.data.num_rows:
            return Chart(title="No rows")
        if self.selected_chart:
            return self.selected_chart
        if chart_type or self.is_chart_requested:
            chart = self.charts.charts[chart_type or self.table.display](self.table)
        else:
            chart = chain_builders(*dict.fromkeys([self.charts.default, GENERIC_CHARTS.default]))(self.table)
        return replace(chart, title=self.table.title) if self.table.title else chart

    def try_build_chart(self, chart_type: str | None = None) -> Chart | None:
        """Return None if the table is empty or the chart does not apply to it."""
        try:
            return self.build_chart(chart_type) if self.table.data.num_rows else None
        except ChartNotApplicableError:
            return None

    def require_chart(self) -> Chart:
        try:
            return self.build_chart()
        except ChartNotApplicableError as error:
            raise Error(f"this result has no chart: {error.message}") from None

    def apply_display(self, display: Name | None) -> ResultTable:
        """Validate the `display as` clause, and return the table with it applied."""
        if display is None:
            return self.table
        if display.text != "table" and display.text not in self.views:
            view_names = ["table", *(name for name in self.views if name in _NAMED_VIEWS)]
            message = f"{self.table.kind} cannot be displayed as {display.text}"
            self._build_requested_chart(display.text, message, display.span, view_names)
        return replace(self.table, display=display.text)

    def select_chart(self, chart_type: str | None, span: Span | None = None) -> Presentation:
        """Make `chart_type` the chart of this table. Its first word, such as `pie`, is sufficient."""
        if chart_type is None:
            return self
        aliases = {alias: name for name in self.charts.charts for alias in (name, name.split()[0])}
        chart_type = aliases.get(" ".join(chart_type.lower().split()), chart_type)
        chart = self._build_requested_chart(chart_type, f"this result cannot be plotted as {chart_type}", span)
        return replace(self, selected_chart=chart)

    def _build_requested_chart(
        self, chart_type: str, message: str, span: Span | None, view_names: Iterable[str] = ()
    ) -> Chart:
        if chart_type in self.charts.charts:
            try:
                return self.build_chart(chart_type)
            except ChartNotApplicableError as error:
                message += f": {error.message}"
        is_empty = self.table.data.num_columns and not self.table.data.num_rows
        chart_types = (name for name in self.charts.charts if is_empty or self.try_build_chart(name))
        choices = ", ".join(dict.fromkeys([*view_names, *chart_types]))
        raise Error(message, span, f"choose from: {choices}" if choices else None)
