// The list of cells, their run queue, and their synchronization with the server's draft.

import { callServer } from "./api.ts";
import { Cell, type RunRequest } from "./cell.ts";
import { showDialog } from "./dialogs.ts";
import { createBox, createButton, createElement } from "./dom.ts";
import type { CellRun, NotebookState } from "./types.ts";

const SYNC_DELAY_MS = 150;
const DRILL_STATEMENT = /^drill through (\w+ |"[^\n]*" )?row \d+;$/;

/** Dispatches `change` when the state changes, and `run` after each run. */
export class Notebook extends EventTarget {
  readonly element = createElement("main");
  state: NotebookState = { path: null, cells: [], is_modified: false, revision: 0 };
  /** Whether the server lacks some of the text. */
  hasPendingText = false;
  #cells: Cell[] = [];
  readonly #list = createBox("cells");
  #runQueue: Promise<unknown> = Promise.resolve();
  #syncQueue: Promise<unknown> = Promise.resolve();
  #syncTimer = 0;
  /** Stop and errors increase this, which discards the runs that were queued before. */
  #generation = 0;

  constructor(introduction: HTMLElement) {
    super();
    const addCell = createButton("+ Cell", () => this.insertCell("").focus(), { className: "add-cell" });
    this.element.append(introduction, this.#list, addCell);
  }

  get isEmpty(): boolean {
    return this.#cells.every((cell) => !cell.text.trim());
  }

  load(state: NotebookState, runs: Record<string, CellRun> = {}, runningId: string | null = null): void {
    for (const cell of this.#cells) cell.destroy();
    this.#cells = state.cells.map(({ id, text }) => new Cell(this, id, text));
    if (!this.#cells.length) this.#cells.push(new Cell(this, crypto.randomUUID(), ""));
    this.#list.append(...this.#cells.map((cell) => cell.element));
    for (const cell of this.#cells) {
      const run = runs[cell.id];
      if (run) cell.showRun(run);
      if (cell.id !== runningId) continue;
      const response = callServer<CellRun>("wait_for_run", { cell: cell.id });
      this.#runQueue = cell.showProgress(response).then(() => this.dispatchEvent(new Event("run")));
    }
    this.#cells[0]?.focus();
    this.setState(state);
  }

  setState(state: NotebookState): void {
    this.state = state;
    this.dispatchEvent(new Event("change"));
  }

  listPrecedingIds(cell: Cell): string[] {
    return this.#cells.slice(0, this.#cells.indexOf(cell)).map(({ id }) => id);
  }

  insertCell(text: string, after = this.#cells.at(-1)): Cell {
    const cell = new Cell(this, crypto.randomUUID(), text);
    this.#cells.splice(after ? this.#cells.indexOf(after) + 1 : 0, 0, cell);
    if (after) after.element.after(cell.element);
    else this.#list.append(cell.element);
    this.scheduleSync();
    return cell;
  }

  /** Writes `statement` in the last cell if that is empty, or else in a new one, and runs it. */
  async appendAndRun(statement: string): Promise<void> {
    const last = this.#cells.at(-1);
    await this.#runAndReveal(last && !last.text.trim() ? last : this.insertCell(""), statement);
  }

  /** Writes `statement` below `source`, where it replaces the statement of an earlier click. */
  drillThrough(source: Cell, statement: string): void {
    const next = this.#cells[this.#cells.indexOf(source) + 1];
    const isReusable = next && (!next.text.trim() || DRILL_STATEMENT.test(next.text));
    void this.#runAndReveal(isReusable ? next : this.insertCell("", source), statement);
  }

  async deleteCell(cell: Cell): Promise<void> {
    if (cell.text.trim() && !(await showDialog("Delete this cell?", "Delete", createElement("pre", {}, cell.text))))
      return;
    const index = this.#cells.indexOf(cell);
    this.#cells.splice(index, 1);
    cell.destroy();
    (this.#cells[index] ?? this.#cells.at(-1) ?? this.insertCell("")).focus();
    this.scheduleSync();
  }

  moveCell(cell: Cell, offset: -1 | 1): void {
    const index = this.#cells.indexOf(cell);
    const other = this.#cells[index + offset];
    if (!other) return;
    [this.#cells[index], this.#cells[index + offset]] = [other, cell];
    cell.element[offset < 0 ? "after" : "before"](other.element);
    cell.focus();
    this.scheduleSync();
  }

  focusNeighbor(cell: Cell, offset: -1 | 1): boolean {
    const other = this.#cells[this.#cells.indexOf(cell) + offset];
    other?.focus();
    return other !== undefined;
  }

  focusNext(cell: Cell): void {
    if (!this.focusNeighbor(cell, 1)) this.insertCell("").focus();
  }

  /** Runs `cell` after the queued runs. `prepare` gives what to run, or null; by default, the text as it is now. */
  queueRun(cell: Cell, prepare?: () => Promise<RunRequest | null>): Promise<void> {
    const current = { text: cell.text, editedIndex: null };
    const generation = this.#generation;
    if (cell.element.ariaBusy !== "true") cell.setStatus("queued");
    const run = this.#runQueue.then(async () => {
      cell.setStatus("");
      const isDiscarded = () => generation !== this.#generation || !this.#cells.includes(cell);
      if (isDiscarded()) return;
      const request = prepare ? await prepare() : current;
      await this.syncCells();
      if (!request || isDiscarded()) return;
      if (!(await cell.run(request))) this.#generation++;
      this.dispatchEvent(new Event("run"));
    });
    this.#runQueue = run.catch(() => {});
    return run;
  }

  async waitForRuns(): Promise<void> {
    await this.#runQueue;
  }

  async runAll(): Promise<void> {
    await Promise.all(this.#cells.map((cell) => this.queueRun(cell)));
  }

  async stopRuns(): Promise<void> {
    this.#generation++;
    await callServer("cancel_run");
  }

  scheduleSync(): void {
    this.hasPendingText = true;
    this.dispatchEvent(new Event("change"));
    clearTimeout(this.#syncTimer);
    this.#syncTimer = setTimeout(() => void this.syncCells(), SYNC_DELAY_MS);
  }

  syncCells(): Promise<void> {
    return this.#queueRequest(async () => {
      if (!this.hasPendingText) return;
      const listCells = () => this.#cells.map(({ id, text }) => ({ id, text }));
      const cells = listCells();
      const state = await callServer<NotebookState>("update_cells", { cells, revision: this.state.revision });
      this.hasPendingText = JSON.stringify(cells) !== JSON.stringify(listCells());
      this.setState(state);
    });
  }

  saveFile(path: string, overwrite: boolean): Promise<void> {
    return this.#queueRequest(async () =>
      this.setState(await callServer("save_notebook", { path, revision: this.state.revision, overwrite })),
    );
  }

  /** Runs `send` after any earlier request, since each needs the revision that the last one returned. */
  #queueRequest(send: () => Promise<void>): Promise<void> {
    const request = this.#syncQueue.then(send);
    this.#syncQueue = request.catch(() => {});
    return request;
  }

  async #runAndReveal(cell: Cell, statement: string): Promise<void> {
    cell.setText(statement);
    cell.element.scrollIntoView({ block: "nearest" });
    await this.queueRun(cell);
    // The result's height is known only after its rows and chart have arrived.
    const observer = new ResizeObserver(() => cell.element.scrollIntoView({ block: "nearest" }));
    observer.observe(cell.element);
    setTimeout(() => observer.disconnect(), 800);
  }
}
