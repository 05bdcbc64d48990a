// A notebook cell: an editor, and the results of its last run.

import type { EditorView } from "@codemirror/view";
import { callServer, toServerError } from "./api.ts";
import { renderError, showMessage } from "./dialogs.ts";
import { createBox, createButton, createElement, setChildren } from "./dom.ts";
import { createEditor, underlineErrors } from "./editor.ts";
import { showHelpAt } from "./help.ts";
import type { Notebook } from "./notebook.ts";
import { renderNotes, renderOutput } from "./output.ts";
import type { CellRun, StatementEdit } from "./types.ts";

const PROGRESS_INTERVAL_MS = 250;
const PARTIAL_RUN_NOTE =
  "a control repeats no statement that changes data or files; run the cell for the remaining ones";

/** `editedIndex` is that of the statement that a control changed, or null to run every statement. */
export interface RunRequest {
  text: string;
  editedIndex: number | null;
}

function formatSeconds(seconds: number): string {
  return seconds < 1 ? `${Math.max(Math.round(seconds * 1000), 1)} ms` : `${seconds.toFixed(1)} s`;
}

export class Cell {
  readonly id: string;
  readonly element: HTMLElement;
  readonly #notebook: Notebook;
  readonly #editor: EditorView;
  readonly #status = createBox("status");
  readonly #results = createBox("results");
  #lastRun: CellRun | null = null;
  /** The text after the last edit by a control. */
  #editedText: string | null = null;
  #outputController = new AbortController();

