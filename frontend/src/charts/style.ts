// The colors, axes and data items that all chart types share.

import type { EChartsCoreOption } from "echarts/core";
import { getThemeColor } from "../theme.ts";
import type { Marked, Scale } from "./spec.ts";

export interface ChartPanel {
  option: EChartsCoreOption;
  height: number;
}

/** The fields that a data item has besides those of ECharts. */
export interface MarkData {
  tip?: string;
  mark?: [number, number];
}

const PALETTE_SIZE = 8;
const PERCENT_TICKS = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 4 });
const COMPACT_TICKS = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });
const PLAIN_TICKS = new Intl.NumberFormat("en", { maximumSignificantDigits: 8 });

export function getSeriesColor(index: number): string {
  return getThemeColor(`series-${index % PALETTE_SIZE}`);
}

export function describeMark(tip: string, group: Marked | null = null, index = 0): MarkData {
  return typeof group?.mark_group === "number" ? { tip, mark: [group.mark_group, index] } : { tip };
}

export function formatTick(scale: Scale, value: number): string {
  return (scale.is_percentage ? PERCENT_TICKS : Math.abs(value) >= 1e6 ? COMPACT_TICKS : PLAIN_TICKS).format(value);
}

export function buildValueAxis(scale: Scale, overrides: object = {}): object {
  const color = getThemeColor("muted");
  // Fixed ends are not round numbers.
  const endLabels = "min" in overrides && { showMinLabel: false, showMaxLabel: false };
  return {
    type: "value",
    name: scale.name,
    nameLocation: "middle",
    nameGap: 26,
    nameTextStyle: { color },
    axisLine: { show: false },
    axisTick: { show: false },
    axisLabel: { color, hideOverlap: true, ...endLabels, formatter: (value: number) => formatTick(scale, value) },
    splitLine: { lineStyle: { color: getThemeColor("gridline") } },
    ...overrides,
  };
}

export function buildCategoryAxis(labels: string[], width: number, overrides: object = {}): object {
  return {
    type: "category",
    data: labels,
    inverse: true,
    axisTick: { show: false },
    axisLine: { lineStyle: { color: getThemeColor("border") } },
    axisLabel: { color: getThemeColor("text"), interval: 0, width, overflow: "truncate", ellipsis: "…" },
    ...overrides,
  };
}

/** Returns the grid, with a legend above it if there are several `names`. */
export function buildLayout(names: string[], margins: object = {}): EChartsCoreOption {
  const show = names.length > 1;
  const textStyle = { color: getThemeColor("text"), width: names.length > 3 ? 160 : 260, overflow: "truncate" };
  return {
    legend: {
      show,
      data: names,
      type: "scroll",
      top: 0,
      left: 0,
      icon: "roundRect",
      itemWidth: 12,
      itemHeight: 12,
      textStyle,
    },
    grid: {
      left: 8,
      right: 20,
      top: show ? 36 : 10,
      bottom: 4,
      outerBounds: { left: 2, right: 2, top: 2, bottom: 2 },
      ...margins,
    },
  };
}

export function buildDataLabel(getText: (index: number) => string | undefined, overrides: object = {}): object {
  const formatter = ({ dataIndex }: { dataIndex: number }) => getText(dataIndex) ?? "";
  return { show: true, position: "right", color: getThemeColor("muted"), fontSize: 11, formatter, ...overrides };
}
