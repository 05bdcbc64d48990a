// The sidebar of tables, results, hierarchies and cubes.

import { callServer, toServerError } from "./api.ts";
import { renderError } from "./dialogs.ts";
import { createBox, createButton, createElement, setChildren } from "./dom.ts";
import type { Catalog, CatalogEntry } from "./types.ts";

const MAX_SECTION_ENTRIES = 200;

export interface CatalogHost {
  runStatement(statement: string): unknown;
  openForm(table: CatalogEntry): unknown;
  chooseFiles(): unknown;
}

export class CatalogView {
  readonly element = createElement("nav", { ariaLabel: "Catalog" });
  catalog: Catalog = {};
  isDemo = false;
  readonly #host: CatalogHost;
  readonly #search = createElement("input", {
    type: "search",
    placeholder: "Find a table or column",
    ariaLabel: "Search the catalog",
  });
  readonly #sections = createBox("sections");

  constructor(host: CatalogHost) {
    this.#host = host;
    this.#search.addEventListener("input", () => this.#render());
    this.element.append(this.#search, this.#sections, createButton("Load a file…", host.chooseFiles));
  }

  /** The tables and results that a statement can read. */
  get sources(): CatalogEntry[] {
    return Object.values(this.catalog).flatMap((entries) => entries.filter((entry) => entry.columns.length));
  }

  async refresh(): Promise<void> {
    const response = await callServer<{ sections: Catalog; is_demo: boolean }>("get_catalog");
    [this.catalog, this.isDemo] = [response.sections, response.is_demo];
    this.#render();
  }

  #render(): void {
    const search = this.#search.value.toLowerCase();
    const openNames = new Set(
      [...this.#sections.querySelectorAll<HTMLElement>("details[open]")].map((details) => details.title),
    );
    const sections = Object.entries(this.catalog).flatMap(([heading, entries]) => {
      const matches = entries.filter((entry) =>
        [entry, ...entry.columns].some(({ name }) => name.toLowerCase().includes(search)),
      );
      const items = matches.slice(0, MAX_SECTION_ENTRIES).map((entry) => this.#renderEntry(entry, openNames));
      const omitted = `${(matches.length - items.length).toLocaleString("en")} more; search to find them.`;
      if (matches.length > items.length) items.push(createElement("p", { className: "hint" }, omitted));
      return matches.length ? [createElement("h2", {}, heading), ...items] : [];
    });
    const emptyText = search
      ? "Nothing has that name."
      : "No tables yet. Drop a CSV, Excel, Parquet or JSON file anywhere on this page.";
    setChildren(this.#sections, ...sections, !sections.length && createElement("p", { className: "hint" }, emptyText));
  }

  #renderEntry(entry: CatalogEntry, openNames: Set<string>): HTMLElement {
    const summary = createElement(
      "summary",
      {},
      createElement("span", {}, entry.name),
      createElement("small", {}, entry.detail),
    );
    const details = createElement("details", { title: [entry.name, entry.detail].filter(Boolean).join(", ") }, summary);
    details.addEventListener("toggle", () => details.children.length === 1 && this.#fillEntry(details, entry));
    details.open = openNames.has(details.title);
    return details;
  }

  #fillEntry(details: HTMLElement, entry: CatalogEntry): void {
    const actions = Object.entries(entry.actions).map(([label, statement]) =>
      createButton(label, () => this.#host.runStatement(`${statement};`), { title: statement }),
    );
    const mine = entry.columns.length > 0 && createButton("Mine…", () => this.#host.openForm(entry));
    const rows = entry.columns.map(({ name, type }) =>
      createBox("column", createElement("span", {}, name), createElement("small", {}, type.toLowerCase())),
    );
    details.append(createBox("entry-actions", ...actions, mine), ...rows);
    if (rows.length) void this.#addProfiles(details, entry, rows, false);
  }

  /** Adds the profile of each column to its row. A large table gets a button instead, unless `isUnlimited`. */
  async #addProfiles(
    details: HTMLElement,
    entry: CatalogEntry,
    rows: HTMLElement[],
    isUnlimited: boolean,
  ): Promise<void> {
    try {
      const request = { name: entry.sql, is_unlimited: isUnlimited };
      const profile = await callServer<Record<string, string[] | undefined> | null>("describe_table", request);
      if (!profile) {
        const scan = createButton("Scan columns", () => (scan.remove(), this.#addProfiles(details, entry, rows, true)));
        details.querySelector(".entry-actions")?.append(scan);
        return;
      }
      for (const [index, row] of rows.entries()) {
        const [missing, distinct, min, max] = ["missing", "distinct", "min", "max"].map(
          (key) => profile[key]?.[index] ?? "NULL",
        );
        const parts = [
          distinct !== "NULL" && `${distinct} distinct`,
          missing !== "0" && `${missing} missing`,
          min !== "NULL" && `${min} to ${max}`,
        ];
        row.title = parts.filter(Boolean).join(" · ");
        row.append(createElement("small", { className: "profile" }, row.title));
      }
    } catch (error) {
      details.append(renderError(toServerError(error)));
    }
  }
}
