// Creates elements. A string child is always a text node, so data never becomes markup.

export type Child = Node | string | null | undefined | false;
type Properties<K extends keyof HTMLElementTagNameMap> = Partial<Omit<HTMLElementTagNameMap[K], "style">>;

export function createElement<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  properties: Properties<K> = {},
  ...children: Child[]
): HTMLElementTagNameMap[K] {
  const element = Object.assign(document.createElement(tag), properties);
  setChildren(element, ...children);
  return element;
}

export function setChildren(parent: Element, ...children: Child[]): void {
  parent.replaceChildren(...children.filter((child) => child !== null && child !== undefined && child !== false));
}

export function createBox(className: string, ...children: Child[]): HTMLDivElement {
  return createElement("div", { className }, ...children);
}

export function createButton(
  label: string,
  onClick: () => unknown,
  properties: Properties<"button"> = {},
): HTMLButtonElement {
  return createElement("button", { type: "button", onclick: () => void onClick(), ...properties }, label);
}

/** Returns the nodes of a message, with each span in backticks as code. */
export function formatMessage(text: string): Child[] {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
}

export function getStyleNonce(): string {
  return document.querySelector<HTMLMetaElement>('meta[property="csp-nonce"]')?.nonce ?? "";
}
