// Opens, saves and reports notebooks, and loads dropped files.

import { callServer, downloadFile, RequestError, uploadFile } from "./api.ts";
import { showDialog, showMessage } from "./dialogs.ts";
import { createBox, createElement } from "./dom.ts";
import type { Notebook } from "./notebook.ts";
import type { NotebookState } from "./types.ts";

const HTTP_CONFLICT = 409;
const SCRIPT_NAME = /\.(dmql|sql)$/i;

async function openNotebook(notebook: Notebook, path: string | null, shouldDiscardDraft = false): Promise<void> {
  await notebook.syncCells();
  notebook.load(await callServer<NotebookState>("open_notebook", { path, should_discard_draft: shouldDiscardDraft }));
}

async function listNotebooks(notebook: Notebook): Promise<{ files: string[]; drafts: (string | null)[] }> {
  await notebook.syncCells();
  return callServer("list_notebooks");
}

export async function createNotebook(notebook: Notebook): Promise<void> {
  const hasDraft = (await listNotebooks(notebook)).drafts.includes(null);
  if (hasDraft && !(await showDialog("Discard the untitled notebook?", "Discard", "It has text that was never saved.")))
    return;
  await openNotebook(notebook, null, true);
}

export async function chooseNotebook(notebook: Notebook): Promise<void> {
  const { files, drafts } = await listNotebooks(notebook);
  const paths = [...new Set([...drafts, ...files])];
  const options = paths.map(
    (path) => new Option(`${path ?? "untitled"}${drafts.includes(path) ? " (unsaved changes)" : ""}`),
  );
  const list = createElement("select", { size: 10, ariaLabel: "Notebooks", required: true }, ...options);
  list.selectedIndex = 0;
  list.addEventListener("dblclick", () => list.closest("dialog")?.close("submit"));
  const revert = createElement("input", { type: "checkbox" });
  const revertLabel = drafts.length > 0 && createElement("label", {}, revert, "Discard its unsaved changes");
  const content = paths.length ? createBox("stack", list, revertLabel) : "The starting directory has no .dmql file.";
  if (await showDialog("Open a notebook", paths.length ? "Open" : null, content)) {
    await openNotebook(notebook, paths[list.selectedIndex] ?? null, revert.checked);
  }
}

export async function saveNotebook(notebook: Notebook, shouldAskName = false): Promise<void> {
  let path = notebook.state.path;
  if (path === null || shouldAskName) {
    const input = createElement("input", { value: path ?? "analysis.dmql", ariaLabel: "File name", required: true });
    if (!(await showDialog("Save the notebook", "Save", createBox("stack", input)))) return;
    path = SCRIPT_NAME.test(input.value) ? input.value : `${input.value}.dmql`;
  }
  await notebook.syncCells();
  try {
    await notebook.saveFile(path, false);
  } catch (error) {
    if (!(error instanceof RequestError && error.status === HTTP_CONFLICT)) throw error;
    if (await showDialog("Overwrite the file?", "Overwrite", `${error.message}.`)) await notebook.saveFile(path, true);
  }
}

export async function downloadReport(notebook: Notebook): Promise<void> {
  const hideCode = createElement("input", { type: "checkbox" });
  const summary = createElement(
    "p",
    {},
    "One HTML page with the comments, the charts and the first 50 rows of each result.",
  );
  if (
    !(await showDialog(
      "Download a report",
      "Download",
      summary,
      createElement("label", {}, hideCode, "Hide the statements"),
    ))
  )
    return;
  await notebook.syncCells();
  const stem = (notebook.state.path ?? "report").replace(/^.*\//, "").replace(SCRIPT_NAME, "");
  await downloadFile("export_report", { is_code_hidden: hideCode.checked }, `${stem}.html`);
}

/** Copies each file to the starting directory. A data file is loaded, and a script is opened but not run. */
export async function loadFiles(notebook: Notebook, files: Iterable<File>): Promise<void> {
  for (const file of files) {
    showMessage(`Copying ${file.name} to the starting directory`);
    const { name, statement } = await uploadFile(file);
    await (SCRIPT_NAME.test(name) ? openNotebook(notebook, name) : notebook.appendAndRun(statement));
  }
}

export function chooseDataFiles(notebook: Notebook): void {
  const input = createElement("input", { type: "file", multiple: true });
  input.addEventListener("change", () => void loadFiles(notebook, input.files ?? []));
  input.click();
}

export function acceptDroppedFiles(notebook: Notebook): void {
  const { classList } = document.body;
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    classList.add("is-drop-target");
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || classList.remove("is-drop-target"));
  const handleDrop = (event: DragEvent) => {
    classList.remove("is-drop-target");
    if (!event.dataTransfer?.files.length) return;
    // In the capture phase, this keeps an editor from pasting the file's content.
    event.preventDefault();
    event.stopPropagation();
    void loadFiles(notebook, [...event.dataTransfer.files]);
  };
  document.addEventListener("drop", handleDrop, { capture: true });
}
