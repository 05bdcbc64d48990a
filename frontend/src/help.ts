// The help panel, which shows the same pages as the REPL.

import { callServer } from "./api.ts";
import { createBox, createButton, createElement, setChildren } from "./dom.ts";

const KEYS = [
  ["Ctrl+Enter", "run the cell"],
  ["Shift+Enter", "run it and go to the next"],
  ["Ctrl+Space", "complete"],
  ["F1", "help on the statement"],
  ["Ctrl+Shift+↑ ↓", "move the cell"],
  ["Ctrl+K", "build a statement"],
  ["Ctrl+S", "save"],
  ["Ctrl+.", "stop"],
] as const;

export const helpPanel = createElement("aside", { ariaLabel: "Help", hidden: true });

export async function showHelp(subject: string): Promise<void> {
  const { lines, topics } = await callServer<{ lines: string[]; topics: string[] }>("get_help", { subject });
  const close = createButton("×", () => (helpPanel.hidden = true), { className: "icon", ariaLabel: "Close help" });
  const keys = KEYS.flatMap(([key, action]) => [
    createElement("dt", {}, createElement("kbd", {}, key)),
    createElement("dd", {}, action),
  ]);
  setChildren(
    helpPanel,
    createElement("h2", {}, "Help", close),
    createBox("topics", ...topics.map((topic) => createButton(topic, () => showHelp(topic)))),
    createElement("pre", {}, lines.join("\n")),
    !subject && createElement("dl", {}, ...keys),
  );
  helpPanel.hidden = false;
}

/** Shows the page for the first words of the statement at `position`. */
export async function showHelpAt(text: string, position: number): Promise<void> {
  const statement = text.slice(text.lastIndexOf(";", Math.max(position - 2, 0)) + 1).replaceAll(/--.*/g, "");
  const [verb = "", subject = ""] = statement.trim().split(/[\s;]+/);
  await showHelp(["mine", "define"].includes(verb.toLowerCase()) ? `${verb} ${subject}` : verb).catch(() =>
    showHelp(""),
  );
}
