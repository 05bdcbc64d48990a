// Draws a chart specification, and redraws it when its width or the theme changes.

import { BarChart, BoxplotChart, GraphChart, HeatmapChart, LineChart, PieChart, ScatterChart } from "echarts/charts";
import {
  GridComponent,
  LegendComponent,
  MarkLineComponent,
  TooltipComponent,
  VisualMapContinuousComponent,
} from "echarts/components";
import { init, use } from "echarts/core";
import { LabelLayout } from "echarts/features";
import { CanvasRenderer } from "echarts/renderers";
import { createBox, createElement } from "../dom.ts";
import { getThemeColor, themeEvents } from "../theme.ts";
import * as categories from "./category_charts.ts";
import { buildDendrogramPanel, buildGraphPanel } from "./diagrams.ts";
import type { Chart } from "./spec.ts";
import type { ChartPanel, MarkData } from "./style.ts";
import { renderTree } from "./tree.ts";
import { buildCurvePanel, buildLinePanel, buildScatterPanel } from "./xy_charts.ts";

type MarkHandler = ((mark: [number, number]) => void) | null;

use([BarChart, BoxplotChart, GraphChart, HeatmapChart, LineChart, PieChart, ScatterChart, CanvasRenderer, LabelLayout]);
use([GridComponent, LegendComponent, MarkLineComponent, TooltipComponent, VisualMapContinuousComponent]);

function buildPanel(chart: Exclude<Chart, { type: "Chart" | "FacetGrid" | "TreeChart" }>, width: number): ChartPanel {
  switch (chart.type) {
    case "BarChart":
      return categories.buildBarPanel(chart, width);
    case "WaterfallChart":
      return categories.buildWaterfallPanel(chart, width);
    case "Histogram":
      return categories.buildHistogramPanel(chart);
    case "PieChart":
      return categories.buildPiePanel(chart);
    case "BoxPlot":
      return categories.buildBoxPanel(chart, width);
    case "Heatmap":
      return categories.buildHeatmapPanel(chart, width);
    case "LineChart":
      return buildLinePanel(chart, width);
    case "CurveChart":
      return buildCurvePanel(chart);
    case "ScatterPlot":
      return buildScatterPanel(chart, width);
    case "GraphChart":
      return buildGraphPanel(chart, width);
    case "Dendrogram":
      return buildDendrogramPanel(chart, width);
  }
}

function renderCanvas(
  build: (width: number) => ChartPanel,
  title: string,
  onMarkClick: MarkHandler,
  signal: AbortSignal,
): HTMLElement {
  const container = createElement("div", { className: "canvas", role: "img", ariaLabel: title });
  const instance = init(container, null, { width: 1, height: 1 });
  let drawnWidth = 0;

  function drawChart(): void {
    if (!(drawnWidth = container.clientWidth)) return;
    const { option, height } = build(drawnWidth);
    const tooltip = {
      confine: true,
      backgroundColor: getThemeColor("surface"),
      borderColor: getThemeColor("border"),
      // An element, unlike a string, is not parsed as HTML.
      formatter: ({ data }: { data?: MarkData }) => createBox("chart-tip", data?.tip),
    };
    container.style.height = `${height}px`;
    instance.resize({ width: drawnWidth, height });
    instance.setOption(
      { animation: false, textStyle: { fontFamily: getComputedStyle(container).fontFamily }, tooltip, ...option },
      true,
    );
  }

  instance.on("click", (event) => {
    const mark = (event.data as MarkData | undefined)?.mark;
    if (mark) onMarkClick?.(mark);
  });
  const observer = new ResizeObserver(
    () => container.clientWidth !== drawnWidth && requestAnimationFrame(() => signal.aborted || drawChart()),
  );
  observer.observe(container);
  themeEvents.addEventListener("change", drawChart, { signal });
  signal.addEventListener("abort", () => {
    observer.disconnect();
    instance.dispose();
  });
  return container;
}

export function renderChart(chart: Chart, onMarkClick: MarkHandler, signal: AbortSignal): HTMLElement {
  const figure = createElement("figure", {}, createElement("h3", {}, chart.title));
  if (chart.type === "FacetGrid") {
    figure.append(createBox("facets", ...chart.charts.map((facet) => renderChart(facet, onMarkClick, signal))));
  } else if (chart.type === "TreeChart") {
    figure.append(renderTree(chart, onMarkClick));
  } else if (chart.type !== "Chart") {
    figure.append(renderCanvas((width) => buildPanel(chart, width), chart.title, onMarkClick, signal));
  }
  if (chart.caption) figure.append(createElement("figcaption", {}, chart.caption));
  return figure;
}
