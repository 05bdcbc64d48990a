// Trees, dendrograms and graphs.

import { getThemeColor } from "../theme.ts";
import type { ChartNode, ChartSpecs } from "./spec.ts";
import {
  buildCategoryAxis,
  buildLayout,
  buildValueAxis,
  type ChartPanel,
  describeMark,
  getSeriesColor,
} from "./style.ts";

export function listLeaves(node: ChartNode): ChartNode[] {
  return node.children.length ? node.children.flatMap(listLeaves) : [node];
}

export function buildDendrogramPanel(chart: ChartSpecs["Dendrogram"], width: number): ChartPanel {
  const leaves = listLeaves(chart.root);
  const groups = [...new Set(leaves.map((leaf) => leaf.group))];
  const series: object[] = [];

  /** Adds the branches below `node`, and returns its row. */
  function addBranches(node: ChartNode): number {
    if (!node.children.length) return leaves.indexOf(node);
    const rows = node.children.map(addBranches);
    const data = node.children.flatMap((child, index) => {
      const ends = [
        [child.height, rows[index]],
        [node.height, rows[index]],
      ];
      return index ? ends.toReversed() : ends;
    });
    const [group, ...others] = new Set(listLeaves(node).map((leaf) => leaf.group));
    const color = others.length || !group ? getThemeColor("muted") : getSeriesColor(groups.indexOf(group));
    series.push({ type: "line", data, color, showSymbol: false, silent: true, yAxisIndex: 1 });
    return rows.reduce((sum, row) => sum + row) / rows.length;
  }

  addBranches(chart.root);
  const labels = leaves.map((leaf) => [leaf.label, leaf.leaf_value].filter(Boolean).join(": "));
  const yAxis = [
    buildCategoryAxis(labels, width * 0.3),
    { show: false, inverse: true, min: -0.5, max: leaves.length - 0.5 },
  ];
  return {
    option: { ...buildLayout([]), xAxis: buildValueAxis(chart.scale), yAxis, series },
    height: leaves.length * 18 + 60,
  };
}

export function buildGraphPanel(chart: ChartSpecs["GraphChart"], width: number): ChartPanel {
  const sides = (["source", "target"] as const).map((side) => [...new Set(chart.edges.map((edge) => edge[side]))]);
  const height = Math.max(...sides.map((names) => names.length)) * 28 + 30;
  const nodes = sides.flatMap((names, side) =>
    names.map((name, row) => ({
      id: `${side} ${name}`,
      value: [side, (row + 0.5) / names.length],
      label: { position: side ? "right" : "left", formatter: () => name },
      ...describeMark(name),
    })),
  );
  const [maxWeight, maxColor] = (["weight", "color"] as const).map((key) =>
    Math.max(...chart.edges.map((edge) => Math.abs(edge[key]))),
  );
  const links = chart.edges.map((edge, index) => ({
    source: `0 ${edge.source}`,
    target: `1 ${edge.target}`,
    lineStyle: {
      width: 1 + (4 * Math.abs(edge.weight)) / (maxWeight || 1),
      opacity: 0.25 + (0.7 * Math.abs(edge.color)) / (maxColor || 1),
    },
    ...describeMark(`${edge.source} => ${edge.target}\n${edge.text}`, chart, index),
  }));
  const series = {
    type: "graph",
    coordinateSystem: "cartesian2d",
    nodes,
    links,
    symbolSize: 9,
    edgeSymbol: ["none", "arrow"],
    edgeSymbolSize: 9,
    itemStyle: { color: getThemeColor("muted") },
    lineStyle: { color: getSeriesColor(0) },
    label: { show: true, color: getThemeColor("text"), width: width * 0.3, overflow: "truncate" },
    emphasis: { focus: "adjacency" },
  };
  const axis = { show: false, min: 0, max: 1 };
  const grid = { left: "32%", right: "32%", top: 4, bottom: 4 };
  return { option: { grid, xAxis: axis, yAxis: { ...axis, inverse: true }, series: [series] }, height };
}
