// A decision tree as nested disclosure elements, which fold by mouse or keyboard and wrap long conditions.

import { createBox, createButton, createElement } from "../dom.ts";
import { listLeaves } from "./diagrams.ts";
import type { ChartNode, ChartSpecs } from "./spec.ts";

const MAX_UNFOLDED_LEAVES = 32;
const UNFOLDED_DEPTH = 2;

export function renderTree(
  chart: ChartSpecs["TreeChart"],
  onMarkClick: ((mark: [number, number]) => void) | null,
): HTMLElement {
  const leaves = listLeaves(chart.root);
  const groups = [...new Set(leaves.map((leaf) => leaf.group))].toSorted();

  function renderNode(node: ChartNode, depth: number): HTMLElement {
    if (!node.children.length) {
      const [group, mark] = [chart.mark_group, node.mark];
      const canDrill = onMarkClick && typeof group === "number" && typeof mark === "number";
      const value = canDrill
        ? createButton(node.leaf_value, () => onMarkClick([group, mark]))
        : createElement("span", {}, node.leaf_value);
      value.className = "leaf-value";
      value.style.setProperty("--leaf", `var(--series-${groups.indexOf(node.group) % 8})`);
      return createBox("leaf", node.label, value);
    }
    const count = createElement("span", { className: "leaf-count" }, `${listLeaves(node).length} leaves`);
    const details = createElement("details", {}, createElement("summary", {}, node.label, count));
    // Children are created when first shown, since a tree may have thousands of nodes.
    const addChildren = () =>
      details.children.length === 1 && details.append(...node.children.map((child) => renderNode(child, depth + 1)));
    details.addEventListener("toggle", addChildren);
    details.open = leaves.length <= MAX_UNFOLDED_LEAVES || depth < UNFOLDED_DEPTH;
    if (details.open) addChildren();
    return details;
  }

  return createBox("tree", renderNode(chart.root, 0));
}
