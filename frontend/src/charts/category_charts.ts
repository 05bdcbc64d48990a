// Bar charts, waterfalls, histograms, pie charts, box plots and heatmaps.

import { getThemeColor } from "../theme.ts";
import type { ChartSpecs } from "./spec.ts";
import {
  buildCategoryAxis,
  buildDataLabel,
  buildLayout,
  buildValueAxis,
  type ChartPanel,
  describeMark,
  getSeriesColor,
} from "./style.ts";

const AXIS_HEIGHT = 56;
const ROW_HEIGHT = 24;

export function buildBarPanel(chart: ChartSpecs["BarChart"], width: number): ChartPanel {
  const isGrouped = chart.series.length > 1;
  const markLine = chart.reference && {
    silent: true,
    symbol: "none",
    lineStyle: { color: getSeriesColor(1) },
    label: { position: "start", color: getSeriesColor(1), formatter: () => chart.reference?.[0] },
    data: [{ xAxis: chart.reference[1] }],
  };
  const series = chart.series.map((bars, order) => ({
    type: "bar",
    name: bars.name,
    color: getSeriesColor(order),
    barGap: 0,
    barCategoryGap: "28%",
    itemStyle: { borderRadius: 2 },
    label: buildDataLabel((index) => bars.texts[index]),
    markLine: order ? undefined : markLine,
    data: bars.values.map((value, index) => {
      const tip = [
        chart.labels[index],
        `${bars.name || chart.scale.name}: ${bars.texts[index]}`,
        chart.annotations[index],
      ];
      return { value, ...describeMark(tip.filter(Boolean).join("\n"), bars, index) };
    }),
  }));
  const option = {
    ...buildLayout(
      chart.series.map((bars) => bars.name),
      { right: 64, ...(markLine && !isGrouped && { top: 22 }) },
    ),
    xAxis: buildValueAxis(chart.scale),
    yAxis: buildCategoryAxis(chart.labels, width * 0.45),
    series,
  };
  const rowHeight = Math.max(ROW_HEIGHT, chart.series.length * 14 + 8);
  return { option, height: chart.labels.length * rowHeight + AXIS_HEIGHT + (isGrouped || markLine ? 26 : 0) };
}

export function buildWaterfallPanel(chart: ChartSpecs["WaterfallChart"], width: number): ChartPanel {
  const { bars } = chart;
  const ends = bars.flatMap((bar) => [bar.start, bar.end]);
  const data = bars.map((bar, index) => ({
    value: Math.abs(bar.end - bar.start),
    itemStyle: { color: bar.is_total ? getThemeColor("neutral") : getSeriesColor(bar.end >= bar.start ? 0 : 5) },
    ...describeMark(`${bar.label}\n${bar.text}`, bar.is_total ? null : chart, index - 1),
  }));
  const stack = { type: "bar", stack: "steps", stackStrategy: "all", barCategoryGap: "28%" };
  const axis = buildValueAxis(chart.scale, { min: Math.min(...ends), max: Math.max(...ends) });
  const option = {
    ...buildLayout([], { right: 72 }),
    xAxis: axis,
    yAxis: buildCategoryAxis(
      bars.map((bar) => bar.label),
      width * 0.5,
      { axisLine: { show: false } },
    ),
    series: [
      { ...stack, silent: true, color: "transparent", data: bars.map((bar) => Math.min(bar.start, bar.end)) },
      { ...stack, data, barMinHeight: 1, label: buildDataLabel((index) => bars[index]?.text) },
    ],
  };
  return { option, height: bars.length * 28 + AXIS_HEIGHT };
}

export function buildHistogramPanel(chart: ChartSpecs["Histogram"]): ChartPanel {
  const data = chart.counts.map((count, index) => ({
    value: count,
    ...describeMark(
      `${chart.edge_texts[index]} to ${chart.edge_texts[index + 1]}\nrows: ${count.toLocaleString("en")}`,
    ),
  }));
  const axisLabel = { color: getThemeColor("muted"), hideOverlap: true };
  const option = {
    ...buildLayout([]),
    // The second axis has a label at each bin edge.
    xAxis: [
      { type: "category", show: false, data: chart.counts.map(String) },
      buildCategoryAxis(chart.edge_texts, 0, { inverse: false, boundaryGap: false, position: "bottom", axisLabel }),
    ],
    yAxis: buildValueAxis({ name: "", is_percentage: false }, { minInterval: 1 }),
    series: [{ type: "bar", data, color: getSeriesColor(0), barCategoryGap: "4%" }],
  };
  return { option, height: 200 };
}

