// Modal dialogs and transient messages.

import { type Child, createBox, createButton, createElement, formatMessage } from "./dom.ts";
import type { ServerError } from "./types.ts";

const MESSAGE_TIMEOUT_MS = 8000;
const messages = createElement("div", { className: "messages", role: "status" });

export function renderError(error: ServerError): HTMLElement {
  const hint = error.hint && createElement("p", { className: "hint" }, ...formatMessage(error.hint));
  const message = createElement("p", {}, ...formatMessage(error.message));
  return createElement("div", { className: "error", role: "alert" }, message, hint);
}

export function showMessage(content: string | ServerError): void {
  const element = typeof content === "string" ? createBox("", ...formatMessage(content)) : renderError(content);
  if (messages.lastChild?.textContent === element.textContent) return;
  document.body.append(messages);
  messages.append(element);
  setTimeout(() => element.remove(), MESSAGE_TIMEOUT_MS);
}

/** Shows `content` in a form. The promise is true if the form was submitted, and false if it was dismissed. */
export function showDialog(title: string, submitLabel: string | null, ...content: Child[]): Promise<boolean> {
  const dialog = createElement("dialog", { ariaLabel: title });
  const submit = submitLabel && createElement("button", { className: "primary", value: "submit" }, submitLabel);
  const footer = createElement(
    "footer",
    {},
    createButton("Cancel", () => dialog.close()),
    submit,
  );
  dialog.append(createElement("form", { method: "dialog" }, createElement("h2", {}, title), ...content, footer));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "submit");
    });
  });
}
