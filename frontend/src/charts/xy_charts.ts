// Charts with two numeric axes: lines, curves and scatter plots.

import { getThemeColor } from "../theme.ts";
import type { ChartSpecs, PointSeries } from "./spec.ts";
import { buildLayout, buildValueAxis, type ChartPanel, describeMark, formatTick, getSeriesColor } from "./style.ts";

const PLOT_HEIGHT = 340;
const MAP_HEIGHT = 480;

export function buildLinePanel(chart: ChartSpecs["LineChart"], width: number): ChartPanel {
  const xs = chart.x_values;
  const toPoints = (values: (number | null)[]) => values.map((value, index) => [xs[index], value]);
  const deviations = new Set(chart.deviations.map((deviation) => deviation.position));
  const alert = { symbolSize: 9, itemStyle: { color: getThemeColor("danger"), opacity: 1 } };
  const lines = chart.series.map((line, order) => ({
    type: "line",
    name: line.name,
    color: getSeriesColor(order),
    symbol: "circle",
    symbolSize: 6,
    showSymbol: xs.length <= 2000,
    showAllSymbol: true,
    lineStyle: { width: xs.length < 200 ? 2 : 1 },
    data: line.values.map((value, index) => {
      const interval =
        typeof chart.band?.lower[index] === "number" ? `\n${chart.band.name}: ${chart.band.texts[index]}` : "";
      return {
        value: [xs[index], value],
        ...(xs.length > 80 && { symbolSize: 3 }),
        ...(!order && deviations.has(index) && alert),
        ...describeMark(`${chart.labels[index]}\n${line.name}: ${line.texts[index]}${interval}`, line, index),
      };
    }),
  }));
  const fitted = chart.fitted_series.map((line, order) => ({
    type: "line",
    name: line.name,
    color: order ? getSeriesColor(1) : getThemeColor("muted"),
    silent: true,
    showSymbol: false,
    lineStyle: { width: 1.3, type: order ? "dashed" : "solid" },
    data: toPoints(line.values),
  }));
  const { band } = chart;
  const area = {
    type: "line",
    silent: true,
    showSymbol: false,
    lineStyle: { opacity: 0 },
    stack: "band",
    stackStrategy: "all",
  };
  const widths = band?.upper.map((upper, index) => (upper === null ? null : upper - (band.lower[index] ?? 0))) ?? [];
  const color = getSeriesColor(chart.series.length - 1);
  const bands = band
    ? [
        { ...area, data: toPoints(band.lower) },
        { ...area, name: band.name, color: `${color}55`, areaStyle: { opacity: 0.6 }, data: toPoints(widths) },
      ]
    : [];
  const step = Math.ceil(xs.length / Math.max(Math.floor(width / 110), 2));
  const labels = new Map(xs.map((x, index) => [x, chart.labels[index]]));
  const customValues = xs.filter((_, index) => index % step === 0);
  const axisLabel = {
    color: getThemeColor("muted"),
    hideOverlap: true,
    customValues,
    formatter: (x: number) => labels.get(x) ?? "",
  };
  const names = [...chart.series, ...chart.fitted_series, ...(band ? [band] : [])].map((line) => line.name);
  const option = {
    ...buildLayout(names),
    xAxis: buildValueAxis(
      { name: chart.x_title, is_percentage: false },
      { min: xs[0], max: xs.at(-1), axisLabel, splitLine: { show: false } },
    ),
    yAxis: buildValueAxis(chart.scale, { scale: true }),
    series: [...bands, ...fitted, ...lines],
  };
  return { option, height: width < 520 ? 230 : PLOT_HEIGHT };
}

function listPoints(points: PointSeries, colors?: number[]): object[] {
  return points.xs.map((x, index) => {
    const tip = [points.name, points.texts?.[index]].filter(Boolean).join("\n");
    return { value: [x, points.ys[index], colors?.[index] ?? 0], ...describeMark(tip, points, index) };
  });
}

export function buildCurvePanel(chart: ChartSpecs["CurveChart"]): ChartPanel {
  const curves = [...chart.series, ...(chart.baseline ? [chart.baseline] : [])];
  const series = curves.map((curve, order) => ({
    type: "line",
    name: curve.name,
    symbol: "circle",
    symbolSize: 3,
    color: curve === chart.baseline ? getThemeColor("muted") : getSeriesColor(order),
    lineStyle: { type: curve === chart.baseline ? "dashed" : "solid" },
    data: listPoints(curve),
  }));
  const layout = buildLayout(curves.map((curve) => curve.name));
  return {
    option: { ...layout, xAxis: buildValueAxis(chart.x), yAxis: buildValueAxis(chart.y), series },
    height: PLOT_HEIGHT,
  };
}

/** Returns axis ranges in which a kilometer has about the same length in both directions. */
function fitMapRanges(chart: ChartSpecs["ScatterPlot"], aspectRatio: number): object[] {
  const [xs, ys] = [chart.series.flatMap((points) => points.xs), chart.series.flatMap((points) => points.ys)];
  const [west, east, south, north] = [Math.min(...xs), Math.max(...xs), Math.min(...ys), Math.max(...ys)];
  const shrink = Math.max(Math.cos(((north + south) * Math.PI) / 360), 0.25);
  const height = 1.06 * Math.max(north - south, ((east - west) * shrink) / aspectRatio, 0.001);
  const toRange = (center: number, length: number) => ({ min: center - length / 2, max: center + length / 2 });
  return [toRange((east + west) / 2, (height * aspectRatio) / shrink), toRange((north + south) / 2, height)];
}

export function buildScatterPanel(chart: ChartSpecs["ScatterPlot"], width: number): ChartPanel {
  const pointCount = chart.series.reduce((count, points) => count + points.xs.length, 0);
  const series = chart.series.map((points, order) => ({
    type: "scatter",
    name: points.name,
    color: points.is_remainder ? getThemeColor("neutral") : getSeriesColor(order),
    z: points.is_remainder ? 1 : 2,
    symbolSize: pointCount <= 150 ? 11 : pointCount <= 1500 ? 7 : 4,
    data: listPoints(points, chart.color?.[1]),
  }));
  const height = chart.is_map ? MAP_HEIGHT : PLOT_HEIGHT;
  const ranges = chart.is_map ? fitMapRanges(chart, (width - 70) / (height - 60)) : [];
  const [xAxis, yAxis] = [chart.x, chart.y].map((scale, index) =>
    buildValueAxis(scale, { scale: true, type: chart.is_logarithmic[index] ? "log" : "value", ...ranges[index] }),
  );
  const option = {
    ...buildLayout(
      chart.series.map((points) => points.name),
      chart.color ? { right: 90 } : {},
    ),
    xAxis,
    yAxis,
    series,
  };
  if (!chart.color) return { option, height };
  const [scale, values] = chart.color;
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const toText = (value: number) => formatTick(scale, Number(value.toPrecision(3)));
  const visualMap = {
    min,
    max,
    right: 0,
    top: "middle",
    itemWidth: 10,
    hoverLink: false,
    text: [`${scale.name} ${toText(max)}`, toText(min)],
    textStyle: { color: getThemeColor("muted") },
    inRange: { color: [getThemeColor("tint"), getThemeColor("shade")] },
  };
  return { option: { ...option, visualMap }, height };
}
