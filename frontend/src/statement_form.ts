// Builds a mining statement from the clauses and options that its task declares.

import { callServer } from "./api.ts";
import { showDialog } from "./dialogs.ts";
import { createBox, createElement, formatMessage, setChildren } from "./dom.ts";
import type { CatalogEntry, FormField, TaskForm } from "./types.ts";

interface FieldInput {
  field: FormField;
  element: HTMLLabelElement;
  /** Returns the clause or option as written in a statement, or "" if it is unset. */
  getText(): string;
}

const COLUMN_LIST_ID = "form-columns";

function createLabel(name: string, input: HTMLElement, description = ""): HTMLLabelElement {
  input.ariaLabel = name;
  const help = createElement("small", {}, ...formatMessage(description));
  return createElement("label", { className: "field" }, createElement("code", {}, name), input, help);
}

function createFieldInput(field: FormField, isClause: boolean): FieldInput {
  const input = createElement("input", {
    type: field.is_flag ? "checkbox" : "text",
    placeholder: field.placeholder,
    autocomplete: "off",
  });
  if (isClause) input.setAttribute("list", COLUMN_LIST_ID);
  const choices = field.choices.length
    ? createElement("select", {}, ...["", ...field.choices].map((choice) => new Option(choice)))
    : null;

  function getText(): string {
    if (field.is_flag) return input.checked ? field.keyword : "";
    const value = (choices ?? input).value.trim();
    return value && `${field.keyword} ${field.is_text ? `'${value.replaceAll("'", "''")}'` : value}`;
  }

  return { field, element: createLabel(field.keyword, choices ?? input, field.description), getText };
}

/** Shows the form, and returns its statement, or null if it was dismissed. */
export async function composeStatement(sources: CatalogEntry[], table?: CatalogEntry): Promise<string | null> {
  const tasks = await callServer<TaskForm[]>("get_task_forms");
  const kind = createElement("select", {}, ...tasks.map((task) => new Option(task.kind)));
  const source = createElement(
    "select",
    { required: true },
    ...sources.map((entry) => new Option(entry.name, entry.sql, false, entry.sql === table?.sql)),
  );
  const [method, name] = [
    createElement("select"),
    createElement("input", { placeholder: "NAME", autocomplete: "off" }),
  ];
  const [kindLabel, methodLabel] = [createLabel("mine", kind), createLabel("using", method, "the algorithm")];
  const [columns, fields, preview] = [
    createElement("datalist", { id: COLUMN_LIST_ID }),
    createBox(""),
    createElement("pre", { className: "preview" }),
  ];
  let clauses: FieldInput[] = [];
  let options: FieldInput[] = [];

  function updatePreview(): void {
    for (const { field, element } of options)
      element.hidden = field.methods.length > 0 && !field.methods.includes(method.value);
    const optionTexts = options
      .filter(({ element }) => !element.hidden)
      .map((option) => option.getText())
      .filter(Boolean);
    const parts = [
      `mine ${kind.value}`,
      name.value.trim() && `as ${name.value.trim()}`,
      `from ${source.value}`,
      ...clauses.map((clause) => clause.getText()),
      method.selectedIndex > 0 && `using ${method.value}`,
      optionTexts.length > 0 && `with ${optionTexts.join(", ")}`,
    ];
    preview.textContent = `${parts.filter(Boolean).join(" ")};`;
    columns.replaceChildren(...(sources[source.selectedIndex]?.columns ?? []).map((column) => new Option(column.sql)));
  }

  function showTaskFields(): void {
    const task = tasks[kind.selectedIndex];
    if (!task) return;
    clauses = task.clauses.map((field) => createFieldInput(field, true));
    options = task.options.map((field) => createFieldInput(field, false));
    method.replaceChildren(...task.methods.map((choice) => new Option(choice)));
    kindLabel.lastElementChild?.replaceChildren(task.summary);
    const [clauseLabels, optionLabels] = [clauses, options].map((inputs) => inputs.map(({ element }) => element));
    const optionList = createElement("details", {}, createElement("summary", {}, "Options"), ...(optionLabels ?? []));
    const example = createElement(
      "p",
      { className: "hint" },
      "Every clause is optional unless the statement says otherwise. Example: ",
      createElement("code", {}, task.example),
    );
    setChildren(
      fields,
      example,
      ...(clauseLabels ?? []),
      task.methods.length > 1 && methodLabel,
      createLabel("as", name, "save the result as a table"),
      optionList,
    );
    updatePreview();
  }

  const form = createBox(
    "statement-form",
    kindLabel,
    createLabel("from", source, sources.length ? "" : "load a file first"),
    fields,
    columns,
  );
  kind.addEventListener("input", showTaskFields);
  form.addEventListener("input", updatePreview);
  showTaskFields();
  return (await showDialog("Build a statement", "Run", form, preview)) ? preview.textContent : null;
}
