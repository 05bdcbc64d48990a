// One statement's result: its controls, chart, tables, plan and notes.

import { callServer, downloadFile, toServerError } from "./api.ts";
import type { Chart } from "./charts/spec.ts";
import { renderControls } from "./controls.ts";
import { renderError, showMessage } from "./dialogs.ts";
import { createBox, createButton, createElement, formatMessage, setChildren } from "./dom.ts";
import { createMenu, type MenuItem } from "./menu.ts";
import type { Output, StatementEdit, TableAddress, TableInfo } from "./types.ts";

export interface OutputHost {
  /** Whether an operation that is appended to the cell applies to this result. */
  isLast: boolean;
  signal: AbortSignal;
  applyEdit(edit: StatementEdit): void;
  drillThrough(rowNumber: number): void;
}

const DOWNLOAD_SUFFIXES = [".csv", ".xlsx", ".parquet", ".json"];
const IMAGE_SUFFIXES = [".png", ".svg"];

// These load in the background, so that the editor does not wait for them.
const gridModule = import("./grid.ts");
const chartModule = import("./charts/view.ts");

export function renderNotes(notes: string[]): HTMLElement {
  return createElement(
    "ul",
    { className: "notes" },
    ...notes.map((note) => createElement("li", {}, ...formatMessage(note))),
  );
}

export function renderOutput(output: Output, host: OutputHost): HTMLElement {
  if (!output.tables.length) return renderNotes(output.notes.length ? output.notes : ["done"]);
  const [tools, panel] = [createBox("tools"), createElement("div", { className: "panel", role: "tabpanel" })];
  const tabList = createElement("div", { className: "tabs", role: "tablist" });
  let controller = new AbortController();

  function addTab(label: string, show: (signal: AbortSignal) => Promise<void> | void): void {
    const tab = createButton(
      label,
      async () => {
        for (const other of tabList.children) other.ariaSelected = String(other === tab);
        controller.abort();
        controller = new AbortController();
        const signal = AbortSignal.any([controller.signal, host.signal]);
        tools.replaceChildren();
        try {
          await show(signal);
        } catch (error) {
          if (!signal.aborted) panel.replaceChildren(renderError(toServerError(error)));
        }
      },
      { role: "tab" },
    );
    tabList.append(tab);
  }

  async function showTable(table: TableInfo, signal: AbortSignal): Promise<void> {
    const address = { output: output.id, table: table.name };
    const isSideTable = table.name.startsWith(".");
    const drill = output.can_drill && !isSideTable ? host.drillThrough : null;
    const [chartBox, gridBox] = [createBox("chart"), createBox("rows")];
    let suffixes = DOWNLOAD_SUFFIXES;
    const download = (suffix: string) =>
      downloadFile("export_table", { ...address, suffix }, (table.name.replace(".", "") || "result") + suffix);
    setChildren(
      tools,
      output.has_display_clause && !isSideTable && table.row_count > 0 && createMenu("Chart type", listChartTypes),
      createMenu("Download", () => suffixes.map((suffix) => [suffix, () => download(suffix)])),
    );
    panel.replaceChildren(chartBox, gridBox);
    await (await gridModule).mountGrid(gridBox, address, table, table.name ? null : drill, signal);
    // The rows stay if the chart fails.
    const chart = await callServer<Chart | null>("get_chart", address).catch((error) => {
      chartBox.append(renderError(toServerError(error)));
      return null;
    });
    const { renderChart } = await chartModule;
    if (!chart || signal.aborted) return;
    chartBox.append(renderChart(chart, drill && ((mark) => void drillMark(address, mark, drill)), signal));
    // `export` draws the chart of a result, not that of a side table or a pivot.
    if (!table.name) suffixes = [...DOWNLOAD_SUFFIXES, ...IMAGE_SUFFIXES];
  }

  async function listChartTypes(): Promise<MenuItem[]> {
    const forms = await callServer<string[]>("list_chart_types", { output: output.id });
    return forms.map((form) => [form, () => host.applyEdit({ type: "set_display", form })]);
  }

  const { text } = output;
  if (text !== null) addTab("Text", () => panel.replaceChildren(createElement("pre", {}, text)));
  for (const table of output.tables)
    addTab(table.name.replace(".", "") || "Result", (signal) => showTable(table, signal));
  if (output.has_plan) {
    addTab("Plan", async (signal) => {
      const lines = await callServer<string[]>("get_plan", { output: output.id });
      if (!signal.aborted) panel.replaceChildren(createElement("pre", {}, lines.join("\n")));
    });
  }
  tabList.querySelector("button")?.click();
  const controls = renderControls(host.isLast ? output.controls : { ...output.controls, axes: [] }, host.applyEdit);
  return createBox("output", createBox("toolbar", tabList, tools), controls, panel, renderNotes(output.notes));
}

async function drillMark(
  address: TableAddress,
  [group, mark]: [number, number],
  drill: (rowNumber: number) => void,
): Promise<void> {
  const rowNumber = await callServer<number | null>("find_mark_row", { ...address, mark_group: group, mark });
  if (rowNumber === null) showMessage("This mark does not stand for one row of the result.");
  else drill(rowNumber);
}
