// Sliders, item filters and cube operations. Each one edits the cell's statements.

import { type Child, createBox, createButton, createElement } from "./dom.ts";
import { createMenu } from "./menu.ts";
import type { AxisControl, ItemFilter, ResultControls, StatementEdit, ThresholdSlider } from "./types.ts";

type EditHandler = (edit: StatementEdit) => void;

const KEYBOARD_DELAY_MS = 250;

function renderSlider(slider: ThresholdSlider, onEdit: EditHandler): HTMLElement {
  const [factor, unit] = slider.is_percentage ? [100, "%"] : [1, ""];
  const step = 10 ** Math.floor(Math.log10(slider.maximum * factor) - 1.5);
  const round = (value: number) => String(Number(value.toPrecision(3)));
  const limits = {
    min: round(step),
    max: round(Math.ceil((slider.maximum * factor) / step) * step),
    step: round(step),
  };
  const input = createElement("input", {
    type: "range",
    name: slider.name,
    ...limits,
    value: round(slider.value * factor),
  });
  const output = createElement("output", {}, slider.value ? `≥ ${round(slider.value * factor)}${unit}` : "any");
  let timer = 0;
  input.addEventListener("input", () => (output.textContent = `≥ ${input.value}${unit}`));
  input.addEventListener("change", () => {
    clearTimeout(timer);
    timer = setTimeout(
      () => onEdit({ type: "set_option", name: slider.name, value: input.value + unit }),
      KEYBOARD_DELAY_MS,
    );
  });
  return createElement("label", { className: "control", title: slider.description }, slider.name, input, output);
}

function renderItemFilter(filter: ItemFilter, onEdit: EditHandler): Child[] {
  const items = createElement("datalist", { id: crypto.randomUUID() }, ...filter.items.map((item) => new Option(item)));
  const input = createElement("input", {
    name: "item",
    placeholder: "Filter by item",
    ariaLabel: "Filter by item",
    size: 14,
  });
  input.setAttribute("list", items.id);
  const sides = filter.columns.map((column) => new Option(`in ${column}`, column));
  const side = createElement(
    "select",
    { ariaLabel: "Side", hidden: sides.length < 2 },
    new Option("anywhere", ""),
    ...sides,
  );
  // Not on `change`, which also fires when the focus moves to the side.
  const applyFilter = () =>
    input.value && onEdit({ type: "filter_item", item: input.value, column: side.value || null });
  input.addEventListener("keydown", (event) => event.key === "Enter" && applyFilter());
  input.addEventListener("input", (event) => {
    const isSuggestion = !event.inputType || event.inputType === "insertReplacementText";
    if (isSuggestion) applyFilter();
  });
  const properties = { title: filter.condition ?? "" };
  const clear =
    filter.condition !== null && createButton("Clear filter", () => onEdit({ type: "clear_filter" }), properties);
  return [createBox("control", input, side, items, clear)];
}

function renderAxis(axis: AxisControl, onEdit: EditHandler): HTMLElement {
  const append = (text: string) => () => onEdit({ type: "append_statement", text });
  const buttons = Object.entries(axis.operations).map(([label, text]) =>
    createButton(label, append(text), { title: text }),
  );
  const slices =
    axis.slices.length > 1 && createMenu("slice", () => axis.slices.map(([label, text]) => [label, append(text)]));
  const label = createElement("b", {}, axis.label);
  return createElement(
    "div",
    { className: "control axis", role: "group", ariaLabel: axis.label },
    label,
    ...buttons,
    slices,
  );
}

export function renderControls(controls: ResultControls, onEdit: EditHandler): HTMLFieldSetElement {
  return createElement(
    "fieldset",
    { className: "controls" },
    ...controls.sliders.map((slider) => renderSlider(slider, onEdit)),
    ...(controls.item_filter ? renderItemFilter(controls.item_filter, onEdit) : []),
    ...controls.axes.map((axis) => renderAxis(axis, onEdit)),
  );
}
