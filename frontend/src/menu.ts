// A button that opens a list of actions. Unlike a select, it runs nothing when the arrow keys move through it.

import { createBox, createButton, createElement } from "./dom.ts";

export type MenuItem = [label: string, action: () => unknown];

/** `listItems` is called each time the menu opens. `name` is the accessible name, and identifies the button. */
export function createMenu(name: string, listItems: () => MenuItem[] | Promise<MenuItem[]>): HTMLElement {
  const list = createElement("div", { popover: "auto", role: "menu", ariaLabel: name });
  const button = createElement("button", { type: "button", name, ariaHasPopup: "menu" }, name);
  button.popoverTargetElement = list;

  async function showItems(): Promise<void> {
    const { left, bottom } = button.getBoundingClientRect();
    const positionList = () => {
      list.style.left = `${Math.min(left, innerWidth - list.offsetWidth - 8)}px`;
      list.style.top = `${Math.min(bottom + 2, innerHeight - list.offsetHeight - 8)}px`;
    };
    list.replaceChildren(createElement("progress"));
    positionList();
    const items = (await listItems()).map(([label, action]) =>
      createButton(label, () => (list.hidePopover(), button.focus(), action()), { role: "menuitem", tabIndex: -1 }),
    );
    list.replaceChildren(...items);
    positionList();
    items[0]?.focus();
  }

  list.addEventListener("toggle", (event) => {
    if (event.newState === "open") void showItems();
    else list.replaceChildren();
  });
  list.addEventListener("keydown", (event) => {
    if (event.key === "Tab") list.hidePopover();
    if (event.key !== "ArrowDown" && event.key !== "ArrowUp") return;
    event.preventDefault();
    const items = [...list.querySelectorAll("button")];
    const index = items.findIndex((item) => item === document.activeElement);
    items.at((index + (event.key === "ArrowUp" ? -1 : 1)) % items.length)?.focus();
  });
  return createBox("menu", button, list);
}