export function buildPiePanel(chart: ChartSpecs["PieChart"]): ChartPanel {
  const data = chart.labels.map((name, index) => {
    const isRemainder = chart.has_remainder && index === chart.labels.length - 1;
    const value = chart.fractions[index] ?? 0;
    const color = isRemainder ? getThemeColor("neutral") : getSeriesColor(chart.color_indices?.[index] ?? index);
    return {
      name,
      value,
      itemStyle: { color },
      ...describeMark(`${name}: ${(value * 100).toFixed(1)}%`, chart, index),
    };
  });
  const label = buildDataLabel((index) => data[index]?.tip, {
    position: "outer",
    overflow: "break",
    color: getThemeColor("text"),
  });
  const itemStyle = { borderColor: getThemeColor("surface"), borderWidth: 2 };
  return { option: { series: [{ type: "pie", radius: ["32%", "62%"], data, label, itemStyle }] }, height: 260 };
}

export function buildBoxPanel(chart: ChartSpecs["BoxPlot"], width: number): ChartPanel {
  const names = ["minimum", "q1", "median", "q3", "maximum"];
  const boxes = chart.boxes.map((box) => ({
    value: [box.whiskers[0], box.q1, box.median, box.q3, box.whiskers[1]],
    ...describeMark([box.label, ...names.map((name, index) => `${name}: ${box.texts[index]}`)].join("\n").trim()),
  }));
  const extremes = chart.boxes.flatMap((box, row) =>
    [box.minimum, box.maximum]
      .filter((end) => !box.whiskers.includes(end))
      .map((end) => ({ value: [end, row], ...describeMark(`outliers: ${box.outlier_count}`) })),
  );
  const itemStyle = { color: `${getSeriesColor(0)}44`, borderColor: getSeriesColor(0), borderWidth: 1.5 };
  const option = {
    ...buildLayout([]),
    xAxis: buildValueAxis(chart.scale, { scale: true }),
    yAxis: buildCategoryAxis(
      chart.boxes.map((box) => box.label),
      width * 0.3,
      { axisLine: { show: false } },
    ),
    series: [
      { type: "boxplot", data: boxes, itemStyle, boxWidth: [8, 18] },
      { type: "scatter", data: extremes, symbolSize: 6, color: getThemeColor("danger") },
    ],
  };
  return { option, height: boxes.length * 30 + AXIS_HEIGHT };
}

export function buildHeatmapPanel(chart: ChartSpecs["Heatmap"], width: number): ChartPanel {
  const values = chart.rows.flatMap((row) => row.values).filter((value) => value !== null);
  const maximum = Math.max(...values.map(Math.abs)) || 1;
  const isSigned = values.some((value) => value < 0);
  const data = chart.rows.flatMap((row, y) =>
    row.values.map((value, x) => {
      const text = chart.cell_labels[y]?.[x] ?? "";
      const color = getThemeColor(Math.abs(value ?? 0) > 0.62 * maximum ? "surface" : "text");
      return {
        value: [x, y, value],
        text,
        label: { color },
        ...describeMark(`${row.name}\n${chart.labels[x]}\n${text}`, row, x),
      };
    }),
  );
  const isRotated = Math.max(...chart.labels.map((label) => label.length)) * 7 * chart.labels.length > width * 0.7;
  const axisLabel = {
    color: getThemeColor("text"),
    interval: 0,
    rotate: isRotated ? 40 : 0,
    width: 130,
    overflow: "truncate",
  };
  const title = { nameLocation: "middle", nameTextStyle: { color: getThemeColor("muted") } };
  const colors = [getThemeColor("subtle"), getThemeColor("shade")];
  const option = {
    ...buildLayout([], { right: Math.max(20, width - 200 - chart.labels.length * 130) }),
    xAxis: buildCategoryAxis(chart.labels, 0, {
      inverse: false,
      position: "top",
      axisLabel,
      name: chart.x_title,
      ...title,
    }),
    yAxis: buildCategoryAxis(
      chart.rows.map((row) => row.name),
      width * 0.3,
      { name: chart.y_title, ...title },
    ),
    visualMap: {
      show: false,
      min: isSigned ? -maximum : 0,
      max: maximum,
      inRange: { color: isSigned ? [getSeriesColor(5), ...colors] : colors },
    },
    series: [
      {
        type: "heatmap",
        data,
        itemStyle: { borderColor: getThemeColor("surface"), borderWidth: 2 },
        label: buildDataLabel((index) => data[index]?.text, { position: "inside" }),
        labelLayout: { hideOverlap: true },
      },
    ],
  };
  return { option, height: chart.rows.length * (chart.rows.length > 5 ? 28 : 48) + (isRotated ? 120 : 64) };
}
