// Assembles the page.

import { callServer, toServerError } from "./api.ts";
import { CatalogView } from "./catalog.ts";
import { renderError, showMessage } from "./dialogs.ts";
import { createBox, createButton, createElement, setChildren } from "./dom.ts";
import { defineLanguage } from "./editor.ts";
import * as files from "./files.ts";
import { helpPanel, showHelp } from "./help.ts";
import { createMenu } from "./menu.ts";
import { Notebook } from "./notebook.ts";
import { composeStatement } from "./statement_form.ts";
import { applyTheme, toggleTheme } from "./theme.ts";
import type { CatalogEntry, CellRun, NotebookState, TaskForm } from "./types.ts";

const EXAMPLE_KINDS = ["profile", "associations", "classification", "forecast", "clusters"];

const introduction = createBox("introduction");
const notebook = new Notebook(introduction);
const catalog = new CatalogView({
  runStatement: (statement) => notebook.appendAndRun(statement),
  openForm: runComposedStatement,
  chooseFiles: () => files.chooseDataFiles(notebook),
});

async function runComposedStatement(table?: CatalogEntry): Promise<void> {
  const statement = await composeStatement(catalog.sources, table);
  if (statement) await notebook.appendAndRun(statement);
}

/** Offers first statements: the tasks' examples on the demo database, or else the catalog's actions. */
async function renderIntroduction(): Promise<void> {
  const tables = catalog.catalog.Tables ?? [];
  const text = tables.length
    ? "Type a statement, build one with Mine…, or start from one of these."
    : "Drop a data file on this page, or try the demo database.";
  setChildren(
    introduction,
    createElement("h1", {}, "What is in your data?"),
    createElement(
      "p",
      { className: "hint" },
      `${text} Every click writes a statement, so the notebook is a script that you can run again.`,
    ),
  );
  const heading = [...introduction.children];
  // The first request imports every task, so the heading does not wait for it.
  const tasks = catalog.isDemo ? await callServer<TaskForm[]>("get_task_forms") : [];
  const examples = EXAMPLE_KINDS.flatMap((kind) => tasks.find((task) => task.kind === kind)?.example ?? []);
  const actions = tables.slice(0, 3).flatMap((table) => Object.values(table.actions).toReversed());
  const statements = examples.length ? examples : actions.length ? actions : ["use database demo"];
  const buttons = statements.map((statement) => createButton(statement, () => notebook.appendAndRun(`${statement};`)));
  introduction.replaceChildren(...heading, ...buttons);
}

function renderHeader(): HTMLElement {
  const title = createBox("file-name");
  notebook.addEventListener("change", () => {
    const [name, isModified] = [
      notebook.state.path ?? "untitled",
      notebook.state.is_modified || notebook.hasPendingText,
    ];
    setChildren(title, name, isModified && createElement("small", {}, "unsaved"));
    document.title = `${name} · dmql`;
    introduction.hidden = !notebook.isEmpty;
  });
  const fileMenu = createMenu("File", () => [
    ["New", () => files.createNotebook(notebook)],
    ["Open…", () => files.chooseNotebook(notebook)],
    ["Save as…", () => files.saveNotebook(notebook, true)],
    ["Load a data file…", () => files.chooseDataFiles(notebook)],
  ]);
  return createElement(
    "header",
    {},
    createBox("brand", createElement("img", { src: "/assets/icon.svg", alt: "" }), "dmql"),
    fileMenu,
    createButton("Save", () => files.saveNotebook(notebook), { title: "Ctrl+S" }),
    title,
    createButton("Mine…", () => runComposedStatement(), { className: "primary", title: "Build a statement (Ctrl+K)" }),
    createButton("Run all", () => notebook.runAll()),
    createButton("Report", () => files.downloadReport(notebook)),
    createButton("Help", () => (helpPanel.hidden ? showHelp("") : (helpPanel.hidden = true))),
    createButton("◐", toggleTheme, { ariaLabel: "Switch theme", title: "Switch theme" }),
  );
}

function bindShortcuts(): void {
  const actions: Record<string, () => Promise<void>> = {
    s: () => files.saveNotebook(notebook),
    k: () => runComposedStatement(),
    ".": () => notebook.stopRuns(),
  };
  document.addEventListener("keydown", (event) => {
    const action = (event.ctrlKey || event.metaKey) && !event.shiftKey && !event.altKey && actions[event.key];
    if (!action) return;
    event.preventDefault();
    if (!document.querySelector("dialog")) void action();
  });
}

async function refreshCatalog(): Promise<void> {
  await catalog.refresh();
  if (notebook.isEmpty) await renderIntroduction();
}

async function startPage(): Promise<void> {
  const start = await callServer<{
    notebook: NotebookState;
    runs: Record<string, CellRun>;
    running_cell: string | null;
    keywords: string[];
  }>("get_notebook");
  defineLanguage(start.keywords);
  document.body.replaceChildren(renderHeader(), catalog.element, notebook.element, helpPanel);
  notebook.load(start.notebook, start.runs, start.running_cell);
  notebook.addEventListener("run", () => void refreshCatalog());
  files.acceptDroppedFiles(notebook);
  bindShortcuts();
  addEventListener("beforeunload", (event) => notebook.hasPendingText && event.preventDefault());
  await catalog.refresh();
  await renderIntroduction();
}

applyTheme();
addEventListener("unhandledrejection", (event) => showMessage(toServerError(event.reason)));
// A new launch on the same port changes only the fragment, which does not reload the page.
addEventListener("hashchange", () => location.reload());
startPage().catch((error) => document.body.replaceChildren(createBox("fatal", renderError(toServerError(error)))));