  constructor(notebook: Notebook, id: string, text: string) {
    this.id = id;
    this.#notebook = notebook;
    const handleKey = (action: () => unknown) => () => (void action(), true);
    this.#editor = createEditor(text, {
      keys: {
        "Mod-Enter": handleKey(() => notebook.queueRun(this)),
        "Shift-Enter": handleKey(() => (void notebook.queueRun(this), notebook.focusNext(this))),
        "Mod-Shift-ArrowUp": handleKey(() => notebook.moveCell(this, -1)),
        "Mod-Shift-ArrowDown": handleKey(() => notebook.moveCell(this, 1)),
        F1: handleKey(() => showHelpAt(this.text, this.#editor.state.selection.main.head)),
        ArrowUp: () => this.#editor.state.selection.main.head === 0 && notebook.focusNeighbor(this, -1),
        ArrowDown: () => this.#editor.state.selection.main.head === this.text.length && notebook.focusNeighbor(this, 1),
      },
      onChange: () => {
        this.#markStale();
        notebook.scheduleSync();
      },
      listPrecedingIds: () => notebook.listPrecedingIds(this),
      getRunError: () => (this.#lastRun?.text === this.text ? this.#lastRun.error : null),
    });
    const createAction = (symbol: string, label: string, action: () => unknown) =>
      createButton(symbol, action, { className: "icon", ariaLabel: label, title: label });
    const run = createButton("", () => notebook.queueRun(this), {
      className: "run",
      ariaLabel: "Run",
      title: "Run (Ctrl+Enter)",
    });
    const actions = createBox(
      "cell-actions",
      createAction("+", "Add a cell below", () => notebook.insertCell("", this).focus()),
      createAction("↑", "Move up", () => notebook.moveCell(this, -1)),
      createAction("↓", "Move down", () => notebook.moveCell(this, 1)),
      createAction("×", "Delete cell", () => notebook.deleteCell(this)),
    );
    const source = createBox("source", run, this.#editor.dom, this.#status);
    this.element = createElement("section", { className: "cell" }, actions, source, this.#results);
  }

  get text(): string {
    return this.#editor.state.doc.toString();
  }

  /** Replaces the text as an edit, which Ctrl+Z reverts. */
  setText(text: string): void {
    this.#editor.dispatch({ changes: { from: 0, to: this.text.length, insert: text } });
  }

  focus(): void {
    this.#editor.focus();
    this.element.scrollIntoView({ block: "nearest" });
  }

  destroy(): void {
    this.#outputController.abort();
    this.#editor.destroy();
    this.element.remove();
  }

  setStatus(text: string): void {
    this.#status.replaceChildren(text);
  }

  /** Returns whether every statement that ran succeeded. */
  run({ text, editedIndex }: RunRequest): Promise<boolean> {
    const preceding = this.#notebook.listPrecedingIds(this);
    const request = { cell: this.id, text, preceding, edited_index: editedIndex };
    return this.showProgress(callServer<CellRun>("run_cell", request), editedIndex ?? -1);
  }

  /** Shows the progress and Stop until `response` arrives, and then its results. */
  async showProgress(response: Promise<CellRun>, preferredIndex = -1): Promise<boolean> {
    const startTime = performance.now();
    const [bar, label] = [createElement("progress"), createElement("span")];
    this.element.ariaBusy = "true";
    this.#status.replaceChildren(
      label,
      bar,
      createButton("Stop", () => this.#notebook.stopRuns(), { className: "danger" }),
    );
    const timer = setInterval(async () => {
      const progress = await callServer<{ text: string; fraction: number | null }>("get_progress").catch(() => null);
      label.textContent = [progress?.text, formatSeconds((performance.now() - startTime) / 1000)]
        .filter(Boolean)
        .join(", ");
      if (typeof progress?.fraction === "number") bar.value = progress.fraction;
      else bar.removeAttribute("value");
    }, PROGRESS_INTERVAL_MS);
    const run = await response.catch((error) => ({
      text: this.text,
      outputs: [],
      error: toServerError(error),
      is_partial: false,
    }));
    clearInterval(timer);
    this.element.ariaBusy = "false";
    this.showRun(run, preferredIndex);
    return !run.error;
  }

  /** Shows the last result that has rows, or the one at `preferredIndex` if a control has changed it. */
  showRun(run: CellRun, preferredIndex = -1): void {
    this.#lastRun = run;
    this.setStatus(
      run.outputs.length ? formatSeconds(run.outputs.reduce((sum, output) => sum + output.seconds, 0)) : "",
    );
    const isEdited = preferredIndex >= 0 && run.outputs[preferredIndex]?.tables.length;
    this.#showOutput(run, isEdited ? preferredIndex : run.outputs.findLastIndex((output) => output.tables.length));
    underlineErrors(this.#editor);
  }

  #showOutput(run: CellRun, index: number): void {
    const focusedName = this.#results.querySelector(":focus")?.getAttribute("name");
    this.#outputController.abort();
    this.#outputController = new AbortController();
    const output = run.outputs[index];
    const steps = run.outputs.flatMap((step, stepIndex) => {
      const properties = { title: step.statement, ariaPressed: String(stepIndex === index) };
      return step.tables.length
        ? [createButton(step.statement, () => this.#showOutput(run, stepIndex), properties)]
        : [];
    });
    const messages = run.outputs.filter((step) => !step.tables.length).flatMap((step) => step.notes);
    const host = {
      isLast: index === run.outputs.length - 1 && !run.error && !run.is_partial,
      signal: this.#outputController.signal,
      applyEdit: (edit: StatementEdit) => void this.#applyEdit(index, edit),
      drillThrough: (rowNumber: number) => void this.#drillThrough(index, output?.id, rowNumber),
    };
    // The old height stays until the chart is drawn, so that the page does not jump under a slider.
    this.#results.style.minHeight = output ? `${this.#results.offsetHeight}px` : "";
    setTimeout(() => (this.#results.style.minHeight = ""), 600);
    setChildren(
      this.#results,
      renderNotes(messages.length || output || run.error || !run.outputs.length ? messages : ["done"]),
      steps.length > 1 && createBox("steps", ...steps),
      output && renderOutput(output, host),
      run.is_partial && renderNotes([PARTIAL_RUN_NOTE]),
      run.error && renderError(run.error),
    );
    this.#markStale();
    if (focusedName) this.#results.querySelector<HTMLElement>(`[name="${CSS.escape(focusedName)}"]`)?.focus();
  }

  async #applyEdit(index: number, edit: StatementEdit): Promise<void> {
    // While typed text runs, the controls still belong to the statement that it replaces.
    if (this.text !== this.#editedText && !this.#checkCurrent()) return;
    // An edit applies to the text of the last run, so it waits for earlier edits and never overwrites typing.
    await this.#notebook.queueRun(this, async () => {
      if (!this.#checkCurrent()) return null;
      const request = { cell: this.id, text: this.text, index, edit };
      const [text, editedIndex] = await callServer<[string, number]>("edit_statement", request);
      if (!this.#checkCurrent()) return null;
      this.setText((this.#editedText = text));
      return { text, editedIndex };
    });
  }

  async #drillThrough(index: number, output: number | undefined, rowNumber: number): Promise<void> {
    if (!this.#checkCurrent()) return;
    const request = { cell: this.id, text: this.text, index, output, row_number: rowNumber };
    // If a queued run replaces this result, the server rejects the row number.
    await this.#notebook.waitForRuns();
    this.#notebook.drillThrough(this, await callServer<string>("build_drill_statement", request));
  }

  /** Returns whether the results are those of the text, and shows a message if not. */
  #checkCurrent(): boolean {
    const isCurrent = this.#lastRun?.text === this.text;
    if (!isCurrent) showMessage("The text has changed since this result. Run the cell first.");
    return isCurrent;
  }

  #markStale(): void {
    this.element.classList.toggle("is-stale", this.#lastRun !== null && this.#lastRun.text !== this.text);
  }
}
